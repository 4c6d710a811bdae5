"""Moving the real node between the device plugin and DRA, by hand and through the chart as the manual says."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import yaml

from hami_plugin.kube.api import pod_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import canary_image
from tests.cluster.dra.driving import EXAMPLES
from tests.cluster.images import ROOT, SYSTEM, helm, import_image
from tests.cluster.node import CLAIMS, HOST_PROGRAMS, PODS, sh
from tests.cluster.schedulers import Hami, device_config
from tests.frontends.dra.test_node import other_driver
from tests.support.claims import GPUS, NEURONS, claim, claiming_pod, request, user
from tests.support.pods import GPU, cards, container, gpu_pod, pod

REGISTER = "hami.io/node-nvidia-register"
REGISTRY = Path("/var/lib/kubelet/plugins_registry")


def wait_unready(daemon, reason):
    wait_for(lambda: reason in daemon.get("/readyz")[1], reason, 60)


def test_only_a_pod_that_a_plugin_served_keeps_the_cards_from_dra(dra):
    node = dra.node
    node.simulate("t4+inf2.24xlarge")
    dra.start(None, "--vendors=neuron")
    assert "NVIDIA_VISIBLE_DEVICES" not in node.run(pod("stray", {GPU: 1})).env
    gpus = dra.start(None, "--vendors=nvidia")
    assert "hami-gpu-0" in dra.published()
    gpus.stop()
    node.delete("stray")
    sh("kubectl", "delete", "deviceclass", GPUS)  # as the chart does outside DRA

    plugin = node.start(None, "--vendors=nvidia", "--scheduler=none")
    node.wait_allocatable(GPU, 1)
    node.api.request("POST", CLAIMS, claim("both", request(NEURONS)))
    both = claiming_pod("both")
    both["spec"]["containers"].append(container({GPU: 1}, "worker"))
    node.create(both)
    assert node.seen("both", "worker").env["NVIDIA_VISIBLE_DEVICES"] == cards(node.machine)[0]
    plugin.stop()
    node.wait_allocatable(GPU, 0)
    sh("kubectl", "apply", "-f", EXAMPLES / "classes.yaml")
    wait_unready(dra.start(None, "--vendors=nvidia", ready=False), "default/both hold")
    assert "hami-gpu-0" not in dra.published()
    node.delete("both")
    assert dra.run("next", request(GPUS)).env["HAMI_PLUGIN_DEVICES"] == cards(node.machine)[0]

    # The kubelet forgets the plugin after five minutes, or with its checkpoint.
    node.restart_kubelet(lose_checkpoint=True)
    wait_for(lambda: GPU not in node.get()["status"]["capacity"], "the plugin's resource to go")
    node.delete("next")
    node.create(pod("plain", {GPU: 1}))
    assert node.seen("plain").env["HAMI_PLUGIN_DEVICES"] == cards(node.machine)[0]


def test_after_a_move_back_pods_with_served_and_refused_claims_end_and_the_cards_return(dra):
    node = dra.node
    uses_dra = dra.start("pcie")
    dra.run("served", request(GPUS))
    for name in ("one", "two"):
        node.api.request("POST", CLAIMS, claim(name, request(GPUS)))
    node.create(claiming_pod("refused", user("one", "two")))
    wait_for(lambda: node.events("FailedPrepareDynamicResources"), "the refusal")
    uses_dra.stop(kill=True)
    plugin = node.start(None, "--scheduler=none", ready=False)
    wait_unready(plugin, "DRA claims such as default/")
    wait_for(lambda: not dra.published(), "the slices to go", 20)
    assert (node.undisturbed("served"), node.allocatable(GPU)) == (True, 0)
    node.delete("served")
    node.delete("refused")
    node.wait_allocatable(GPU, 8)
    wait_for(lambda: not list(REGISTRY.iterdir()), "the socket to close")
    assert node.run(pod("p", {GPU: 1})).env["NVIDIA_VISIBLE_DEVICES"] in cards(node.machine)


def test_a_claim_that_must_be_prepared_again_after_a_move_back_gets_the_reason(dra):
    node = dra.node
    uses_dra = dra.start("t4")
    dra.run("p", request(GPUS), spec={"restartPolicy": "Always"})
    uses_dra.stop()
    node.start(None, "--scheduler=none", ready=False)
    node.restart_kubelet(reboot=True)

    def told():
        node.api.request("PATCH", pod_path("default/p"), {"metadata": {"annotations": {"look": os.urandom(4).hex()}}})
        return any("delete the pod" in message for message in node.events("FailedPrepareDynamicResources"))

    wait_for(told, "the reason", 90, every=2)
    node.delete("p")
    node.wait_allocatable(GPU, 1)


def test_yielding_to_a_dra_driver_leaves_running_pods_alone_across_a_kubelet_restart(dra):
    node = dra.node
    node.start("pcie", "--scheduler=none")
    node.wait_allocatable(GPU, 8)
    node.run(pod("running", {GPU: 1}))
    with other_driver(REGISTRY / "cards.sock", "gpu.nvidia.com"):
        node.wait_allocatable(GPU, 1)
        node.restart_kubelet()
        wait_for(lambda: node.kubelet_allocatable()[GPU] == 1, "the held card to be listed again")
        assert "nvidia.com/gpu" in node.refusal(pod("late", {GPU: 1}))
    node.wait_allocatable(GPU, 8)
    assert node.undisturbed("running")


@pytest.mark.parametrize("earlier", ["hami", "volcano", "none"])
def test_under_dra_the_chart_mounts_every_config_map_that_it_did_before(node, earlier):
    def mounted(scheduler):
        return set(re.findall(r"configMap: \{name: ([a-z-]+)", helm("template", "any", f"scheduler={scheduler}")))

    assert set() < mounted(earlier) <= mounted("dra")


def test_the_manuals_move_to_dra_and_back_keeps_a_hidden_card_hidden(host):
    node = host
    node.simulate("pcie").install(HOST_PROGRAMS)
    hidden, *offered = cards(node.machine)
    config = device_config()
    config["nvidia"]["deviceSplitCount"] = 4
    hiding = {"nodeconfig": [{"name": node.name, "filterdevices": {"index": [0]}}]}
    for name, data in (
        ("vgpu-hami-scheduler-device", {"device-config.yaml": yaml.safe_dump(config)}),
        ("vgpu-hami-device-plugin", {"config.json": json.dumps(hiding)}),
    ):
        metadata = {"name": name, "namespace": "kube-system"}
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    sh("kubectl", "delete", "deviceclasses", "--all")  # those of other tests, which Helm would not take over
    values = ("image.repository=localhost/hami-plugin", "image.tag=test", "hostNetwork=true", "vendors={nvidia}")
    limiter = {"k8s-vgpu/lib/nvidia/libvgpu.so": node.machine.folder / "limiters/libvgpu.so"}
    image = canary_image(node)
    values += (f"limiters.nvidia.image={import_image(node, 'localhost/limiter:moving', limiter)}",)
    chart = ROOT / "charts/hami-plugin"
    sh("helm", "install", "hami-plugin", chart, "-n", "kube-system", *(f"--set={value}" for value in values))
    node.cleanups.callback(sh, "helm", "uninstall", "hami-plugin", "-n", "kube-system")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true", "gpu=on")
    sh(*SYSTEM, "rollout", "status", "daemonset/hami-plugin", "--timeout=180s")
    node.wait_allocatable(GPU, 28)
    hami = Hami(node, config=config) if os.environ.get("HAMI_SCHEDULER") else None
    watches = [
        node.spawn(kind, "kubectl", "get", kind, "--watch", "-o", "json") for kind in ("nodes", "resourceslices")
    ]

    def controlled(manifest):
        """A drain evicts only pods that have a controller."""
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.get()["metadata"]["uid"]}
        manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        return manifest

    def follow_the_manual(scheduler):
        section = (ROOT / "docs/schedulers/dra.md").read_text().partition("## Moving a node to it, and back")[2]
        for line in re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines():
            if "hami verify" in line:
                if scheduler == "hami" and not hami:
                    continue
                line += f" --host-network --image={image}"  # the cluster has no pod network and no registry
            line = line.replace("scheduler=dra", f"scheduler={scheduler}")
            sh("timeout", "240", "sh", "-ec", f"cd {shlex.quote(str(ROOT))}; NODE={node.name}; {line}")
        assert not node.api.request("GET", PODS)["items"]

    def slices():
        items = json.loads(sh("kubectl", "get", "resourceslices", "-o", "json"))["items"]
        return [device for item in items for device in item["spec"]["devices"] if "padding" not in device["name"]]

    if hami:
        hami.run(controlled(pod("before", {GPU: 1})))
    else:
        node.run(controlled(gpu_pod("before", (offered[0], 3000, 30))))
    follow_the_manual("dra")
    assert sorted(device["attributes"]["uuid"]["string"] for device in slices()) == sorted(offered)
    assert {device["capacity"]["shares"]["value"] for device in slices()} == {"4"}
    assert REGISTER not in node.annotations()
    if hami:
        assert hami.keeps_waiting(hami.submit(pod("for-hami", {GPU: 1})))
        node.delete("for-hami")
    node.api.request("POST", CLAIMS, claim("all", request(GPUS, count=7)))
    node.create(controlled(claiming_pod("all")))
    assert sorted(node.seen("all").env["HAMI_PLUGIN_DEVICES"].split(",")) == sorted(offered)

    follow_the_manual("hami")
    node.wait_allocatable(GPU, 28)
    assert [device["id"] for device in node.registered(REGISTER)] == offered
    wait_for(lambda: not slices(), "the slices to go")

    assert all(watch.poll() is None for watch in watches)
    registers = [line for line in (node.folder / "nodes.log").read_text().splitlines() if f'"{REGISTER}"' in line]
    for history in ("".join(registers), (node.folder / "resourceslices.log").read_text()):
        assert offered[0] in history and hidden not in history
