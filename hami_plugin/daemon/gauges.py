"""Gauges of what the node has and who holds it, computed at each scrape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from hami_plugin import __version__, metrics
from hami_plugin.model import Device, Hold, Problem
from hami_plugin.text import printable

_MIB = 1 << 20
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


def _gauge(name: str, help: str, labels: Sequence[str] = ()) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"hami_plugin_{name}", help, labels=labels)


def device_gauges(devices: Iterable[Device], holds: Iterable[Hold]) -> Iterator[GaugeMetricFamily]:
    running = [hold for hold in holds if not (hold.container and hold.container.done)]
    shares = {
        share.booking or (hold.key, position): share for hold in running for position, share in enumerate(hold.shares)
    }.values()
    families = {name: _gauge(f"device_{name}", text, ("vendor", "device")) for name, text in _PER_DEVICE.items()}
    info = _gauge("device_info", "Fixed facts of a device", ("vendor", "device", "index", "model"))
    for device in devices:
        here = [share for share in shares if share.device in (device.id, *device.aliases)]
        used, busy = device.usage
        values = (
            device.healthy,
            device.shares,
            len(here),
            device.offered_memory_mib * _MIB,
            sum(share.memory_mib for share in here) * _MIB,
            None if used is None else used * _MIB,
            device.offered_cores,
            sum(len(share.slots) or share.cores for share in here),
            None if busy is None else busy / 100,
        )
        info.add_metric((device.vendor, device.id, str(device.index), printable(device.model, 100)), 1)
        for family, value in zip(families.values(), values, strict=True):
            if value is not None:
                family.add_metric((device.vendor, device.id), value)
    yield from (info, *families.values())


def daemon_gauges(ready: bool, registered: dict[str, bool], problems: Iterable[Problem]) -> Iterator[GaugeMetricFamily]:
    build = _gauge("build_info", "The release that runs", ("version",))
    build.add_metric((__version__,), 1)
    readiness = _gauge("ready", "1 while /readyz succeeds")
    readiness.add_metric((), ready)
    resources = _gauge("resource_registered", "1 while the kubelet reads this resource from us", ("resource",))
    for resource, state in registered.items():
        resources.add_metric((resource,), state)
    open_problems = _gauge("problems", "Problems that last, by the reason of their Event", ("vendor", "code"))
    for labels, count in Counter((problem.vendor or "", problem.code) for problem in problems).items():
        open_problems.add_metric(labels, count)
    yield from (build, readiness, resources, open_problems)


class _Page(NamedTuple):
    """What prometheus_client needs in order to print some metrics."""

    metrics: Sequence[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def page(*gauges: Metric) -> bytes:
    """These gauges together with the counters, in the text format."""
    return generate_latest(_Page([*metrics.REGISTRY.collect(), *gauges]))
