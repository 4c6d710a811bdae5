"""What the daemon shows on the Node, in its probes and in its Events."""

import json
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, GPU, cards, gpu_pod, pod
from tests.support.stage import patched

REGISTER, HANDSHAKE = "hami.io/node-register-Ascend910B3", "hami.io/node-handshake-Ascend910B3"
REQUEST = "Requesting_2026-01-01 00:00:00"


def node_patches(node):
    return sum(method == "PATCH" and path.endswith("/nodes/node-1") for method, path in node.api.requests)


def test_the_annotation_is_compared_with_the_live_node(scene):
    node = scene("910b3")
    node.api.intercept = lambda method, path, token: 500 if method == "PATCH" and node_patches(node) < 3 else None
    node.start()
    wanted = node.annotations[REGISTER]
    for damage in (None, "[]"):
        node.annotate({REGISTER: damage})
        wait_for(lambda: node.annotations.get(REGISTER) == wanted, "the repair")


def test_deleted_is_replaced_and_requests_are_answered_together_on_a_timer(scene):
    node = scene("910b3+t4")
    node.start(node.limiters, launcher=patched("import hami_plugin.node.writer as p", "p.ANSWER_SECONDS = (3, 3)"))
    node.annotate({HANDSHAKE: "Deleted_2026-01-01 00:00:00"})
    wait_for(lambda: node.annotations[HANDSHAKE].startswith("Reported"))
    before = node_patches(node)
    node.annotate({HANDSHAKE: REQUEST, "hami.io/node-handshake": REQUEST, "hami.io/node-handshake-Ascend310P": REQUEST})
    time.sleep(1.5)
    assert node.annotations[HANDSHAKE] == REQUEST
    wait_for(lambda: node.annotations[HANDSHAKE].startswith("Reported"))
    assert node.annotations["hami.io/node-handshake"].startswith("Reported")
    assert (node_patches(node), node.annotations["hami.io/node-handshake-Ascend310P"]) == (before + 1, REQUEST)


def test_an_idle_daemon_is_silent_and_reads_only_its_own_node(scene):
    node = scene("mixed")
    node.start(node.limiters)
    wait_for(lambda: len(node.events("Configured")) == 3 and node.api.node["status"].get("conditions"))
    requests, log = list(node.api.requests), node.log
    time.sleep(2)
    assert (node.api.requests, node.log) == (requests, log)
    beyond = [path.partition("?")[0] for method, path in requests if method != "POST" and "node-1" not in path]
    assert beyond == []
    assert [path.rpartition("/")[2] for method, path in requests if method == "PATCH"] == ["node-1", "status"]
    assert all("built-in values" in message for message in node.events("Configured"))


def test_the_annotation_changes_first_but_an_outage_does_not_hide_a_fault(scene):
    node, allocatable_at_patch = scene("910b3"), []
    node.start()

    def observe(method, path, token):
        if method == "PATCH" and not path.endswith("/status"):
            time.sleep(0.1)
            allocatable_at_patch.append(len(node.kubelet.healthy(B3)))

    node.api.intercept = observe
    node.machine.set_fault("ascend", 0, "Alarm")
    node.wait_healthy(B3, 28)
    assert (allocatable_at_patch, node.registered(REGISTER)[0].get("health")) == ([32], None)
    node.api.intercept = lambda method, path, token: time.sleep(60)
    node.machine.set_fault("ascend", 1, "Alarm")
    node.wait_healthy(B3, 24)


def test_a_broken_driver_shows_in_readiness_an_event_and_a_metric_but_not_in_liveness(scene):
    node = scene("t4")
    daemon = node.start(node.limiters)
    node.machine.set_mood("nvidia-smi", "garbage")
    node.wait_healthy(GPU, 0)
    assert daemon.get("/readyz")[0] == 503
    assert "nvidia-smi printed" in daemon.get("/readyz")[1]
    assert daemon.get("/healthz") == (200, "ok\n")
    assert 'hami_plugin_problems{code="DriverUnreachable",vendor="nvidia"} 1.0' in daemon.get("/metrics")[1]
    time.sleep(1)
    node.machine.set_mood("nvidia-smi", "ok")
    wait_for(lambda: node.events("DeviceRecovered"))
    assert (len(node.events("DriverUnreachable")), len(node.events("DeviceUnhealthy"))) == (1, 1)
    daemon.wait_until_ready()


def test_liveness_fails_when_a_poll_has_stalled(scene):
    stall = (
        "import asyncio, hami_plugin.node.tracker as tracker",
        "tracker.DeviceTracker.probe = lambda self: asyncio.sleep(3600)",
    )
    daemon = scene("t4").start("--command-timeout=0.1", ready=False, launcher=patched(*stall))
    wait_for(lambda: "stalled" in daemon.get("/healthz")[1], every=0.1)
    assert daemon.get("/healthz")[0] == 503


