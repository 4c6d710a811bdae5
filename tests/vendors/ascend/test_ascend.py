import asyncio
import itertools
import json

import pytest

from hami_plugin.errors import ParseError, Refusal
from hami_plugin.vendors.ascend import npu_smi
from tests.support.pods import B3, ascend_assignment, ascend_pod, chips, container, pod, segment

REGISTER = "hami.io/node-register-Ascend910B3"
SOFT_NODE = "nodes: [{name: node-1, hami-vnpu-core: true}]"


def chip_config(templates, name="910B3"):
    fields = {"commonWord": "Ascend910B3", "resourceName": B3, "memoryAllocatable": 65536, "aiCore": 20}
    return {"vnpus": {"configs": [{"chipName": name, **fields, "templates": templates}]}}


def edit_chips(npu, **by_field):
    with npu.machine.edit() as state:
        for field, values in by_field.items():
            for chip, value in zip(state["ascend"]["devices"], values, strict=False):
                chip[field] = value


def refuse(npu, *words):
    with npu.machine.edit() as state:
        state["refused"] = list(words)


def soft_pod(chip, memory, cores):
    keys = {"hami.io/Ascend910B3-devices-allocated": segment("Ascend910B3", (chip, memory, cores)) + ";"}
    return pod("soft", {B3: 1}, annotations=keys | {"huawei.com/vnpu-mode": "hami-core"})


@pytest.mark.parametrize("sizes", list(itertools.permutations([32768, 8192, 16384])))
def test_the_count_is_memory_over_the_smallest_template_in_any_order(bench, sizes):
    npu = bench("910b3", chip_config([{"name": f"vir{size}", "memory": size} for size in sizes]))
    assert sum(npu.scan().resources[0].counts()) == 64
    assert {chip["count"] for chip in json.loads(npu.desired_node()[REGISTER])} == {8}


def test_the_count_is_one_without_templates_and_the_node_overrides_it(bench):
    assert bench("910b3", chip_config([])).scan().devices[0].shares == 1
    assert bench("910b3", node="nodes: [{name: node-1, vDeviceCount: 3}]").scan().devices[0].shares == 3


def test_the_register_is_in_upstreams_form(bench):
    npu = bench("910a")
    npu.scan()
    entry = '"index":4,"count":15,"devmem":32768,"devcore":30,"type":"Ascend910A","numa":1,"health":true'
    assert (
        f'{{"id":"{chips(npu.machine)[4]}",{entry},"custominfo":{{"NetworkID":1}}}}'
        in npu.desired_node()["hami.io/node-register-Ascend910A"]
    )
    assert npu.desired_node()["hami-vnpu-core"] == "false"
    assert next(npu.inventory.resources[0].units()).id == f"{chips(npu.machine)[0]}-0"


@pytest.mark.parametrize(
    ("profile", "groups"), [("910b3", [0] * 8), ("910b-box16", [0] * 8 + [1] * 8), ("910c", [0] * 16)]
)
def test_network_ids_follow_the_measured_links(bench, profile, groups):
    assert [device.group for device in bench(profile).scan().devices] == groups


def test_network_ids_fall_back_to_upstreams_rule(bench):
    npu = bench("910b3")
    refuse(npu, "topo")
    assert [device.group for device in npu.scan().devices] == [0] * 4 + [1] * 4
    assert "links between chips" in npu.problems["QueryFailed"]


def test_card_chip_logic_and_physical_ids_are_kept_apart(bench):
    npu = bench("310p3-duo", node="nodes: [{name: node-1, filterDevices: {index: [2]}}]")
    edit_chips(npu, physical=[6, 4, 3, 1])
    assert [(d.index, d.minor, d.shares) for d in npu.scan().devices] == [(0, 6, 0), (1, 4, 0), (2, 3, 7), (3, 1, 7)]
    grant = npu.grant(ascend_pod("p", chips(npu.machine)[3], "vir01", 3072, "Ascend310P"))
    assert grant.env == {"ASCEND_VISIBLE_DEVICES": "1", "ASCEND_VNPU_SPECS": "vir01"}


def test_a_missing_910c_chip_leaves_a_gap_so_that_pairs_stay_cards(bench):
    npu = bench("910c")
    npu.machine.set_fault("ascend", 2, "lost")
    assert [device.index for device in npu.scan().devices][:4] == [0, 1, 3, 4]


def test_physical_ids_without_phyid_remap(bench):
    npu = bench("310p3-duo")
    refuse(npu, "phyid-remap")
    assert [device.minor for device in npu.scan().devices] == [0, 1, 2, 3]
    assert set(npu.problems) == {"PhysicalIdsAssumed", "ChipMemoryDiffers"}


