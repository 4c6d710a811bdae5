"""The kubelet's two calls, made in the test's own process."""

import asyncio

import pytest

from hami_plugin.errors import Refusal
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode
from tests.support.pods import GPU, cards, container, gpu_assignment, gpu_pod, pod, segment


@clocked
async def test_the_preference_follows_the_schedulers_choice(bench):
    node = await InProcessNode(bench("pcie")).start()
    card = cards(node.bench.machine)[5]
    node.bind(gpu_pod("p", (card, 1000, 0)))
    (preferred,) = await node.handler.prefer(GPU, node.ids(GPU), [], 1)
    assert preferred.startswith(card)


@clocked
async def test_a_refusal_in_a_preference_does_not_pass_to_a_call_of_another_size(bench):
    node = await InProcessNode(bench("t4")).start()
    assert await node.handler.prefer(GPU, node.ids(GPU), [], 2) == []
    card = cards(node.bench.machine)[0]
    node.bind(gpu_pod("p", (card, 1000, 0)))
    assert card in (await node.handler.allocate(GPU, node.ids(GPU)[:1])).env.values()


@clocked
async def test_without_a_scheduler_a_pod_that_the_preference_could_not_name_is_served(bench):
    node = await InProcessNode(bench("t4", scheduler="none")).start()
    ids = await node.handler.prefer(GPU, node.ids(GPU), [], 1)
    assert cards(node.bench.machine)[0] in (await node.handler.allocate(GPU, ids)).env.values()


@clocked
async def test_a_call_for_no_devices_is_refused(bench):
    node = await InProcessNode(bench("t4", scheduler="none")).start()
    with pytest.raises(Refusal, match="asked for no devices"):
        await node.handler.allocate(GPU, [])


@pytest.mark.parametrize(
    ("scheduler", "asked", "events"), [("hami", 1000, 0), ("hami", 1001, 1), ("none", 1_000_000, 0)]
)
@clocked
async def test_a_pod_is_told_only_when_a_scheduler_gave_it_less_than_it_asked_for(bench, scheduler, asked, events):
    node = await InProcessNode(bench("t4", scheduler=scheduler)).start()
    assignment = gpu_assignment(segment("NVIDIA", (cards(node.bench.machine)[0], 1000, 0)) + ";")
    node.bind(pod("p", container({GPU: 1, "nvidia.com/gpumem": asked}), annotations=assignment))
    await node.handler.allocate(GPU, await node.handler.prefer(GPU, node.ids(GPU), [], 1))
    await asyncio.sleep(1)
    assert len(node.events("AssignmentDiffers")) == events
