"""NVIDIA's faults that are not XIDs. The cases are rebuilt from public reports; their results are model-labelled."""

import json
import re

import pytest

from hami_plugin import clock
from hami_plugin.host.processes import Answer
from hami_plugin.model.faults import Remedy
from hami_plugin.vendors.nvidia import fabric, gpus
from tests.vendors.test_cases import case, keep

SWITCH = "0000:c4:00.0"
LOAD = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.158.01"


def replaying(gpu, name):
    """Has nvidia-smi answer as a case says. Cards that are asked for by name give their own rows."""
    given = json.loads(case(name))

    def call(tool, arguments, stdin=""):
        command = " ".join(arguments)
        for pattern, (text, status) in given.get("answers", {}).items():
            if "-i" not in arguments and re.search(pattern, command):
                return Answer(status, text)
        cards = [card for card in given["gpus"] if "-i" not in arguments or card["uuid"] in command]
        if "-x" in arguments:
            parts = (
                f"<gpu><uuid>{card['uuid']}</uuid><minor_number>{card['minor']}</minor_number></gpu>" for card in cards
            )
            return Answer(0, f"<nvidia_smi_log>{''.join(parts)}</nvidia_smi_log>")
        if not command.startswith("--query-gpu="):
            return Answer(2, "Invalid combination of input arguments.")
        rows = []
        for card in cards:
            values = {"index": card["minor"], "memory.total": card["memory"], "pci.bus_id": card["bus"]}
            values |= card | card["fields"]
            rows.append(", ".join(str(values.get(field, "[N/A]")) for field in arguments[0][12:].split(",")))
        return Answer(0, "\n".join(rows))

    keep(gpu, 0).machine.call = call
    return gpu


def write(gpu, path, text):
    file = gpu.machine.root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def with_a_third_card_on_the_bus(bench):
    gpu = keep(bench("pcie"), 3)
    with gpu.machine.edit() as state:
        state["nvidia"]["devices"][2] |= {"bus": "00000000:1C:00.0", "fault": "unlisted"}
    return gpu


@pytest.mark.parametrize("log", [case("kmsg-off-bus-at-probe.txt"), ""], ids=["logged", "silent"])
def test_a_card_that_only_the_bus_shows(bench, log):
    gpu = with_a_third_card_on_the_bus(bench)
    write(gpu, "dev/kmsg", log)
    assert [device.healthy for device in gpu.scan().devices] == [True, True]
    (problem,) = gpu.inventory.problems
    assert (problem.code, problem.fault.remedy) == ("DeviceUnhealthy", Remedy.REBOOT)
    assert "0000:1c:00.0" in problem.message
    gpu.machine.set_fault("nvidia", 2, None)
    assert (len(gpu.scan().devices), gpu.problems) == (3, {})


@pytest.mark.parametrize(
    ("path", "text", "faulty"),
    [
        ("sys/bus/pci/devices/{}/uevent", "DRIVER=vfio-pci\nPCI_CLASS=30200", False),
        ("sys/bus/pci/devices/{}/uevent", "DRIVER=nvidia\nPCI_CLASS=30200", True),
        ("sys/bus/pci/devices/{}/physfn", "", False),
        ("sys/bus/pci/devices/{}/class", "0x068000", False),
        ("sys/bus/pci/devices/{}/vendor", "0x1a03", False),
        ("proc/driver/nvidia/gpus/{}/information", "GPU Excluded:\t Yes", False),
        ("proc/driver/nvidia/gpus/{}/information", "GPU Excluded:\t No", True),
    ],
)
def test_what_the_driver_need_not_list(bench, path, text, faulty):
    gpu = with_a_third_card_on_the_bus(bench)
    write(gpu, path.format("0000:1c:00.0"), text)
    gpu.scan()
    assert ("DeviceUnhealthy" in gpu.problems) == faulty


def test_a_bus_with_other_addresses_than_the_drivers_proves_nothing(bench):
    gpu = replaying(bench("pcie"), "nvidia-smi-fabric-in-progress.json")
    for name, text in {"vendor": "0x10de", "class": "0x030200"}.items():
        write(gpu, f"sys/bus/pci/devices/0001:00:00.0/{name}", text)
    gpu.scan()
    assert "DeviceUnhealthy" not in gpu.problems


@pytest.mark.parametrize("end", ["clear-fault", "reload"])
def test_a_fatal_switch_error_is_held_across_restarts_and_closes_no_card(bench, end):
    gpu = keep(bench("h200"), 2)
    write(gpu, "dev/kmsg", case("kmsg-sxid-fatal.txt").replace(",90", ","))
    gpu.scan()
    assert all(device.healthy for device in gpu.restart().scan().devices)
    assert f"NVSwitch at {SWITCH} logged the fatal SXid 20034" in gpu.problems["DeviceUnhealthy"]
    if end == "reload":
        gpu.machine.log(LOAD)
    else:
        gpu.state.leave_request("nvidia", "clear", gpu.inventory.devices[0].id)
    gpu.scan()
    assert gpu.restart().scan().problems == ()


