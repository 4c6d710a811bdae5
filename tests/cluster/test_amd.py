"""AMD GPUs on the real kubelet: whole, as partitions, beside the other vendors, and shared through HAMi 2.10."""

import json

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import sh
from tests.cluster.schedulers import Hami, device_config
from tests.support.amd import AMD, CORES, DEVICES, HAMI_2_9, HAMI_2_10, LIMIT, LIMITER, MASK, MEMORY, REGISTER, amd_pod
from tests.support.pods import B3, CORE, GPU, REPORT, ascend_pod, cards, chips, gpu_pod, neuron_pod, pod, with_container

PARTITION = "amd.com/cpx_nps4"


def showing_dri(made):
    script = f"trap 'exit 0' TERM; ls /dev/dri/*; {REPORT}; sleep inf & wait"
    return with_container(made, command=["sh", "-c", script])


def gpu_files(seen):
    return sorted(line for line in seen.lines if line.startswith(("/dev/dri/", "/dev/kfd")))


def ask(*command):
    return json.loads(sh("kubectl", "hami", *command, "-o", "json", check=False))


def test_pods_get_a_whole_card_and_partitions_under_the_stock_scheduler(node):
    node.start("mi300x-mixed", f"--config-file={node.write('config.yaml', HAMI_2_9)}")
    node.wait_allocatable(AMD, 2)
    node.wait_allocatable(PARTITION, 8)
    node.create(showing_dri(pod("card", {AMD: 1})))
    node.create(showing_dri(pod("part", {PARTITION: 1})))
    assert gpu_files(node.seen("card")) == ["/dev/dri/card1", "/dev/dri/renderD128", "/dev/kfd"]
    assert gpu_files(node.seen("part")) == ["/dev/dri/card17", "/dev/dri/renderD144", "/dev/kfd"]
    assert MASK not in node.seen("card").env
    node.machine.set_fault("amd", 2, "ecc")
    node.wait_allocatable(PARTITION, 0)
    assert node.allocatable(AMD) == 2


def test_one_node_runs_pods_of_all_four_vendors(node):
    node.start("mixed+mi300x", f"--config-file={node.write('config.yaml', HAMI_2_10)}")
    for resource, count in ((B3, 32), (CORE, 12), (GPU, 80), (AMD, 80)):
        node.wait_allocatable(resource, count)
    card = node.registered(REGISTER)[1]["id"]
    node.bind_at_once(
        [
            ascend_pod("ascend", chips(node.machine)[2]),
            neuron_pod("neuron", CORE, 1, {3: 1}),
            gpu_pod("nvidia", (cards(node.machine)[0], 3000, 30)),
            amd_pod("amd", (card, 16384, 76)),
        ]
    )
    assert node.seen("ascend").env["ASCEND_VISIBLE_DEVICES"] == "2"
    assert node.seen("neuron").neuron_files == ["/dev/neuron3"]
    assert node.seen("nvidia").env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "3000m"
    assert [node.seen("amd").env[name] for name in (DEVICES, MASK, LIMIT)] == [card, "0:0-75", "16384m"]
    assert all(map(node.undisturbed, ("ascend", "neuron", "nvidia", "amd")))


@peer("HAMI_SCHEDULER")
def test_hami_schedules_shares_with_disjoint_masks_a_whole_card_and_a_partition(node):
    config = device_config() | HAMI_2_10
    arguments = ["mi300x-mixed", f"--config-file={node.write('config.yaml', config)}"]
    daemon = node.start(*arguments)
    node.wait_allocatable(AMD, 100)
    hami = Hami(node, config=config)
    first, second, *partitions = (entry["id"] for entry in node.registered(REGISTER))

    def share(name, device, memory, percent):
        limits = {AMD: 1, MEMORY: memory, CORES: percent}
        return showing_dri(pod(name, limits, annotations={"amd.com/use-gpu-uuid": device}))

    seen = hami.run(share("a", first, 16384, 25))
    assert [seen.env[name] for name in (MASK, LIMIT, "LD_AUDIT")] == ["0:0-75", "16384m", LIMITER]
    assert (LIMITER in seen.mounts, gpu_files(seen)) == (True, ["/dev/dri/card1", "/dev/dri/renderD128", "/dev/kfd"])
    daemon.stop()
    node.start(*arguments)
    assert hami.run(share("b", first, 1000, 70)).env[MASK] == "0:76-287"
    assert hami.keeps_waiting(hami.submit(share("c", first, 1000, 10)))
    assert ask("why", "c")["pods"][0]["cause"] == "CoresFull"
    node.delete("a")
    hami.wait_bound("c")
    assert node.seen("c").env[MASK] == "0:0-29"

    whole = hami.run(pod("whole", {AMD: 1}, annotations={"amd.com/use-gpu-uuid": second}))
    assert (whole.env[DEVICES], MASK in whole.env, LIMITER in whole.mounts) == (second, False, False)
    part = hami.run(share("part", partitions[3], 8000, 50))
    assert (part.env[MASK], gpu_files(part)) == ("0:0-18", ["/dev/dri/card20", "/dev/dri/renderD147", "/dev/kfd"])
    wait_for(lambda: node.pod_annotations("part")["hami.io/bind-phase"] == "success", "the outcome on the pod")
