"""Reading, steering and removing what a tenant can write."""

import asyncio
import fcntl
import gzip
import json
import os
import random
import signal
import struct
from dataclasses import replace

import pytest

from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.pods import Container, Role
from hami_plugin.vendors.ascend import region as vnpu_region
from hami_plugin.vendors.nvidia import region
from hami_plugin.vendors.nvidia.feedback import Feedback
from tests.support.bench import UID
from tests.support.pods import cards, gpu_pod
from tests.support.regions import MIB, OFFSETS, Region
from tests.vendors.test_captures import FOLDER

CAPTURED = FOLDER / "usage/regions"
WRITTEN = json.loads((CAPTURED / "index.json").read_text())["regions"] if CAPTURED.is_dir() else []


def read(folder, *wanted):
    with region.opened(str(folder)) as file:
        controls = region.controls(file)
        return controls, region.card_uses(file, controls.slot_count, set(wanted))


@pytest.mark.parametrize("entry", WRITTEN, ids=[entry["file"] for entry in WRITTEN])
def test_what_the_real_limiters_wrote(tmp_path, entry):
    content, expected = gzip.decompress((CAPTURED / entry["file"]).read_bytes()), entry["expected"]
    if "uuids" not in expected:
        (tmp_path / "vnpu_local_shmem").write_bytes(content)
        assert vnpu_region.used_bytes(str(tmp_path)) == [expected["used_bytes"], *[0] * 7]
        return
    (tmp_path / "x.cache").write_bytes(content)
    controls, uses = read(tmp_path, *expected["uuids"])
    assert [uses[card].total for card in expected["uuids"]] == expected["used_bytes"]
    assert controls[1:] == (
        expected["utilization_switch"],
        expected["recent_kernel"],
        entry["decoded"]["last_kernel_time"],
    )
    live = [slot for slot in entry["decoded"]["slots"] if slot["status"]]
    assert uses[expected["uuids"][0]].busy_percent == sum(slot["sm_percent"][0] for slot in live)


@pytest.mark.parametrize("layout", OFFSETS)
def test_live_processes_are_summed_by_uuid_and_only_for_assigned_cards(tmp_path, layout):
    Region(tmp_path, ["GPU-b", "GPU-a", "GPU-c"], [(1, [10, 20], 70), (0, [500, 500], 9), (2, [1, 2], 70)], layout)
    _, uses = read(tmp_path, "GPU-a", "GPU-b", "GPU-missing", "a")
    assert {card: (use.total // MIB, use.busy_percent) for card, use in uses.items()} == {
        "GPU-b": (11, 100),
        "GPU-a": (22, 100),
    }
    assert uses["GPU-a"].parts == {"context": 2 * MIB, "module": 0, "buffer": 20 * MIB, "offset": 0}


def test_a_process_without_a_host_pid_has_no_utilisation(tmp_path):
    Region(tmp_path, ["GPU-a"]).put(OFFSETS["B"][2] + 4, "<i", 0)
    assert read(tmp_path, "GPU-a")[1]["GPU-a"].busy_percent is None


def test_libvnpus_active_slots(tmp_path):
    slots = struct.pack("<2i8QI4x", 1, 1, 5, 6, *[0] * 6, 1) + struct.pack("<2i8QI4x", 2, 2, 70, *[0] * 7, 0)
    (tmp_path / "vnpu_local_shmem").write_bytes((bytes(1080) + slots).ljust(6200, b"\0"))
    assert vnpu_region.used_bytes(str(tmp_path))[:2] == [5, 6]


@pytest.mark.parametrize("trick", ["truncated", "no magic", "fifo", "link", "linked folder", "lease"])
def test_a_file_that_is_not_a_finished_region_is_no_data(tmp_path, request, trick):
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    theirs.mkdir()
    made = Region(theirs, ["GPU-a"])
    ours.symlink_to(theirs) if trick == "linked folder" else ours.mkdir()
    if trick == "fifo":
        os.mkfifo(ours / "x.cache")
    elif trick == "link":
        (ours / "x.cache").symlink_to(made.path)
    elif trick != "linked folder":
        made = Region(ours, ["GPU-a"])
    if trick == "truncated":
        os.truncate(made.path, 5000)
    elif trick == "no magic":
        made.put(0, "<i", 0)
    elif trick == "lease":
        holder = os.open(made.path, os.O_RDWR)
        request.addfinalizer(lambda: os.close(holder))
        fcntl.fcntl(holder, fcntl.F_SETSIG, signal.SIGWINCH)  # which is ignored
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    with pytest.raises(OSError):
        read(ours, "GPU-a")


def test_a_file_that_is_truncated_while_open_is_neither_read_nor_extended(tmp_path):
    made = Region(tmp_path, ["GPU-a"])
    with region.opened(str(tmp_path), writable=True) as file:
        os.truncate(made.path, 10)
        region.set_switch(file, 1)
        with pytest.raises(OSError, match="cut short"):
            region.controls(file)
    assert made.path.stat().st_size == 10


def test_only_so_many_entries_are_looked_at(tmp_path, monkeypatch):
    for number in range(500):
        (tmp_path / f"{number}.cache").touch()
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda *arguments, **named: opened.append(1) or real(*arguments, **named))
    with pytest.raises(OSError):
        read(tmp_path)
    assert len(opened) == 1 + 64


