"""`hami-plugin cordon` closes one device to new pods. The Node keeps the list, so it outlives the daemon."""

import argparse
import re
from collections.abc import Sequence

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, paragraph, print_json
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.kube.api import Api, node_path
from hami_plugin.model import description
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.pods import Node
from hami_plugin.schedulers import registry
from hami_plugin.text import excerpt
from hami_plugin.vendors.registry import all_schedulers

OPTIONS = (OUTPUT, options.KUBECONFIG, fleet.CONTEXT)
EXAMPLE = "cordon gpu-7 3"
_ATTEMPTS = 10
_LOST = re.compile(r"has lost it|no longer list")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help="the node that has the device")
    parser.add_argument(
        "device", metavar="DEVICE", help="the device's index, VENDOR:INDEX, or its id as `inspect` shows it"
    )


def main(flags: Flags, given: argparse.Namespace) -> int:
    return change(flags, given, close=True)


def find_device(node: Node, name: str, close: bool = True) -> tuple[str, str]:
    """Returns the id and vendor of the named device. One that has left the node can still be uncordoned."""
    if not close and name in description.cordoned_ids(node.annotations, registry.CORDON_KEYS):
        return name, ""
    devices = list(description.decode(node.annotations).values())
    if not devices:
        raise ConfigError(f"no hami-plugin that supports cordons runs on {node.name}; install or upgrade it there")
    found = [device for device in devices if name == device.id]
    found = found or [
        device for device in devices if name in (str(device.index), _label(device)) and _has_index(device, devices)
    ]
    if not found and not name.isdecimal() and len(name) >= 4:
        found = [device for device in devices if device.id.startswith(name) or device.id.endswith(name)]
    if len(found) != 1:
        choices = ", ".join(_choice(device, devices) for device in found or devices)
        fault = "has several devices called" if found else "has no device"
        raise ConfigError(f"{node.name} {fault} {excerpt(name)}; choose from {choices}")
    return found[0].id, found[0].vendor


def _label(device: DeviceSummary) -> str:
    return f"{device.vendor}:{device.index}"


def _with_same_index(device: DeviceSummary, devices: Sequence[DeviceSummary]) -> list[DeviceSummary]:
    return [other for other in devices if other.id != device.id and _label(other) == _label(device)]


def _has_index(device: DeviceSummary, devices: Sequence[DeviceSummary]) -> bool:
    """Tells whether the index may still be this device's. A lost device keeps one that may have gone to another."""
    return all(_absence(device) <= _absence(other) for other in _with_same_index(device, devices))


def _absence(device: DeviceSummary) -> int:
    """Ranks a healthy device first, then a faulty one, and last one that the driver has lost."""
    return bool(device.fault) + bool(_LOST.search(device.fault))


def _choice(device: DeviceSummary, devices: Sequence[DeviceSummary]) -> str:
    """Returns a name that means this device and no other."""
    if not any(_has_index(other, devices) for other in _with_same_index(device, devices)):
        return _label(device)
    return f"{device.id} ({_label(device)}{', faulty' if device.fault else ''})"


def _write(api: Api, node: Node, device: str, close: bool) -> bool:
    """Patches the Node's cordon annotations, and returns whether they changed."""
    changes: dict[str, str | None] = {}
    for key in [description.CORDON] if close else registry.CORDON_KEYS:
        before = description.cordoned_ids(node.annotations, [key])
        if (after := before | {device} if close else before - {device}) != before:
            changes[key] = ",".join(sorted(after)) or None
    if changes:
        patch = {"metadata": {"resourceVersion": str(node.version), "annotations": changes}}
        api.request("PATCH", node_path(node.name), patch)
    return bool(changes)


def set_cordon(api: Api, node_name: str, name: str, close: bool) -> tuple[Node, str, str, bool]:
    """Cordons or uncordons the named device, and retries if the Node changes meanwhile.

    Returns the Node as it was, the device's id and vendor, and whether anything changed.
    """
    for attempts_left in reversed(range(_ATTEMPTS)):
        node = Node.parse(api.request("GET", node_path(node_name)))
        device, vendor = find_device(node, name, close)
        try:
            changed = _write(api, node, device, close)
            break
        except ApiError as error:
            if error.status != 409 or not attempts_left:
                raise
    return node, device, vendor, changed


def change(flags: Flags, given: argparse.Namespace, close: bool) -> int:
    node, device, vendor, changed = set_cordon(fleet.connect(flags), given.node, given.device, close)
    if flags[OUTPUT] == "json":
        print_json({"node": node.name, "device": device, "cordoned": close, "changed": changed})
        return 0
    state = "cordoned; its pods run on" if close else "open to new pods"
    print(paragraph(f"{device} on {node.name} is {'now' if changed else 'already'} {state}."))
    if vendor and not close:
        described = description.decode(node.annotations)
        same_index = {other.id for other in _with_same_index(described[device], list(described.values()))}
        for other in sorted(same_index & description.cordoned_ids(node.annotations, registry.CORDON_KEYS)):
            print(paragraph(f"{other}, which had the same index, is still cordoned; give its id to open it."))
    for row in (scheduler.vendor_keys.get(vendor) for scheduler in all_schedulers(Flags())):
        if close and row and row.alarm and row.register in node.annotations:
            taint = row.alarm.cordon_taint
            print(paragraph(f"Its scheduler cannot avoid one such device, so the whole node gets the taint {taint}."))
    return 0
