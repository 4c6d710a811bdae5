"""What the first release stored and offered must keep working. `released/` was written by its code."""

import json
import shutil
from pathlib import Path

import pytest

from hami_plugin.frontends.device_plugin.status_resources import StatusResources
from hami_plugin.host.state import StateDirectory
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import CORE, GPU, VGPU_MEMORY, cards, chips

RELEASED = Path(__file__).with_name("released")
MACHINE = json.loads((RELEASED / "machine.json").read_text())
CHIP = "huawei.com/Ascend310P"


@pytest.fixture
def node(scene):
    made = scene(MACHINE["profile"])
    with made.machine.edit() as state:
        state |= json.loads(json.dumps(MACHINE))
    shutil.copytree(RELEASED / "state", made.folder / "state")
    made.state = StateDirectory(made.folder / "state", MACHINE["profile"])
    made.arguments.append(f"--node-config-file={made.write('broken.yaml', '[')}")
    return made


def assert_all_is_remembered(node):
    """With no CLI, no API server and no config, only the state directory can have told the daemon this."""
    shutil.rmtree(node.folder / "state/requests")
    with node.machine.edit() as state:
        state["delay"] = 3600
    node.api.intercept = lambda method, path, token: 503
    node.start(ready=False)
    for resource, listed, healthy in ((CHIP, 20, 15), (CORE, 16, 12), (GPU, 21, 7)):
        node.wait_healthy(resource, healthy)
        assert len(node.kubelet.devices[resource]) == listed
    assert node.kubelet.healthy(CHIP)[0] == f"{chips(node.machine)[0]}-0"
    assert not any(word in node.log for word in ("damaged", "unknown form"))


def test_the_released_state_directory_opens_whole(node):
    assert_all_is_remembered(node)
    assert StatusResources(node.state).names == {VGPU_MEMORY}


def with_a_new_field(value):
    if isinstance(value, list):
        return list(map(with_a_new_field, value))
    if not isinstance(value, dict):
        return value
    is_record = bool(value.keys() & {"facts", "index", "card", "boot", "known", "sources", "labels", "instances"})
    return {key: with_a_new_field(each) for key, each in value.items()} | ({"later": [1]} if is_record else {})


def test_fields_that_a_later_release_adds_are_ignored(node):
    for path in RELEASED.glob("state/*.json"):
        file = node.state.file(path.stem)
        file.save(with_a_new_field(file.load()))
    assert_all_is_remembered(node)


@pytest.mark.parametrize("junk", [7, [{"index": "x"}], {"a": []}])
def test_state_of_another_form_is_dropped_and_the_hardware_is_asked(node, junk):
    for path in RELEASED.glob("state/*.json"):
        file = node.state.file(path.stem)
        stored = file.load()
        file.save({"facts": dict.fromkeys(stored["facts"], junk)} if "facts" in stored else dict.fromkeys(stored, junk))
    node.write("broken.yaml", "{}")
    node.start(node.limiters, ready=False)
    node.wait_healthy(CHIP, 21)
    assert "unknown form" in node.log


def test_released_partitions_and_requests_are_acted_on_and_the_records_keep_their_fields(node):
    with node.machine.edit() as state:
        state["ascend"]["devices"][0]["vnpus"][0]["container"] = "0" * 12
        state["ascend"]["devices"][2]["fault"] = "lost"
    node.api.patch("nodes", "node-1", {"metadata": {"labels": {"pool": "small"}}})
    node.start("--cleanup-grace=0", ready=False)
    wait_for(lambda: node.events("MigInstanceDestroyed"), "the leftover to go")
    # That release called a vNPU ours on evidence that also fits a hand-made one.
    wait_for(lambda: any("vNPU 100 is idle" in message for message in node.events("PartitionLeft")), "the report")
    assert not node.events("VnpuDestroyed")
    node.wait_healthy(GPU, 14)
    assert {each.rpartition("-")[0] for each in node.kubelet.healthy(GPU)} == set(cards(node.machine)[::2])
    assert chips(node.machine)[2] not in json.dumps(node.state.file("ascend").load())
    # The first release cannot start on a record with a field that it lacks, so this is what a rollback needs.
    for vendor, key in (("ascend", "chips"), ("neuron", "devices"), ("nvidia", "gpus")):
        before, after = (
            each.file(vendor).load()["facts"][key][0] for each in (StateDirectory(RELEASED / "state"), node.state)
        )
        assert after.keys() == before.keys()
