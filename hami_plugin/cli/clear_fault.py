"""`hami-plugin clear-fault`."""

import argparse

from hami_plugin.cli import machine
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.host.state import StateDirectory
from hami_plugin.text import printable

OPTIONS = machine.OPTIONS
SHARED = machine.OPTIONS
EXAMPLE = "clear-fault GPU-8c1f0e52-6c1b-4f0a-9d57-3a2e7b1c9d40"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="ID", help="the device's id, as `discover` shows it")


def main(flags: Flags, given: argparse.Namespace) -> int:
    vendor, device = machine.remembered(flags, given.device)
    StateDirectory(flags[options.STATE_DIR]).leave_request(vendor.name, "clear", device.id)
    message = f"The logged faults of {given.device} are cleared at the daemon's next poll. A fault that persists stays."
    print(printable(message))
    return 0
