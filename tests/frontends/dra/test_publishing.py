"""What the DRA front end writes, deletes and listens for, and when it holds back."""

import logging

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra.publisher import PREFIX, slice_name
from hami_plugin.model.description import CORDON
from hami_plugin.vendors.registry import dra_profiles
from tests.support.claims import GPUS, RETRY, claiming_pod
from tests.support.clocked import clocked
from tests.support.in_process_dra import InProcessDra, share
from tests.support.pods import cards

OURS, MIG_DRIVER = slice_name("node-1", GPUS, 0), "gpu.nvidia.com"


async def serving(machine):
    node = await InProcessDra(machine).start()
    return await node.serve()


@clocked
async def test_a_cordoned_device_is_tainted_until_the_cordon_is_lifted(bench):
    node = await serving(bench("t4"))
    node.cluster.annotate({CORDON: cards(node.bench.machine)[0]})
    await node.settle()
    assert node.published()["hami-gpu-0"]["taints"] == [{"key": "hami-plugin.io/cordoned", "effect": "NoSchedule"}]
    node.cluster.annotate({CORDON: None})
    await node.settle()
    assert "taints" not in node.published()["hami-gpu-0"]
    assert len(node.requests("resourceslices?dryRun")) == 1, "a change of a slice is no reason to ask for the features"


@clocked
async def test_a_cordoned_device_is_left_out_where_the_server_drops_taints(bench):
    node = await InProcessDra(bench("t4")).start()
    node.store.dropped_fields = ("taints",)
    await node.serve()
    assert list(node.published()) == ["hami-gpu-0"]
    node.cluster.annotate({CORDON: cards(node.bench.machine)[0]})
    await node.settle()
    assert node.published() == {}


@clocked
async def test_a_version_is_published_as_one_so_that_selectors_can_compare_it(bench):
    node = await serving(bench("t4"))
    assert node.published()["hami-gpu-0"]["attributes"]["cudaDriverVersion"] == {"version": "11.4.0"}


@clocked
async def test_another_programs_slices_are_deleted_only_under_a_name_that_this_daemon_publishes(bench):
    node = await InProcessDra(bench("t4", vendors="nvidia")).start()
    node.put_slice("nics", "nic.example.com")
    node.put_slice(f"{PREFIX}of-another-vendor", "neuron.aws.com")
    node.put_slice("nvidias-own", MIG_DRIVER)
    node.put_slice(f"{PREFIX}instances-that-are-gone", MIG_DRIVER)
    node.put_slice("of-the-driver-that-left", GPUS)
    await node.serve()
    assert set(node.slices) == {OURS, "nics", f"{PREFIX}of-another-vendor", "nvidias-own"}


@clocked
async def test_a_daemon_that_yields_takes_back_its_own_slices_and_no_others(bench):
    node = await serving(bench("t4"))
    node.other_drivers[GPUS] = "theirs.sock"
    await node.settle()
    node.put_slice("theirs", GPUS)
    await node.settle()
    assert set(node.slices) == {"theirs"}
    assert node.front_end.unready() == [], "the rival is the reason, and the node core gives it"


@clocked
async def test_no_slice_is_written_before_the_existing_ones_are_known(bench):
    node = await InProcessDra(bench("t4")).start()
    node.put_slice(OURS, GPUS)
    await node.serve(slices_listed=False)
    assert node.published() == {}
    await node.list_slices()
    await node.settle()
    assert (list(node.published()), node.slices[OURS]["spec"]["pool"]["generation"]) == (["hami-gpu-0"], 7)


@clocked
async def test_no_slice_is_written_before_the_pods_are_known(bench):
    node = InProcessDra(bench("t4"))
    await node.cluster.nodes.refresh()
    await node.start(connected=False)
    await node.serve()
    assert node.slices == {}
    await node.cluster.connect()
    await node.settle()
    assert list(node.published()) == ["hami-gpu-0"]


@clocked
async def test_the_slices_of_a_deleted_node_return_with_it(bench, caplog):
    node = await serving(bench("t4"))
    node.delete("nodes", "node-1")
    node.delete("resourceslices", OURS)
    await node.settle()
    assert node.slices == {}
    metadata = {"name": "node-1", "uid": "new", "annotations": {}, "labels": {}}
    node.store.put("nodes", {"metadata": metadata, "spec": {}, "status": {}})
    await node.settle()
    assert node.slices[OURS]["metadata"]["ownerReferences"][0]["uid"] == "new"
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


@clocked
async def test_a_driver_has_no_pool_before_its_vendor_has_been_looked_at(bench):
    node = InProcessDra(bench("t4"))
    assert [node.preparer.pools.of(driver) for driver in dra_profiles("nvidia")] == [None, None]


@clocked
async def test_it_listens_only_for_drivers_with_devices_and_not_while_an_earlier_daemon_serves_better(bench):
    node = InProcessDra(bench("t4"))
    node.add_earlier_daemon()
    node.cluster.status = lambda method, path: 403 if "resourceslices" in path and method == "POST" else None
    await node.start()
    await node.serve()
    assert node.front_end.registered() == {}
    node.cluster.status = lambda method, path: None
    await node.settle(10)
    assert node.front_end.registered() == {GPUS: True}


@clocked
async def test_a_refused_pod_is_woken_only_when_something_has_changed(bench):
    node = await serving(bench("t4"))
    waiting = node.admit(claiming_pod("p"), phase="Pending")
    with pytest.raises(Refusal):
        await node.prepare(node.book("p", share(minor=5), pods=[waiting]))
    await node.settle()
    assert RETRY not in node.store.objects["pods"]["p"]["metadata"]["annotations"]
    node.store.patch("nodes", "node-1", {"metadata": {"labels": {"pool": "blue"}}})
    await node.settle()
    assert RETRY in node.store.objects["pods"]["p"]["metadata"]["annotations"]
