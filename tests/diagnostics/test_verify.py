"""How `verify` plans its canaries, and judges what they print or why they do not start."""

from dataclasses import replace

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.config.view import ConfigView
from hami_plugin.diagnostics.report import Holder, NodeReport, Register, Use
from hami_plugin.diagnostics.schemes import schemes
from hami_plugin.diagnostics.verify import judging, pods, script
from hami_plugin.diagnostics.verify.plan import CanarySettings, Plan, plan
from hami_plugin.diagnostics.verify.pods import CanaryPod, CanaryPods
from hami_plugin.errors import ApiError
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.pods import Node
from hami_plugin.schedulers.registers import Registered
from hami_plugin.vendors.canary import AssignedDevice
from hami_plugin.vendors.registry import VENDORS

A, B = "GPU-aaaa", "GPU-bbbb"
END = "--- canary: end\n"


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


def gpu_log(card, memory):
    return f"--- canary: answer\nGPU 0: Tesla T4 (UUID: {card})\n==\n{card}, {memory} MiB\n{END}"


def neuron_log(core):
    return f"--- canary: env\nNEURON_RT_VISIBLE_CORES={core}\n--- canary: files\n/dev/neuron0\n{END}"


def judged(report, **logs):
    planned = Plan(report.registers[0])
    canaries = [CanaryPod(pod, planned, output=script.read_log(log)) for pod, log in logs.items()]
    rows = judging.results(report, [planned], canaries)
    assert all(row["remedy"] for row in rows if row["status"] == "failed")
    return ", ".join(f"{row['check']} {row['status']}" for row in rows)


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
    assert judging.assignment(report, "own") == AssignedDevice(B, 1, "0000:01:00.0", *expected)


def test_memory_is_counted_in_the_registers_unit():
    report = node(own=(A, 100, 0))
    report.registers[0].memory_unit = 10
    assert judging.assignment(report, "own").memory_mib == 1000


def test_a_device_that_the_daemon_does_not_describe_has_no_bus():
    report = node(own=(A, 100, 0))
    report.described.clear()
    assert judging.assignment(report, "own").bus_id == ""


@pytest.mark.parametrize(
    ("device", "log", "expected"),
    [
        pytest.param(A, gpu_log(A, 512), "device ok, limit ok, sharing ok", id="sound"),
        pytest.param(A, gpu_log(A, 1024), "device ok, limit failed, sharing ok", id="the other's limit"),
        pytest.param(A, gpu_log(B, 512), "device failed, sharing ok", id="another card"),
        pytest.param(A, END, "device failed, sharing ok", id="no CLI"),
        pytest.param(
            A,
            gpu_log(A, 512).replace(END, f"--- canary: failure\nfailed\n{END}"),
            "device failed, sharing ok",
            id="the CLI fails",
        ),
        pytest.param(B, gpu_log(B, 512), "device ok, limit ok, sharing skipped", id="placed apart"),
        pytest.param(A, gpu_log(A, 512).removesuffix(END), "start failed", id="log cut short"),
        pytest.param(None, gpu_log(A, 512), "start failed", id="runs unassigned"),
    ],
)
def test_each_canary_is_judged_by_its_own_assignment(device, log, expected):
    report = node(first=(A, 1024, 0), **({"second": (device, 512, 0)} if device else {}))
    assert judged(report, first=gpu_log(A, 1024), second=log) == f"device ok, limit ok, {expected}"


@pytest.mark.parametrize(("core", "status"), [(1, "ok"), (0, "failed")])
def test_two_canaries_must_get_different_cores(core, status):
    report = node("neuron", first=(A, 0, 0b01), second=(A, 0, 0b10))
    assert judged(report, first=neuron_log(0), second=neuron_log(core)).endswith(f"limit ok, sharing {status}")


def test_one_canary_proves_no_sharing():
    assert judged(node(only=(A, 1024, 0)), only=gpu_log(A, 1024)) == "device ok, limit ok, sharing skipped"


def test_a_full_node_passes_no_check():
    assert judged(node()) == "start skipped"


@pytest.mark.parametrize(("statuses", "passed"), [("ok skipped", True), ("ok failed", False), ("skipped", False)])
def test_a_node_passes_only_with_a_success_and_no_failure(statuses, passed):
    assert judging.passed([{"status": status} for status in statuses.split()]) is passed


