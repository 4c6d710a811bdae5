"""The measures on the real kubelet, beside the floor and upstream's plugins. Times come from the kubelet itself."""

import contextlib
import functools
import os
import queue
import re
import shutil
import statistics
import sys
import threading
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.report import row, size
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import node_path, pod_path, tls_context
from hami_plugin.model.conditions import HEALTHY
from hami_plugin.simulation.stage import wait_for
from tests.cluster import upstream
from tests.cluster.node import PODS, control
from tests.support.pods import B3, GPU, LOCK, cards, gpu_pod

REGISTERED = "Got registration request from device plugin"
MOCK_CARDS = [f"GPU-12345678-1234-1234-1234-12345678000{i}" for i in range(8)]
OURS, FLOOR, HAMI, NVIDIA = "hami-plugin", "the floor", "HAMi's plugin", "NVIDIA's plugin"


def plugins(node, release=False):
    """Each starts a plugin that serves 8 GPUs in 10 shares, and returns its process."""
    node.simulate("a100")
    floor = [sys.executable, str(Path(__file__).with_name("floor.py")), *(["--release"] if release else [])]
    config = node.write("config.json", {"nodeconfig": []})  # a deployed daemon has one
    starters = {
        FLOOR: lambda: node.spawn("floor", *floor),
        OURS: lambda: node.start(None, "--poll-interval=10", f"--node-config-file={config}", ready=False).process,
    }
    for name, variable, start in (
        (HAMI, "HAMI_NVIDIA_PLUGIN", upstream.start_hami_plugin),
        (NVIDIA, "NVIDIA_PLUGIN", upstream.start_nvidia_plugin),
    ):
        if os.environ.get(variable) and os.environ.get("MOCK_NVML"):
            starters[name] = lambda start=start: start(node)
    return starters


class KubeletLog:
    def __init__(self, node):
        self.path = node.cluster_dir / "log/kubelet"
        self.offset = self.path.stat().st_size

    def times(self, words):
        with self.path.open(errors="replace") as file:
            file.seek(self.offset)
            stamps = [line[1:21] for line in file if words in line]
        return [
            datetime.strptime(f"{datetime.now().year} {each}", "%Y %m%d %H:%M:%S.%f").timestamp() for each in stamps
        ]

    def wait(self, words):
        time.sleep(1)  # reading the log must not compete with what is measured
        return wait_for(lambda: self.times(words), words)[0]


def stop(process):
    process.terminate()
    process.wait()
    time.sleep(0.3)


def milliseconds(samples):
    return f"{statistics.median(samples) * 1000:.1f} ms"


def others(results, show):
    for name, value in results.items():
        if name != OURS:
            row(f"... {name}", show(value))


def startup(node):
    starters, seconds, memory, again = plugins(node), {}, {}, {}
    for _ in range(size(11, 1)):
        for name, start in starters.items():
            shutil.rmtree(node.folder / "state-a100", ignore_errors=True)
            log, began = KubeletLog(node), time.time()
            process = start()
            seconds.setdefault(name, []).append(log.wait(REGISTERED) - began)
            memory[name] = psutil.Process(process.pid).memory_info().rss / 2**20
            stop(process)
    ratio = statistics.median(seconds[OURS]) / statistics.median(seconds[FLOOR])
    row("First start to registered", f"{milliseconds(seconds[OURS])}, {ratio:.2f}x the floor", "10x", ratio <= 10)
    others(seconds, milliseconds)
    row("RSS after start, 8 GPUs", f"{memory[OURS]:.0f} MiB")
    others(memory, lambda value: f"{value:.0f} MiB")
    for name in starters.keys() - {FLOOR}:
        process = starters[name]()
        time.sleep(2)
        for _ in range(size(7, 1)):
            control("stop-kubelet")
            log = KubeletLog(node)
            control("restart-kubelet")
            listening = log.wait("Starting device plugin registration server")
            again.setdefault(name, []).append(log.wait(REGISTERED) - listening)
        stop(process)
    row(
        "Registered again after the kubelet listens",
        f"{milliseconds(again[OURS])}, {max(again[OURS]) * 1000:.0f} ms at most",
    )
    others(again, milliseconds)


