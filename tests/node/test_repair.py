"""Repair in the test's own process, on the jumping clock. The poll interval is the usual 10 s."""

import asyncio

import pytest

from hami_plugin.errors import CommandError
from hami_plugin.kube.leases import DURATION_SECONDS
from hami_plugin.model.devices import Device
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.problems import Rival, RivalKind
from hami_plugin.node.repair import plan
from hami_plugin.telemetry.metrics import REGISTRY
from tests.support.clocked import clocked
from tests.support.in_process_repair import LEASE, RepairingNode
from tests.support.pods import (
    CORE,
    GPU,
    ascend_pod,
    cards,
    chips,
    container,
    gpu_assignment,
    gpu_pod,
    neuron_pod,
    pod,
    segment,
)


@pytest.fixture
def repairing(bench, caplog):
    def start(level, profile="pcie", **flags):
        made = bench(profile, repair=level, **flags)
        return RepairingNode(made.restart(vendors=made.vendor.name)).start()

    yield start
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def steps(step):
    return REGISTRY.get_sample_value("hami_plugin_repair_steps_total", {"vendor": "nvidia", "step": step}) or 0


@clocked
async def test_by_default_nothing_changes_and_the_operator_gets_the_commands(repairing):
    node = await repairing(None)
    card = cards(node.machine)[1]
    node.run_on("victim", 1)
    node.edit(1, fault="ecc")
    await asyncio.sleep(120)
    assert node.pods == ["victim"] and not node.hardware("resets") and not node.requests("GET", "leases")
    (message,) = node.events("RepairNeeded")
    assert f"run `kubectl hami drain node-1 {card}`; then run `nvidia-smi --gpu-reset -i {card}` on the node" in message


@clocked
async def test_evict_moves_only_the_pods_of_the_faulty_card_and_waits_for_their_budget(repairing):
    node = await repairing("evict")
    for name, *indexes in (("free", 1), ("guarded", 0, 1), ("neighbour", 0)):
        node.run_on(name, *indexes)
    node.store.budgets["guarded"] = "web"
    node.machine.log_fault("nvidia", 1, "xid48")
    while not node.faulty:
        await asyncio.sleep(0.1)
    await asyncio.sleep(0.6)
    assert node.requests("POST", "free/eviction")
    await asyncio.sleep(100)
    assert node.pods == ["guarded", "neighbour"]
    assert "default/guarded cannot be evicted" in node.problem("RepairWaiting")
    assert 15 <= len(node.requests("POST", "guarded/eviction")) <= 21
    node.store.budgets.clear()
    await asyncio.sleep(100)
    assert node.pods == ["neighbour"] and not node.hardware("resets")
    assert "no pod holds it; run `nvidia-smi --gpu-reset" in node.problem("RepairStopped") and not node.problem(
        "RepairWaiting"
    )


@pytest.mark.parametrize("fault", ["ecc", "xid48"])
@clocked
async def test_reset_returns_the_card_to_service_and_gives_the_lease_back(repairing, fault):
    node = await repairing("reset")
    told = ("PodEvicted", "ResetStarted", "ResetFinished", "DeviceRepaired")
    before = list(map(steps, told))
    node.run_on("victim", 1)
    node.run_on("neighbour", 0)
    if not node.machine.log_fault("nvidia", 1, fault):
        node.edit(1, fault=fault)
    await asyncio.sleep(14)
    assert (node.pods, node.hardware("resets"), node.faulty) == (["neighbour"], {1: 1}, [])
    assert node.hardware("persistence") == {1: "Enabled"} and not node.lease_holders
    await asyncio.sleep(30)
    assert all(map(node.events, told)) and list(map(steps, told)) == [count + 1 for count in before]


