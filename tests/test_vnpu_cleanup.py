import time

import pytest

from hami_plugin.model import Hold, Share
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, ascend_pod, chips

ATTACHED, DETACHED = "f" * 12, "0" * 12


def add_vnpu(machine, number, container, status=0, **more):
    with machine.edit() as state:
        vnpu = {"id": number, "container": container, "status": status, "template": "vir05_1c_16g", **more}
        state["ascend"]["devices"][0]["vnpus"].append(vnpu)


def left(machine):
    return [vnpu["id"] for vnpu in machine.read()["ascend"]["devices"][0]["vnpus"]]


@pytest.fixture
def npu(bench):
    """A pod was given a slice of chip 0, and has ended without its vNPU being removed."""
    made = bench("910b3", cleanup_grace=0)
    made.tidy()
    made.grant(ascend_pod("p", chips(made.machine)[0]))
    add_vnpu(made.machine, 100, DETACHED)
    made.holds.clear()
    return made


def test_a_running_pod_keeps_its_unopened_vnpu_and_an_orphan_goes(scene):
    node = scene("910b3")
    daemon = node.start("--cleanup-grace=0.5")
    listed = node.folder / "state/ascend-vnpus.json"
    wait_for(lambda: listed.exists() and '"0/0"' in listed.read_text(), "a first listing of that chip")
    node.run(ascend_pod("running", chips(node.machine)[0]))
    add_vnpu(node.machine, 101, ATTACHED)
    add_vnpu(node.machine, 100, DETACHED)
    assert "vNPU 100" in wait_for(lambda: node.events("VnpuDestroyed"))[0]
    time.sleep(1.5)
    assert left(node.machine) == [101]
    assert 'partition_changes_total{action="VnpuDestroyed",vendor="ascend"} 1.0' in daemon.get("/metrics")[1]
    node.delete("running")
    wait_for(lambda: not left(node.machine), "the second vNPU to go")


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
    add_vnpu(npu.machine, 101, DETACHED, stubborn=True)
    npu.tidy()
    assert "did not destroy the leaked vNPU 101: exit status 0" in npu.problems["PartitionLeft"]
    assert [notice.message for notice in npu.notices] == ["destroyed the leaked vNPU 100 (vir05_1c_16g) on chip 0/0"]


def test_a_vnpu_stays_when_the_fresh_read_shows_a_pod_that_the_cache_lacks(npu):
    npu.grant(ascend_pod("unseen", chips(npu.machine)[0]))
    npu.unwatched, npu.holds = npu.holds, []
    npu.tidy(2)
    assert left(npu.machine) == [100]


@pytest.mark.parametrize("readable", ["nothing", "the chip alone"])
def test_a_hold_that_cannot_be_read_stops_the_sweep(npu, readable):
    shares = () if readable == "nothing" else (Share(chips(npu.machine)[0], 16384),)
    npu.holds = [Hold("ascend", B3, "uid", "main", shares)]
    npu.tidy(2)
    assert left(npu.machine) == [100]
    npu.holds = [Hold("nvidia", "nvidia.com/gpu", "uid", "main", ())]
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
    npu.holds.clear()
    npu.tidy(2)
    assert left(npu.machine) == [100]
