"""Use per container, from the daemon's routes to `top`."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from hami_plugin.simulation.stage import wait_for
from hami_plugin.telemetry.metrics import Gauges, exposition
from tests.support.pods import CORE, GPU, ascend_pod, cards, chips, gpu_pod, neuron_pod, pod, volcano_pod
from tests.support.regions import MIB, Region


def series(daemon):
    """(labels, value) pairs by name."""
    families = text_string_to_metric_families(daemon.get("/metrics")[1])
    return {family.name: [(sample.labels, sample.value) for sample in family.samples] for family in families}


def cache(node, made, mounted_at="/usr/local/vgpu"):
    (served,) = node.run(made)[:1]
    (path,) = [mount.host_path for mount in served.response.mounts if mount.container_path == mounted_at]
    return node.folder / "host" / path.lstrip("/")


def without_listings(node):
    """Leaves the limiters' files as the only source, as on a node where the daemon lacks hostPID."""
    with node.machine.edit() as state:
        state["own_pid_namespace"] = True
    return node


def test_all_three_vendors_under_our_names_and_upstreams(scene, cli):
    node = without_listings(scene("mixed"))
    soft = node.write("nodes.yaml", "nodes: [{name: node-1, hami-vnpu-core: true}]")
    daemon = node.start(node.limiters, f"--node-config-file={soft}", "--legacy-metrics")
    card = cards(node.machine)[1]
    Region(cache(node, gpu_pod("busy", (card, 3000, 30))), [card], [(1, [1000], 25)])
    Region(cache(node, gpu_pod("idle", (card, 2000, 0))), [card], [(1, [500], 0)], idle=7300)
    node.run(gpu_pod("unstarted", (card, 1000, 0)))
    shared = cache(node, ascend_pod("npu", chips(node.machine)[0]), "/hami-vnpu-shmem")
    slot = struct.pack("<2i8QI4x", 1, 1, 700 * MIB, *[0] * 7, 1)
    (shared / "vnpu_local_shmem").write_bytes((bytes(1080) + slot).ljust(6200, b"\0"))
    node.run(neuron_pod("core", CORE, 1, {2: 2}))
    with node.machine.edit() as state:
        state["neuron"]["devices"][2]["used"] = {"0": 9 * MIB, "1": 300 * MIB}

    def sampled():
        found = series(daemon)
        used = found.get("hami_plugin_container_memory_used_bytes", ())
        return any(labels["pod"] == "core" and value for labels, value in used) and found

    found = wait_for(sampled)

    def by_pod(name):
        return {labels["pod"]: value // MIB for labels, value in found[name]}

    assert by_pod("hami_plugin_container_memory_used_bytes") == {"busy": 1000, "idle": 500, "npu": 700, "core": 300}
    given = {"busy": 3000, "idle": 2000, "unstarted": 1000, "npu": 16384, "core": 16384}
    assert by_pod("hami_plugin_container_memory_allocated_bytes") == given
    assert by_pod("hami_vgpu_memory_limit_bytes") == {"busy": 3000, "idle": 2000, "npu": 16384}
    labels = {"namespace": "default", "pod": "busy", "container": "main", "vdevice_index": "0", "device_uuid": card}
    assert (labels | {"zone": "vGPU"}, 25) in found["hami_container_device_utilization_ratio"]
    legacy = {"podnamespace": "default", "podname": "busy", "ctrname": "main", "vdeviceid": "0", "deviceuuid": card}
    parts = {"context": str(MIB), "module": "0", "data": str(999 * MIB), "offset": "0", "zone": "vGPU"}
    assert (legacy | parts, 1000 * MIB) in found["Device_memory_desc_of_container"]
    host = {"node": "node-1", "device_index": "1", "device_uuid": card, "device_type": "NVIDIA-NVIDIA A100-SXM4-40GB"}
    assert (host | {"zone": "vGPU"}, 0) in found["hami_host_gpu_memory_used_bytes"]

    shown = cli("top", f"--url={daemon.address}").out
    assert max(map(len, shown.splitlines())) <= 80
    assert {"1/2.9", "25/30"} <= set(next(line for line in shown.splitlines() if "default/busy" in line).split())
    saved = node.write("top.json", cli("top", f"--url={daemon.address}", "-o", "json").out)
    (answer,) = cli("top", "-f", saved, "--idle=2h", "-o", "json").json["nodes"]
    assert [each["pod"] for each in answer["containers"]] == ["idle"]
    assert "name the nodes instead" in cli("top", "-f", saved, "-l", "a=b").err
    assert "No such holders" in cli("top", "-f", saved, "-n", "other").out


@pytest.mark.parametrize("scheduler", ["volcano", "none"])
def test_the_other_schedulers_folders_are_found(scene, scheduler):
    node = without_listings(scene("t4"))
    daemon = node.start(node.limiters, f"--scheduler={scheduler}", "--device-split-count=4")
    (card,) = cards(node.machine)
    made = volcano_pod("p", (card, 3840, 0)) if scheduler == "volcano" else pod("p", {GPU: 1})
    Region(cache(node, made, "/tmp/vgpu" if scheduler == "volcano" else "/usr/local/vgpu"), [card])
    found = wait_for(lambda: (each := series(daemon)).get("hami_vgpu_memory_used_bytes") and each)
    assert [found[f"hami_vgpu_memory_{name}_bytes"][0][1] // MIB for name in ("used", "limit")] == [100, 3840]
    assert "vGPU_device_memory_usage_in_bytes" not in found


def test_no_pod_stays_paused_after_a_stop_or_a_kill(scene):
    node = scene("t4")
    (card,) = cards(node.machine)
    daemon = node.start(node.limiters, "--task-priorities")
    usual = Region(cache(node, gpu_pod("usual", (card, 1000, 30))), [card])
    urgent = Region(cache(node, gpu_pod("urgent", (card, 1000, 30), env={"CUDA_TASK_PRIORITY": "0"})), [card])

    def wait_paused():
        wait_for(lambda: urgent.launch() or (usual.state, urgent.state) == ("paused", "free"))

    wait_paused()
    daemon.stop()
    assert (usual.state, urgent.state) == ("throttled", "throttled")
    daemon = node.start(node.limiters, "--task-priorities")
    wait_paused()
    daemon.stop(kill=True)
    node.api.intercept = lambda method, path, token: 503
    node.start(node.limiters, ready=False)
    wait_for(lambda: (usual.state, urgent.state) == ("throttled", "throttled"))


def test_another_monitor_is_named(scene):
    node = scene("t4")
    node.start(node.limiters)
    (card,) = cards(node.machine)
    made = Region(cache(node, gpu_pod("p", (card, 1000, 30))), [card])
    assert "vGPUmonitor" in wait_for(lambda: made.steer(0, 0) or node.events("OtherMonitor"))[0]


@pytest.mark.parametrize(("content", "message"), [('{"kind": "List"}', "is neither a daemon's"), ("[]", "is neither")])
def test_top_names_a_file_of_another_kind(cli, tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    result = cli("top", "-f", tmp_path / "file")
    assert (result.status, message in result.err) == (2, True)


def test_a_tenants_pod_with_the_daemons_label_is_not_asked(scene, cli):
    node = scene("t4")
    node.bind(pod("impostor", {}))  # the stand-in ignores label selectors
    assert "no pod with the label" in cli("top", f"--kubeconfig={node.folder}/kubeconfig").err


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_stays_one_label_value(text):
    gauges = Gauges()
    gauges.add("it", "", [{"name": text}], [1])
    families = text_string_to_metric_families(exposition(gauges).decode())
    assert [each.labels for family in families if family.name == "it" for each in family.samples] == [{"name": text}]
