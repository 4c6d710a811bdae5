import contextlib
import itertools
import json

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia import simulator_mig as mig
from tests.support.bench import UID
from tests.support.pods import GPU, cards, gpu_pod, pod
from tests.support.stage import patched

MIG_NODE = {"nodeconfig": [{"name": "node-1", "operatingmode": "mig"}]}
SIZES = {"1g.5gb": (4864, 1), "2g.10gb": (9984, 2), "3g.20gb": (20096, 4)}


def mig_pod(machine, name, profile, start):
    card, (memory, size) = cards(machine)[0], SIZES[profile]
    made = gpu_pod(name, (card, memory, 15))
    entry = {"containerIndex": 0, "deviceIndex": 0, "gpuUUID": card, "profile": profile}
    made["metadata"]["annotations"]["hami.io/vgpu-mig-allocations"] = json.dumps(
        [entry | {"placement": {"start": start, "size": size}}]
    )
    return made


def card(machine):
    return machine.read()["nvidia"]["devices"][0]


def starts(machine):
    return sorted(each["start"] for each in card(machine)["instances"])


def by_hand(machine, *requests, index=0):
    machine.call("nvidia-smi", ["-i", str(index), "-mig", "1"])
    for request in requests:
        assert machine.call("nvidia-smi", ["mig", "-i", str(index), "-cgi", request, "-C"]).status == 0


def change_card(machine, **fields):
    with machine.edit() as state:
        state["nvidia"]["devices"][0] |= fields


@pytest.fixture
def gpu(bench):
    made = bench("a100-single", node=MIG_NODE)
    made.tidy()
    made.notices.clear()
    return made


def test_static_instances_are_followed_with_their_cdi_spec(scene):
    node, small = scene("a100"), "nvidia.com/mig-1g.5gb"
    by_hand(node.machine, "19:0", "9:4")
    node.start("--mig-strategy=mixed", "--device-list-strategy=cdi-cri", node.limiters)
    assert {name: len(ids) for name, ids in node.kubelet.devices.items()} == {
        GPU: 70,
        small: 1,
        "nvidia.com/mig-3g.20gb": 1,
    }
    (first,) = node.run(pod("first", {small: 1}))
    by_hand(node.machine, "19:1")
    node.wait_healthy(small, 2)
    (second,) = node.run(pod("second", {small: 1}))
    assert second.response.cdi_devices[0].name == f"k8s.device-plugin.nvidia.com/gpu={second.ids[0]}"
    assert not second.response.mounts
    assert second.ids[0] in (node.host_root / "var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json").read_text()
    for step in ("-dci", "-dgi"):
        node.machine.call("nvidia-smi", ["mig", "-i", "0", "-gi", "2", step])
    node.wait_healthy("nvidia.com/mig-3g.20gb", 0)
    assert first.ids[0] in node.kubelet.healthy(small)


def test_the_single_strategy_offers_instances_as_gpus(bench):
    gpu = bench("a100-single", mig_strategy="single", pass_device_specs=True)
    by_hand(gpu.machine, "14:0", "14:2")
    uuids = [uuid for uuid, _ in mig.devices(card(gpu.machine))]
    assert [unit.id for unit in gpu.scan().resources[0].units()] == uuids
    grant = gpu.grant(gpu_pod("p", (uuids[1], 9984, 0)))
    assert (grant.env, grant.mounts) == ({"NVIDIA_VISIBLE_DEVICES": uuids[1]}, [])
    assert "/dev/nvidia-caps/nvidia-cap39" in grant.device_files
    by_hand(gpu.machine, "19:6")
    assert not gpu.scan().resources
    assert "use mixed" in gpu.problems["MigLayoutInvalid"]


def test_a_card_in_mig_mode_is_not_offered_whole(bench):
    gpu = bench("a100")
    by_hand(gpu.machine, index=3)
    assert [device.index for device in gpu.scan().devices if not device.shares] == [3]


