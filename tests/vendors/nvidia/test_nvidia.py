import json
import mmap
import os
from pathlib import PurePath

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.vendors.nvidia import xids
from tests.support.bench import UID
from tests.support.pods import GPU, cards, gpu_assignment, gpu_pod, pod, volcano_pod

REGISTER = "hami.io/node-nvidia-register"


def faulty(inventory):
    return [device.index for device in inventory.devices if not device.healthy]


def share(gpu, *more, **arguments):
    return gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 3000, 30), *more, **arguments))


def mounts(grant):
    return {mount.container_path: mount.host_path for mount in grant.mounts}


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (
            "json",
            '[{"id":"ID","count":10,"devmem":15360,"devcore":100,'
            '"type":"NVIDIA-Tesla T4","mode":"hami-core","health":true}]',
        ),
        ("legacy", "ID,10,15360,100,NVIDIA-Tesla T4,0,true,0,hami-core:"),
        ("legacy7", "ID,10,15360,100,NVIDIA-Tesla T4,0,true:"),
    ],
)
def test_the_register_is_written_as_the_scheduler_reads_it(bench, form, text):
    gpu = bench("t4", register_format=form)
    gpu.scan()
    assert gpu.desired_node()[REGISTER] == text.replace("ID,", cards(gpu.machine)[0] + ",").replace(
        '"ID"', f'"{cards(gpu.machine)[0]}"'
    )


@pytest.mark.parametrize(("profile", "calls"), [("t4", 2), ("a100", 2), ("pcie", 1)])
def test_fields_that_a_driver_rejects_are_dropped_once(bench, profile, calls):
    gpu = bench(profile)
    assert all(device.healthy and device.shares == 10 for device in gpu.scan().devices)
    gpu.host.calls.clear()
    gpu.scan()
    assert (len(gpu.host.calls), gpu.problems) == (calls, {})


@pytest.mark.parametrize(("profile", "minors"), [("a100", "23016745"), ("pcie-interleaved", "04261537")])
def test_minor_numbers_come_from_the_xml_or_the_drivers_files(bench, profile, minors):
    gpu = bench(profile)
    assert "".join(str(device.minor) for device in gpu.scan().devices) == minors
    assert ("-q -x" in gpu.host.calls) == (profile == "a100")


def test_node_entries_beat_the_block_and_later_entries_beat_earlier_ones(bench):
    entries = [
        {"name": "node-1", "devicesplitcount": 2, "devicecorescaling": 2, "filterdevices": {"index": [1], "uuid": []}},
        {"name": "node-2", "devicesplitcount": 9},
        {"name": "node-1", "DeviceSplitCount": 3, "enablenumatopology": True},
    ]
    gpu = bench("pcie", "nvidia: {deviceSplitCount: 5, deviceMemoryScaling: 1.5}", {"nodeconfig": entries})
    assert gpu.scan().resources[0].numa_hints
    registered = json.loads(gpu.desired_node()[REGISTER])
    assert [card.get("index", 0) for card in registered] == [0, 2, 3, 4, 5, 6, 7]
    assert {(card["count"], card["devmem"], card["devcore"]) for card in registered} == {(3, 34542, 200)}
    assert share(gpu).env["CUDA_OVERSUBSCRIBE"] == "true"


@pytest.mark.parametrize(("scheduler", "shares"), [("hami", 5), ("volcano", 4)])
def test_flags_rank_as_in_the_plugin_that_we_stand_in_for(bench, scheduler, shares):
    gpu = bench("t4", "nvidia: {deviceSplitCount: 5}", scheduler=scheduler, device_split_count=4)
    assert gpu.scan().devices[0].shares == shares
    assert ("has no effect" in gpu.problems.get("ConfigWarning", "")) == (scheduler == "hami")


def test_a_setting_that_is_not_honoured_says_so(bench):
    gpu = bench("t4", fail_on_init_error="true")
    gpu.scan()
    assert "--fail-on-init-error is accepted but not honoured" in gpu.problems["ConfigWarning"]


def test_a_card_without_a_memory_size_needs_one_configured(bench):
    gpu = bench("gb10")
    (gpu.machine.root / "sys/bus/pci/devices/0000:81:00.0/numa_node").write_text("-1")
    (card,) = gpu.scan().devices
    assert (card.memory_mib, card.numa_node, card.shares) == (None, None, 0)
    assert "preConfiguredDeviceMemory" in gpu.problems["MemoryUnknown"]
    (card,) = bench("gb10", "nvidia: {preConfiguredDeviceMemory: 100000}").scan().devices
    assert (card.memory_mib, card.offered_memory_mib, card.shares) == (None, 100000, 10)


