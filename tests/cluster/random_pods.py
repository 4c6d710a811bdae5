"""A fleet of mixed Nodes that exist only in the API, and random pods for it."""

import json
import threading
from datetime import UTC, datetime

from hami_plugin.diagnostics.constraints import REQUIRED
from hami_plugin.kube.api import node_path
from hami_plugin.schedulers.registers import Registered, encode_json, encode_volcano
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, CORE, GPU, NEURON, VGPU, VGPU_CORES, VGPU_MEMORY, container, pod

RENAMED = "example.com/v100"
NAMES = {
    "hami": (GPU, "nvidia.com/gpumem", "nvidia.com/gpucores"),
    "volcano": (VGPU, VGPU_MEMORY, VGPU_CORES),
    "none": (GPU, None, None),
}
CHIP_NAMES = (B3, f"{B3}-memory", f"{B3}-core")
SOFT = {"huawei.com/vnpu-mode": "hami-core"}
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_PROFILES = [
    {"name": name, "memoryMB": memory, "core": core, "sliceCount": slices}
    | {"placements": [{"start": start, "size": size} for start in starts]}
    for name, memory, core, slices, size, starts in (
        ("1g.5gb", 4864, 14, 1, 1, range(7)),
        ("2g.10gb", 9984, 28, 2, 2, (0, 2, 4)),
        ("3g.20gb", 20096, 42, 3, 4, (0, 4)),
        ("7g.40gb", 40320, 100, 7, 8, (0,)),
    )
]
_MEMORY = {"T4": 15360, "A10": 23028, "A100": 40960}
# For each node: its pool, its spec, and its cards as a model with a number of shares or a state.
_GPU_NODES = {
    "mixed": ("train", {}, [("A100", 1), ("A100", 4), ("A10", 10), ("A100", "mig"), ("T4", "renamed")]),
    "small": ("serve", {}, [("T4", 2), ("T4", 3), ("T4", "faulty")]),
    "large": ("train", {"taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}]}, [("A100", 4)] * 4),
    "partitioned": (
        "serve",
        {"taints": [{"key": "spot", "effect": "PreferNoSchedule"}]},
        [("A100", "mig"), ("A10", 2)],
    ),
    "cordoned": ("serve", {"unschedulable": True}, [("A10", 4), ("A10", 4)]),
}


def _gpu_annotations(scheduler, name, cards):
    """Returns a node's annotations and extended resources, as the daemon publishes them."""
    listed, described, renamed = [], [], 0
    for index, (model, state) in enumerate(cards):
        shares = {"mig": 7, "faulty": 2, "renamed": 1}.get(state, state)
        card = {"id": f"GPU-{name}-{index}", "index": index, "count": shares, "memory": _MEMORY[model], "cores": 100}
        summary = card | {"vendor": "nvidia", "model": model, "fault": "XID 79" if state == "faulty" else ""}
        if state == "renamed":
            described.append(summary | {"resource": RENAMED, "reserved_as": RENAMED, "mode": "whole"})
            renamed += 1
            continue
        described.append(summary | ({"resource": GPU} if scheduler == "none" else {}))
        is_mig = state == "mig" and scheduler == "hami"
        listed.append(
            Registered(
                **card | ({"count": 0} if state == "faulty" and scheduler == "volcano" else {}),
                type=f"NVIDIA-{model}",
                healthy=state != "faulty",
                numa=index // 2,
                mode="mig" if is_mig else "whole" if state == 1 and scheduler == "hami" else "hami-core",
                profiles=_PROFILES if is_mig else [],
            )
        )
    sound = [card for card in listed if card.healthy]
    resources = {NAMES[scheduler][0]: sum(card.count for card in sound)} | ({RENAMED: renamed} if renamed else {})
    annotations = {"hami-plugin.io/devices": json.dumps(described)}
    if scheduler == "hami":
        annotations["hami.io/node-nvidia-register"] = encode_json(listed)
    elif scheduler == "volcano":
        annotations["volcano.sh/node-vgpu-register"] = encode_volcano(listed)
        resources |= {VGPU_MEMORY: sum(card.memory for card in sound), VGPU_CORES: 100 * len(sound)}
    return annotations, resources


def _chip_annotations(name, soft):
    chips = [
        Registered(f"{name}-{i}", 4, 65536, 100 if soft else 20, "Ascend910B3", True, i, custom={"NetworkID": 0})
        for i in range(2)
    ]
    return {"hami.io/node-register-Ascend910B3": encode_json(chips), "hami-vnpu-core": str(soft).lower()}, {B3: 8}


def _node(name, pool, spec, annotations, resources, generation):
    amounts = {"cpu": "8", "memory": "32Gi", "pods": "7"} | {key: str(amount) for key, amount in resources.items()}
    labels = {"pool": pool, "generation": str(generation), "kubernetes.io/hostname": name}
    return {
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": spec,
        "status": {"capacity": amounts, "allocatable": amounts, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def fleet(scheduler):
    nodes = [
        (name, pool, spec, *_gpu_annotations(scheduler, name, cards))
        for name, (pool, spec, cards) in _GPU_NODES.items()
    ]
    if scheduler == "none":
        nodes.append(("other-plugin", "train", {}, {}, {GPU: 2}))
    else:
        nodes.append(("templates", "train", {}, *_chip_annotations("templates", soft=False)))
        nodes.append(("soft", "serve", {}, *_chip_annotations("soft", soft=True)))
    if scheduler != "volcano":
        nodes.append(("neuron", "train", {}, {}, {NEURON: 4, CORE: 8}))
    made = [_node(*entry, generation) for generation, entry in enumerate(nodes)]
    made[-1]["metadata"]["labels"]["node.kubernetes.io/instance-type"] = "inf2.24xlarge"
    return made


def _renewal():
    return {"spec": {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}}


def install(real, nodes):
    """Creates the Nodes, and renews their Leases as kubelets would, so that they stay ready."""
    names = [node["metadata"]["name"] for node in nodes]
    for name, node in zip(names, nodes, strict=True):
        real.api.request("POST", "/api/v1/nodes", node)
        real.cleanups.callback(real.api.request, "DELETE", node_path(name))
        real.api.request("POST", _LEASES, {"metadata": {"name": name}} | _renewal())
        real.cleanups.callback(real.api.request, "DELETE", f"{_LEASES}/{name}")
    done = threading.Event()

    def renew():
        while not done.wait(8):
            for name in names:
                real.api.request("PATCH", f"{_LEASES}/{name}", _renewal(), timeout=30)

    thread = threading.Thread(target=renew)
    thread.start()
    real.cleanups.callback(lambda: (done.set(), thread.join()))

    def settled():
        specs = {node["metadata"]["name"]: node["spec"] for node in real.api.request("GET", "/api/v1/nodes")["items"]}
        return all("not-ready" not in json.dumps(specs[name]) for name in names)

    wait_for(settled, "the nodes to be ready", 60)


class RandomPods:
    """Makes pods whose requests, annotations and constraints are chosen by chance."""

    def __init__(self, scheduler, chance):
        self.scheduler = scheduler
        self.chance = chance

    def _happens(self, percent):
        return self.chance.random() * 100 < percent

    def _gpu_limits(self):
        count, memory, cores = NAMES[self.scheduler]
        limits = {count: self.chance.choice((1, 1, 1, 1, 2, 2, 3, 5))}
        if not memory:
            return {count: self.chance.choice((1, 1, 2, 2, 3, 5, 9, 23))}
        if self.scheduler == "hami" and self._happens(10):
            limits[f"{memory}-percentage"] = self.chance.choice((10, 25, 50, 100))
        elif self._happens(88):
            limits[memory] = self.chance.randrange(500, self.chance.choice((6000, 12000, 24000, 45000)))
        return limits | ({cores: self.chance.choice((10, 20, 30, 50, 100))} if self._happens(40) else {})

    def _chip_limits(self, soft):
        count, memory, cores = CHIP_NAMES
        limits = {count: self.chance.choice((1, 1, 1, 2))}
        limits |= {memory: self.chance.randrange(1000, 65537)} if self._happens(80) else {}
        return limits | ({cores: self.chance.choice((20, 60))} if self._happens(50 if soft else 8) else {})

    def _gpu_annotations(self):
        ids = [f"GPU-{name}-{i}" for name, (_, _, cards) in _GPU_NODES.items() for i in range(len(cards))]
        prefix = "volcano.sh/vgpu-" if self.scheduler == "volcano" else "nvidia.com/"
        options = {
            "nvidia.com/use-gputype": self.chance.choice(("A100", "T4,A10", "H100")),
            "nvidia.com/nouse-gputype": self.chance.choice(("A100", "T4")),
            f"{prefix}use-gpuuuid": ",".join(self.chance.sample(ids, 5)),
            f"{prefix}nouse-gpuuuid": ",".join(self.chance.sample(ids, 8)),
        }
        if self.scheduler == "hami":
            options["nvidia.com/vgpu-mode"] = self.chance.choice(("mig", "hami-core", "whole"))
            options["nvidia.com/numa-bind"] = "true"
        return {key: value for key, value in options.items() if self._happens(5)}

    def _devices(self):
        """Returns a function that makes one container's limits, and the pod's annotations."""
        kind = self.chance.choices(("gpu", "chip", "neuron", "renamed", "unknown"), (72, 14, 6, 5, 3))[0]
        if kind == "chip" and self.scheduler != "none":
            soft = self._happens(40)
            return lambda: self._chip_limits(soft), dict(SOFT) if soft else {}
        if kind == "neuron" and self.scheduler != "volcano":
            return lambda: self.chance.choice(({NEURON: 1}, {NEURON: 2}, {NEURON: 3}, {CORE: 1}, {CORE: 2})), {}
        if kind == "renamed":
            return lambda: {RENAMED: 1}, {}
        if kind == "unknown":
            return lambda: self._gpu_limits() | {"nvidia.com/gpu.memory": 8000}, {}
        return self._gpu_limits, self._gpu_annotations()

    def _term(self):
        key, operator, values = self.chance.choice(
            (
                ("pool", "In", [self.chance.choice(("train", "serve", "other"))]),
                ("pool", "NotIn", ["train"]),
                ("generation", self.chance.choice(("Gt", "Lt")), [str(self.chance.randrange(5))]),
                ("zone", self.chance.choice(("Exists", "DoesNotExist")), []),
            )
        )
        return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}

    def _constraints(self):
        spec = {"tolerations": []}
        if self._happens(20):
            spec["nodeSelector"] = {"pool": self.chance.choice(("train", "serve"))}
        if self._happens(25):
            terms = [self._term() for _ in range(self.chance.choice((1, 1, 2)))]
            spec["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
        elif self._happens(4):
            term = {"labelSelector": {"matchLabels": {"app": "apart"}}, "topologyKey": "pool"}
            spec["affinity"] = {"podAntiAffinity": {REQUIRED: [term]}}
        if self._happens(40):
            spec["tolerations"].append({"key": "team", "value": self.chance.choice("aab"), "effect": "NoSchedule"})
        if self._happens(8):
            spec["tolerations"].append({"key": "node.kubernetes.io/unschedulable", "operator": "Exists"})
        return spec

    def pod(self, name):
        limits, annotations = self._devices()
        containers = [container(limits(), f"c{i}") for i in range(self.chance.choices((1, 2, 3), (80, 15, 5))[0])]
        init = [container(limits(), "init", sidecar=self._happens(25))] if self._happens(10) else []
        requests = {"cpu": self.chance.choice(("100m", "500m", "1", "3", "6"))}
        containers[0]["resources"]["requests"] = requests | {
            "memory": self.chance.choice(("1Gi", "2Gi", "6Gi", "24Gi"))
        }
        if self._happens(6):
            containers[0]["ports"] = [{"containerPort": 8080, "hostPort": 8080}]
        if self.scheduler == "hami" and self._happens(20):
            policies = ("mutex", "mutex", "binpack", "topology-aware", "spread,mutex")
            annotations["hami.io/gpu-scheduler-policy"] = self.chance.choice(policies)
        made = pod(name, *containers, init=init, annotations=annotations, **self._constraints())
        made["metadata"]["labels"] = {"app": "apart"} if "podAntiAffinity" in made["spec"].get("affinity", {}) else {}
        return made