def test_profiles_and_placements_are_published(gpu):
    (entry,) = json.loads(gpu.desired_node()["hami.io/node-nvidia-register"])
    assert (entry["count"], entry["mode"]) == (7, "mig")
    assert [each["name"] for each in entry["migProfiles"]] == ["1g.5gb", "2g.10gb", "3g.20gb", "7g.40gb"]
    placements = [{"start": 0, "size": 4}, {"start": 4, "size": 4}]
    assert entry["migProfiles"][2] == {
        "name": "3g.20gb",
        "memoryMB": 20096,
        "core": 43,
        "sliceCount": 3,
        "placements": placements,
    }


@pytest.mark.parametrize(
    "settings", [{"config": "nvidia: {knownMigGeometries: [{models: [A30]}]}"}, {"scheduler": "volcano"}]
)
def test_the_template_form_is_refused_by_name(bench, settings):
    gpu = bench("a100-single", node=MIG_NODE, **settings)
    assert not gpu.scan().resources
    assert "knownMigGeometries" in gpu.problems["ConfigInvalid"]


def test_mig_is_not_switched_on_under_a_process(bench):
    gpu = bench("a100-single", node=MIG_NODE)
    change_card(gpu.machine, processes=[{"pid": 4242, "mib": 500}])
    gpu.tidy()
    assert not card(gpu.machine)["mig"]
    assert "may be using the card" in gpu.problems["PartitionLeft"]


@pytest.mark.parametrize("seen_by", ["allocations", "unwatched"])
@pytest.mark.parametrize("readable", [True, False])
def test_mig_is_not_switched_on_under_a_pod(bench, seen_by, readable):
    gpu = bench("a100-single", node=MIG_NODE)
    getattr(gpu, seen_by).append(
        Allocation(
            vendor="nvidia",
            resource=GPU,
            pod_uid=UID,
            container_name="main",
            shares=(Share(cards(gpu.machine)[0]),) * readable,
        )
    )
    gpu.tidy()
    assert not card(gpu.machine)["mig"]


@pytest.mark.parametrize("occasion", ["tidying", "a new pod"])
def test_an_instance_stays_when_the_fresh_read_shows_a_pod_that_the_cache_lacks(gpu, occasion):
    gpu.grant(mig_pod(gpu.machine, "p", "2g.10gb", 2))
    gpu.unwatched, gpu.allocations = gpu.allocations, []
    if occasion == "tidying":
        gpu.tidy()
    else:
        with pytest.raises(Refusal, match="still holds"):
            gpu.grant(mig_pod(gpu.machine, "new", "1g.5gb", 3), uid="new")
    assert starts(gpu.machine) == [2]


def test_an_instance_that_someone_else_made_again_is_spared(gpu):
    gpu.grant(mig_pod(gpu.machine, "p", "2g.10gb", 2))
    gpu.allocations.clear()
    change_card(gpu.machine, instances=[card(gpu.machine)["instances"][0] | {"id": 6}])
    gpu.tidy()
    assert "made again by someone else" in gpu.problems["PartitionLeft"]
    gpu.tidy()
    assert starts(gpu.machine) == [2]


def test_an_instance_from_after_a_reboot_is_not_ours_because_the_journal_had_its_place(gpu):
    gpu.grant(mig_pod(gpu.machine, "p", "2g.10gb", 2))
    gpu.allocations.clear()
    with gpu.machine.edit() as state:
        state["boot"] = "another"
    gpu.restart().tidy()
    assert starts(gpu.machine) == [2]


def test_no_instance_is_made_that_the_journal_cannot_record(gpu):
    (gpu.folder / "state/nvidia-mig.json").mkdir()
    with pytest.raises(Refusal, match="--state-dir"):
        gpu.grant(mig_pod(gpu.machine, "p", "2g.10gb", 2))
    assert starts(gpu.machine) == []


