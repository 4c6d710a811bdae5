"""How many more shares fit on a device when no scheduler keeps count. Pure functions.

The kubelet counts ids, and a running container keeps the size that it was given. So after a change of the split count,
the memory scaling or the time-slicing, a free id need not stand for free capacity.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from hami_plugin.errors import Conflict
from hami_plugin.model.devices import AllocationRequest, Device, Resource, Share, Unit, UnitKind
from hami_plugin.vendors.api import Vendor


def applies_to(resource: Resource) -> bool:
    return not resource.scheduled and resource.unit_kind is UnitKind.SHARE


def room(device: Device, wanted: Share, held: Sequence[Share]) -> int:
    """Counts the shares like `wanted` that fit beside the held ones.

    A time-sliced share has no size and may use the whole card, so it fits only beside its own kind.
    """

    def has_size(share: Share) -> bool:
        return bool(share.memory_mib or share.cores)

    if any(has_size(share) != has_size(wanted) for share in held):
        return 0
    counts = [device.shares - len(held)]
    if wanted.memory_mib:
        counts.append((device.offered_memory_mib - sum(share.memory_mib for share in held)) // wanted.memory_mib)
    if wanted.cores:
        counts.append((max(100, device.shares) - sum(share.cores for share in held)) // wanted.cores)
    return max(0, min(counts))


def ids_without_room(vendor: Vendor, resource: Resource, held: Mapping[str, Share]) -> Iterator[str]:
    """Lists the free ids that must not be given out. `held` has the shares of live containers, by kubelet id."""
    free: dict[str, list[Unit]] = {}
    in_use = {share.device for share in held.values()}
    for unit in resource.units_by_id.values():
        if unit.device.id in in_use and unit.id not in held:
            free.setdefault(unit.device.id, []).append(unit)
    for device_id, units in free.items():
        (wanted,) = vendor.shares_of(resource, units[:1])
        here = [share for share in held.values() if share.device == device_id]
        yield from (unit.id for unit in units[room(units[0].device, wanted, here) :])


def check_room(request: AllocationRequest, ids: Collection[str], held: Mapping[str, Share]) -> None:
    """Raises Conflict unless the claim fits. Its own ids do not count, since a pod reuses its init containers' ids."""
    for share, device in zip(request.shares, request.devices, strict=True):
        here = [theirs for unit_id, theirs in held.items() if theirs.device == device.id and unit_id not in ids]
        if not room(device, share, here):
            raise Conflict(
                f"{device.id} is taken by pods that were given their shares under earlier settings; "
                "create the pod again when they have ended"
            )