def test_a_vendor_without_a_check_is_only_seen_to_start(monkeypatch):
    monkeypatch.setattr(VENDORS["nvidia"], "canary", None)
    assert judged(node(only=(A, 1024, 0)), only=END) == "start ok, sharing skipped"


def test_a_canary_counts_for_its_own_plan_alone():
    report = node(only=(A, 1024, 0))
    plans = [Plan(report.registers[0]), Plan(report.registers[0])]
    rows = judging.results(report, plans, [CanaryPod("only", plans[1], output=script.read_log(gpu_log(A, 1024)))])
    assert [row["pod"] for row in rows] == [None, "only", "only", None]


@pytest.mark.parametrize(
    ("options", "device", "sizes"),
    [
        pytest.param({"tenant": (A, 100, 0)}, B, [1024, 512], id="the emptiest"),
        pytest.param({"one": (A, 15000, 0), "two": (B, 16000, 0)}, A, [1024], id="memory for one"),
        pytest.param({"one": (A, 16000, 0), "two": (B, 16000, 0)}, "", [], id="full"),
    ],
)
def test_canaries_take_only_free_room(options, device, sizes):
    report = node(**options)
    planned = plan(report, report.registers[0])
    assert (planned.device, [limits["nvidia.com/gpumem"] for limits in planned.limits]) == (device, sizes)


def test_no_canary_goes_to_a_device_that_the_daemon_does_not_offer():
    report = node()
    report.described[A] = replace(report.described[A], count=0)
    assert plan(report, report.registers[0]).device == B
    del report.described[B]
    assert plan(report, report.registers[0]).limits == ()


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

    def watch(status, spec=None, events=(), log="", webhook=True):
        report = node()
        if not webhook:
            report.registers[0].scheme = replace(report.registers[0].scheme, bypass_hint="")
        planned = Plan(report.registers[0])
        cluster = Cluster(status, {"nodeName": "node-1"} if spec is None else spec, events, log)
        canaries = CanaryPods(cluster, "node-1", CanarySettings("default", {}, "", "", False, 1))
        canaries.all.append(canary := CanaryPod("default/canary", planned))
        canaries.watch(deadline=0)
        row = judging.results(report, [planned], [canary])[0]
        assert (row["check"], row["status"]) == ("start", "failed")
        return row["message"], canary.hopeless

    return watch


def in_state(**state):
    return {"containerStatuses": [{"state": state}]}


def warning(message):
    return {"type": "Warning", "message": message}


@pytest.mark.parametrize(
    ("situation", "message", "hopeless"),
    [
        ({"status": {"phase": "Running"}, "log": "--- canary: env\n"}, "its CLI does not answer", False),
        ({"status": {"phase": "Running"}, "log": END}, "it runs, but no device is booked for it", False),
        ({"status": {"phase": "Running"}, "log": ApiError("forbidden", 403)}, "forbidden", True),
        ({"status": {"phase": "Running"}, "log": ApiError("busy", 503)}, "busy", False),
        ({"status": in_state(waiting={"reason": "ErrImagePull", "message": "not found"})}, "not found", True),
        ({"status": {"phase": "Failed", **in_state(terminated={"message": "no sh"})}}, "it ended early: no sh", True),
        (
            {"status": {"message": "other"}, "events": [warning("rpc: hami-plugin refuses it"), warning("later")]},
            "hami-plugin refuses it",
            True,
        ),
        (
            {"status": {}, "events": [warning("old"), warning("new"), {"type": "Normal", "message": "pulled"}]},
            "it did not start in time: new",
            False,
        ),
        ({"status": {}, "spec": {}}, "it waits for the default scheduler, which cannot share devices", True),
        (
            {"status": {}, "spec": {}, "webhook": False},
            "it was not scheduled in time: no scheduler looked at it",
            False,
        ),
        (
            {"status": {}, "spec": {"schedulerName": "hami-scheduler"}},
            "it was not scheduled in time: no scheduler looked at it",
            False,
        ),
    ],
)
def test_a_canary_that_proves_nothing_fails_with_its_cause(watched, situation, message, hopeless):
    assert watched(**situation) == (message, hopeless)
