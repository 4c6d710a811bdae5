"""Counters of what the daemon does, and the collector for the gauges of what it has."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

Labels = dict[str, str]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _counter(name: str, help: str, *labels: str) -> Counter:
    return Counter(f"hami_plugin_{name}", help, labels, registry=REGISTRY)


def _histogram(name: str, help: str, *labels: str) -> Histogram:
    return Histogram(f"hami_plugin_{name}", help, labels, buckets=_SECONDS, registry=REGISTRY)


ALLOCATIONS = _counter("allocations_total", "Containers and claims that were served or refused", "resource", "outcome")
ALLOCATION_SECONDS = _histogram("allocation_seconds", "Time to serve a container or prepare a claim", "resource")
PREFERENCE_SECONDS = _histogram("preference_seconds", "Time to answer GetPreferredAllocation", "resource")
REGISTRATIONS = _counter("registrations_total", "Registrations with the kubelet", "resource")
COMMAND_SECONDS = _histogram("command_seconds", "Time that vendor CLIs take", "tool")
COMMAND_FAILURES = _counter("command_failures_total", "Vendor CLI calls that failed or timed out", "tool")
API_REQUESTS = _counter("api_requests_total", "Requests to the API server; code 0 is no answer", "method", "code")
PARTITION_CHANGES = _counter("partition_changes_total", "Changes made to a device's own state", "vendor", "action")
REPAIR_STEPS = _counter("repair_steps_total", "Steps taken to repair faulty devices", "vendor", "step")
LOCK_RELEASES = _counter(
    "lock_releases_total", "Node locks released, because their pod was served or they were stale", "cause"
)


def observe_command(tool: str, seconds: float, succeeded: bool) -> None:
    COMMAND_SECONDS.labels(tool).observe(seconds)
    COMMAND_FAILURES.labels(tool).inc(not succeeded)


class Gauges(Collector):
    """Collects the gauges of one scrape. They are computed anew each time, so a series ends with its container."""

    def __init__(self) -> None:
        self._families: list[GaugeMetricFamily] = []

    def add(
        self, name: str, help: str, labels: Iterable[Labels], values: Iterable[float | None], keep_empty: bool = False
    ) -> None:
        """Adds one series for each pair of labels and value. A value that was not measured gets no series."""
        family = GaugeMetricFamily(name, help)
        for series_labels, value in zip(labels, values, strict=True):
            if value is not None:
                family.add_sample(name, series_labels, value)
        if family.samples or keep_empty:
            self._families.append(family)

    def collect(self) -> list[GaugeMetricFamily]:
        return self._families


def exposition(gauges: Gauges) -> bytes:
    """Returns the body of /metrics: the counters and histograms, and then the gauges."""
    return generate_latest(REGISTRY) + generate_latest(gauges)
