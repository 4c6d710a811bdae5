"""The measures of a daemon with four vendors and a full node, beside upstream's monitor."""

import contextlib
import os
import signal
import stat
import statistics
import time
import urllib.request
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.on_cluster import allocate_samples, clear, metric, milliseconds
from benchmarks.report import row, size
from hami_plugin.simulation.stage import DaemonProcess, wait_for
from tests.cluster import upstream
from tests.cluster.outside_use import container_pids
from tests.support.pods import ascend_pod, cards, chips, gpu_pod
from tests.support.regions import Region
from tests.support.stage import patched

PODS = size(110, 3)
UPSTREAM_MIB = 47 + 58  # HAMi 2.10.0's plugin and its monitor
# The cluster's PID namespace stands for the host's, so that processes are listed as under hostPID.
WITH_HOST_PID = "import hami_plugin.host.system as system; system.Host.sees_all_processes = lambda host: True"

# AMD's GPUs are found in sysfs, where nothing can be made, so those paths alone lead into the simulated machine.
AMD_PATHS = (
    *("/sys/class/kfd", "/sys/module/amdgpu", "/sys/devices/platform", "/dev/kfd", "/dev/dri"),
    *("/sys/bus/pci/devices/0000:c", "/sys/bus/pci/devices/0000:d"),
)
WITH_AMD = """
import pathlib, hami_plugin.host.system as system
system.Host.hardware_path = lambda host, path, real=system.Host.hardware_path: (
    pathlib.Path({root!r} + path) if path.startswith({paths}) else real(host, path)
)
"""


