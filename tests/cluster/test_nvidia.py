import re
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, CORE, GPU, ascend_pod, cards, chips, gpu_pod, neuron_pod, pod


def limits(seen):
    return [seen.env[name] for name in ("NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_SM_LIMIT")]


def test_two_containers_share_a_gpu_and_pod_resources_names_it(node):
    node.start("a100", "--cleanup-grace=0")
    node.wait_allocatable(GPU, 80)
    ids = cards(node.machine)
    for name, memory, cores in (("a", 3000, 30), ("b", 9000, 60)):
        seen = node.run(gpu_pod(name, (ids[6], memory, cores)))
        assert limits(seen) == [ids[6], f"{memory}m", str(cores)]
        assert {"/usr/local/vgpu", "/usr/local/vgpu/libvgpu.so", "/etc/ld.so.preload", "/tmp/vgpulock"} <= seen.mounts
        assert "/usr/local/vgpu/libvgpu.so" in seen.lines
    node.run(gpu_pod("eight", *((card, 100, 0) for card in ids)))
    named = {name: sorted(each.rpartition("-")[0] for each in held) for name, held in node.pod_resources().items()}
    assert named == {"a": [ids[6]], "b": [ids[6]], "eight": sorted(ids)}
    caches = Path("/usr/local/vgpu/containers")
    assert len(list(caches.iterdir())) == 3
    node.delete("a")
    wait_for(lambda: len(list(caches.iterdir())) == 2, "the cache folder to go")


def test_one_card_fails_and_recovers_while_seven_keep_admitting(node):
    node.start("a100")
    ids = cards(node.machine)
    node.machine.set_fault("nvidia", 3, "lost")
    node.wait_allocatable(GPU, 70)
    assert node.run(gpu_pod("seven", *((card, 100, 0) for card in ids if card != ids[3])))
    assert "unhealthy (the driver has lost it" in node.refusal(gpu_pod("early", (ids[3], 100, 0)))
    node.machine.set_fault("nvidia", 3, None)
    node.wait_allocatable(GPU, 80)
    assert limits(node.run(gpu_pod("late", (ids[3], 100, 0))))[0] == ids[3]


def test_one_process_serves_three_vendors_while_one_cli_hangs(node):
    node.start("mixed", "--command-timeout=600")
    for resource, amount in ((GPU, 80), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, amount)
    node.machine.set_mood("nvidia-smi", "hang")
    node.machine.set_fault("ascend", 0, "Critical")
    node.machine.set_fault("neuron", 0, "ecc")
    node.wait_allocatable(B3, 28)
    node.wait_allocatable(CORE, 10)
    assert node.run(ascend_pod("npu", chips(node.machine)[1])).env["ASCEND_VISIBLE_DEVICES"] == "1"
    assert node.run(neuron_pod("neuron", CORE, 1, {4: 1})).neuron_files == ["/dev/neuron4"]
    assert limits(node.run(gpu_pod("gpu", (cards(node.machine)[1], 500, 5))))[1] == "500m"


def test_device_specs_reach_the_container_and_survive_a_reboot(node):
    node.start("a100", "--pass-device-specs")
    node.wait_allocatable(GPU, 80)
    before = node.run(gpu_pod("p", (cards(node.machine)[0], 100, 0), restartPolicy="Always"))
    assert [line for line in before.lines if re.fullmatch(r"/dev/nvidia\d", line)] == ["/dev/nvidia2"]
    node.restart_kubelet(reboot=True)
    wait_for(lambda: node.pod("p")["status"]["containerStatuses"][0]["restartCount"], "a restart", 90)
    after = node.seen("p")
    assert (limits(after), after.mounts) == (limits(before), before.mounts)


@pytest.mark.every_kubelet
def test_the_stock_scheduler_gets_a_best_linked_quad_and_then_the_other(node):
    node.start("dgx1", "--scheduler=none")
    node.wait_allocatable(GPU, 8)
    ids = cards(node.machine)
    for name, quad in (("first", ids[:4]), ("second", ids[4:])):
        node.create(pod(name, {GPU: 4}))
        assert node.seen(name).env["NVIDIA_VISIBLE_DEVICES"].split(",") == quad


def test_without_a_scheduler_shares_are_equal_and_lie_on_different_cards(node):
    node.start("pcie", "--scheduler=none", "--device-split-count=4")
    node.wait_allocatable(GPU, 32)
    ids = cards(node.machine)
    for name, count in (("a", 1), ("b", 1), ("pair", 2)):
        node.create(pod(name, {GPU: count}))
        node.seen(name)
    assert limits(node.seen("a")) == limits(node.seen("b")) == [ids[0], "5757m", "25"]
    assert limits(node.seen("pair"))[0] == f"{ids[0]},{ids[1]}"
    node.create(pod("nine", {GPU: 9}))
    assert "must lie on as many devices" in node.outcome("nine")
