"""A ConfigMap that the real kubelet mounts, empties and fills again."""

import itertools
import json
from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import sh
from tests.support.pods import GPU, pod

HIDE = json.dumps({"nodeconfig": [{"name": "node-1", "filterdevices": {"index": [0]}}]})


def test_a_hidden_card_stays_hidden_when_its_config_map_is_deleted(node):
    def write(data):
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cards"}, "data": data})

    def wait_for_keys(*keys):
        def mounted():
            # A change to the pod makes the kubelet refresh its volumes at once.
            sh("kubectl", "annotate", "--overwrite", "pod/holder", f"sync={next(syncs)}")
            return {path.name for path in folder.iterdir() if not path.name.startswith("..")} == set(keys)

        wait_for(mounted, f"the keys {keys}", 120)

    syncs = itertools.count()
    write({"config.json": HIDE})
    holder = pod("holder", {}, volumes=[{"name": "cards", "configMap": {"name": "cards", "optional": True}}])
    holder["spec"]["containers"][0]["volumeMounts"] = [{"name": "cards", "mountPath": "/config"}]
    node.run(holder)
    folder = Path(
        f"/var/lib/kubelet/pods/{node.pod('holder')['metadata']['uid']}/volumes/kubernetes.io~configmap/cards"
    )
    arguments = "--scheduler=none", f"--node-config-file={folder}"
    daemon = node.start("pcie", *arguments)
    node.wait_allocatable(GPU, 7)

    sh("kubectl", "delete", "configmap", "cards")
    wait_for_keys()
    assert "write {}" in wait_for(lambda: node.events("ConfigWarning"))[0]
    assert node.kubelet_allocatable()[GPU] == 7
    daemon.stop()
    wait_for(lambda: not node.kubelet_allocatable()[GPU])
    node.start(None, *arguments)
    assert wait_for(lambda: node.kubelet_allocatable()[GPU]) == 7

    write({"config.yaml": HIDE.replace("[0]", "[0, 1]")})
    wait_for_keys("config.yaml")
    node.wait_allocatable(GPU, 6)
    write({"config.yaml": "{}"})
    wait_for_keys("config.yaml")
    node.wait_allocatable(GPU, 8, seconds=120)
