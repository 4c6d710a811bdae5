"""ServiceAccounts with no more than their own rights, and the chart's admission policies."""

import os
import subprocess
from pathlib import Path

import yaml

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import sh

CHART = Path(__file__).parents[2] / "charts/hami-plugin"
RBAC = "rbac.authorization.k8s.io"


def rendered(release, *values, namespace="kube-system", chart=CHART):
    text = sh("helm", "template", release, chart, "-n", namespace, *(f"--set={value}" for value in values))
    return [document for document in yaml.safe_load_all(text) if document]


def kubeconfig(node, account, *token_flags):
    """Writes a kubeconfig for a ServiceAccount of kube-system, and returns its path."""
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    token = sh("kubectl", "-n", "kube-system", "create", "token", account, "--duration=2h", *token_flags).strip()
    config["users"][0]["user"] = {"token": token}
    return node.write(f"{account}.kubeconfig", config)


def service_account(node, name, rights, roles=(), namespace=None):
    """Makes an account and returns its kubeconfig. `rights` maps "resource.group ..." to "verb ...".

    With `namespace`, the rights hold only there.
    """
    rules = [
        {"apiGroups": [resource.partition(".")[2]], "resources": [resource.partition(".")[0]], "verbs": verbs.split()}
        for resources, verbs in rights.items()
        for resource in resources.split()
    ]
    account = {"name": name, "namespace": "kube-system"}
    bindings = [
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": "RoleBinding" if namespace else "ClusterRoleBinding",
            "metadata": {"name": f"{name}-{role}", "namespace": namespace},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", **account}],
        }
        for role in (name, *roles)
    ]
    role = {"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}
    node.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}, role, *bindings)
    return kubeconfig(node, name)


def kubectl(config, *arguments, stdin=None):
    """Runs kubectl with a kubeconfig, and returns the finished process."""
    command = ("kubectl", f"--kubeconfig={config}", *arguments)
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


def enforce_policies(node, *values, release="guarded"):
    """Applies the chart's policies and RBAC without its DaemonSets, and waits until the policies are in force."""
    wanted = ("ServiceAccount", "ClusterRole", "ValidatingAdmissionPolicy")
    node.apply(*(document for document in rendered(release, *values) if document["kind"].startswith(wanted)))
    # The API server loads policies through a watch. The warning is the last that the chart renders.
    trial = ("run", "trial", "--image=none", "--env=CUDA_REDIRECT=x", "--dry-run=server")
    wait_for(lambda: f"{release}.kube-system" in kubectl(os.environ["KUBECONFIG"], *trial).stderr, "the policies")
