"""The list of ids that the kubelet is given for one resource."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.model.devices import Device, Resource, UnitKind


class Listed(NamedTuple):
    """One id in the kubelet's device list."""

    id: str
    healthy: bool
    numa_node: int | None


def orphaned_ids(resource: Resource, in_use: Collection[str]) -> set[str]:
    """Returns the ids in use that the resource no longer has."""
    if resource.unit_kind is not UnitKind.TALLY:
        return set(in_use).difference(unit.id for unit in resource.units()) if in_use else set()
    stems = [resource.unit_format.format(id=device.id, number="") for device in resource.devices]
    counts = dict(zip(stems, resource.tallies, strict=True))
    split = ((name, name.rstrip("0123456789")) for name in in_use)
    return {name for name, stem in split if name == stem or int(name[len(stem) :][:18]) >= counts.get(stem, 0)}


def device_of(unit_id: str, by_name: Mapping[str, Device]) -> Device | None:
    """Finds the device that a kubelet id lies on, also for an id that was made under other settings."""
    return by_name.get(unit_id) or by_name.get(re.sub(r"(-|::)[0-9]+$", "", unit_id))


def entries(
    resource: Resource, in_use: Collection[str], all_devices: Sequence[Device], without_room: Collection[str] = ()
) -> Iterator[Listed]:
    """Yields the resource's ids, plus those in use: the kubelet kills a pod whose id is missing after a reboot.

    An orphaned id takes the place of a free one, so that the count stays right. The ids `without_room` are listed as
    unhealthy, so that the kubelet gives them to nobody.
    """

    def listed(unit_id: str, device: Device | None) -> Listed:
        # Under a scheduler the ids are only tokens, and a pod that was placed before a cordon still needs one.
        closed = device and device.cordoned and not resource.scheduled and resource.unit_kind is not UnitKind.TALLY
        unavailable = (closed and unit_id not in in_use) or unit_id in without_room
        healthy = (not device or device.healthy) and not unavailable
        return Listed(unit_id, healthy, device.numa_node if device and resource.numa_hints else None)

    displaced: set[str] = set()
    by_name = {name: device for device in all_devices for name in (device.id, *device.aliases)}
    for orphan in sorted(orphaned_ids(resource, in_use)):
        device = device_of(orphan, by_name)
        if resource.unit_kind is not UnitKind.TALLY and (device or resource.scheduled):
            alike = (
                unit for unit in resource.units() if (unit.device.id == device.id if device else unit.device.healthy)
            )
            displaced.update([unit.id for unit in alike if unit.id not in in_use and unit.id not in displaced][-1:])
        yield listed(orphan, device)
    yield from (listed(unit.id, unit.device) for unit in resource.units() if unit.id not in displaced)
