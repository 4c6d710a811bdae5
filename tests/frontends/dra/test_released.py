"""Claims that the first release prepared stay whole under running pods. `released/` was written by its code."""

import json
import shutil
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NEURONS, claim, claiming_pod
from tests.support.dra_scene import booked
from tests.support.renumbering import swap

RELEASED = Path(__file__).with_name("released")
ANSWERS = json.loads((RELEASED / "answers.json").read_text())
RESULTS = {
    "share": [booked("hami-gpu-0", memory="3000Mi", cores=30)],
    "two": [booked("hami-gpu-1", "a", memory="1000Mi", cores=0), booked("hami-gpu-2", "b", memory="2000Mi", cores=0)],
    "slice": [booked("npu-1-0", memory="16Gi")],
    "core": [booked("neurondevice0", cores=1)],
}


@pytest.fixture
def node(dra):
    made = dra("dgx1+inf2.24xlarge+910b3", GPUS)
    shutil.copytree(RELEASED / "claims", made.folder / "state/claims")
    for name, stored in ANSWERS.items():
        pod = claiming_pod(name)
        made.set_phase(made.bind(pod | {"metadata": pod["metadata"] | {"uid": stored["pod_uid"]}}), "Running")
        (made.kubelet.folder / "pods" / stored["pod_uid"]).mkdir(parents=True)
        results = [{"driver": stored["driver"], "pool": "node-1", **each} for each in RESULTS[name]]
        status = {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": name, "uid": stored["pod_uid"]}],
        }
        metadata = {"name": name, "namespace": "default", "uid": stored["uid"]}
        made.api.put("resourceclaims", claim(name) | {"metadata": metadata, "status": status})
    return made


def environment(node, name):
    """What a restarting container gets from the CDI ids that the kubelet remembers, or None if one is unknown."""
    specs = [json.loads(file.read_text()) for file in node.specs.glob("*.json")]
    known = {f"{spec['kind']}={each['name']}": each["containerEdits"] for spec in specs for each in spec["devices"]}
    ids = [each for device in ANSWERS[name]["ids"] for each in device]
    return dict(line.split("=", 1) for each in ids for line in known[each]["env"]) if known.keys() >= set(ids) else None


def test_running_pods_keep_their_shares_and_a_new_claim_gets_only_what_is_left(node):
    shutil.copytree(RELEASED / "cdi", node.specs)
    daemon = node.serve()
    assert "MiB where it has" in node.prepare("all", booked("hami-gpu-0")).error
    node.driver = NEURONS
    assert node.served("next", booked("neurondevice0", cores=1))["NEURON_RT_VISIBLE_CORES"] == "0"
    assert "all 2 cores" in node.prepare("third", booked("neurondevice0", cores=1)).error
    for name, stored in ANSWERS.items():
        assert environment(node, name).items() >= stored["env"].items()
        assert f'"{name}"' in daemon.get("/usage")[1]
    assert not any(word in node.log for word in ("damaged", "unknown form", "ClaimMisused"))


def test_they_keep_their_cards_when_the_upgrade_comes_with_a_reboot_that_renumbers_them(node):
    swap(node.machine, "nvidia", "minor")
    node.serve()
    for name, stored in ANSWERS.items():
        node.driver = stored["driver"]
        answer = node.prepare(name)
        assert [list(device.cdi_device_ids) for device in answer.devices] == stored["ids"]
        assert wait_for(lambda name=name: environment(node, name)).items() >= stored["env"].items()
