"""Gauges of the node's devices and of the daemon's state, computed at each scrape."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hami_plugin import __version__
from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.problems import Problem
from hami_plugin.telemetry.metrics import Gauges
from hami_plugin.text import printable

_PER_DEVICE = {
    "healthy": "1 while the device is healthy",
    "shares": "Containers that may use the device at once",
    "shares_allocated": "Containers that hold a share",
    "memory_bytes": "Memory offered to the scheduler",
    "memory_allocated_bytes": "Memory given to containers",
    "memory_used_bytes": "Memory in use, as the driver reports it",
    "cores": "Cores offered, in the vendor's unit: a percentage, or for Neuron a number of cores",
    "cores_allocated": "Cores given to containers, in the same unit; an Ascend template counts none",
    "cores_used_ratio": "Share of time that the cores were busy, as the driver reports it",
}


def add_devices(gauges: Gauges, devices: Sequence[Device], allocations: Iterable[Allocation]) -> None:
    """Adds each device's facts, capacity and allocated part. Shares with the same booking count once."""
    booked: dict[str, dict[object, Share]] = {}
    for allocation in allocations:
        if allocation.container and allocation.container.done:
            continue
        for position, share in enumerate(allocation.shares):
            booked.setdefault(share.device, {})[share.booking or (allocation.key, position)] = share
    labels = [{"vendor": device.vendor, "device": device.id} for device in devices]
    facts = [
        identity | {"index": str(device.index), "model": printable(device.model, 100)}
        for identity, device in zip(labels, devices, strict=True)
    ]
    gauges.add(
        "hami_plugin_device_info", "Always 1; the labels give the device's index and model", facts, [1] * len(facts)
    )
    rows = [_figures(device, booked) for device in devices]
    for name, help in _PER_DEVICE.items():
        gauges.add(f"hami_plugin_device_{name}", help, labels, [figures[name] for figures in rows])


def _figures(device: Device, booked: Mapping[str, Mapping[object, Share]]) -> dict[str, float | None]:
    here = [share for name in (device.id, *device.aliases) for share in booked.get(name, {}).values()]
    used, busy = device.usage
    return {
        "healthy": device.healthy,
        "shares": device.shares,
        "shares_allocated": len(here),
        "memory_bytes": device.offered_memory_mib * MIB,
        "memory_allocated_bytes": sum(share.memory_mib for share in here) * MIB,
        "memory_used_bytes": None if used is None else used * MIB,
        "cores": device.offered_cores,
        "cores_allocated": sum(len(share.slots) or share.cores for share in here),
        "cores_used_ratio": None if busy is None else busy / 100,
    }


def add_daemon(gauges: Gauges, ready: bool, registered: Mapping[str, bool], problems: Iterable[Problem]) -> None:
    """Adds the daemon's version, readiness, registrations and problems."""
    gauges.add("hami_plugin_build_info", "Always 1; the label gives the release", [{"version": __version__}], [1])
    gauges.add("hami_plugin_ready", "1 while /readyz succeeds", [{}], [ready])
    resources = [{"resource": resource} for resource in registered]
    help = "1 while the kubelet reads this resource from this daemon"
    gauges.add("hami_plugin_resource_registered", help, resources, registered.values())
    counts = Counter((problem.vendor or "", problem.code) for problem in problems)
    labels = [{"vendor": vendor, "code": code} for vendor, code in counts]
    help = "Problems that last, by the reason of their Event"
    gauges.add("hami_plugin_problems", help, labels, counts.values(), keep_empty=True)
