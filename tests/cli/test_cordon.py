"""Cordons, labels, and what the Node says of its devices."""

import json

import pytest

from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia import nvidia_smi
from tests.support.pods import CORE, GPU, VGPU, cards, chips, gpu_pod, pod

REGISTER = "hami.io/node-nvidia-register"
LOST = nvidia_smi.LOST.evidence
MEMORY = "nvidia.com/gpumem"


@pytest.fixture
def person(cli):
    """Runs a command against a stand-in node's API server."""
    return lambda node, *arguments: cli(*arguments, f"--kubeconfig={node.folder}/kubeconfig")


def inspected(node, person):
    (described,) = person(node, "inspect", "-o", "json").json["nodes"]
    return described


def counts(node, key=REGISTER):
    return [each.get("count", 0) for each in node.registered(key)]


def test_under_hami_the_register_closes_and_a_placed_pod_is_still_served(scene, person):
    node = scene("910b3+pcie")
    daemon = node.start(node.limiters)
    assert "several devices called '1'; choose from ascend:1, nvidia:1" in person(node, "cordon", "node-1", "1").err
    for name in ("nvidia:1", chips(node.machine)[2][:12]):
        assert "is now cordoned" in person(node, "cordon", "node-1", name).out
    node.annotate({"hami.io/device-cordon": cards(node.machine)[3]})
    wait_for(lambda: counts(node)[:4] == [10, 0, 10, 0] and counts(node, "hami.io/node-register-Ascend910B3")[2] == 0)
    assert node.env(gpu_pod("placed-before", (cards(node.machine)[1], 1000, 0)))
    described = inspected(node, person)
    assert [(d["index"], d["shares"]) for d in described["devices"] if d["cordoned"]] == [(2, 4), (1, 10), (3, 10)]
    assert described["findings"] == []
    daemon.stop()
    node.start(node.limiters)
    assert counts(node)[1] == 0
    for index in (1, 3):
        assert person(node, "uncordon", "node-1", f"nvidia:{index}", "-o", "json").json["changed"]
    wait_for(lambda: counts(node) == [10] * 8)
    assert "already open" in person(node, "uncordon", "node-1", "nvidia:1").out


def renumbered(scene, lost_fault, live_fault):
    node = scene("t4")
    devices = [
        {"id": "GPU-lost", "vendor": "nvidia", "fault": lost_fault},
        {"id": "GPU-live", "vendor": "nvidia", "fault": live_fault},
    ]
    node.annotate({"hami-plugin.io/devices": json.dumps(devices)})
    return node


@pytest.mark.parametrize("faults", [(LOST, ""), ("Xid 79", ""), (LOST, "Xid 48")])
def test_an_index_means_the_card_that_has_it_now(scene, person, faults):
    node = renumbered(scene, *faults)
    for command, name in (("cordon", "0"), ("uncordon", "nvidia:0")):
        answer = person(node, command, "node-1", name, "-o", "json").json
        assert (answer["device"], answer["changed"]) == ("GPU-live", True)
    assert "choose from GPU-lost (nvidia:0, faulty), nvidia:0" in person(node, "cordon", "node-1", "9").err
    person(node, "cordon", "node-1", "GPU-lost")
    assert "GPU-lost, which had the same index, is still cordoned" in person(node, "uncordon", "node-1", "0").out


def test_cards_that_an_index_cannot_tell_apart_are_listed_by_id(scene, person):
    refusal = person(renumbered(scene, LOST, LOST), "cordon", "node-1", "0").err
    assert "choose from GPU-lost (nvidia:0, faulty), GPU-live (nvidia:0, faulty)" in refusal


def test_under_volcano(scene, person):
    node = scene("t4")
    node.start(node.limiters, "--scheduler=volcano", "--gpu-memory-factor=1024")
    assert person(node, "capacity", "-o", "json").json["models"][0]["memory_free_mib"] == 15360
    person(node, "cordon", "node-1", "0")
    wait_for(lambda: node.annotations["volcano.sh/node-vgpu-register"].split(",")[1] == "0")
    assert len(node.kubelet.healthy(VGPU)) == 10


def test_hami_cannot_be_told_of_a_neuron_device_so_the_node_is_tainted(scene, person):
    node = scene("inf2.24xlarge")
    node.start()
    assert "hami-plugin.io/neuron-cordon" in person(node, "cordon", "node-1", "4").out
    wait_for(
        lambda: [each["key"] for each in node.api.node["spec"].get("taints", ())] == ["hami-plugin.io/neuron-cordon"]
    )
    person(node, "uncordon", "node-1", "4")
    wait_for(lambda: not node.api.node["spec"]["taints"])


