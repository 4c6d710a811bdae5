"""`hami-plugin clear-fault`."""

import argparse

from hami_plugin.cli import node
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ConfigError
from hami_plugin.model import Held
from hami_plugin.state import StateDirectory
from hami_plugin.text import excerpt, printable

OPTIONS = node.OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", metavar="ID", help="the device's id, as `discover` shows it")


def leave_request(flags: Flags, action: str, device_id: str) -> None:
    with node.open_host(flags) as host:
        remembered = [
            device for steward in node.configured(flags, host) for device in steward.vendor.describe(Held()).devices
        ]
    device = next((each for each in remembered if device_id in (each.id, *each.aliases)), None)
    if device is None:
        raise ConfigError(
            f"the daemon knows no device {excerpt(device_id)}; take the id from `discover`, and check --state-dir"
        )
    StateDirectory(flags[options.STATE_DIR]).leave_request(device.vendor, action, device.id)


def main(flags: Flags, given: argparse.Namespace) -> int:
    leave_request(flags, "clear", given.device)
    print(printable(f"The XIDs of {given.device} are cleared at the daemon's next poll. A fault that persists stays."))
    return 0