def test_an_error_of_the_whole_fabric_closes_every_card_without_a_probe(bench):
    gpu = bench("h200")
    gpu.scan()
    for fault in ("sxid20034", "sxid23001", "sxid20034"):
        gpu.machine.log_fault("nvidia", 0, fault)
    assert [fault.remedy for fault in gpu.vendor.logged_faults().values()] == [Remedy.REBOOT] * 8


def test_switch_errors_that_do_not_count(bench):
    gpu = bench("h200")
    gpu.machine.log(f"nvidia-nvswitch0: SXid (PCI:{SWITCH}): 12028, Non-fatal, Link 32 egress non-posted PRIV error")
    gpu.machine.log(f"NVRM: Xid (PCI:0000:81:00): 13, pid=7, name=nvidia-nvswitch0: SXid (PCI:{SWITCH}): 23001, Fatal")
    assert gpu.scan().problems == ()
    gpu.machine.log_fault("nvidia", 0, "sxid23001")
    assert gpu.restart(ignored_xids="all").scan().problems == ()


def test_a_switch_error_that_an_earlier_release_passed_over_is_found(bench):
    gpu = bench("h200")
    gpu.machine.log_fault("nvidia", 0, "sxid20034")
    xids = {"boot": gpu.host.boot_id(), "sequence": 10**6, "held": {}, "contained": []}
    gpu.state.file("nvidia").save({"facts": {"xids": xids}})
    gpu.restart().scan()
    assert "SXid 20034" in gpu.problems["DeviceUnhealthy"]


def test_a_fabric_in_progress_is_named_at_once_and_closes_the_cards_only_if_it_lasts(bench, monkeypatch):
    gpu = replaying(bench("h200"), "nvidia-smi-fabric-in-progress.json")
    assert [device.healthy for device in gpu.scan().devices] == [True, True]
    assert "GPU 0, 1: the fabric state is 'In Progress'" in gpu.problems["FabricNotReady"]
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + fabric.REGISTERING_SECONDS)
    faults = [device.fault for device in gpu.scan().devices]
    assert [(fault.remedy, fault.from_device) for fault in faults] == [(Remedy.NONE, False)] * 2


def test_a_card_that_failed_to_register_is_named_and_serves_on(bench):
    gpu = bench("h200")
    assert gpu.scan().problems == ()
    gpu.machine.set_fault("nvidia", 3, "unregistered")
    assert all(device.healthy for device in gpu.scan().devices)
    assert gpu.problems["FabricNotReady"].startswith("GPU 3: registering with the fabric failed")


def test_a_fabric_that_has_not_started_is_named_and_never_closes_a_card():
    registration = fabric.Registration()
    registration.observe({"GPU-a": {"index": "0", fabric.STATE: "Not Started"}})
    (problem,) = registration.problems("nvidia")
    assert ("'Not Started'" in problem.message, registration.fault("GPU-a")) == (True, None)


@pytest.mark.parametrize(
    ("action", "remedy", "from_device"),
    [
        ("Reset", Remedy.RESET, True),
        ("Drain P2P", Remedy.RESET, True),
        ("Drain and Reset", Remedy.RESET, True),
        ("Reboot", Remedy.REBOOT, True),
        ("Bus Reset", Remedy.REBOOT, True),
        ("Recover IMEX Domain", Remedy.NONE, False),
    ],
)
def test_the_recovery_action_names_the_remedy(action, remedy, from_device):
    fault = gpus.reset_fault({"gpu_recovery_action": action})
    assert (fault.remedy, fault.from_device) == (remedy, from_device)


def test_the_sound_cards_are_offered_when_a_lost_one_fails_every_query(bench):
    gpu = replaying(bench("pcie"), "nvidia-smi-one-lost.json")
    (resource,) = gpu.scan().resources
    assert [(card.index, card.minor, card.healthy) for card in resource.devices] == [(1, 1, True), (2, 2, True)]
    assert "0000:1a:00.0" in gpu.problems["DeviceUnhealthy"]
    gpu.host.calls.clear()
    gpu.scan()
    assert len(gpu.host.calls) == 2


def test_remapped_rows_are_still_read_beside_a_lost_card(bench):
    gpu = bench("a100")
    gpu.machine.set_fault("nvidia", 0, "lost")
    gpu.machine.set_fault("nvidia", 1, "pending")
    assert [device.index for device in gpu.scan().devices if device.fault] == [1]
