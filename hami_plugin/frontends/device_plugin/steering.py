"""Which of the kubelet's ids to prefer. Pure functions."""

from collections.abc import Collection, Sequence

from hami_plugin.model import topology
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device, Resource, Unit, UnitKind


def follow(resource: Resource, shares: Sequence[Share], free: Sequence[Unit], required: Sequence[Unit]) -> list[str]:
    """Returns ids on the scheduler's devices, so that exporters name the right ones. It may return too few."""
    chosen = [unit.id for unit in required]
    unmatched = list(required)
    for share in shares:
        cores = [n for n in range(share.cores.bit_length()) if share.cores >> n & 1]
        for number in cores if resource.unit_kind is UnitKind.CORE else [None]:
            fits = [u for u in (*unmatched, *free) if u.device.id == share.device and number in (None, u.number)]
            if fits and fits[0] in unmatched:
                unmatched.remove(fits[0])
            elif unit := next((unit for unit in fits if unit.id not in chosen), None):
                chosen.append(unit.id)
    return chosen


def pick(
    resource: Resource,
    available: Sequence[Unit],
    required: Sequence[Unit],
    size: int,
    taken: Collection[tuple[str, int]],
    pack: bool,
) -> list[str]:
    """Chooses ids, or none if no allowed set is free. `taken` are the (device id, core) used under other resources."""
    if resource.unit_kind is UnitKind.CORE:
        free = [unit for unit in available if (unit.device.id, unit.number) not in taken]
        return _pick_cores(resource, [*required, *free], required, size)
    touched = {device_id for device_id, _ in taken}
    by_device: dict[str, list[Unit]] = {unit.device.id: [] for unit in required}
    for unit in (*required, *sorted(available, key=lambda unit: unit.number)):
        if unit.device.id not in touched:
            by_device.setdefault(unit.device.id, []).append(unit)
    devices = [units[0].device for units in by_device.values() if units]
    kept = list({unit.device.id: unit.device for unit in required}.values())
    if size == 1 and devices and not required:
        preferred = (min if pack else max)(len(units) for units in by_device.values())
        devices = [device for device in devices if len(by_device[device.id]) == preferred]
    chosen = topology.choose(devices, size, resource.shape, resource.devices, kept) or []
    return [by_device[device.id][0].id for device in chosen]


def _pick_cores(resource: Resource, free: Sequence[Unit], required: Sequence[Unit], size: int) -> list[str]:
    """Chooses a run of cores over the fewest devices, breaking as few whole ones as it can."""
    stride = resource.devices[0].shares
    by_serial = {unit.device.index * stride + unit.number: unit for unit in free}
    whole = [d for d in resource.devices if all(d.index * stride + core in by_serial for core in range(stride))]
    runs: list[tuple[list[Device], list[Unit]]] = []
    for start in sorted(by_serial):
        run = [by_serial[serial] for serial in range(start, start + size) if serial in by_serial]
        spanned = list({unit.device.id: unit.device for unit in run}.values())
        complete = len(run) == size and {unit.id for unit in required} <= {unit.id for unit in run}
        if complete and topology.allows(resource.shape, resource.devices, spanned):
            runs.append((spanned, run))
    if not runs:
        return []
    fewest = min(len(spanned) for spanned, _ in runs)
    best = topology.choose(whole, fewest, resource.shape, resource.devices)
    _, run = min(runs, key=lambda r: (len(r[0]), sum(device in whole for device in r[0]), r[0] != best))
    return [unit.id for unit in run]
