"""What the rules under `devices` make of a node's cards."""

import json

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.model import description
from hami_plugin.node.renaming import name_clashes
from tests.support.pods import B3, GPU, VGPU, VGPU_CORES, VGPU_MEMORY, cards, gpu_pod

V100 = "example.com/v100"
REGISTER = "hami.io/node-nvidia-register"
EXAMPLE = (
    {"index": [0], "mode": "whole"},
    {"index": [1], "devicesplitcount": 4},
    {"index": [3], "mode": "whole", "resourceName": V100},
)


def ruled(*rules, key="nodeconfig", **settings):
    return {key: [{"name": "node-1", "devices": list(rules), **settings}]}


def shares(found):
    return [device.shares for device in found.devices]


def amounts(found):
    return {resource.name: sum(resource.counts()) for resource in found.resources}


def warnings(found):
    return [problem.message for problem in found.problems if problem.code == "ConfigWarning"]


def test_each_card_gets_its_own_shares_and_a_renamed_one_is_left_out_of_the_register(bench):
    gpu = bench("l4", node=ruled(*EXAMPLE))
    found = gpu.scan()
    assert (shares(found), amounts(found), warnings(found)) == ([1, 4, 10, 1], {GPU: 15, V100: 1}, [])
    annotations = gpu.desired_node()
    registered = [(entry["count"], entry["mode"]) for entry in json.loads(annotations[REGISTER])]
    assert registered == [(1, "whole"), (4, "hami-core"), (10, "hami-core")]
    assert cards(gpu.machine)[3] not in json.dumps(annotations)
    assert description.labels(found)["hami-plugin.io/nvidia.sharing"] == "mixed"


def test_under_volcano_a_renamed_card_counts_in_none_of_the_three_resources(bench):
    gpu = bench("l4", node=ruled(*EXAMPLE), scheduler="volcano")
    assert amounts(gpu.scan()) == {VGPU: 15, VGPU_MEMORY: 3 * 23034, VGPU_CORES: 300, V100: 1}
    assert gpu.desired_node()["volcano.sh/node-vgpu-register"].count(",hami-core:") == 3


def test_the_reported_totals_leave_a_renamed_card_out(bench):
    registered, renamed = bench("l4", node=ruled(*EXAMPLE, reportnodecapacity=True)).scan().resources
    assert (registered.totals["nvidia.com/gpucores"], renamed.totals) == (300, {})


def test_without_a_scheduler_other_cards_keep_one_share(bench):
    assert amounts(bench("l4", node=ruled(*EXAMPLE), scheduler="none").scan()) == {GPU: 6, V100: 1}


@pytest.mark.parametrize(
    ("rename", "expected"), [(False, {GPU: 13, V100: 1}), (True, {f"{GPU}.shared": 12, GPU: 1, V100: 1})]
)
def test_some_cards_stay_whole_beside_time_sliced_ones(bench, rename, expected):
    slicing = {"renameByDefault": rename, "resources": [{"name": GPU, "replicas": 8}]}
    config = {"version": "v1", "sharing": {"timeSlicing": slicing}}
    assert amounts(bench("l4", config=config, node=ruled(*EXAMPLE), scheduler="none").scan()) == expected


def test_a_whole_card_is_not_oversubscribed(bench):
    whole, shared, *_ = bench("l4", node=ruled(*EXAMPLE, devicememoryscaling=2, devicecorescaling=2)).scan().devices
    assert (whole.offered_memory_mib, whole.offered_cores) == (23034, 100)
    assert (shared.offered_memory_mib, shared.offered_cores) == (2 * 23034, 200)


def test_a_small_pod_on_a_whole_card_is_held_to_what_it_was_assigned(bench):
    gpu = bench("l4", node=ruled(*EXAMPLE))
    assert gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0))).env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "1000m"


def test_an_assignment_of_a_renamed_card_is_refused(bench):
    gpu = bench("l4", node=ruled(*EXAMPLE))
    with pytest.raises(Refusal, match="does not offer"):
        gpu.claim(gpu_pod("p", (cards(gpu.machine)[3], 1000, 0)))