def test_an_instance_lives_until_its_pod_has_really_ended(gpu):
    grant = gpu.grant(mig_pod(gpu.machine, "p", "2g.10gb", 2))
    assert grant.made == [{"migUUID": grant.env["NVIDIA_VISIBLE_DEVICES"], "gpuInstanceID": 4, "computeInstanceID": 0}]
    situations = (gpu.allocations, set(), False), ([], {UID}, False), ([], set(), True)
    for situation in situations:
        gpu.allocations, gpu.lingering, gpu.api_down = situation
        gpu.restart().tidy()
        assert starts(gpu.machine) == [2]
    gpu.api_down = False
    gpu.restart(partition_cleanup="off").tidy()
    assert starts(gpu.machine) == [2]
    gpu.restart(partition_cleanup="owned").tidy()
    assert (starts(gpu.machine), [notice.action for notice in gpu.notices]) == (
        [],
        ["MigInstanceCreated", "MigInstanceDestroyed"],
    )


def test_a_new_pod_takes_the_place_of_an_ended_one_but_not_of_a_live_or_busy_one(gpu):
    gpu.grant(mig_pod(gpu.machine, "old", "1g.5gb", 1))
    new = mig_pod(gpu.machine, "new", "2g.10gb", 0)
    with pytest.raises(Refusal, match="still holds"):
        gpu.grant(new, uid="new")
    gpu.allocations.clear()
    (instance,) = card(gpu.machine)["instances"]
    change_card(gpu.machine, instances=[instance | {"busy": True}])
    with pytest.raises(Refusal, match="In use by another client"):
        gpu.grant(new, uid="new")
    change_card(gpu.machine, instances=[instance])
    gpu.grant(new, uid="new")
    assert starts(gpu.machine) == [0]


def test_an_instance_is_given_again_only_to_its_own_pod_and_place(gpu):
    first = gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0))
    assert (gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0)).env, len(gpu.notices)) == (first.env, 1)
    for profile, uid in (("1g.5gb", "another"), ("2g.10gb", UID)):
        with pytest.raises(Refusal, match="still holds"):
            gpu.grant(mig_pod(gpu.machine, "p", profile, 0), uid=uid)


def test_a_force_deleted_pods_instance_is_not_destroyed_before_the_kubelet_is_done(gpu, monkeypatch):
    gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 1))
    gpu.allocations, gpu.lingering, while_lingering = [], {UID}, []

    def cached():
        while_lingering.append(starts(gpu.machine))
        gpu.lingering = {UID} if len(while_lingering) < 2 else set()
        return gpu.snapshot([])

    monkeypatch.setattr(gpu, "cached", cached)
    gpu.grant(mig_pod(gpu.machine, "q", "2g.10gb", 0), uid="another")
    assert (while_lingering, starts(gpu.machine)) == ([[1], [1]], [0])


def test_a_hand_made_instance_is_not_adopted_for_a_pod_that_has_another(gpu):
    gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0))
    by_hand(gpu.machine, "19:3")
    gpu.tidy()
    gpu.allocations = []
    gpu.tidy()
    assert starts(gpu.machine) == [3]


@pytest.mark.parametrize("vanished", [False, True])
def test_an_ended_pod_leaves_neither_an_instance_nor_an_entry(gpu, vanished):
    gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 0))
    gpu.allocations = []
    if vanished:
        change_card(gpu.machine, instances=[])
    gpu.tidy()
    assert (starts(gpu.machine), gpu.state.file("nvidia-mig").load()) == ([], {"instances": []})


def test_a_partial_failure_is_rolled_back(gpu):
    change_card(gpu.machine, compute_fails=True)
    with pytest.raises(Refusal, match="Failed to create compute instances"):
        gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 3))
    assert starts(gpu.machine) == []


