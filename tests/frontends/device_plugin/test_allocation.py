import time

import pytest

from hami_plugin.kube.kubelet.checkpoint import FILE_NAME
from hami_plugin.kube.kubelet.stubs.deviceplugin_pb2 import AllocateRequest, PreferredAllocationRequest
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import (
    B3,
    CORE,
    GPU,
    LOCK,
    ascend_assignment,
    cards,
    chips,
    container,
    gpu_assignment,
    gpu_pod,
    neuron_assignment,
    pod,
    segment,
    volcano_pod,
)
from tests.support.stage import UNHURRIED, patched


@pytest.fixture
def node(scene, request):
    made = scene(getattr(request, "param", "a100"))
    made.start(made.limiters, "--allocate-timeout=2", UNHURRIED)
    made.cards = cards(made.machine)
    return made


def limit(served):
    return served.response.envs["CUDA_DEVICE_MEMORY_LIMIT_0"]


def sized(node, name, memory):
    return gpu_pod(name, (node.cards[0], memory, 0))


def test_the_kubelets_order_decides_and_not_the_pods_age(node):
    bound = [node.bind(sized(node, f"p{i}", 100 + i)) for i in range(6)]
    assert [limit(node.admit(bound[i])[0]) for i in (4, 0, 5, 2, 1, 3)] == [
        "104m",
        "100m",
        "105m",
        "102m",
        "101m",
        "103m",
    ]


def test_the_lock_is_only_a_hint_and_another_pods_is_kept(node):
    waiting, newer = node.bind(sized(node, "a", 100)), node.bind(sized(node, "b", 200))
    node.lock("b")
    assert limit(node.admit(waiting)[0]) == "100m"
    assert node.annotations[LOCK].endswith(",b")
    assert limit(node.admit(newer)[0]) == "200m"
    assert LOCK not in node.annotations


def test_without_pod_resources_only_a_lone_candidate_is_served(node):
    node.kubelet.stop()
    node.kubelet.start(pod_resources=False)
    node.wait_healthy(GPU, 80)
    assert limit(node.run(sized(node, "lone", 100))[0]) == "100m"
    first, second = node.bind(sized(node, "a", 200)), node.bind(sized(node, "b", 300))
    node.lock("a")
    with pytest.raises(Rejected, match=r"any of 2 pods .*--kubelet-dir"):
        node.admit(first)
    assert limit(node.admit(second)[0]) == "300m"


def test_a_rejected_pod_whose_status_lags_is_waited_out(node):
    rejected = node.bind(sized(node, "rejected", 100))
    node.kubelet.pods[rejected.uid] = rejected
    seen = len(node.api.requests)

    def report_late(method, path, token):
        if len(node.api.requests) > seen + 1 and "startTime" not in node.api.objects["pods"]["rejected"].get(
            "status", {}
        ):
            node.api.patch("pods", "rejected", {"status": {"phase": "Failed", "startTime": "2026-01-01T00:00:00Z"}})

    node.api.intercept = report_late
    assert limit(node.run(sized(node, "real", 200))[0]) == "200m"


def test_a_force_deleted_pod_is_refused_and_its_namesake_is_served_twice(node):
    gone = node.bind(sized(node, "p", 100))
    node.delete("p")
    with pytest.raises(Rejected, match="no pod on this node is waiting"):
        node.kubelet.allocate(gone, gone.containers[0], GPU)
    namesake = node.bind(sized(node, "p", 200))
    assert limit(node.kubelet.allocate(gone, gone.containers[0], GPU)) == "200m"
    assert limit(node.admit(namesake)[0]) == "200m"


def test_after_a_lost_checkpoint_a_restarting_container_is_served_only_if_it_is_the_one(node):
    (first,) = node.run(sized(node, "a", 100))
    node.kubelet.served = []
    node.kubelet.write_checkpoint()
    assert limit(node.kubelet.allocate(*first[:3])) == "100m"
    node.run(sized(node, "b", 200))
    node.kubelet.served = []
    node.kubelet.write_checkpoint()
    with pytest.raises(Rejected, match="lost its device checkpoint"):
        node.kubelet.allocate(*first[:3])


