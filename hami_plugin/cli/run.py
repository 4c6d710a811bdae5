"""`hami-plugin run`."""

import argparse
import asyncio
import logging
import os
import signal

from hami_plugin.cli import machine
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.daemon.wiring import Daemon
from hami_plugin.host.system import Host
from hami_plugin.telemetry import logs

OPTIONS = machine.OPTIONS
EXAMPLE = "run --node-name gpu-7 --scheduler none"


async def _serve(flags: Flags, host: Host) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)  # config is read again by itself
    await Daemon(flags, host).run(stop)
    # Threads blocked on the API server would hold up an ordinary exit.
    logging.shutdown()
    os._exit(0)


def main(flags: Flags, given: argparse.Namespace) -> int:
    machine.node_name(flags)
    logs.set_up(flags[options.LOG_LEVEL], flags[options.LOG_FORMAT])
    with machine.open_host(flags, keep=True) as host:
        asyncio.run(_serve(flags, host))
    return 0
