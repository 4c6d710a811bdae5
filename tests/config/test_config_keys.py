"""Upstream's keys and entries: each is honoured, or named in a warning."""

import asyncio

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import AllocationRequest
from tests.config.test_config import CHIP, CLEAN

V1 = "version: v1\nsharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 3}]}}\n"
VISION = {"nodelabelselector": {"matchLabels": {"team": "vision"}}}


def warnings(found):
    return " ".join(problem.message for problem in found.scan().problems if problem.code == "ConfigWarning")


def vnpus(switches=""):
    return f"vnpus:\n  {switches}\n  configs:{CHIP}"


@pytest.mark.parametrize(
    ("config", "node", "shares", "warning"),
    [
        (CLEAN + "    someFutureKey: 1", None, 8, "configs[0].someFutureKey is not a known key and has no effect"),
        (vnpus("filterCache: false"), None, 8, "filterCache is not a known key and has no effect"),
        (CLEAN.replace("templates", "templats"), None, 1, "did you mean templates?"),
        (CLEAN.replace("vnpus", "vnpu"), None, 4, "did you mean vnpus?"),
        (CLEAN + CHIP.replace("8192", "16384"), None, 8, "an earlier entry has the chipName 910B3"),
        (vnpus("hamiVnpuMode: enpu"), None, 8, "enpu slicing is not supported"),
        (vnpus("hamiVnpuMode: hami-core\n  hamiCorePolicy: fixed"), None, 10, "hamiCorePolicy is not honoured"),
        (None, "nodes: [{name: node-1, vDeviceCount: 2, next: 1}]", 2, "nodes[0].next is not a known key"),
        (None, "nodes: [{nmae: node-1, vDeviceCount: 2}]", 4, "applies to no node"),
        (None, "nodes: [{name: node-1, vDeviceCount: 2}, {name: node-1}]", 2, "nodes[1] also matches this node"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_is_not_honoured_is_a_warning(bench, config, node, shares, warning):
    npu = bench("910b3", config, node)
    assert warning in warnings(npu)
    assert npu.inventory.devices[0].shares == shares


def test_a_repeated_entry_still_hides_its_devices(bench):
    entries = "{name: node-1, filterDevices: {index: [0]}}, {name: node-1, filterDevices: {index: [1]}}"
    assert [d.shares for d in bench("910b3", node=f"nodes: [{entries}]").scan().devices][:3] == [0, 0, 4]


@pytest.mark.parametrize(
    ("switches", "entry", "mode", "shares"),
    [
        ("hamiVnpuMode: hamiCore", None, "hami-core", 10),
        ("hamiVnpuMode: template\n  hamiVnpuCore: true", None, "", 8),
        ("hamiVnpuMode: hami-core", "", "hami-core", 10),
        ("hamiVnpuMode: hami-core", ", hami-vnpu-core: false", "", 8),
        ("deviceSplitCount: 6", ", hamiVnpuMode: hami-core", "hami-core", 6),
        ("deviceSplitCount: 6", ", hamiVnpuMode: hami-core, vDeviceCount: 2", "hami-core", 2),
    ],
)
def test_the_slicing_mode_and_its_count(bench, switches, entry, mode, shares):
    node = None if entry is None else f"nodes: [{{name: node-1{entry}}}]"
    device = bench("910b3", vnpus(switches), node).scan().devices[0]
    assert (device.mode, device.shares) == (mode, shares)


def expression(operator, *values):
    return {"nodelabelselector": {"matchExpressions": [{"key": "team", "operator": operator, "values": values}]}}


@pytest.mark.parametrize(
    ("selectors", "winner"),
    [
        ([{"name": "node-1"}, VISION, {"name": "*"}], 1),
        ([{"name": "*"}, VISION], 2),
        ([{"name": "other"}, {"name": "*"}], 2),
        ([VISION, expression("In", "vision", "speech")], 2),
        ([expression("Exists"), expression("DoesNotExist")], 1),
        ([expression("NotIn", "speech"), expression("NotIn", "vision")], 1),
    ],
)
def test_a_name_beats_a_selector_which_beats_the_star(bench, selectors, winner):
    entries = [each | {"devicesplitcount": number} for number, each in enumerate(selectors, 1)]
    gpu = bench("t4", node={"nodeconfig": entries})
    gpu.configured.reconfigure({"team": "vision"})
    assert gpu.scan().devices[0].shares == winner


@pytest.mark.parametrize(
    ("entries", "warning"),
    [
        ([{"name": "node-1"}, {"name": "*", "filterdevices": {"index": [0]}}], "filterdevices has no effect on this"),
        ([{"name": "node-1", "devicesplitcount": n} for n in (2, 3)], "is repeated with another value"),
        ([{"name": "node-1", "limitdelivery": "file"}], "limits reach a container as variables"),
    ],
)
def test_an_entry_that_loses_is_named(bench, entries, warning):
    assert warning in warnings(bench("t4", node={"nodeconfig": entries}))


def test_zero_in_an_entry_means_not_set(bench):
    gpu = bench("t4", node={"nodeconfig": [{"name": "node-1", "devicesplitcount": 0, "migstrategy": "none"}]})
    assert (warnings(gpu), gpu.inventory.devices[0].shares) == ("", 10)


def test_a_second_file_with_the_same_block_is_named(bench, tmp_path):
    (tmp_path / "second.yaml").write_text("nvidia: {deviceSplitCount: 2}")
    gpu = bench("t4", "nvidia: {deviceSplitCount: 3}")
    gpu.restart(config_file=f"{tmp_path}/config.yaml,{tmp_path}/second.yaml")
    assert "second.yaml: nvidia has no effect" in warnings(gpu)


@pytest.mark.parametrize(
    ("files", "shares"),
    [
        ({"node": "nodes:\n\t- name: node-1"}, 10),
        ({"config": "vnpus:\n\tconfigs: []"}, 10),
        ({"node": '{"nodeconfig": [\t'}, 0),
        ({"node": '{"nodeconfg": [\t'}, 0),
        ({"config": "vnpus: [\nnvidia: {}"}, 0),
    ],
)
def test_a_broken_file_stops_only_the_vendors_that_it_may_concern(bench, files, shares):
    assert bench("t4", **files).scan().devices[0].shares == shares


def test_a_file_that_was_cut_short_still_concerns_the_vendor_whose_block_it_lost(bench):
    gpu = bench("t4", "vnpus: []\nnvidia: {deviceSplitCount: 3}")
    gpu.scan()
    (gpu.folder / "config.yaml").write_text("vnpus: [")
    assert gpu.restart().scan().devices[0].shares == 3
    assert "last good config" in gpu.problems["ConfigInvalid"]


def time_sliced(gpu, count):
    (resource,) = gpu.scan().resources
    shares = gpu.vendor.shares_of(resource, list(resource.units())[:count])
    return resource, asyncio.run(
        gpu.vendor.container_edits(
            AllocationRequest(resource=resource, shares=shares, devices=resource.devices[:1], folder="folder"), gpu
        )
    )


def test_time_slicing_has_nvidias_ids_and_no_limiter(bench):
    gpu = bench("t4", V1 + "flags: {plugin: {deviceIDStrategy: index}}", scheduler="none", limiter_source=None)
    resource, grant = time_sliced(gpu, 2)
    assert list(resource.units_by_id) == [f"{resource.devices[0].id}::{number}" for number in range(3)]
    assert (grant.env, grant.mounts, gpu.problems) == ({"NVIDIA_VISIBLE_DEVICES": "0"}, [], {})


def test_time_slicing_can_rename_and_refuse_several(bench):
    strict = V1.replace("{resources", "{renameByDefault: true, failRequestsGreaterThanOne: true, resources")
    gpu = bench("t4", strict, scheduler="none")
    assert time_sliced(gpu, 1)[0].name == "nvidia.com/gpu.shared"
    with pytest.raises(Refusal, match="failRequestsGreaterThanOne"):
        time_sliced(gpu, 2)
