"""Hosts that keep the driver elsewhere, refuse queries, or lack what a pod needs."""

import asyncio
import contextlib
import os

import pytest

from hami_plugin.cli.machine import OPTIONS
from hami_plugin.config.flags import Flags
from hami_plugin.host.system import Host
from hami_plugin.kube.kubelet.folders import plugin_folder
from hami_plugin.vendors.nvidia.driver import Driver
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import GPU, ascend_pod, cards, chips, gpu_pod, pod

OPERATOR, GKE = "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"
IN_OPERATOR = (f"{OPERATOR}/usr/bin/nvidia-smi", f"{OPERATOR}/bin/sh", f"{OPERATOR}/dev/nvidiactl")
SOFT_NODE = "nodes: [{name: node-1, hami-vnpu-core: true}]"


def put(root, *paths, text=""):
    for path in paths:
        file = root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)


def edit(found, **fields):
    with found.machine.edit() as state:
        state[found.vendor.name] |= fields
    return found


@pytest.mark.parametrize(
    ("files", "given", "root", "dev_root", "entered", "program"),
    [
        (["/usr/bin/nvidia-smi"], "auto", "/", "", "", "/usr/bin/nvidia-smi"),
        (["/usr/lib/wsl/lib/nvidia-smi"], "auto", "/", "", "", "/usr/lib/wsl/lib/nvidia-smi"),
        (["/usr/libexec/nvidia/tesla/bin/nvidia-smi"], "/", "/", "", "", "/usr/libexec/nvidia/tesla/bin/nvidia-smi"),
        ([f"{GKE}/bin/nvidia-smi"], "auto", GKE, "", "", f"{GKE}/bin/nvidia-smi"),
        (["/srv/gpu/bin/nvidia-smi"], "/srv/gpu", "/srv/gpu", "", "", "/srv/gpu/bin/nvidia-smi"),
        (IN_OPERATOR, "auto", OPERATOR, OPERATOR, OPERATOR, "/usr/bin/nvidia-smi"),
        (IN_OPERATOR, "/", OPERATOR, OPERATOR, OPERATOR, "/usr/bin/nvidia-smi"),
    ],
)
def test_the_driver_is_found(tmp_path, files, given, root, dev_root, entered, program):
    put(tmp_path, *files)
    host = Host(tmp_path)
    driver = Driver(host)
    driver.find(given, "")
    assert (driver.location[:2], host.locate(driver.tool)) == ((root, dev_root), (host.path(entered), program))
    assert (f"{root}/lib64" in driver.tool.libraries) == program.startswith(f"{root}/")


def test_the_operators_ready_files_say_where_and_when(bench):
    gpu = bench("t4", device_list_strategy="cdi-cri,envvar")
    put(gpu.root, "/usr/bin/nvidia-smi", *IN_OPERATOR)
    ready = f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={OPERATOR}\nNVIDIA_DEV_ROOT=/elsewhere\n"
    put(gpu.machine.root, "/run/nvidia/validations/driver-ready", text=ready)
    assert not gpu.scan().resources
    assert "toolkit-ready" in gpu.problems["DriverUnreachable"]
    put(gpu.machine.root, "/run/nvidia/validations/toolkit-ready", "/elsewhere/dev/nvidia0")
    assert list(gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0))).device_files) == ["/dev/nvidia0"]
    (generated,) = [call for call in gpu.host.calls if call.startswith("cdi generate")]
    assert f"--driver-root={OPERATOR} --dev-root=/elsewhere" in generated
    (gpu.machine.root / "run/nvidia/validations/toolkit-ready").unlink()
    assert gpu.scan().problems == ()


def test_device_files_are_passed_where_they_exist(bench):
    gpu = bench("t4")
    made = gpu_pod("p", (cards(gpu.machine)[0], 1000, 0))
    assert set(gpu.grant(made).device_files) == {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia0"}
    (gpu.machine.root / "dev/nvidia0").unlink()
    assert set(gpu.grant(made).device_files) == {"/dev/nvidiactl", "/dev/nvidia-uvm"}
    assert gpu.restart(pass_device_specs=False).grant(made).device_files == {}


def test_wsl_has_one_file_and_one_cdi_device(bench):
    gpu = bench("t4", device_list_strategy="cdi-cri,envvar")
    put(gpu.machine.root, "/dev/dxg")
    grant = gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0)))
    assert (grant.cdi_devices, "/dev/dxg" in grant.device_files) == (["k8s.device-plugin.nvidia.com/gpu=all"], True)


def test_without_persistence_mode_probes_get_more_time_and_a_rest(bench):
    gpu = bench("t4")
    with gpu.machine.edit() as state:
        state["nvidia"]["devices"][0]["persistence"] = "Disabled"
        state["delay"] = 0.2
    gpu.host.timeout = 0.19
    assert gpu.scan(2).devices[0].healthy
    assert (set(gpu.problems), gpu.vendor.min_probe_pause >= 0.4) == ({"PersistenceModeOff"}, True)


