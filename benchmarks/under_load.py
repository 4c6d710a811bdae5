"""The measures of a daemon with three vendors and a full node, beside upstream's monitor."""

import contextlib
import os
import stat
import statistics
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.on_cluster import allocate_samples, clear, metric, milliseconds
from benchmarks.report import row
from hami_plugin.simulation.stage import DaemonProcess
from tests.cluster import upstream
from tests.support.pods import ascend_pod, cards, chips, gpu_pod
from tests.support.regions import Region
from tests.support.stage import patched


def start_with_real_commands(node):
    """Three vendors, with the CLIs as processes of their own, so that their time and memory are not the daemon's."""
    node.install_clis("mixed")
    for file in (*(f"/dev/davinci{i}" for i in range(8)), *(f"/dev/neuron{i}" for i in range(6))):
        with contextlib.suppress(FileExistsError):
            os.mknod(file, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    # As in a pod, the host is under another root, and the credentials are a service account's files.
    (node.folder / "host").symlink_to("/")
    node.write("token", (node.cluster_dir / "pki/tokens.csv").read_text().partition(",")[0])
    node.write("ca.crt", (node.cluster_dir / "pki/cert.pem").read_text())
    inside = {"KUBECONFIG": "", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    launcher = patched(
        "import os, pathlib, hami_plugin.kube.api as api",
        f"api.SERVICE_ACCOUNT = pathlib.Path({str(node.folder)!r})",
        f"os.environ.update({inside})",
    )
    arguments = [f"--state-dir={node.folder}/state", f"--limiter-source={node.machine.folder}/limiters"]
    arguments += [f"--host-root={node.folder}/host", "--device-split-count=14"]
    daemon = DaemonProcess(arguments, node.folder / "log", launcher)
    node.cleanups.callback(daemon.stop)
    daemon.wait_until_ready()
    return daemon


def add_region(node, name, card):
    folder = Path("/usr/local/vgpu/containers", f"{node.pod(name)['metadata']['uid']}_main")
    Region(folder, [card], [(1, [50], 10), (1, [20], 5)]).put(4, "<2I", 1, 2)


def fetch_seconds(*urls):
    """The addresses take turns, so that all meet the same machine."""
    samples = [[] for _ in urls]
    for _ in range(41):
        for url, times in zip(urls, samples, strict=True):
            began = time.perf_counter()
            with urllib.request.urlopen(url) as response:
                page = response.read().decode()
            times.append(time.perf_counter() - began)
            assert page.count("\nhami_vgpu_memory_used_bytes{") + page.count('"pod": ') >= 109
            time.sleep(0.2)
    return samples


def beside_the_monitor(node, daemon):
    urls = [f"http://{daemon.address}/metrics", f"http://{daemon.address}/usage"]
    if not (os.environ.get("VGPU_MONITOR") and os.environ.get("MOCK_NVML")):
        ours, anew = fetch_seconds(*urls)
        row("A scrape with 110 containers' use", milliseconds(ours))
    else:
        env = upstream.mock_driver() | {"HOOK_PATH": "/usr/local/vgpu"}
        monitor = node.spawn("monitor", os.environ["VGPU_MONITOR"], "--metrics-bind-address=127.0.0.1:9394", env=env)
        time.sleep(12)
        ours, anew, theirs = fetch_seconds(*urls, "http://127.0.0.1:9394/metrics")
        allocations = statistics.median(ours) <= statistics.median(theirs)
        row("A scrape with 110 containers' use", milliseconds(ours), "upstream's monitor", allocations)
        memory = psutil.Process(monitor.pid).memory_info().rss / 2**20
        row("... upstream's monitor", f"{milliseconds(theirs)}, {memory:.0f} MiB")
    row("... /usage, which reads every file anew", milliseconds(anew))


def loaded(node):
    daemon = start_with_real_commands(node)
    process, ids = psutil.Process(daemon.process.pid), cards(node.machine)
    alone = allocate_samples(node, ids[7], daemon)
    for number in range(109):
        filler = gpu_pod(f"f{number}", (ids[number % 8], 100, 0))
        filler["metadata"]["labels"] = {"hami.io/vgpu-node": node.name}  # upstream's monitor wants it
        node.bind(filler)
    for number in range(109):
        node.seen(f"f{number}")
    for number in range(109):
        add_region(node, f"f{number}", ids[number % 8])
    time.sleep(10)
    full = allocate_samples(node, ids[7], daemon)
    for pods, (allocate, prefer, both, patches) in (("1 pod", alone), ("110 pods", full)):
        value = f"{both * 1000:.1f} ms ({prefer * 1000:.1f} + {allocate * 1000:.1f})"
        value += f", {both / patches:.1f}x two patches ({patches * 1000:.1f} ms)"
        row(f"Preference and Allocate to lock released, {pods}", value, "2x", both <= 2 * patches)
    node.run(gpu_pod("last", (ids[7], 100, 0)))
    add_region(node, "last", ids[7])
    idle(node, daemon, process)
    beside_the_monitor(node, daemon)
    memory = process.memory_info().rss / 2**20
    row("RSS with three vendors, 110 pods and their use", f"{memory:.1f} MiB", "93 MiB", memory <= 93)


def idle(node, daemon, process, seconds=90):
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
    row("Idle, three vendors and 110 pods", f"{share:.2f}% of a core", "1%", share <= 1)
    row("API requests a minute when idle", f"{rate:.1f}", "4", rate <= 4)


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
    row("RSS over 1,000 pod lifetimes", value, "3 MiB", memory[-1] - memory[1] <= 3)


SECTIONS = {"loaded": loaded, "lifetimes": lifetimes}
