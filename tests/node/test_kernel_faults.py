"""Faults that show in the kernel log, or in files that only newer drivers have."""

import asyncio
import functools
import itertools
import os

import pytest

from hami_plugin import clock
from hami_plugin.host.kernel_log import Cursor, KernelLog, Record
from hami_plugin.host.system import Host
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia.xids import is_fatal
from tests.support.pods import CORE, GPU, cards, gpu_pod

ADDRESS = "0000:81:00.0"
NEEDS_RESET = "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
RECOVERED = "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
CONTAINED = "94, pid=7, name=python, Contained: SM (0x1). RST: No, D-RST: No"


def log(gpu, *lines):
    for line in lines:
        gpu.machine.log(f"NVRM: Xid (PCI:0000:81:00): {line}")


def test_the_catalogue():
    assert not any(is_fatal(xid, "", "") for xid in (8, 13, 37, 45, 63, 92, 94, 105, 121, 139, 161, 163))
    assert all(is_fatal(xid, "", "") for xid in (46, 48, 54, 64, 79, 95, 119, 140, 151, 158))


@pytest.mark.parametrize(
    ("profile", "lines", "healthy"),
    [
        ("t4", [CONTAINED.replace("RST: No,", "RST: Yes,")], False),
        ("t4", [CONTAINED.replace("python", "RST: Yes")], True),
        ("t4", [CONTAINED, "79, GPU has fallen off the bus."], False),
        ("t4", ["145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 01"], True),
        ("t4", ["145, pid=7, name=nonfatal, RLW_SRC_TRACK Fatal XC0 i0 Link 01"], False),
        ("t4", [NEEDS_RESET], False),
        ("t4", ["119, Timeout", NEEDS_RESET, RECOVERED], True),
        ("t4", ["170, unknown"], False),
        ("pcie", ["170, unknown"], True),
        ("pcie", ["170, unknown", "119, Timeout"], False),
        ("pcie", [NEEDS_RESET], True),  # the driver has been asked since
    ],
)
def test_the_line_and_the_recovery_action_have_a_say(bench, profile, lines, healthy):
    gpu = bench(profile)
    log(gpu, *lines)
    assert gpu.scan().devices[0].healthy == healthy
    assert gpu.restart().scan().devices[0].healthy == healthy


@pytest.mark.parametrize(
    ("held", "lines", "healthy"),
    [
        (94, [], True),
        (63, ["63, row remapped"], True),
        (154, [NEEDS_RESET, RECOVERED], True),
        (145, ["145, Nonfatal"], True),
        (94, [CONTAINED, "79, GPU has fallen off the bus."], False),
        (79, [], False),
        (None, ["79, cleared by the operator"], True),
    ],
)
def test_what_the_first_release_remembered_is_judged_again(bench, held, lines, healthy):
    gpu = bench("t4")
    log(gpu, *lines)
    xids = {"boot": gpu.host.boot_id(), "sequence": 10**6, "held": {ADDRESS: held} if held else {}}
    gpu.state.file("nvidia").save({"facts": {"xids": xids}, "faults": {cards(gpu.machine)[0]: "an XID"}})
    assert gpu.restart().scan().devices[0].healthy == healthy


@pytest.mark.parametrize("profile", ["inf2.24xlarge", "trn2.48xlarge"], ids=["old places", "new places"])
@pytest.mark.parametrize("fault", ["ecc", "repairable", "unreachable"])
def test_neurons_health_files(bench, profile, fault):
    neuron = bench(profile)
    neuron.machine.set_fault("neuron", 1, fault)
    assert [device.index for device in neuron.scan().devices if device.fault] == [1]


@pytest.mark.parametrize("end", ["clear-fault", "reload"])
def test_a_neuron_error_is_held_across_restarts_until_it_is_cleared(bench, end):
    neuron = bench("inf2.24xlarge")
    neuron.scan()
    neuron.machine.log_fault("neuron", 2, "DMA_ERROR")
    assert "NEURON_HW_ERR=DMA_ERROR" in neuron.scan().devices[2].fault.evidence
    assert [device.index for device in neuron.restart().scan().devices if device.fault] == [2]
    if end == "reload":
        neuron.machine.log("neuron:neuron_module_init: Neuron Driver Started with Version:2.31")
    else:
        neuron.state.leave_request("neuron", "clear", neuron.inventory.devices[2].id)
    neuron.scan(3)
    assert all(device.healthy for device in neuron.restart().scan().devices)


