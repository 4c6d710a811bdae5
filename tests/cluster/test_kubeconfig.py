"""The commands beside the real kubectl, under real RBAC."""

import json
import os
import subprocess

import pytest

from hami_plugin.kube.api import Api
from hami_plugin.simulation.stage import wait_for
from tests.support.clusters import write_kubeconfig

CORDON = "hami-plugin.io/cordon"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


@pytest.fixture
def config(node):
    """Writes a kubeconfig with the administrator's token, a relative path to the CA, and more keys for the user."""
    token = (node.cluster_dir / "pki/tokens.csv").read_text().partition(",")[0]
    cluster = {"certificate-authority": "../pki/cert.pem"}
    return lambda file, user, **more: write_kubeconfig(
        node.folder / file, "https://127.0.0.1:443", {"token": token, **user}, cluster, **more
    )


def kubectl(paths, *arguments):
    environment = os.environ | {"KUBECONFIG": ":".join(map(str, paths))}
    return subprocess.run(["kubectl", *arguments], env=environment, capture_output=True, text=True)


def test_the_api_server_sees_the_same_user_as_from_kubectl(node, config):
    everything = {"as": "ann", "as-uid": "7", "as-groups": ["dev", "ops"], "as-user-extra": {"acme.com/x": ["1", "2"]}}
    ann, bob = config("ann", everything, name="ann"), config("bob", {"as": "bob"}, name="bob")
    namesake = config("namesake", {"as": "zoë", "as-groups": ["other"]}, name="bob")
    empty, missing = node.write("empty", ""), node.folder / "missing"
    unset, choice = node.write("unset", "current-context: ''"), node.write("choice", "current-context: bob")
    for name, *paths in (
        ("ann", ann, bob),
        ("bob", bob, ann),
        ("bob", bob, namesake),
        ("zoë", namesake, bob),
        ("ann", missing, empty, "", unset, ann, bob, unset),
        ("bob", choice, ann, bob),
    ):
        theirs = json.loads(kubectl(paths, "auth", "whoami", "-o", "json").stdout)["status"]["userInfo"]
        api = Api(":".join(map(str, paths)))
        ours = api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", REVIEW)["status"]["userInfo"]
        assert (ours, ours["username"]) == (theirs, name)


def test_an_impersonated_tenant_can_cordon_no_more_than_with_kubectl(node, config):
    node.start("t4", "--scheduler=none")
    wait_for(lambda: "hami-plugin.io/devices" in node.annotations())
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "node-reader"}}
    role = {"kind": "ClusterRole", "rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]}
    binding = {
        "kind": "ClusterRoleBinding",
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "node-reader"},
        "subjects": [{"kind": "User", "name": "tenant"}],
    }
    node.apply(rbac | role, rbac | binding)
    tenant, admin = config("tenant", {"as": "tenant"}, name="tenant"), config("admin", {}, name="admin")
    wait_for(lambda: kubectl([tenant], "get", "node", node.name).returncode == 0)
    for paths, allowed in (([tenant], False), ([tenant, admin], False), ([admin, tenant], True)):
        theirs = kubectl(paths, "annotate", "node", node.name, "a=b", "--dry-run=server")
        ours = kubectl(paths, "hami", "cordon", node.name, "0")
        assert (theirs.returncode == 0, ours.returncode == 0, CORDON in node.annotations()) == (allowed,) * 3
        assert allowed or all('"tenant" cannot patch' in done.stderr for done in (theirs, ours))
    assert kubectl([admin], "hami", "uncordon", node.name, "0").returncode == 0
