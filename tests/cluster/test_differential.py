"""`why` and `capacity` against the real schedulers, on random pods and a fleet of mixed nodes.

Some of the pods that are placed stay for a while, so each pod meets the cluster in another state. $DIFFERENTIAL_PODS
and $DIFFERENTIAL_SEED change the number of pods and the choice of them.
"""

import collections
import itertools
import json
import os
import random
import time

import pytest

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import node_path, pod_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster import random_pods
from tests.cluster.conftest import peer
from tests.cluster.random_pods import CHIP_NAMES, NAMES, RENAMED, SOFT, RandomPods
from tests.cluster.schedulers import Hami, Volcano
from tests.support.pods import GPU, LOCK

LIMITED = "limited"
QUOTA = {"limits.nvidia.com/gpumem": "30000", "limits.nvidia.com/gpucores": "120"}
ENDING = 0.025  # the chance that a pod which has stayed ends before the next one comes
# These are listed, but cannot explain a wrong answer here: the test has no queue limits, gangs or other extenders.
NO_EXCUSE = ("Volcano queue", "configured to read", "given an extender")


class Trial:
    """Gives one pod after another to a scheduler, and compares each outcome with our answers."""

    def __init__(self, node, cli, name):
        self.node, self.api, self.cli, self.name = node, node.api, cli, name
        self.chance = random.Random(int(os.environ.get("DIFFERENTIAL_SEED", "31")))
        self.staying = []
        self.causes = collections.Counter()
        self.counts = collections.Counter()
        self.wrong = []
        if name == "volcano":
            self.volcano = Volcano(node, period="100ms", VGPUEnable=True, AscendHAMiVNPUEnable=True)
        random_pods.install(node, random_pods.fleet(name))
        node.cleanups.callback(lambda: [self.remove(key) for key in self.staying])
        if name == "hami":
            self._make_quota()
            Hami(node)
            wait_for(self._hami_has_read_the_nodes, "HAMi to read the nodes", 90)

    def _hami_has_read_the_nodes(self):
        nodes = self.api.request("GET", "/api/v1/nodes")["items"]
        return all("hami.io/node-handshake" in node["metadata"].get("annotations", {}) for node in nodes)

    def _make_quota(self):
        quota = {"metadata": {"name": "devices", "namespace": LIMITED}, "spec": {"hard": QUOTA}}
        self.node.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": LIMITED}},
            {"apiVersion": "v1", "kind": "ResourceQuota", **quota},
        )
        wait_for(lambda: self.api.request("GET", f"/api/v1/namespaces/{LIMITED}/serviceaccounts")["items"])

    def _saved_cluster(self):
        kinds = {"Node": "nodes", "Pod": "pods", "ResourceQuota": "resourcequotas"}
        return [item | {"kind": kind} for kind, path in kinds.items() for item in self.api.pages(f"/api/v1/{path}")]

    def _create(self, pod):
        """Returns the pod as the API server stored it, or None if HAMi's webhook rejected it."""
        if self.name == "volcano":
            return self.node.pod(self.volcano.submit(pod))
        try:
            return self.api.request("POST", f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods", pod, timeout=30)
        except ApiError as error:
            if "denied the request" not in str(error):
                raise
            return None

    def _outcome(self, key):
        """Returns the pod's node, or empty text, and the scheduler's message."""
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            pod = self.api.request("GET", pod_path(key), timeout=30)
            if pod["spec"].get("nodeName"):
                return pod["spec"]["nodeName"], ""
            for condition in pod["status"].get("conditions", ()):
                if condition.get("reason") == "Unschedulable":
                    return "", condition["message"]
            time.sleep(0.03)
        raise TimeoutError(f"no scheduler has looked at {key}: {pod['status']}")

    def remove(self, key):
        self.api.request("DELETE", pod_path(key) + "?gracePeriodSeconds=0", timeout=30)
        if self.name == "volcano":
            self.api.request("DELETE", f"{Volcano.GROUP}/namespaces/default/podgroups/{key.partition('/')[2]}")

    def _keep(self, key, pod):
        """Does the kubelet's part for a pod that stays."""
        init = pod["spec"].get("initContainers", ())
        if init and not init[0].get("restartPolicy") and self.chance.random() < 0.7:
            status = {"name": "init", "image": "", "imageID": "", "ready": True, "restartCount": 0}
            status["state"] = {"terminated": {"exitCode": 0}}
            self.api.request("PATCH", pod_path(key) + "/status", {"status": {"initContainerStatuses": [status]}})
        self.staying.append(key)

    def _capacity(self, pod, saved):
        """Returns the nodes that `capacity` names for a pod, or None if its flags cannot describe the pod."""
        spec, annotations = pod["spec"], pod["metadata"]["annotations"]
        (first, *others) = spec["containers"]
        limits = first["resources"]["limits"]
        kinds = (NAMES[self.name], CHIP_NAMES, (RENAMED, None, None))
        names = next((names for names in kinds if limits.keys() <= set(names)), None)
        steering = annotations.keys() - SOFT.keys() - {Volcano.GROUP_NAME}
        if not names or others or steering or spec["initContainers"] or "affinity" in spec or "ports" in first:
            return None
        if self.name == "none" and limits[names[0]] != "1":
            return None  # --count means distinct devices, which Kubernetes' own scheduler does not promise
        flags = [
            f"--{flag}={limits[name]}"
            for flag, name in zip(("count", "memory", "cores"), names, strict=True)
            if name in limits
        ]
        requests = first["resources"]["requests"]
        flags += [f"--cpu={requests['cpu']}", f"--host-memory={requests['memory']}"]
        flags += [f"--selector=pool={pool}" for pool in spec.get("nodeSelector", {}).values()]
        flags += [
            f"--tolerate={'='.join(filter(None, [rule['key'], rule.get('value')]))}" for rule in spec["tolerations"]
        ]
        if names is CHIP_NAMES:
            # `capacity` speaks of soft slices on a node that has them, and of templates on the other.
            if SOFT.keys() - annotations.keys() and spec.get("nodeSelector") != {"pool": "train"}:
                return None
            flags.append("soft" if SOFT.keys() <= annotations.keys() else "templates")
        fits = self.cli("capacity", "-f", saved, "-o", "json", *flags).json["fits"]
        return [place["node"] for place in fits if place["resource"] == names[0]]

    def _compare(self, pod, before):
        """Submits a pod. Returns its node, the answer of `why`, and what contradicts the outcome."""
        key = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        stored = self._create(pod)
        unplaced = (stored or pod) | {"kind": "Pod", "status": {}}
        unplaced["spec"] = unplaced["spec"] | {"nodeName": ""}
        saved = self.node.write("saved.json", {"items": [*before, unplaced]})
        offered = self._capacity(pod, saved)
        if not stored:
            return "", None, [f"capacity offers {offered}, but the webhook rejects it"] if offered else []
        placed, said = self._outcome(key)
        if placed and self.name == "hami":
            self.api.request("PATCH", node_path(placed), {"metadata": {"annotations": {LOCK: None}}})
        (answer,) = self.cli("why", pod["metadata"]["name"], "-f", saved, "-o", "json").json["pods"]
        answer["doubts"] = [rule for rule in answer["not_checked"] if not any(words in rule for words in NO_EXCUSE)]
        answer["right"] = (answer["cause"] == "WouldFit") == bool(placed)
        answer["capacity"] = offered is not None
        wrong = []
        is_simple = len(pod["spec"]["containers"]) + len(pod["spec"]["initContainers"]) == 1
        if not answer["doubts"] and (not answer["right"] or (placed and is_simple and placed not in answer["nodes"])):
            wrong.append(f"why says {answer}")
        # `capacity` says that it checks neither quotas nor other plugins' nodes, and Volcano can overbook.
        may_be_held_back = pod["metadata"]["namespace"] == LIMITED
        may_be_elsewhere = placed == "other-plugin" or any("overlooks" in rule for rule in answer["doubts"])
        if offered is not None and (
            placed not in offered and not may_be_elsewhere if placed else offered and not may_be_held_back
        ):
            wrong.append(f"capacity offers {offered}")
        if not placed:
            self.remove(key)
        return placed, answer, [f"{words}; the scheduler: {placed or said}" for words in wrong]

    def submit(self, pod):
        if (
            self.name == "hami"
            and GPU in pod["spec"]["containers"][0]["resources"]["limits"]
            and self.chance.random() < 0.2
        ):
            # Without the webhook, which rejects most pods past a quota, the scheduler's own check is reached.
            pod["metadata"] |= {
                "namespace": LIMITED,
                "labels": pod["metadata"]["labels"] | {"hami.io/webhook": "ignore"},
            }
            pod["spec"]["schedulerName"] = "hami-scheduler"
        for key in [key for key in self.staying if self.chance.random() < ENDING]:
            self.staying.remove(key)
            self.remove(key)
        before = self._saved_cluster()
        placed, answer, wrong = self._compare(pod, before)
        for pause in (1, 5):  # a scheduler may still have counted a pod that had just gone
            if wrong and answer and not placed:
                self.counts["asked again"] += 1
                time.sleep(pause)
                pod["metadata"]["name"] += "x"
                placed, answer, wrong = self._compare(pod, before)
        if wrong:
            self.wrong.append(f"{wrong} for {json.dumps(_essentials(pod))}")
        if not answer:
            self.counts["rejected by the webhook"] += 1
            return
        self.causes[answer["cause"]] += 1
        self.counts.update(
            {
                "placed": bool(placed),
                "also asked of capacity": answer["capacity"],
                "list something as not checked": bool(answer["not_checked"]),
                "list a rule of their own": bool(answer["doubts"]),
                "were decided by that rule": bool(answer["doubts"]) and not answer["right"],
            }
        )
        key = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        if placed and self.chance.random() < 0.6:
            self._keep(key, pod)
        elif placed:
            self.remove(key)


def _essentials(pod):
    containers = {
        entry["name"]: entry["resources"] for entry in pod["spec"]["initContainers"] + pod["spec"]["containers"]
    }
    return (
        pod["metadata"]
        | containers
        | {key: pod["spec"].get(key) for key in ("affinity", "nodeSelector", "tolerations")}
    )


@pytest.mark.parametrize(
    ("name", "usual_count"),
    [
        pytest.param("hami", 500, marks=peer("HAMI_SCHEDULER")),
        pytest.param("volcano", 500, marks=peer("VOLCANO_SCHEDULER")),
        ("none", 100),
    ],
)
def test_no_answer_contradicts_the_scheduler(node, cli, capsys, name, usual_count):
    count = int(os.environ.get("DIFFERENTIAL_PODS", usual_count))
    trial = Trial(node, cli, name)
    pods = RandomPods(name, random.Random(trial.chance.random()))
    for number in itertools.takewhile(lambda _: trial.causes.total() < count, itertools.count()):
        trial.submit(pods.pod(f"p{number}"))
    with capsys.disabled():
        print(f"\n{name}, {count} pods: {dict(trial.counts)}\n{dict(trial.causes)}", *trial.wrong, sep="\n")
    assert not trial.wrong
    assert count / 5 <= trial.counts["placed"] <= count * 4 / 5
    assert trial.counts["list a rule of their own"] <= count / 4
