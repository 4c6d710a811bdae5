"""The chart's admission policies on a real API server, with callers that have only their own rights."""

import json
import os
import subprocess
import sys

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError
from hami_plugin.frontends.dra.waker import RETRY
from hami_plugin.kube.api import SLICES, Api, node_path
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.registry import all_schedulers
from tests.cluster.accounts import CHART, enforce_policies, kubeconfig, kubectl, rendered, service_account
from tests.cluster.node import PODS, sh
from tests.support.pods import CORE, GPU, NEURON, cards, container, gpu_pod, pod, privileged

ALLOCATED = "hami.io/vgpu-devices-allocated"
SLICE = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
SCHEDULERS_KEYS = """
    hami.io/vgpu-node hami.io/vgpu-time hami.io/bind-time hami.io/bind-phase hami.io/vgpu-mig-allocations
    huawei.com/Ascend910B3 predicate-time aws.amazon.com/predicate-node AWS_NEURON_IDS NEURON_ALLOC_TIME
    NEURON_RESOURCE_TYPE NEURON_ALLOCATED volcano.sh/vgpu-node volcano.sh/vgpu-time volcano.sh/bind-time
    volcano.sh/bind-phase
"""
USERS_KEYS = """
    hami.io/node-scheduler-policy hami.io/gpu-scheduler-policy hami.io/device-scoring-weights nvidia.com/use-gputype
    nvidia.com/nouse-gpuuuid nvidia.com/numa-bind nvidia.com/vgpu-mode hami.io/use-Ascend910B3-uuid
    hami.io/no-use-Ascend910B3-uuid huawei.com/vnpu-mode aws.amazon.com/use-neuron-uuid volcano.sh/vgpu-use-gpuuuid
    volcano.sh/vgpu-mode volcano.sh/vgpu-podgroup-policy example.com/predicate-time
"""


def submit(config, manifest, *flags):
    """Returns what kubectl says on standard error about a dry run, which is nothing if all is well."""
    return kubectl(config, "create", "--dry-run=server", "-f", "-", *flags, stdin=json.dumps(manifest)).stderr


def patch(config, target, change, *flags):
    return kubectl(config, "patch", target, "--type=merge", "-p", json.dumps(change), *flags).stderr


def annotate(config, target, annotations, *flags):
    return patch(config, target, {"metadata": {"annotations": annotations}}, *flags)


def daemons_kubeconfig(node):
    """Returns credentials as a pod of the DaemonSet has them: the token is bound to a pod on this node."""
    holder = pod("daemon", {}, nodeName=node.name, serviceAccountName="guarded")
    holder["metadata"]["namespace"] = "kube-system"
    node.apply(holder)
    return kubeconfig(node, "guarded", "--bound-object-kind=Pod", "--bound-object-name=daemon")


def clean_up(node, *flags):
    command = (sys.executable, "-m", "hami_plugin", "cleanup", *node.arguments()[:2], *flags)
    return sh(*command)


