"""The measures on the real kubelet, beside the floor and upstream's plugins. Times come from the kubelet itself."""

import contextlib
import os
import queue
import re
import stat
import statistics
import sys
import threading
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.report import row
from hami_plugin.cluster.api import node_path, pod_path, tls_context
from hami_plugin.errors import ApiError
from hami_plugin.simulation.stage import DaemonProcess, wait_for
from tests.cluster import upstream
from tests.cluster.node import PODS, control
from tests.support.pods import B3, GPU, LOCK, ascend_pod, cards, chips, gpu_pod
from tests.support.stage import patched

REGISTERED = "Got registration request from device plugin"
MOCK_CARDS = [f"GPU-12345678-1234-1234-1234-12345678000{i}" for i in range(8)]
OURS, FLOOR, HAMI, NVIDIA = "hami-plugin", "the floor", "HAMi's plugin", "NVIDIA's plugin"


def plugins(node, release=False):
    """Each starts a plugin that serves 8 GPUs in 10 shares, and returns its process."""
    node.simulate("a100")
    floor = [sys.executable, str(Path(__file__).with_name("floor.py")), *(["--release"] if release else [])]
    config = node.write("config.json", {"nodeconfig": []})  # a deployed daemon has one, and loads YAML for it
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
    for _ in range(25):
        for name, start in starters.items():
            log, began = KubeletLog(node), time.time()
            process = start()
            seconds.setdefault(name, []).append(log.wait(REGISTERED) - began)
            memory[name] = psutil.Process(process.pid).memory_info().rss / 2**20
            stop(process)
    ratio = statistics.median(seconds[OURS]) / statistics.median(seconds[FLOOR])
    row("Start to registered", f"{milliseconds(seconds[OURS])}, {ratio:.2f}x the floor", "2x", ratio <= 2)
    others(seconds, milliseconds)
    row("RSS after start, 8 GPUs", f"{memory[OURS]:.0f} MiB")
    others(memory, lambda value: f"{value:.0f} MiB")
    for name in starters.keys() - {FLOOR}:
        process = starters[name]()
        time.sleep(2)
        for _ in range(7):
            control("stop-kubelet")
            log = KubeletLog(node)
            control("restart-kubelet")
            listening = log.wait("Starting device plugin registration server")
            again.setdefault(name, []).append(log.wait(REGISTERED) - listening)
        stop(process)
    row(
        "Registered again after the kubelet listens",
        f"{milliseconds(again[OURS])}, {max(again[OURS]) * 1000:.0f} ms at most",
        "100 ms",
        max(again[OURS]) <= 0.1,
    )
    others(again, milliseconds)


def upgrade(node):
    gaps, old = [], node.start("a100")
    for _ in range(9):
        new = node.start()
        time.sleep(2.5)
        log = KubeletLog(node)
        old.stop()
        log.wait(REGISTERED)
        gaps.append(log.times("Processed device updates for resource")[-1] - log.times("Endpoint became unhealthy")[0])
        old = new
    row("Gap at the kubelet when the old daemon stops", f"{milliseconds(gaps)}, {max(gaps) * 1000:.0f} ms at most")


def fault(node):
    node.start("910b3", "--poll-interval=10")
    seconds = []
    for index in range(4):  # each fault comes just after a poll, which is the worst moment

        def shown(index=index):
            flagged = not node.registered("hami.io/node-register-Ascend910B3")[index].get("health")
            return flagged and node.kubelet_allocatable()[B3] == 28 - 4 * index

        began = time.monotonic()
        node.machine.set_fault("ascend", index, "Alarm")
        wait_for(shown)
        seconds.append(time.monotonic() - began)
    row(
        "Device fault to kubelet and annotation, polling every 10 s",
        f"{max(seconds):.2f} s at most",
        "11 s",
        max(seconds) <= 11,
    )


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
    for number in range(count):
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