@clocked
async def test_a_card_is_not_reset_while_a_pod_or_a_process_has_it(repairing):
    node = await repairing("reset")
    node.stubborn = ("victim",)
    node.run_on("victim", 1)
    node.edit(1, fault="ecc")
    await asyncio.sleep(100)
    assert "default/victim has not ended yet" in node.problem("RepairWaiting")
    assert len(node.requests("POST", "eviction")) == 1
    node.edit(1, processes=[{"pid": 4242, "mib": 10, "type": "G"}])
    node.stubborn = ()
    await asyncio.sleep(100)
    assert "pid 4242" in node.problem("RepairWaiting") and not node.events("ResetStarted")
    node.edit(1, processes=[])
    await asyncio.sleep(30)
    assert node.hardware("resets") == {1: 1} and not node.faulty


@pytest.mark.parametrize(
    ("doubt", "said"),
    [
        ("hidden processes", "run it with hostPID"),
        ("no listing", "it is not known whether anything uses it"),
        ("card left out", "the driver does not say which processes use it"),
        ("no pod list", "it is not known whether anything uses it"),
        ("unreadable assignment", "the assignment of default/odd cannot be read"),
        ("pod that the watch has missed", "default/late holds it"),
    ],
)
@clocked
async def test_a_card_that_cannot_be_shown_to_be_idle_is_not_reset(repairing, doubt, said):
    node = await repairing("reset")
    processes = node.vendor.processes

    async def doubtful_listing(since):
        if doubt == "no listing":
            raise CommandError("no answer")
        listing = await processes(since)
        listing.by_device.pop(cards(node.machine)[1])
        return listing

    if doubt in ("no listing", "card left out"):
        node.vendor.processes = doubtful_listing
    elif doubt == "hidden processes":
        node.core.host.sees_all_processes = lambda: False
    elif doubt == "no pod list":
        node.cluster.status = lambda method, path: 503 if path.startswith("/api/v1/pods") else None
    elif doubt == "unreadable assignment":
        node.run(pod("odd", {GPU: 1}))
    else:
        node.tasks.cancel("playing the cluster")
        node.run_on("late", 1)
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    assert said in " ".join(node.events("RepairWaiting")) and not node.events("ResetStarted")


@clocked
async def test_no_other_call_of_the_cli_runs_beside_a_reset(repairing):
    node = await repairing("reset", poll_interval=1)
    with node.machine.edit() as state:
        state["delay"] = 3
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    calls = node.bench.host.calls
    first = next(i for i, call in enumerate(calls) if call.startswith("-pm 0"))
    assert [call.split()[0] for call in calls[first : first + 3]] == ["-pm", "--gpu-reset", "-pm"]


@clocked
async def test_a_cordon_that_arrives_during_the_last_check_stops_the_reset(repairing):
    node = await repairing("reset")
    processes = node.vendor.processes

    async def slow_listing(since):
        node.cluster.annotate({"hami-plugin.io/cordon": cards(node.machine)[1]})
        await asyncio.sleep(2)
        return await processes(since)

    node.vendor.processes = slow_listing
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    assert not node.hardware("resets") and not node.lease_holders


@clocked
async def test_it_gives_up_after_three_resets_even_across_restarts_and_keeps_the_lease_until_a_cordon(repairing):
    node = await repairing("reset")
    node.edit(1, fault="ecc", incurable=True)
    await asyncio.sleep(100)
    assert node.hardware("resets") == {1: 2}
    node = await node.restart()
    await asyncio.sleep(2 * DURATION_SECONDS)
    assert node.hardware("resets") == {1: 3} and node.lease_holders == ["node-1/nvidia"]
    assert len(node.requests("PATCH", LEASE)) > 20
    assert "3 resets have not cured it; have the device serviced" in node.problem("RepairStopped")
    node.cluster.annotate({"hami-plugin.io/cordon": cards(node.machine)[1]})
    await asyncio.sleep(100)
    assert node.hardware("resets") == {1: 3} and not node.lease_holders
    node.edit(1, incurable=False)
    node.cluster.annotate({"hami-plugin.io/cordon": None})
    await asyncio.sleep(30)
    assert node.hardware("resets") == {1: 4} and not node.faulty


