"""A card's way into and out of MIG mode, and renamed cards whose pods HAMi's webhook skips."""

import json

import pytest

from tests.node.test_policy_rules import REGISTER, V100, ruled
from tests.support.pods import cards, container, pod
from tests.vendors.nvidia.test_mig import by_hand, card, change_card, mig_pod, starts

MIG, RENAMED = {"index": [0], "mode": "mig"}, {"index": [0], "mode": "whole", "resourceName": V100}
WITH_CDI, WITHOUT_CDI = "containerd://2.1.4", "containerd://1.6.20"
CARD = "NVIDIA_VISIBLE_DEVICES"


def reconfigure(gpu, node, **flags):
    (gpu.folder / "node.yaml").write_text(json.dumps(node))
    gpu.restart(**flags)


@pytest.fixture
def gpu(bench):
    """A card on which the daemon has switched MIG on."""
    made = bench("a100-single", node=ruled(MIG))
    made.tidy()
    return made


def test_a_card_that_leaves_mig_mode_loses_its_instances_and_is_shared_again(gpu):
    gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0))
    gpu.allocations.clear()
    reconfigure(gpu, ruled())
    gpu.tidy(2)
    assert (starts(gpu.machine), card(gpu.machine)["mig"], gpu.inventory.devices[0].shares) == ([], False, 10)
    assert gpu.notices[-1].action == "MigModeDisabled"
    by_hand(gpu.machine)
    reconfigure(gpu, ruled())
    gpu.tidy()
    assert card(gpu.machine)["mig"]


def test_mig_that_somebody_else_switched_on_stays_on_without_our_instances(bench):
    gpu = bench("a100-single", node=ruled(MIG))
    by_hand(gpu.machine)
    gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0))
    gpu.allocations.clear()
    reconfigure(gpu, ruled())
    gpu.tidy()
    assert (starts(gpu.machine), card(gpu.machine)["mig"]) == ([], True)
    assert "-mig 0" in gpu.problems["MigUnavailable"]


@pytest.mark.parametrize("obstacle", ["an instance", "a process", "a strategy", "no clean-up"])
def test_mig_is_not_switched_off_under_somebody_else(gpu, obstacle):
    if obstacle == "an instance":
        by_hand(gpu.machine, "19:0")
    if obstacle == "a process":
        change_card(gpu.machine, processes=[{"pid": 4242, "mib": 500}])
    flags = {"a strategy": {"mig_strategy": "mixed"}, "no clean-up": {"partition_cleanup": "off"}}
    reconfigure(gpu, ruled(), **flags.get(obstacle, {}))
    gpu.tidy()
    assert card(gpu.machine)["mig"]


def test_a_hidden_mig_card_stays_in_the_register_without_shares_while_it_is_held(gpu):
    reconfigure(gpu, ruled(MIG, filterdevices={"index": [0]}))
    assert not gpu.scan().resources
    gpu.scan(held=cards(gpu.machine))
    (entry,) = json.loads(gpu.desired_node()[REGISTER])
    assert (entry["mode"], entry["health"], "count" in entry) == ("mig", True, False)


def started(scene, runtime, profile="t4", key="nodeconfig", config=None):
    node = scene(profile)
    node.api.patch("nodes", "node-1", {"status": {"nodeInfo": {"containerRuntimeVersion": runtime}}})
    files = f"--node-config-file={node.write('node.json', ruled(RENAMED, key=key))}"
    node.start(node.limiters, files, f"--config-file={node.write('config.json', config or {})}")
    return node


@pytest.mark.parametrize(
    ("profile", "key", "hiding"),
    [("t4", "nodeconfig", {CARD: "none"}), ("910b3", "nodes", {"ASCEND_VISIBLE_DEVICES": ""})],
)
def test_the_webhooks_value_that_hides_devices_is_overridden_or_explained(scene, profile, key, hiding):
    hidden = pod("p", container({V100: 1}, env=hiding))
    assert started(scene, WITH_CDI, profile, key).env(hidden)["HAMI_PLUGIN_FORCED_ENV"] in hiding
    assert "hami.io/webhook=ignore" in started(scene, WITHOUT_CDI, profile, key).refusal(hidden)


NEEDS_CLASS = {"nvidia": {"runtimeClassName": "nvidia"}}


def test_a_pod_that_the_webhook_gave_no_runtime_class_gets_its_card_through_cdi(scene):
    node = started(scene, WITH_CDI, config=NEEDS_CLASS)
    (uuid,) = cards(node.machine)
    (served,) = node.run(pod("plain", {V100: 1}))
    assert [device.name for device in served.response.cdi_devices] == [f"k8s.device-plugin.nvidia.com/gpu={uuid}"]
    node.delete("plain")
    assert node.env(pod("with-class", {V100: 1}, runtimeClassName="nvidia")) == {CARD: uuid}


def test_without_cdi_such_a_pod_is_told_to_name_the_class_unless_that_runtime_is_the_default(scene):
    node = started(scene, WITHOUT_CDI, config=NEEDS_CLASS)
    assert "set runtimeClassName: nvidia" in node.refusal(pod("plain", {V100: 1}))
    config = node.machine.root / "etc/containerd/config.toml"
    config.write_text('[plugins.cri.containerd.runtimes.runc.options]\nBinaryName = "/bin/nvidia-container-runtime"\n')
    assert node.env(pod("again", {V100: 1})) == {CARD: cards(node.machine)[0]}
