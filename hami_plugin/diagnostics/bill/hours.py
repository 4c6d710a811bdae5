"""Turns the history into device-hours, and finds the times for which it has no data.

Invariant: time is billed only where a sample shows the container, or where samples show it on both sides of a short
gap. Every gap is reported, because a pod that lived only within one left no trace.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.bill.queries import READY, History, Holder, Span

_HOUR = 3600


class Period(NamedTuple):
    """A time in Unix seconds, which includes its start and not its end."""

    start: int
    end: int

    def overlap(self, start: int, end: int) -> int:
        return max(0, min(end, self.end) - max(start, self.start))


class Line(NamedTuple):
    """One line of the bill. `pod` is empty in a total for a namespace."""

    namespace: str
    pod: str
    vendor: str
    model: str
    held_hours: float
    estimated_hours: float  # the part of the held hours that lies in gaps
    used_hours: float | None  # None if use was never measured
    measured_hours: float  # the part of the held hours for which use is known


class Gap(NamedTuple):
    """A time in which no ready daemon reported some of a node's devices."""

    start: int
    end: int
    node: str  # or a device's id, where the series have no node label
    devices: int


class Bill(NamedTuple):
    """The lines and the gaps of one period."""

    lines: list[Line]
    gaps: list[Gap]
    has_data: bool


def make(history: History, period: Period, surroundings: Period, longest_gap: int, by_pod: bool) -> Bill:
    """Makes the bill. It also reads the `surroundings`, so that a gap across two periods is billed in both."""
    devices = history.devices(*surroundings)
    models = {device[:3]: device.model for device in devices}
    ready: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    for device, spans in devices.items():
        ready[device[:3]] += [span for span in spans if span.value == READY]
    gaps = {device: list(_uncovered(spans, surroundings)) for device, spans in ready.items()}
    used = history.used_seconds(*period)
    measured = history.measured_seconds(*period)

    totals: dict[tuple[str, str, str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for holder, spans in history.holders(*surroundings).items():
        estimated = _device_seconds(_bridges(spans, gaps.get(holder[:3], []), longest_gap), period)
        if held := _device_seconds(spans, period) + estimated:
            total = totals[_line_key(holder, models, by_pod)]
            total["held"] += held
            total["estimated"] += estimated
            total["used"] += used.get(holder, 0)
            total["measured"] += min(held, measured.get(holder, 0))
    lines = [
        Line(
            *key,
            held_hours=_hours(total["held"]),
            estimated_hours=_hours(total["estimated"]),
            used_hours=_hours(total["used"]) if total["measured"] else None,
            measured_hours=_hours(total["measured"]),
        )
        for key, total in sorted(totals.items())
    ]
    seen = [device for device, spans in devices.items() if _device_seconds(spans, period)]
    return Bill(lines, _by_node(gaps, period), has_data=bool(seen or lines))


def _line_key(holder: Holder, models: Mapping[tuple[str, str, str], str], by_pod: bool) -> tuple[str, str, str, str]:
    return holder.namespace, holder.pod if by_pod else "", holder.vendor, models.get(holder[:3], "")


def _hours(seconds: float) -> float:
    return round(seconds / _HOUR, 6)


def _device_seconds(spans: Iterable[Span], period: Period) -> float:
    return sum(span.value * period.overlap(span.start, span.end) for span in spans)


def _uncovered(spans: Iterable[Span], period: Period) -> Iterator[Period]:
    """Yields the parts of the period that no span covers."""
    reached = period.start
    for span in sorted(spans):
        if span.start > reached:
            yield Period(reached, span.start)
        reached = max(reached, span.end)
    if reached < period.end:
        yield Period(reached, period.end)


def _bridges(spans: Sequence[Span], gaps: Sequence[Period], longest_gap: int) -> Iterator[Span]:
    """Yields a container's absences that a gap explains. Outside a gap, its pod has ended and a namesake has begun."""
    for before, after in itertools.pairwise(spans):
        length = after.start - before.end
        if 0 < length <= longest_gap and any(gap.overlap(before.end, after.start) == length for gap in gaps):
            yield Span(before.end, after.start, min(before.value, after.value))


def _by_node(gaps: Mapping[tuple[str, ...], Sequence[Period]], period: Period) -> list[Gap]:
    """Cuts the devices' gaps to the period, and merges those that a node's devices have in common."""
    counts = Counter(
        (max(gap.start, period.start), min(gap.end, period.end), node or device)
        for (node, _, device), its_gaps in gaps.items()
        for gap in its_gaps
        if period.overlap(*gap)
    )
    return [Gap(*key, devices=count) for key, count in sorted(counts.items())]
