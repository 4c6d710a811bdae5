import json
import time

import pytest

from hami_plugin.kube.api import node_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.schedulers import Hami, device_config
from tests.cluster.test_nvidia import limits
from tests.support.pods import B3, CORE, GPU, NEURON, cards, chips, container, pod

pytestmark = peer("HAMI_SCHEDULER")
HANDSHAKE = "hami.io/node-handshake-Ascend910B3"
MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"


def slice_of(name, chip=None, **more):
    return pod(
        name, {B3: 1, f"{B3}-memory": 16384, **more}, annotations={"hami.io/use-Ascend910B3-uuid": chip} if chip else {}
    )


def test_four_pods_share_a_chip_and_a_fifth_waits_for_one_to_leave(node):
    node.start("910b3")
    hami, chip = Hami(node), chips(node.machine)[2]
    for name in "abcd":
        env = hami.run(slice_of(name, chip)).env
        assert (env["ASCEND_VISIBLE_DEVICES"], env["ASCEND_VNPU_SPECS"]) == ("2", "vir05_1c_16g")
    assert hami.keeps_waiting(hami.submit(slice_of("fifth", chip)))
    node.delete("b")
    hami.wait_bound("fifth")
    assert node.seen("fifth").env["ASCEND_VISIBLE_DEVICES"] == "2"


def test_with_the_count_forced_to_one_only_one_pod_runs(node):
    node.start("910b3", f"--node-config-file={node.write('nodes.yaml', 'nodes: [{name: node-1, vDeviceCount: 1}]')}")
    hami, chip = Hami(node), chips(node.machine)[2]
    hami.run(slice_of("first", chip))
    assert hami.keeps_waiting(hami.submit(slice_of("second", chip)))


def test_a_faulty_chip_is_avoided_and_then_used_again(node):
    node.start("910b3")
    hami, chip = Hami(node), chips(node.machine)[0]
    hami.wait_until_read(HANDSHAKE)
    node.machine.set_fault("ascend", 0, "Alarm")
    node.wait_allocatable(B3, 28)
    hami.wait_until_read(HANDSHAKE)
    assert hami.keeps_waiting(hami.submit(slice_of("pinned", chip)))
    assert "0" not in hami.run(pod("seven", {B3: 7})).env["ASCEND_VISIBLE_DEVICES"]
    node.machine.set_fault("ascend", 0, None)
    hami.wait_bound("pinned")
    assert node.seen("pinned").env["ASCEND_VISIBLE_DEVICES"] == "0"


def test_two_soft_sliced_pods_share_a_chip_with_their_own_quotas(node):
    config = device_config(soft=True)
    node.start("910b3", f"--config-file={node.write('config.yaml', config)}")
    hami, chip = Hami(node, config=config), chips(node.machine)[3]
    for name, memory, cores in (("a", 5000, 20), ("b", 30000, 70)):
        soft = slice_of(name, chip, **{f"{B3}-memory": memory, f"{B3}-core": cores})
        soft["metadata"]["annotations"]["huawei.com/vnpu-mode"] = "hami-core"
        seen = hami.run(soft)
        quota = [seen.env[name] for name in ("ASCEND_VISIBLE_DEVICES", "NPU_MEM_QUOTA", "NPU_PRIORITY")]
        assert quota == ["3", str(memory), str(cores)]
        assert {"/hami-vnpu-core", "/hami-shared-region", "/hami-vnpu-shmem", "/etc/ld.so.preload"} <= seen.mounts
    ordinary = hami.run(slice_of("ordinary")).env
    assert (ordinary["NPU_MEM_QUOTA"], "ASCEND_VNPU_SPECS" in ordinary) == ("16384", False)


