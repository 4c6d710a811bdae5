"""What `why` says that it did not check of a claim, and what it tells a user who may not read the whole cluster."""

import pytest

from tests.support.claims import GPUS, claiming_pod, every_device, request
from tests.support.pods import GPU, pod
from tests.support.published import device_class, published
from tests.support.saved_claims import (
    ALIAS,
    INDEX,
    OTHER,
    OWN,
    cards,
    constrained,
    from_template,
    resource_slice,
    waiting,
)

NEAR_ANOTHER = {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}}
BOUND = f"cel.bind(own, {OWN}, own.minor == 99)"
DOUBTS = {
    "a selector": (lambda: [*cards(), *waiting(request(GPUS, selector=BOUND))], "NotChecked", "was not evaluated"),
    "a selector that may leave out the faulty card": (
        lambda: [*cards(faulty=[1]), *waiting(every_device(GPUS, selector=BOUND))],
        "NotChecked",
        "was not evaluated",
    ),
    "an error that the scheduler may never meet": (
        lambda: [*cards(), *waiting(request(GPUS, selector=f"{INDEX} == 0 || {OWN}.fast"))],
        "SelectorFails",
        "before it meets",
    ),
    "no classes saved": (
        lambda: [*published("n", "t4"), *waiting(request(ALIAS))],
        "WouldFit",
        "taken to be the chart's",
    ),
    "no classes saved, for a limit": (
        lambda: [*published("n", "t4"), pod("p", {GPU: 1})],
        "NotChecked",
        "DeviceClasses",
    ),
    "no slices saved": (lambda: [cards()[0], *waiting(request(GPUS))], "NotChecked", "ResourceSlices"),
    "no claims saved": (lambda: [*cards(), claiming_pod("p")], "NotChecked", "ResourceClaims"),
    "no templates saved": (lambda: [*cards(), from_template()], "NoSuchClaim", "template exists"),
    "devices on a network": (
        lambda: [
            *cards(),
            resource_slice(nodeName=None, allNodes=True),
            device_class(OTHER, f"device.driver == '{OTHER}'"),
            *waiting(request(GPUS), request(OTHER, name="link")),
        ],
        "NotChecked",
        "several nodes",
    ),
    "counters": (
        lambda: [
            *cards(),
            resource_slice(names=(), devices=[{"name": "d", "consumesCounters": [{}]}]),
            device_class(OTHER, f"device.driver == '{OTHER}'"),
            *waiting(request(GPUS), request(OTHER, name="link")),
        ],
        "NotChecked",
        "counters",
    ),
    "pod affinity": (lambda: [*cards(), *waiting(request(GPUS), spec=NEAR_ANOTHER)], "WouldFit", "its pod affinity"),
    "whole cards of several sizes": (
        lambda: [
            *cards("mixed-models", rules=[{"index": [0, 1, 2, 3], "mode": "whole"}]),
            *waiting(request(GPUS, memory="50Gi")),
        ],
        "NotChecked",
        "defect of the scheduler",
    ),
    "distinct devices": (
        lambda: [*cards("t4"), *constrained(request(GPUS, 2, memory="1Gi"), distinctAttribute=f"{GPUS}/uuid")],
        "TooManyDevices",
        "distinctAttribute",
    ),
}


@pytest.mark.parametrize(("objects", "cause", "words"), DOUBTS.values(), ids=DOUBTS)
def test_what_could_change_the_answer_is_listed_as_not_checked(ask, objects, cause, words):
    (answer,) = ask("why", objects(), "-o", "json").json["pods"]
    assert (answer["cause"], words in " ".join(answer["not_checked"])) == (cause, True), answer


def test_a_miss_stands_whatever_an_unevaluated_selector_leaves(ask):
    (answer,) = ask("why", [*cards(), *waiting(request(GPUS, selector=BOUND, memory="50Gi"))], "-o", "json").json[
        "pods"
    ]
    assert (answer["cause"], answer["not_checked"]) == ("LargerThanAnyDevice", [])


def test_a_search_that_would_not_end_is_given_up(ask):
    requests = [request(GPUS, name=f"r{i}", memory="15Gi") for i in range(17)]
    (answer,) = ask("why", [*cards(), *waiting(*requests)], "-o", "json").json["pods"]
    assert (answer["cause"], "every way" in answer["not_checked"][0]) == ("NotChecked", True)


def test_a_tenant_is_told_the_schedulers_message_and_what_they_may_not_read(dra, cli):
    node = dra("t4", GPUS)
    conditions = [{"type": "PodScheduled", "status": "False", "message": "no room"}]
    node.api.put("pods", pod("waits", {GPU: 1}) | {"status": {"conditions": conditions}})
    node.api.put("pods", pod("typo", {GPU: 1, f"{GPU}mem": "8Gi"}))
    node.api.put("pods", claiming_pod("unclaimed"))
    node.api.intercept = lambda method, path, token: None if "/namespaces/default/" in path else 403
    kubeconfig = f"--kubeconfig={node.folder}/kubeconfig"
    answers = cli("why", "-o", "json", kubeconfig).json["pods"]
    assert [answer["cause"] for answer in answers] == ["MemoryInBytes", "NoSuchClaim", "NotChecked"]
    shown = cli("why", "waits", kubeconfig).out
    assert 'the scheduler says: "no room"' in shown and "not checked: where it fits" in shown
    assert "You may not list nodes of the whole cluster" in shown
    assert cli("why", "-A", kubeconfig).status == 2
