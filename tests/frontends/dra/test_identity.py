"""A name in the slices stays with its device, whatever numbers the driver gives out."""

import json
import shutil

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NPUS
from tests.support.dra_scene import booked
from tests.support.pods import cards, chips
from tests.support.renumbering import swap

MIGS = "gpu.nvidia.com"


def owners(node):
    entries = node.published().items()
    return {name: each["attributes"]["uuid"]["string"] for name, each in entries if "padding" not in name}


def reboot(node, daemon):
    daemon.stop(kill=True)
    shutil.rmtree(node.specs, ignore_errors=True)
    for each in list(node.api.objects["resourceslices"].values()):
        node.api.put("resourceslices", each, "DELETED")
    with node.machine.edit() as state:
        state["boot"] += "-next"


def test_a_card_that_does_not_return_keeps_its_name_and_the_others_stay_on_offer(dra):
    node = dra("dgx1", GPUS)
    daemon = node.serve()
    before = owners(node)
    node.book("p", booked("hami-gpu-0"))
    reboot(node, daemon)
    with node.machine.edit() as state:
        del state["nvidia"]["devices"][0]
        for minor, card in enumerate(state["nvidia"]["devices"]):
            card["minor"] = minor
    node.serve()
    wait_for(lambda: node.published()["hami-gpu-0"].get("taints"), "the taint")
    assert owners(node) == before
    assert "is unhealthy" in node.prepare("p").error
    assert node.served("q", booked("hami-gpu-1"))["HAMI_PLUGIN_DEVICES"] == before["hami-gpu-1"]


@pytest.mark.parametrize("kept", ["everything", "the Node", "the prepared claim"])
def test_a_claim_stays_on_its_card_when_two_cards_swap_minors(dra, kept):
    node = dra("dgx1", GPUS)
    daemon = node.serve()
    card = cards(node.machine)[0]
    node.served("p", booked("hami-gpu-0", memory="1Gi"))
    wait_for(lambda: "published_as" in node.annotations.get("hami-plugin.io/devices", ""), "the annotation")
    reboot(node, daemon)
    if kept == "the Node":
        shutil.rmtree(node.folder / "state")
    elif kept == "the prepared claim":
        (node.folder / "state/device-numbers.json").unlink(missing_ok=True)
    else:
        shutil.rmtree(node.folder / "state/claims")
    if kept != "the Node":
        node.annotate({"hami-plugin.io/devices": "not JSON"})
    swap(node.machine, "nvidia", "minor")
    node.serve()
    assert (owners(node)["hami-gpu-0"], len(set(owners(node).values()))) == (card, 8)
    assert node.published()["hami-gpu-0"]["attributes"]["minor"] == {"int": 1}
    assert node.served("p")["HAMI_PLUGIN_DEVICES"] == card


def test_a_replacement_card_gets_a_new_name_even_when_the_old_one_is_forgotten(dra):
    node = dra("t4", GPUS)
    daemon = node.serve()
    node.book("p", booked("hami-gpu-0"))
    reboot(node, daemon)
    (node.folder / "state/nvidia.json").unlink()
    with node.machine.edit() as state:
        state["nvidia"]["devices"][0]["uuid"] = new = "GPU-00000000-1111-2222-3333-444444444444"
    node.serve()
    assert owners(node) == {"hami-gpu-1": new}
    assert "no device 'hami-gpu-0'" in node.prepare("p").error


def test_an_instance_is_named_after_its_card_and_two_of_one_card_go_to_one_container(dra):
    node = dra("a100", MIGS)
    card = cards(node.machine)[0]
    node.machine.call("nvidia-smi", ["-i", card, "-mig", "1"])
    for placed in ("19:6", "9:0"):
        assert node.machine.call("nvidia-smi", ["mig", "-i", card, "-cgi", placed, "-C"]).status == 0
    daemon = node.serve()
    before = owners(node)
    reboot(node, daemon)
    swap(node.machine, "nvidia", "minor")
    node.serve()
    assert (owners(node), sorted(before)) == (before, ["gpu-2-mig-1g5gb-19-6", "gpu-2-mig-3g20gb-9-0"])
    assert set(node.served("both", *map(booked, before))["HAMI_PLUGIN_DEVICES"].split(",")) == set(before.values())


def test_a_restarting_container_gets_its_own_chip_after_a_driver_reload_or_none(dra):
    node = dra("910b3", NPUS)
    node.serve()
    chip = chips(node.machine)[0]
    answer = node.prepare("p", booked("npu-0-0"))

    def seen_by_runtime():
        specs = [json.loads(file.read_text()) for file in node.specs.glob("hami-plugin*")]
        names = [f"{spec['kind']}={each['name']}" for spec in specs for each in spec["devices"]]
        return answer.devices[0].cdi_device_ids[0] in names and node.environment(answer)["ASCEND_VISIBLE_DEVICES"]

    node.api.intercept = lambda method, path, token: 503 if "resourceclaims" in path else None
    for field in ("logic", "physical"):
        swap(node.machine, "ascend", field)
    wait_for(lambda: seen_by_runtime() is False, "the spec to be withheld")
    node.api.intercept = lambda method, path, token: None
    assert wait_for(seen_by_runtime, "the new spec") == "1"
    assert owners(node)["npu-0-0"] == chip