@clocked
async def test_a_fault_that_keeps_coming_back_gets_three_resets_a_day(repairing, monkeypatch):
    node = await repairing("reset")
    for _ in range(4):
        node.edit(1, fault="ecc")
        await asyncio.sleep(30)
    assert node.hardware("resets") == {1: 3} and node.faulty == [1]
    monkeypatch.setattr("hami_plugin.node.repair.plan.RESETS_COUNT_SECONDS", 0)
    for fault in (None, "ecc"):
        node.edit(1, fault=fault)
        await asyncio.sleep(30)
    assert node.hardware("resets") == {1: 4}


@clocked
async def test_a_daemon_that_dies_in_a_reset_leaves_its_successor_able_to_finish(repairing):
    node = await repairing("reset")
    with node.machine.edit() as state:
        state["delay"] = 1
    node.edit(1, fault="ecc")
    while node.hardware("persistence") != {1: "Disabled"}:
        await asyncio.sleep(0.2)
    node = await node.restart()
    await asyncio.sleep(120)
    assert node.hardware("persistence") == {1: "Enabled"} and not node.faulty and not node.lease_holders
    assert "attempt 2 of 3" in node.events("ResetStarted")[-1]


@clocked
async def test_no_reset_begins_unless_it_can_be_recorded(repairing):
    node = await repairing("reset")
    (node.bench.folder / "state/nvidia-repair.json").mkdir()
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    assert "cannot write" in node.problem("RepairWaiting") and not node.hardware("resets")


@pytest.mark.parametrize("has_pod", [True, False])
@clocked
async def test_nothing_is_done_without_a_lease(repairing, has_pod):
    node = await repairing("reset", repair_limit=1)
    node.hold_lease("node-2/nvidia")
    if has_pod:
        node.run_on("victim", 1)
    node.edit(1, fault="ecc")
    await asyncio.sleep(600)
    assert not node.requests("POST", "eviction") and not node.hardware("resets")
    assert "until one ends on node-2/nvidia" in node.problem("RepairWaiting")
    assert len(node.requests("GET", LEASE)) < 16
    node.hold_lease(None)
    node.cluster.status = lambda method, path: 403 if "leases" in path else None
    await asyncio.sleep(100)
    assert "no repair Lease can be taken" in node.problem("RepairWaiting") and not node.hardware("resets")
    node.cluster.status = lambda method, path: None
    await asyncio.sleep(100)
    assert not node.pods and not node.faulty


@pytest.mark.parametrize(
    "case", ["failing CLI", "no remedy", "cordoned", "another plugin", "reloaded driver", "upgrade"]
)
@clocked
async def test_pods_stay_where_the_fault_is_no_ground_or_the_device_is_not_ours(repairing, case):
    node = await repairing("reset", "910b3" if case == "no remedy" else "pcie")
    if case == "no remedy":
        node.run(ascend_pod("stays", chips(node.machine)[1]))
        node.edit(1, fault="Warning")
    elif case == "failing CLI":
        node.run_on("stays", 1)
        node.machine.set_mood("nvidia-smi", "fail")
    else:
        if case == "cordoned":
            node.cluster.annotate({"hami-plugin.io/cordon": cards(node.machine)[1]})
        if case == "another plugin":
            node.rivals = [Rival("nvidia", RivalKind.OTHER_PLUGIN)]
            await node.core.ownership.survey()
        node.run_on("stays", 1)
        node.store.budgets["stays"] = "web"
        node.edit(1, fault="ecc")
        await asyncio.sleep(15)
        if case == "reloaded driver":
            node.machine.set_mood("nvidia-smi", "fail")
            node.machine.reload_driver("nvidia")
        if case == "upgrade":
            labels = {"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"}
            node.store.patch("nodes", "node-1", {"metadata": {"labels": labels}})
            await asyncio.sleep(2)
        node.store.budgets.clear()
    await asyncio.sleep(120)
    assert 1 in node.faulty and node.pods == ["stays"] and not node.hardware("resets")


@clocked
async def test_a_hidden_card_is_not_reset(bench):
    config = {"nodeconfig": [{"name": "node-1", "filterdevices": {"index": [1]}}]}
    node = await RepairingNode(bench("pcie", node=config, repair="reset")).start()
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    assert node.faulty == [1] and not node.hardware("resets")


