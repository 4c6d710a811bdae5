"""The ConfigMap of NVIDIA's plugin, as the real kubelet mounts it and takes its replicas."""

import json
from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia.plugin_config_map import LABEL
from tests.cluster.node import sh
from tests.support.pods import GPU, cards, pod


def sliced(replicas, **more):
    return json.dumps({"sharing": {"timeSlicing": {"resources": [{"name": GPU, "replicas": replicas}], **more}}})


def test_the_nodes_label_chooses_a_key_and_the_list_stays_within_the_kubelets_limit(node):
    def choose(key):
        sh("kubectl", "label", "--overwrite", "node", node.name, f"{LABEL}={key}")

    keys = {"small": sliced(3, renameByDefault=True), "per-mib": sliced(16384), "too-many": sliced(20000)}
    node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "slicing"}, "data": keys})
    holder = pod("holder", {}, volumes=[{"name": "configs", "configMap": {"name": "slicing"}}])
    holder["spec"]["containers"][0]["volumeMounts"] = [{"name": "configs", "mountPath": "/available-configs"}]
    node.run(holder)
    volumes = Path("/var/lib/kubelet/pods", node.pod("holder")["metadata"]["uid"], "volumes")
    choose("small")
    node.start("l4", "--scheduler=none", f"--config-file={volumes}/kubernetes.io~configmap/configs")
    node.wait_allocatable(f"{GPU}.shared", 12)
    assert node.events("ConfigInvalid") == []

    choose("per-mib")
    node.wait_allocatable(GPU, 4 * 16384, seconds=90)
    node.wait_allocatable(f"{GPU}.shared", 0)
    assert node.run(pod("gibibyte", {GPU: 1024})).env["NVIDIA_VISIBLE_DEVICES"].split(",")[0] in cards(node.machine)

    choose("too-many")
    assert "set replicas to at most" in wait_for(lambda: node.events("ConfigInvalid"))[0]
    assert node.undisturbed("gibibyte")
