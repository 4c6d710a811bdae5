"""`hami-plugin clear-fault` drops a device's faults from the kernel log: on its node, or from any machine."""

import argparse
import contextlib
import time
from collections.abc import Callable

from hami_plugin.cli import cordon, fleet, machine
from hami_plugin.cli.output import paragraph
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.host.state import StateDirectory
from hami_plugin.kube.api import JSON_PATCH, Api, node_path
from hami_plugin.model import description
from hami_plugin.model.description import CLEAR_FAULT
from hami_plugin.model.pods import Node
from hami_plugin.text import excerpt, printable

OPTIONS = (fleet.CONTEXT, *machine.OPTIONS)
SHARED = tuple(option for option in machine.OPTIONS if option is not options.KUBECONFIG)
EXAMPLE = "clear-fault gpu-7 3"
WAIT_SECONDS = 15.0  # for the daemon to take the request, and again for its probes
_POLL_SECONDS = 0.3
_PATH = "/metadata/annotations/" + CLEAR_FAULT.replace("/", "~1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "node",
        nargs="?",
        metavar="NODE",
        help="the node that has the device; leave it out when you run this on the node, and give the full id",
    )
    parser.add_argument("device", metavar="DEVICE", help="the device's index, VENDOR:INDEX, or its id")


def main(flags: Flags, given: argparse.Namespace) -> int:
    if given.node:
        return _clear_on(fleet.connect(flags), given.node, given.device)
    vendor, device = machine.remembered(flags, given.device)
    StateDirectory(flags[options.STATE_DIR]).leave_request(vendor.name, "clear", device.id)
    message = f"The logged faults of {given.device} are cleared at the daemon's next poll. A fault that persists stays."
    print(printable(message))
    return 0


def _clear_on(api: Api, node_name: str, name: str) -> int:
    """Asks a node's daemon to clear a device's faults. Returns 0 if the device is then healthy, and 1 if not."""

    def is_taken(node: Node) -> bool:
        return node.annotations.get(CLEAR_FAULT) != device

    def fault_in(node: Node) -> str:
        described = description.decode(node.annotations).get(device)
        return described.fault if described else "the node no longer describes it"

    node = _wait(api, node_name, lambda node: CLEAR_FAULT not in node.annotations)
    device, _ = cordon.find_device(node, name)
    if other := node.annotations.get(CLEAR_FAULT):
        remedy = f"remove it with `kubectl annotate node {node.name} {CLEAR_FAULT}-`"
        raise ConfigError(f"the daemon on {node.name} has not taken an earlier request for {excerpt(other)}; {remedy}")
    _swap(api, node_name, None, device)
    if not is_taken(_wait(api, node_name, is_taken)):
        with contextlib.suppress(ApiError):  # left there, it could clear a fault that comes later
            _swap(api, node_name, device, None)
        raise ConfigError(f"the daemon on {node.name} did not take the request; check that it runs, and upgrade it")
    if fault := fault_in(_wait(api, node_name, lambda node: not fault_in(node))):
        print(paragraph(f"The logged faults are cleared, but after {WAIT_SECONDS:g} s it is faulty: {fault}."))
        return 1
    print(paragraph(f"The logged faults of {device} on {node.name} are cleared, and it is healthy."))
    return 0


def _swap(api: Api, node_name: str, old: str | None, new: str | None) -> None:
    """Changes the request only if it still has the old value, so that another person's is never lost."""
    change = {"op": "remove", "path": _PATH} if new is None else {"op": "add", "path": _PATH, "value": new}
    api.request("PATCH", node_path(node_name), [{"op": "test", "path": _PATH, "value": old}, change], JSON_PATCH)


def _wait(api: Api, node_name: str, is_done: Callable[[Node], bool]) -> Node:
    """Reads the Node until it is as wanted or time is up, and returns the last reading."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not is_done(node := Node.parse(api.request("GET", node_path(node_name)))) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return node