@pytest.mark.parametrize("profile", ["a100", "pcie"], ids=["old-driver", "new-driver"])
def test_a_lost_card_keeps_its_identity_and_the_others_serve(bench, profile):
    gpu = bench(profile)
    gpu.scan()
    for index in (2, 5):
        gpu.machine.set_fault("nvidia", index, "lost")
    for found in (gpu.scan(), gpu.restart().scan(5)):
        assert ([device.id for device in found.devices], faulty(found)) == (cards(gpu.machine), [2, 5])


def test_a_card_lost_before_the_first_start_is_named(bench):
    gpu = bench("a100")
    gpu.machine.set_fault("nvidia", 0, "lost")
    assert [device.index for device in gpu.scan().devices if device.healthy] == [*range(1, 8)]
    assert "0000:81:00.0" in gpu.problems["DeviceUnhealthy"]


@pytest.mark.parametrize("profile", ["a100", "pcie"], ids=["old-driver", "new-driver"])
@pytest.mark.parametrize("fault", ["ecc", "remap", "reset", "fading"])
def test_a_fault_from_before_the_start_is_seen_and_a_restart_does_not_clear_it(bench, profile, fault):
    gpu = bench(profile)
    gpu.machine.set_fault("nvidia", 4, fault)
    assert faulty(gpu.scan()) == faulty(gpu.restart().scan(4)) == [4]
    gpu.machine.set_fault("nvidia", 4, None)
    assert faulty(gpu.scan(3)) == []


def test_application_xids_are_ignored_and_a_fatal_one_holds(bench):
    gpu = bench("a100")
    gpu.machine.log_fault("nvidia", 0, "xid13")
    gpu.machine.log_fault("nvidia", 1, "xid79")
    assert faulty(gpu.scan(4)) == [1]
    (gpu.machine.root / "dev/kmsg").write_text("")
    assert faulty(gpu.restart().scan(4)) == [1]


@pytest.mark.parametrize(
    ("xid", "ignored", "fatal", "wanted"),
    [
        (79, "", "", True),
        (79, "48, 79", "", False),
        (13, "", "13", True),
        (79, "all", "79", False),
        (13, "xids", "all", True),
    ],
)
def test_upstreams_two_xid_lists(xid, ignored, fatal, wanted):
    assert xids.is_fatal(xid, ignored, fatal) == wanted


@pytest.mark.parametrize("cure", ["reset", "reboot", "operator", "driver reload"])
def test_what_clears_an_xid(bench, cli, cure):
    gpu = bench("a100")
    gpu.machine.log_fault("nvidia", 1, "xid48")
    assert faulty(gpu.scan()) == [1]
    if cure == "reset":
        gpu.machine.set_fault("nvidia", 1, "ecc")
        gpu.scan()
        gpu.machine.set_fault("nvidia", 1, None)
    elif cure == "reboot":
        with gpu.machine.edit() as state:
            state["boot"] = "another"
        (gpu.machine.root / "dev/kmsg").write_text("")
        gpu.restart()
    elif cure == "operator":
        assert cli("clear-fault", cards(gpu.machine)[1], f"--simulate={gpu.machine.folder}").status == 0
    else:
        with (gpu.machine.root / "dev/kmsg").open("a") as log:
            log.write("4,9999,0,-;NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n")
    assert faulty(gpu.scan(3)) == faulty(gpu.restart().scan()) == []


def test_an_xid_that_a_process_wrote_to_the_log_is_not_believed(bench):
    gpu = bench("t4")
    (gpu.machine.root / "dev/kmsg").write_text("12,5,0,-;NVRM: Xid (PCI:0000:81:00): 79, forged\n")
    assert faulty(gpu.scan()) == []


def test_the_limiters_variables_and_mounts(bench):
    gpu = bench("pcie", "nvidia: {disableCoreLimit: true, libCudaLogLevel: 3}")
    ids = cards(gpu.machine)
    grant = gpu.grant(gpu_pod("p", (ids[5], 3000, 30), (ids[2], 4000, 30)))
    assert PurePath(grant.env.pop("CUDA_DEVICE_MEMORY_SHARED_CACHE")).match("/usr/local/vgpu/*.cache")
    assert grant.env == {
        "NVIDIA_VISIBLE_DEVICES": f"{ids[5]},{ids[2]}",
        "CUDA_DEVICE_MEMORY_LIMIT_0": "3000m",
        "CUDA_DEVICE_MEMORY_LIMIT_1": "4000m",
        "CUDA_DEVICE_SM_LIMIT": "30",
        "CUDA_DEVICE_SM_LIMIT_0": "30",
        "CUDA_DEVICE_SM_LIMIT_1": "30",
        "LIBCUDA_LOG_LEVEL": "3",
        "GPU_CORE_UTILIZATION_POLICY": "disable",
    }
    assert {mount.container_path: mount.read_only for mount in grant.mounts} == {
        "/usr/local/vgpu/libvgpu.so": True,
        "/usr/local/vgpu": False,
        "/tmp/vgpulock": False,
        "/etc/ld.so.preload": True,
    }
    assert mounts(grant)["/usr/local/vgpu"] == f"/usr/local/vgpu/containers/{UID}_main"


