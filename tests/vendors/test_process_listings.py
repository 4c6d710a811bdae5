"""Each vendor's list of processes: what it costs, and that an unreadable list is never an empty one."""

import asyncio
import json
import os
import time

import pytest

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.model.devices import MIB
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.vendors.ascend import processes as ascend
from hami_plugin.vendors.neuron import processes as neuron
from hami_plugin.vendors.nvidia import processes as nvidia
from tests.daemon.test_usage import cache
from tests.support.bench import Bench
from tests.support.pods import cards, gpu_pod

PROFILES = {"pcie": "nvidia-smi", "910b3": "npu-smi", "inf2.24xlarge": "neuron-ls"}


def running(folder, profile, *processes, **flags):
    """Returns a probed machine whose second device has these processes."""
    bench = Bench(folder, profile, **flags)
    with bench.machine.edit() as state:
        state[bench.vendor.name]["devices"][1]["processes"] = list(processes)
    bench.scan()
    return bench


def listed(bench, since=None):
    """Returns the processes by device index, and leaves the calls that this took in `bench.host.calls`."""
    bench.host.calls.clear()
    bench.host._slots.clear()
    listing = asyncio.run(bench.vendor.processes(time.monotonic() if since is None else since))
    cards = [device for device in bench.vendor.devices() if device.id in listing.by_device]
    return {device.index: list(listing.by_device[device.id]) for device in cards}


@pytest.mark.parametrize("profile", PROFILES)
def test_a_fresh_listing_takes_one_call_and_shows_a_process_that_has_ended_as_gone(tmp_path, profile):
    bench = running(tmp_path, profile, {"pid": 77, "mib": 900})
    found = listed(bench)
    assert ([process.pid for process in found[1]], found[0], len(bench.host.calls)) == ([77], [], 1)
    with bench.machine.edit() as state:
        state[bench.vendor.name]["devices"][1]["processes"] = []
    assert listed(bench)[1] == []


@pytest.mark.parametrize("profile", ["910b3", "inf2.24xlarge"])
def test_the_probes_output_is_reused_while_it_is_young_enough(tmp_path, profile):
    since = time.monotonic()
    bench = running(tmp_path, profile, {"pid": 77, "mib": 900})
    assert (listed(bench, since)[1][0].pid, bench.host.calls) == (77, [])


@pytest.mark.parametrize("mood", ["fail", "garbage", "missing"])
@pytest.mark.parametrize(("profile", "tool"), PROFILES.items())
def test_a_listing_that_cannot_be_read_raises(tmp_path, profile, tool, mood):
    bench = running(tmp_path, profile)
    bench.machine.set_mood(tool, mood)
    with pytest.raises((CommandError, ParseError)):
        listed(bench)


@pytest.mark.parametrize("profile", PROFILES)
def test_a_lost_device_has_no_entry_and_costs_no_other_its_own(tmp_path, profile):
    bench = running(tmp_path, profile, {"pid": 77, "mib": 900})
    bench.machine.set_fault(bench.vendor.name, 0, "lost")
    bench.scan()
    found = listed(bench)
    assert (0 in found, found[1][0].pid) == (False, 77)


def test_nvidia_gives_memory_utilisation_and_graphics(tmp_path):
    bench = running(tmp_path, "pcie", {"pid": 7, "mib": 900, "busy": 40}, {"pid": 8, "mib": 20, "type": "G"})
    assert listed(bench)[1] == [DeviceProcess(7, 900 * MIB, 40), DeviceProcess(8, 20 * MIB, 0, only_draws=True)]


def test_a_dash_on_a_busy_card_is_not_idleness():
    assert nvidia.with_idle_as_zero([DeviceProcess(7)], 80) == [DeviceProcess(7)]


def test_without_pmon_nvidia_lists_compute_processes_and_does_not_ask_again(tmp_path):
    bench = running(tmp_path, "pcie", {"pid": 7, "mib": 900, "busy": 40})
    with bench.machine.edit() as state:
        state["refused"] = ["pmon"]
    for calls in (2, 1):
        found = listed(bench)
        assert (found[1], found[0], len(bench.host.calls)) == ([DeviceProcess(7, 900 * MIB)], [], calls)


def test_a_card_that_pmon_leaves_out_is_not_taken_for_idle(tmp_path, monkeypatch):
    bench = running(tmp_path, "pcie", {"pid": 7, "mib": 900})
    monkeypatch.setattr(nvidia, "parse_pmon", lambda text: {0: []})
    assert listed(bench)[1] == [DeviceProcess(7, 900 * MIB)]


