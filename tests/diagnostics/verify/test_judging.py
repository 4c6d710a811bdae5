"""How `verify` plans its canaries, and judges what they print or why they do not start."""

from dataclasses import replace

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.config.view import ConfigView
from hami_plugin.diagnostics.report import Holder, NodeReport, Register, Use
from hami_plugin.diagnostics.schemes import claimed, schemes, unscheduled
from hami_plugin.diagnostics.verify import health, judging, manifests, plan, pods, script
from hami_plugin.diagnostics.verify.manifests import CanarySettings
from hami_plugin.diagnostics.verify.plan import Plan
from hami_plugin.diagnostics.verify.pods import CanaryPod, CanaryPods, Run
from hami_plugin.errors import ApiError
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.pods import Node
from hami_plugin.schedulers.registers import Registered
from hami_plugin.vendors.canary import AssignedDevice
from hami_plugin.vendors.registry import VENDORS
from tests.diagnostics.verify.cluster import END, gpu_log

A, B = "GPU-aaaa", "GPU-bbbb"
CLI_FAILS = f"--- canary: answer\n--- canary: failure\nfailed\n{END}"


def node(vendor="nvidia", shares=4, **holders):
    """Two devices under HAMi. Each keyword is a pod, with its device, memory and cores."""
    scheme = next(scheme for scheme in schemes(ConfigView((), Flags(), "", {})) if scheme.vendor == vendor)
    report = NodeReport(Node.parse({"metadata": {"name": "node-1"}}))
    uses = {}
    for index, name in enumerate((A, B)):
        uses[name] = Use(Registered(name, shares, 16384, 100, "model", True, index))
        report.described[name] = DeviceSummary(name, vendor, index, shares, bus=f"0000:0{index}:00.0")
    for pod, (name, memory, cores) in holders.items():
        uses[name].holders.append(Holder(pod, "canary", memory, cores))
        uses[name].shares += 1
        uses[name].memory += memory
    report.registers.append(Register("register", scheme, scheme.families[0], uses))
    return report


def neuron_log(core):
    return f"--- canary: env\nNEURON_RT_VISIBLE_CORES={core}\n--- canary: files\n/dev/neuron0\n{END}"


def judged(report, log, restricted=False):
    """Judges the pod `own`."""
    canary = CanaryPod("own", Plan(report.registers[0], A, {}), restricted, output=script.read_log(log))
    results = judging.judge(canary, judging.booking(report, "own"))
    assert all(result.remedy for result in results if result.status == "failed")
    return ", ".join(f"{result.check} {result.status}" for result in results)


@pytest.mark.parametrize(
    ("vendor", "memory", "cores", "expected"),
    [
        ("nvidia", 1024, 1, (1024, 0)),
        ("nvidia", 16384, 0, (0, 0)),
        ("neuron", 0, 0b0100, (0, 1)),
        ("neuron", 0, 0b1111, (0, 0)),
    ],
)
def test_only_a_part_of_a_device_is_expected_to_be_limited(vendor, memory, cores, expected):
    report = node(vendor, other=(A, 512, 1), own=(B, memory, cores))
    assert judging.booking(report, "own").assigned == AssignedDevice(B, 1, "0000:01:00.0", *expected)


def test_memory_is_counted_in_the_registers_unit():
    report = node(own=(A, 100, 0))
    report.registers[0].memory_unit = 10
    assert judging.booking(report, "own").assigned.memory_mib == 1000
    assert judging.booking(report, "own").unbooked_mib == 162840


def test_a_device_that_the_daemon_does_not_describe_has_no_bus():
    report = node(own=(A, 100, 0))
    report.described.clear()
    assert judging.booking(report, "own").assigned.bus_id == ""