def restart(node):
    starters, seconds = plugins(node), {}
    node.start().stop()
    with node.machine.edit() as state:
        state["delay"] = 6
    for _ in range(size(11, 1)):
        for name in (FLOOR, OURS):
            log, began = KubeletLog(node), time.time()
            process = starters[name]()
            seconds.setdefault(name, []).append(log.wait(REGISTERED) - began)
            stop(process)
    ratio = statistics.median(seconds[OURS]) / statistics.median(seconds[FLOOR])
    value = f"{milliseconds(seconds[OURS])}, {ratio:.2f}x the floor"
    row("Restart to registered, when each CLI call takes 6 s", value, "10x", ratio <= 10)


def upgrade(node):
    gaps, old = [], node.start("a100")
    for _ in range(size(9, 1)):
        new = node.start()
        time.sleep(2.5)
        log = KubeletLog(node)
        old.stop()
        log.wait(REGISTERED)
        gaps.append(log.times("Processed device updates for resource")[-1] - log.times("Endpoint became unhealthy")[0])
        old = new
    row("Gap at the kubelet when the old daemon stops", f"{milliseconds(gaps)}, {max(gaps) * 1000:.0f} ms at most")


def fault(node):
    began_polling, interval = time.monotonic(), 600
    daemon = node.start("910b3+pcie", f"--poll-interval={interval}")
    seconds, to_condition = [], []

    def is_in_condition(index):
        shown = (entry["message"] for entry in node.get()["status"]["conditions"] if entry["type"] == HEALTHY)
        return any(cards(node.machine)[index] in message for message in shown)

    for index in range(size(7, 1)):
        time.sleep(1)
        began = time.monotonic()
        node.machine.log_fault("nvidia", index, "xid79")
        wait_for(lambda left=70 - 10 * index: node.kubelet_allocatable()[GPU] == left)
        assert not node.registered("hami.io/node-nvidia-register")[index].get("health")
        seconds.append(time.monotonic() - began)
        wait_for(functools.partial(is_in_condition, index))
        to_condition.append(time.monotonic() - began)
    time.sleep(1)
    began = time.monotonic()
    node.machine.log_fault("nvidia", 0, "sxid23001")
    wait_for(lambda: node.kubelet_allocatable()[GPU] == 0)
    assert not any(card.get("health") for card in node.registered("hami.io/node-nvidia-register"))
    fabric = time.monotonic() - began
    unpolled = time.monotonic() < began_polling + interval
    row("A fatal XID to kubelet and annotation", f"{max(seconds):.2f} s at most", "before the next poll", unpolled)
    row("... and to the node condition", f"{max(to_condition):.2f} s at most")
    row("An SXid of the whole fabric to kubelet and annotation", f"{fabric:.2f} s", "before the next poll", unpolled)
    daemon.stop()
    interval, seconds = size(10, 1), []
    node.start(None, f"--poll-interval={interval}")
    for index in range(size(3, 1)):  # each fault comes just after a poll, which is the worst moment

        def shown(index=index):
            flagged = not node.registered("hami.io/node-register-Ascend910B3")[index].get("health")
            return flagged and node.kubelet_allocatable()[B3] == 28 - 4 * index

        began = time.monotonic()
        node.machine.set_fault("ascend", index, "Alarm")
        wait_for(shown)
        seconds.append(time.monotonic() - began)
    row(f"Device fault to kubelet and annotation, polling every {interval} s", f"{max(seconds):.2f} s at most")


def metric(text, name, labels=""):
    return sum(
        float(value) for value in re.findall(rf"^{name}(?:\{{[^}}]*{labels}[^}}]*\}})? (\S+)$", text, re.MULTILINE)
    )


