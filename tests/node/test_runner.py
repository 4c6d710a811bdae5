"""What a vendor's loops do at each turn, on a clock that jumps."""

import asyncio
from types import SimpleNamespace

import pytest

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.node.ownership import Owner
from hami_plugin.node.runner import VendorRunner
from hami_plugin.vendors.nvidia.feedback import Feedback
from tests.support.clocked import clocked

SOFT = "nodes: [{name: node-1, hami-vnpu-core: true}]"


class Node:
    """One runner. `shown` gets the codes of the problems each time that the node is described."""

    def __init__(self, bench):
        self.shown, self.standing = [], Owner.OURS
        self.runner = VendorRunner(
            bench.configured, SimpleNamespace(allocations=lambda vendor: []), self.ask_standing, self._describe
        )

    def _describe(self):
        self.shown.append([problem.code for problem in self.runner.inventory(IdsInUse()).problems])

    async def ask_standing(self):
        return self.standing

    async def start(self):
        self.polling = asyncio.create_task(self.runner.poll())
        await asyncio.sleep(1)
        return self

    async def next_poll(self):
        self.shown = []
        await asyncio.sleep(10)
        return self.shown


@pytest.mark.parametrize(
    ("profile", "config"), [("t4", None), ("910b3", None), ("910b3", SOFT), ("inf1.6xlarge", None)]
)
@clocked
async def test_a_poll_that_changes_nothing_describes_the_node_once(bench, profile, config):
    node = await Node(bench(profile, node=config)).start()
    assert await node.next_poll() == [[]]


@pytest.mark.parametrize(("profile", "config"), [("t4", None), ("910b3", SOFT)])
@clocked
async def test_what_a_preparation_finds_shows_without_another_poll(bench, tmp_path, profile, config):
    made = bench(profile, node=config, limiter_source=tmp_path / "late")
    node = await Node(made).start()
    (made.machine.folder / "limiters").rename(tmp_path / "late")
    assert await node.next_poll() == [["LimiterMissing"], []]


@clocked
async def test_so_does_a_chip_that_could_be_opened_for_sharing_at_a_later_try(bench):
    made = bench("910b3", node=SOFT)
    with made.machine.edit() as state:
        state["refused"] = ["device-share -i 3"]
    node = await Node(made).start()
    with made.machine.edit() as state:
        state["refused"] = []
    await asyncio.sleep(60)
    assert await node.next_poll() == [["DeviceUnhealthy"], []]


@clocked
async def test_so_do_a_refusal_its_end_and_a_vendors_own_news(bench):
    made, outcomes = bench("t4"), [Refusal("the disk is full"), False, True]
    node = await Node(made).start()

    async def prepare():
        if isinstance(outcome := outcomes.pop(0), Refusal):
            raise outcome
        return outcome

    made.vendor.prepare = prepare
    assert await node.next_poll() == [[], ["NodeNotPrepared"]]
    assert await node.next_poll() == [["NodeNotPrepared"], []]
    assert await node.next_poll() == [[], []]


@pytest.mark.parametrize(("priorities", "passes"), [(False, [10, 40]), (True, [*range(5, 50, 5)])])
@clocked
async def test_containers_are_regulated_at_their_own_pace_and_let_go_within_a_poll(bench, priorities, passes):
    made, calls = bench("t4"), []
    node = await Node(made).start()
    began = clock.now()

    async def note(*allocations):
        calls.append(round(clock.now() - began))

    made.vendor.regulate = made.vendor.stop_regulating = note
    made.vendor.regulating_seconds = Feedback(priorities).period(10)
    regulating = asyncio.create_task(node.runner.regulate(made.vendor))
    await asyncio.sleep(46)
    node.standing = Owner.THEIRS
    await asyncio.sleep(10)
    regulating.cancel()
    await node.runner.stop()
    assert calls == [passes[0], *passes]  # the first lifts what an earlier daemon left


@clocked
async def test_cache_folders_are_looked_at_four_times_in_a_grace_period(bench):
    made, looks = bench("t4", cleanup_grace=120), []
    (left := made.host.path("/usr/local/vgpu/containers/unit_left")).mkdir(parents=True)
    made.cached = lambda: looks.append(1) or made.snapshot([])
    for _ in range(12):
        await made.vendor.clean_up(made)
        await asyncio.sleep(10)
    assert (len(looks), left.exists()) == (4, True)
