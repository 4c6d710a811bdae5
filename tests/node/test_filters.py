"""A hidden device stays hidden, however its id is written and however the devices are renumbered."""

import json

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU, cards, chips


def hiding(**rule):
    return {"nodeconfig": [{"name": "node-1", "filterdevices": rule}]}


def hidden(inventory):
    return [device.id for device in inventory.devices if not device.shares]


def warnings(inventory):
    return [problem.message for problem in inventory.problems if problem.code == "ConfigWarning"]


def reconfigure(bench, config):
    (bench.folder / "node.yaml").write_text(json.dumps(config))
    bench.configured.reconfigure({})
    return bench.scan()


def drop_card(machine, index):
    with machine.edit() as state:
        del state["nvidia"]["devices"][index]


def test_an_index_stays_with_its_card_when_an_earlier_one_falls_off_the_bus(bench):
    gpu = bench("pcie", node=hiding(index=[2]))
    ids = cards(gpu.machine)
    assert (hidden(gpu.scan()), warnings(gpu.inventory)) == ([ids[2]], [])
    drop_card(gpu.machine, 0)
    for found in (gpu.scan(), gpu.restart().scan()):
        assert hidden(found) == [ids[2]]
        assert f"index 2 still hides {ids[2]}" in warnings(found)[0]


def test_a_pin_lasts_while_its_index_is_in_the_rule_and_no_longer(bench):
    gpu = bench("pcie", node=hiding(index=[2]))
    ids = cards(gpu.machine)
    gpu.scan()
    drop_card(gpu.machine, 0)
    gpu.scan()
    assert hidden(reconfigure(gpu, hiding(index=[2, 0]))) == [ids[1], ids[2]]
    assert hidden(reconfigure(gpu, {})) == []
    assert hidden(reconfigure(gpu, hiding(index=[2]))) == [ids[3]]


def test_a_restart_with_a_broken_config_and_no_copy_keeps_the_pin(bench):
    gpu = bench("pcie", node=hiding(index=[2]))
    ids = cards(gpu.machine)
    gpu.scan()
    drop_card(gpu.machine, 0)
    (gpu.folder / "state/nvidia-config.json").unlink()
    (gpu.folder / "node.yaml").write_text("nodeconfig: [")
    gpu.restart().scan()
    assert hidden(reconfigure(gpu, hiding(index=[2]))) == [ids[2]]


def test_a_lost_hidden_card_does_not_pass_its_index_on_and_its_replacement_is_hidden(bench):
    gpu = bench("pcie", node=hiding(index=[2]))
    ids = cards(gpu.machine)
    gpu.scan()
    slot = gpu.machine.read()["nvidia"]["devices"][2]
    drop_card(gpu.machine, 2)
    assert hidden(gpu.scan()) == [ids[2]]
    with gpu.machine.edit() as state:
        state["nvidia"]["devices"].append(slot | {"uuid": "GPU-0f0f0f0f-1111-2222-3333-444444444444"})
    assert hidden(gpu.scan()) == ["GPU-0f0f0f0f-1111-2222-3333-444444444444"]


def test_an_ascend_card_id_stays_with_its_chips(bench):
    npu = bench("310p3-duo", node={"nodes": [{"name": "node-1", "filterDevices": {"index": [5]}}]})
    ids = chips(npu.machine)
    assert hidden(npu.scan()) == ids[2:]
    with npu.machine.edit() as state:
        for chip in state["ascend"]["devices"]:
            chip["card"] = {2: 5, 5: 2}[chip["card"]]
    assert sorted(hidden(npu.scan())) == sorted(hidden(npu.restart().scan())) == sorted(ids[2:])


SPELLINGS = {
    "as discover prints it": lambda one, two: [one[:12], two[:12]],
    "without the prefix": lambda one, two: [one[4:], two[4:12]],
    "in capitals, with spaces and brackets": lambda one, two: [f" {one.upper()} ", f"{two})"],
    "with invisible characters": lambda one, two: [f"\ufeff{one[:9]}\u200b{one[9:]}", f"{two}\u00a0"],
    "with a word processor's dashes": lambda one, two: [one.replace("-", "\u2011"), two.replace("-", "\u2013")],
    "two in one string": lambda one, two: [f"{one}, {two}"],
    "two run together": lambda one, two: [one + two],
    "as nvidia-smi lists it": lambda one, two: [f"GPU 1: A10 (UUID: {one})\nGPU 6: A10 (UUID: {two})"],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_id_is_understood_as_people_write_it(bench, spelling):
    ids = cards(bench("pcie").machine)
    found = bench("pcie", node=hiding(uuid=SPELLINGS[spelling](ids[1], ids[6]))).scan()
    assert (hidden(found), warnings(found)) == ([ids[1], ids[6]], [])


def test_a_die_id_is_understood_as_npu_smi_prints_it(bench):
    die = chips(bench("910b3").machine)[4]
    found = bench("910b3", node={"nodes": [{"name": "node-1", "filterDevices": {"uuid": [die.replace("-", " ")]}}]})
    assert hidden(found.scan()) == [die]


@pytest.mark.parametrize("rule", [{"uuid": ["GPU-deadbeef"]}, {"uuid": ["GPU-"]}, {"uuid": ["1"]}, {"index": [8]}])
def test_a_rule_that_matches_no_card_is_reported(bench, rule):
    found = bench("pcie", node=hiding(**rule)).scan()
    assert hidden(found) == []
    assert "matches no device of this node" in warnings(found)[0]


def test_the_unknown_one_of_two_ids_in_a_string_is_reported(bench):
    ids = cards(bench("pcie").machine)
    found = bench("pcie", node=hiding(uuid=[f"{ids[0]} GPU-deadbeef"])).scan()
    assert hidden(found) == ids[:1]
    assert "'deadbeef' matches no device" in warnings(found)[0]


def test_a_short_id_that_fits_two_cards_hides_both_and_says_so(bench):
    with bench("pcie").machine.edit() as state:
        for number, gpu in enumerate(state["nvidia"]["devices"][:2]):
            gpu["uuid"] = f"GPU-aaaaaaaa-000{number}-0000-0000-000000000000"
    gpu = bench("pcie", node=hiding(uuid=["GPU-aaaaaaaa"]))
    assert hidden(gpu.scan()) == cards(gpu.machine)[:2]
    assert "so it hides all of them" in warnings(gpu.inventory)[0]


def test_nothing_is_offered_before_the_labels_that_a_filter_goes_by_are_known(scene):
    node = scene("pcie")
    node.api.patch("nodes", "node-1", {"metadata": {"labels": {"pool": "lab"}}})
    config = {"nodeconfig": [{"matchLabels": {"pool": "lab"}, "filterdevices": {"index": [2]}}]}
    node.api.intercept = lambda method, path, token: 503
    daemon = node.start("--scheduler=none", f"--node-config-file={node.write('config.json', config)}", ready=False)
    wait_for(lambda: "labels, on which its config depends" in daemon.get("/readyz")[1])
    assert not node.kubelet.registrations
    node.api.intercept = lambda method, path, token: None
    node.wait_healthy(GPU, 7)
