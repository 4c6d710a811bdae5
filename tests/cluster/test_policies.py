"""Cards with policies of their own, on a real kubelet and under the real schedulers."""

import json

from hami_plugin.model import description
from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import sh
from tests.cluster.schedulers import Hami, Volcano
from tests.node.test_policy_rules import EXAMPLE, REGISTER, V100, ruled
from tests.support.pods import GPU, VGPU, VGPU_MEMORY, cards, gpu_pod, pod

CARD, LIMIT, MEMORY = "NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_MEMORY_LIMIT_0", "nvidia.com/gpumem"
MIG = {"index": [2], "mode": "mig"}


def start(node, profile, rules, *arguments):
    """Starts the daemon on the first four cards of a machine."""
    with node.simulate(profile).edit() as state:
        del state["nvidia"]["devices"][4:]
    return node.start(None, f"--node-config-file={node.write('node.json', ruled(*rules))}", *arguments)


def of_mode(name, mode, limits=()):
    return pod(name, {GPU: 1, **dict(limits)}, annotations={"nvidia.com/vgpu-mode": mode})


def wait_until_it_waits_for(node, card, *pods):
    names = tuple(f"default/{name}" for name in pods)
    wait_for(lambda: description.decode(node.annotations())[card].waits_for == names, f"{card} to wait for {pods}")


def findings(node):
    (found,) = json.loads(sh("kubectl", "hami", "inspect", "-o", "json", check=False))["nodes"]
    return [finding["code"] for finding in found["findings"]]


def test_a_card_moves_to_its_own_resource_and_back_and_never_has_pods_of_both(node):
    start(node, "l4", ())
    card = cards(node.machine)[3]
    node.run(gpu_pod("shared", (card, 1000, 0)))
    node.write("node.json", ruled(*EXAMPLE))
    wait_until_it_waits_for(node, card, "shared")
    node.wait_allocatable(GPU, 25)
    assert not node.allocatable(V100)
    node.delete("shared")
    node.wait_allocatable(V100, 1)
    node.wait_allocatable(GPU, 15)
    seen = node.run(pod("reserved", {V100: 1}))
    assert (seen.env[CARD], LIMIT in seen.env) == (card, False)

    node.write("node.json", ruled())
    wait_until_it_waits_for(node, card, "reserved")
    assert card not in node.annotations()[REGISTER]
    assert "does not offer" in node.refusal(gpu_pod("early", (card, 1000, 0)))
    assert node.undisturbed("reserved")
    node.delete("reserved")
    node.wait_allocatable(GPU, 40)
    node.wait_allocatable(V100, 0)
    assert node.run(gpu_pod("again", (card, 1000, 0))).env[CARD] == card


@peer("HAMI_SCHEDULER")
def test_hami_runs_whole_shared_mig_and_renamed_pods_at_once(node):
    start(node, "a100", (*EXAMPLE, MIG))
    node.wait_allocatable(GPU, 1 + 4 + 7)
    hami, ids = Hami(node), cards(node.machine)
    whole = hami.run(of_mode("whole", "whole")).env
    assert (whole[CARD], whole[LIMIT]) == (ids[0], "40960m")
    for name in ("a", "b", "c", "d"):
        shared = hami.run(of_mode(name, "hami-core", {MEMORY: 2000})).env
        assert (shared[CARD], shared[LIMIT]) == (ids[1], "2000m")
    instance = hami.run(of_mode("mig", "mig", {MEMORY: 4000})).env[CARD]
    (placed,) = json.loads(node.pod_annotations("mig")["hami.io/vgpu-mig-allocations"])
    assert (placed["gpuUUID"], placed["migUUID"]) == (ids[2], instance)
    renamed = node.create(pod("renamed", {V100: 1}))
    assert renamed["spec"]["schedulerName"] == "default-scheduler"
    assert node.seen("renamed").env[CARD] == ids[3]
    assert hami.keeps_waiting(hami.submit(of_mode("second-whole", "whole", {MEMORY: 100})))
    assert hami.keeps_waiting(hami.submit(of_mode("fifth-shared", "hami-core", {MEMORY: 100})))
    assert all(map(node.undisturbed, ("whole", "a", "b", "c", "d", "mig", "renamed")))
    assert findings(node) == []


@peer("HAMI_SCHEDULER")
def test_under_hami_a_mig_card_becomes_shared_while_the_other_mig_card_serves_on(node):
    whole = {"index": [0, 1], "mode": "whole"}
    start(node, "a100", (whole, {"index": [2, 3], "mode": "mig"}))
    node.wait_allocatable(GPU, 2 + 14)
    hami, ids = Hami(node), cards(node.machine)
    old = of_mode("old", "mig", {MEMORY: 4000})
    old["metadata"]["annotations"]["nvidia.com/use-gpuuuid"] = ids[2]
    hami.run(old)
    node.write("node.json", ruled(whole, {"index": [3], "mode": "mig"}))
    wait_until_it_waits_for(node, ids[2], "old")
    assert findings(node) == ["PolicyChangePending"]
    for _ in range(2):  # the first answer may be older than the change
        node.annotate({"hami.io/node-handshake": "Reported"})
        hami.wait_until_read("hami.io/node-handshake")
    assert hami.keeps_waiting(hami.submit(old | {"metadata": old["metadata"] | {"name": "late"}}))
    hami.run(of_mode("beside", "mig", {MEMORY: 4000}))
    assert ids[3] in node.pod_annotations("beside")["hami.io/vgpu-devices-allocated"]
    assert hami.keeps_waiting(hami.submit(of_mode("shared", "hami-core", {MEMORY: 2000})))
    node.delete("late")
    assert node.undisturbed("old")
    node.delete("old")
    hami.wait_bound("shared")
    assert node.seen("shared").env[CARD] == ids[2]
    assert [card["mig"] for card in node.machine.read()["nvidia"]["devices"]] == [False, False, False, True]
    assert node.undisturbed("beside")


@peer("VOLCANO_SCHEDULER")
def test_volcano_keeps_to_each_cards_count_and_gets_neither_the_mig_nor_the_renamed_card(node):
    start(node, "a100", (*EXAMPLE, MIG), "--scheduler=volcano")
    node.wait_allocatable(VGPU, 5)
    node.wait_allocatable(VGPU_MEMORY, 2 * 40960)
    volcano, ids = Volcano(node, VGPUEnable=True), cards(node.machine)
    small = {VGPU: 1, VGPU_MEMORY: 1000}
    whole = pod("whole", {VGPU: 1}, annotations={"volcano.sh/vgpu-use-gpuuuid": ids[0]})
    assert volcano.run(whole).env[CARD] == ids[0]
    assert {volcano.run(pod(name, small)).env[CARD] for name in "abcd"} == {ids[1]}
    assert volcano.keeps_waiting(volcano.submit(pod("fifth", small)))
    assert volcano.run(pod("renamed", {V100: 1})).env[CARD] == ids[3]
