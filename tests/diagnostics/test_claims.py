"""The commands on saved clusters with every shape of ResourceClaim, ResourceSlice and DeviceClass."""

import json

import pytest

from tests.support.claims import GPUS, MIG, NEURONS, claim, claiming_pod, every_device, request

OTHER = "dra.example.com"


def node(device_class=GPUS, count=4, **second):
    """Two devices, of which the second has the given changes."""
    device = {
        "vendor": "nvidia",
        "count": count,
        "resource": device_class,
        "model": "T4",
        "memory": 16000,
        "cores": 100,
    }
    device |= {"vendor": "neuron", "cores": 2} if device_class == NEURONS else {}
    devices = [device | {"id": f"id{i}", "index": i, "published_as": f"d{i}"} | (second if i else {}) for i in (0, 1)]
    return {"kind": "Node", "metadata": {"name": "n", "annotations": {"hami-plugin.io/devices": json.dumps(devices)}}}


def resource_slice(driver=GPUS, names=("d0", "d1"), **spec):
    spec = {"driver": driver, "nodeName": "n", "pool": {"name": "n"}, **spec}
    spec |= {"devices": [{"name": name} for name in names]} if names else {}
    return {"kind": "ResourceSlice", "metadata": {"name": "s"}, "spec": spec}


def device_class(name, *expressions):
    spec = {"selectors": [{"cel": {"expression": text}} for text in expressions]} if expressions else {}
    return {"kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def waiting(*requests, name="p", **more):
    return [claim(name, *requests, **more), claiming_pod(name) | {"status": {"phase": "Pending"}}]


def holder(driver=GPUS, **consumed):
    result = {"request": "it", "driver": driver, "pool": "n", "device": "d1", "consumedCapacity": consumed}
    users = [{"resource": "pods", "name": "holder", "uid": "u"}]
    return claim("held") | {"status": {"allocation": {"devices": {"results": [result]}}, "reservedFor": users}}


@pytest.fixture
def ask(cli, tmp_path):
    def run(command, *items):
        (tmp_path / "cluster").write_text(json.dumps({"kind": "List", "items": items}))
        return json.loads(cli(command, "-f", tmp_path / "cluster", "-o", "json")[1])

    return run


def verdict(ask, *items):
    (answer,) = ask("why", *items)["pods"]
    return answer["cause"], f"{answer['message']}; {answer['remedy']}"


UNUSUAL = {
    "an empty slice of ours": [resource_slice(names=())],
    "an empty slice of another driver": [resource_slice(OTHER, ())],
    "a slice of counters": [resource_slice(names=(), sharedCounters=[{"name": "c", "counters": {}}])],
    "a slice for all nodes": [resource_slice(OTHER, nodeName=None, allNodes=True)],
    "a slice of v1beta1": [resource_slice(names=(), devices=[{"name": "d0", "basic": {"attributes": {"a": {}}}}])],
    "a claim without requests": [{"kind": "ResourceClaim", "metadata": {"name": "c"}, "spec": {"devices": {}}}],
    "a claim of v1beta1": waiting({"name": "it", "deviceClassName": GPUS, "allocationMode": "All"}, name="c"),
    "a request of a later kind": waiting({"name": "it"}, name="c"),
    "a selector of a later kind": waiting({"name": "it", "exactly": {"deviceClassName": GPUS, "selectors": [{}]}})[:1],
    "alternatives": waiting({"name": "it", "firstAvailable": [{"name": "a", "deviceClassName": OTHER}]}, name="c"),
    "all of another driver's devices": waiting(every_device(OTHER), name="c"),
    "an allocation without devices": [claim("c") | {"status": {"allocation": {}}}],
    "a class without selectors": [device_class(GPUS)],
    "an Event without text": [
        {"kind": "Event", "reason": "FailedPrepareDynamicResources", "involvedObject": {"uid": "u"}}
    ],
}


@pytest.mark.parametrize("objects", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_object_changes_no_answer_about_the_rest(ask, objects):
    items = [*objects, node(), resource_slice(), holder(memory="1000Mi", cores="0"), *waiting(request(GPUS, 3))]
    assert {pod["name"]: pod["cause"] for pod in ask("why", *items)["pods"]}["p"] == "TooManyDevices"
    assert [device["memory_used"] for device in ask("inspect", *items)["nodes"][0]["devices"]] == [0, 1000]
    assert ask("capacity", *items)["models"][0]["memory_held_mib"] == 1000


def test_an_empty_slice_offers_nothing(ask):
    (report,) = ask("inspect", node(), resource_slice(names=()))["nodes"]
    assert "SlicesMissing" in [finding["code"] for finding in report["findings"]]


FULL = {"memory": "16000Mi", "cores": "100"}
ALL = {
    "every device is free": ([node(), resource_slice()], "WouldFit", "would fit on n"),
    "a shared device without room is left out": ([node(), resource_slice(), holder(**FULL)], "WouldFit", "on n"),
    "even if it is tainted": ([node(cordoned=True), resource_slice(), holder(**FULL)], "WouldFit", "on n"),
    "a withdrawn device is left out": ([node(fault="XID 79"), resource_slice(names=["d0"])], "WouldFit", "on n"),
    "a faulty device is needed": ([node(fault="XID 79"), resource_slice()], "DeviceFaulty", "unhealthy: XID 79"),
    "a cordoned device is needed": ([node(cordoned=True), resource_slice()], "DeviceCordoned", "uncordon n id1"),
    "a held whole device is needed": (
        [node(count=1), resource_slice(), holder()],
        "SharesFull",
        "All, so it also needs device 1 of n, which is held by default/holder",
    ),
}


@pytest.mark.parametrize(("objects", "cause", "words"), ALL.values(), ids=ALL)
def test_a_request_for_all_devices_is_explained_as_the_scheduler_treats_it(ask, objects, cause, words):
    found, text = verdict(ask, *objects, *waiting(every_device(GPUS)))
    assert (found, words in text) == (cause, True), text


def test_a_request_for_all_devices_needs_at_least_one(ask):
    asked = waiting(every_device(GPUS, memory="20Gi"))
    assert verdict(ask, node(count=1), resource_slice(), *asked)[0] == "LargerThanAnyDevice"


def test_a_request_for_all_devices_leaves_none_for_the_next(ask):
    asked = waiting(every_device(GPUS), request(GPUS, name="more"))
    assert verdict(ask, node(), resource_slice(), *asked)[0] == "MemoryFull"


def test_a_request_for_all_neuron_devices_needs_the_cordoned_one(ask):
    objects = node(NEURONS, cordoned=True), resource_slice(NEURONS), *waiting(every_device(NEURONS))
    assert verdict(ask, *objects)[0] == "DeviceCordoned"


def test_no_device_is_blamed_that_a_selector_may_leave_out(ask):
    asked = waiting(every_device(GPUS, selector="device.attributes['x'].y"))
    cause, text = verdict(ask, node(cordoned=True), resource_slice(), *asked)
    assert (cause, "not evaluated" in text, "allocationMode: All" in text) == ("WouldFit", True, True)


@pytest.mark.parametrize(
    ("known", "cause"),
    [
        (device_class(MIG), "NoSuchResource"),
        (device_class(GPUS, f"device.driver == '{OTHER}'"), "SelectorMismatch"),
        (device_class(GPUS, f"device.driver == '{GPUS}'"), "WouldFit"),
        (device_class(GPUS), "WouldFit"),
    ],
)
def test_a_class_that_is_missing_or_another_drivers_is_named(ask, known, cause):
    assert verdict(ask, node(), resource_slice(), known, *waiting(request(GPUS)))[0] == cause


def test_nvidias_class_is_explained_only_where_our_cards_are_offered(ask):
    asked = waiting(request("gpu.nvidia.com", 3))
    assert verdict(ask, node(), resource_slice(), *asked)[0] == "TooManyDevices"
    assert ask("why", node(NEURONS), resource_slice(NEURONS), *asked)["pods"] == []
