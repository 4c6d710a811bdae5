"""An API server in memory whose nodes run canaries at once, as under HAMi with a sound limiter."""

import json
import threading

from hami_plugin.errors import ApiError
from hami_plugin.model import description
from hami_plugin.model.description import DeviceSummary

END = "--- canary: end\n"
MEMORY = 16384


def gpu_log(card, memory, result=None):
    result = f"allocated {memory - 320} {memory} 2" if result is None else result
    answer = f"--- canary: answer\nGPU 0: Tesla T4 (UUID: {card})\n==\n{card}, {memory} MiB\n"
    return f"{answer}--- canary: allocations\n\nresult: {result}\n{END}"


def card(node, index):
    return f"GPU-{node}-{index}"


class Cluster:
    def __init__(self):
        self.nodes = {}
        self.pods = {}
        self.created = []
        self.quota = 1000  # of canaries
        self.most_at_once = 0
        self.admit = lambda pod: None  # may raise
        self.place = lambda pod, device: device  # None leaves the pod unscheduled
        self.log = gpu_log
        self.lock = threading.RLock()

    def add_node(self, name, cards=4, labels=None, conditions=(), **changes):
        """A keyword such as `card1={"fault": "dead"}` changes what the daemon says of one card."""
        described = [
            DeviceSummary(
                card(name, index), "nvidia", **{"index": index, "count": 4, **changes.get(f"card{index}", {})}
            )
            for index in range(cards)
        ]
        register = [
            {"id": device.id, "index": device.index, "count": 0 if device.cordoned else device.count, "devmem": MEMORY}
            | {"devcore": 100, "type": "NVIDIA-T4", "health": not device.fault}
            for device in described
            if device.count
        ]
        annotations = {description.DEVICES: description.encode(described)}
        annotations["hami.io/node-nvidia-register"] = json.dumps(register)
        metadata = {"name": name, "labels": labels or {}, "annotations": annotations if cards else {}}
        self.nodes[name] = {"metadata": metadata, "status": {"conditions": list(conditions)}}

    def add_tenant(self, node, index, memory):
        pod = {"metadata": {"name": f"tenant-{len(self.pods)}"}, "spec": {"containers": [{"name": "main"}]}}
        pod["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 1}}
        self._run(pod, node, card(node, index), memory)
        self.pods[pod["metadata"]["name"]] = pod

    def add_daemon(self, node, ready, name="daemon", **metadata):
        container = {"name": "daemon", "image": f"example.com/{name}:1", "securityContext": {"privileged": True}}
        self.pods[name] = {
            "metadata": {"name": name, "namespace": "kube-system", "labels": {"daemon": "true"}, **metadata},
            "spec": {"nodeName": node, "containers": [container]},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}]},
        }

    @property
    def canaries(self):
        return [name for name in self.pods if name.startswith("hami-verify")]

    def _run(self, pod, node, device, memory):
        pod["metadata"].setdefault("annotations", {})["hami.io/vgpu-devices-allocated"] = (
            f"{device},NVIDIA,{memory},0:;"
        )
        pod["spec"]["nodeName"] = node
        pod["status"] = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"}
        pod["log"] = self.log(device, memory)

    def _create(self, pod):
        self.admit(pod)
        if len(self.canaries) >= self.quota:
            raise ApiError("exceeded quota: cpu", 403)
        pod["metadata"]["uid"] = pod["metadata"]["name"]
        pod["spec"]["schedulerName"] = "hami-scheduler"
        pod["status"] = {"phase": "Pending"}
        asked_for = pod["metadata"]["annotations"]["nvidia.com/use-gpuuuid"]
        if device := self.place(pod, asked_for):
            memory = pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"]
            self._run(pod, device[4:].rpartition("-")[0], device, memory)
        self.pods[pod["metadata"]["name"]] = pod
        self.created.append(pod)
        self.most_at_once = max(self.most_at_once, len(self.canaries))
        return pod

    def default_namespace(self):
        return "default"

    def request(self, method, path, body=None, timeout=0):
        with self.lock:
            if method == "POST":
                return self._create(body)
            kind, name = path.split("/")[-2:]
            objects = getattr(self, kind)
            if name not in objects:
                raise ApiError("not found", 404)
            return objects.pop(name) if method == "DELETE" else objects[name]

    def pages(self, path, fieldSelector="", labelSelector=""):
        with self.lock:
            node = fieldSelector.partition("spec.nodeName=")[2]
            pods = [pod for pod in self.pods.values() if node in ("", pod["spec"].get("nodeName"))]
            pods = [pod for pod in pods if not labelSelector or "daemon" in pod["metadata"].get("labels", {})]
            return {"nodes": list(self.nodes.values()), "pods": pods, "events": []}[path.rpartition("/")[2]]

    def text(self, path):
        return self.pods[path.split("/")[-2]]["log"]