@pytest.mark.parametrize(
    ("device", "log", "expected"),
    [
        pytest.param(A, gpu_log(A, 1024), "device ok, limit ok, allocation ok, enforcement ok", id="sound"),
        pytest.param(A, gpu_log(A, 1536), "device ok, limit failed, allocation ok, enforcement failed", id="too much"),
        pytest.param(A, gpu_log(B, 1024), "device failed", id="another card"),
        pytest.param(A, END, "device failed", id="no CLI"),
        pytest.param(A, CLI_FAILS, "device failed", id="the CLI fails"),
        pytest.param(None, gpu_log(A, 1024), "start failed", id="runs unassigned"),
    ],
)
def test_each_canary_is_judged_by_its_own_assignment(device, log, expected):
    assert judged(node(other=(A, 1536, 0), **({"own": (device, 1024, 0)} if device else {})), log) == expected


@pytest.mark.parametrize(
    ("vendor", "restricted", "status"),
    [("ascend", True, "skipped"), ("ascend", False, "failed"), ("nvidia", True, "failed")],
)
def test_a_cli_that_needs_root_proves_nothing_without_it(vendor, restricted, status):
    assert judged(node(vendor, own=(A, 1024, 0)), CLI_FAILS, restricted) == f"device {status}"


@pytest.mark.parametrize(("device", "core", "status"), [(A, 1, "ok"), (A, 0, "failed"), (B, 1, None)])
def test_two_canaries_share_a_device_with_different_cores(device, core, status):
    first = script.read_log(neuron_log(0)), AssignedDevice(A, 0, "", 0, 1)
    found = judging.judge_sharing([first, (script.read_log(neuron_log(core)), AssignedDevice(device, 0, "", 0, 1))])
    assert (found and found[1].status) == status


def test_a_vendor_without_a_check_is_only_seen_to_start(monkeypatch):
    monkeypatch.setattr(VENDORS["nvidia"], "canary", None)
    assert judged(node(own=(A, 1024, 0)), END) == "start ok, device skipped"


@pytest.mark.parametrize(
    ("options", "pair", "singles"),
    [
        pytest.param({"tenant": (A, 100, 0)}, [(B, 1024), (B, 1536)], [A, B], id="the emptiest"),
        pytest.param({"one": (A, 15000, 0), "two": (B, 16000, 0)}, [], [A], id="memory for one"),
        pytest.param({"one": (A, 16000, 0), "two": (B, 16000, 0)}, [], [], id="full"),
    ],
)
def test_canaries_take_only_free_room(options, pair, singles):
    report = node(**options)
    (register,) = report.registers
    assert [(planned.device, planned.limits["nvidia.com/gpumem"]) for planned in plan.pair(report, register)] == pair
    assert [planned.device for planned in plan.singles(report, register, [A, B])] == singles


def test_two_canaries_fit_where_a_pod_gets_all_cores_by_default():
    report = node()
    (register,) = report.registers
    register.family = replace(register.family, default_cores=100)
    assert [planned.limits["nvidia.com/gpucores"] for planned in plan.pair(report, register)] == [10, 10]


def test_no_claim_is_made_for_a_card_that_a_rule_reserves():
    report = node()
    report.registers[0].scheme = claimed("nvidia")
    report.described[A] = replace(report.described[A], reserved_as="example.com/v100", published_as="gpu-0")
    assert [planned.device for planned in plan.singles(report, report.registers[0], [A, B])] == [B]
    assert "reserved as example.com/v100" in dict(health.unreached(report, [B], {}))[A].message


def test_a_device_of_another_plugin_is_listed_as_not_verified():
    report = node()
    del report.described[A]
    assert dict(health.unreached(report, [B], {}))[A][1:3] == ("skipped", "another plugin serves the device")


def test_no_canary_goes_to_a_device_that_the_daemon_does_not_offer():
    report = node()
    report.described[A] = replace(report.described[A], count=0)
    assert plan.pair(report, report.registers[0])[0].device == B
    del report.described[B]
    assert plan.singles(report, report.registers[0], [A, B]) == []