def test_mig_is_not_switched_on_where_processes_cannot_be_seen(bench):
    gpu = bench("a100-single", node={"nodeconfig": [{"name": "node-1", "operatingmode": "mig"}]})
    with gpu.machine.edit() as state:
        state["own_pid_namespace"] = True
    gpu.tidy()
    assert (gpu.machine.read()["nvidia"]["devices"][0]["mig"], "hostPID" in gpu.problems["PartitionLeft"]) == (
        False,
        True,
    )


def test_under_selinux_everything_that_a_container_mounts_is_labelled(bench, monkeypatch):
    gpu, labels = bench("t4"), {}
    monkeypatch.setattr(os, "setxattr", lambda path, name, value, **_: labels.update({path: value}))
    made = gpu_pod("p", (cards(gpu.machine)[0], 1000, 0))
    gpu.grant(made)
    assert labels == {}
    put(gpu.machine.root, "/sys/fs/selinux/enforce", text="1")
    mounts = gpu.restart().grant(made).mounts
    assert {labels[gpu.host.path(each.host_path)] for each in mounts} == {b"system_u:object_r:container_file_t:s0"}


@pytest.mark.parametrize(("profile", "setting"), [("910c", None), ("910b3", "vm"), ("910b3", "smp")])
def test_a_refused_listing_of_vnpus_takes_no_chip_from_a_soft_node(bench, profile, setting):
    npu = edit(bench(profile, node=SOFT_NODE), setting=setting)
    assert all(device.healthy for device in npu.scan().devices)
    assert all(chip["shared"] for chip in npu.machine.read()["ascend"]["devices"])


@pytest.mark.parametrize(
    ("profile", "setting", "problems"), [("910c", None, []), ("910a", "smp", []), ("910a", "container", ["hostPID"])]
)
def test_on_a_hard_node_it_is_one_problem_at_most(bench, profile, setting, problems):
    npu = edit(bench(profile), setting=setting)
    npu.tidy()
    assert all(word in each.message for word, each in zip(problems, npu.inventory.problems, strict=True))


def test_a_slice_without_a_mode_follows_the_node(bench):
    npu = bench("910b3", node=SOFT_NODE)
    env = npu.grant(ascend_pod("p", chips(npu.machine)[0])).env
    assert (env["NPU_MEM_QUOTA"], "ASCEND_VNPU_SPECS" in env) == ("16384", False)


@pytest.mark.parametrize(
    ("profile", "config", "program"),
    [("t4", "nvidia.toml", "nvidia-container-runtime"), ("910b4", "ascend.toml", "ascend-docker-runtime")],
)
def test_the_vendors_runtime_is_looked_for(bench, profile, config, program):
    found = bench(profile)

    def codes():
        return [(problem.code, problem.blocking) for problem in found.vendor.diagnose()]

    asyncio.run(found.configured.tracker.probe())
    assert codes() == []
    (found.machine.root / "etc/containerd/conf.d" / config).unlink()
    assert codes() == [("RuntimeMissing", True)]
    put(found.machine.root, f"/usr/bin/{program}")
    assert codes() == [("RuntimeNotConfigured", False)]


def test_doctor_names_a_missing_toolkit_under_cdi(bench, cli):
    gpu = bench("t4")
    (gpu.machine.root / "usr/bin/nvidia-ctk").unlink()
    said = cli("doctor", f"--simulate={gpu.machine.folder}", "--device-list-strategy=cdi-cri").out
    assert "FAULT   nvidia CdiSpecMissing" in said


def test_a_kubelet_with_a_root_dir_keeps_its_plugins_at_the_usual_place(tmp_path):
    def folder():
        return plugin_folder(Flags(OPTIONS, {"kubelet-dir": [f"{tmp_path}/k0s"], "host-root": [str(tmp_path)]}))

    (tmp_path / "var/lib/kubelet/device-plugins").mkdir(parents=True)
    assert folder() == tmp_path / "k0s/device-plugins"
    (tmp_path / "k0s/pod-resources").mkdir(parents=True)
    assert folder() == tmp_path / "var/lib/kubelet/device-plugins"
    (tmp_path / "k0s/device-plugins").mkdir()
    assert folder() == tmp_path / "k0s/device-plugins"


def test_cleanup_reads_the_checkpoint_where_pod_resources_do_not_answer(scene, cli):
    node = scene("t4")
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "unheard-of.sock", GPU, ["card"])):
        node.wait_healthy(GPU, 1)
        node.run(pod("p", {GPU: 1}))
        node.api.patch("nodes", "node-1", {"status": {"allocatable": {GPU: "1"}}})
        (node.kubelet.folder / "pod-resources/kubelet.sock").unlink()
        assert f"a plugin still serves {GPU}" in cli("cleanup", *node.arguments).out
