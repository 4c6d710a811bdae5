"""What a scrape is told between two samples."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hami_plugin.daemon.usage_gauges import add_containers
from hami_plugin.model.allocation import Allocation, Share, Use
from hami_plugin.model.devices import MIB, Device, Usage
from hami_plugin.model.pods import Pod
from hami_plugin.node.attribution import Measured
from hami_plugin.node.fractions import held_key
from hami_plugin.node.usage import Meter
from hami_plugin.telemetry.metrics import Gauges, exposition
from tests.support.clocked import clocked
from tests.support.pods import GPU, pod


def allocation(uid, folder=""):
    made = pod("p", {GPU: 1})
    made["metadata"]["uid"] = uid
    return Allocation(
        vendor="nvidia",
        resource=GPU,
        pod_uid=uid,
        container_name="main",
        shares=(Share("card", 1000),),
        pod=Pod.parse(made),
        folder=folder,
    )


class Node:
    """One card, whose holders use what `figures` has for their folder."""

    def __init__(self, *allocations, poll_interval=10):
        self.allocations, self.figures = list(allocations), {"": {"memory_bytes": 5}}
        self.measured = {}
        self.core = core = SimpleNamespace(
            ledger=SimpleNamespace(allocations=lambda: self.allocations),
            runners={"nvidia": SimpleNamespace(vendor=self)},
            state=SimpleNamespace(devices=[Device("nvidia", "card", 0, "", 4)]),
        )
        self.meter = Meter(core, SimpleNamespace(measured=lambda: self.measured), poll_interval)

    async def usage(self, allocations):
        return [Use(each, 0, **self.figures[each.folder]) for each in allocations]

    @property
    def readings(self):
        return self.meter.readings(self.allocations)

    @property
    def used(self):
        return [each.use.memory_bytes for each in self.readings]


@pytest.mark.parametrize(("poll_interval", "period"), [(2, 2), (300, 10)])
@clocked
async def test_use_is_sampled_at_each_poll_and_at_least_every_ten_seconds(poll_interval, period):
    node = Node(allocation("a"), poll_interval=poll_interval)
    sampling = asyncio.create_task(node.meter.run())
    await asyncio.sleep(0.1)
    for amount in range(10):
        node.figures[""]["memory_bytes"] = amount
        await asyncio.sleep(period)
        assert node.used == [amount]
    sampling.cancel()


@clocked
async def test_a_pod_that_took_anothers_name_has_its_share_at_once_and_never_the_others_use():
    node = Node(allocation("a"))
    await node.meter.sample()
    node.allocations = [allocation("b")]
    assert [(each.memory_bytes, each.use.memory_bytes) for each in node.readings] == [(1000 * MIB, None)]


@clocked
async def test_figures_are_withdrawn_when_sampling_has_stopped():
    node = Node(allocation("a"))
    await node.meter.sample()
    await asyncio.sleep(59)
    assert node.used == [5]
    await asyncio.sleep(2)
    assert node.used == [None]


@clocked
async def test_a_busy_container_does_not_seem_idle_as_its_sample_ages(monkeypatch):
    node = Node(allocation("a"))
    node.figures[""]["active_at"] = began = time.time()
    monkeypatch.setattr(time, "time", lambda: began)
    await node.meter.sample()
    monkeypatch.setattr(time, "time", lambda: began + 9)
    assert node.readings[0].idle_seconds == 0


@clocked
async def test_idleness_counts_from_the_first_of_an_unbroken_run_of_idle_samples(monkeypatch):
    node, seen = Node(allocation("a")), []
    for moment, percent in ((100, 0), (110, 0), (120, 0), (130, 50), (140, 0), (150, 0)):
        monkeypatch.setattr(time, "time", lambda moment=moment: moment)
        node.figures[""]["busy_percent"] = percent
        await node.meter.sample()
        seen.append(node.readings[0].idle_seconds)
    assert seen == [0, 10, 20, 0, 0, 10]


@clocked
async def test_two_claims_of_one_container_on_one_device_are_summed():
    node = Node(first := allocation("a", "one"), replace(first, folder="two"))
    node.figures = {"one": {"memory_bytes": 5}, "two": {"memory_bytes": 70}}
    await node.meter.sample()
    add_containers(gauges := Gauges(), node.readings)
    lines = exposition(gauges).decode().splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("hami_plugin_container_memory_used")] == ["75.0"]


@clocked
async def test_one_vendors_failure_costs_no_other_its_figures():
    async def fail(allocations):
        raise OSError("unreadable")

    node = Node(replace(allocation("b"), vendor="ascend"), allocation("a"))
    node.core.runners = {"ascend": SimpleNamespace(vendor=SimpleNamespace(usage=fail)), **node.core.runners}
    await node.meter.sample()
    assert node.used == [None, 5]


@clocked
async def test_work_that_the_driver_saw_outranks_the_limiters_older_clock(monkeypatch):
    node, seen = Node(allocation("a")), []
    node.figures[""]["active_at"] = 100
    for moment, percent in ((1000, 0), (1010, 50), (1020, 0)):
        monkeypatch.setattr(time, "time", lambda moment=moment: moment)
        node.measured = {held_key(node.allocations[0], 0): Measured(1, 5, percent)}
        await node.meter.sample()
        seen.append(node.readings[0].idle_seconds)
    assert seen == [900, 0, 10]


@pytest.mark.parametrize(("busy_percent", "idle_seconds"), [(0, 0), (50, None)])
@clocked
async def test_a_container_with_no_figure_of_its_own_is_idle_only_on_an_idle_device(busy_percent, idle_seconds):
    node = Node(allocation("a"))
    node.core.state.devices = [replace(node.core.state.devices[0], usage=Usage(busy_percent=busy_percent))]
    await node.meter.sample()
    assert node.readings[0].idle_seconds == idle_seconds
