"""Gauges of what the node has and who holds it, computed at each scrape."""

from collections import Counter
from collections.abc import Iterable, Mapping

from hami_plugin import __version__
from hami_plugin.metrics import Page, label_set
from hami_plugin.model import MIB, Device, Hold, Problem, Share
from hami_plugin.text import printable

_PER_DEVICE = {
    "healthy": "1 while the device is healthy",
    "shares": "Containers that may use the device at once",
    "shares_allocated": "Containers that hold a share",
    "memory_bytes": "Memory offered to the scheduler",
    "memory_allocated_bytes": "Memory given to containers",
    "memory_used_bytes": "Memory in use, as the driver reports it",
    "cores": "Cores offered, in the vendor's unit",
    "cores_allocated": "Cores given to containers, in the vendor's unit",
    "cores_used_ratio": "Share of time that the cores were busy, as the driver reports it",
}


def add_devices(page: Page, devices: Iterable[Device], holds: Iterable[Hold]) -> None:
    booked: dict[str, dict[object, Share]] = {}
    for hold in holds:
        for position, share in enumerate(() if hold.container and hold.container.done else hold.shares):
            booked.setdefault(share.device, {})[share.booking or (hold.key, position)] = share
    for device in devices:
        here = [share for name in (device.id, *device.aliases) for share in booked.get(name, {}).values()]
        used, busy = device.usage
        values = (
            device.healthy,
            device.shares,
            len(here),
            device.offered_memory_mib * MIB,
            sum(share.memory_mib for share in here) * MIB,
            None if used is None else used * MIB,
            device.offered_cores,
            sum(len(share.slots) or share.cores for share in here),
            None if busy is None else busy / 100,
        )
        identity = {"vendor": device.vendor, "device": device.id}
        facts = label_set(identity | {"index": str(device.index), "model": printable(device.model, 100)})
        page.gauge("hami_plugin_device_info", "Fixed facts of a device", facts, 1)
        labels = label_set(identity)
        for (name, help), value in zip(_PER_DEVICE.items(), values, strict=True):
            page.gauge(f"hami_plugin_device_{name}", help, labels, value)


def add_daemon(page: Page, ready: bool, registered: Mapping[str, bool], problems: Iterable[Problem]) -> None:
    page.gauge("hami_plugin_build_info", "The release that runs", label_set({"version": __version__}), 1)
    page.gauge("hami_plugin_ready", "1 while /readyz succeeds", label_set({}), ready)
    for resource, state in registered.items():
        help = "1 while the kubelet reads this resource from us"
        page.gauge("hami_plugin_resource_registered", help, label_set({"resource": resource}), state)
    help = "Problems that last, by the reason of their Event"
    page.declare("hami_plugin_problems", help)
    for (vendor, code), count in Counter((problem.vendor or "", problem.code) for problem in problems).items():
        page.gauge("hami_plugin_problems", help, label_set({"vendor": vendor, "code": code}), count)