@clocked
async def test_a_static_pod_and_one_that_only_initialised_on_the_card_are_not_evicted(repairing):
    node = await repairing("reset")
    ids = cards(node.machine)
    text = "".join(segment("NVIDIA", (ids[index], 1000, 0)) + ";" for index in (1, 2))
    moved_on = pod("moved-on", {GPU: 1}, init=[container({GPU: 1}, "setup")], annotations=gpu_assignment(text))
    node.run(moved_on, initContainerStatuses=[{"name": "setup", "state": {"terminated": {"exitCode": 0}}}])
    static = gpu_pod("static", (ids[1], 1000, 0))
    static["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "abc"
    node.run(static)
    node.edit(1, fault="ecc")
    await asyncio.sleep(60)
    assert not node.requests("POST", "eviction") and "it is a static pod" in node.problem("RepairWaiting")


@pytest.mark.parametrize(
    ("profile", "fault", "said"),
    [
        ("pcie", "remap", "have the device serviced"),
        ("pcie", "lost", "reboot the node"),
        ("dgx1", "ecc", "only together with its NVLink peers; reboot the node"),
        ("910b3", "Alarm", "the chips that it is linked with would be disturbed too; reboot the node"),
        ("inf2.24xlarge", "ecc", "have the device serviced"),
    ],
)
@clocked
async def test_where_no_reset_helps_or_is_safe_it_stops_at_eviction_and_says_so(repairing, profile, fault, said):
    node = await repairing("reset", profile)
    if node.vendor.name == "nvidia":
        node.run_on("victim", 1)
    elif node.vendor.name == "ascend":
        node.run(ascend_pod("victim", chips(node.machine)[1]))
    else:
        node.run(neuron_pod("victim", CORE, 1, {1: 1}))
    node.edit(1, fault=fault)
    await asyncio.sleep(300)
    assert not node.pods and not node.hardware("resets") and len(node.events("ResetStarted")) <= 1
    assert said in node.problem("RepairStopped") and node.lease_holders


@clocked
async def test_an_ascend_chip_that_resets_alone_returns_to_service(repairing):
    node = await repairing("reset", "310p3")
    node.edit(0, fault="Alarm")
    await asyncio.sleep(30)
    assert node.hardware("resets") == {0: 1} and not node.faulty


@pytest.mark.parametrize("fault", [None, Fault("it is only remembered", Remedy.RESET, from_device=False)])
def test_only_a_fault_that_the_device_has_shown_is_repaired(fault):
    assert plan.fault_to_repair(Device("nvidia", "GPU-a", 0, "T4", 1, fault=fault)) is None


@clocked
async def test_a_cordon_between_two_evictions_spares_the_second_pod(repairing):
    node = await repairing("evict")
    node.run_on("first", 1)
    node.run_on("second", 1)
    node.cluster.delay = lambda method, path: 5 if path.endswith("/eviction") else 0
    node.edit(1, fault="ecc")
    while not node.requests("POST", "eviction"):
        await asyncio.sleep(0.5)
    node.cluster.annotate({"hami-plugin.io/cordon": cards(node.machine)[1]})
    await asyncio.sleep(30)
    assert node.pods == ["second"]


@clocked
async def test_going_back_to_report_ends_all_requests_for_leases(repairing):
    node = await repairing("reset")
    node.edit(1, fault="ecc", incurable=True)
    await asyncio.sleep(30)
    node.bench.given["repair"] = "report"
    node = await node.restart()
    await asyncio.sleep(100)
    assert node.hardware("resets") == {1: 1} and not node.requests("GET", "leases")


@clocked
async def test_a_card_that_is_retired_in_the_middle_of_a_reset_frees_the_lease(repairing):
    node = await repairing("reset")
    with node.machine.edit() as state:
        state["refused"] = ["--gpu-reset", "-pm 1"]
    node.edit(1, fault="ecc")
    await asyncio.sleep(30)
    assert node.events("ResetFailed") and node.lease_holders
    node.edit(1, fault="lost")
    node.bench.state.leave_request("nvidia", "forget", cards(node.machine)[1])
    await asyncio.sleep(40)
    assert not node.lease_holders
