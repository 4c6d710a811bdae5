"""A list of the pods is costly for the API server, so one is made only where it can change an answer."""

import asyncio
import json

import pytest

from hami_plugin.kube.kubelet.checkpoint import FILE_NAME
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode
from tests.support.pods import CORE, GPU, gpu_pod, pod

LIST = "/pods?"


def give_to_unknown_pod(node, resource):
    entry = {"PodUID": "unknown", "ContainerName": "c", "ResourceName": resource, "DeviceIDs": node.ids(resource)[:1]}
    node.endpoints.folder.mkdir(parents=True)
    (node.endpoints.folder / FILE_NAME).write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))


@pytest.mark.parametrize(
    ("has_unknown_holder", "trouble", "lists"), [(True, None, 1), (False, None, 0), (True, "the watch is cut", 0)]
)
@clocked
async def test_after_a_change_of_pods(bench, has_unknown_holder, trouble, lists):
    node = await InProcessNode(bench("t4")).start()
    node.cluster.calls.clear()
    node.cluster.nodes.error = trouble
    if has_unknown_holder:
        give_to_unknown_pod(node, GPU)
    node.bind(pod("p", {}))
    await asyncio.sleep(0.2)
    assert len(node.requests("GET", LIST)) == lists


@pytest.mark.parametrize(
    ("profile", "resource", "has_unknown_holder", "lists"),
    [("inf1.6xlarge", CORE, True, 1), ("inf1.6xlarge", CORE, False, 0), ("t4", GPU, True, 0)],
)
@clocked
async def test_for_a_preference(bench, profile, resource, has_unknown_holder, lists):
    node = await InProcessNode(bench(profile, scheduler="none")).start()
    await node.tasks.stop()
    node.cluster.calls.clear()
    if has_unknown_holder:
        give_to_unknown_pod(node, resource)
    node.bind(pod("p", {resource: 1}))
    assert await node.handler.prefer(resource, node.ids(resource), [], 1)
    assert len(node.requests("GET", LIST)) == lists


@clocked
async def test_one_list_stands_in_for_many_single_reads(bench):
    node = await InProcessNode(bench("t4")).start()
    node.bind(gpu_pod("p", (node.core.state.devices[0].id, 1000, 0)))
    node.listing |= {f"default/gone-{i}": set() for i in range(20)}
    node.cluster.calls.clear()
    assert await node.handler.prefer(GPU, node.ids(GPU), [], 1)
    assert len(node.requests("GET", "/pods")) == 1
