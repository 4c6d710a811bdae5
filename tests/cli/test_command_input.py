"""What the commands do when the API server is busy, a list cannot be read, or a file is too large."""

import io
import itertools
import json
import resource
import subprocess
import sys
import time

import pytest

from hami_plugin.diagnostics import sources
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS
from tests.support.clusters import Recorder, write_kubeconfig
from tests.support.dra_scene import booked

DEVICES = "hami-plugin.io/devices"


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that were slept, which take no time here."""
    slept = []
    monkeypatch.setattr(time, "sleep", lambda seconds: slept.append(round(seconds)) if seconds else None)
    return slept


@pytest.fixture
def server(tmp_path):
    recorder = Recorder()
    recorder.kubeconfig = write_kubeconfig(tmp_path / "config", recorder.url)
    yield recorder
    recorder.close()


@pytest.mark.parametrize(
    ("answer", "seconds"), [((429, {"Retry-After": 3}), 3), ((429, {}), 1), ((503, {"Retry-After": 2}), 2)]
)
def test_a_command_waits_as_it_is_told_and_tries_again(server, cli, pauses, answer, seconds):
    server.answers = [answer] * 2
    assert cli("inspect", f"--kubeconfig={server.kubeconfig}").status == 0
    assert pauses == [seconds] * 2


@pytest.mark.parametrize(
    ("answer", "tries"),
    [
        ((429, {"Retry-After": 1}), 11),
        ((429, {"Retry-After": 3600}), 3),
        ((500, {}), 1),
        ((403, {"Retry-After": 1}), 1),
    ],
)
@pytest.mark.parametrize("command", ["inspect", "top", "cordon node-1 0", "cleanup --simulate=t4 --node-name=node-1"])
def test_a_command_gives_up(server, cli, pauses, answer, tries, command):
    server.answers = [answer] * 50
    result = cli(*command.split(), f"--kubeconfig={server.kubeconfig}")
    assert (result.status, len(server.requests), f"status {answer[0]}" in result.err) == (2, tries, True)


def test_the_daemons_client_leaves_retries_to_its_callers(server):
    server.answers = [(429, {"Retry-After": 1})]
    with pytest.raises(ApiError, match="status 429"):
        Api(server.kubeconfig).request("GET", "/")


@pytest.fixture
def held(dra):
    """A node under DRA whose first card is held by a claim."""
    node = dra("t4", GPUS)
    node.daemon = node.serve()
    wait_for(lambda: node.published() and "published_as" in node.annotations.get(DEVICES, ""))
    node.book("held", booked(min(node.published())))
    return node


def test_no_command_answers_without_the_claims_and_slices(held, cli, pauses):
    kubeconfig = f"--kubeconfig={held.folder}/kubeconfig"
    assert cli("inspect", "-o", "json", kubeconfig).json["nodes"][0]["devices"][0]["pods"]
    for kind, status in itertools.product(("resourceclaims", "resourceslices"), (403, 404, 429, 500)):
        held.api.intercept = lambda method, path, token, kind=kind, status=status: status if kind in path else None
        # Asked about one namespace, `why` takes a denial to mean a tenant, and gives a partial answer.
        for command in (["inspect"], ["capacity"], ["why", "-A"], *([] if status == 403 else [["why"]])):
            result = cli(*command, "-o", "json", kubeconfig)
            assert (result.status, result.out, kind in result.err) == (2, "", True), (kind, status, command)


def test_why_says_which_cause_it_could_not_check(held, cli):
    for kind, said in (("resourcequotas", "quota"), ("events", "prepare")):
        held.api.intercept = lambda method, path, token, kind=kind: 403 if kind in path else None
        result = cli("why", f"--kubeconfig={held.folder}/kubeconfig")
        assert (result.status, said in result.err.partition("so ")[2]) == (0, True)
        held.api.intercept = lambda method, path, token, kind=kind: 500 if kind in path else None
        assert cli("why", f"--kubeconfig={held.folder}/kubeconfig").status == 2


def test_claims_that_hold_none_of_our_devices_need_not_be_readable(held, cli):
    held.daemon.stop()
    held.annotate({DEVICES: None})
    held.api.intercept = lambda method, path, token: 403 if "resource.k8s.io" in path else None
    result = cli("inspect", f"--kubeconfig={held.folder}/kubeconfig")
    assert (result.status, "resourceclaims" in result.err) == (0, True)


def test_capacity_says_that_a_saved_file_lacks_the_claims(held, cli, tmp_path):
    kinds = {"nodes": "Node", "pods": "Pod"}
    items = [item | {"kind": kind} for plural, kind in kinds.items() for item in held.api.objects[plural].values()]
    (tmp_path / "saved").write_text(json.dumps(items))
    assert "may be held" in cli("capacity", "-f", tmp_path / "saved").err


def under_memory_cap(*arguments, stdin=None):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    command = [sys.executable, "-m", "hami_plugin", *arguments]
    done = subprocess.run(command, stdin=stdin, preexec_fn=cap, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    return done.stderr


def sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    path = sparse_file(tmp_path / "dump", 8 << 30)
    assert "larger than" in under_memory_cap("inspect", "-f", path)
    with path.open("rb") as redirected:
        assert "larger than" in under_memory_cap("top", "-f", "-", stdin=redirected)


def test_running_out_of_memory_below_the_limit_is_one_sentence(tmp_path):
    assert "out of memory" in under_memory_cap("inspect", "-f", sparse_file(tmp_path / "dump", 1 << 30))


def test_an_endless_pipe_is_read_only_up_to_the_limit(cli, monkeypatch):
    class Endless(io.RawIOBase):
        served = 0

        def readable(self):
            return True

        def readinto(self, buffer):
            self.served += len(buffer)
            assert self.served < 8 << 20
            return len(buffer)

    monkeypatch.setattr(sources, "MAX_INPUT_MIB", 4, raising=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless())))
    assert "larger than 4 MiB" in cli("inspect", "-f", "-").err


def test_capacity_says_that_a_saved_file_lacks_the_pods(cli, tmp_path):
    (tmp_path / "saved").write_text(json.dumps({"kind": "Node", "metadata": {"name": "node-1"}}))
    assert "has no pods" in cli("capacity", "-f", tmp_path / "saved").err


def test_a_long_wait_is_announced(server, cli, pauses):
    server.answers = [(429, {"Retry-After": 30})]
    assert "trying again in 30 s" in cli("inspect", f"--kubeconfig={server.kubeconfig}").err
