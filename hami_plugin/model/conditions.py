"""The Node's conditions that tell of faulty hardware."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.problems import Problem
from hami_plugin.text import printable

HEALTHY = "AcceleratorsHealthy"
_SIGNATURE = "hami-plugin: "  # starts the message of a condition whose name another program may write too
_NO_FAULT = "no device has a fault"
_SEPARATOR = " | "
_EVIDENCE_LENGTH = 200


class Condition(NamedTuple):
    """One condition of the Node, without its times."""

    status: str
    reason: str
    message: str


def wanted(problems: Iterable[Problem], hidden: Collection[str], replacement: str) -> dict[str, Condition]:
    """Returns the conditions by type. `replacement` names one that makes a cloud replace the node, or is empty.

    That one is raised only for what a device in service has shown itself, and what no reset of it would end.
    """
    faults = {problem.device: problem.fault for problem in problems if problem.device and problem.fault}
    if not faults:
        return {HEALTHY: Condition("True", "NoFault", _NO_FAULT)}
    conditions = {HEALTHY: Condition("False", "DeviceUnhealthy", _listed(faults))}
    grave = {
        device: fault
        for device, fault in faults.items()
        if fault.from_device and fault.remedy in (Remedy.REBOOT, Remedy.SERVICE) and device not in hidden
    }
    if replacement and grave:
        conditions[replacement] = Condition("False", "DeviceUnhealthy", _SIGNATURE + _listed(grave))
    return conditions


def _listed(faults: Mapping[str, Fault]) -> str:
    return _SEPARATOR.join(
        f"{device} (remedy: {fault.remedy.value}): {printable(fault, _EVIDENCE_LENGTH).replace('|', '/')}"
        for device, fault in sorted(faults.items())
    )


def faults_in(messages: Mapping[str, str]) -> dict[str, str]:
    """Returns the entries of a Node's `AcceleratorsHealthy` by device, given its conditions' messages by type."""
    entries = messages.get(HEALTHY, "").split(_SEPARATOR)
    return {entry.partition(" ")[0]: entry for entry in entries if " (remedy: " in entry}


def ours(messages: Mapping[str, str]) -> list[str]:
    """Returns the types of the conditions that this daemon has written."""
    return [name for name, message in messages.items() if name == HEALTHY or message.startswith(_SIGNATURE)]


def patch(messages: Mapping[str, str], conditions: Mapping[str, Condition], now: str) -> list[dict[str, str]]:
    """Returns the entries of a strategic patch that make a Node's conditions the wanted ones."""
    present = ours(messages)
    entries = [{"type": name, "$patch": "delete"} for name in present if name not in conditions]
    for name, condition in conditions.items():
        if messages.get(name) != condition.message:
            stays_false = condition.status == "False" and name in present and messages[name] != _NO_FAULT
            times = {"lastHeartbeatTime": now} | ({} if stays_false else {"lastTransitionTime": now})
            entries.append({"type": name, **condition._asdict(), **times})
    return entries
