"""A pod's own environment variables never widen its share."""

import asyncio
import json

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin import forced_env
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.node import environment
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NEURONS, user
from tests.support.clocked import clocked
from tests.support.dra_scene import booked
from tests.support.pods import (
    CORE,
    GPU,
    NEURON,
    ascend_pod,
    cards,
    chips,
    gpu_pod,
    neuron_pod,
    pod,
    privileged,
    with_container,
)

SOFT = {"node": {"nodes": [{"name": "node-1", "hami-vnpu-core": True}]}}
SHARES = {
    "gpu": ("pcie", {}, lambda machine: gpu_pod("p", (cards(machine)[0], 3000, 30))),
    "gpus": ("pcie", {}, lambda machine: gpu_pod("p", *((card, 3000, 30) for card in cards(machine)[:2]))),
    "whole gpu": ("t4", {}, lambda machine: gpu_pod("p", (cards(machine)[0], 15360, 0))),
    "lenient gpu": (
        "t4",
        {"config": "nvidia: {gpuCorePolicy: disable}"},
        lambda machine: gpu_pod("p", (cards(machine)[0], 3000, 30)),
    ),
    "vnpu": ("910b3", {}, lambda machine: ascend_pod("p", chips(machine)[3])),
    "soft": ("910b3", SOFT, lambda machine: ascend_pod("p", chips(machine)[3])),
    "core": ("inf1.6xlarge", {}, lambda machine: neuron_pod("p", CORE, 2, {1: 3})),
    "neuron": ("inf1.6xlarge", {}, lambda machine: neuron_pod("p", NEURON, 1, {1: 15})),
}
HARMLESS, REFUSED = "harmless", "refused"
# With the value that CDI forces on it. Without CDI each of those is refused.
CASES = [
    ("gpu", "NVIDIA_VISIBLE_DEVICES", "all", "GRANTED"),
    ("whole gpu", "NVIDIA_VISIBLE_DEVICES", "0", "GRANTED"),
    *(("gpu", "NVIDIA_VISIBLE_DEVICES", value, HARMLESS) for value in ("none", "void", "")),
    *(("gpu", "CUDA_DEVICE_MEMORY_LIMIT_0", value, "3000m") for value in ("4g", "0", "", "$(LIMIT)", "lots")),
    ("gpus", "CUDA_DEVICE_MEMORY_LIMIT_1", "9000m", "3000m"),
    ("gpu", "CUDA_DEVICE_MEMORY_LIMIT_0", "2g", HARMLESS),
    ("whole gpu", "CUDA_DEVICE_MEMORY_LIMIT_0", "0", HARMLESS),
    ("gpu", "CUDA_DEVICE_SM_LIMIT_0", "100", "30"),
    ("gpu", "CUDA_DEVICE_SM_LIMIT", "100", HARMLESS),
    ("gpu", "CUDA_DEVICE_MEMORY_SHARED_CACHE", "/tmp/mine", "GRANTED"),
    ("gpu", "GPU_CORE_UTILIZATION_POLICY", "DISABLE", "default"),
    ("gpu", "GPU_CORE_UTILIZATION_POLICY", "force", HARMLESS),
    ("lenient gpu", "GPU_CORE_UTILIZATION_POLICY", "disable", HARMLESS),
    ("gpu", "CUDA_TASK_PRIORITY", "0", HARMLESS),
    ("gpu", "RECORD_KERNEL_INTERVAL", "9999", "1"),
    ("gpu", "CUDA_REDIRECT", "/lib/other.so", REFUSED),
    ("gpu", "CUDA_VISIBLE_DEVICES", "1", HARMLESS),
    ("gpus", "CUDA_VISIBLE_DEVICES", "0,1", HARMLESS),
    ("gpus", "CUDA_VISIBLE_DEVICES", "1", REFUSED),
    ("vnpu", "ASCEND_VISIBLE_DEVICES", "0-7", "3"),
    ("vnpu", "ASCEND_VISIBLE_DEVICES", "", HARMLESS),
    *(("vnpu", "ASCEND_VNPU_SPECS", value, REFUSED) for value in ("vir10_3c_32g", "")),
    ("vnpu", "ASCEND_VNPU_SPECS", "vir05_1c_16g", HARMLESS),
    ("vnpu", "ASCEND_RUNTIME_OPTIONS", "VIRTUAL", REFUSED),
    ("vnpu", "ASCEND_RUNTIME_OPTIONS", "NODRV", HARMLESS),
    ("vnpu", "ASCEND_RT_VISIBLE_DEVICES", "0,1", HARMLESS),
    ("soft", "NPU_MEM_QUOTA", "0", "16384"),
    ("soft", "NPU_TOKEN_SCALE", "9", REFUSED),
    *(("core", "NEURON_RT_VISIBLE_CORES", value, "0-1") for value in ("0-3", "1,2", "all")),
    ("core", "NEURON_RT_VISIBLE_CORES", "1", HARMLESS),
    ("neuron", "NEURON_RT_VISIBLE_CORES", "0-31", HARMLESS),
]


