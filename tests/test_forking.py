"""Other tests trust a forked daemon to behave as a process of their own would."""

from hami_plugin.simulation.stage import wait_for
from tests.support.forking import ADDRESS, ForkedDaemon, fork_server

SLEEPER = "-c", "import time; print('started', flush=True); time.sleep(600)"


def test_a_daemon_that_exits_is_seen_to_have_ended_and_can_still_be_stopped(tmp_path):
    daemon = ForkedDaemon(["--no-such-flag"], tmp_path / "log")
    wait_for(lambda: daemon.process.poll() is not None, "the daemon's end")
    daemon.stop()
    daemon.stop(kill=True)
    assert "--no-such-flag" in daemon.log.read_text()


def test_no_daemon_outlives_the_server(tmp_path, monkeypatch):
    monkeypatch.delenv(ADDRESS)  # which brings the shared server's address back afterwards
    with fork_server():
        daemon = ForkedDaemon([], tmp_path / "log", SLEEPER)
        wait_for(daemon.log.read_text, "the daemon's start")
        assert daemon.process.poll() is None
    wait_for(lambda: daemon.process.poll() is not None, "the daemon's end")