def test_without_a_scheduler_free_ids_close_and_held_ones_stay_also_without_the_api(scene, person):
    node = scene("pcie+inf2.24xlarge")
    arguments = node.limiters, "--scheduler=none", "--device-split-count=4"
    daemon = node.start(*arguments)
    card = node.env(pod("p", {GPU: 1}))["NVIDIA_VISIBLE_DEVICES"]
    for name in (card, "neuron:0"):
        person(node, "cordon", "node-1", name)
    node.wait_healthy(GPU, 29)
    node.wait_healthy(CORE, 10)
    described = wait_for(
        lambda: (found := inspected(node, person)) and any(d["pods"] for d in found["devices"]) and found
    )
    (held,) = [device for device in described["devices"] if device["pods"]]
    assert (len(described["devices"]), held["id"], held["shares_used"], described["findings"]) == (14, card, 1, [])
    assert node.env(pod("q", {GPU: 1}))["NVIDIA_VISIBLE_DEVICES"] != card
    daemon.stop()
    node.api.intercept = lambda method, path, token: 503
    node.kubelet.end_streams()
    node.start(*arguments, ready=False)
    assert len(wait_for(lambda: node.kubelet.healthy(GPU))) == 29


def test_static_mig_is_seen_and_a_cards_cordon_closes_its_instances(scene, person):
    node = scene("a100-single")
    with node.machine.edit() as state:
        state["nvidia"]["devices"][0]["mig"] = True
    for start in (0, 1):
        node.machine.call("nvidia-smi", ["mig", "-i", "0", "-cgi", f"19:{start}", "-C"])
    node.start("--mig-strategy=mixed")
    assert len(wait_for(lambda: inspected(node, person)["devices"])) == 2
    person(node, "cordon", "node-1", "0")
    node.wait_healthy("nvidia.com/mig-1g.5gb", 0)


def test_planned_work_is_no_fault_and_a_fault_shows_its_cause(scene, person):
    node = scene("pcie")
    path = node.write("config.json", "{}")
    node.start(node.limiters, f"--node-config-file={path}")
    for name, index in (("a", 0), ("b", 1), ("c", 1)):
        node.run(gpu_pod(name, (cards(node.machine)[index], 1000, 0)))
    entry = {"name": "node-1", "devicesplitcount": 1, "filterdevices": {"index": [0]}}
    node.write("config.json", json.dumps({"nodeconfig": [entry]}))
    node.machine.set_fault("nvidia", 2, "remap")
    wait_for(lambda: counts(node) == [1] * 7 and not node.registered(REGISTER)[1].get("health"))
    found = {each["code"]: each for each in inspected(node, person)["findings"] if each["code"] != "AllocatableDiffers"}
    assert {code: each["severity"] for code, each in found.items()} == {
        "DeviceDraining": "warning",
        "DeviceUnhealthy": "fault",
    }
    assert "row remapping has failed" in found["DeviceUnhealthy"]["message"]


def test_labels_and_totals_come_and_go(scene, cli):
    node = scene("t4+910b4")
    node.api.patch("nodes", "node-1", {"metadata": {"labels": {"hami-plugin.io/enabled": "true"}}})
    daemon = node.start(node.limiters, "--report-node-capacity")

    def labels():
        return {
            key.removeprefix("hami-plugin.io/"): value for key, value in node.api.node["metadata"]["labels"].items()
        }

    wanted = {"model": "Tesla-T4", "memory": "15360", "count": "1", "driver": "470.86.15", "sharing": "hami-core"}
    wait_for(lambda: {f"nvidia.{key}": value for key, value in wanted.items()}.items() <= labels().items())
    assert (labels()["ascend.driver"], labels()["ascend.sharing"], "neuron.present" in labels()) == (
        "25.5.0",
        "template",
        False,
    )
    wait_for(lambda: node.api.node["status"]["capacity"].get(MEMORY) == "15360")
    daemon.stop()
    daemon = node.start(node.limiters)
    wait_for(lambda: MEMORY not in node.api.node["status"]["capacity"])
    daemon.stop()
    daemon = node.start(node.limiters, "--report-node-capacity")
    wait_for(lambda: node.api.node["status"]["capacity"].get("nvidia.com/gpucores") == "100")
    daemon.stop()
    node.wait_healthy(GPU, 0)
    assert f"Removed {MEMORY}" in cli("cleanup", *node.arguments).out
    assert (labels(), node.annotations, MEMORY in node.api.node["status"]["capacity"]) == (
        {"enabled": "true"},
        {},
        False,
    )


def test_a_policy_that_denies_labels_does_not_block_the_register(scene):
    node = scene("t4")
    answer = node.api.answer

    def deny_labels(method, url, body):
        is_denied = method == "PATCH" and "labels" in body.get("metadata", {})
        return (403, {"message": "no labels"}) if is_denied else answer(method, url, body)

    node.api.answer = deny_labels
    node.start(node.limiters)
    assert (counts(node), "no labels" in wait_for(lambda: node.events("AnnotationLeftOut"))[0]) == ([10], True)