def test_volcanos_response_differs_as_its_plugins_does(bench):
    gpu = bench("t4", scheduler="volcano", gpu_memory_factor=7, device_cores_scaling=2)
    grant = gpu.grant(volcano_pod("p", (cards(gpu.machine)[0], 100, 10)))
    assert PurePath(grant.env["CUDA_DEVICE_MEMORY_SHARED_CACHE"]).match("/tmp/vgpu/*.cache")
    assert (
        grant.env.items()
        >= {"CUDA_DEVICE_MEMORY_LIMIT_0": "700m", "CUDA_OVERSUBSCRIBE": "true", "NVIDIA_GDS": "enabled"}.items()
    )
    assert "LIBCUDA_LOG_LEVEL" not in grant.env
    assert mounts(grant)["/tmp/vgpu"] == f"/usr/local/vgpu/vgpu/containers/{UID}_main"
    assert gpu.desired_node() == {
        "volcano.sh/node-vgpu-register": f"{cards(gpu.machine)[0]},10,2194,NVIDIA-Tesla T4,true,hami-core:"
    }
    assert [sum(resource.counts()) for resource in gpu.inventory.resources] == [10, 2194, 200]


@pytest.mark.parametrize(
    ("value", "allowed", "preloaded"), [("true", True, False), ("false", True, True), ("true", None, True)]
)
def test_the_opt_out_and_forbidding_it(bench, value, allowed, preloaded):
    grant = share(bench("t4", allow_limiter_opt_out=allowed), env={"CUDA_DISABLE_CONTROL": value})
    assert ("/etc/ld.so.preload" in mounts(grant)) == preloaded


def test_a_container_that_holds_a_whole_card_may_opt_out(bench):
    gpu = bench("t4")
    whole = gpu_pod("p", (cards(gpu.machine)[0], 15360, 100), env={"CUDA_DISABLE_CONTROL": "true"})
    assert "/etc/ld.so.preload" not in mounts(gpu.grant(whole))


def test_device_specs_use_minor_numbers_and_features_are_passed_on(bench):
    gpu = bench("a100", pass_device_specs=True, device_id_strategy="index", gds_enabled=True, imex_channel_ids="0,7")
    grant = share(gpu)
    assert set(grant.device_files) == {
        "/dev/nvidia2",
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
        "/dev/nvidia-caps-imex-channels/channel0",
    }
    assert [grant.env.get(f"NVIDIA_{name}") for name in ("VISIBLE_DEVICES", "IMEX_CHANNELS", "GDS", "MOFED")] == [
        "0",
        "0",
        "enabled",
        None,
    ]
    with pytest.raises(Refusal, match="required IMEX channels"):
        share(gpu.restart(imex_required=True))


def test_the_volume_mounts_strategy(bench):
    gpu = bench("t4", device_list_strategy="volume-mounts")
    grant = share(gpu)
    assert grant.env["NVIDIA_VISIBLE_DEVICES"] == "/var/run/nvidia-container-devices"
    assert mounts(grant)[f"/var/run/nvidia-container-devices/{cards(gpu.machine)[0]}"] == "/dev/null"


def test_the_cdi_strategies_use_the_toolkits_spec(bench):
    gpu = bench("t4", device_list_strategy="cdi-annotations,cdi-cri", mofed_enabled=True)
    grant, spec = share(gpu), gpu.root / "var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
    names = [f"k8s.device-plugin.nvidia.com/gpu={cards(gpu.machine)[0]}", "k8s.device-plugin.nvidia.com/mofed=all"]
    ((key, value),) = grant.annotations.items()
    assert (key.partition("_")[0], value, grant.cdi_devices) == (
        "cdi.k8s.io/nvidia-device-plugin",
        ",".join(names),
        names,
    )
    assert "NVIDIA_VISIBLE_DEVICES" not in grant.env
    spec.unlink()
    gpu.scan()
    assert cards(gpu.machine)[0] in spec.read_text()
    gpu.machine.set_mood("nvidia-ctk", "missing")
    with pytest.raises(Refusal, match="nvidia-ctk is not installed"):
        share(gpu.restart())


