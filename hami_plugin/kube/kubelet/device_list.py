"""The list of ids that the kubelet is given for one resource."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.model.devices import Device, Resource, UnitKind

MESSAGE_LIMIT = 4 << 20  # the kubelet drops the stream past it, and says nothing


class Listed(NamedTuple):
    """One id as the kubelet is told it."""

    id: str
    healthy: bool
    numa_node: int | None


def encoded_size(resource: Resource, unit_scale: int = 1) -> int:
    """The message's size with every id unhealthy, which is its largest. Counted without building the ids."""
    size = 0
    for device, count in zip(resource.devices, resource.counts(), strict=True):
        count //= unit_scale
        fixed = len(resource.unit_format.format(id=device.id, number="", serial=device.index * count + count))
        digits = sum(max(0, count - (10**place if place else 0)) for place in range(10))
        size += count * (fixed + 15 + (6 if resource.numa_hints else 0)) + digits
    return size


def strays(resource: Resource, held: Collection[str]) -> set[str]:
    """The held ids that the offer does not have."""
    if resource.unit_kind is not UnitKind.TALLY:
        return set(held).difference(unit.id for unit in resource.units()) if held else set()
    counts = {
        resource.unit_format.format(id=d.id, number=""): n
        for d, n in zip(resource.devices, resource.tallies, strict=True)
    }
    split = ((each, each.rstrip("0123456789")) for each in held)
    return {each for each, stem in split if each == stem or int(each[len(stem) :][:18]) >= counts.get(stem, 0)}


def device_of(unit_id: str, by_name: Mapping[str, Device]) -> Device | None:
    """Finds the device that a kubelet id lies on, also for an id that was made under other settings."""
    return by_name.get(unit_id) or by_name.get(re.sub(r"(-|::)[0-9]+$", "", unit_id))


def entries(
    resource: Resource, held: Collection[str], everyone: Sequence[Device], without_room: Collection[str] = ()
) -> Iterator[Listed]:
    """The offer's ids, plus those that pods hold: the kubelet kills a pod whose id is missing after a reboot.

    A held id that the offer no longer has takes the place of a free one, so that the count stays right. The ids
    `without_room` are listed as unhealthy, so that the kubelet gives them to nobody.
    """

    def listed(unit_id: str, device: Device | None) -> Listed:
        # Under a scheduler the ids are only tokens, and a pod that was placed before a cordon still needs one.
        closed = device and device.cordoned and not resource.scheduled and resource.unit_kind is not UnitKind.TALLY
        healthy = (
            (not device or device.healthy) and not (closed and unit_id not in held) and unit_id not in without_room
        )
        return Listed(unit_id, healthy, device.numa_node if device and resource.numa_hints else None)

    displaced: set[str] = set()
    by_name = {name: device for device in everyone for name in (device.id, *device.aliases)}
    for stray in sorted(strays(resource, held)):
        device = device_of(stray, by_name)
        if resource.unit_kind is not UnitKind.TALLY and (device or resource.scheduled):
            alike = (u for u in resource.units() if (u.device.id == device.id if device else u.device.healthy))
            displaced.update([unit.id for unit in alike if unit.id not in held and unit.id not in displaced][-1:])
        yield listed(stray, device)
    yield from (listed(unit.id, unit.device) for unit in resource.units() if unit.id not in displaced)
