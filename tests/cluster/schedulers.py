"""Puts the unmodified HAMi and Volcano schedulers on the real cluster, on loopback.

Each runs under a ServiceAccount with the rights that its own chart gives it, and our admission policies are in force.
"""

import base64
import contextlib
import os
import socket
import time

import yaml

from hami_plugin.kube.api import node_path, pod_path
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.ascend.config import DEFAULT_CHIPS
from hami_plugin.vendors.nvidia.config import DEFAULT_ALLOWLIST
from tests.cluster.accounts import enforce_policies, service_account
from tests.cluster.node import PODS, sh
from tests.support.pods import CORE, GPU, NEURON


def device_config(old_layout=False, soft=False):
    chips = [
        {
            "chipName": chip.name,
            "commonWord": chip.word,
            "resourceName": chip.resource,
            "resourceMemoryName": chip.memory_resource,
            "resourceCoreName": f"{chip.resource}-core",
            "memoryAllocatable": chip.memory_mib,
            "memoryCapacity": chip.memory_mib,
            "aiCore": chip.ai_cores,
            "templates": [{"name": each.name, "memory": each.memory_mib} for each in chip.templates],
        }
        for chip in DEFAULT_CHIPS
    ]
    nvidia = {
        "resourceCountName": GPU,
        "resourceMemoryName": "nvidia.com/gpumem",
        "resourceMemoryPercentageName": "nvidia.com/gpumem-percentage",
        "resourceCoreName": "nvidia.com/gpucores",
        "resourcePriorityName": "nvidia.com/priority",
        "defaultGPUNum": 1,
        "deviceSplitCount": 10,
        "deviceMemoryScaling": 1,
        "deviceCoreScaling": 1,
        "libCudaLogLevel": 1,
        "migProfileAllowlist": [
            {"models": [*models], "profiles": [*profiles]} for models, profiles in DEFAULT_ALLOWLIST
        ],
    }
    neuron = {"resourceCountName": NEURON, "resourceCoreName": CORE}
    vnpus = chips if old_layout else {"hamiVnpuCore": soft, "configs": chips}
    return {"nvidia": nvidia, "awsneuron": neuron, "vnpus": vnpus}


def _listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


class Scheduler:
    def __init__(self, node):
        self.node = node
        enforce_policies(node)

    def bound(self, name):
        """Touching the pod stands in for the events that would make a scheduler look at it again."""
        self.node.api.request(
            "PATCH", pod_path(f"default/{name}"), {"metadata": {"labels": {"look": str(time.time_ns())}}}
        )
        time.sleep(0.4)
        return self.node.pod(name)["spec"].get("nodeName")

    def place(self, pod):
        name = self.submit(pod)
        self.wait_bound(name)
        return name

    def wait_bound(self, name):
        wait_for(lambda: self.bound(name), f"the scheduler to bind {name}", 90)

    def run(self, pod):
        return self.node.seen(self.place(pod), pod["spec"]["containers"][0]["name"])

    def places(self, name):
        """Its verdict, with a few more looks in case it still counted a pod that had just gone."""

        def looked():
            found = self.node.pod(name)
            return found["spec"].get("nodeName") or found["status"].get("conditions")

        wait_for(looked, f"the scheduler to look at {name}", 60)
        return bool(self.node.pod(name)["spec"].get("nodeName")) or any(self.bound(name) for _ in range(4))

    def keeps_waiting(self, name):
        def turned_down():
            conditions = self.node.pod(name)["status"].get("conditions", ())
            return self.bound(name) or any(each.get("reason") == "Unschedulable" for each in conditions)

        wait_for(turned_down, f"the scheduler to look at {name}", 60)
        return not any(self.bound(name) for _ in range(8))


_HAMI_ROLES = ("system:kube-scheduler", "system:volume-scheduler")
_HAMI_RIGHTS = {
    "pods configmaps nodes": "get list watch patch",
    "pods/binding": "create",
    "events": "create get list",
    "resourcequotas": "get list watch",
}


