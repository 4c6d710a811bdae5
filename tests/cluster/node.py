"""The real node that `one-node-cluster` starts, as the tests and the benchmarks drive it."""

import collections
import contextlib
import json
import os
import random
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import RESOURCES, SLICES, Api, node_path, pod_path
from hami_plugin.kube.kubelet import checkpoint, dra_checkpoint, sockets
from hami_plugin.kube.kubelet.stubs import podresources_pb2, podresources_pb2_grpc
from hami_plugin.model.pods import quantity
from hami_plugin.simulation.machine import Machine
from hami_plugin.simulation.stage import DaemonProcess, wait_for
from tests.cluster.proxy import ApiProxy

PLUGINS = Path("/var/lib/kubelet/device-plugins")
HOST_PROGRAMS = Path("/usr/local/sbin")
CLAIMS = f"{RESOURCES}/namespaces/default/resourceclaims"
PODS = "/api/v1/namespaces/default/pods"


class Seen(NamedTuple):
    """What a container printed about itself."""

    env: dict
    lines: list

    @property
    def neuron_files(self):
        return [line for line in self.lines if line.startswith("/dev/neuron")]

    @property
    def mounts(self):
        return {line.split()[1] for line in self.lines if line.endswith(" 0 0")}


def sh(*command, stdin=None, check=True):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def control(script):
    """These scripts leave a server running, which must not inherit a pipe that someone waits on."""
    subprocess.run([script], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


class RealNode:
    name = "node-1"

    def __init__(self):
        self.api = Api(os.environ["KUBECONFIG"])
        self.cluster_dir = Path(os.environ["CLUSTER_DIR"])
        self.folder = Path(tempfile.mkdtemp(dir=self.cluster_dir))
        self.cleanups = contextlib.ExitStack()
        self.machine = None

    def simulate(self, profile):
        self.machine = Machine.create(self.folder / profile, profile)
        return self.machine

    def install_clis(self, profile):
        """Simulated CLIs as programs of the host, where a daemon under another root finds them."""
        sh("mount", "-t", "tmpfs", "tmpfs", HOST_PROGRAMS)
        self.cleanups.callback(sh, "umount", "--lazy", HOST_PROGRAMS)
        self.simulate(profile).install(HOST_PROGRAMS)

    def arguments(self):
        return [
            f"--simulate={self.machine.folder}",
            f"--state-dir={self.folder}/state-{self.machine.folder.name}",
            f"--limiter-source={self.machine.folder}/limiters",
            f"--hook-path=ascend={self.folder}/vnpu",
            "--poll-interval=0.5",
        ]

    def start(self, profile=None, *arguments, ready=True, **launch):
        if profile:
            self.simulate(profile)
        daemon = DaemonProcess([*self.arguments(), *arguments], self.folder / "log", **launch)
        self.cleanups.callback(daemon.stop, kill=True)
        if ready:
            daemon.wait_until_ready()
        return daemon

    def proxy(self):
        """A link to the API server that can be made bad. `argument` puts a daemon on it."""
        proxy = ApiProxy((self.cluster_dir / "pki/tokens.csv").read_text().partition(",")[0])
        self.cleanups.callback(proxy.close)
        proxy.argument = f"--kubeconfig={self.write(f'kubeconfig-{id(proxy)}', proxy.kubeconfig())}"
        return proxy

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def spawn(self, name, *command, env=None, cwd=None):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})}, cwd=cwd)
        self.cleanups.callback(lambda: (process.kill(), process.wait()))
        return process

    def write(self, name, content):
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return self.folder / name

    def apply(self, *objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        sh("kubectl", "apply", "-f", "-", stdin=text)
        self.cleanups.callback(sh, "kubectl", "delete", "--ignore-not-found", "--wait=false", "-f", "-", stdin=text)

    def get(self):
        return self.api.request("GET", node_path(self.name))

    def annotations(self):
        return self.get()["metadata"].get("annotations", {})

    def annotate(self, annotations):
        self.api.request("PATCH", node_path(self.name), {"metadata": {"annotations": annotations}})

    def registered(self, key):
        return json.loads(self.annotations()[key])

    def allocatable(self, resource):
        return quantity(self.get()["status"]["allocatable"].get(resource, 0))

    def wait_allocatable(self, resource, amount, seconds=30):
        wait_for(lambda: self.allocatable(resource) == amount, f"{amount} allocatable {resource}", seconds)

    def events(self, reason):
        return [e["message"] for e in self.api.request("GET", "/api/v1/events")["items"] if e["reason"] == reason]

    def create(self, pod):
        return self.api.request("POST", PODS, pod)

    def bind(self, pod):
        return self.create(pod | {"spec": pod["spec"] | {"nodeName": self.name}})

    def bind_at_once(self, pods, seed=1):
        for pod in pods:
            self.create(pod | {"spec": pod["spec"] | {"schedulerName": "nobody"}})
        names = [pod["metadata"]["name"] for pod in pods]
        random.Random(seed).shuffle(names)

        def bind(name):
            binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": self.name}}
            self.api.request("POST", f"{PODS}/{name}/binding", binding, timeout=30)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(bind, names))

    def pod(self, name):
        return self.api.request("GET", pod_path(f"default/{name}"), timeout=30)

    def pod_annotations(self, name):
        return self.pod(name)["metadata"]["annotations"]

    def output(self, name, container="main", uid="*"):
        logs = sorted(Path("/var/log/pods").glob(f"default_{name}_{uid}/{container}/*.log"))
        lines = [line.split(" ", 3)[-1] for line in logs[-1].read_text().splitlines()] if logs else []
        if "END" in lines:
            return Seen(dict(line.split("=", 1) for line in lines if "=" in line.split(" ")[0]), lines)
        return None

    def outcome(self, name, container="main", seconds=120):
        """What the container saw, or the reason in its pod's status if that failed."""

        def settled():
            pod = self.pod(name)
            if pod["status"].get("phase") == "Failed":
                return f"{pod['status'].get('reason')}: {pod['status'].get('message')}"
            return self.output(name, container, pod["metadata"]["uid"])

        return wait_for(settled, f"the pod {name}", seconds)

    def seen(self, name, container="main"):
        outcome = self.outcome(name, container)
        assert isinstance(outcome, Seen), outcome
        return outcome

    def run(self, pod):
        return self.seen(self.bind(pod)["metadata"]["name"], pod["spec"]["containers"][0]["name"])

    def refusal(self, pod):
        outcome = self.outcome(self.bind(pod)["metadata"]["name"])
        assert isinstance(outcome, str), "the pod was served"
        return outcome

    def undisturbed(self, name):
        """Running, with no container restarted."""
        status = wait_for(lambda: (s := self.pod(name)["status"])["phase"] != "Pending" and s)
        return status["phase"] == "Running" and not any(each["restartCount"] for each in status["containerStatuses"])

    def delete(self, name):
        self.api.request("DELETE", pod_path(f"default/{name}"))
        wait_for(lambda: name not in [pod["metadata"]["name"] for pod in self.api.request("GET", PODS)["items"]])

    def force_delete(self, name):
        self.api.request("DELETE", pod_path(f"default/{name}") + "?gracePeriodSeconds=0")

    def _ask_kubelet(self, method, request):
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel("unix:/var/lib/kubelet/pod-resources/kubelet.sock", options) as channel:
            return getattr(podresources_pb2_grpc.PodResourcesListerStub(channel), method)(request, timeout=10)

    def kubelet_allocatable(self):
        """Straight from the kubelet; the Node shows it a report later."""
        counts = collections.Counter()
        with contextlib.suppress(grpc.RpcError):
            for each in self._ask_kubelet(
                "GetAllocatableResources", podresources_pb2.AllocatableResourcesRequest()
            ).devices:
                counts[each.resource_name] += len(each.device_ids)
        return counts

    def pod_resources(self):
        listing = self._ask_kubelet("List", podresources_pb2.ListPodResourcesRequest()).pod_resources
        return {pod.name: [i for c in pod.containers for d in c.devices for i in d.device_ids] for pod in listing}

    def restart_kubelet(self, lose_checkpoint=False, reboot=False):
        control("stop-kubelet")
        if lose_checkpoint:
            (PLUGINS / checkpoint.FILE_NAME).unlink(missing_ok=True)
        for task in sh("ctr", "-n", "k8s.io", "tasks", "ls", "-q").split() if reboot else ():
            sh("ctr", "-n", "k8s.io", "tasks", "kill", "-s", "KILL", task, check=False)
        control("restart-kubelet")
        wait_for(lambda: sockets.accepts(Path("/var/lib/kubelet/pod-resources/kubelet.sock")), "the kubelet")

    def wait_for_api(self):
        def answers():
            with contextlib.suppress(ApiError):
                return self.get()

        wait_for(answers, "the API server", 90)

    def reset(self):
        """Leaves the node as a test expects to find it."""
        self.cleanups.close()
        self.api.request("DELETE", PODS, timeout=60)
        wait_for(lambda: not self.api.request("GET", "/api/v1/pods", timeout=30)["items"], "the pods to go", 180)
        self.api.request("DELETE", "/api/v1/namespaces/default/events", timeout=60)
        for path in (CLAIMS, SLICES) if os.environ.get("DRA") else ():
            self.api.request("DELETE", path, timeout=60)
        control("stop-kubelet")
        (PLUGINS / checkpoint.FILE_NAME).unlink(missing_ok=True)
        (PLUGINS.parent / dra_checkpoint.FILE_NAME).unlink(missing_ok=True)
        node = self.get()
        extended = {name: None for name in node["status"]["capacity"] if "/" in name}
        conditions = [each for each in node["status"]["conditions"] if not each["type"].startswith(("Neuron", "Accel"))]
        status = {
            "capacity": extended,
            "allocatable": extended,
            "conditions": conditions,
            "nodeInfo": {"bootID": "reset"},
        }
        self.api.request("PATCH", node_path(self.name) + "/status", {"status": status})
        labels = {key: None for key in node["metadata"]["labels"] if not key.startswith(("kubernetes.io", "beta."))}
        annotations = {key: None for key in self.annotations() if "kubernetes.io" not in key}
        patch = {"metadata": {"annotations": annotations, "labels": labels}, "spec": {"taints": None}}
        self.api.request("PATCH", node_path(self.name), patch)
        for each in Path("/var/lib/kubelet/plugins_registry").iterdir():
            each.unlink()
        for folder in ("/usr/local/vgpu", "/var/lib/hami-plugin", "/var/run/cdi"):
            for entry in Path(folder).iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        control("restart-kubelet")

        def ready():
            node = self.get()
            reported = node["status"]["nodeInfo"]["bootID"] != "reset" and not node["spec"].get("taints")
            return reported and ("Ready", "True") in (
                (entry["type"], entry["status"]) for entry in node["status"]["conditions"]
            )

        wait_for(ready, "the node to be ready", 60)
