"""Cards with policies of their own, under the stock scheduler."""

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.schedulers import Hami, device_config
from tests.node.test_policy_rules import EXAMPLE, V100, ruled
from tests.support.claims import GPUS, request
from tests.support.pods import cards, pod

POLICY = "device.attributes['hami-plugin.io']"
CARD = "SIMULATED_CDI_DEVICE"


def reserving_class(name, resource):
    """The class that the manual shows."""
    is_reserved = f"device.driver == '{GPUS}' && device.attributes['{GPUS}'].type == 'reserved'"
    expression = f"{is_reserved} && {POLICY}.resourceName == '{resource}'"
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "DeviceClass",
        "metadata": {"name": name},
        "spec": {"selectors": [{"cel": {"expression": expression}}]},
    }


def test_claims_select_each_kind_of_card_and_a_change_waits_for_them(dra):
    node = dra.node
    dra.start("l4", f"--node-config-file={node.write('node.json', ruled(*EXAMPLE))}")
    node.apply(reserving_class("v100", V100))
    ids = cards(node.machine)
    whole = request(GPUS, selector=f"{POLICY}.mode == 'whole'")
    assert dra.run("whole", whole).env[CARD] == ids[0]
    assert dra.keeps_waiting(dra.submit("second", whole))  # the reserved card is whole too, and free
    assert dra.keeps_waiting(dra.submit("by-alias", request("gpu.nvidia.com", selector=f"{POLICY}.mode == 'whole'")))
    assert dra.run("reserved", request("v100")).env[CARD] == ids[3]
    node.delete("by-alias")

    selector = f"{POLICY}.mode == 'shared' && device.attributes['{GPUS}'].uuid == '{ids[1]}'"
    assert dra.run("small", request(GPUS, selector=selector, memory="1Gi")).env[CARD] == ids[1]
    node.write("node.json", ruled({"index": [0, 1], "mode": "whole"}, EXAMPLE[2]))
    wait_for(lambda: dra.published().get("hami-gpu-1", {"taints": True}).get("taints"), "the card to be closed")
    assert dra.keeps_waiting("second")
    assert node.undisturbed("small")
    node.delete("small")
    assert node.seen("second").env[CARD] == ids[1]


@peer("HAMI_SCHEDULER")
@pytest.mark.parametrize(
    ("settings", "variable"), [({}, "NVIDIA_VISIBLE_DEVICES"), ({"runtimeClassName": "nvidia"}, CARD)]
)
def test_on_a_runtime_with_cdi_a_renamed_card_gets_past_hamis_webhook(node, settings, variable):
    config = device_config()
    config["nvidia"] |= {"overwriteEnv": True, **settings}
    runtime_config = node.simulate("l4").root / "etc/containerd/config.toml"
    runtime_config.write_text('[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true')
    rules = node.write("node.json", ruled(*EXAMPLE))
    node.start(None, f"--node-config-file={rules}", f"--config-file={node.write('config.json', config)}")
    node.wait_allocatable(V100, 1)
    Hami(node, config=config)
    (created,) = node.create(pod("renamed", {V100: 1}))["spec"]["containers"]
    assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "none"} in created["env"]
    assert node.seen("renamed").env[variable] == cards(node.machine)[3]