class Hami(Scheduler):
    """Webhook, filter and bind, behind a real kube-scheduler."""

    def __init__(self, node, variable="HAMI_SCHEDULER", config=None):
        super().__init__(node)
        config, pki = config or device_config(), node.cluster_dir / "pki"
        kubeconfig = str(service_account(node, "hami-scheduler", _HAMI_RIGHTS, _HAMI_ROLES))
        node.spawn(
            "hami",
            os.environ[variable],
            *("--http_bind=127.0.0.1:9443", "--metrics-bind-address=127.0.0.1:9395", "--scheduler-name=hami-scheduler"),
            *(f"--cert_file={pki}/cert.pem", f"--key_file={pki}/key.pem", "--enable-ascend=true"),
            *("--kube-qps=200", "--kube-burst=200"),  # at its default it binds one pod in two seconds
            f"--device-config-file={node.write('hami.yaml', yaml.safe_dump(config))}",
            env={"KUBECONFIG": kubeconfig},
        )
        chips = config["vnpus"] if isinstance(config["vnpus"], list) else config["vnpus"]["configs"]
        sections = (config["nvidia"], config["awsneuron"], config.get("amd", {}), *chips)
        managed = [name for each in sections for key, name in each.items() if key.startswith("resource")]
        extender = {
            "urlPrefix": "https://127.0.0.1:9443",
            "enableHTTPS": True,
            "tlsConfig": {"caFile": f"{pki}/cert.pem"},
            "filterVerb": "filter",
            "bindVerb": "bind",
            "nodeCacheCapable": True,
            "weight": 1,
            "httpTimeout": "30s",
            "managedResources": [{"name": name, "ignoredByScheduler": True} for name in managed],
        }
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": kubeconfig},
            "leaderElection": {"leaderElect": False},
            "podMaxBackoffSeconds": 1,
            "profiles": [{"schedulerName": "hami-scheduler"}],
            "extenders": [extender],
        }
        node.spawn(
            "kube-scheduler", "kube-scheduler", f"--config={node.write('scheduler.yaml', settings)}", "--secure-port=0"
        )
        wait_for(lambda: _listening(9443), "HAMi's scheduler")
        webhook = {
            "name": "vgpu.hami.io",
            "admissionReviewVersions": ["v1beta1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": "https://127.0.0.1:9443/webhook",
                "caBundle": base64.b64encode((pki / "cert.pem").read_bytes()).decode(),
            },
            "objectSelector": {
                "matchExpressions": [{"key": "hami.io/webhook", "operator": "NotIn", "values": ["ignore"]}]
            },
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        node.apply(kind | {"metadata": {"name": "hami"}, "webhooks": [webhook]})
        time.sleep(1)  # the API server learns of webhooks through a watch

    def submit(self, pod):
        created = self.node.create(pod)
        assert created["spec"]["schedulerName"] == "hami-scheduler"
        return created["metadata"]["name"]

    def wait_until_read(self, handshake):
        """The scheduler asks again once it has read an answer."""
        wait_for(
            lambda: "Requesting" in self.node.annotations().get(handshake, ""), "the scheduler to read the node", 60
        )

    def add_node(self, name, capacity, instance_type):
        """One that exists only in the API, and takes no pods."""
        metadata = {"name": name, "labels": {"node.kubernetes.io/instance-type": instance_type}}
        status = {"capacity": capacity, "allocatable": capacity}
        self.node.api.request(
            "POST", "/api/v1/nodes", {"metadata": metadata, "spec": {"unschedulable": True}, "status": status}
        )
        self.node.cleanups.callback(self.node.api.request, "DELETE", node_path(name))


# Without its rights on jobs, leases and definitions, and its writes to kinds that these tests do not have.
_VOLCANO_RIGHTS = {
    "pods": "get list watch patch delete",
    "pods/status queues/status.scheduling.volcano.sh": "update",
    "pods/binding": "create",
    "nodes": "get list watch update patch",
    "events": "create list watch update patch",
    "configmaps queues.scheduling.volcano.sh": "get list watch create delete update",
    "podgroups.scheduling.volcano.sh persistentvolumes persistentvolumeclaims": "list watch update",
    "namespaces services replicationcontrollers daemonsets.apps replicasets.apps statefulsets.apps": "get list watch",
    "resourcequotas poddisruptionbudgets.policy priorityclasses.scheduling.k8s.io": "list watch",
    "storageclasses.storage.k8s.io csinodes.storage.k8s.io csidrivers.storage.k8s.io": "list watch",
    "csistoragecapacities.storage.k8s.io volumeattachments.storage.k8s.io": "list watch",
    "resourceclaims.resource.k8s.io resourceslices.resource.k8s.io": "get list watch",
    "deviceclasses.resource.k8s.io devicetaintrules.resource.k8s.io": "get list watch",
    "numatopologies.nodeinfo.volcano.sh hypernodes.topology.volcano.sh nodeshards.shard.volcano.sh": "get list watch",
}
_VOLCANO_KINDS = (
    ("scheduling", "v1beta1", "PodGroup", "podgroups", "Namespaced"),
    ("scheduling", "v1beta1", "Queue", "queues", "Cluster"),
    ("nodeinfo", "v1alpha1", "Numatopology", "numatopologies", "Cluster"),
    ("topology", "v1alpha1", "HyperNode", "hypernodes", "Cluster"),
    ("shard", "v1alpha1", "NodeShard", "nodeshards", "Cluster"),
)


def _definition(group, version, kind, plural, scope):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}.volcano.sh"},
        "spec": {
            "group": f"{group}.volcano.sh",
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [served | ({"subresources": {"status": {}}} if kind == "Queue" else {})],
        },
    }