def test_an_unreadable_checkpoint_does_not_shift_containers(node):
    node.kubelet.write_checkpoint = lambda: None
    (node.kubelet.plugins / FILE_NAME).write_text("garbage")
    text = "".join(segment("NVIDIA", (node.cards[0], memory, 0)) + ";" for memory in (100, 200, 300))
    regular = container({GPU: 1}, "a"), container({GPU: 1}, "b")
    served = node.run(pod("p", *regular, init=[container({GPU: 1}, "i")], annotations=gpu_assignment(text)))
    assert list(map(limit, served)) == ["100m", "200m", "300m"]


def test_the_rate_limit_is_retried_and_an_id_handed_out_twice_does_no_harm(node):
    other = node.bind(sized(node, "queued", 300))
    node.kubelet.throttled_calls = 20
    (first,) = node.run(sized(node, "a", 100))
    node.kubelet.served = [first._replace(ids=["forgotten"])]
    (second,) = node.admit(other)
    assert (second.ids, limit(first), limit(second)) == (first.ids, "100m", "300m")


@pytest.mark.parametrize("text", ["A;B;", "A;,,0,0:;B;", "A;;B;", ";;A;;B;", "A;B"])
def test_every_padding_maps_to_the_containers_that_ask(node, text):
    text = text.replace("A", segment("x", (node.cards[0], 100, 0))).replace("B", segment("x", (node.cards[1], 200, 0)))
    regular = container({GPU: 1}, "a"), container({}, "cpu"), container({GPU: 1}, "b")
    init = [container({}, "init"), container({}, "proxy", sidecar=True)]
    bound = node.bind(pod("p", *regular, init=init, annotations=gpu_assignment(text)))
    node.lock("p")
    assert limit(node.kubelet.allocate(bound, bound.containers[0], GPU)) == "100m"
    progress = node.pod_annotations("p")
    assert (progress["hami.io/bind-phase"], LOCK in node.annotations) == ("allocating", True)
    assert progress["hami.io/vgpu-devices-to-allocate"].strip(";,0:") == segment("x", (node.cards[1], 200, 0)).strip(
        ",0:"
    )
    assert limit(node.kubelet.allocate(bound, bound.containers[1], GPU)) == "200m"
    progress = node.pod_annotations("p")
    assert (progress["hami.io/bind-phase"], LOCK in node.annotations) == ("success", False)
    assert (progress["hami.io/vgpu-devices-to-allocate"].strip(";"), progress["hami.io/vgpu-devices-allocated"]) == (
        "",
        text,
    )


@pytest.mark.parametrize("node", ["mixed"], indirect=True)
def test_the_lock_is_kept_until_every_vendor_has_served_the_pod(node):
    keys = ascend_assignment((chips(node.machine)[0], None, 65536)) | neuron_assignment({0: 1})
    keys |= gpu_assignment(segment("NVIDIA", (node.cards[0], 100, 0)))
    bound = node.bind(pod("p", {B3: 1, GPU: 1, CORE: 1}, annotations=keys))
    node.lock("p")
    states = []
    for resource in (B3, GPU, CORE):
        node.kubelet.allocate(bound, bound.containers[0], resource)
        states.append((node.pod_annotations("p")["hami.io/bind-phase"], LOCK in node.annotations))
    assert states == [("allocating", True), ("allocating", True), ("success", False)]


def test_the_lock_is_left_to_a_vendor_that_another_plugin_serves(node):
    mixed = sized(node, "p", 100)
    mixed["metadata"]["annotations"]["hami.io/dcu-devices-to-allocate"] = "DCU-0,DCU,100,0:;"
    bound = node.bind(mixed)
    node.lock("p")
    node.kubelet.allocate(bound, bound.containers[0], GPU)
    assert (node.pod_annotations("p")["hami.io/bind-phase"], LOCK in node.annotations) == ("allocating", True)


def test_a_refusal_names_the_remedy_and_releases_the_lock(node):
    node.lock("p")
    assert "remove spec.nodeName and check that HAMi's webhook is running" in node.refusal(pod("p", {GPU: 1}))
    assert (node.pod_annotations("p")["hami.io/bind-phase"], LOCK in node.annotations) == ("failed", False)
    assert "default/p" in wait_for(lambda: node.events("AllocationRefused"))[0]