def test_a_new_limiter_never_changes_a_file_that_is_mapped(bench):
    gpu = bench("t4")
    upstream = gpu.root / "usr/local/vgpu/libvgpu.so"
    upstream.parent.mkdir(parents=True)
    upstream.write_text("upstream's")
    old = gpu.host.path(mounts(share(gpu))["/usr/local/vgpu/libvgpu.so"])
    with old.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        content, status = mapped[:], old.stat()
        share(gpu.restart())
        (gpu.machine.folder / "limiters/libvgpu.so").write_text("a newer build")
        new = gpu.host.path(mounts(share(gpu))["/usr/local/vgpu/libvgpu.so"])
        assert (mapped[:], old.stat().st_ino, old.stat().st_mtime_ns) == (content, status.st_ino, status.st_mtime_ns)
    assert (new.read_text(), upstream.read_text()) == ("a newer build", "upstream's")


def test_the_preload_file_follows_the_hook_path(bench):
    gpu = bench("t4", hook_path="nvidia=/opt/limits")
    found = mounts(share(gpu))
    assert gpu.host.path(found["/etc/ld.so.preload"]).read_text() == "/opt/limits/libvgpu.so\n"
    assert gpu.host.path(found["/opt/limits/libvgpu.so"]).is_file()


def test_without_the_limiter_only_a_whole_card_is_served(bench):
    gpu = bench("t4", limiter_source=None)
    (gpu.root / "usr/local/vgpu/libvgpu.so").mkdir(parents=True)
    with pytest.raises(Refusal, match=r"without limits.*--limiter-source"):
        share(gpu)
    assert "LimiterMissing" in gpu.problems
    assert not gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 15360, 0))).mounts
    (gpu.root / "usr/local/vgpu/libvgpu.so.v2").write_text("left by upstream")
    assert gpu.host.path(mounts(share(gpu))["/usr/local/vgpu/libvgpu.so"]).read_text() == "left by upstream"


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_an_unusable_lock_folder_is_replaced_and_named_and_without_a_spare_the_node_is_not_ready(bench, obstacle):
    gpu = bench("t4")
    usual = gpu.root / "tmp/vgpulock"
    usual.parent.mkdir()
    usual.touch() if obstacle == "file" else usual.symlink_to("/")
    assert mounts(share(gpu))["/tmp/vgpulock"] == "/var/lib/hami-plugin/mounts/tmp/vgpulock"
    assert "/tmp/vgpulock cannot be used" in gpu.problems["FolderMoved"]
    (spare := gpu.root / "var/lib/hami-plugin/mounts/tmp/vgpulock").rmdir()
    spare.touch()
    assert [(each.code, each.blocking) for each in gpu.vendor.diagnose()] == [("FolderUnusable", True)]


def test_replayed_paths_are_back_after_a_reboot(bench):
    gpu = bench("t4")
    found = mounts(share(gpu))
    os.rmdir(gpu.root / "tmp/vgpulock")
    gpu.restart(limiter_source=None).scan()
    assert all(gpu.host.path(path).exists() for path in found.values())


def test_a_cache_folder_goes_only_when_its_pod_has_ended_and_links_in_it_are_not_followed(bench):
    gpu = bench("t4", cleanup_grace=0)
    folder = gpu.host.path(mounts(share(gpu))["/usr/local/vgpu"])
    (folder / "link").symlink_to(gpu.machine.folder)
    gpu.tidy()
    gpu.allocations, gpu.lingering = [], {UID}
    gpu.tidy()
    assert folder.exists()
    gpu.lingering = set()
    gpu.tidy()
    assert not folder.exists()
    assert gpu.machine.read()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("CARD,NVIDIA,0,0:;", "no limit at all"),
        ("CARD,NVIDIA,99999,0:;", "which holds 15360"),
        ("CARD,NVIDIA,100,101:;", "101% of the cores"),
        ("CARD,NVIDIA,-5,0:;", "cannot be read"),
        ("CARD,NVIDIA,1,0:CARD,NVIDIA,1,0:;", "asks for 1 of nvidia.com/gpu but is assigned 2"),
        ("all,NVIDIA,100,0:;", "does not offer"),
        ("CARD,NVIDIA,1,0:;CARD,NVIDIA,1,0:;", "annotation assigns to 2"),
    ],
)
def test_a_hand_written_assignment_is_checked(bench, text, reason):
    gpu = bench("t4")
    with pytest.raises(Refusal, match=reason):
        gpu.grant(pod("p", {GPU: 1}, annotations=gpu_assignment(text.replace("CARD", cards(gpu.machine)[0]))))


def test_link_scores_use_upstreams_weights(bench):
    gpu = bench("dgx1")
    gpu.scan()
    first = json.loads(gpu.desired_node()["hami.io/node-nvidia-score"])[0]
    assert [first["score"][card] for card in cards(gpu.machine)[1:]] == [120, 120, 220, 210, 10, 10, 10]