@pytest.mark.parametrize("soft", [False, True])
def test_ascend_chips_take_the_same_rules(bench, soft):
    rules = *EXAMPLE, {"index": [4], "resourceName": "example.com/slice", "devicesplitcount": 9}
    npu = bench("910b3", node=ruled(*rules, key="nodes", **{"hami-vnpu-core": soft, "vDeviceCount": 2}))
    found = npu.scan()
    slices = 9 if soft else 4  # no more than templates fit, since no scheduler counts the memory
    assert amounts(found) == {B3: 13, V100: 1, "example.com/slice": slices}
    assert len(json.loads(npu.desired_node()["hami.io/node-register-Ascend910B3"])) == 6


def test_a_mode_that_the_vendor_lacks_is_reported_and_not_applied(bench):
    found = bench("910b3", node=ruled({"index": [0], "mode": "mig"}, key="nodes")).scan()
    assert found.devices[0].policy.mode == "shared"
    assert "ascend devices have no mode mig" in warnings(found)[0]


@pytest.mark.parametrize(
    ("model", "matches"), [("A10", True), ("nvidia a10", True), ("NVIDIA-A10", True), ("A1", False), ("-", False)]
)
def test_a_model_matches_by_whole_words(bench, model, matches):
    found = bench("pcie", node=ruled({"model": [model], "mode": "whole"})).scan()
    assert set(shares(found)) == {1 if matches else 10}
    assert bool(warnings(found)) != matches


def test_indexes_and_uuids_add_up_and_a_model_narrows_them(bench):
    gpu = bench("l4")
    uuid = cards(gpu.machine)[2]
    rules = {"index": [0], "uuid": [uuid], "model": ["L4"], "mode": "whole"}, {"index": [], "mode": "whole"}
    found = bench("l4", node=ruled(*rules)).scan()
    assert shares(found) == [1, 10, 1, 10]
    (warning,) = warnings(found)
    assert "devices[1]: no device of this node matches" in warning


@pytest.mark.parametrize("selector", [{"index": [9]}, {"uuid": ["GPU-deadbeef"]}, {"model": ["T4"], "index": [0]}])
def test_a_rule_that_matches_nothing_is_reported(bench, selector):
    found = bench("l4", node=ruled(selector | {"mode": "whole"})).scan()
    (warning,) = warnings(found)
    assert shares(found) == [10] * 4
    assert "nodeconfig[0].devices[0]" in warning and "matches no device" in warning


def test_an_index_stays_with_its_card_when_the_cards_are_renumbered(bench):
    gpu = bench("l4", node=ruled({"index": [2], "mode": "whole", "resourceName": V100}))
    chosen = cards(gpu.machine)[2]
    gpu.scan()
    with gpu.machine.edit() as state:
        state["nvidia"]["devices"][0]["fault"] = "unlisted"
    found = gpu.restart().scan()
    assert [device.id for device in found.resources[1].devices] == [chosen]
    assert f"index 2 still selects {chosen}" in warnings(found)[0]


CLASHES = {
    "modes": ({"mode": "whole"}, {"mode": "shared"}, {GPU: 31}),
    "counts": ({"devicesplitcount": 2}, {"devicesplitcount": 3}, {GPU: 32}),
    "whole, then a count": ({"mode": "whole"}, {"devicesplitcount": 3}, {GPU: 31}),
    "a count, then whole": ({"devicesplitcount": 3}, {"mode": "whole", "resourceName": V100}, {GPU: 30, V100: 3}),
    "names": ({"resourceName": GPU}, {"resourceName": V100}, {GPU: 40}),
    "a name, then mig": ({"resourceName": V100}, {"mode": "mig"}, {GPU: 30, V100: 10}),
}


@pytest.mark.parametrize("case", CLASHES)
def test_of_two_rules_that_contradict_the_first_holds_and_the_second_is_reported(bench, case):
    first, second, expected = CLASHES[case]
    found = bench("l4", node=ruled({"index": [0]} | first, {"index": [0]} | second)).scan()
    (warning,) = warnings(found)
    assert amounts(found) == expected
    assert "devices[1]: it contradicts" in warning and "devices[0] for GPU-" in warning


def test_rules_that_set_different_things_add_up_also_across_entries(bench):
    node = ruled({"index": [0], "devicesplitcount": 2})
    node["nodeconfig"].append({"matchLabels": {"pool": "a"}, "devices": [{"model": ["L4"], "resourceName": V100}]})
    gpu = bench("l4", node=node)
    gpu.configured.reconfigure({"pool": "a"})
    assert (amounts(gpu.scan()), warnings(gpu.inventory)) == ({V100: 32}, [])


