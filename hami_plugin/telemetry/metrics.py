"""Counters of what the daemon does, and the page that shows them beside the gauges of what it has."""

import functools
from collections.abc import Iterable
from typing import NewType

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.utils import floatToGoString

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _counter(name: str, help: str, *labels: str) -> Counter:
    return Counter(f"hami_plugin_{name}", help, labels, registry=REGISTRY)


def _histogram(name: str, help: str, *labels: str) -> Histogram:
    return Histogram(f"hami_plugin_{name}", help, labels, buckets=_SECONDS, registry=REGISTRY)


ALLOCATIONS = _counter("allocations_total", "Allocate calls by outcome", "resource", "outcome")
ALLOCATION_SECONDS = _histogram("allocation_seconds", "Time to answer Allocate", "resource")
PREFERENCE_SECONDS = _histogram("preference_seconds", "Time to answer GetPreferredAllocation", "resource")
REGISTRATIONS = _counter("registrations_total", "Registrations with the kubelet", "resource")
COMMAND_SECONDS = _histogram("command_seconds", "Time that vendor CLIs take", "tool")
COMMAND_FAILURES = _counter("command_failures_total", "Vendor CLI calls that failed or timed out", "tool")
API_REQUESTS = _counter("api_requests_total", "Requests to the API server; code 0 is no answer", "method", "code")
PARTITION_CHANGES = _counter("partition_changes_total", "Changes made to a device's own state", "vendor", "action")
LOCK_RELEASES = _counter("lock_releases_total", "Node locks released", "cause")


def observe_command(tool: str, seconds: float, succeeded: bool) -> None:
    COMMAND_SECONDS.labels(tool).observe(seconds)
    COMMAND_FAILURES.labels(tool).inc(not succeeded)


Labels = NewType("Labels", str)
_number = functools.lru_cache(1024)(floatToGoString)  # most figures are limits and sizes, which repeat


@functools.lru_cache(1024)  # the same containers and devices are in every scrape
def label_set(**values: str) -> Labels:
    pairs = (
        name + '="' + value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"") + '"'
        for name, value in sorted(values.items())
    )
    return Labels("{" + ",".join(pairs) + "}" if values else "")


class Page:
    """One scrape, in the text format.

    prometheus_client checks and escapes the labels anew for each series, which was four fifths of a scrape. Here a
    container's dozen series share one `label_set`.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []

    def gauge(
        self, name: str, help: str, labels: Iterable[Labels], values: Iterable[float | None], keep_empty: bool = False
    ) -> None:
        """All series of one name. A figure that was not measured gets none."""
        pairs = zip(labels, values, strict=True)
        series = [f"{name}{each} {_number(value)}\n" for each, value in pairs if value is not None]
        if series or keep_empty:
            self._lines += [f"# HELP {name} {help}\n# TYPE {name} gauge\n", *series]

    def with_counters(self) -> bytes:
        return generate_latest(REGISTRY) + "".join(self._lines).encode()
