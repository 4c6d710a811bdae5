"""What the device plugin holds back while it knows too little of the node."""

import asyncio
from dataclasses import replace

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin import widening
from hami_plugin.model.devices import UnitKind
from hami_plugin.model.problems import Rival, RivalKind
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode
from tests.support.pods import GPU, gpu_pod

REGISTER = "hami.io/node-nvidia-register"


def is_on_trial(node):
    return "nvidia" in node.bench.state.file("first-install").load()["held_back"]


async def without_pods(bench):
    """Starts a node whose Node is known, and whose pods cannot be listed."""
    node = InProcessNode(bench("t4"))
    node.cluster.status = lambda method, path: 500 if "/pods?" in path else None
    await node.cluster.nodes.refresh()
    return await node.start(connected=False)


def bind_gpu_pod(node, name):
    return node.bind(gpu_pod(name, (node.core.state.devices[0].id, 1000, 0)))


@clocked
async def test_nothing_is_advertised_or_judged_before_the_pods_are_known(bench):
    node = await without_pods(bench)
    assert (REGISTER in node.cluster.annotations, is_on_trial(node)) == (False, True)
    node.cluster.status = lambda method, path: None
    await node.cluster.connect()
    await asyncio.sleep(3)
    assert (REGISTER in node.cluster.annotations, is_on_trial(node)) == (True, False)


@clocked
async def test_no_pod_is_served_before_the_other_pods_shares_are_known(bench):
    node = await without_pods(bench)
    bind_gpu_pod(node, "p")
    node.cluster.pods.error = "the list has failed"
    with pytest.raises(Refusal, match="did not confirm"):
        await node.handler.allocate(GPU, node.ids(GPU)[:1])


@clocked
async def test_a_pod_that_cannot_be_read_is_not_taken_for_deleted(bench):
    node = await InProcessNode(bench("t4")).start()
    node.listing = {pod.key: set() for pod in (bind_gpu_pod(node, "readable"), bind_gpu_pod(node, "unreadable"))}
    node.cluster.status = lambda method, path: 500 if path.endswith("/unreadable") else None
    with pytest.raises(Refusal, match="any of 2 pods"):
        await node.handler.allocate(GPU, node.ids(GPU)[:1])


@clocked
async def test_a_first_install_stays_on_trial_beside_another_plugin_and_without_its_node(bench, caplog):
    node = InProcessNode(bench("t4"))
    node.rivals = [Rival("nvidia", RivalKind.OTHER_PLUGIN)]
    await node.start()
    assert is_on_trial(node)
    node.cluster.store.put("nodes", node.cluster.store.node, "DELETED")
    node.cluster.deliver()
    node.rivals = []
    await asyncio.sleep(3)
    assert (is_on_trial(node), "failed and starts again" in caplog.text) == (True, False)


@pytest.mark.parametrize(("kind", "is_wider"), [(UnitKind.SHARE, True), (UnitKind.DEVICE, False)])
def test_whole_devices_are_never_too_wide_since_no_setting_narrows_them(bench, kind, is_wider):
    machine = bench("pcie")
    (resource,) = machine.scan().resources
    keys = machine.scheduler.vendor_keys["nvidia"]
    before = {REGISTER: keys.encode(replace(resource, devices=resource.devices[:1]))}
    given = widening.GivenConfig(per_node_file=False, any_setting=False)
    assert bool(widening.wider_than_before(given, keys, replace(resource, unit_kind=kind), before)) == is_wider


@clocked
async def test_a_vendor_that_had_no_devices_is_still_new_when_it_gets_some(bench):
    machine = bench("t4")
    await (await InProcessNode(machine).start()).tasks.stop()
    runners = InProcessNode(machine).core.runners
    assert [name for name, runner in runners.items() if runner.configured.has_served] == ["nvidia"]
