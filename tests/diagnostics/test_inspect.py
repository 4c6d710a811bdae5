import json
from datetime import UTC, datetime

import pytest
import yaml

from tests.support.pods import (
    B3,
    CORE,
    GPU,
    LOCK,
    NEURON,
    VGPU,
    ascend_pod,
    container,
    gpu_assignment,
    gpu_pod,
    neuron_pod,
    pod,
)

OLD = "Requesting_2020-01-01 00:00:00"
GPU_REGISTER = "hami.io/node-nvidia-register"


def chip_register(count, word="Ascend910B3"):
    chips = [
        {"id": f"chip{i}", "index": i, "count": count, "devmem": 65536, "devcore": 20, "type": word, "health": True}
        for i in (0, 1)
    ]
    return {f"hami.io/node-register-{word}": json.dumps(chips)}


def node(annotations, allocatable):
    amounts = {"cpu": "8", **{name: str(amount) for name, amount in allocatable.items()}}
    return {
        "kind": "Node",
        "metadata": {"name": "node-1", "annotations": annotations},
        "status": {"capacity": amounts, "allocatable": amounts},
    }


def running(made, phase="Running"):
    return made | {
        "spec": made["spec"] | {"nodeName": "node-1"},
        "status": {"phase": phase, "startTime": "2020-01-01T00:00:00Z"},
    }


@pytest.fixture
def inspect(cli, tmp_path):
    def run(*items, arguments=("-o", "json"), dump=json.dumps):
        (tmp_path / "cluster").write_text(dump({"kind": "List", "items": list(items)}))
        return cli("inspect", "-f", tmp_path / "cluster", *arguments)

    return run


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump], ids=["json", "yaml"])
def test_the_founding_fault_is_explained(inspect, dump):
    result = inspect(node(chip_register(1, "Ascend910B"), {"huawei.com/Ascend910B": 2}), arguments=(), dump=dump)
    assert result.status == 1
    assert "2 Ascend910B chips have count 1 and cannot be shared: the count should be 4" in result.out


def test_a_sound_node_shows_who_holds_what_despite_absent_vendors_handshakes(inspect):
    leftovers = {"hami.io/node-handshake": OLD, "hami.io/node-handshake-Ascend310P": "Deleted_2020-01-01 00:00:00"}
    pods = (
        running(ascend_pod("a", "chip1")),
        running(ascend_pod("b", "chip1")),
        running(ascend_pod("done", "chip1"), "Succeeded"),
    )
    result = inspect(node(chip_register(4) | leftovers, {B3: 8}), *pods)
    (described,) = result.json["nodes"]
    assert (result.status, described["findings"]) == (0, [])
    assert [(d["shares_used"], d["memory_used"]) for d in described["devices"]] == [(0, 0), (2, 32768)]
    assert [each["pod"] for each in described["devices"][1]["pods"]] == ["default/a", "default/b"]


@pytest.mark.parametrize(
    ("key", "value", "resource"),
    [
        (GPU_REGISTER, '[{"id":"g","count":10,"devmem":1000,"devcore":100,"type":"NVIDIA A10","health":true}]', GPU),
        (GPU_REGISTER, "g,10,1000,100,NVIDIA A10,0,true:", GPU),
        (GPU_REGISTER, "g,10,1000,100,NVIDIA A10,0,true,0,hami-core:", GPU),
        ("volcano.sh/node-vgpu-register", "g,10,1000,NVIDIA A10,true:", VGPU),
    ],
)
def test_every_encoding_is_read_and_init_containers_count_as_the_scheduler_counts_them(inspect, key, value, resource):
    text = "g,NVIDIA,900,10:;g,NVIDIA,600,30:;"
    held = pod(
        "p",
        {resource: 1},
        init=[container({resource: 1}, "i")],
        annotations=gpu_assignment(text) | {"volcano.sh/vgpu-ids-new": text},
    )
    result = inspect(
        node({key: value}, {resource: 10, "volcano.sh/vgpu-memory": "1k", "volcano.sh/vgpu-cores": 100}), running(held)
    )
    (device,) = result.json["nodes"][0]["devices"]
    assert (result.status, device["shares"], device["memory_used"], device["cores_used"]) == (0, 10, 900, 30)