def test_unknown_physical_ids_are_a_named_problem_until_the_node_maps_them(bench):
    npu = bench("310p3-duo", node="nodes: [{name: node-1, physicalIds: {5/1: 7}}]")
    edit_chips(npu, physical=[4, 5, 6, 7])
    refuse(npu, "phyid-remap")
    assert [(device.minor, device.shares) for device in npu.scan().devices] == [(None, 0)] * 3 + [(7, 7)]
    assert "physicalIds: {5/0: N}" in npu.problems["PhysicalIdUnknown"]


def test_fixed_facts_are_read_once_and_together(bench):
    npu = bench("910b-box16")
    with npu.machine.edit() as state:
        state["delay"] = 0.01
    npu.scan()
    assert npu.host.most_at_once == 16
    npu.host.calls.clear()
    npu.scan(3)
    assert npu.host.calls == ["info"] * 3


def test_a_failed_query_or_a_restart_never_changes_an_id(bench):
    npu = bench("910b3")
    before = npu.scan().devices
    refuse(npu, "board", "phyid-remap", "topo", "-m")
    assert npu.restart().scan().devices == before
    npu.machine.set_mood("npu-smi", "garbage")
    assert npu.restart().scan().devices == before


def test_a_successful_read_wins_over_memory(bench):
    npu = bench("910b3")
    npu.scan()
    edit_chips(npu, die=["00000001 00000002 00000003 00000004 00000005"])
    assert npu.restart().scan().devices[0].id == "00000001-00000002-00000003-00000004-00000005"


def test_a_chip_whose_card_id_changed_is_not_listed_twice(bench):
    npu = bench("310p3")
    npu.scan()
    edit_chips(npu, card=[1792])
    assert [(d.id, d.healthy, d.shares) for d in npu.restart().scan().devices] == [(chips(npu.machine)[0], True, 7)]


def test_an_unread_die_id_keeps_its_stand_in_while_a_pod_holds_it(bench):
    npu = bench("910b3")
    refuse(npu, "board -i 2")
    assert npu.scan().devices[2].id == "Ascend910B3-2"
    refuse(npu)
    asyncio.run(npu.configured.tracker.retry_optional_query())
    ids = chips(npu.machine)
    assert [d.id for d in npu.scan(held=["Ascend910B3-2"]).devices] == [*ids[:2], "Ascend910B3-2", *ids[3:]]
    assert [d.id for d in npu.scan().devices] == ids


def test_early_ids_last_until_the_api_shows_that_no_pod_holds_them(bench):
    npu = bench("910b3")
    ids, early = chips(npu.machine), [f"Ascend910B3-{i}" for i in range(8)]
    assert [d.id for d in npu.scan(held=["Ascend910B3-1-0"]).devices] == early
    assert [d.id for d in npu.restart().scan(complete=False).devices] == early
    assert [d.id for d in npu.scan(held=[early[1], ids[7]]).devices] == [*early[:7], ids[7]]
    assert [d.id for d in npu.scan().devices] == ids


def test_a_chip_missing_from_the_config_is_named_and_the_others_serve(bench):
    npu = bench("910b3")
    edit_chips(npu, name=["910B3-9"])
    assert [device.shares for device in npu.scan().devices] == [0] + [4] * 7
    assert "'910B3-9', only 910A, 910B2, 910B3" in npu.problems["ChipNotConfigured"]


def test_templates_that_the_driver_renamed_are_named(bench):
    npu = bench("910b3")
    edit_chips(npu, templates=[["vir05_1c_15g", "vir10_3c_32g"]] * 8)
    with pytest.raises(Refusal, match="no template vir05_1c_16g, only vir05_1c_15g"):
        npu.grant(ascend_pod("p", chips(npu.machine)[0]))
    assert "vir05_1c_16g" in npu.problems["TemplateUnknown"]
    assert npu.grant(ascend_pod("p", chips(npu.machine)[0], "vir10_3c_32g", 32768)).env


@pytest.mark.parametrize("fault", ["Warning", "Critical", "UNKNOWN", "lost"])
def test_a_chip_comes_back_after_three_good_probes_in_a_row(bench, fault):
    npu, healthy = bench("910b3"), []
    npu.scan()
    for state in (fault, None, None, fault, None, None, None):
        npu.machine.set_fault("ascend", 3, state)
        healthy.append([device.index for device in npu.scan().devices if not device.healthy])
    assert healthy == [[3]] * 6 + [[]]


def test_a_failing_cli_keeps_the_last_health_for_three_polls(bench):
    npu = bench("910b3")
    npu.scan()
    npu.machine.set_mood("npu-smi", "fail")
    assert [npu.scan().devices[0].healthy for _ in range(4)] == [True, True, True, False]
    assert "refuses this call" in npu.inventory.devices[0].fault.evidence
    npu.machine.set_mood("npu-smi", "ok")
    assert all(device.healthy for device in npu.scan(3).devices)


