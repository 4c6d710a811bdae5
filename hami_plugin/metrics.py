"""Counters of what the daemon does. Gauges of what it has are in `daemon.gauges`.

prometheus_client takes a fifth of start-up to load, so values wait here until `registry` is first called.
"""

import collections
import functools
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Counter, Histogram

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Meter(NamedTuple):
    name: str  # a histogram if it ends in _seconds, else a counter
    help: str
    labels: tuple[str, ...]

    def add(self, *labels: object, amount: float = 1) -> None:
        if self not in _loaded:
            _waiting.append((self, labels, amount))
            return
        child = _loaded[self].labels(*labels)
        (child.observe if hasattr(child, "observe") else child.inc)(amount)


ALLOCATIONS = Meter("allocations_total", "Allocate calls by outcome", ("resource", "outcome"))
ALLOCATION_SECONDS = Meter("allocation_seconds", "Time to answer Allocate", ("resource",))
PREFERENCE_SECONDS = Meter("preference_seconds", "Time to answer GetPreferredAllocation", ("resource",))
REGISTRATIONS = Meter("registrations_total", "Registrations with the kubelet", ("resource",))
COMMAND_SECONDS = Meter("command_seconds", "Time that vendor CLIs take", ("tool",))
COMMAND_FAILURES = Meter("command_failures_total", "Vendor CLI calls that failed or timed out", ("tool",))
API_REQUESTS = Meter("api_requests_total", "Requests to the API server; code 0 is no answer", ("method", "code"))
PARTITION_CHANGES = Meter("partition_changes_total", "Changes made to a device's own state", ("vendor", "action"))
LOCK_RELEASES = Meter("lock_releases_total", "Node locks released", ("cause",))

_loaded: "dict[Meter, Counter | Histogram]" = {}
_waiting: collections.deque[tuple[Meter, tuple[object, ...], float]] = collections.deque(maxlen=1000)


@functools.cache
def registry() -> "CollectorRegistry":
    from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

    made = CollectorRegistry()
    ProcessCollector(registry=made)
    for meter in [each for each in globals().values() if isinstance(each, Meter)]:
        name = f"hami_plugin_{meter.name}"
        if name.endswith("_seconds"):
            _loaded[meter] = Histogram(name, meter.help, meter.labels, buckets=_SECONDS, registry=made)
        else:
            _loaded[meter] = Counter(name, meter.help, meter.labels, registry=made)
    while _waiting:
        meter, labels, amount = _waiting.popleft()
        meter.add(*labels, amount=amount)
    return made


def observe_command(tool: str, seconds: float, succeeded: bool) -> None:
    COMMAND_SECONDS.add(tool, amount=seconds)
    COMMAND_FAILURES.add(tool, amount=not succeeded)