CARD = {GPU_REGISTER: "g,10,1000,100,NVIDIA A10,0,true:"}
FAULTS = {
    "NeuronGeometry": [node({}, {NEURON: 4, CORE: 6})],
    "AllocatableDiffers": [node(CARD, {GPU: 1})],
    "AllocatableDiffers volcano": [
        node({"volcano.sh/node-vgpu-register": "g,10,81920,NVIDIA,true,x:"}, {VGPU: 10, "volcano.sh/vgpu-cores": 1})
    ],
    "StaleLock old": [node(CARD | {LOCK: "2020-01-01T00:00:00Z"}, {GPU: 10})],
    "StaleLock malformed": [node(CARD | {LOCK: "a,b"}, {GPU: 10})],
    "StaleLock finished": [
        node(CARD | {LOCK: "2999-01-01T00:00:00Z,default,p"}, {GPU: 10}),
        running(pod("p", {}), "Failed"),
    ],
    "HandshakeDead": [node(CARD | {"hami.io/node-handshake": "Deleted_2020-01-01 00:00:00"}, {GPU: 10})],
    "Overbooked": [node(CARD, {GPU: 10}), *(running(gpu_pod(name, ("g", 600, 0))) for name in "ab")],
    "Overbooked core": [node({}, {NEURON: 2, CORE: 4}), *(running(neuron_pod(name, CORE, 1, {1: 2})) for name in "ab")],
    "DeviceGone": [node(CARD, {GPU: 10}), running(gpu_pod("p", ("elsewhere", 1, 0)))],
    "Unparsable": [node({GPU_REGISTER: '[{"id":"g","count":1.0}]'}, {})],
    "Unparsable pod": [node(CARD, {GPU: 10}), running(gpu_pod("p", ("g", "much", 0)))],
    "Unparsable scores": [node(CARD | {"hami.io/node-nvidia-score": "["}, {GPU: 10})],
}


@pytest.mark.parametrize("case", FAULTS)
def test_each_fault_is_found_and_has_a_remedy(inspect, case):
    result = inspect(*FAULTS[case])
    (finding,) = result.json["nodes"][0]["findings"]
    assert (result.status, finding["code"], finding["severity"]) == (1, case.split()[0], "fault")
    assert finding["remedy"]


def test_a_handshakes_age_alone_is_a_warning_and_a_fresh_lock_is_nothing(inspect):
    fresh = {"hami.io/node-handshake": OLD, LOCK: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ},default,p"}
    result = inspect(node(CARD | fresh, {GPU: 10}))
    assert (result.status, [each["code"] for each in result.json["nodes"][0]["findings"]]) == (0, ["HandshakeOld"])


def test_annotations_cannot_drive_the_terminal(inspect):
    result = inspect(node({GPU_REGISTER: "\x1b[2J,10,1,1,\x07,0,true:", LOCK: "\x1b]0;x"}, {GPU: 10}), arguments=())
    assert "\\x1b[2J" in result.out
    assert result.out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("items", "arguments", "message"),
    [
        ([pod("p", {})], (), "has no Node"),
        ([{"kind": "Node", "metadata": []}], (), "malformed Node"),
        ([node({"a": 1}, {})], (), "malformed Node"),
        ([node({}, {})], ("node-2",), "no node named 'node-2'"),
    ],
)
def test_bad_input_is_named(inspect, items, arguments, message):
    result = inspect(*items, arguments=arguments)
    assert (result.status, message in result.err) == (2, True)


def test_a_device_without_a_memory_size_is_not_shown_as_having_none(inspect):
    card = {"id": "GPU-1", "index": 0, "count": 1, "devmem": 0, "devcore": 100, "type": "NVIDIA GB10", "health": True}
    shown = inspect(node({GPU_REGISTER: json.dumps([card])}, {GPU: 1}), arguments=()).out
    (row,) = [line for line in shown.splitlines() if "0/100" in line]
    assert "MiB" not in row
