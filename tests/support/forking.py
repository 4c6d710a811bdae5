"""Daemons that come from the fork server. One server is shared by all of pytest's workers."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from hami_plugin.simulation.stage import DaemonProcess
from tests.support.processes import gone

ADDRESS = "TEST_FORK_SERVER"


@contextlib.contextmanager
def fork_server():
    """Callers may connect at once. They wait in the socket's queue while the server loads."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        os.environ[ADDRESS] = f"{folder}/fork.sock"
        with socket.create_server(os.environ[ADDRESS], family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        with server:
            yield


class _Forked(psutil.Process):
    """What the tests use of Popen. It is not our child, so its exit status is not known."""

    def poll(self):
        return None if self.is_running() and not gone(self.pid) else "ended"

    def terminate(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            super().terminate()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            super().kill()

    def wait(self, seconds):
        if self.is_running():  # or the wait could be for another process that has got its number
            super().wait(seconds)


class ForkedDaemon(DaemonProcess):
    def _launch(self, launcher, arguments, env):
        self.log.touch()
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(os.environ[ADDRESS])
            with server.makefile("rw") as talk:
                process = _Forked(int(talk.readline()))
                request = {"launcher": launcher, "arguments": arguments, "env": env, "log": str(self.log)}
                print(json.dumps(request), file=talk)
        return process
