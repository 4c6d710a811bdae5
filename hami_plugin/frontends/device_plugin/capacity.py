"""Keeps the kubelet from giving out more than a device has, when no scheduler keeps count. Pure functions.

The kubelet counts ids, and a running container keeps the size that it was given. So after a change of the split count,
the memory scaling or the time-slicing, a free id need not stand for free capacity.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.devices import Resource, Unit, UnitKind
from hami_plugin.node import checks
from hami_plugin.vendors.api import Vendor


def applies_to(resource: Resource) -> bool:
    return not resource.scheduled and resource.unit_kind is UnitKind.SHARE


def booked(share: Share, resource_name: str, unit_id: str) -> Share:
    """Marks a share with its kubelet id, so that it counts once when a pod reuses its init container's id."""
    return replace(share, booking=f"{resource_name}/{unit_id}")


def ids_without_room(
    vendor: Vendor, resource: Resource, allocations: Sequence[Allocation], held: Collection[str]
) -> Iterator[str]:
    """Lists the free ids that must not be given out."""
    free: dict[str, list[Unit]] = {}
    in_use = {share.device for allocation in allocations for share in allocation.shares}
    for unit in resource.units_by_id.values():
        if unit.device.id in in_use and unit.id not in held:
            free.setdefault(unit.device.id, []).append(unit)
    for units in free.values():
        (wanted,) = vendor.shares_of(resource, units[:1])
        yield from (unit.id for unit in units[checks.room(units[0].device, wanted, allocations) :])
