"""The commands on saved clusters under DRA. The Nodes and slices are those that the daemon publishes."""

import json
from pathlib import Path

import pytest
import yaml

from hami_plugin.diagnostics.dra import allocator
from tests.support.claims import GPUS, MIG, NEURONS, NPUS, claim, claiming_pod, every_device, request, user
from tests.support.pods import GPU, LOCK, container, pod
from tests.support.published import CLASSES, device_class, published
from tests.support.saved_claims import (
    ALIAS,
    FULL,
    INDEX,
    IS_CARD,
    NO_SHARING,
    NO_TAINTS,
    OTHER,
    OWN,
    cards,
    from_template,
    holder,
    not_made,
    resource_slice,
    template,
    waiting,
)


@pytest.fixture
def ask(ask):
    def run(command, *items):
        return ask(command, items, "-o", "json").json

    return run


UNUSUAL = {
    "an empty slice of ours": [resource_slice(GPUS, ())],
    "an empty slice of another driver": [resource_slice(OTHER, ())],
    "a slice of counters": [resource_slice(GPUS, (), sharedCounters=[{"name": "c", "counters": {}}])],
    "a slice for all nodes": [resource_slice(nodeName=None, allNodes=True)],
    "a slice of v1beta1": [resource_slice(names=(), devices=[{"name": "d0", "basic": {"attributes": {"a": {}}}}])],
    "a claim without requests": [{"kind": "ResourceClaim", "metadata": {"name": "c"}, "spec": {"devices": {}}}],
    "a claim of v1beta1": waiting({"name": "it", "deviceClassName": GPUS, "allocationMode": "All"}, name="c"),
    "a request of a later kind": waiting({"name": "it"}, name="c"),
    "a selector of a later kind": waiting(
        {"name": "it", "exactly": {"deviceClassName": GPUS, "selectors": [{}]}}, name="c"
    ),
    "alternatives": waiting({"name": "it", "firstAvailable": [{"name": "a", "deviceClassName": OTHER}]}, name="c"),
    "all of another driver's devices": waiting(every_device(OTHER), name="c"),
    "an allocation without devices": [claim("c") | {"status": {"allocation": {}}}],
    "a class without selectors": [device_class("any")],
    "an Event without text": [
        {"kind": "Event", "reason": "FailedPrepareDynamicResources", "involvedObject": {"uid": "u"}}
    ],
}