MALFORMED = {
    "selects no device": {"mode": "whole"},
    "sets nothing": {"index": [0]},
    "did you mean resourceName": {"index": [0], "resource_nam": V100},
    "has no value": {"index": None, "model": ["L4"], "mode": "whole"},
    "one of whole, shared, mig": {"index": [0], "mode": "exclusive"},
    "from 1 to 1000": {"index": [0], "devicesplitcount": 0},
    "a whole device has one share": {"index": [0], "mode": "whole", "devicesplitcount": 2},
    "the MIG profiles decide": {"index": [0], "mode": "mig", "devicesplitcount": 2},
    "and resourceName is set": {"index": [0], "mode": "mig", "resourceName": V100},
    "a resource name such as": {"index": [0], "resourceName": "v100"},
    "a domain of your own": {"index": [0], "resourceName": "kubernetes.io/v100"},
    "up to 64 characters": {"index": [0], "resourceName": f"example.com/{'v' * 60}"},
    "which the scheduler uses": {"index": [0], "resourceName": "nvidia.com/gpumem"},
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_rule_offers_nothing_and_says_why(bench, message):
    gpu = bench("l4", node=ruled(MALFORMED[message]))
    assert not gpu.scan().resources
    assert "devices[0]" in gpu.problems["ConfigInvalid"] and message in gpu.problems["ConfigInvalid"]


@pytest.mark.parametrize(
    "setting", [{"resourceCountName": V100}, {"resourceMemoryName": V100}, {"gpuMemoryFactor": 10}]
)
def test_a_key_that_is_said_to_have_no_effect_for_one_node_has_none(bench, setting):
    found = bench("t4", node=ruled(**setting), scheduler="volcano").scan()
    assert amounts(found) == {VGPU: 10, VGPU_MEMORY: 15360, VGPU_CORES: 100}
    assert "has no effect" in warnings(found)[0]


def test_one_card_is_put_in_mig_mode_and_the_others_are_left_alone(bench):
    gpu = bench("a100", node=ruled({"index": [2], "mode": "mig"}))
    gpu.tidy()
    assert [card["mig"] for card in gpu.machine.read()["nvidia"]["devices"]] == [index == 2 for index in range(8)]
    registered = [(entry["count"], entry["mode"]) for entry in json.loads(gpu.desired_node()[REGISTER])]
    assert registered[1:4] == [(10, "hami-core"), (7, "mig"), (10, "hami-core")]
    with pytest.raises(Refusal, match="together with a card without MIG"):
        gpu.claim(gpu_pod("both", *((card, 4864, 0) for card in cards(gpu.machine)[1:3])))


def test_on_a_mig_node_a_rule_takes_a_card_out_of_mig_mode(bench):
    gpu = bench("a100", node=ruled(*EXAMPLE, operatingmode="mig"))
    gpu.tidy()
    assert shares(gpu.inventory)[:4] == [1, 4, 7, 1]


def test_volcano_gets_no_mig_card_and_all_the_others(bench):
    gpu = bench("a100", node=ruled({"index": [7], "mode": "mig"}), scheduler="volcano")
    gpu.tidy()
    assert shares(gpu.inventory) == [10] * 7 + [0]
    assert "Volcano cannot mix MIG cards with others" in gpu.problems["MigUnavailable"]
    assert not any(card["mig"] for card in gpu.machine.read()["nvidia"]["devices"])


def test_instances_made_by_hand_stay_reserved_with_their_card(bench):
    gpu = bench("a100-single", node=ruled({"index": [0], "mode": "whole", "resourceName": V100}), mig_strategy="mixed")
    gpu.machine.call("nvidia-smi", ["-i", "0", "-mig", "1"])
    gpu.machine.call("nvidia-smi", ["mig", "-i", "0", "-cgi", "19:0", "-C"])
    assert amounts(gpu.scan()) == {V100: 1}
    assert "has MIG instances" in warnings(gpu.inventory)[0]


def test_one_name_for_two_vendors_is_reported(bench):
    found = bench("l4", node=ruled(EXAMPLE[2])).scan()
    assert not name_clashes([found])
    assert V100 in name_clashes([found, found])[1].message