def kubelet_allocate_seconds():
    with urllib.request.urlopen("https://127.0.0.1:10250/metrics", context=tls_context(verify=False)) as response:
        return metric(response.read().decode(), "kubelet_device_plugin_alloc_duration_seconds_sum", GPU)


def through_the_lock(node, name, card):
    made = gpu_pod(name, (card, 100, 0))
    made["metadata"]["annotations"] |= {"hami.io/vgpu-node": node.name, "hami.io/bind-time": "1"}
    node.annotate({LOCK: f"{datetime.now().astimezone().isoformat(timespec='seconds')},default,{name}"})
    node.bind(made)


def allocate_samples(node, card, daemon=None, count=11):
    """Seconds in Allocate, in GetPreferredAllocation before it, and for two bare patches in the same conditions."""

    def preferring():
        return metric(daemon.get("/metrics")[1], "hami_plugin_preference_seconds_sum") if daemon else 0

    samples = []
    for number in range(size(count, 1)):
        before = kubelet_allocate_seconds(), preferring()
        time.sleep(0.3)
        through_the_lock(node, "measured", card)
        time.sleep(0.5)
        node.seen("measured")
        spent = kubelet_allocate_seconds() - before[0], preferring() - before[1]
        time.sleep(0.7)
        patch, began = {"metadata": {"annotations": {"benchmark": str(number)}}}, time.perf_counter()
        node.api.request("PATCH", pod_path("default/measured"), patch)
        node.api.request("PATCH", node_path(node.name), patch)
        samples.append((*spent, sum(spent), time.perf_counter() - began))
        node.api.request("DELETE", pod_path("default/measured") + "?gracePeriodSeconds=0")
        time.sleep(0.5)
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def clear(node):
    node.api.request("DELETE", PODS, timeout=60)
    wait_for(lambda: not node.api.request("GET", PODS, timeout=30)["items"], "the pods to go", 180)


def admission(node):
    count = size(30, 3)
    released, rates, latencies = queue.SimpleQueue(), {}, {}

    def watch():
        locked = False
        with contextlib.suppress(ApiError):
            for event in node.api.watch(f"/api/v1/nodes?watch=true&fieldSelector=metadata.name%3D{node.name}", 900):
                was_locked, locked = locked, LOCK in event["object"]["metadata"].get("annotations", {})
                if was_locked and not locked:
                    released.put(True)

    threading.Thread(target=watch, daemon=True).start()
    starters = {name: start for name, start in plugins(node, release=True).items() if name != NVIDIA}
    for round_ in range(size(3, 1)):
        for name, start in starters.items():
            if name == HAMI and round_:
                continue  # its client's rate limit sets its pace, the same in every round
            process, ids = start(), MOCK_CARDS if name == HAMI else cards(node.machine)
            time.sleep(3)
            began = time.monotonic()
            for number in range(count):
                through_the_lock(node, f"p{number}", ids[number % 8])
                released.get(timeout=60)
            rates.setdefault(name, []).append(count / (time.monotonic() - began))
            for number in range(count):
                node.seen(f"p{number}")
            clear(node)
            if name == HAMI:
                latencies[name] = allocate_samples(node, ids[0], count=7)[0]
                while not released.empty():
                    released.get()
            stop(process)
    rates = {name: statistics.median(each) for name, each in rates.items()}
    ratio = rates[OURS] / rates[FLOOR]
    row("Pods admitted a second through the lock", f"{rates[OURS]:.1f}, {ratio:.0%} of the floor", "90%", ratio >= 0.9)
    others(rates, lambda value: f"{value:.1f}")
    for name, value in latencies.items():
        row(f"Allocate alone to lock released, 1 pod, {name}", f"{value * 1000:.1f} ms")


SECTIONS = {"startup": startup, "restart": restart, "upgrade": upgrade, "fault": fault, "admission": admission}