def test_only_a_canary_that_a_scheduler_places_goes_to_the_sharing_scheduler():
    settings = CanarySettings("default", 1, sharing_scheduler="volcano")
    (shared,) = node().registers
    renamed = replace(shared, scheme=unscheduled("nvidia"))
    made = [manifests.pod("p", "node-1", Plan(register, A, {}), settings, False) for register in (shared, renamed)]
    assert [(pod["spec"].get("schedulerName"), pod["metadata"]["annotations"]) for pod in made] == [
        ("volcano", {"nvidia.com/use-gpuuuid": A}),
        (None, {"hami-plugin.io/preferred-device": A}),
    ]


class Cluster:
    """Answers for one canary pod."""

    def __init__(self, status, spec, events, log):
        self.pod = {"metadata": {"name": "canary", "uid": "uid"}, "spec": spec, "status": status}
        self.events = events
        self.log = log

    def request(self, method, path):
        return self.pod

    def pages(self, path, **query):
        return self.events

    def text(self, path):
        if isinstance(self.log, ApiError):
            raise self.log
        return self.log


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr(pods, "_POLL_SECONDS", 0)

    def watch(status, spec=None, events=(), log="", webhook=True, expected="failed"):
        report = node()
        if not webhook:
            report.registers[0].scheme = replace(report.registers[0].scheme, bypass_hint="")
        cluster = Cluster(status, {"nodeName": "node-1"} if spec is None else spec, events, log)
        canaries = CanaryPods(Run(cluster), "node-1", CanarySettings("default", 1))
        canaries.live.append(canary := CanaryPod("default/canary", Plan(report.registers[0], A, {})))
        canaries.watch()
        (result,) = judging.judge(canary, None)
        assert (result.check, result.status) == ("start", expected)
        return result.message, canary.trouble.is_final

    return watch


def in_state(**state):
    return {"containerStatuses": [{"state": state}]}


def warning(message):
    return {"type": "Warning", "message": message}


@pytest.mark.parametrize(
    ("situation", "message", "is_final"),
    [
        (
            {"status": {"phase": "Running"}, "log": "--- canary: env\n"},
            "the canary runs, but a call to the driver does not return",
            False,
        ),
        ({"status": {"phase": "Running"}, "log": END}, "the canary runs, but no device is booked for it", False),
        ({"status": {"phase": "Running"}, "log": ApiError("forbidden", 403)}, "forbidden", True),
        ({"status": {"phase": "Running"}, "log": ApiError("busy", 503)}, "busy", False),
        ({"status": in_state(waiting={"reason": "ErrImagePull", "message": "not found"})}, "not found", True),
        (
            {"status": {"phase": "Failed", **in_state(terminated={"message": "no sh"})}},
            "the canary ended early: no sh",
            True,
        ),
        (
            {"status": {"message": "other"}, "events": [warning("rpc: hami-plugin refuses it"), warning("later")]},
            "hami-plugin refuses it",
            True,
        ),
        (
            {"status": {}, "events": [warning("old"), warning("new"), {"type": "Normal", "message": "pulled"}]},
            "the canary did not start in time: new",
            False,
        ),
        ({"status": {}, "spec": {}}, "the canary waits for the default scheduler, which cannot share devices", True),
        (
            {"status": {}, "spec": {}, "webhook": False},
            "the canary was not scheduled in time: no scheduler looked at it",
            False,
        ),
        (
            {"status": {}, "spec": {"schedulerName": "hami-scheduler"}},
            "the canary was not scheduled in time: no scheduler looked at it",
            False,
        ),
    ],
)
def test_a_canary_that_proves_nothing_fails_with_its_cause(watched, situation, message, is_final):
    assert watched(**situation) == (message, is_final)


def test_a_node_without_room_for_a_pod_is_not_verified_and_has_not_failed(watched):
    status = {"message": "0/9 nodes are available: 1 Insufficient cpu."}
    found = watched(status, {"schedulerName": "hami-scheduler"}, expected="skipped")
    assert found == ("the node has no room for another pod (Insufficient cpu)", True)
