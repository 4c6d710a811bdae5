"""`why` and `capacity` against the stock scheduler, on random claims and Nodes that have no kubelet.

$DIFFERENTIAL_CLAIMS sets the number of pods, and $DIFFERENTIAL_SEED picks other ones. Run with -s to see the tally.
"""

import collections
import contextlib
import json
import os
import random
import threading
from datetime import UTC, datetime

import pytest

from hami_plugin.errors import ApiError, PluginError
from hami_plugin.kube.api import RESOURCES, SLICES, node_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster.dra.random_claims import METERED, NODES, USER_CLASSES, random_case
from tests.cluster.node import CLAIMS, PODS
from tests.support.published import published

COUNT = int(os.environ.get("DIFFERENTIAL_CLAIMS", "60"))
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))
MOST_RUNNING = 28
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
QUOTAS = "/api/v1/namespaces/default/resourcequotas"
TEMPLATES = f"{RESOURCES}/namespaces/default/resourceclaimtemplates"
PATHS = {
    "Node": "/api/v1/nodes",
    "Pod": PODS,
    "ResourceClaim": CLAIMS,
    "ResourceClaimTemplate": TEMPLATES,
    "ResourceSlice": SLICES,
    "DeviceClass": f"{RESOURCES}/deviceclasses",
}


class Fleet:
    """The Nodes, and the pods that the scheduler has bound to them."""

    def __init__(self, node, cleanups):
        self.api = node.api
        self.running = []
        self._stopped = threading.Event()
        cleanups.callback(self._remove)
        for name, (profile, settings) in NODES.items():
            for item in published(name, profile, **settings):
                self.create(item)
            self.api.request("POST", LEASES, {"metadata": {"name": name}, "spec": {"holderIdentity": name}})
        self._heartbeats = threading.Thread(target=self._beat)
        self._heartbeats.start()
        cleanups.callback(self._heartbeats.join)
        cleanups.callback(self._stopped.set)
        for item in USER_CLASSES:
            self.create(item)
        hard = {f"{METERED}.deviceclass.resource.k8s.io/devices": "1"}
        self.api.request("POST", QUOTAS, {"metadata": {"name": "metered"}, "spec": {"hard": hard}})
        wait_for(lambda: self.api.request("GET", f"{QUOTAS}/metered")["status"].get("used"), "the quota", 60)
        wait_for(lambda: "not-ready" not in json.dumps(self.listed("Node")), "the Nodes to be ready", 60)
        self.fixed = self.listed("Node", "ResourceSlice", "DeviceClass")

    def _beat(self):
        """Renews the Nodes' Leases, without which the node controller would taint them."""
        while True:
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            for name in NODES:
                with contextlib.suppress(ApiError):
                    self.api.request("PATCH", f"{LEASES}/{name}", {"spec": {"renewTime": now}})
            if self._stopped.wait(5):
                return

    def _remove(self):
        self.api.request("DELETE", PODS, {"gracePeriodSeconds": 0}, timeout=60)
        paths = [CLAIMS, TEMPLATES, f"{QUOTAS}/metered"]
        paths += [f"{PATHS['DeviceClass']}/{item['metadata']['name']}" for item in USER_CLASSES]
        paths += [path for name in NODES for path in (node_path(name), f"{LEASES}/{name}")]
        for path in paths:
            self.delete(path)
        wait_for(lambda: not self.listed("ResourceClaim"), "the claims to go", 60)

    def create(self, item):
        return self.api.request("POST", PATHS[item["kind"]], item)

    def delete(self, path):
        try:
            self.api.request("DELETE", path, {"gracePeriodSeconds": 0})
        except ApiError as error:
            assert error.status == 404, error

    def listed(self, *kinds):
        return [item | {"kind": kind} for kind in kinds for item in self.api.pages(PATHS[kind])]

    def node_of(self, name):
        return self.api.request("GET", f"{PODS}/{name}")["spec"].get("nodeName")

    def has_verdict(self, name):
        return self.api.request("GET", f"{PODS}/{name}")["status"].get("conditions")

    def end(self, name):
        """Deletes a pod, and waits until its claims are gone, so that no device becomes free during a later case."""

        def its_claims():
            names = (claim["metadata"]["name"] for claim in self.listed("ResourceClaim"))
            return [claim for claim in names if claim.startswith(f"{name}-")]

        self.delete(f"{PODS}/{name}")
        for claim in its_claims():
            self.delete(f"{CLAIMS}/{claim}")
        wait_for(lambda: not its_claims(), "its claims to go", 60)