class Volcano(Scheduler):
    """The scheduler alone. The tests do its controller's part: opening the queue, and a group for each pod."""

    GROUP = "/apis/scheduling.volcano.sh/v1beta1"
    GROUP_NAME = "scheduling.k8s.io/group-name"

    def __init__(self, node, period="1s", **deviceshare):
        super().__init__(node)
        sh("kubectl", "apply", "-f", "-", stdin=yaml.safe_dump_all(_definition(*kind) for kind in _VOLCANO_KINDS))
        sh("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        names = {"resourceCountName": "number", "resourceMemoryName": "memory", "resourceCoreName": "cores"}
        nvidia = {key: f"volcano.sh/vgpu-{name}" for key, name in names.items()} | {"gpuMemoryFactor": 1}
        data = {"device-config.yaml": yaml.safe_dump({"nvidia": nvidia, "vnpus": device_config()["vnpus"]})}
        metadata = {"name": "volcano-vgpu-device-config", "namespace": "kube-system"}
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
        plugins = [{"name": "gang"}, {"name": "predicates"}, {"name": "nodeorder"}]
        if deviceshare:
            plugins.append(
                {"name": "deviceshare", "arguments": {f"deviceshare.{k}": v for k, v in deviceshare.items()}}
            )
        settings = node.write(
            "volcano.conf", yaml.safe_dump({"actions": "enqueue, allocate, backfill", "tiers": [{"plugins": plugins}]})
        )
        # deviceshare takes only a pod's credentials, so the scheduler gets a /run of its own that holds them.
        kubeconfig = service_account(node, "volcano-scheduler", _VOLCANO_RIGHTS)
        token = yaml.safe_load(kubeconfig.read_text())["users"][0]["user"]["token"]
        account = "/run/secrets/kubernetes.io/serviceaccount"
        script = (
            f"mount -t tmpfs tmpfs /run; mkdir -p {account}; printf %s {token} >{account}/token; "
            f'cp {node.cluster_dir}/pki/cert.pem {account}/ca.crt; exec "$@"'
        )
        inside = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
        node.spawn(
            "volcano",
            *("unshare", "--mount", "sh", "-ec", script, "sh"),
            os.environ["VOLCANO_SCHEDULER"],
            *(f"--kubeconfig={kubeconfig}", f"--scheduler-conf={settings}", "--leader-elect=false"),
            *("--listen-address=127.0.0.1:8080", "--healthz-address=127.0.0.1:11251", "--cache-dumper=false"),
            f"--schedule-period={period}",
            env=inside | {"DEBUG_SOCKET_DIR": str(node.folder)},
        )
        wait_for(lambda: len(node.api.request("GET", f"{self.GROUP}/queues")["items"]) == 2, "Volcano's queues", 60)
        for queue in ("root", "default"):
            node.api.request("PATCH", f"{self.GROUP}/queues/{queue}/status", {"status": {"state": "Open"}})
        node.cleanups.callback(node.api.request, "DELETE", f"{self.GROUP}/namespaces/default/podgroups")
        # Volcano reads a node's devices only on a change that comes after its first session.
        time.sleep(4)
        node.annotate({"look": "again"})
        time.sleep(1)

    def _make_group(self, name):
        """Returns the annotation that puts a pod in it."""
        group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": name}}
        self.node.api.request(
            "POST", f"{self.GROUP}/namespaces/default/podgroups", group | {"spec": {"minMember": 1, "queue": "default"}}
        )
        return {self.GROUP_NAME: name}

    def submit(self, pod):
        name = pod["metadata"]["name"]
        pod["metadata"]["annotations"] |= self._make_group(name)
        self.node.create(pod | {"spec": pod["spec"] | {"schedulerName": "volcano"}})
        return name

    def group_others_pods(self):
        """For pods that the test does not submit itself."""
        for pod in self.node.api.request("GET", PODS)["items"]:
            name, annotations = pod["metadata"]["name"], pod["metadata"].get("annotations", {})
            if pod["spec"]["schedulerName"] == "volcano" and self.GROUP_NAME not in annotations:
                self.node.api.request("PATCH", f"{PODS}/{name}", {"metadata": {"annotations": self._make_group(name)}})
