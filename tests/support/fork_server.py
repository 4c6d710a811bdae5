"""Imports the daemon once, and forks a copy for each caller. Importing is most of what a start costs.

Its argument is the descriptor of a listening socket. It ends, with its daemons, when its standard input does.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from hami_plugin.cli import main
from hami_plugin.cli.machine import OPTIONS, configured
from hami_plugin.config.flags import Flags
from hami_plugin.host.system import Host
from hami_plugin.simulation.stage import LAUNCHER

_LOADED_LATER = ("kubernetes.client.api_client", "kubernetes.config", "kubernetes.utils", "pydantic.plugin._loader")


def _warm_up():
    """Loads the modules and builds the schemas that every daemon would otherwise make for itself."""
    for module in ("hami_plugin.cli.run", *_LOADED_LATER):
        importlib.import_module(module)
    configured(Flags(OPTIONS), Host(Path("/dev/null")), remembering=False)
    gc.freeze()  # or a daemon's first collection would copy every page that it shares with the server


def _fork_for_each_caller(listener):
    """Returns only in a child, with its caller's connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the daemons
    while True:
        if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
            os.killpg(os.getpid(), signal.SIGKILL)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def _run(launcher, arguments, env, log):
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    sys.argv[1:] = arguments
    if tuple(launcher) == LAUNCHER:
        sys.exit(main())
    exec(launcher[1], {})


if __name__ == "__main__":
    _warm_up()
    with _fork_for_each_caller(socket.socket(fileno=int(sys.argv[1]))) as caller, caller.makefile("rw") as talk:
        print(os.getpid(), file=talk, flush=True)
        request = json.loads(talk.readline())
    _run(**request)