@pytest.fixture
def fleet(dra):
    with contextlib.ExitStack() as cleanups:
        yield Fleet(dra.node, cleanups)


def outcome(fleet, name, is_expected_to_fit):
    """Returns the pod's node, or None. The scheduler's cache can lag, so a pod that should fit gets a second try."""
    wait_for(lambda: fleet.has_verdict(name), f"the scheduler's verdict on {name}", 90)
    if is_expected_to_fit:
        with contextlib.suppress(PluginError):
            wait_for(lambda: fleet.node_of(name), "a node", 30)
    return fleet.node_of(name)


def test_why_and_capacity_never_contradict_the_scheduler(fleet, cli, tmp_path):
    chance = random.Random(SEED)
    tally, causes, contradictions, blocked = collections.Counter(), collections.Counter(), [], []
    saved = tmp_path / "saved"

    def ask_the_cluster(name):
        return cli("why", name, "-o", "json", f"--kubeconfig={os.environ['KUBECONFIG']}").json["pods"][0]

    for number in range(COUNT):
        case = random_case(chance, name := f"p{number}")
        for item in case.objects:
            fleet.create(item)
        if case.blocked_by:  # the scheduler never looks at such a pod, so it has no verdict to wait for
            fleet.create(case.pod)
            wait_for(lambda name=name, case=case: ask_the_cluster(name)["cause"] == case.blocked_by, name, 60)
            causes[case.blocked_by] += 1
            blocked.append(name)
            continue
        # The question is put before the scheduler has seen the pod, so the answer cannot come from its message.
        saved.write_text(json.dumps([*fleet.fixed, *fleet.listed("Pod", "ResourceClaim"), case.pod]))
        (answer,) = cli("why", name, "-f", saved, "-o", "json").json["pods"]
        places = case.capacity_flags and cli("capacity", "-f", saved, "-o", "json", *case.capacity_flags).json["fits"]
        fleet.create(case.pod)
        node = outcome(fleet, name, answer["cause"] == "WouldFit")
        causes[answer["cause"]] += 1
        tally["bound" if node else "pending"] += 1
        is_right = node in answer["nodes"] if node else not answer["nodes"]
        if answer["not_checked"]:
            tally["not checked"] += 1
            tally["not checked, and its best guess was wrong"] += not is_right
        elif not is_right:
            contradictions.append((case, answer, node, fleet.has_verdict(name)))
        if case.capacity_flags:
            offered = {place["node"] for place in places if place["resource"] == case.device_class}
            tally["capacity"] += 1
            if not (node in offered if node else not offered):
                contradictions.append((case, places, node, fleet.has_verdict(name)))
        if node:
            fleet.running.append(name)
        else:
            later = ask_the_cluster(name)
            if not answer["nodes"] and later["cause"] != answer["cause"]:
                contradictions.append((case, answer, "from the API server", later))
            fleet.end(name)
        while len(fleet.running) > MOST_RUNNING:
            fleet.end(fleet.running.pop(chance.randrange(len(fleet.running))))
    print(f"\n{COUNT} pods: {dict(tally)}\n{dict(causes.most_common())}")
    assert not [name for name in blocked if fleet.node_of(name)]
    assert not contradictions, "\n\n".join(json.dumps(entry) for entry in contradictions[:5])
    assert min(tally["bound"], tally["pending"], tally["capacity"]) > COUNT // 10
    assert tally["not checked"] < COUNT // 5
