"""A card that fails under a Deployment with a PodDisruptionBudget, for either front end."""

import time

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import PODS, sh
from tests.support.pods import cards

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"


def hardware(machine, key):
    return {index: gpu[key] for index, gpu in enumerate(machine.read()["nvidia"]["devices"]) if gpu.get(key)}


def lease_holders(node):
    leases = [lease for lease in node.api.request("GET", LEASES)["items"] if "repair" in lease["metadata"]["name"]]
    return [holder for lease in leases if (holder := lease["spec"].get("holderIdentity"))]


def deployment(name, template, replicas):
    labels = {"app": name}
    spec = template["spec"] | {"restartPolicy": "Always"}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


def budget(name, min_available):
    spec = {"minAvailable": min_available, "selector": {"matchLabels": {"app": name}}}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec}


def running(node, card_of):
    """Returns the index of the card that each running pod's container was given, by the pod's name."""
    pods = node.api.request("GET", PODS)["items"]
    names = [
        pod["metadata"]["name"]
        for pod in pods
        if pod["status"].get("phase") == "Running" and "deletionTimestamp" not in pod["metadata"]
    ]
    return {name: cards(node.machine).index(card_of(seen)) for name in names if (seen := node.output(name))}


def keep_cards(node, count):
    with node.machine.edit() as state:
        state["nvidia"]["devices"] = state["nvidia"]["devices"][:count]
        state["nvidia"]["links"] = [row[:count] for row in state["nvidia"]["links"][:count]]


def fail_a_card_under_a_budget(node, template, card_of):
    """Runs one pod on each of three cards. The evicted pod's replacement thus needs the repaired card."""
    node.apply(deployment("web", template, 3), budget("web", 3))
    before = wait_for(lambda: len(found := running(node, card_of)) == 3 and found, "three pods", 120, every=0.3)
    assert sorted(before.values()) == [0, 1, 2]
    (victim,) = (name for name, index in before.items() if index == 1)
    node.machine.log_fault("nvidia", 1, "xid48")

    said = f"default/{victim} cannot be evicted: The disruption budget web needs 3 healthy pods and has 3"
    wait_for(lambda: any(said in message for message in node.events("RepairWaiting")), "the budget", 60, every=0.3)
    time.sleep(2)
    assert running(node, card_of) == before and not hardware(node.machine, "resets")
    assert lease_holders(node) == ["node-1/nvidia"]

    sh("kubectl", "patch", "pdb", "web", "--type=merge", "-p", '{"spec": {"minAvailable": 2}}')
    wait_for(lambda: node.events("DeviceRepaired"), "the repair", 90, every=0.3)
    after = wait_for(lambda: len(found := running(node, card_of)) == 3 and found, "a new pod", 120, every=0.3)
    assert before.items() - after.items() == {(victim, 1)} and sorted(after.values()) == [0, 1, 2]
    assert all(map(node.undisturbed, after)) and hardware(node.machine, "resets") == {1: 1}
    assert not lease_holders(node)
    sh("kubectl", "delete", "deployment", "web")
