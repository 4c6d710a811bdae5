"""What the vendor finds in sysfs and through amd-smi, and what it makes of faults."""

import asyncio
import shutil
import threading

import pytest

from hami_plugin.model import topology
from hami_plugin.model.faults import Remedy
from hami_plugin.vendors.amd import kfd
from hami_plugin.vendors.amd.cards import smi_uuid
from tests.support.amd import AMD, HAMI_2_9

NODES = kfd.NODES.lstrip("/")


@pytest.fixture
def amd(bench):
    return lambda profile, **more: bench(profile, **{"scheduler": "none", **more})


def offered(inventory):
    return [device for device in inventory.devices if device.shares]


def counts(inventory):
    return {resource.name: sum(resource.counts()) for resource in inventory.resources}


def faults(inventory):
    return {device.index: device.fault for device in inventory.devices if device.fault}


def edit_card(node, index, **values):
    with node.machine.edit() as state:
        state["amd"]["devices"][index] |= values


@pytest.mark.parametrize(
    ("profile", "count", "model", "memory", "units"),
    [
        ("mi210", 8, "AMD Instinct MI210", 65520, 104),
        ("mi300x-cpx", 16, "AMD Instinct MI300X", 24574, 38),
        ("rx6600", 2, "AMD gfx1032 73ff", 8176, 28),
        ("strix-halo", 1, "AMD gfx1151 1586", 32768, 40),
    ],
)
def test_sysfs_alone_describes_every_kind_of_gpu(amd, profile, count, model, memory, units):
    node = amd(profile)
    node.machine.set_mood("amd-smi", "missing")
    found = offered(node.scan())
    assert {(device.model, device.memory_mib, device.cores) for device in found} == {(model, memory, units)}
    assert (len({device.id for device in found}), counts(node.inventory), node.problems) == (count, {AMD: count}, {})


def test_a_card_has_the_id_that_amd_smi_shows():
    assert smi_uuid(0x67E6B9A3DE1AF8C2, 0x740F) == "67ff740f-0000-1000-80e6-b9a3de1af8c2"


def test_ids_outlast_a_driver_that_gives_each_partition_its_own_unique_id(amd):
    node = amd("mi300x-mixed")
    before = [device.id for device in node.scan().devices]
    assert before[2:5] == [before[2], f"{before[2]}-p0", f"{before[2]}-p1"]
    with node.machine.edit() as state:
        state["amd"]["rocm"] = 7
    shutil.rmtree(node.folder / "state")
    assert [device.id for device in node.restart().scan().devices] == before


def test_a_failed_read_changes_no_id_and_no_mode(amd):
    node = amd("mi300x-cpx", amd_resource_naming="mixed")
    before = node.scan().resources
    for name in ("unique_id", "current_compute_partition"):
        (node.machine.root / "sys/bus/pci/devices/0000:c1:00.0" / name).unlink()
    assert node.restart().scan().resources == before


def test_cards_with_one_serial_number_get_ids_of_their_own_and_keep_them(amd):
    node = amd("mi210")
    edit_card(node, 1, serial=node.machine.read()["amd"]["devices"][0]["serial"])
    ids = [device.id for device in node.scan().devices]
    assert len(set(ids)) == 8
    node.machine.set_fault("amd", 0, "lost")
    assert [device.id for device in node.scan().devices] == ids


def test_a_lost_card_stays_with_a_fault_while_the_others_get_new_device_files(amd):
    node = amd("mi210")
    ids = [device.id for device in node.scan().devices]
    node.machine.set_fault("amd", 2, "lost")
    after = node.scan()
    assert [device.id for device in after.devices] == ids
    assert {index: fault.from_device for index, fault in faults(after).items()} == {2: True}
    assert after.devices[3].minor == 130
    node.vendor.forget(ids[2])
    assert len(node.scan().devices) == 7


def test_a_card_that_the_driver_drops_for_a_moment_is_no_ground_for_eviction(amd):
    node = amd("mi210")
    node.scan()
    shutil.rmtree(node.machine.root / NODES / "4")
    assert {index: fault.from_device for index, fault in faults(node.scan()).items()} == {2: False}


def test_an_unreadable_partition_shrinks_no_card(amd):
    node = amd("mi300x-cpx")
    node.scan()
    (node.machine.root / NODES / "4/properties").unlink()
    found = node.scan()
    assert (counts(found), list(faults(found))) == ({AMD: 16}, [0])
    assert "run the daemon privileged" in node.problems["QueryFailed"]


