"""How requests share the making of /metrics and /usage."""

import asyncio

import pytest

from hami_plugin import clock
from hami_plugin.daemon.http import SharedReport
from tests.support.clocked import clocked


@clocked
async def test_ceaseless_requests_get_fresh_reports_and_half_of_the_time():
    starts = []

    async def make():
        starts.append(clock.now())
        await asyncio.sleep(1)
        return len(starts)

    report = SharedReport(make)
    assert [await report.get() for _ in range(3)] == [1, 2, 3]
    assert [start - starts[0] for start in starts] == pytest.approx([0, 2, 4])


@clocked
async def test_a_failure_is_not_kept():
    outcomes = iter([OSError(), b"fine"])

    async def make():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    report = SharedReport(make)
    with pytest.raises(OSError):
        await report.get()
    assert await report.get() == b"fine"