def test_a_table_cut_short_is_an_error_and_not_a_smaller_node(bench):
    lines = bench("910b3").machine.call("npu-smi", ["info"]).stdout.splitlines()
    with pytest.raises(ParseError, match="cut short"):
        npu_smi.parse_info("\n".join(lines[:6]))


def test_two_containers_on_one_chip_get_their_own_templates(bench):
    npu = bench("910b3")
    chip = chips(npu.machine)[0]
    keys = ascend_assignment((chip, "vir10_3c_32g", 32768), (chip, "vir05_1c_16g", 16384))
    both = pod("p", container({B3: 1}, "a"), container({B3: 1}, "b"), annotations=keys)
    assert [npu.grant(both, i).env["ASCEND_VNPU_SPECS"] for i in (0, 1)] == ["vir10_3c_32g", "vir05_1c_16g"]


def test_whole_chips_keep_the_order_of_the_annotation(bench):
    npu = bench("910b3")
    ids = chips(npu.machine)
    keys = {"hami.io/Ascend910B3-devices-allocated": segment("Ascend910B3", (ids[6], 65536, 0), (ids[1], 65536, 0))}
    assert npu.grant(pod("p", {B3: 2}, annotations=keys)).env == {"ASCEND_VISIBLE_DEVICES": "6,1"}


@pytest.mark.parametrize(
    ("template", "memory", "reason"),
    [
        (None, 16384, "would get the whole chip"),
        ("vir10_3c_32g", 16384, "larger than its 16384 MiB"),
        ("$(reboot)", 16384, "is unknown"),
        (None, 70000, "which holds 65536"),
    ],
)
def test_a_hand_written_slice_is_checked(bench, template, memory, reason):
    npu = bench("910b3")
    with pytest.raises(Refusal, match=reason):
        npu.grant(ascend_pod("p", chips(npu.machine)[0], template, memory))


def test_soft_slicing_opens_each_chip_and_gives_quotas(bench):
    npu = bench("910b3", node="nodes: [{name: node-1, hami-vnpu-core: true, deviceCoreScaling: 1.5}]")
    edit_chips(npu, unshareable=[True])
    grant = npu.grant(soft_pod(chips(npu.machine)[2], 5000, 40))
    assert grant.env == {
        "ASCEND_VISIBLE_DEVICES": "2",
        "NPU_MEM_QUOTA": "5000",
        "NPU_PRIORITY": "40",
        "NPU_GLOBAL_SHM_PATH": "/hami-shared-region/2_global_registry",
        "NPU_LOCAL_SHM_PATH": "/hami-vnpu-shmem/vnpu_local_shmem",
    }
    sources = {mount.container_path: npu.host.path(mount.host_path) for mount in grant.mounts}
    assert sources["/etc/ld.so.preload"].read_text() == "/hami-vnpu-core/libvnpu.so\n"
    assert (sources["/hami-vnpu-core"] / "libvnpu.so").is_file()
    assert sources["/hami-vnpu-shmem"].stat().st_mode & 0o777 == 0o777
    assert [chip["shared"] for chip in npu.machine.read()["ascend"]["devices"]] == [False] + [True] * 7
    assert [(c["devcore"], c.get("health")) for c in json.loads(npu.desired_node()[REGISTER])] == [(150, None)] + [
        (150, True)
    ] * 7
    assert npu.desired_node()["hami-vnpu-core"] == "true"


def test_sharing_is_not_switched_on_under_a_vnpu(bench):
    npu = bench("910b3", node=SOFT_NODE)
    edit_chips(npu, vnpus=[[{"id": 100, "container": "f" * 12, "status": 1, "template": "vir05_1c_16g"}]])
    assert "still has vNPUs" in npu.scan().devices[0].fault.evidence
    assert not npu.machine.read()["ascend"]["devices"][0]["shared"]


def test_a_pod_in_the_wrong_mode_is_refused(bench):
    hard = bench("910b3")
    chip = chips(hard.machine)[0]
    with pytest.raises(Refusal, match="this node slices by template"):
        hard.grant(soft_pod(chip, 5000, 0))
    soft = bench("910b3", node=SOFT_NODE, limiter_source=None)
    insistent = ascend_pod("p", chip)
    insistent["metadata"]["annotations"]["huawei.com/vnpu-mode"] = "template"
    with pytest.raises(Refusal, match="soft-slicing mode cannot make"):
        soft.grant(insistent)
    with pytest.raises(Refusal, match=r"libvnpu\.so is missing"):
        soft.grant(soft_pod(chip, 5000, 0))
    assert soft.grant(ascend_pod("p", chip, None, 65536)).env == {"ASCEND_VISIBLE_DEVICES": "0"}


def test_a_node_entry_without_the_key_means_hard_mode(bench):
    config = chip_config([])
    config["vnpus"]["hamiVnpuCore"] = True
    assert bench("910b3", config).scan().devices[0].mode == "hami-core"
    assert bench("910b3", config, "nodes: [{name: node-1}]").scan().devices[0].mode == ""