def judge(bench, kind, **fields):
    profile, settings, make = SHARES[kind]
    vendor = bench(profile, **settings)
    made = with_container(make(vendor.machine), **fields)
    claim, grant = vendor.claim(made), vendor.grant(made)
    variables = vendor.vendor.protected_variables(claim, grant)
    return grant, lambda can_force: environment.values_to_force(variables, grant, claim.users, can_force)


@pytest.mark.parametrize(("kind", "name", "value", "verdict"), CASES)
def test_a_variable_is_accepted_forced_or_refused(bench, kind, name, value, verdict):
    grant, force = judge(bench, kind, env={name: value})
    if verdict == HARMLESS:
        assert force(False) == force(True) == {}
        return
    for can_force in (False, True) if verdict == REFUSED else (False,):
        with pytest.raises(Refusal, match=f"remove {name} from"):
            force(can_force)
    if verdict != REFUSED:
        assert force(True) == {name: grant.env[name] if verdict == "GRANTED" else verdict}


def test_a_value_that_the_kubelet_fills_in_is_not_taken_for_empty(bench):
    source = {"configMapKeyRef": {"name": "settings", "key": "devices"}}
    _, force = judge(bench, "gpu", env=[{"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": source}])
    with pytest.raises(Refusal, match="NVIDIA_VISIBLE_DEVICES"):
        force(False)


def test_env_from_is_overruled_where_it_can_be_and_never_refused(bench):
    fields = {"envFrom": [{"configMapRef": {"name": "settings"}}], "env": {"GPU_CORE_UTILIZATION_POLICY": "force"}}
    _, force = judge(bench, "gpu", **fields)
    assert force(False) == {}
    assert {"NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_MEMORY_LIMIT_0"} <= force(True).keys()
    assert "GPU_CORE_UTILIZATION_POLICY" not in force(True)


@pytest.mark.parametrize(
    ("version", "setting", "reads"),
    [
        ("containerd://1.6.20", "true", False),
        ("containerd://1.7.24", None, False),
        ("containerd://1.7.24-k3s1", "true", True),
        ("containerd://2.1.4", None, True),
        ("containerd://2.1.4", "false", False),
        ("cri-o://1.34.0", None, True),
        ("docker://28.2.2", None, False),
    ],
)
def test_which_runtimes_read_cdi(bench, version, setting, reads):
    gpu = bench("t4")
    if setting:
        config = f'[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = {setting}\n'
        (gpu.machine.root / "etc/containerd/config.toml").write_text(config)
    assert environment.runtime_reads_cdi(gpu.host, version) == reads


def test_a_whole_card_pod_without_a_scheduler_is_checked_too(scene):
    node = scene("t4")
    node.start("--scheduler=none")
    made = with_container(pod("p", {GPU: 1}), env={"NVIDIA_VISIBLE_DEVICES": "all"})
    assert "it sets NVIDIA_VISIBLE_DEVICES to 'all'" in node.refusal(made)


