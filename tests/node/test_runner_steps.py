"""When a vendor may change the host, and when it must leave it alone."""

import asyncio
from unittest import mock

import pytest

from hami_plugin.errors import CommandError
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.node.ownership import Owner
from hami_plugin.node.runner import VendorRunner
from tests.support.clocked import clocked


def runner_of(bench, owner=Owner.OURS):
    runner = VendorRunner(
        bench.configured, bench, lambda: asyncio.sleep(0, owner), lambda: runner.inventory(IdsInUse())
    )
    return runner


async def run_for(seconds, *loops):
    tasks = [asyncio.create_task(loop) for loop in loops]
    ended, _ = await asyncio.wait(tasks, timeout=seconds)
    for task in tasks:
        task.cancel()
    assert not ended


def break_driver(bench):
    bench.vendor.probe = mock.AsyncMock(side_effect=CommandError("the driver is not loaded"))


@pytest.mark.parametrize(("owner", "cleans"), [(Owner.OURS, True), (Owner.NEXT, False), (Owner.THEIRS, False)])
@clocked
async def test_nothing_is_cleaned_up_beside_another_plugin_or_daemon(bench, owner, cleans):
    node = bench("t4")
    node.vendor.clean_up = mock.AsyncMock()
    runner = runner_of(node, owner)
    await run_for(1, runner.poll())
    await runner.prepare()  # as before the other one appeared
    await run_for(60, runner.clean_up())
    assert node.vendor.clean_up.called == cleans


@pytest.mark.parametrize("missing", ["a probe", "devices", "the preparation"])
@clocked
async def test_nothing_is_cleaned_up_until_the_hardware_is_known_and_prepared(bench, missing):
    node = bench("t4")
    node.vendor.clean_up = mock.AsyncMock()
    if missing == "devices":
        break_driver(node)
    await node.configured.tracker.probe()  # without the runner's own, these devices are as good as remembered
    runner = runner_of(node)
    runner.inventory(IdsInUse())
    if missing != "a probe":
        await run_for(1, runner.poll())
    await runner.prepare()
    if missing == "the preparation":
        runner.reconfigured()
    await run_for(60, runner.clean_up())
    node.vendor.clean_up.assert_not_called()


@pytest.mark.parametrize("missing", [None, "devices", "a good config"])
@clocked
async def test_the_host_is_prepared_only_for_devices_that_can_be_offered(bench, missing):
    node = bench("t4", config="nvidia: [" if missing == "a good config" else None)
    node.vendor.prepare = mock.AsyncMock(return_value=False)
    if missing == "devices":
        break_driver(node)
    await run_for(30, runner_of(node).poll())
    assert node.vendor.prepare.called == (missing is None)


@clocked
async def test_a_driver_that_is_not_up_yet_is_looked_for_between_polls(bench):
    node = bench("t4", poll_interval=60)
    break_driver(node)
    await run_for(10, runner_of(node).poll())
    assert node.vendor.probe.call_count == 4


@pytest.mark.parametrize("is_broken", [False, True])
@clocked
async def test_optional_queries_rest_while_the_driver_fails(bench, is_broken):
    node = bench("inf1.6xlarge")
    if is_broken:
        break_driver(node)
    runner = runner_of(node)
    with mock.patch.object(node.vendor.context.queries, "retry_one") as retry:
        await run_for(30, runner.poll(), runner.clean_up())
    assert retry.called != is_broken


@clocked
async def test_a_failed_first_probe_leaves_what_is_remembered(bench):
    node = bench("t4")
    node.state.file("nvidia").save(remembered := {"faults": {"GPU-0": "it smokes"}, "facts": {"of": "a later form"}})
    node.restart()
    break_driver(node)
    await run_for(1, runner_of(node).poll())
    assert node.state.file("nvidia").load() == remembered


@clocked
async def test_a_recovery_is_confirmed_without_waiting_for_three_polls(bench):
    node = bench("t4", poll_interval=60)
    tracker = node.configured.tracker
    await tracker.probe()
    tracker.health.add_faults({node.vendor.devices()[0].id: Fault("it smokes", Remedy.RESET)})
    await run_for(5, runner_of(node).poll())
    assert tracker.health.faults == {}