def test_a_newer_pods_lock_is_never_removed(node):
    def relock(method, path, token):
        if method == "PATCH" and "/nodes/" in path and node.annotations.get(LOCK, "").endswith(",old"):
            node.bind(sized(node, "new", 100))
            node.lock("new")

    node.lock("old")
    node.api.intercept = relock
    node.run(sized(node, "old", 100))
    assert node.annotations[LOCK].endswith(",new")


@pytest.mark.parametrize(
    "value", ["2026-01-01T00:00:00Z,default,gone", "2026-01-01T00:00:00Z", "not a lock", "x,../..,y"]
)
def test_abandoned_locks_are_released(scene, value):
    node = scene("910b3")
    node.start(
        launcher=patched("import hami_plugin.frontends.device_plugin.locks as locks", "locks.BIND_SECONDS = 0.3")
    )
    node.annotate({LOCK: value})
    wait_for(lambda: "released the node lock" in node.log)
    assert LOCK not in node.annotations


def test_the_lock_of_a_pod_that_waits_for_the_kubelet_is_kept(scene):
    node = scene("t4")
    node.start(
        node.limiters,
        launcher=patched("import hami_plugin.frontends.device_plugin.locks as locks", "locks.BIND_SECONDS = 0"),
    )
    node.bind(gpu_pod("p", (cards(node.machine)[0], 100, 0)))
    node.lock("p")
    wait_for(lambda: sum(path.endswith("/pods/p") for _, path in node.api.requests) >= 2)
    assert LOCK in node.annotations


def test_an_api_outage_in_allocate_fails_no_pod_and_the_record_follows(node):
    bound = node.bind(sized(node, "p", 100))
    node.lock("p")
    time.sleep(0.3)
    node.api.intercept = lambda method, path, token: 503
    assert limit(node.admit(bound)[0]) == "100m"
    node.api.intercept = lambda method, path, token: None
    wait_for(lambda: node.pod_annotations("p")["hami.io/bind-phase"] == "success" and LOCK not in node.annotations)


def test_allocate_has_its_own_deadline(node):
    node.api.watches_stalled = True
    node.api.intercept = lambda method, path, token: time.sleep(30)
    assert "could not be served within 2 s" in node.refusal(sized(node, "p", 100))


def test_the_preference_follows_the_scheduler_and_never_fails(node):
    (served,) = node.run(gpu_pod("p", *((card, 100, 0) for card in node.cards[2:])))
    assert sorted(each.rpartition("-")[0] for each in served.ids) == sorted(node.cards[2:])
    nonsense = PreferredAllocationRequest(container_requests=[{"available_deviceIDs": ["?"], "allocation_size": 5}])
    assert not node.kubelet.connections[GPU].stub.GetPreferredAllocation(nonsense).container_responses[0].deviceIDs


def test_an_assignment_for_another_node_or_an_unhealthy_device_is_refused(node):
    foreign = sized(node, "p", 100)
    foreign["metadata"]["annotations"]["hami.io/vgpu-node"] = "node-2"
    assert "was made for the node 'node-2'" in node.refusal(foreign)
    node.machine.set_fault("nvidia", 0, "ecc")
    node.wait_healthy(GPU, 70)
    assert "is unhealthy" in node.refusal(sized(node, "q", 100))


def test_a_preference_for_one_pod_is_not_used_for_a_call_with_other_ids(node):
    first, second = node.bind(sized(node, "a", 100)), node.bind(sized(node, "b", 200))
    stub, free = node.kubelet.connections[GPU].stub, node.kubelet.healthy(GPU)
    node.kubelet.pods = {first.uid: first}
    wish = PreferredAllocationRequest(container_requests=[{"available_deviceIDs": free, "allocation_size": 1}])
    assert stub.GetPreferredAllocation(wish).container_responses[0].deviceIDs == free[:1]
    node.kubelet.pods = {second.uid: second}
    (response,) = stub.Allocate(AllocateRequest(container_requests=[{"devices_ids": free[1:2]}])).container_responses
    assert response.envs["CUDA_DEVICE_MEMORY_LIMIT_0"] == "200m"