def test_a_late_driver_is_told_from_absent_hardware_and_waited_for(scene):
    node = scene("910b3+t4")
    node.machine.set_mood("nvidia-smi", "missing")
    daemon = node.start(node.limiters, ready=False)
    node.wait_healthy(B3, 32)
    reasons = wait_for(lambda: "first probe" not in (text := daemon.get("/readyz")[1]) and text)
    assert "nvidia" in reasons
    assert "--host-root" in reasons
    assert "neuron" not in reasons
    node.machine.set_mood("nvidia-smi", "ok")
    daemon.wait_until_ready()
    node.wait_healthy(GPU, 10)


def test_chips_that_come_up_late_are_never_published_half_known(scene):
    node = scene("910b3")
    node.machine.set_mood("npu-smi", "fail")
    daemon = node.start(ready=False)
    wait_for(lambda: node.events("DriverUnreachable"))
    with node.machine.edit() as state:
        state["moods"], state["delay"] = {}, 1
    while daemon.get("/readyz")[0] != 200 and len(node.api.changes) < 600:
        node.bind(pod("noise", {}))
        time.sleep(0.05)
    published = {item["metadata"]["annotations"].get(REGISTER) for kind, _, item in node.api.changes if kind == "nodes"}
    assert published - {None} == {node.annotations[REGISTER]}
    assert "PhysicalIdUnknown" not in node.log


def test_events_are_rationed_when_a_fault_flaps(scene):
    node = scene("910b3")
    node.start("--poll-interval=0.05", launcher=patched("import hami_plugin.kube.events as e", "e.BURST = 3"))
    for fault, healthy in [("Alarm", 28), (None, 32)] * 4:
        node.machine.set_fault("ascend", 0, fault)
        node.wait_healthy(B3, healthy)
    assert 3 <= len(node.api.events) <= 4
    assert node.log.count("DeviceUnhealthy") == 4


def test_metrics_and_json_logs(scene):
    node = scene("t4")
    daemon, card = node.start(node.limiters, "--log-format=json"), cards(node.machine)[0]
    node.run(gpu_pod("a", (card, 1024, 30)))
    node.run(gpu_pod("b", (card, 2048, 20)))
    node.refusal(gpu_pod("c", (card, 0, 0)))
    values = {}
    for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
        for sample in family.samples:
            values[sample.name.removeprefix("hami_plugin_"), sample.labels.get("outcome")] = sample.value
    wanted = {
        "healthy": 1,
        "shares": 10,
        "shares_allocated": 2,
        "memory_allocated_bytes": 3 << 30,
        "cores_allocated": 50,
    }
    assert {name: values[f"device_{name}", None] for name in wanted} == wanted
    assert (values["allocations_total", "served"], values["allocations_total", "refused"]) == (2, 1)
    assert (values["registrations_total", None], values["allocation_seconds_count", None]) == (1, 3)
    assert values["command_seconds_count", None] > 0 < values["api_requests_total", None]
    root = Path(__file__).parents[2]
    alerted = set(re.findall(r"hami_plugin_\w+", (root / "examples/alerts.yaml").read_text()))
    wait_for(lambda: "container_memory_used_bytes" in daemon.get("/metrics")[1], "the next listing and sample")
    exported = set(re.findall(r"^# TYPE (hami_plugin_\w+)(?<!_created) ", daemon.get("/metrics")[1], re.MULTILINE))
    # No container is outside its share.
    assert alerted - exported == {"hami_plugin_container_share_exceeded", "hami_plugin_container_unallocated_use"}
    assert [
        name
        for name in exported
        if name.removeprefix("hami_plugin_") not in (root / "docs/reference/metrics.md").read_text()
    ] == []
    assert daemon.get("/nothing")[0] == 404
    assert {json.loads(line)["level"] for line in node.log.splitlines()} == {"info", "warning"}


@pytest.mark.parametrize("word", ["910b3", "a100"])
def test_volcano_is_kept_off_a_faulty_device_by_its_count(bench, word):
    made = bench(word, scheduler="volcano")
    made.machine.set_fault(made.vendor.name, 0, "Alarm" if word == "910b3" else "ecc")
    resource = made.scan().resources[0]
    row = made.scheduler.vendor_keys[resource.vendor]
    counts = {each.id: each.count for each in row.decode(row.encode(resource))}
    assert [counts[device.id] for device in resource.devices] == [0] + [resource.devices[1].shares] * 7
