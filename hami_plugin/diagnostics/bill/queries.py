"""Reads from Prometheus when each container held what, and when each device was reported at all.

Prometheus is asked only for the changes from one step to the next, so an answer grows with the number of pods and not
with the length of the period. Copies of a series, as from two daemons during an upgrade, count once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from hami_plugin.diagnostics.bill.prometheus import Prometheus, Series

_STEPS_AT_ONCE = 720  # Prometheus limits the steps of a query, and the samples that it holds in memory
_FRACTION = "container_device_fraction"
UNREADY, READY = 1, 2


class Device(NamedTuple):
    """A device, by its labels. `node` is empty where the scrape config adds none."""

    node: str
    vendor: str
    device: str
    model: str


class Holder(NamedTuple):
    """A container on one device, by its labels."""

    node: str
    vendor: str
    device: str
    namespace: str
    pod: str
    container: str


class Span(NamedTuple):
    """A time during which a series had one value."""

    start: int
    end: int
    value: float


Key = TypeVar("Key", Device, Holder)


def _key(kind: type[Key], series: Series) -> Key:
    return kind._make(series.metric.get(label, "") for label in kind._fields)


def _batches(times: range) -> Iterator[range]:
    return (times[i : i + _STEPS_AT_ONCE] for i in range(0, len(times), _STEPS_AT_ONCE))


class History:
    """The daemon's series, read at every multiple of `step` seconds. `matchers` narrow every selector."""

    def __init__(self, prometheus: Prometheus, step: int, matchers: str) -> None:
        self._prometheus = prometheus
        self._step = step
        self._matchers = matchers

    def holders(self, start: int, end: int) -> dict[Holder, list[Span]]:
        """Returns each container's fraction of its device over time."""
        return self._spans(Holder, lambda offset: self._by_holder(_FRACTION, offset), start, end)

    def devices(self, start: int, end: int) -> dict[Device, list[Span]]:
        """Returns when each device was reported, with the value READY or UNREADY for its daemon."""
        return self._spans(Device, self._reported, start, end)

    def used_seconds(self, start: int, end: int) -> dict[Holder, float]:
        """Returns each container's busy time, in seconds of a whole device."""
        return self._integral(self._by_holder("container_cores_used_ratio"), start, end)

    def measured_seconds(self, start: int, end: int) -> dict[Holder, float]:
        """Returns the part of each container's held time for which its use is known."""
        return self._integral(
            f"{self._by_holder(_FRACTION)} and {self._by_holder('container_cores_used_ratio')}", start, end
        )

    def _selector(self, name: str, offset: str = "") -> str:
        return f"hami_plugin_{name}{{{self._matchers}}}{offset}"

    def _fresh(self, name: str, offset: str) -> str:
        """Selects series with a recent sample. Prometheus repeats the last one for five minutes after it was down."""
        recent = f"count_over_time({self._selector(name)}[{self._step * 2500}ms]{offset})"
        return f"({self._selector(name, offset)} and {recent})"

    def _by_holder(self, name: str, offset: str = "") -> str:
        """Aggregates a container series. Scraped without honor_labels, it has the tenant's labels as `exported_*`."""
        query = self._fresh(name, offset)
        for label in ("namespace", "pod", "container"):
            query = f'label_replace({query}, "{label}", "$1", "exported_{label}", "(.+)")'
        return f"max by ({', '.join(Holder._fields)}) ({query})"

    def _reported(self, offset: str) -> str:
        """Selects the devices, except those whose holders lack a fraction because an earlier release served them."""
        ready = f"max by (job, instance) ({self._selector('ready', offset)})"
        devices = f"{self._fresh('device_info', offset)} + on (job, instance) group_left () {ready}"
        unpriced = f"{self._selector('container_cores_allocated', offset)} unless {self._selector(_FRACTION, offset)}"
        return f"max by ({', '.join(Device._fields)}) (({devices}) unless on (job, instance, device) ({unpriced}))"

    def _spans(self, kind: type[Key], query: Callable[[str], str], start: int, end: int) -> dict[Key, list[Span]]:
        before = f'label_replace(-{query(f" offset {self._step}s")}, "step", "before", "", "")'
        change = f"sum by ({', '.join(kind._fields)}) ({query('')} or {before}) != 0"
        spans: dict[Key, list[Span]] = defaultdict(list)
        for times in _batches(range(start - start % self._step, end, self._step)):
            changes: dict[Key, list[tuple[float, float]]] = defaultdict(list)
            for series in self._prometheus.instant(query(""), times[0]):
                changes[_key(kind, series)].append(series.value)
            for series in self._prometheus.range(change, times[1:]) if times[1:] else []:
                changes[_key(kind, series)] += series.values
            for key, its_changes in changes.items():
                _extend(spans[key], its_changes, times[-1] + self._step)
        return dict(spans)

    def _integral(self, query: str, start: int, end: int) -> dict[Holder, float]:
        totals: dict[Holder, float] = defaultdict(float)
        for times in _batches(range(start + -start % self._step, end, self._step)):
            # Half a step short, because Prometheus 2 includes a window's first instant and Prometheus 3 does not.
            window = f"[{len(times) * self._step * 1000 - self._step * 500}ms:{self._step}s]"
            for series in self._prometheus.instant(f"sum_over_time(({query}){window})", times[-1]):
                totals[_key(Holder, series)] += series.value[1] * self._step
        return dict(totals)


def _extend(spans: list[Span], changes: list[tuple[float, float]], end: int) -> None:
    """Appends the spans that a series' changes describe, and joins one to the last if it only continues it."""
    total = 0.0
    ends = [int(time) for time, _ in changes[1:]] + [end]
    for (time, change), until in zip(changes, ends, strict=True):
        total += change
        value = round(total, 9)
        if spans and (spans[-1].end, spans[-1].value) == (time, value):
            spans[-1] = spans[-1]._replace(end=until)
        elif value > 0:
            spans.append(Span(int(time), until, value))