def test_a_call_that_is_under_way_is_seen_through_at_shutdown(scene):
    node = scene("t4")
    node.start(node.limiters)
    node.cards = cards(node.machine)

    def stop_meanwhile(method, path, token):
        if method == "GET" and path.endswith("/pods/p"):
            node.daemons[0].process.terminate()
            time.sleep(0.5)

    node.api.intercept = stop_meanwhile
    assert limit(node.run(sized(node, "p", 100))[0]) == "100m"
    node.daemons[0].process.wait(30)


def test_the_daemon_forgets_its_grants_when_their_pods_have_gone(scene):
    """It would otherwise grow with every pod. A pod that comes back under its uid shows what is still held."""
    node = scene("t4")
    daemon, card = node.start(node.limiters), cards(node.machine)[0]
    node.run(gpu_pod("p", (card, 100, 0)))
    stored = node.api.objects["pods"]["p"]
    node.delete("p")
    node.kubelet.write_checkpoint()

    def held():
        return f'shares_allocated{{device="{card}",vendor="nvidia"}} 1.0' in daemon.get("/metrics")[1]

    wait_for(lambda: not held())
    time.sleep(1)
    node.api.put("pods", stored | {"status": {}})
    time.sleep(0.2)
    assert not held()


def test_untrusted_text_stays_text(node):
    assert "\\x1b[2J" in node.refusal(gpu_pod("p", ("\x1b[2J\nforged", 100, 0)))
    assert "\x1b" not in node.log
    assert "\nforged" not in node.log
    (served,) = node.run(
        pod("q", container({GPU: 1}, "../../escape"), annotations=sized(node, "q", 100)["metadata"]["annotations"])
    )
    assert not any(".." in mount.host_path for mount in served.response.mounts)


def test_a_request_that_differs_from_the_assignment_is_only_reported(node):
    rescaled = pod(
        "p", {GPU: 1, "nvidia.com/gpumem": "3k"}, annotations=sized(node, "p", 100)["metadata"]["annotations"]
    )
    assert limit(node.run(rescaled)[0]) == "100m"
    assert "asks for 3000 MiB" in wait_for(lambda: node.events("AssignmentDiffers"))[0]


def test_volcanos_lock_and_progress(scene):
    node = scene("t4")
    node.start("--scheduler=volcano", node.limiters)
    card = cards(node.machine)[0]
    node.annotate({"hamivgpu": "2026-01-01T00:00:00Z"})
    node.run(volcano_pod("p", (card, 300, 10), (card, 400, 10)))
    assert "hamivgpu" not in node.annotations
    assert (
        node.pod_annotations("p").items()
        >= {
            "volcano.sh/bind-phase": "success",
            "volcano.sh/devices-to-allocate": ";",
            "volcano.sh/vgpu-time": "18446744073709551615",
        }.items()
    )


def test_without_a_scheduler_whole_devices_need_neither_the_api_nor_the_kubelets_list(scene):
    node = scene("910a")
    node.api.intercept = lambda method, path, token: 503
    node.kubelet.throttled_calls = 1
    node.start("--scheduler=none")
    resource = "huawei.com/Ascend910A"
    assert node.env(pod("three", {resource: 3})) == {"ASCEND_VISIBLE_DEVICES": "0,1,2"}
    assert node.env(pod("two", {resource: 2})) == {"ASCEND_VISIBLE_DEVICES": "4,5"}
    assert "devices of one link group" in node.refusal(pod("across", {resource: 3}))
    assert node.kubelet.throttled_calls == 1
    assert [each.ID for each in node.kubelet.devices[resource][7].topology.nodes] == [1]


@pytest.mark.parametrize(("policy", "wanted"), [("pack", ["0", "0", "0"]), ("spread", ["0", "1", "2"])])
def test_without_a_scheduler_an_ascend_share_is_the_smallest_template(scene, policy, wanted):
    node = scene("910b3")
    split = node.write("nodes.yaml", "nodes: [{name: node-1, vDeviceCount: 9}]")
    node.start("--scheduler=none", f"--share-policy={policy}", f"--node-config-file={split}")
    assert len(node.kubelet.healthy(B3)) == 32
    envs = [node.env(pod(f"p{i}", {B3: 1})) for i in range(3)]
    assert envs == [{"ASCEND_VISIBLE_DEVICES": chip, "ASCEND_VNPU_SPECS": "vir05_1c_16g"} for chip in wanted]
    assert "on one chip only" in node.refusal(pod("two", {B3: 2}))