def install_four_vendors(node):
    """Installs the CLIs as programs of their own, so that their time and memory are not the daemon's."""
    node.install_clis("mixed+mi300x")
    for file in (*(f"/dev/davinci{i}" for i in range(8)), *(f"/dev/neuron{i}" for i in range(6))):
        with contextlib.suppress(FileExistsError):
            os.mknod(file, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    # As in a pod, the host is under another root, and the credentials are a service account's files.
    (node.folder / "host").symlink_to("/")
    node.write("token", (node.cluster_dir / "pki/tokens.csv").read_text().partition(",")[0])
    node.write("ca.crt", (node.cluster_dir / "pki/cert.pem").read_text())


def start(node, *statements, state="state", api_module="hami_plugin.kube.api"):
    """Starts a daemon as its pod would, after running `statements` in it."""
    inside = {"KUBECONFIG": "", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    launcher = patched(
        *statements,
        f"import os, pathlib, {api_module} as api",
        f"api.SERVICE_ACCOUNT = pathlib.Path({str(node.folder)!r})",
        f"os.environ.update({inside}, HAMI_PLUGIN_AMD_SHARES='true')",
    )
    arguments = [f"--state-dir={node.folder / state}", f"--limiter-source={node.machine.folder}/limiters"]
    arguments += [f"--host-root={node.folder}/host", "--device-split-count=14"]
    daemon = DaemonProcess(arguments, node.folder / "log", launcher)
    node.cleanups.callback(daemon.stop)
    daemon.wait_until_ready()
    return daemon


def start_with_four_vendors(node, *statements):
    """Starts a daemon of this checkout that sees the host's processes and the simulated AMD cards."""
    return start(node, WITH_HOST_PID, WITH_AMD.format(root=str(node.machine.root), paths=AMD_PATHS), *statements)


def add_region(node, name, card):
    folder = Path("/usr/local/vgpu/containers", f"{node.pod(name)['metadata']['uid']}_main")
    Region(folder, [card], [(1, [50], 10), (1, [20], 5)]).put(4, "<2I", 1, 2)


def list_processes(node):
    """Puts each running container's process in the driver's listing, on the card that its pod was assigned."""
    pids = container_pids()
    with node.machine.edit() as state:
        by_uuid = {card["uuid"]: card for card in state["nvidia"]["devices"]}
        for pod in node.api.request("GET", "/api/v1/pods", timeout=30)["items"]:
            card = by_uuid[pod["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"].partition(",")[0]]
            for status in pod["status"].get("containerStatuses", ()):
                if pid := pids.get(status.get("containerID", "").rpartition("/")[2]):
                    card["processes"].append({"pid": pid, "mib": 70, "busy": 5})


def fetch_seconds(*urls):
    """The addresses take turns, so that all meet the same machine."""
    samples = [[] for _ in urls]
    for _ in range(size(41, 2)):
        for url, times in zip(urls, samples, strict=True):
            began = time.perf_counter()
            with urllib.request.urlopen(url) as response:
                page = response.read().decode()
            times.append(time.perf_counter() - began)
            assert page.count("\nhami_vgpu_memory_used_bytes{") + page.count('"pod": ') >= PODS - 1
            time.sleep(0.2)
    return samples


def beside_the_monitor(node, daemon):
    urls = [f"http://{daemon.address}/metrics", f"http://{daemon.address}/usage"]
    if not (os.environ.get("VGPU_MONITOR") and os.environ.get("MOCK_NVML")):
        ours, anew = fetch_seconds(*urls)
        row(f"A scrape with {PODS} containers' use", milliseconds(ours))
    else:
        env = upstream.mock_driver() | {"HOOK_PATH": "/usr/local/vgpu"}
        monitor = node.spawn("monitor", os.environ["VGPU_MONITOR"], "--metrics-bind-address=127.0.0.1:9394", env=env)
        time.sleep(12)
        ours, anew, theirs = fetch_seconds(*urls, "http://127.0.0.1:9394/metrics")
        holds = statistics.median(ours) <= 2 * statistics.median(theirs)
        row(f"A scrape with {PODS} containers' use", milliseconds(ours), "2x upstream's monitor", holds)
        memory = psutil.Process(monitor.pid).memory_info().rss / 2**20
        row("... upstream's monitor", f"{milliseconds(theirs)}, {memory:.0f} MiB")
    row("... /usage, which reads every file anew", milliseconds(anew))


def loaded(node):
    install_four_vendors(node)
    daemon = start_with_four_vendors(node)
    node.wait_allocatable("amd.com/gpu", 80)
    process, ids = psutil.Process(daemon.process.pid), cards(node.machine)
    alone = allocate_samples(node, ids[7], daemon)
    for number in range(PODS - 1):
        filler = gpu_pod(f"f{number}", (ids[number % 8], 100, 0))
        filler["metadata"]["labels"] = {"hami.io/vgpu-node": node.name}  # upstream's monitor wants it
        node.bind(filler)
    for number in range(PODS - 1):
        node.seen(f"f{number}")
    for number in range(PODS - 1):
        add_region(node, f"f{number}", ids[number % 8])
    time.sleep(size(10, 1))
    full = allocate_samples(node, ids[7], daemon)
    for pods, (allocate, prefer, both, patches) in (("1 pod", alone), (f"{PODS} pods", full)):
        value = f"{both * 1000:.1f} ms ({prefer * 1000:.1f} + {allocate * 1000:.1f})"
        value += f", {both / patches:.1f}x two patches ({patches * 1000:.1f} ms)"
        row(f"Preference and Allocate to lock released, {pods}", value, "2x", both <= 2 * patches)
    node.run(gpu_pod("last", (ids[7], 100, 0)))
    add_region(node, "last", ids[7])
    list_processes(node)
    share, requests = idle(node, daemon)
    row("API requests a minute when idle", f"{requests:.1f}")
    beside_the_monitor(node, daemon)
    memory = process.memory_info().rss / 2**20
    measure = f"RSS with four vendors, {PODS} pods and their use"
    row(measure, f"{memory:.1f} MiB", f"below {UPSTREAM_MIB} MiB", memory < UPSTREAM_MIB)
    measure, value = f"Idle, four vendors and {PODS} pods", f"{share:.2f}% of a core"
    if source := os.environ.get("RELEASED_SOURCE"):
        daemon.stop()
        from_source = f"import sys; sys.path.insert(0, {source!r})"
        release = start(node, from_source, state="released-state", api_module="hami_plugin.cluster.api")
        released_share, _ = idle(node, release)
        row(measure, value, "1.5x the last release", share <= 1.5 * released_share)
        row("... the last release", f"{released_share:.2f}% of a core")
        row("A scrape of the last release", milliseconds(*fetch_seconds(f"http://{release.address}/metrics")))
    else:
        row(measure, value)


def idle(node, daemon):
    """Returns the percentage of a core, and the API requests a minute, that an idle daemon uses.

    It gets the manifest's probes, and a scheduler that asks for the handshake on its 15 s tick.
    """
    process, seconds = psutil.Process(daemon.process.pid), size(90, 5)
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
    return share, rate


def lifetimes(node):
    batches, pods = size((22, 50), (4, 2))
    counted = node.folder / "objects"
    install_four_vendors(node)
    daemon = start_with_four_vendors(
        node,
        "import gc, pathlib, signal",
        f"def count(*_): gc.collect(); pathlib.Path({str(counted)!r}).write_text(str(len(gc.get_objects())))",
        "signal.signal(signal.SIGUSR1, count)",
    )
    process, ids, samples = psutil.Process(daemon.process.pid), cards(node.machine), []
    for batch in range(batches):
        names = [f"b{batch}-{number}" for number in range(pods)]
        for number, name in enumerate(names):
            node.bind(
                gpu_pod(name, (ids[number % 8], 100, 0))
                if number % 2
                else ascend_pod(name, chips(node.machine)[number // 2 % 8])
            )
        for name in names:
            node.seen(name)
        clear(node)
        time.sleep(size(3, 0))  # the daemon forgets the pods a moment after they have gone
        counted.write_text("")
        process.send_signal(signal.SIGUSR1)
        objects = int(wait_for(counted.read_text, "the count of objects"))
        samples.append((process.memory_info().rss / 2**20, objects, process.num_threads(), process.num_fds()))
    memory, objects, threads, descriptors = zip(*samples[1:], strict=True)  # two batches are warm-up
    lived, middle = (batches - 2) * pods, len(memory) // 2
    over = f"over {lived:,} pod lifetimes"
    row(f"RSS {over}", f"{memory[0]:.1f}, {memory[middle]:.1f} and {memory[-1]:.1f} MiB at the start, middle and end")
    # A leak keeps at least one object for each pod. Pools grow in steps, so their peaks are compared.
    row(f"Objects {over}", f"{objects[0]:,} to {objects[-1]:,}", "flat", objects[-1] - objects[0] < lived / 2)
    for name, counts in (("Threads", threads), ("Descriptors", descriptors)):
        early, late = max(counts[: middle + 1]), max(counts[middle + 1 :])
        row(f"{name} {over}", f"{early} at most in the first half, {late} in the second", "flat", late <= early)


SECTIONS = {"loaded": loaded, "lifetimes": lifetimes}
