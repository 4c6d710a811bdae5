"""A driver that is away: for an upgrade under the GPU Operator, or for a moment."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from hami_plugin import clock
from hami_plugin.errors import CommandError
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.node import problems, upgrade
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia.driver import pause_label
from tests.node.test_unknown_holders import ME
from tests.support.pods import cards, gpu_pod
from tests.support.values import allocation, device
from tests.vendors.test_cases import case, keep

LABEL = "nvidia.com/gpu.deploy.device-plugin"
PAUSED = {LABEL: "paused-for-driver-upgrade"}


def skip_ahead(monkeypatch, seconds):
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + seconds)


def states(gpu):
    return {(card.healthy, card.cordoned) for card in gpu.inventory.devices}


@pytest.mark.parametrize(
    ("labels", "paused"),
    [
        (PAUSED, True),
        ({"nvidia.com/gpu.deploy.client": "mine_paused-for-driver-upgrade", LABEL: "false"}, True),
        ({"nvidia.com/gpu.deploy.container-toolkit": "paused-for-driver-upgrade"}, True),
        ({LABEL: "paused-for-mig-change"}, True),
        ({LABEL: "true"}, False),
        ({LABEL: "false"}, False),
        ({"example.org/state": "paused-for-driver-upgrade"}, False),
    ],
)
def test_the_labels_that_pause(labels, paused):
    assert bool(pause_label(labels)) == paused


@pytest.mark.parametrize(
    "settings", [{}, {"device_list_strategy": "cdi-cri"}, {"node": case("nodeconfig-mig.json")}], ids=str
)
def test_no_tool_runs_during_the_pause_even_after_a_restart(bench, settings):
    gpu = keep(bench("a100-80gb", **settings), 1)
    gpu.scan()
    gpu.host.calls.clear()
    assert gpu.configured.reconfigure(PAUSED)
    with contextlib.suppress(CommandError):
        asyncio.run(gpu.vendor.processes(0))
    gpu.tidy()
    assert gpu.host.calls == []
    gpu.restart().configured.reconfigure(PAUSED)
    gpu.tidy(5)
    assert (gpu.host.calls, states(gpu)) == ([], {(True, True)})
    assert LABEL in gpu.problems["DriverUpgrade"]


def test_a_paused_vendor_is_not_probed(bench, monkeypatch):
    gpu = bench("t4")
    gpu.scan()
    gpu.configured.reconfigure(PAUSED)
    monkeypatch.setattr(gpu.vendor, "probe", AsyncMock(return_value=[]))
    gpu.scan()
    gpu.vendor.probe.assert_not_called()


def test_a_failed_query_is_not_asked_again_until_the_new_driver_has_answered(bench):
    gpu = bench("t4")
    gpu.scan()
    query = AsyncMock(side_effect=CommandError("refused"))
    asyncio.run(gpu.vendor.context.queries.ask("links", None, query))
    for labels in (PAUSED, {}):
        gpu.configured.reconfigure(labels)
        asyncio.run(gpu.configured.tracker.retry_optional_query())
    assert query.await_count == 1
    gpu.scan()
    asyncio.run(gpu.configured.tracker.retry_optional_query())
    assert query.await_count == 2


def test_the_driver_is_awaited_after_the_pause_and_across_a_restart(bench):
    gpu = bench("pcie")
    gpu.scan()
    gpu.configured.reconfigure(PAUSED)
    gpu.machine.set_mood("nvidia-smi", "fail")
    gpu.configured.reconfigure({LABEL: "true"})
    gpu.scan(5)
    gpu.restart().scan(5)
    assert (states(gpu), list(gpu.problems)) == ({(True, True)}, ["DriverUpgrade"])
    gpu.machine.set_mood("nvidia-smi", "ok")
    gpu.scan()
    assert (states(gpu), gpu.problems) == ({(True, False)}, {})


def test_a_driver_that_never_returns_is_a_fault(bench, monkeypatch):
    gpu = bench("pcie")
    gpu.scan()
    for labels in (PAUSED, {}):
        gpu.configured.reconfigure(labels)
    gpu.machine.set_mood("nvidia-smi", "fail")
    gpu.scan()
    skip_ahead(monkeypatch, upgrade.DRIVER_DUE_SECONDS)
    gpu.scan(4)
    assert (states(gpu), "DriverUnreachable" in gpu.problems) == ({(False, False)}, True)


def test_a_probe_that_the_pause_has_overtaken_does_not_end_the_upgrade(bench):
    followed = bench("t4").configured.tracker.upgrade
    followed.follow_labels(PAUSED)
    followed.observe(answered=True)
    assert followed.under_way


def test_a_fault_is_no_ground_for_a_repair_during_an_upgrade(bench):
    gpu = bench("t4")
    gpu.machine.set_fault("nvidia", 0, "ecc")
    assert gpu.scan().devices[0].fault.from_device
    gpu.configured.reconfigure(PAUSED)
    assert not gpu.scan().devices[0].fault.from_device


def test_the_daemon_through_an_upgrade(scene):
    node = scene("pcie")
    daemon = node.start(node.limiters)
    node.run(gpu_pod("tenant", (cards(node.machine)[0], 1000, 0)))
    node.annotate({"hami-plugin.io/cordon": cards(node.machine)[7]})

    def label(value):
        node.api.patch("nodes", node.api.node_name, {"metadata": {"labels": {LABEL: value}}})

    def counts():
        return [card.get("count", 0) for card in node.registered("hami.io/node-nvidia-register")]

    label(PAUSED[LABEL])
    wait_for(lambda: counts() == [0] * 8)
    node.machine.set_mood("nvidia-smi", "missing")
    label("true")
    wait_for(lambda: any("has not answered yet" in message for message in node.events("DriverUpgrade")))
    assert daemon.get("/readyz")[0] == 200
    node.machine.reload_driver("nvidia")
    node.machine.set_mood("nvidia-smi", "ok")
    wait_for(lambda: counts() == [10] * 7 + [0])
    assert node.events("DeviceUnhealthy") + node.events("DriverUnreachable") == []


def test_tenants_hear_of_an_outage_only_when_it_lasts(monkeypatch):
    told = []
    monkeypatch.setattr(clock, "now", lambda: 0)
    reporter = problems.Reporter(SimpleNamespace(on_pod=lambda pod, reason, message: told.append(message)))
    blind = {"d0": device(fault=Fault("its health cannot be read", Remedy.NONE, from_device=False))}
    for faulty in (blind, {}, blind):
        reporter.warn_holders(faulty, [allocation(ME)])
        skip_ahead(monkeypatch, problems.OUTAGE_SECONDS)
    assert told == []
    reporter.warn_holders(blind, [allocation(ME)])
    assert told == ["its device d0 is out of service: its health cannot be read. Create the pod again to move it"]