def test_random_bytes_give_bounded_figures(tmp_path):
    chance = random.Random(1)
    for _ in range(60):
        made = Region(tmp_path, ["GPU-a"], layout=chance.choice("ABC"))
        for offset in (OFFSETS[made.layout][2], made.tail):
            size = 16 if offset == made.tail else 8000
            made.put(offset, f"{size}s", chance.randbytes(size))
        controls, uses = read(tmp_path, "GPU-a")
        assert 0 <= controls.slot_count <= 1024
        assert uses["GPU-a"].total >= 0 <= (uses["GPU-a"].busy_percent or 0) <= 100
        (tmp_path / "vnpu_local_shmem").write_bytes(chance.randbytes(6200))
        assert len(vnpu_region.used_bytes(str(tmp_path))) == 8


class Card:
    """Containers on one node, each given as (priority, seconds since its last kernel, card)."""

    def __init__(self, folder, containers, priorities=True, layout="B"):
        self.feedback, self.now, self.regions, self.pairs = Feedback(priorities), 0, [], []
        for number, (priority, idle, card) in enumerate(containers):
            (here := folder / str(number)).mkdir()
            self.regions.append(Region(here, [card], layout=layout, idle=idle))
            container = Container("main", Role.REGULAR, {"priority": priority})
            self.pairs.append(
                (
                    Allocation(
                        vendor="nvidia",
                        resource="gpu",
                        pod_uid=str(number),
                        container_name="main",
                        shares=(Share(card),),
                        pod=None,
                        container=container,
                    ),
                    str(here),
                )
            )

    def step(self, seconds=5):
        self.now += seconds
        self.feedback.run(self.pairs, "priority", self.now)
        return [each.state for each in self.regions]


@pytest.mark.parametrize("layout", ["A", "B"])
@pytest.mark.parametrize(
    ("containers", "states"),
    [
        ([(1, 0, "a")], ["free"]),
        ([(1, 0, "a"), (1, 60, "a")], ["free", "throttled"]),
        ([(1, 0, "a"), (1, 0, "a")], ["throttled", "throttled"]),
        ([(1, 0, "a"), (0, 0, "a")], ["paused", "free"]),
        ([(1, 0, "a"), (0, 60, "a")], ["free", "throttled"]),
        ([(1, 0, "a"), (0, 0, "b")], ["free", "free"]),
    ],
)
def test_the_rule(tmp_path, layout, containers, states):
    card = Card(tmp_path, containers, layout=layout)
    assert card.step() == states
    card.feedback.stop([folder for _, folder in card.pairs])
    assert {each.state for each in card.regions} == {"throttled"}


def test_under_the_oldest_layout_a_container_is_active_only_while_it_launches(tmp_path):
    card = Card(tmp_path, [(1, 0, "a")], layout="A")
    assert card.step() + card.step() == ["free", "throttled"]


def test_a_priority_that_a_tenant_writes_in_its_region_counts_for_nothing(tmp_path):
    card = Card(tmp_path, [(1, 0, "a"), (1, 0, "a")])
    card.regions[0].put(card.regions[0].tail + 12, "<i", 0)
    assert card.step() == ["throttled", "throttled"]


def test_by_default_it_repairs_and_stands_back_region_by_region(tmp_path):
    card = Card(tmp_path, [(1, 0, "a"), (0, 0, "a")], priorities=False)
    first, second = card.regions
    first.steer(0, 0)
    second.steer(1, -1)
    assert (card.step(), card.feedback.contested) == (["throttled", "throttled"], False)
    first.steer(0, 0)
    assert (card.step(), card.feedback.contested) == (["free", "throttled"], True)
    assert card.step(50) == ["free", "throttled"]
    assert (card.step(15), card.feedback.contested) == (["throttled", "throttled"], True)
    assert (card.step(15), card.feedback.contested) == (["throttled", "throttled"], False)


def test_folders_of_any_depth_and_nameless_ones_are_removed(bench):
    gpu = bench("t4", cleanup_grace=0)
    gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0)))
    parent = gpu.host.path("/usr/local/vgpu/containers")
    here = os.open(parent / f"{UID}_main", os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("d", dir_fd=here)
        deeper = os.open("d", os.O_RDONLY, dir_fd=here)
        os.close(here)
        here = deeper
    os.close(here)
    for name in ("unit_held", "unit_left", "someone-elses"):
        (parent / name).mkdir()
    gpu.allocations = [replace(gpu.allocations[0], pod_uid="another", folder="unit_held")]
    gpu.tidy()
    assert sorted(os.listdir(parent)) == ["someone-elses", "unit_held"]


def test_a_nameless_folder_that_was_just_granted_stays(bench):
    gpu = bench("t4", cleanup_grace=0)
    claim = replace(gpu.claim(gpu_pod("p", (cards(gpu.machine)[0], 1000, 0))), folder="unit_new")
    asyncio.run(gpu.vendor.container_edits(claim, gpu))
    gpu.tidy()
    assert os.listdir(gpu.host.path("/usr/local/vgpu/containers")) == ["unit_new"]


def test_an_adopted_libvnpu_keeps_its_program(bench):
    npu = bench("910b3", node="nodes: [{name: node-1, hami-vnpu-core: true}]", limiter_source=None)
    home = npu.host.path("/usr/local/hami-vnpu-core")
    home.mkdir(parents=True)
    for name in ("libvnpu.so", "limiter"):
        (home / name).write_text(name)
    npu.scan()
    (program,) = home.glob("hami-plugin/*/limiter")
    assert (program.read_text(), os.access(program, os.X_OK)) == ("limiter", True)
