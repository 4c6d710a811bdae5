"""Each fault names its remedy, and says whether the device itself is the witness."""

import pytest

from hami_plugin.model.faults import Remedy


@pytest.mark.parametrize(
    ("profile", "state", "logged", "remedy"),
    [
        ("pcie", "ecc", [], "reset"),
        ("pcie", "reset", [], "reset"),
        ("pcie", "pending", [], "reset"),
        ("a100", "pending", [], "reset"),
        ("pcie", "reboot", [], "reboot"),
        ("pcie", "lost", [], "reboot"),
        ("pcie", "fading", [], "reboot"),
        ("pcie", "remap", [], "service"),
        ("a100", "remap", [], "service"),
        ("pcie", None, ["xid119"], "reset"),
        ("pcie", None, ["xid79"], "reboot"),
        ("pcie", None, ["xid54"], "service"),
        ("pcie", None, ["xid119", "xid79", "xid119"], "reboot"),
        ("pcie", "reset", ["xid79"], "reboot"),
        ("910b3", "Warning", [], "none"),
        ("910b3", "Alarm", [], "reset"),
        ("910b3", "Critical", [], "reset"),
        ("910b3", "UNKNOWN", [], "reboot"),
        ("910b3", "lost", [], "reboot"),
        ("inf2.24xlarge", "repairable", [], "reboot"),
        ("inf2.24xlarge", "unreachable", [], "reboot"),
        ("inf2.24xlarge", "lost", [], "reboot"),
        ("inf2.24xlarge", "ecc", [], "service"),
        ("inf2.24xlarge", None, ["DMA_ERROR"], "reboot"),
        ("inf2.24xlarge", None, ["HBM_UNCORRECTABLE_ERROR"], "service"),
    ],
)
def test_the_remedy_of_each_fault(bench, profile, state, logged, remedy):
    found = bench(profile)
    found.scan()
    found.machine.set_fault(found.vendor.name, 1, state)
    for fault in logged:
        found.machine.log_fault(found.vendor.name, 1, fault)
    (fault,) = [device.fault for device in found.scan().devices if device.fault]
    assert (fault.remedy.value, fault.from_device) == (remedy, True)


def test_an_applications_xid_that_the_operator_made_fatal_needs_no_reset(bench):
    gpu = bench("t4", fatal_xids="31")
    gpu.machine.log_fault("nvidia", 0, "xid31")
    assert gpu.scan().devices[0].fault.remedy is Remedy.RESTART_POD


def test_a_failing_cli_is_no_evidence_against_a_device(bench):
    gpu = bench("t4")
    gpu.scan()
    gpu.machine.set_mood("nvidia-smi", "fail")
    fault = gpu.scan(4).devices[0].fault
    assert (fault.remedy, fault.from_device) == (Remedy.NONE, False)


def test_a_neuron_error_that_names_no_device_is_evidence_against_none(bench):
    neuron = bench("inf2.24xlarge")
    neuron.machine.log("NEURON_HW_ERR=HANG_ON_COLLECTIVES")
    assert {device.fault.from_device for device in neuron.scan().devices} == {False}


def test_a_remembered_fault_keeps_its_remedy_and_waits_for_the_device_to_confirm_it(bench):
    gpu = bench("t4")
    gpu.machine.set_fault("nvidia", 0, "ecc")
    gpu.scan()
    gpu.machine.set_mood("nvidia-smi", "fail")
    fault = gpu.restart().scan().devices[0].fault
    assert (fault.remedy, fault.from_device) == (Remedy.RESET, False)
    gpu.machine.set_mood("nvidia-smi", "ok")
    assert gpu.scan().devices[0].fault.from_device


def test_a_worse_fault_in_the_log_is_news_and_a_milder_one_is_not(bench):
    gpu = bench("t4")
    gpu.machine.set_fault("nvidia", 0, "ecc")
    gpu.scan()
    health = gpu.configured.tracker.health
    news = []
    for fault in ("xid119", "xid79"):
        gpu.machine.log_fault("nvidia", 0, fault)
        news.append(health.add_faults(gpu.vendor.logged_faults()))
    assert (news, [fault.remedy for fault in health.faults.values()]) == ([False, True], [Remedy.REBOOT])