def test_a_hand_made_instance_is_left_alone_and_its_place_withdrawn(gpu):
    by_hand(gpu.machine, "9:0")
    with pytest.raises(Refusal, match="did not make"):
        gpu.grant(mig_pod(gpu.machine, "p", "3g.20gb", 0))
    gpu.tidy()
    assert starts(gpu.machine) == [0]
    assert {each.name: each.starts for each in gpu.inventory.devices[0].profiles} == {
        "1g.5gb": (4, 5, 6),
        "2g.10gb": (4,),
        "3g.20gb": (4,),
    }


def test_a_profile_larger_than_what_was_charged_is_refused(gpu):
    greedy = mig_pod(gpu.machine, "p", "3g.20gb", 0)
    greedy["metadata"]["annotations"]["hami.io/vgpu-devices-allocated"] = f"{cards(gpu.machine)[0]},NVIDIA,4864,15:;"
    with pytest.raises(Refusal, match="larger than the 4864 MiB"):
        gpu.grant(greedy)


def test_a_lost_journal_is_rebuilt_from_the_kubelets_record_and_a_reboot_restores_instances(gpu):
    granted = gpu.grant(mig_pod(gpu.machine, "p", "1g.5gb", 5)).env["NVIDIA_VISIBLE_DEVICES"]
    (gpu.folder / "state/nvidia-mig.json").write_text("{")
    gpu.restart().tidy()
    with gpu.machine.edit() as state:
        state["boot"], state["nvidia"]["devices"][0]["instances"] = "another", []
    gpu.restart().tidy()
    assert [uuid for uuid, _ in mig.devices(card(gpu.machine))] == [granted]
    gpu.allocations.clear()
    gpu.tidy()
    assert starts(gpu.machine) == []


CRASH = """
import os, pathlib
from hami_plugin.vendors.nvidia.dynamic_mig import DynamicMig
from hami_plugin.simulation.machine import Machine
fuse = pathlib.Path({fuse!r})
def step():
    if fuse.exists():
        left = int(fuse.read_text())
        fuse.write_text(str(left - 1))
        if left == 0:
            fuse.unlink()
            os.kill(os.getpid(), 9)
def around(owner, name, counts):
    original = getattr(owner, name)
    def wrapped(*arguments, **named):
        counts(arguments) and step()
        result = original(*arguments, **named)
        counts(arguments) and step()
        return result
    setattr(owner, name, wrapped)
around(DynamicMig, "_write", lambda arguments: True)
around(Machine, "call", lambda arguments: {{"-cgi", "-dci", "-dgi"}} & set(arguments[2]))
"""


def test_a_kill_between_any_two_steps_destroys_nothing_in_use_and_leaks_nothing(scene):
    node = scene("a100-single")
    fuse, settings = node.folder / "fuse", f"--node-config-file={node.write('config.json', MIG_NODE)}"
    launcher = patched(CRASH.format(fuse=str(fuse)))
    daemon = node.start(settings, launcher=launcher)
    node.run(mig_pod(node.machine, "bystander", "3g.20gb", 4))
    untouched = card(node.machine)["instances"]
    for steps in itertools.count():
        fuse.write_text(str(steps))
        with contextlib.suppress(Rejected):
            node.run(mig_pod(node.machine, "victim", "2g.10gb", 0))
        node.delete("victim")
        journal = node.folder / "state/nvidia-mig.json"
        wait_for(
            lambda daemon=daemon, journal=journal: (
                daemon.process.poll() is not None or journal.read_text().count("pod_uid") == 1
            )
        )
        if fuse.exists() and daemon.process.poll() is None:
            break
        daemon = node.start(settings, launcher=launcher)
        wait_for(lambda journal=journal: journal.read_text().count("pod_uid") == 1, "the journal to settle")
        assert card(node.machine)["instances"] == untouched, f"killed at step {steps}"
    assert steps >= 11  # before and after each of: intent, create, record, two destroys, forget
    assert card(node.machine)["instances"] == untouched
