"""Computes the part of a device that each container holds, which is what a bill charges for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Role

HeldKey = tuple[tuple[str, str, str], str, int]


class HeldShare(NamedTuple):
    """One share of one container, with the device that it lies on."""

    allocation: Allocation
    position: int
    device: Device

    @property
    def share(self) -> Share:
        return self.allocation.shares[self.position]

    @property
    def key(self) -> HeldKey:
        return held_key(self.allocation, self.position)


def held_key(allocation: Allocation, position: int) -> HeldKey:
    """Identifies one share. A container with two claims of one resource has two allocations, in different folders."""
    return allocation.key, allocation.folder, position


def is_running(allocation: Allocation) -> bool:
    return allocation.pod is not None and not (allocation.container and allocation.container.done)


def held_shares(allocations: Iterable[Allocation], devices: Mapping[str, Device]) -> list[HeldShare]:
    """Returns the shares that running containers have of these devices."""
    return [
        HeldShare(allocation, position, devices[share.device])
        for allocation in filter(is_running, allocations)
        for position, share in enumerate(allocation.shares)
        if share.device in devices
    ]


def core_fraction(share: Share, device: Device) -> float:
    """Returns the part of the device's cores that a share reserves, whether it counts cores or percent."""
    if share.slots:
        return min(1, len(share.slots) / (device.offered_cores or device.cores or 1))
    return min(1, share.cores / max(100, device.offered_cores))


def device_fraction(share: Share, device: Device) -> float:
    """Returns the larger of a share's parts of the memory and the cores on offer.

    A share with no size, such as a time slice, is one of the device's equal shares.
    """
    memory = share.memory_mib / device.offered_memory_mib if device.offered_memory_mib else 0
    return min(1, max(memory, core_fraction(share, device))) or 1 / max(1, device.shares)


def held_fractions(held: Sequence[HeldShare]) -> list[float]:
    """Returns each share's fraction in such a way that their sum counts nothing twice.

    Containers that use one booking split it equally. An init container never runs beside the pod's other containers,
    so together they hold the larger of its part and theirs.
    """
    users = Counter(entry.share.booking for entry in held)
    fractions = [
        device_fraction(entry.share, entry.device) / (users[entry.share.booking] if entry.share.booking else 1)
        for entry in held
    ]
    by_pod_and_device = defaultdict(list)
    for i, entry in enumerate(held):
        if not entry.share.booking:
            by_pod_and_device[entry.allocation.pod_uid, entry.device.id].append(i)
    for members in by_pod_and_device.values():
        if init := [fractions[i] for i in members if _is_init(held[i].allocation)]:
            total = sum(fractions[i] for i in members)
            scale = max(*init, total - sum(init)) / total
            for i in members:
                fractions[i] *= scale
    return fractions


def _is_init(allocation: Allocation) -> bool:
    return allocation.container is not None and allocation.container.role is Role.INIT
