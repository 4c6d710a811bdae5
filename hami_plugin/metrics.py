"""Counters of what the daemon does. Gauges of what it has are in `daemon.gauges`."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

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