@pytest.mark.parametrize("objects", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_object_changes_no_answer_about_the_rest(ask, objects):
    items = [*objects, *cards("t4"), holder(0, memory="1000Mi", cores="0"), *waiting(request(GPUS, 3))]
    assert {pod["name"]: pod["cause"] for pod in ask("why", *items)["pods"]}["p"] == "TooManyDevices"
    assert [device["memory_used"] for device in ask("inspect", *items)["nodes"][0]["devices"]] == [1000]
    assert ask("capacity", *items)["models"][0]["memory_held_mib"] == 1000


@pytest.mark.parametrize("device", [{}, {"name": 1}, {"name": "d", "capacity": [1]}, {"name": "d", "taints": [1]}])
def test_a_malformed_slice_is_refused_by_name(cli, tmp_path, device):
    items = [*cards("t4"), resource_slice(names=(), devices=[device]), *waiting(request(GPUS))]
    (tmp_path / "cluster").write_text(json.dumps(items))
    result = cli("why", "-f", tmp_path / "cluster")
    assert (result.status, "malformed" in result.err) == (2, True)


def test_capacity_rounds_up_to_a_template_also_where_the_first_chip_is_whole(cli, tmp_path):
    (tmp_path / "saved").write_text(json.dumps(cards("910b3", rules=[{"index": [0], "mode": "whole"}])))
    (place,) = cli("capacity", "-f", tmp_path / "saved", "--memory=17Gi", "-o", "json").json["fits"]
    assert "rounded to 32768 MiB" in place["note"]


def test_an_empty_slice_offers_nothing(ask):
    (report,) = ask("inspect", cards()[0], resource_slice(GPUS, ()))["nodes"]
    assert "SlicesMissing" in [finding["code"] for finding in report["findings"]]


def locked():
    node, *rest = cards()
    node["metadata"]["annotations"][LOCK] = "2020-01-01T00:00:00Z,default,gone"
    return [node, *rest]


def with_allocatable(items, amounts):
    items[0]["status"]["allocatable"] |= amounts
    return items


def plugin_node(count, **spec):
    amounts = {"pods": "110", GPU: str(count)}
    return {
        "kind": "Node",
        "metadata": {"name": "plugin"},
        "spec": spec,
        "status": {"capacity": amounts, "allocatable": amounts},
    }


def without_extended_resource():
    return [*published("n", "t4"), device_class(GPUS, IS_CARD)]


SEVEN_HELD = [holder(number, **FULL) for number in range(1, 8)]
HALF_HELD = [holder(number, memory="30000Mi", shares="1") for number in range(8)]
ALTERNATIVES = [{"name": "a"} | request(GPUS, 4)["exactly"], {"name": "b"} | request(GPUS, memory="1Gi")["exactly"]]
TOLERANT = request(GPUS)
TOLERANT["exactly"]["tolerations"] = [{"key": "hami-plugin.io/cordoned", "operator": "Exists"}]
BIG = device_class("big", IS_CARD, f"device.capacity['{GPUS}'].memory.isGreaterThan(quantity('20Gi'))")
CASES = {
    # What the pod names
    "no claim": (lambda: [*cards(), holder(), claiming_pod("p")], "NoSuchClaim", "has no ResourceClaim p"),
    "no template": (
        lambda: [*cards(), template("x"), from_template()],
        "NoSuchClaim",
        "no ResourceClaimTemplate share",
    ),
    "no template, by its Event": (
        lambda: [*cards(), from_template(), not_made('resource claim template "share": not found')],
        "NoSuchClaim",
        "no ResourceClaimTemplate share",
    ),
    "a claim over the quota": (
        lambda: [*cards(), template("share"), from_template(), not_made("forbidden: exceeded quota: team")],
        "QuotaExceeded",
        "exceeded quota: team",
    ),
    "no class": (lambda: [*cards(), *waiting(request("huge"))], "NoSuchResource", "DeviceClass huge does not exist"),
    "a class of another driver's making": (
        lambda: [*cards(), device_class(ALIAS, f"device.driver == '{ALIAS}'"), *waiting(request(ALIAS))],
        "SelectorMismatch",
        f"DeviceClass {ALIAS} does not select {GPUS}",
    ),
    "a vendor that no node has": (lambda: [*cards(), *waiting(request(NPUS))], "NoSuchResource", f"the class {NPUS}"),
    "two vendors": (
        lambda: [*cards(), *published("m", "910b3"), *waiting(request(GPUS), request(NPUS, name="more"))],
        "NoSuchResource",
        "together",
    ),
    # Classes and selectors
    "a user's class fits": (lambda: [*cards(), BIG, *waiting(request("big"))], "WouldFit", "on n"),
    "a user's class is full": (lambda: [*cards(), BIG, *HALF_HELD, *waiting(request("big"))], "MemoryF", "holder"),
    "a user's class is empty": (lambda: [*cards("t4"), BIG, *waiting(request("big"))], "SelectorMismatch", "20Gi"),
    "a class reads what the padding lacks": (
        lambda: [*cards(), device_class("new", f"{INDEX} == 1"), *waiting(request("new"))],
        "SelectorFails",
        "DeviceClass new reads 'index', which the device padding-0",
    ),
    "a selector matches nothing": (
        lambda: [*cards(), *waiting(request(GPUS, selector=f"{OWN}.architecture == 'Hopper'"))],
        "SelectorMismatch",
        "Hopper",
    ),
    "a selector matches only a held card": (
        lambda: [*cards(), holder(**FULL), *waiting(request(GPUS, selector=f"{INDEX} == 1"))],
        "MemoryFull",
        "device 1 of n has 0 MiB free; the rest is held by default/holder",
    ),
    "a misspelt attribute": (
        lambda: [*cards(), *waiting(request(GPUS, selector=f"{OWN}.product == 'T4'"))],
        "SelectorFails",
        "its selector reads 'product'",
    ),
    "a misspelt constraint": (
        lambda: [*cards(), *waiting(request(GPUS, 2), matching=f"{GPUS}/link")],
        "SelectorMismatch",
        f"{GPUS}/link', which no device",
    ),
    # Amounts
    "an unknown capacity": (lambda: [*cards(), *waiting(request(GPUS, gpumem=1))], "UnknownCapacity", "memory, cores"),
    "a capacity with a domain": (
        lambda: [*cards(), *waiting(request(GPUS, **{f"{GPUS}/memory": "1Gi"}))],
        "UnknownCapacity",
        f"{GPUS}/memory",
    ),
    "too large": (lambda: [*cards(), *waiting(request(GPUS, memory="41Gi"))], "LargerThanAnyDevice", "has 40960 MiB"),
    "fragments": (lambda: [*cards(), *HALF_HELD, *waiting(request(GPUS, memory="20Gi"))], "MemoryFragmented", "10960"),
    "rounded up to a template": (
        lambda: [
            *cards("910b3", cordoned=range(1, 8)),
            *waiting(*(request(NPUS, name=n, memory="17Gi") for n in "abc")),
        ],
        "DeviceCordoned",
        "uncordon n",
    ),
    "cores": (
        lambda: [*cards("t4"), holder(0, memory="1Gi", cores="90"), *waiting(request(GPUS, memory="1Gi", cores=11))],
        "CoresFull",
        "has 10 cores free",
    ),
    "shares": (
        lambda: [*cards("t4"), holder(0, memory="1Gi", shares="10"), *waiting(request(GPUS, memory="1Gi"))],
        "SharesFull",
        "default/holder",
    ),
    "its own requests": (
        lambda: [*cards("t4"), *waiting(request(GPUS), request(GPUS, name="more"))],
        "MemoryFull",
        "its own other requests",
    ),
    "the first pick must be undone": (
        lambda: [*cards(), *waiting(request(GPUS), request(GPUS, name="more", selector=f"{INDEX} == 0"))],
        "WouldFit",
        "on n",
    ),
    "a later alternative": (
        lambda: [*cards("t4"), *waiting({"name": "it", "firstAvailable": ALTERNATIVES})],
        "WouldFit",
        "n",
    ),
    "no linked pair": (
        lambda: [*cards(), *SEVEN_HELD[::2], *waiting(request(GPUS, 2), matching=f"{GPUS}/linkGroup2")],
        "NoLinkedSet",
        "agree in",
    ),
    # Devices and nodes that are out of service
    "faulty": (lambda: [*cards("t4", faulty=[0]), *waiting(request(GPUS))], "DeviceFaulty", "fell off the bus"),
    "faulty and withdrawn": (
        lambda: [*cards(faulty=[0], features=NO_TAINTS), *SEVEN_HELD, *waiting(request(GPUS))],
        "DeviceFaulty",
        "device 0 of n",
    ),
    "a tolerated taint": (lambda: [*cards("t4", cordoned=[0]), *waiting(TOLERANT)], "WouldFit", "on n"),
    "no slices": (
        lambda: [cards()[0], resource_slice(), *CLASSES, *waiting(request(GPUS))],
        "NoSuchResource",
        "daemon",
    ),
    "an earlier generation": (
        lambda: [
            *cards(),
            resource_slice(GPUS, pool={"name": "n", "generation": 2}, names=()),
            *waiting(request(GPUS)),
        ],
        "NoSuchResource",
        "in no ResourceSlice",
    ),
    "a stale lock": (lambda: [*locked(), *waiting(request(GPUS))], "WouldFit", "on n"),
    "a cordoned node": (lambda: [*cards(unschedulable=True), *waiting(request(GPUS))], "NodeCordoned", "uncordon n"),
    "its own pool is full": (
        lambda: [
            *cards("t4", labels={"pool": "a"}),
            *published("m", "t4"),
            holder(0, memory="15000Mi"),
            *waiting(request(GPUS), spec={"nodeSelector": {"pool": "a"}}),
        ],
        "MemoryFull",
        "m (not matched by its nodeSelector)",
    ),
    "an allocated claim ties it to a node": (
        lambda: [*cards(unschedulable=True), *published("m", "t4"), holder(), claiming_pod("p", user("holder-1"))],
        "NodeCordoned",
        "uncordon n",
    ),
    # allocationMode: All
    "all are free": (lambda: [*cards(), *waiting(every_device(GPUS))], "WouldFit", "on n"),
    "all but one without room, though tainted": (
        lambda: [*cards(cordoned=[1]), holder(**FULL), *waiting(every_device(GPUS))],
        "WouldFit",
        "on n",
    ),
    "all but a withdrawn one": (
        lambda: [*cards(faulty=[1], features=NO_TAINTS), *waiting(every_device(GPUS))],
        "WouldFit",
        "n",
    ),
    "all but an unselected one": (
        lambda: [*cards(faulty=[1]), *waiting(every_device(GPUS, selector=f"{INDEX} != 1"))],
        "WouldFit",
        "on n",
    ),
    "all need a faulty one": (lambda: [*cards(faulty=[1]), *waiting(every_device(GPUS))], "DeviceFaulty", "All, so it"),
    "all need a cordoned one": (
        lambda: [*cards("inf2.24xlarge", cordoned=[1]), *waiting(every_device(NEURONS))],
        "DeviceCordoned",
        "uncordon n",
    ),
    "all need a held whole one": (
        lambda: [*cards(features=NO_SHARING), holder(), *waiting(every_device(GPUS))],
        "SharesFull",
        "All, so it also needs device 1 of n, which is held by default/holder",
    ),
    "all are too small": (
        lambda: [*cards(), *waiting(every_device(GPUS, memory="50Gi"))],
        "LargerThanAnyDevice",
        "51200",
    ),
    "all leave none": (lambda: [*cards(), *waiting(every_device(GPUS), request(GPUS, name="b"))], "MemoryFull", "own"),
    # A class's extended resource
    "a limit fits": (lambda: [*cards(), pod("p", {GPU: 2})], "WouldFit", "on n"),
    "each container's limit counts": (
        lambda: [*cards("t4"), pod("p", container({GPU: 1}, "a"), container({GPU: 1}, "b"))],
        "MemoryFull",
        "its own",
    ),
    "a limit on memory": (lambda: [*cards(), pod("p", {GPU: 1, f"{GPU}mem": 1})], "NoSuchResource", f"offers {GPU}mem"),
    "the limit fits only on a plugin's node": (
        lambda: [*cards("t4", faulty=[0]), plugin_node(1), pod("p", {GPU: 1})],
        "WouldFit",
        "on plugin",
    ),
    "the limit fits only through the class": (
        lambda: [*cards(), plugin_node(1), pod("p", {GPU: 2})],
        "WouldFit",
        "on n",
    ),
    "the limit fits in neither way": (
        lambda: [*cards("t4", faulty=[0]), plugin_node(1, unschedulable=True), pod("p", {GPU: 1})],
        "DeviceFaulty",
        "with a device plugin, every node",
    ),
    "HAMi never uses the class": (
        lambda: [*cards(), pod("p", {GPU: 1}, schedulerName="hami-scheduler")],
        "NoSuchResource",
        GPU,
    ),
    "a departed plugin's resource hides the class": (
        lambda: [*with_allocatable(cards(), {GPU: "0"}), pod("p", {GPU: 1})],
        "NodeFull",
        GPU,
    ),
    "no class serves the limit": (
        lambda: [*without_extended_resource(), pod("p", {GPU: 1})],
        "NoSuchResource",
        "DRAExtendedResource",
    ),
}


@pytest.mark.parametrize(("objects", "cause", "words"), CASES.values(), ids=CASES)
def test_each_cause_is_named_without_doubt(ask, objects, cause, words):
    (answer,) = ask("why", *objects())["pods"]
    assert answer["cause"].startswith(cause) and words in f"{answer['message']}; {answer['remedy']}", answer
    assert answer["not_checked"] == []


@pytest.mark.parametrize(
    ("memory", "cause", "node"),
    [("20Gi", "DeviceFaulty", "broken"), ("30Gi", "MemoryFragmented", "n"), ("50Gi", "LargerThanAnyDevice", "40960")],
)
def test_nodes_without_the_memory_are_not_searched_and_the_nearest_is_still_named(
    ask, monkeypatch, memory, cause, node
):
    searches, run = [], allocator.Search.run
    monkeypatch.setattr(allocator.Search, "run", lambda search: searches.append(search) or run(search))
    small = [item for number in range(10) for item in published(f"small-{number}", "t4")]
    broken = published("broken", "l4", faulty=range(8))
    (answer,) = ask("why", *small, *broken, *cards(), *HALF_HELD, *waiting(request(GPUS, memory=memory)))["pods"]
    assert (answer["cause"], f" {node}" in answer["message"], len(searches) <= 3) == (cause, True, True), answer


def test_one_claim_gets_no_more_devices_than_kubernetes_allows(ask):
    def cause(count):
        return ask("why", *cards(), *waiting(request(GPUS, count, memory="1Mi")))["pods"][0]["cause"]

    assert [cause(allocator.MOST_DEVICES), cause(allocator.MOST_DEVICES + 1)] == ["WouldFit", "TooManyDevices"]


def test_pods_of_other_drivers_are_left_out(ask):
    theirs = [resource_slice(), device_class(OTHER, f"device.driver == '{OTHER}'"), *waiting(request(OTHER))]
    assert ask("why", *cards(), *theirs)["pods"] == []
    assert ask("why", *published("n", "inf2.24xlarge"), *waiting(request(ALIAS)))["pods"] == []
    assert ask("why", *cards(), *waiting(request(MIG)))["pods"]


def test_the_scheduler_is_believed_about_a_class_when_the_classes_were_not_saved(ask):
    items = yaml.safe_load((Path(__file__).parent / "cases/why-claim-nvidia-class.yaml").read_text())["items"]
    (answer,) = ask("why", *items)["pods"]
    assert (answer["cause"], answer["message"]) == ("NoSuchResource", f"the DeviceClass {ALIAS} does not exist")