def test_a_missing_device_file_costs_only_its_partition(amd):
    node = amd("mi300x-cpx")
    (node.machine.root / "dev/dri/renderD130").unlink()
    (faulty,) = [device for device in node.scan().devices if device.fault]
    assert (faulty.id[-3:], str(faulty.fault)) == ("-p2", "/dev/dri/renderD130 is missing")


def test_display_graphics_is_offered_only_on_request(amd):
    node = amd("ryzen-display")
    found = node.scan()
    assert (found.devices, found.problems, node.host.calls) == ((), (), [])
    assert "--amd-display-graphics" in found.absence
    assert counts(node.restart(amd_display_graphics=True).scan()) == {AMD: 1}
    assert node.restart(amd_display_graphics=False).scan().absence


@pytest.mark.parametrize(("profile", "is_problem"), [("ryzen-display", False), ("rx6600", False), ("mi210", True)])
def test_only_an_instinct_card_without_its_driver_is_a_problem(amd, profile, is_problem):
    node = amd(profile)
    shutil.rmtree(node.machine.root / "sys/class/kfd")
    assert [problem.blocking for problem in node.scan().problems] == ([True] if is_problem else [])


def test_a_node_without_amd_hardware_runs_nothing_and_stores_nothing_for_it(scene):
    node = scene("t4")
    daemon = node.start(node.limiters)
    written = [*node.annotations, *node.api.node["metadata"]["labels"], *node.kubelet.devices]
    written += [file.name for file in (node.folder / "state").iterdir()]
    assert [name for name in written if "amd" in name.lower()] == []
    assert "amd" not in (node.log + daemon.get("/metrics")[1]).lower()


@pytest.mark.parametrize(
    ("naming", "profile", "expected"),
    [
        ("single", "mi300x-cpx", {AMD: 16}),
        ("mixed", "mi300x-cpx", {"amd.com/cpx_nps4": 16}),
        ("mixed", "mi300x-mixed", {"amd.com/spx_nps1": 2, "amd.com/cpx_nps4": 8}),
        ("mixed", "mi210", {AMD: 8}),
        ("single", "mi300x-mixed", {AMD: 2, "amd.com/cpx_nps4": 8}),
    ],
)
def test_resources_have_the_names_of_rocms_plugin(amd, naming, profile, expected):
    node = amd(profile, scheduler="hami", config=HAMI_2_9, amd_resource_naming=naming)
    assert (counts(node.scan()), node.problems) == (expected, {})


def test_sets_follow_the_hives_and_keep_a_cards_partitions_together(amd):
    cards = offered(amd("mi210").scan())
    assert [device.index for device in topology.choose(cards[1:], 4)] == [4, 5, 6, 7]
    partitions = offered(amd("mi300x-cpx").scan())
    assert {device.index for device in topology.choose(partitions[3:], 6)} == {1}
    assert {device.index for device in topology.choose(partitions[3:], 2)} == {0}


def test_amd_smi_adds_names_once_and_is_polled_only_for_what_sysfs_lacks(amd):
    node = amd("mi210")
    node.scan(3)
    assert [call.split()[0] for call in node.host.calls] == ["list", "static"]
    node = amd("rx6600")
    assert node.scan(2).devices[0].model == "Navi 23 [Radeon RX 6600/6600 XT"
    node.machine.set_mood("amd-smi", "missing")
    assert node.restart().scan().devices[0].model == "Navi 23 [Radeon RX 6600/6600 XT"


def test_amd_smi_adds_a_partitions_memory_and_a_cards_errors(amd):
    node = amd("mi300x-cpx")
    edit_card(node, 1, processes=[{"pid": 7, "mib": 900, "partition": 3}], busy=40, fault="ecc")
    shutil.rmtree(node.machine.root / "sys/bus/pci/devices/0000:c5:00.0/ras")
    card, *partitions = node.scan().devices[9:]
    assert (card.usage, [device.usage.memory_mib for device in partitions]) == ((900, 40), [0, 0, 0, 900, 0, 0, 0, 0])
    assert list(faults(node.inventory)) == [1]


@pytest.mark.parametrize("mood", ["fail", "garbage"])
def test_a_broken_amd_smi_costs_no_device_and_delays_only_one_probe(amd, mood):
    node = amd("mi300x-cpx")
    node.scan()
    node.machine.set_mood("amd-smi", mood)
    node.host.calls.clear()
    found = node.scan(5)
    assert (counts(found), faults(found), list(node.problems)) == ({AMD: 16}, {}, ["QueryFailed"])
    assert len(node.host.calls) == 1
    node.machine.set_mood("amd-smi", "ok")
    asyncio.run(node.configured.tracker.retry_optional_query())
    assert (node.scan().devices[1].usage.memory_mib, node.problems) == (0, {})