def test_nvidias_listing_is_refused_outside_the_hosts_pid_namespace(tmp_path):
    bench = running(tmp_path, "pcie")
    with bench.machine.edit() as state:
        state["own_pid_namespace"] = True
    with pytest.raises(CommandError, match="hostPID"):
        listed(bench)


def test_a_process_under_mig_names_its_instance(tmp_path):
    bench = running(tmp_path, "a100", {"pid": 7, "mib": 900, "instance": 2}, mig_strategy="mixed")
    with bench.machine.edit() as state:
        state["nvidia"]["devices"][1]["mig"] = True
    assert bench.machine.call("nvidia-smi", ["mig", "-i", "1", "-cgi", "9:0", "-C"]).status == 0
    with bench.machine.edit() as state:
        card = state["nvidia"]["devices"][1]
        card["processes"][0]["instance"] = card["instances"][0]["id"]
    (instance,) = [device for device in bench.scan().devices if device.parent]
    assert listed(bench)[1] == [DeviceProcess(7, 900 * MIB, partition=instance.id)]


def test_a_card_that_withholds_its_processes_is_unreadable():
    withheld = "[Insufficient Permissions]"
    table = f"gpu_uuid, pid, used_gpu_memory [MiB]\nGPU-a, {withheld}, {withheld}\nGPU-a, 5, 1 MiB\nGPU-b, 6, [N/A]\n"
    assert nvidia.parse_compute_apps(table) == {"GPU-a": None, "GPU-b": [DeviceProcess(6)]}
    for element in (
        "",
        "<processes>N/A</processes>",
        "<processes><process_info><pid>N/A</pid></process_info></processes>",
    ):
        assert nvidia.parse_xml_processes(f"<log><gpu><uuid>GPU-a</uuid>{element}</gpu></log>", {}) == {}
    devices = '[{"neuron_device": 0}, {"neuron_device": 1, "neuron_processes": null}, '
    assert neuron.parse(devices + '{"neuron_device": 2, "neuron_processes": [{}]}]') == {1: []}


@pytest.mark.parametrize(("count", "calls"), [(7, 1), (8, 2), (20, 2)])
def test_only_a_chip_that_fills_ascends_table_costs_another_call(tmp_path, count, calls):
    bench = running(tmp_path, "910b3", *({"pid": 100 + i, "mib": 10} for i in range(count)))
    assert (len(listed(bench)[1]), len(bench.host.calls)) == (count, calls)


@pytest.mark.parametrize(("count", "refused"), [(9, ["proc-mem"]), (70, [])])
def test_a_chip_whose_list_may_be_cut_short_is_unreadable(tmp_path, count, refused):
    bench = running(tmp_path, "910b3", *({"pid": 100 + i, "mib": 10} for i in range(count)))
    with bench.machine.edit() as state:
        state["refused"] = refused
    assert sorted(listed(bench)) == [0, *range(2, 8)]


def test_the_950_has_no_chip_number_in_its_table():
    table = "| NPU ID | Process id | Process name | Process memory(MB) |\n| 3      | 41         | a | 12 |\n"
    assert ascend.parse_table(table) == {3: {0: [DeviceProcess(41, 12 * MIB)]}}


@pytest.mark.parametrize("name", ["\n| 0 0 | 9 |", "\n0 9 C 99 - - -", "a | 5", "no NPU card", "Invalid card id", ""])
@pytest.mark.parametrize("profile", PROFILES)
def test_no_name_of_a_process_forges_a_row_or_breaks_the_probe(tmp_path, profile, name):
    bench = running(tmp_path, profile, {"pid": 7, "mib": 900, "name": name})
    assert "DriverUnreachable" not in bench.problems
    ((index, process),) = [(index, process) for index, found in listed(bench).items() for process in found]
    assert (index, process.pid, process.memory_bytes in (None, 900 * MIB)) == (1, 7, True)


def test_a_limiter_file_of_an_unknown_layout_does_not_show_as_idle(scene):
    node = scene("t4")
    daemon = node.start(node.limiters)
    with node.machine.edit() as state:
        state["own_pid_namespace"] = True
    (card,) = cards(node.machine)
    folder = cache(node, gpu_pod("p", (card, 1000, 0)))

    def idle_seconds():
        return json.loads(daemon.get("/usage")[1])["containers"][0]["idle_seconds"]

    os.utime(folder, (0, time.time() - 7200))
    assert idle_seconds() >= 7200
    (folder / "x.cache").write_bytes(bytes(804681))
    os.utime(folder, (0, time.time() - 7200))
    assert (idle_seconds() or 0) < 7200