def test_a_tenant_with_every_right_in_a_namespace_cannot_forge_an_assignment(node):
    node.start("pcie")
    tenant = service_account(node, "tenant", {"*": "*"}, namespace="default")
    forged = gpu_pod("forged", (cards(node.machine)[0], 20000, 0), nodeName=node.name)
    assert submit(tenant, forged) == ""
    enforce_policies(node, "admission.trustedUsers={system:serviceaccount:kube-system:syncer}")
    assert "only the scheduler may set, change or remove the annotation hami.io/" in submit(tenant, forged)

    keys = [row for scheduler in all_schedulers(Flags()) for row in scheduler.vendor_keys.values()]
    read = {key.format(word="Ascend910B3") for row in keys for key in (row.allocated, row.to_allocate) if key}
    for key in [*read, *SCHEDULERS_KEYS.split()]:
        assert f"the annotation {key}." in submit(tenant, pod("p", {}, annotations={key: "x"}))
    assert submit(tenant, pod("p", {}, annotations=dict.fromkeys(USERS_KEYS.split(), "x"))) == ""
    assert kubectl(tenant, "run", "bare", "--image=none", "--dry-run=server").stderr == ""

    node.run(gpu_pod("honest", (cards(node.machine)[0], 3000, 0)))
    for change in ({ALLOCATED: "more"}, {ALLOCATED: None}, None):
        for flags in ((), ("--subresource=status",)):
            assert "only the scheduler" in annotate(tenant, "pod/honest", change, *flags)
    assert "the label" in patch(tenant, "pod/honest", {"metadata": {"labels": {"hami.io/vgpu-node": "other"}}})
    assert annotate(tenant, "pod/honest", {"note": "mine"}) == ""

    node.create(pod("waiting", {GPU: 1}, schedulerName="nobody"))
    metadata = {"name": "waiting", "annotations": {ALLOCATED: "more"}}
    binding = json.dumps({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": node.name}})
    for path in (f"{PODS}/waiting/binding", "/api/v1/namespaces/default/bindings"):
        assert "only the scheduler" in kubectl(tenant, "create", "--raw", path, "-f", "-", stdin=binding).stderr

    other_plugin = service_account(node, "other-plugin", {"nodes pods": "get patch"})
    assert annotate(other_plugin, "pod/honest", {"hami.io/dcu-devices-to-allocate": ";"}) == ""
    assert "only the scheduler" in annotate(other_plugin, "pod/waiting", {ALLOCATED: "more"})
    assert submit(service_account(node, "syncer", {"pods": "create"}), forged) == ""
    for controller in ("job-controller", "replicaset-controller"):  # which make the pods of a tenant's template
        caller = f"--as=system:serviceaccount:kube-system:{controller}"
        assert "only the scheduler" in submit(os.environ["KUBECONFIG"], forged, caller)


def test_the_daemon_and_the_clean_up_work_on_their_own_node_and_on_no_other(node):
    enforce_policies(node)
    enforce_policies(node, release="second")  # whose policies must leave this release's daemon alone
    config = daemons_kubeconfig(node)
    daemon = node.start("mixed", f"--kubeconfig={config}")
    node.run(gpu_pod("own", (cards(node.machine)[0], 3000, 0)))
    wait_for(lambda: node.pod_annotations("own")["hami.io/bind-phase"] == "success")
    node.machine.set_fault("neuron", 0, "ecc")
    wait_for(lambda: "Neuron" in json.dumps(node.get()["status"]["conditions"]), "the condition")
    wait_for(lambda: node.events("DeviceUnhealthy"))
    assert annotate(config, "pod/own", {RETRY: "1"}) == ""

    node.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}, "spec": {"unschedulable": True}})
    node.create(pod("elsewhere", {}, nodeName="node-2"))
    node.cleanups.callback(node.force_delete, "elsewhere")
    node.create(pod("waiting", {}, schedulerName="nobody"))
    for path in (node_path("node-2"), node_path("node-2") + "/status", f"{PODS}/elsewhere", f"{PODS}/waiting"):
        with pytest.raises(ApiError, match="on node-1 may change only"):
            Api(str(config)).request("PATCH", path, {"metadata": {"annotations": {"a": "b"}}})
    assert "a pod's spec" in kubectl(config, "set", "image", "pod/own", "main=other").stderr

    node.delete("own")
    daemon.stop()
    wait_for(lambda: not any(node.kubelet_allocatable().values()))
    assert "Removed hami.io/node-nvidia-register" in clean_up(node, f"--kubeconfig={config}")
    assert "Neuron" not in json.dumps(node.api.request("GET", node_path(node.name))["status"]["conditions"])
    assert "names no node" in annotate(kubeconfig(node, "guarded"), f"node/{node.name}", {"a": "b"})


def test_the_daemon_writes_its_own_nodes_slices_and_no_others(node):
    enforce_policies(node, "scheduler=dra")
    node.cleanups.callback(node.api.request, "DELETE", SLICES)
    config = daemons_kubeconfig(node)
    daemon = node.start("pcie", "--scheduler=dra", f"--kubeconfig={config}", ready=False)
    own = wait_for(lambda: node.api.request("GET", SLICES)["items"], "the slices")[0]
    assert kubectl(config, "replace", "-f", "-", stdin=json.dumps(own | SLICE)).stderr == ""
    assert kubectl(config, "delete", "resourceslice", own["metadata"]["name"], "--wait=false").stderr == ""
    daemon.stop()

    for place in ({"nodeName": "node-2"}, {"allNodes": True}):
        spec = {"driver": "example.com", "pool": {"name": "pool", "resourceSliceCount": 1}, **place}
        other = SLICE | {"metadata": {"name": place.popitem()[0].lower()}, "spec": spec}
        assert "may change only" in submit(config, other)
        node.api.request("POST", SLICES, other)
        assert "may change only" in kubectl(config, "replace", "-f", "-", stdin=json.dumps(other)).stderr
        assert "may change only" in kubectl(config, "delete", "resourceslice", other["metadata"]["name"]).stderr