def test_a_logged_fault_needs_no_poll_and_the_pods_on_the_device_are_told_once(scene):
    node = scene("pcie+inf2.24xlarge")
    node.start(node.limiters, "--poll-interval=3600")
    for name, card in (("struck", 0), ("spared", 1)):
        node.run(gpu_pod(name, (cards(node.machine)[card], 1000, 0)))
    node.machine.log_fault("nvidia", 0, "xid79")
    node.wait_healthy(GPU, 70)
    assert not node.registered("hami.io/node-nvidia-register")[0].get("health")
    node.machine.log_fault("neuron", 3, "HBM_UNCORRECTABLE_ERROR")
    node.wait_healthy(CORE, 10)
    wait_for(lambda: len(node.events("DeviceUnhealthy")) >= 3)
    (told,) = [each for each in node.api.events if each["involvedObject"]["kind"] == "Pod"]
    assert (told["involvedObject"]["name"], "XID 79" in told["message"]) == ("struck", True)


def test_a_heartbeat_that_has_moved_and_then_stands_still_for_a_minute(bench, monkeypatch):
    neuron, seconds = bench("trn2.48xlarge"), itertools.count(step=25)
    file = (
        neuron.machine.root
        / "sys/devices/virtual/neuron_device/neuron1/stats/hardware/health_status/healthcheck_heartbeat"
    )
    file.parent.mkdir(parents=True)
    healthy = []
    for beat in (0, 0, 0, 0, 0, 7, 7, 7, 7):
        file.write_text(str(beat))
        monkeypatch.setattr(clock, "now", functools.partial(int, next(seconds)))
        healthy.append(neuron.scan().devices[1].healthy)
    assert healthy == [True] * 8 + [False]


def test_a_line_that_a_failing_probe_has_read_still_counts_and_a_doubtful_one_awaits_the_driver(bench):
    gpu = bench("pcie")
    gpu.scan()
    gpu.machine.set_mood("nvidia-smi", "fail")
    for index, fault in enumerate(("xid79", "xid170")):
        gpu.machine.log_fault("nvidia", index, fault)
    gpu.scan()
    assert list(gpu.vendor.logged_faults()) == list(gpu.restart().vendor.logged_faults()) == cards(gpu.machine)[:1]


def test_a_neuron_error_that_names_no_device_counts_for_all(bench):
    neuron = bench("inf2.24xlarge")
    neuron.machine.log("NEURON_HW_ERR=HANG_ON_COLLECTIVES")
    assert not any(device.healthy for device in neuron.scan().devices)


def test_a_log_that_can_be_waited_on_wakes_its_reader(tmp_path):
    (tmp_path / "dev").mkdir()
    os.mkfifo(tmp_path / "dev/kmsg")
    followed = KernelLog(Host(tmp_path), b"NVRM", stored=Cursor())

    async def follow():
        followed.read()
        with (tmp_path / "dev/kmsg").open("wb", buffering=0) as kernel:
            waiting = asyncio.create_task(followed.grown())
            assert (await asyncio.wait([waiting], timeout=0.3))[1]
            kernel.write(b"4,1,0,-;NVRM: it\n")
            await waiting
            return followed.read()

    assert asyncio.run(follow()) == [Record("NVRM: it", is_new=True)]


@pytest.mark.parametrize(("boot", "new"), [("this", [False, True]), ("earlier", [True, True])])
def test_a_stored_cursor_counts_only_in_its_own_boot(tmp_path, boot, new):
    for path, text in {"proc/sys/kernel/random/boot_id": "this", "dev/kmsg": "4,7,0,-;NVRM\n4,8,0,-;NVRM\n"}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    followed = KernelLog(Host(tmp_path), b"NVRM", stored=Cursor(boot, 7))
    assert [record.is_new for record in followed.read()] == new
    assert (followed.same_boot, followed.cursor()) == (boot == "this", {"boot": "this", "sequence": 8})
