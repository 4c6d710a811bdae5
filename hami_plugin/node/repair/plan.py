"""The decisions of a repair. Pure values and functions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hami_plugin.model.allocation import Allocation
from hami_plugin.model.devices import Device
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.pods import Pod
from hami_plugin.model.processes import ProcessListing

MOST_RESETS = 3
RESETS_COUNT_SECONDS = 86400  # so that a fault which comes back after each reset ends in service, too


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far one device's repair has come."""

    begun: bool = False  # its pods were asked to leave or it was reset, and it is not back in service yet
    resets: tuple[float, ...] = ()  # Unix times, each stored before its reset begins
    resetting: bool = False  # what the reset changed on the host has not been put back yet
    refusal: str = ""  # why the vendor will not reset it


@dataclass(kw_only=True)
class Stored:
    """The schema of VENDOR-repair.json."""

    devices: dict[str, Progress] = field(default_factory=dict)  # by the vendor's id
    may_hold_lease: bool = False


class Card(NamedTuple):
    """A device that is repaired as a whole, together with its fixed partitions."""

    id: str  # the vendor's, which may be an alias of the one that is published
    device: Device
    names: frozenset[str]  # every id under which a pod can hold a part of it


def cards(probed: Sequence[Device], published: Sequence[Device]) -> list[Card]:
    """Joins a vendor's own devices to the published ones, which have the steady health and the operator's policy."""
    by_name = {name: device for device in published for name in (*device.aliases, device.id)}
    found = []
    for device_id in (device.id for device in probed if not device.parent and device.id in by_name):
        device = by_name[device_id]
        partitions = (part.id for part in published if part.parent == device.id)
        found.append(Card(device_id, device, frozenset({device.id, *device.aliases, *partitions})))
    return found


def fault_to_repair(device: Device) -> Fault | None:
    """Returns the device's fault if it is a ground for disturbing pods. Hidden and cordoned devices are a person's."""
    fault = device.fault
    if not fault or not fault.from_device or fault.remedy is Remedy.NONE or device.hidden or device.cordoned:
        return None
    return fault


def _can_run(allocation: Allocation) -> bool:
    return not (allocation.container and allocation.container.done)


def allocations_on(card: Card, allocations: Iterable[Allocation]) -> list[Allocation]:
    """Returns the allocations that have a share of the card, without those of completed init containers."""
    return [
        allocation
        for allocation in filter(_can_run, allocations)
        if any(share.device in card.names for share in allocation.shares)
    ]


def pods_of(allocations: Iterable[Allocation]) -> list[Pod]:
    return list({allocation.pod_uid: allocation.pod for allocation in allocations if allocation.pod}.values())


def holder_name(allocation: Allocation) -> str:
    return allocation.pod.key if allocation.pod else f"the pod or claim with uid {allocation.pod_uid}"


def why_in_use(card: Card, allocations: Sequence[Allocation], listing: ProcessListing) -> str | None:
    """Says why the card cannot be shown to be idle, or returns None if it is. What is unknown counts as use."""
    if held := allocations_on(card, allocations):
        return f"{holder_name(held[0])} holds it"
    if unreadable := [allocation for allocation in filter(_can_run, allocations) if not allocation.shares]:
        return f"the assignment of {holder_name(unreadable[0])} cannot be read, so it may hold this device"
    if card.id not in listing.by_device:
        return "the driver does not say which processes use it"
    if pids := sorted(process.pid for process in listing.by_device[card.id]):
        return f"processes still use it (pid {', '.join(map(str, pids[:5]))} on the host); end them"
    return None


def why_no_reset(fault: Fault, progress: Progress) -> str | None:
    """Says what a person must do for a device that no further reset can help, or returns None if one may."""
    if fault.remedy is not Remedy.RESET:
        return fault.remedy.advice
    if progress.refusal:
        return f"it is not reset, because {progress.refusal}; {Remedy.REBOOT.advice}"
    if len(progress.resets) >= MOST_RESETS:
        return f"{MOST_RESETS} resets have not cured it; {Remedy.SERVICE.advice}"
    return None


def after_recovery(progress: Progress, now: float) -> Progress:
    """Returns what is kept of a repair once its device is healthy: the resets that still count."""
    recent = tuple(began for began in progress.resets if now - began < RESETS_COUNT_SECONDS)
    return Progress(resets=recent, resetting=progress.resetting)