def test_kubectl_warns_of_a_variable_that_carries_a_share(node):
    enforce_policies(node)
    admin = os.environ["KUBECONFIG"]

    def with_env(limits=None, **env):
        return pod("p", container(limits or {}, env=env))

    widening = """
        NVIDIA_VISIBLE_DEVICES CUDA_DEVICE_MEMORY_LIMIT_0 CUDA_DEVICE_SM_LIMIT CUDA_DEVICE_MEMORY_SHARED_CACHE
        CUDA_REDIRECT CUDA_DISABLE_CONTROL RECORD_KERNEL_INTERVAL ASCEND_VISIBLE_DEVICES ASCEND_VNPU_SPECS
        ASCEND_RUNTIME_OPTIONS NPU_MEM_QUOTA NPU_PRIORITY NPU_GLOBAL_SHM_PATH NPU_LOCAL_SHM_PATH NPU_TOKEN_SCALE
        NPU_AVG_ALPHA NPU_FIXED_SHARE_RATIO NEURON_RT_VISIBLE_CORES AMD_VISIBLE_DEVICES HSA_CU_MASK
        HIP_DEVICE_MEMORY_LIMIT_0
    """
    said = submit(admin, with_env({CORE: 1}, **dict.fromkeys(widening.split(), "7")))
    assert said.startswith("Warning:")
    assert f"remove {', '.join(widening.split())} from env" in said

    from_webhook = {"NVIDIA_VISIBLE_DEVICES": "none", "ASCEND_VISIBLE_DEVICES": "", "CUDA_TASK_PRIORITY": "1"}
    assert submit(admin, with_env(**from_webhook, GPU_CORE_UTILIZATION_POLICY="disable")) == ""
    assert submit(admin, with_env({NEURON: 1}, NEURON_RT_VISIBLE_CORES="0", CUDA_VISIBLE_DEVICES="0")) == ""
    assert submit(admin, privileged(with_env(NVIDIA_VISIBLE_DEVICES="all"))) == ""

    indirect = {"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    assert "NVIDIA_VISIBLE" in submit(admin, pod("p", {}, init=[container({}, "first") | {"env": [indirect]}]))
    node.run(pod("running", {}))
    debug = ("debug", "running", "--image=none", "--profile=baseline", "--env=NVIDIA_VISIBLE_DEVICES=all")
    assert "remove NVIDIA_VISIBLE_DEVICES" in kubectl(admin, *debug).stderr

    spec = with_env(GPU_CORE_UTILIZATION_POLICY="DISABLE")["spec"]
    job = {"template": {"spec": spec}}
    template = {"metadata": {"labels": {"a": "b"}}, "spec": spec | {"restartPolicy": "Always"}}
    for version, workload, content in (
        ("apps/v1", "Deployment", {"selector": {"matchLabels": {"a": "b"}}, "template": template}),
        ("batch/v1", "Job", job),
        ("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": {"spec": job}}),
    ):
        manifest = {"apiVersion": version, "kind": workload, "metadata": {"name": "w"}, "spec": content}
        assert "remove GPU_CORE_UTILIZATION_POLICY" in submit(admin, manifest)


def test_the_policies_are_on_without_values_have_their_own_names_and_can_be_switched_off(node):
    def policies(release, *values, **where):
        documents = rendered(release, *values, **where)
        return {document["metadata"]["name"] for document in documents if "Admission" in document["kind"]}

    assert rendered("a", "admission=null", "networkPolicy=null") == rendered("a")
    assert len(policies("a-b", namespace="c") | policies("a", namespace="b-c") | policies("a", namespace="c")) == 9
    for name in ("assignments", "confinement", "variables"):
        assert policies("a") - policies("a", f"admission.{name}=false") == {f"a.kube-system.{name}"}


def test_the_network_policy_admits_only_the_given_peers(node):
    def policy(*values):
        documents = rendered("a", "networkPolicy.enabled=true", *values)
        (found,) = [document for document in documents if document["kind"] == "NetworkPolicy"]
        assert submit(os.environ["KUBECONFIG"], found) == ""
        return found["spec"]

    assert "ingress" not in policy()
    assert policy("networkPolicy.from[0].ipBlock.cidr=10.0.0.0/24", "port=9000")["ingress"] == [
        {"ports": [{"protocol": "TCP", "port": 9000}], "from": [{"ipBlock": {"cidr": "10.0.0.0/24"}}]}
    ]
    command = ("helm", "template", CHART, "--set=networkPolicy.enabled=true,hostNetwork=true")
    assert "host's network" in subprocess.run(command, capture_output=True, text=True).stderr