def test_a_read_that_hangs_in_the_driver_ends_the_probe_and_not_the_loop(amd, monkeypatch):
    node = amd("mi210")
    node.scan()
    released = threading.Event()
    monkeypatch.setattr(kfd, "read_topology", lambda host: released.wait())
    node.host.timeout = 0.05
    node.scan()
    released.set()
    assert "gave no answer" in node.problems["DriverUnreachable"]


def test_an_uncorrectable_error_takes_a_card_and_its_partitions_until_it_is_cleared(amd):
    node = amd("mi300x-cpx")
    node.machine.set_fault("amd", 1, "ecc")
    faulty = [device for device in node.scan().devices if device.fault]
    assert (len(faulty), {device.fault.remedy for device in faulty}) == (9, {Remedy.REBOOT})
    node.machine.set_fault("amd", 1, "resetting")
    assert "uncorrectable" in str(faults(node.scan(4))[1])
    node.machine.set_fault("amd", 1, "ecc")
    node.vendor.clear_fault(faulty[0].id)
    node.scan()
    assert faults(node.restart().scan()) == {}
    counter = node.machine.root / "sys/bus/pci/devices/0000:c5:00.0/ras/gfx_err_count"
    counter.write_text("ue: 1\nce: 0\n")
    assert list(faults(node.scan())) == [1]


def test_a_reset_closes_a_card_while_it_lasts(amd):
    node = amd("mi210")
    node.machine.set_fault("amd", 5, "resetting")  # its counters were never readable
    node.scan()
    node.machine.set_fault("amd", 3, "resetting")
    assert {index: fault.remedy for index, fault in faults(node.scan()).items()} == {3: Remedy.NONE}
    node.machine.set_fault("amd", 3, None)
    assert faults(node.scan(3)) == {}


@pytest.mark.parametrize(
    "ending",
    [
        "amdgpu 0000:c5:00.0: amdgpu: GPU reset(2) succeeded!",
        "[drm] Initialized amdgpu 3.63.0 for 0000:c5:00.0 on minor 2",
    ],
)
def test_a_failed_reset_in_the_kernel_log_outlasts_a_restart_and_ends_with_the_cards_recovery(amd, ending):
    node = amd("mi210")
    card = node.scan().devices[1]
    node.machine.log("amdgpu 0000:c1:00.0: amdgpu: GPU reset begin!")
    node.machine.log_fault("amd", 1, "reset_failed")
    assert list(node.vendor.logged_faults()) == [card.id]
    node.scan()
    assert "ret = -62" in str(faults(node.restart().scan())[1])
    node.machine.log(ending)
    assert faults(node.scan(3)) == {}


@pytest.mark.parametrize("has_folder", [True, False])
def test_processes_come_from_sysfs_and_else_from_amd_smi(amd, has_folder):
    node = amd("mi300x-mixed")
    edit_card(node, 0, processes=[{"pid": 7, "mib": 900}])
    edit_card(node, 2, processes=[{"pid": 8, "mib": 50, "partition": 3}])
    ids = [device.id for device in node.scan().devices]
    folder = node.machine.root / "sys/class/kfd/kfd/proc"
    for file in folder.glob("7/*"):
        (folder / "8" / file.name).write_text("0\n")  # it may open that card too
    if not has_folder:
        shutil.rmtree(folder)
    node.host.calls.clear()
    listed = asyncio.run(node.vendor.processes(0)).by_device
    found = {card: [(each.pid, each.memory_bytes >> 20, each.partition) for each in on] for card, on in listed.items()}
    assert found == {ids[0]: [(7, 900, "")], ids[1]: [], ids[2]: [(8, 50, f"{ids[2]}-p3")]}
    assert bool(node.host.calls) != has_folder


def test_a_process_is_known_to_be_busy_only_where_it_has_the_card_alone(amd):
    node = amd("mi210")
    for index, busy, pids in ((0, 70, [1]), (1, 70, [2, 3]), (2, 0, [4, 5])):
        edit_card(node, index, busy=busy, processes=[{"pid": pid, "mib": 1} for pid in pids])
    node.scan()
    listed = asyncio.run(node.vendor.processes(0)).by_device.values()
    assert [process.busy_percent for on_card in listed for process in on_card] == [70, None, None, 0, 0]
