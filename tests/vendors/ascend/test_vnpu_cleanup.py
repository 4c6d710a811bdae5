import time
from dataclasses import replace

import pytest

from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.pods import Pod, Role
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, ascend_pod, chips
from tests.support.vnpus import ATTACHED, DETACHED, add_vnpu, change_vnpu, left, recorded_as_ours, remove_vnpu


def admit(npu, name="p", phase="Running", **status):
    """Gives a pod a slice of chip 0."""
    raw = ascend_pod(name, chips(npu.machine)[0])
    npu.grant(raw, uid=name)
    pod = Pod.parse(raw | {"status": {"phase": phase, **status}})
    npu.allocations[-1] = replace(npu.allocations[-1], pod=pod, container=pod.containers[0])


def leak(npu, number, **more):
    """A pod runs on that vNPU, and ends without its being removed."""
    admit(npu)
    add_vnpu(npu.machine, number, ATTACHED, **more)
    npu.tidy()
    npu.allocations.clear()
    change_vnpu(npu.machine, number, container=DETACHED)


@pytest.fixture
def empty(bench):
    made = bench("910b3", cleanup_grace=0)
    made.tidy()
    return made


@pytest.fixture
def npu(empty):
    leak(empty, 100)
    return empty


def assert_only_hand_made_remain(npu, *numbers):
    npu.allocations.clear()
    npu.tidy(2)
    assert left(npu.machine) == list(numbers)
    reports = [problem.message for problem in npu.inventory.problems if "may be hand-made" in problem.message]
    assert all(f"vNPU {number} " in report for number, report in zip(numbers, reports, strict=True))


def test_a_running_pod_keeps_its_unopened_vnpu_until_it_ends(scene):
    node = scene("910b3")
    daemon = node.start("--cleanup-grace=0.5")
    node.run(ascend_pod("running", chips(node.machine)[0]))
    add_vnpu(node.machine, 101, ATTACHED)
    wait_for(lambda: recorded_as_ours(node.folder / "state") == [101], "a listing")
    time.sleep(1.5)
    assert left(node.machine) == [101]
    node.delete("running")
    assert "vNPU 101" in wait_for(lambda: node.events("VnpuDestroyed"))[0]
    assert left(node.machine) == []
    assert 'partition_changes_total{action="VnpuDestroyed",vendor="ascend"} 1.0' in daemon.get("/metrics")[1]


def test_a_hand_made_vnpu_beside_a_pods_own_stays_and_the_leak_goes(empty):
    admit(empty)
    add_vnpu(empty.machine, 100, ATTACHED)
    add_vnpu(empty.machine, 101, DETACHED)
    empty.tidy(2)
    assert_only_hand_made_remain(empty, 101)


def test_two_attached_vnpus_beside_one_pod_both_stay(empty):
    admit(empty)
    add_vnpu(empty.machine, 100, ATTACHED)
    add_vnpu(empty.machine, 101, ATTACHED)
    empty.tidy(2)
    assert_only_hand_made_remain(empty, 100, 101)


def test_two_pods_leak_one_vnpu_each(empty):
    for name, number in (("a", 100), ("b", 101)):
        admit(empty, name)
        add_vnpu(empty.machine, number, ATTACHED)
    empty.tidy()
    assert_only_hand_made_remain(empty)


def test_a_vnpu_that_was_attached_before_the_pod_came_neither_goes_nor_hides_a_leak(empty):
    add_vnpu(empty.machine, 100, ATTACHED)
    empty.tidy()
    admit(empty)
    empty.restart().tidy()
    add_vnpu(empty.machine, 101, ATTACHED)
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


@pytest.mark.parametrize(("phase", "container"), [("Pending", ATTACHED), ("Pending", DETACHED), ("Running", DETACHED)])
def test_a_hand_made_vnpu_is_not_taken_for_that_of_a_pod_which_has_none(empty, phase, container):
    admit(empty, phase=phase)
    add_vnpu(empty.machine, 100, container)
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


