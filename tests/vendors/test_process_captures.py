"""Process listings that others posted, against their model-labelled values. They live outside the project."""

import json
import re

import pytest

from hami_plugin.model.devices import MIB
from hami_plugin.vendors.ascend import processes as ascend
from hami_plugin.vendors.neuron import processes as neuron
from hami_plugin.vendors.nvidia import processes as nvidia
from tests.vendors.test_captures import FOLDER

EXPECTED = {
    f"{index.parent.name}/{entry['file']}": entry.get("expected")
    for index in (FOLDER / "processes/index.json", FOLDER / "usage/index.json")
    if index.exists()
    for entry in json.loads(index.read_text())
}
pytestmark = pytest.mark.skipif(not EXPECTED, reason="no captures here; $CAPTURES names their folder")
PATTERNS = []


def captures(pattern):
    PATTERNS.append(pattern)
    names = [name for name in EXPECTED if re.match(pattern, name)]
    assert names or not EXPECTED, f"no capture matches {pattern}"
    return pytest.mark.parametrize("name", names)


def text(name):
    return (FOLDER / name).read_text()


def found(lists):
    return [(process.pid, process.memory_bytes // MIB) for processes in lists for process in processes]


def wanted(name):
    rows = EXPECTED[name]
    return [(row["pid"], row.get("mib") or row.get("memory_mib") or int(row["memory"].split()[0])) for row in rows]


@captures(".*/compute-apps-")
def test_compute_apps(name):
    assert found(nvidia.parse_compute_apps(text(name)).values()) == wanted(name)


@captures("processes/pmon-")
def test_pmon(name):
    by_pid = {}
    for process in nvidia.parse_pmon(text(name))[0]:
        by_pid.setdefault(str(process.pid), []).append(
            "-" if process.busy_percent is None else str(process.busy_percent)
        )
    assert by_pid == EXPECTED[name]["sm_by_pid"]


@captures("usage/nvidia-smi/pmon-")
def test_pmon_with_idle_cards_and_graphics(name):
    rows = [(process.pid, process.only_draws, process.busy_percent) for process in nvidia.parse_pmon(text(name))[0]]
    assert rows == [(row["pid"], row["type"] == "G", row["sm"]) for row in EXPECTED[name]]


@captures("processes/xml-")
def test_xml(name):
    listed = nvidia.parse_xml_processes(f"<log><gpu><uuid>GPU-a</uuid>{text(name)}</gpu></log>", {})
    assert found(listed.values()) == wanted(name)
    assert [process.only_draws for process in listed["GPU-a"]] == [row["type"] == "G" for row in EXPECTED[name]]


@captures("processes/(table|q-processes)-")
def test_the_formats_that_the_daemon_avoids_show_nothing_that_it_misses(name):
    """The daemon has no parser for these two. Each was posted with a listing of the same moment that it does read."""
    card = re.search(r"h[12]00-mig", name)[0]
    (twin,) = [other for other in EXPECTED if other.endswith(f"compute-apps-{card}.txt")]
    assert found(nvidia.parse_compute_apps(text(twin)).values()) == wanted(name)


@captures("processes/npu-proc-mem-")
def test_npu_smi_proc_mem(name):
    assert found([ascend.parse_proc_mem(text(name))]) == wanted(name)


@captures("usage/npu-smi/processes-")
def test_npu_smi_table(name):
    table = ascend.parse_table(text(name))
    assert (found(table[0].values()), table[1]) == (wanted(name), {})


def test_every_npu_smi_table_gives_each_of_its_rows():
    tables = [file.read_text() for file in FOLDER.glob("npu-smi/info-*") if "Process id" in file.read_text()]
    assert tables
    for table in tables:
        rows = [line.split("|") for line in table.partition("Process id")[2].splitlines() if re.match(r"\| \d", line)]
        listed = found(processes for card in ascend.parse_table(table).values() for processes in card.values())
        assert listed == [(int(cells[2]), int(cells[4])) for cells in rows]


@captures("usage/neuron-ls/json-")
def test_neuron_ls(name):
    rows = [(index, process.pid) for index, processes in neuron.parse(text(name)).items() for process in processes]
    assert rows == [(row["device"], row["pid"]) for row in EXPECTED[name]]


def test_no_capture_of_a_listing_is_left_out():
    names = [name for name in EXPECTED if name.startswith("processes/")]
    assert [name for name in names if not any(re.match(pattern, name) for pattern in PATTERNS)] == []
