"""What the read-only commands tell a tenant and a viewer, each with a real ServiceAccount."""

import contextlib
import os

from hami_plugin.errors import PluginError
from hami_plugin.simulation.stage import wait_for
from tests.cluster.accounts import kubectl, rendered, service_account
from tests.cluster.node import sh
from tests.support.claims import GPUS, claiming_pod, request
from tests.support.pods import GPU, pod

QUOTA = {
    "apiVersion": "v1",
    "kind": "ResourceQuota",
    "metadata": {"name": "no-cards"},
    "spec": {"hard": {f"requests.{GPU}": "0"}},
}
OVER_QUOTA = dict.fromkeys(("deployment", "job", "statefulset"), "QuotaExceeded")


def workload(kind):
    labels = {"app": kind.lower()}
    spec = pod("", {GPU: 1}, restartPolicy="Never" if kind == "Job" else "Always")["spec"]
    selector = {} if kind == "Job" else {"selector": {"matchLabels": labels}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": kind.lower()},
        "spec": {"template": {"metadata": {"labels": labels}, "spec": spec}, **selector},
    }


def make_trouble(dra):
    """Starts a daemon, one pod that runs, and pods and workloads that cannot."""
    node = dra.node
    daemon = dra.start("t4")
    node.apply(QUOTA)
    wait_for(lambda: "used" in sh("kubectl", "get", "resourcequota", "no-cards", "-o", "json"), "the quota", 60)
    node.apply(*map(workload, ("Deployment", "Job", "StatefulSet")))
    dra.run("runs", request(GPUS, memory="1Gi"))
    dra.submit("large", request(GPUS, memory="100Gi"))
    dra.submit("no-class", request("absent"))
    node.create(claiming_pod("no-claim"))
    assert dra.keeps_waiting("large") and dra.keeps_waiting("no-class")
    return daemon


def explained(cli, config, expected, *arguments):
    """Returns the answer of `why`, once the controllers have reported and it has the expected causes."""

    def ask():
        result = cli("why", "-o", "json", f"--kubeconfig={config}", *arguments)
        assert result.status < 2, result.err
        return result, {entry["name"]: entry["cause"] for entry in (*result.json["pods"], *result.json["workloads"])}

    with contextlib.suppress(PluginError):
        wait_for(lambda: ask()[1] == expected, "the causes", 60, every=0.5)
    result, causes = ask()
    assert causes == expected
    return result


def test_a_tenant_gets_what_their_namespace_shows_and_is_told_what_was_not_checked(dra, cli):
    make_trouble(dra)
    known = OVER_QUOTA | {"no-claim": "NoSuchClaim", "no-class": "NoSuchResource"}
    explained(cli, os.environ["KUBECONFIG"], known | {"large": "LargerThanAnyDevice"})

    config = service_account(dra.node, "tenant", {}, roles=["view"], namespace="default")
    wait_for(lambda: kubectl(config, "get", "pods").returncode == 0, "the binding")
    answer = explained(cli, config, known | {"large": "NotChecked"}).json
    large = answer["pods"][0]
    assert "cannot allocate all claims" in large["message"] and "nodes" in " ".join(large["not_checked"])
    assert {"nodes of the whole cluster", "deviceclasses"} <= set(answer["not_read"])

    running = cli("why", "runs", f"--kubeconfig={config}")
    assert (running.status, "not checked: the health of its devices" in running.out) == (0, True)
    for command in (("why", "-A"), ("why", "-n", "kube-system"), ("capacity",), ("inspect",)):
        refused = cli(*command, f"--kubeconfig={config}")
        assert (refused.status, refused.out, "forbidden" in refused.err) == (2, "", True), command


def test_the_charts_viewer_gets_the_administrators_answers_and_can_change_nothing(dra, cli):
    make_trouble(dra)
    config = service_account(dra.node, "reader", {})

    def bind(*values):
        subject = {"kind": "ServiceAccount", "name": "reader", "namespace": "kube-system"}
        values += tuple(f"viewer.subjects[0].{key}={value}" for key, value in subject.items())
        dra.node.apply(*(document for document in rendered("seen", *values) if "Role" in document["kind"]))

    def may(*request):
        return kubectl(config, "auth", "can-i", *request).returncode == 0

    assert not may("list", "nodes")
    bind()
    wait_for(lambda: may("list", "nodes"), "the binding")
    causes = {"no-claim": "NoSuchClaim", "no-class": "NoSuchResource", "large": "LargerThanAnyDevice"}
    answer = explained(cli, config, OVER_QUOTA | causes, "-A")
    assert (answer.json["not_read"], answer.err) == ([], "")
    for command in ("capacity", "inspect"):
        ours, theirs = (cli(command, f"--kubeconfig={path}") for path in (os.environ["KUBECONFIG"], config))
        assert (theirs.status, theirs.err, theirs.out) == (ours.status, "", ours.out)

    proxy = "get", "pods", "--subresource=proxy", "-n"
    forbidden = ("list", "secrets"), ("patch", "nodes"), ("create", "pods"), (*proxy, "kube-system")
    assert not [request for request in forbidden if may(*request)]
    bind("viewer.top=true")
    wait_for(lambda: may(*proxy, "kube-system"), "the right that top needs")
    assert not may(*proxy, "default")