def test_a_container_that_waits_to_restart_proves_nothing(empty):
    admit(empty, containerStatuses=[{"name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}])
    add_vnpu(empty.machine, 100, ATTACHED)
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


@pytest.mark.parametrize("ended", ["terminating", "init container"])
def test_a_holder_that_may_have_ended_proves_nothing(empty, ended):
    admit(empty)
    (allocation,) = empty.allocations
    if ended == "terminating":
        empty.allocations = [replace(allocation, pod=replace(allocation.pod, terminating=True))]
    else:
        empty.allocations = [replace(allocation, container=replace(allocation.container, role=Role.INIT))]
    add_vnpu(empty.machine, 100, ATTACHED)
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


@pytest.mark.parametrize("container", [DETACHED, ATTACHED])
def test_a_hand_made_vnpu_that_takes_the_id_between_two_listings_stays(npu, container):
    remove_vnpu(npu.machine, 100)
    add_vnpu(npu.machine, 100, container)
    assert_only_hand_made_remain(npu, 100)


def test_a_hand_made_vnpu_that_follows_a_pod_which_was_never_listed_stays(empty):
    admit(empty)
    add_vnpu(empty.machine, 100, DETACHED)
    assert_only_hand_made_remain(empty, 100)


def test_a_vnpu_that_is_made_anew_just_before_its_destruction_stays(npu):
    async def remake_then_read(read=npu.fresh):
        remove_vnpu(npu.machine, 100)
        add_vnpu(npu.machine, 100, DETACHED)
        return await read()

    npu.fresh = remake_then_read
    assert_only_hand_made_remain(npu, 100)


def test_a_vnpu_that_is_made_anew_during_a_listing_is_not_taken_for_the_listed_one(empty):
    async def list_then_remake(tool, arguments, stdin, execute=empty.host.execute):
        answer = await execute(tool, arguments, stdin)
        if "info-vnpu" in arguments and ATTACHED in answer.stdout:
            time.sleep(0.02)  # files are stamped by a coarse clock
            remove_vnpu(empty.machine, 100)
            add_vnpu(empty.machine, 100, DETACHED)
        return answer

    admit(empty)
    add_vnpu(empty.machine, 100, ATTACHED)
    empty.host.execute = list_then_remake
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


def test_a_vnpu_without_a_device_file_stays(empty):
    admit(empty)
    add_vnpu(empty.machine, 100, ATTACHED)
    (empty.machine.root / "dev/vdavinci100").unlink()
    empty.tidy()
    assert_only_hand_made_remain(empty, 100)


def test_a_record_that_names_only_an_id_and_a_template_proves_nothing(empty, caplog):
    add_vnpu(empty.machine, 100, DETACHED)
    names = ["100 vir05_1c_16g"]
    empty.state.file("ascend-vnpus").save({"0/0": {"known": names, "ours": names, "granted": ["vir05_1c_16g"]}})
    assert_only_hand_made_remain(empty.restart(), 100)
    assert "ascend-vnpus" not in caplog.text


def test_after_a_grant_its_chip_alone_is_listed_without_the_usual_pause(bench):
    npu = bench("910b3")
    npu.tidy()
    admit(npu)
    add_vnpu(npu.machine, 100, ATTACHED)
    npu.host.calls.clear()
    npu.tidy()
    assert (recorded_as_ours(npu.folder / "state"), sum("info-vnpu" in call for call in npu.host.calls)) == ([100], 1)


def test_a_vnpu_that_a_starting_pod_may_own_stays(npu):
    npu.grant(ascend_pod("starting", chips(npu.machine)[0]))
    npu.tidy(2)
    assert left(npu.machine) == [100]


def test_ownership_outlives_a_restart_and_the_grace_period_is_kept(npu):
    npu.restart(cleanup_grace=3600).tidy(2)
    assert left(npu.machine) == [100]
    npu.restart(cleanup_grace=0).tidy()
    assert left(npu.machine) == []


def test_a_hand_made_vnpu_stays_unless_the_operator_says_otherwise(npu):
    npu.tidy()
    add_vnpu(npu.machine, 100, DETACHED)
    npu.tidy(2)
    assert left(npu.machine) == [100]
    assert "may be hand-made" in npu.problems["PartitionLeft"]
    npu.restart(partition_cleanup="all").tidy()
    assert left(npu.machine) == []


def test_nothing_is_destroyed_while_the_api_is_down_or_cleanup_is_off(npu):
    npu.api_down = True
    npu.tidy(2)
    assert "API server is out of reach" in npu.problems["PartitionLeft"]
    npu.api_down = False
    npu.restart(partition_cleanup="off").tidy(2)
    assert "--partition-cleanup is off" in npu.problems["PartitionLeft"]
    assert left(npu.machine) == [100]


def test_a_filtered_card_is_not_touched(npu):
    (npu.folder / "node.yaml").write_text("nodes: [{name: node-1, filterDevices: {index: [0]}}]")
    npu.restart(node_config_file=npu.folder / "node.yaml", partition_cleanup="all").tidy(2)
    assert left(npu.machine) == [100]


def test_exit_status_zero_is_no_proof_that_a_vnpu_is_gone(npu):
    leak(npu, 101, stubborn=True)
    npu.tidy()
    assert "did not destroy the leaked vNPU 101: exit status 0" in npu.problems["PartitionLeft"]
    assert [notice.message for notice in npu.notices] == ["destroyed the leaked vNPU 100 (vir05_1c_16g) on chip 0/0"]


def test_a_vnpu_stays_when_the_fresh_read_shows_a_pod_that_the_cache_lacks(npu):
    npu.grant(ascend_pod("unseen", chips(npu.machine)[0]))
    npu.unwatched, npu.allocations = npu.allocations, []
    npu.tidy(2)
    assert left(npu.machine) == [100]


@pytest.mark.parametrize("readable", ["nothing", "the chip alone"])
def test_a_hold_that_cannot_be_read_stops_the_sweep(npu, readable):
    shares = () if readable == "nothing" else (Share(chips(npu.machine)[0], 16384),)
    npu.allocations = [Allocation(vendor="ascend", resource=B3, pod_uid="uid", container_name="main", shares=shares)]
    npu.tidy(2)
    assert left(npu.machine) == [100]
    npu.allocations = [
        Allocation(vendor="nvidia", resource="nvidia.com/gpu", pod_uid="uid", container_name="main", shares=())
    ]
    npu.tidy()
    assert left(npu.machine) == []


def test_a_vnpu_that_is_opened_between_two_listings_stays(npu):
    async def cached_listing_then_opened(chip, listings=npu.vendor._sweeper._list):
        found = await listings(chip)
        with npu.machine.edit() as state:
            state["ascend"]["devices"][0]["vnpus"][0]["status"] = 1
        return found

    npu.vendor._sweeper._list = cached_listing_then_opened
    npu.tidy()
    assert not [call for call in npu.host.calls if "destroy" in call]


def test_a_vnpu_that_was_there_before_the_first_listing_is_not_taken_for_ours(bench):
    npu = bench("910b3", cleanup_grace=0)
    add_vnpu(npu.machine, 100, DETACHED)
    npu.grant(ascend_pod("p", chips(npu.machine)[0]))
    npu.tidy()
    npu.allocations.clear()
    npu.tidy(2)
    assert left(npu.machine) == [100]
