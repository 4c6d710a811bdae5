"""Daemons forked from a server that has imported everything once. Importing is most of what a start costs."""

import gc
import multiprocessing
import os
import sys
from pathlib import Path

from hami_plugin.cli import main
from hami_plugin.cli.machine import OPTIONS
from hami_plugin.config.flags import Flags
from hami_plugin.host import Host
from hami_plugin.model import Terms
from hami_plugin.simulation.stage import LAUNCHER, DaemonProcess
from hami_plugin.state import StateDirectory
from hami_plugin.vendors.base import Context
from hami_plugin.vendors.registry import VENDORS

_CONTEXT = multiprocessing.get_context("forkserver")
_LOADED_LATER = ("kubernetes.client.api_client", "kubernetes.config", "kubernetes.utils", "pydantic.plugin._loader")
_CONTEXT.set_forkserver_preload(["hami_plugin.cli.run", *_LOADED_LATER, __name__])


def _run(launcher, arguments, env, log):
    gc.freeze()  # or a collection would copy every page that it shares with the server
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    sys.argv[1:] = arguments
    if launcher == LAUNCHER:
        sys.exit(main())
    exec(launcher[1], {})


class _Forked(_CONTEXT.Process):
    """With the two methods of Popen that the tests use and that it lacks."""

    def poll(self):
        return self.exitcode

    def wait(self, seconds):
        self.join(seconds)
        assert self.exitcode is not None, "the daemon did not stop"


class ForkedDaemon(DaemonProcess):
    def _launch(self, launcher, arguments, env):
        self.log.touch()
        process = _Forked(target=_run, args=(launcher, arguments, env, self.log))
        process.start()
        return process


def _warm_up():
    """Builds the schemas of the vendors' state, which every daemon would otherwise do for itself."""
    for vendor in VENDORS.values():
        vendor(Context(Host(Path("/dev/null")), StateDirectory(Path("/dev/null")), Flags(OPTIONS), Terms(), "node"))


_warm_up()