def start_with_real_commands(node):
    """Three vendors, with the CLIs as processes of their own, so that their time and memory are not the daemon's."""
    node.simulate("mixed").install(node.folder / "bin")
    for file in (*(f"/dev/davinci{i}" for i in range(8)), *(f"/dev/neuron{i}" for i in range(6))):
        with contextlib.suppress(FileExistsError):
            os.mknod(file, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    # As in a pod, the credentials are a service account's files.
    node.write("token", (node.cluster_dir / "pki/tokens.csv").read_text().partition(",")[0])
    node.write("ca.crt", (node.cluster_dir / "pki/cert.pem").read_text())
    inside = {"KUBECONFIG": "", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    launcher = patched(
        "import os, pathlib, hami_plugin.cluster.api as api",
        f"api.SERVICE_ACCOUNT = pathlib.Path({str(node.folder)!r})",
        f"os.environ.update({inside}, PATH='{node.folder}/bin:/usr/bin:/bin')",
    )
    arguments = [f"--state-dir={node.folder}/state", f"--limiter-source={node.machine.folder}/limiters"]
    daemon = DaemonProcess(arguments, node.folder / "log", launcher)
    node.cleanups.callback(daemon.stop)
    daemon.wait_until_ready()
    return daemon


def loaded(node):
    daemon = start_with_real_commands(node)
    process, ids = psutil.Process(daemon.process.pid), cards(node.machine)
    alone = allocate_samples(node, ids[7], daemon)
    for number in range(109):
        filler = (
            gpu_pod(f"f{number}", (ids[number % 8], 100, 0))
            if number < 77
            else ascend_pod(f"f{number}", chips(node.machine)[number % 8])
        )
        node.bind(filler)
    for number in range(109):
        node.seen(f"f{number}")
    time.sleep(20)
    full = allocate_samples(node, ids[7], daemon)
    for pods, (allocate, prefer, both, patches) in (("1 pod", alone), ("110 pods", full)):
        value = f"{both * 1000:.1f} ms ({prefer * 1000:.1f} + {allocate * 1000:.1f})"
        value += f", {both / patches:.1f}x two patches ({patches * 1000:.1f} ms)"
        row(f"Preference and Allocate to lock released, {pods}", value, "3x", both <= 3 * patches)
    row(
        "The same at 110 pods against 1",
        f"{full[2] / alone[2]:.2f}x; Allocate alone {full[0] / alone[0]:.2f}x",
        "1.5x",
        full[2] <= 1.5 * alone[2],
    )
    node.run(gpu_pod("last", (ids[7], 100, 0)))
    idle(node, daemon, process)
    memory = process.memory_info().rss / 2**20
    row("RSS with three vendors and 110 pods", f"{memory:.1f} MiB", "70 MiB", memory <= 70)


def idle(node, daemon, process, seconds=120):
    """With the manifest's probes, and a scheduler that asks for the handshake on its 15 s tick."""
    time.sleep(5)
    requests = metric(daemon.get("/metrics")[1], "hami_plugin_api_requests_total")
    used = sum(process.cpu_times()[:2])
    for tick in range(seconds // 5):
        if tick % 3 == 0:
            answered = [key for key, value in node.annotations().items() if value.startswith("Reported")]
            node.annotate(dict.fromkeys(answered, f"Requesting_{datetime.now():%Y-%m-%d %H:%M:%S}"))
        daemon.get("/readyz")
        if tick % 4 == 0:
            daemon.get("/healthz")
        time.sleep(5)
    share = (sum(process.cpu_times()[:2]) - used) / seconds * 100
    rate = (metric(daemon.get("/metrics")[1], "hami_plugin_api_requests_total") - requests) / seconds * 60
    row("Idle, three vendors and 110 pods", f"{share:.2f}% of a core", "0.5%", share <= 0.5)
    row("API requests a minute when idle", f"{rate:.1f}", "4", rate <= 4)


def clear(node):
    node.api.request("DELETE", PODS, timeout=60)
    wait_for(lambda: not node.api.request("GET", PODS, timeout=30)["items"], "the pods to go", 180)


def admission(node, count=30):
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
    for round_ in range(3):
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
    row("Pods admitted a second through the lock", f"{rates[OURS]:.1f}, {ratio:.0%} of the floor", "70%", ratio >= 0.7)
    others(rates, lambda value: f"{value:.1f}")
    for name, value in latencies.items():
        row(f"Allocate alone to lock released, 1 pod, {name}", f"{value * 1000:.1f} ms")


def lifetimes(node, batches=22, size=50):
    daemon = start_with_real_commands(node)
    process, ids, memory = psutil.Process(daemon.process.pid), cards(node.machine), []
    for batch in range(batches):
        names = [f"b{batch}-{number}" for number in range(size)]
        for number, name in enumerate(names):
            node.bind(
                gpu_pod(name, (ids[number % 8], 100, 0))
                if number % 2
                else ascend_pod(name, chips(node.machine)[number // 2 % 8])
            )
        for name in names:
            node.seen(name)
        clear(node)
        memory.append(process.memory_info().rss / 2**20)
    value = f"{memory[1]:.1f} MiB after 100, {memory[11]:.1f} after 600, {memory[-1]:.1f} after 1,100"
    row("RSS over 1,000 pod lifetimes", value, "no growth (1 MiB)", memory[-1] - memory[1] <= 1)


SECTIONS = {
    "startup": startup,
    "upgrade": upgrade,
    "fault": fault,
    "loaded": loaded,
    "admission": admission,
    "lifetimes": lifetimes,
}