@pytest.mark.parametrize("first", ["real", "other"])
@pytest.mark.parametrize(
    ("profile", "other"), [("inf1.6xlarge", "inf2.24xlarge"), ("inf2.24xlarge", "inf1.6xlarge")], ids=["inf1", "inf2"]
)
def test_neuron_pods_get_their_own_nodes_cores_or_a_refusal_that_names_the_scheduler(node, profile, other, first):
    geometry = {"inf1.6xlarge": (4, 4), "inf2.24xlarge": (6, 2)}
    (count, stride), (other_count, other_stride) = geometry[profile], geometry[other]
    node.api.request(
        "PATCH", node_path(node.name), {"metadata": {"labels": {"node.kubernetes.io/instance-type": profile}}}
    )

    def start_real():
        node.start(profile, "--neuron-visible-cores=host")
        node.wait_allocatable(CORE, count * stride)
        node.wait_allocatable(NEURON, count)

    if first == "real":
        start_real()
    hami = Hami(node)
    time.sleep(2)
    hami.add_node("other", {NEURON: str(other_count), CORE: str(other_count * other_stride)}, other)
    time.sleep(2)
    if first == "other":
        start_real()
    held, refused = [], 0
    requests = [(CORE, 4), (NEURON, 1), (CORE, 1), (CORE, 1), (CORE, 1), (CORE, 2)]
    for number, (resource, amount) in enumerate(requests):
        name = hami.submit(pod(f"p{number}", {resource: amount}))
        if number >= 4 and hami.keeps_waiting(name):
            break  # the scheduler uses two cores of each device, so it can take a small node for full
        hami.wait_bound(name)
        seen = node.outcome(name)
        if isinstance(seen, str):
            assert "scheduler" in seen and "hami-plugin refuses" in seen
            refused += 1
            continue
        devices = [int(file.removeprefix("/dev/neuron")) for file in seen.neuron_files]
        bounds = seen.env.get("NEURON_RT_VISIBLE_CORES", f"{devices[0] * stride}-{devices[-1] * stride + stride - 1}")
        cores = range(int(bounds.split("-")[0]), int(bounds.split("-")[-1]) + 1)
        assigned = node.pod_annotations(f"p{number}")["hami.io/aws-neuron-devices-allocated"]
        assert len(cores) == amount * (stride if resource == NEURON else 1)
        assert sorted({core // stride for core in cores}) == devices
        assert all(f"node-1-AWSNeuron-{index}," in assigned for index in devices)
        held += cores
    print(f"{profile}, {first} node first: {len(held)} cores held, {refused} pods refused")
    assert len(held) == len(set(held)) >= 6


@pytest.mark.parametrize("release", ["2.10", pytest.param("2.7", marks=peer("HAMI_SCHEDULER_2_7"))])
def test_init_containers_sidecars_and_several_gpu_containers(node, release):
    old = release == "2.7"
    config = device_config(old_layout=old)
    node.start(
        "a100", f"--config-file={node.write('config.yaml', config)}", f"--register-format={'legacy' if old else 'json'}"
    )
    hami = Hami(node, "HAMI_SCHEDULER_2_7" if old else "HAMI_SCHEDULER", config)
    regular = [container({}, "cpu"), container({GPU: 1, MEMORY: 1000, CORES: 10}, "a"), container({}, "between")]
    regular.append(container({GPU: 2, MEMORY: 2000, CORES: 20}, "b"))
    init = [container({}, "proxy", sidecar=True), container({GPU: 1, MEMORY: 500, CORES: 5}, "init", ends=True)]
    hami.place(pod("p", *regular, init=init))
    shares = {name: limits(node.seen("p", name)) for name in ("init", "a", "b")}
    assert (shares["a"][1:], shares["b"][1:], shares["b"][0].count(",")) == (["1000m", "10"], ["2000m", "20"], 1)
    # 2.7 reserves nothing for init containers, so there one borrows the share of a regular container.
    assert shares["init"] == shares["a"] if old else shares["init"][1:] == ["500m", "5"]
    assert "NVIDIA_VISIBLE_DEVICES" not in node.seen("p", "between").env
    assigned = node.pod_annotations("p")
    assert f"{shares['a'][0]},NVIDIA,1000,10" in assigned["hami.io/vgpu-devices-allocated"]
    assert assigned["hami.io/bind-phase"] == "success"
    hami.place(pod("q", regular[1], init=[container({GPU: 1, MEMORY: 700}, "sidecar", sidecar=True)]))
    outcome = node.outcome("q", "sidecar")
    assert "reserved nothing for this sidecar" in outcome if old else limits(outcome)[1] == "700m"


def test_a_910c_slice_that_super_pod_doubled_is_told_so(node):
    config = device_config()
    for chip in config["vnpus"]["configs"]:
        chip["superPod"] = chip["commonWord"] == "Ascend910C"
    node.start("910c", f"--config-file={node.write('config.yaml', config)}")
    name = Hami(node, config=config).place(
        pod("p", {"huawei.com/Ascend910C": 1, "huawei.com/Ascend910C-memory": 16384})
    )
    assert "set superPod: false" in node.outcome(name)


def test_a_topology_aware_pod_gets_nvlink_neighbours(node):
    node.start("dgx1")
    hami, ids, links = Hami(node), cards(node.machine), node.machine.read()["nvidia"]["links"]
    for name in ("a", "b"):
        seen = hami.run(pod(name, {GPU: 2}, annotations={"hami.io/gpu-scheduler-policy": "topology-aware"}))
        first, second = (ids.index(card) for card in limits(seen)[0].split(","))
        assert links[first][second] == "NV2"


def test_pods_get_mig_instances_at_their_placements_and_a_deleted_pods_is_freed(node):
    def instances():
        return sorted(
            (each["start"], each["profile"]) for each in node.machine.read()["nvidia"]["devices"][0]["instances"]
        )

    per_node = node.write("config.json", {"nodeconfig": [{"name": "node-1", "operatingmode": "mig"}]})
    node.start("a100-single", f"--node-config-file={per_node}")
    hami, starts = Hami(node), {}
    for name, memory, profile in (("small", 4000, "1g.5gb"), ("large", 9000, "2g.10gb")):
        seen = hami.run(pod(name, container({}, "cpu"), {GPU: 1, MEMORY: memory})) and node.seen(name)
        (entry,) = json.loads(node.pod_annotations(name)["hami.io/vgpu-mig-allocations"])
        assert (entry["profile"], entry["migUUID"]) == (profile, seen.env["NVIDIA_VISIBLE_DEVICES"])
        assert "CUDA_DEVICE_MEMORY_LIMIT_0" not in seen.env
        starts[name] = entry["placement"]["start"]
    assert instances() == sorted([(starts["small"], 19), (starts["large"], 14)])
    node.delete("small")
    wait_for(lambda: instances() == [(starts["large"], 14)], "the instance to go")
    assert wait_for(lambda: node.events("MigInstanceDestroyed"))
