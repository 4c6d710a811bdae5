"""`why` on pods that have a node: those that the kubelet rejected, and those on a faulty device."""

import json

import pytest

from tests.diagnostics.test_inspect import GPU_REGISTER, node
from tests.support.claims import GPUS, claim, claiming_pod
from tests.support.pods import GPU, gpu_pod, pod
from tests.support.published import published

REJECTED = "UnexpectedAdmissionError"
NONE_HEALTHY = f"no healthy devices present; cannot allocate unhealthy devices {GPU}"
TOO_FEW = f"requested number of devices unavailable for {GPU}. Requested: 2, Available: 1"
OUT_OF = f"Pod was rejected: Node didn't have enough resource: {GPU}, requested: 1, used: 0, capacity: 0"


def gpus(*faulty, allocatable=None, remedy="reset"):
    card = {"count": 4, "devmem": 24576, "devcore": 100, "type": "NVIDIA A10"}
    listed = [card | {"id": f"g{i}", "index": i, "health": i not in faulty} for i in (0, 1)]
    described = [{"id": f"g{i}", "vendor": "nvidia", "fault": "XID 79", "remedy": remedy} for i in faulty]
    annotations = {GPU_REGISTER: json.dumps(listed), "hami-plugin.io/devices": json.dumps(described)}
    return node(annotations, {GPU: 8 - 4 * len(faulty) if allocatable is None else allocatable})


def placed(made, phase="Running", on="node-1", **status):
    made["spec"]["nodeName"] = on
    return made | {"status": {"phase": phase, "startTime": "2026-01-01T00:00:00Z", **status}}


def assigned(card="g0", name="p"):
    return gpu_pod(name, (card, 1000, 0))


def rejected(said, reason=REJECTED, made=None, **more):
    message = f"Pod was rejected: Allocate failed due to {said}, which is unexpected" if reason == REJECTED else said
    return placed(made or assigned(), "Failed", reason=reason, message=message, **more)


BEHIND = {
    "every card is dead": ([gpus(0, 1), rejected(NONE_HEALTHY)], "still unhealthy (device 0: XID 79", False),
    "no plugin": ([gpus(allocatable=0), rejected(NONE_HEALTHY)], "no device plugin offers it there now", False),
    "a reboot": ([gpus(), rejected(NONE_HEALTHY)], "before the device plugin had registered", True),
    "an unknown node": ([gpus(), rejected(NONE_HEALTHY, on="gone")], f"no healthy {GPU}", True),
    "a dead card left too few": ([gpus(1), rejected(TOO_FEW)], "unhealthy (device 1: XID 79)", True),
    "others took them": ([gpus(), rejected(TOO_FEW)], "asked for 2 of nvidia.com/gpu, and 1 were free", True),
    "no scheduler": ([gpus(), rejected(TOO_FEW, made=pod("p", {GPU: 2}))], "no scheduler assigned it", False),
    "the plugin was down": ([gpus(), rejected("rpc error: code = Unavailable desc = EOF")], "did not answer", False),
    "another plugin's error": (
        [gpus(), rejected("rpc error: code = Unknown desc = device number not matched")],
        "returned the error: device number not matched;",
        False,
    ),
    "out of the resource": ([gpus(allocatable=0), rejected(OUT_OF, f"OutOf{GPU}")], "no device plugin offers", False),
    "topology": ([gpus(), rejected("Resources cannot be allocated", "TopologyAffinityError")], "NUMA node", False),
    "unknown words": ([gpus(), rejected("something new")], "something new", True),
}


@pytest.mark.parametrize(("items", "words", "has_doubt"), BEHIND.values(), ids=BEHIND)
def test_the_cause_behind_the_kubelets_message_is_given(ask, items, words, has_doubt):
    (answer,) = ask("why", items, "-o", "json").json["pods"]
    assert (answer["cause"], words in answer["message"]) == ("KubeletRejected", True), answer
    assert (bool(answer["not_checked"]), items[1]["status"]["message"] in answer["message"]) == (has_doubt, True)


def test_a_pod_that_the_kubelet_found_no_cpu_for_is_no_device_problem(ask):
    assert ask("why", [gpus(), rejected("too little cpu", "OutOfcpu")], "-o", "json").json["pods"] == []


@pytest.mark.parametrize(
    "status",
    [
        {"phase": "Pending", "state": {"waiting": {"message": "unresolvable CDI devices example.com/gpu=0"}}},
        {"phase": "Failed", "state": {"terminated": {"reason": "StartError", "message": "error running hook #0"}}},
    ],
)
def test_a_runtime_that_cannot_add_the_devices_is_named(ask, status):
    made = placed(assigned(), status["phase"], containerStatuses=[{"name": "main", "state": status["state"]}])
    assert ask("why", [gpus(), made], "-o", "json").json["pods"][0]["cause"] == "RuntimeFailed"


def test_only_the_pods_on_a_dead_card_are_listed(ask):
    pods = [placed(assigned("g0", "sound")), placed(assigned("g1", "hit")), placed(assigned("g1", "done"), "Succeeded")]
    pods[1]["metadata"]["labels"] = {"app": "a"}
    result = ask("why", [gpus(1), *pods], "-o", "json", "-l", "app=a")
    (answer,) = result.json["pods"]
    assert (result.status, answer["name"], answer["cause"], answer["not_checked"]) == (1, "hit", "DeviceFaulty", [])
    assert "it runs, and its device 1 of node-1 (g1) is unhealthy: XID 79" in answer["message"]
    assert len(ask("why", [gpus(1), *pods], "-o", "json").json["pods"]) == 1
    assert ask("why", [gpus(1), *pods], "sound").status == 0


@pytest.mark.parametrize(
    ("items", "doubt"),
    [
        ([gpus(0), placed(assigned(), "Failed")], "before the pod failed"),
        ([gpus(0, remedy="none"), placed(assigned())], "disturbs the pod"),
    ],
)
def test_a_fault_that_need_not_be_the_cause_is_given_with_that_doubt(ask, items, doubt):
    (answer,) = ask("why", items, "-o", "json").json["pods"]
    assert (answer["cause"], doubt in answer["not_checked"][0]) == ("DeviceFaulty", True)


def test_a_pod_whose_card_has_vanished_is_listed(ask):
    (answer,) = ask("why", [gpus(), placed(assigned("g9"))], "-o", "json").json["pods"]
    assert (answer["cause"], "g9" in answer["message"]) == ("DeviceFaulty", True)


def test_every_pod_that_shares_a_claim_on_a_dead_card_is_listed(ask):
    def allocated(name, device):
        results = [{"request": "it", "driver": GPUS, "pool": "node-1", "device": device}]
        return claim(name) | {"status": {"allocation": {"devices": {"results": results}}}}

    pods = [placed(claiming_pod(name)) for name in ("a", "a", "c")]
    pods[1]["metadata"]["name"] = "b"
    items = [
        *published("node-1", "a100", faulty=[2]),
        allocated("a", "hami-gpu-2"),
        allocated("c", "hami-gpu-3"),
        *pods,
    ]
    found = ask("why", items, "-o", "json").json["pods"]
    assert [(answer["name"], answer["cause"]) for answer in found] == [("a", "DeviceFaulty"), ("b", "DeviceFaulty")]
