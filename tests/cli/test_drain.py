"""`drain` against a stand-in node. Its API server marks an evicted pod, and the test ends it as a kubelet would."""

import threading

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, claiming_pod, user
from tests.support.dra_scene import booked
from tests.support.pods import GPU, cards, container, gpu_assignment, gpu_pod, pod, segment

CORDON = "hami-plugin.io/cordon"
OWNED = {"ownerReferences": [{"kind": "ReplicaSet", "name": "web", "controller": True}]}


def managed(made):
    return made | {"metadata": made["metadata"] | OWNED}


def terminating(node):
    return sorted(name for name, raw in node.api.objects["pods"].items() if "deletionTimestamp" in raw["metadata"])


def evictions(node):
    return [path.split("/")[-2] for _, path in node.api.requests if path.endswith("/eviction")]


@pytest.fixture
def drain(cli):
    return lambda node, *arguments: cli("drain", "node-1", *arguments, f"--kubeconfig={node.folder}/kubeconfig")


@pytest.fixture
def node(scene):
    node = scene("pcie")
    node.start(node.limiters)
    for name, index in (("a", 1), ("b", 1), ("other", 2)):
        node.run(managed(gpu_pod(name, (cards(node.machine)[index], 1000, 0))))
    return node


def test_it_waits_for_the_budget_and_for_the_pods_to_end(node, drain):
    node.api.budgets["b"] = "web"

    def play_the_cluster():
        wait_for(lambda: terminating(node) == ["a"] and "b" in evictions(node))
        node.delete("a")
        node.api.budgets.clear()
        wait_for(lambda: terminating(node) == ["b"])
        node.delete("b")

    cluster = threading.Thread(target=play_the_cluster)
    cluster.start()
    done = drain(node, "1", "--timeout=30s")
    cluster.join()
    assert done.status == 0
    assert "default/b: waiting: The disruption budget web is used up\n" in done.out
    assert "default/b: evicted" in done.out and f"{cards(node.machine)[1]}: drained" in done.out
    assert list(node.api.objects["pods"]) == ["other"] and not terminating(node)
    assert node.annotations[CORDON] == cards(node.machine)[1]


def test_a_dry_run_changes_nothing(node, drain):
    done = drain(node, "1", "--dry-run")
    assert done.status == 0
    assert done.out.splitlines()[1:] == [f"default/{name}: would be evicted (dry run)" for name in "ab"]
    assert CORDON not in node.annotations and not evictions(node)


def test_it_gives_up_at_the_timeout_and_names_what_remains(node, drain):
    node.api.budgets["a"] = "web"
    done = drain(node, "1", "--timeout=2s", "-o", "json")
    assert done.status == 1
    assert (done.json["evicted"], done.json["remaining"]) == (["default/b"], ["default/a", "default/b"])
    assert evictions(node).count("b") == 1


def test_nothing_is_evicted_until_the_daemon_has_closed_the_device(node, drain):
    node.daemons[0].stop()
    done = drain(node, "1", "--timeout=1s")
    assert done.status == 1 and "waiting for the daemon on node-1" in done.out
    assert not evictions(node)


def test_a_pod_without_a_controller_needs_force_and_a_static_one_is_never_evicted(node, drain):
    card = cards(node.machine)[3]
    node.run(gpu_pod("bare", (card, 1000, 0)))
    node.run(gpu_pod("static", (card, 1000, 0)))
    uid = node.api.objects["pods"]["static"]["metadata"]["uid"]
    node.api.patch("pods", "static", {"metadata": {"annotations": {"kubernetes.io/config.mirror": uid}}})
    done = drain(node, "3", "--timeout=30s")
    assert done.status == 1 and "pass --force" in done.out and "it is a static pod" in done.out
    assert not evictions(node)
    drain(node, "3", "--force", "--timeout=1s")
    assert evictions(node) == ["bare"]


def test_a_pod_that_used_the_device_only_to_initialise_stays(node, drain):
    ids = cards(node.machine)
    text = "".join(segment("NVIDIA", (ids[index], 1000, 0)) + ";" for index in (4, 5))
    init = [container({GPU: 1}, "setup", ends=True)]
    node.run(managed(pod("moved-on", {GPU: 1}, init=init, annotations=gpu_assignment(text))))
    assert "moved-on" not in drain(node, "4", "--dry-run").out
    assert "moved-on" in drain(node, "5", "--dry-run").out


def test_a_missing_right_ends_it_with_the_remedy(node, drain):
    node.api.intercept = lambda method, path, token: 403 if path.endswith("/eviction") else None
    done = drain(node, "1", "--timeout=30s")
    assert done.status == 2 and "allow `create` on pods/eviction" in done.err


def test_an_unreadable_assignment_keeps_it_from_claiming_success(node, drain):
    node.bind(pod("odd", {GPU: 1}, annotations={"hami.io/vgpu-devices-allocated": "what,NVIDIA,x,y:;"}))
    done = drain(node, "7", "--timeout=30s")
    assert done.status == 1 and "not checked: hami.io/vgpu-devices-allocated of default/odd" in done.out


def test_without_a_scheduler_the_daemon_says_who_holds_the_device(scene, drain):
    node = scene("t4")
    node.start("--scheduler=none")
    node.run(managed(pod("plain", {GPU: 1})))
    wait_for(lambda: "default/plain: would be evicted" in drain(node, "0", "--dry-run").out)


def test_under_dra_every_pod_of_a_shared_claim_is_evicted(dra, drain):
    node = dra("pcie", GPUS)
    node.serve()
    first, second = sorted(name for name in wait_for(node.published) if "padding" not in name)[:2]
    claim = node.book("shared", booked(first, memory="1Gi"))
    node.book("other", booked(second, memory="1Gi"))
    twin = node.bind(claiming_pod("twin", user("shared")))
    users = [*claim["status"]["reservedFor"], {"resource": "pods", "name": "twin", "uid": twin.uid}]
    node.api.patch("resourceclaims", "shared", {"status": {"reservedFor": users}})
    described = wait_for(lambda: node.registered("hami-plugin.io/devices"))
    (device,) = (entry["id"] for entry in described if entry["published_as"] == first)
    drain(node, device, "--force", "--timeout=3s")
    assert terminating(node) == ["shared", "twin"]
