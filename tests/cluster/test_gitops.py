"""The chart as Argo CD and Kustomize use it, rendered without a cluster, and two releases side by side."""

import re
import shutil

import yaml

from hami_plugin.simulation.stage import wait_for
from tests.cluster.accounts import kubectl, rendered, service_account
from tests.cluster.images import ROOT, helm
from tests.cluster.node import sh

OWN_NODES = r"nodeSelector.hami-plugin\.io/enabled=other"


def annotate_node(node, account, node_of_token=None):
    """Returns the API server's objection to a dry run by a ServiceAccount, given as NAMESPACE:NAME."""
    extra = {"authentication.kubernetes.io/node-name": [node_of_token]} if node_of_token else {}
    config = yaml.safe_load(sh("kubectl", "config", "view", "--raw"))
    config["users"][0]["user"] |= {"as": f"system:serviceaccount:{account}", "as-user-extra": extra}
    path = node.write("impersonating.kubeconfig", config)
    return kubectl(path, "annotate", "node", node.name, "a=b", "--dry-run=server").stderr


def assert_confined(node, account):
    wait_for(lambda: "may change only" in annotate_node(node, account, "node-2"), f"the policy for {account}")
    assert annotate_node(node, account, node.name) == ""


def required_config(text):
    found = re.search(r'HAMI_PLUGIN_REQUIRE_CONFIG\s+value: "(.*)"', text)
    assert "kind: DaemonSet" in text
    return found[1] if found else ""


def test_config_is_required_unless_the_chart_has_seen_or_been_told_that_there_is_none(node):
    def seeing(*values):
        return required_config(helm("install", "default", *values, more=["--dry-run=server"]))

    def blind(*values):
        return required_config(helm("template", "default", *values))

    for scheduler in ("scheduler=dra", "scheduler=volcano"):
        assert (blind(scheduler), seeing(scheduler, "deviceClasses=false")) == ("device,node", "")
        assert blind(scheduler, "configMaps.device={}", "configMaps.node={}") == ""
    assert (blind("scheduler=none"), seeing("scheduler=none", "configMaps.node=mine")) == ("", "node")

    for name, key in (("volcano-vgpu-device-config", "device-config.yaml"), ("my-hami-device-plugin", "config.json")):
        metadata = {"name": name, "namespace": "kube-system"}
        node.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: "{}"}})
    assert (seeing("scheduler=volcano"), seeing("scheduler=dra", "deviceClasses=false")) == ("device", "device,node")


def test_rendered_releases_share_no_object_and_each_daemon_stays_confined(node):
    releases = ("ours", "kube-system"), ("ours", "default"), ("ours-repair", "kube-system")
    names = []
    for release, place in releases:
        documents = rendered(release, "repair=evict", namespace=place)
        assert not [document for document in documents if "helm.sh/hook" in str(document)]
        names += [(part["kind"], part["metadata"].get("namespace"), part["metadata"]["name"]) for part in documents]
        node.apply(*documents)
        assert sh("kubectl", "diff", "-f", "-", stdin=yaml.safe_dump_all(documents)) == ""
    assert len(names) == len(set(names))
    node.apply(*rendered("lax", "admission.confinement=false", "admission.assignments=false"))
    for release, place in releases:
        assert_confined(node, f"{place}:{release}")
    assert annotate_node(node, "kube-system:lax", "node-2") == ""
    assert "names no node" in annotate_node(node, "default:ours")


def test_helm_installs_one_name_in_two_namespaces_but_not_on_the_same_nodes(node):
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "default", check=False)
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system", check=False)
    assert "STATUS: deployed" in helm("install", "kube-system", "repair=reset")
    for overlapping in ((), ("nodeSelector.pool=dra",), ("nodeSelector=null",)):
        assert "kube-system/ours already runs hami-plugin" in helm("install", "default", *overlapping)
    assert "STATUS: deployed" in helm("install", "default", "repair=reset", OWN_NODES)
    assert "STATUS: deployed" in helm("upgrade", "default", "repair=reset", OWN_NODES, "fullnameOverride=renamed")

    (impostor, *_) = [part for part in rendered("tenant", namespace="default") if part["kind"] == "DaemonSet"]
    del impostor["spec"]["template"]["spec"]["containers"][0]["securityContext"]
    node.apply(impostor)
    assert "STATUS: deployed" in helm("upgrade", "kube-system")
    assert_confined(node, "kube-system:ours")
    sh("helm", "uninstall", "ours", "-n", "kube-system")
    assert_confined(node, "default:renamed")


def test_the_daemon_stays_confined_when_kustomize_moves_and_renames_it(node):
    shutil.copy(ROOT / "daemonset.yaml", node.folder)
    node.write("kustomization.yaml", {"resources": ["daemonset.yaml"], "namespace": "default", "namePrefix": "prod-"})
    node.apply(*yaml.safe_load_all(sh("kubectl", "kustomize", node.folder)))
    assert_confined(node, "default:prod-hami-plugin")
    service_account(node, "hami-plugin-deployer", {}, roles=["cluster-admin"])
    service_account(node, "hami-plugin-labeller", {"nodes": "get patch"})
    for other in ("deployer", "labeller"):
        wait_for(lambda other=other: annotate_node(node, f"kube-system:hami-plugin-{other}") == "", f"the {other}")
