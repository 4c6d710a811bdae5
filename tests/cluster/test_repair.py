"""Repair and `drain` on the real kubelet and API server."""

import os
import time

import pytest

from hami_plugin.errors import ApiError
from hami_plugin.kube import eviction
from hami_plugin.kube.api import Api, node_path
from hami_plugin.model.pods import Pod
from hami_plugin.simulation.stage import wait_for
from tests.cluster import repairing
from tests.cluster.accounts import enforce_policies, rendered
from tests.cluster.node import PODS, sh
from tests.cluster.repairing import LEASES, lease_holders
from tests.cluster.test_admission import daemons_kubeconfig
from tests.support.pods import GPU, cards, gpu_pod, pod


def card_of(seen):
    return seen.env["NVIDIA_VISIBLE_DEVICES"]


@pytest.fixture(autouse=True)
def _no_leases(node):
    yield
    sh(
        "kubectl",
        "-n",
        "kube-system",
        "delete",
        "lease",
        "--ignore-not-found",
        *(f"hami-plugin-repair-{i}" for i in range(3)),
    )


def confined(node):
    """Applies the chart's rights and policies for `repair: reset`, and returns the daemon's kubeconfig."""
    node.apply(*(part for part in rendered("guarded", "repair=reset") if part["kind"].startswith("Role")))
    enforce_policies(node, "repair=reset")
    return daemons_kubeconfig(node)


def start_on_three_cards(node, *arguments):
    node.simulate("pcie")
    repairing.keep_cards(node, 3)
    node.start(None, "--scheduler=none", *arguments)
    node.wait_allocatable(GPU, 3)


def test_a_card_under_a_budget_is_emptied_reset_and_used_again_with_only_the_charts_rights(node):
    start_on_three_cards(node, "--repair=reset", f"--kubeconfig={confined(node)}")
    repairing.fail_a_card_under_a_budget(node, pod("web", {GPU: 1}), card_of)


def test_drain_waits_for_a_budget_and_moves_one_pod(node):
    start_on_three_cards(node)
    node.apply(repairing.deployment("web", pod("web", {GPU: 1}), 2), repairing.budget("web", 2))
    before = wait_for(lambda: len(found := repairing.running(node, card_of)) == 2 and found, "pods", 120, every=0.3)
    victim, index = min(before.items())
    drain = node.spawn("drain", "kubectl", "hami", "drain", node.name, str(index), "--timeout=90s")
    said = f"default/{victim}: waiting: The disruption budget web needs 2"
    wait_for(lambda: said in (node.folder / "drain.log").read_text(), "the budget", 60)
    sh("kubectl", "delete", "pdb", "web")
    assert drain.wait(90) == 0
    after = wait_for(lambda: len(found := repairing.running(node, card_of)) == 2 and found, "pods", 120, every=0.3)
    assert before.items() - after.items() == {(victim, index)} and index not in after.values()


def test_the_chart_lets_a_daemon_evict_and_take_leases_only_for_its_own_node(node):
    api = Api(str(confined(node)))
    here = Pod.parse(node.bind(pod("here", {})))
    elsewhere = Pod.parse(node.create(pod("elsewhere", {}, nodeName="node-2")))
    node.cleanups.callback(node.force_delete, "elsewhere")

    def refusal(method, path, body):
        try:
            api.request(method, path, body)
        except ApiError as error:
            return str(error)
        return ""

    def lease(name, holder):
        return {"metadata": {"name": name}, "spec": {"holderIdentity": holder}}

    def trial():
        path, body = eviction.request(elsewhere)
        return refusal("POST", f"{path}?dryRun=All", body)

    wait_for(lambda: "only the pods of its own node" in trial(), "the policy")
    assert not refusal("POST", *eviction.request(here))
    node.api.request("POST", *eviction.request(elsewhere))
    assert "only its repair Leases" in refusal("POST", LEASES, lease("some-leader", "node-1/nvidia"))
    assert "only its repair Leases" in refusal("POST", LEASES, lease("hami-plugin-repair-0", "node-2/nvidia"))
    node.api.request("POST", LEASES, lease("hami-plugin-repair-0", "node-2/nvidia"))
    assert "only its repair Leases" in refusal(
        "PATCH", f"{LEASES}/hami-plugin-repair-0", {"spec": {"holderIdentity": None}}
    )
    assert "forbidden" in refusal("PATCH", f"{LEASES}/kube-scheduler", {})


def test_the_chart_grants_nothing_for_repair_unless_it_is_switched_on(node):
    assert not any(word in str(rendered("a")) for word in ("eviction", "leases", "HAMI_PLUGIN_REPAIR"))
    text = str(rendered("a", "repair=evict", "repairLimit=5", namespace="gpu"))
    assert "hami-plugin-repair-4" in text and "hami-plugin-repair-5" not in text
    for name, value in (("", "evict"), ("_LIMIT", "5")):
        assert str({"name": f"HAMI_PLUGIN_REPAIR{name}", "value": value}) in text
    own_namespace = {"fieldRef": {"fieldPath": "metadata.namespace"}}
    assert str({"name": "HAMI_PLUGIN_REPAIR_NAMESPACE", "valueFrom": own_namespace}) in text


def test_an_eviction_spares_a_new_pod_of_the_same_name(node):
    earlier = Pod.parse(node.bind(pod("again", {})))
    node.force_delete("again")
    node.bind(pod("again", {}))
    with pytest.raises(ApiError) as refused:
        node.api.request("POST", *eviction.request(earlier))
    assert eviction.why_refused(refused.value) is None
    assert "deletionTimestamp" not in node.pod("again")["metadata"]


def test_ten_daemons_that_see_a_fault_at_once_stay_within_the_limit(node, scene):
    """Each has a Node, a stand-in kubelet and a simulated machine of its own. The test ends the evicted pods."""
    fleet = {f"gpu-{number}": scene("t4", f"gpu-{number}") for number in range(10)}
    node.cleanups.callback(node.api.request, "DELETE", f"{PODS}?gracePeriodSeconds=0")
    for name, member in fleet.items():
        node.api.request("POST", "/api/v1/nodes", {"metadata": {"name": name}})
        node.cleanups.callback(node.api.request, "DELETE", node_path(name))
        made = gpu_pod(name, (cards(member.machine)[0], 1000, 0), nodeName=name, tolerations=[{"operator": "Exists"}])
        node.create(made)
        node.api.request("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running"}})
        flags = "--repair=reset", "--repair-limit=2", "--vendors=nvidia", "--poll-interval=1", member.limiters
        member.start(f"--kubeconfig={os.environ['KUBECONFIG']}", *flags)
    for member in fleet.values():
        member.machine.set_fault("nvidia", 0, "ecc")

    def evicted():
        pods = node.api.request("GET", PODS)["items"]
        return sorted(pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"])

    def resets():
        return sum(repairing.hardware(member.machine, "resets").get(0, 0) for member in fleet.values())

    wait_for(lambda: all("Repair" in member.log or "PodEvicted" in member.log for member in fleet.values()), "all", 60)
    for done in range(0, 10, 2):
        wait_for(lambda: len(evicted()) >= 2, "the next two evictions", 90, every=0.2)
        time.sleep(2)
        emptied = evicted()
        assert len(emptied) == 2 and resets() == done
        assert sorted(lease_holders(node)) == [f"{name}/nvidia" for name in emptied]
        for name in emptied:
            node.force_delete(name)
    wait_for(lambda: resets() == 10 and not lease_holders(node), "the last repairs", 60, every=0.2)