def test_a_forced_value_has_a_spec_that_is_written_again_before_a_restart(scene):
    node = scene("t4")
    node.api.patch("nodes", "node-1", {"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://2.1.4"}}})
    node.start(node.limiters)
    card = cards(node.machine)[0]
    (served,) = node.run(gpu_pod("p", (card, 3000, 30), env={"NVIDIA_VISIBLE_DEVICES": "all"}))
    (file,) = (node.host_root / "var/run/cdi").iterdir()
    file.unlink()
    node.kubelet.pre_start(served)
    spec = json.loads(file.read_text())
    (device,) = spec["devices"]
    assert [each.name for each in served.response.cdi_devices] == [f"{spec['kind']}={device['name']}"]
    assert device["containerEdits"]["env"] == [f"NVIDIA_VISIBLE_DEVICES={card}"]


@clocked
async def test_a_spec_goes_a_while_after_its_last_container(tmp_path):
    specs, used, unused = (
        forced_env.ForcedEnv(tmp_path),
        ContainerEdits(forced_env={"A": "1"}),
        ContainerEdits(forced_env={"A": "2"}),
    )
    specs.add_to(used)
    specs.add_to(unused)
    (tmp_path / "another.json").touch()
    for count in (3, 2):
        specs.remove_unused([used])
        assert len(list(tmp_path.iterdir())) == count
        await asyncio.sleep(61)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (privileged, "it is privileged"),
        (lambda made: with_container(made, env={"NEURON_RT_VISIBLE_CORES": "0-1"}), "it sets NEURON_RT_VISIBLE_CORES"),
    ],
)
def test_a_container_that_was_served_unseen_is_checked_before_it_starts(scene, change, reason):
    node = scene("inf2.24xlarge")
    node.start("--scheduler=none")
    node.run(pod("first", {CORE: 2}))
    made = pod("p", {CORE: 1})
    (served,) = node.run(made)
    node.api.patch("pods", "p", {"spec": {"containers": change(made)["spec"]["containers"]}})

    def refusal():
        try:
            return node.kubelet.pre_start(served)
        except Rejected as error:
            return str(error)

    assert reason in wait_for(refusal)


@pytest.mark.parametrize(
    ("resource", "count", "masks", "usual", "when_privileged"),
    [
        (CORE, 1, {4: 2}, "1", "9"),
        (NEURON, 1, {4: 3}, None, "8-9"),
        (NEURON, 6, dict.fromkeys(range(6), 3), None, None),
    ],
)
def test_a_privileged_container_counts_cores_from_the_nodes_first(
    bench, resource, count, masks, usual, when_privileged
):
    neuron = bench("inf2.24xlarge")
    made = neuron_pod("p", resource, count, masks)
    assert neuron.grant(made).env.get("NEURON_RT_VISIBLE_CORES") == usual
    assert neuron.grant(privileged(made)).env.get("NEURON_RT_VISIBLE_CORES") == when_privileged


def test_a_claim_numbers_cores_for_its_containers_and_refuses_a_mix(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.serve()
    root = {"securityContext": {"privileged": True}}
    env = node.served("a", booked("neurondevice4", cores=1), containers=[user("a") | root])
    assert env["NEURON_RT_VISIBLE_CORES"] == "8"
    mixed = node.prepare("b", booked("neurondevice3", cores=1), containers=[user("b") | root, user("b", name="other")])
    assert "give each kind a claim of its own" in mixed.error


def test_a_claim_forces_what_it_can_and_refuses_the_rest(dra):
    node = dra("t4", GPUS)
    node.serve()
    share = booked("hami-gpu-0", memory="1Gi", cores=10)
    env = node.served("a", share, containers=[user("a", env={"GPU_CORE_UTILIZATION_POLICY": "disable"})])
    assert env["GPU_CORE_UTILIZATION_POLICY"] == "default"
    assert "CUDA_REDIRECT" in node.prepare("b", share, containers=[user("b", env={"CUDA_REDIRECT": "x"})]).error
