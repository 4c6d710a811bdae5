"""Output of real CLIs that others posted, against its model-labelled values. It lives outside the project."""

import json
import os
import re
from pathlib import Path

import pytest

from hami_plugin.errors import CommandError, NotFound
from hami_plugin.host.processes import Answer
from hami_plugin.host.system import pci_address
from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.matrix import parse_matrix
from hami_plugin.vendors.neuron import neuron_ls
from hami_plugin.vendors.nvidia import gpus, mig_cli, nvidia_smi

FOLDER = Path(os.environ.get("CAPTURES") or Path(__file__).parents[3] / "shared" / "captures")
INDEX = json.loads((FOLDER / "index.json").read_text()) if (FOLDER / "index.json").exists() else []
pytestmark = pytest.mark.skipif(not INDEX, reason="no captures here; $CAPTURES names their folder")


def captures(pattern):
    found = [entry for entry in INDEX if re.match(pattern, entry["file"])]
    assert found or not INDEX, f"no capture matches {pattern}"
    cases = [((FOLDER / entry["file"]).read_text(), entry["expected"], entry["command"]) for entry in found]
    return pytest.mark.parametrize(("text", "expected", "command"), cases, ids=[entry["file"] for entry in found])


def columns(items, *keys):
    return [tuple(item.get(key) for key in keys) for item in items]


def as_rows(matrix):
    return [list(row.values()) for row in matrix.values()]


@captures(r"npu-smi/info-(?!vnpu)")
def test_npu_smi_info(text, expected, command):
    keys = ("npu_id", "chip_id", "device_id", "phy_id", "name", "health", "bus_id", "memory_total_mib")
    assert [row[:8] for row in npu_smi.parse_info(text)] == columns(expected["devices"], *keys)


@captures("npu-smi/map-")
def test_npu_smi_map(text, expected, command):
    assert npu_smi.parse_map(text) == columns(expected["devices"], "npu_id", "chip_id", "logic_id", "phy_id", "name")


@captures("npu-smi/board-")
def test_npu_smi_board(text, expected, command):
    die_id = expected["vdie_id"] and expected["vdie_id"].replace(" ", "-")
    assert npu_smi.parse_board(text) == (expected.get("name"), die_id, expected["bus_id"])


@captures("npu-smi/topo-")
def test_npu_smi_topology(text, expected, command):
    assert as_rows(npu_smi.parse_topology(text)[1]) == expected["matrix"]


@captures("npu-smi/template-")
def test_npu_smi_templates(text, expected, command):
    rows = [(name, *sizes) for name, sizes in npu_smi.parse_templates(text).items()]
    assert rows == columns(expected["templates"], "name", "aicore", "memory_gb", "aicpu")


@captures("npu-smi/info-vnpu")
def test_npu_smi_vnpus(text, expected, command):
    assert npu_smi.parse_vnpus(text) == columns(expected["vnpus"], "vnpu_id", "container_id", "status", "template")


@captures("npu-smi/error-")
def test_npu_smi_errors(text, expected, command):
    words = {"dcmi_init_failed": "did not answer", "device_in_use": "another container", "invalid_card_id": "invalid"}
    with pytest.raises(CommandError, match=f"{expected.get('code', '')}.*{words[expected['cause']]}"):
        (npu_smi.parse_board if "board" in command else npu_smi.parse_info)(text)


@captures("neuron-ls/json-")
def test_neuron_ls(text, expected, command):
    keys = (
        "index",
        "cores",
        "memory_total_mib",
        "bus_id",
        "numa_node",
        "connected_to",
        "core_ids",
        "logical_core_config",
    )
    assert [tuple(vars(entry).values())[:8] for entry in neuron_ls.parse_listing(text)] == columns(
        expected["devices"], *keys
    )


@captures("neuron-ls/error-")
def test_neuron_ls_errors(text, expected, command):
    assert isinstance(neuron_ls.failure_of(Answer(1, "", text)), NotFound)


@captures("nvidia-smi/csv-")
def test_nvidia_smi_query(text, expected, command):
    names = re.search(r"--query-gpu=(.*) --format", command)[1].replace("<four power fields>", "a,b,c,d").split(",")
    table = nvidia_smi.parse_table(text, names)
    amount = nvidia_smi.amount
    rows = [
        (amount(r.get("index")), r.get("name"), r.get("uuid"), amount(r.get("memory.total")), r.get("pci.bus_id"))
        for r in table.rows
    ]
    assert rows == columns(expected["devices"], "index", "name", "uuid", "memory_total_mib", "bus_id")
    assert table.lost == [pci_address(lost["bus_id"]) for lost in expected.get("lost", ())]
    assert bool(table.flagged) == (expected["devices"][0].get("health") == "requires_reset")
    assert not any(map(gpus.reset_fault, table.rows))


@captures("nvidia-smi/xml-")
def test_nvidia_smi_xml(text, expected, command):
    (wanted,), details = expected["devices"], nvidia_smi.parse_details(text)
    assert {uuid: detail.minor for uuid, detail in details.items()} == {wanted["uuid"]: wanted["minor"]}
    instances = [(position, *rest) for position, rest in details[wanted["uuid"]].mig_devices.items()]
    assert instances == columns(
        wanted["mig_devices"], "index", "gpu_instance_id", "compute_instance_id", "memory_total_mib"
    )


@captures("nvidia-smi/list-")
def test_nvidia_smi_list(text, expected, command):
    (wanted,), (gpu,) = expected["devices"], nvidia_smi.parse_list(text)
    assert gpu == (
        wanted["index"],
        wanted["name"],
        wanted["uuid"],
        columns(wanted["mig_devices"], "index", "profile", "uuid"),
    )


@captures("nvidia-smi/topo-")
def test_nvidia_smi_topology(text, expected, command):
    assert as_rows(parse_matrix(text, "GPU")) == expected["matrix"]


@captures("nvidia-smi/mig-")
def test_nvidia_smi_mig(text, expected, command):
    if "-lgipp" in command:
        wanted = {each["profile_id"]: (tuple(each["starts"]), each["size"]) for each in expected["placements"]}
        assert mig_cli.parse_placements(text) == wanted
    elif "-lgip" in command:
        keys = ("gpu", "name", "profile_id", "total", "memory_gib", "sm")
        assert mig_cli.parse_profiles(text) == columns(expected["profiles"], *keys)
    elif "-lgi" in command:
        keys = ("gpu", "name", "profile_id", "instance_id", "start", "size")
        assert mig_cli.parse_instances(text) == columns(expected["instances"], *keys)
    else:
        assert mig_cli.parse_created(text) == dict(columns(expected["created"], "instance_id", "compute_instance_ids"))


@captures("nvidia-smi/error-")
def test_nvidia_smi_errors(text, expected, command):
    words = {"driver_library_mismatch": "does not match", "no_devices": "no devices", "driver_not_loaded": "not loaded"}
    if expected["cause"] == "gpu_lost":
        assert nvidia_smi.parse_table(text, ["index"]).lost == [expected["bus_id"].lower()]
    else:
        with pytest.raises(CommandError, match=words[expected["cause"]]):
            nvidia_smi.parse_table(text, ["index"])


def test_the_output_of_release_535():
    folder = FOLDER / "nvidia-smi-535"
    remapping = nvidia_smi.parse_table(
        (folder / "a100x8-remapped-rows.csv").read_text(), ["gpu_uuid", "failure", "pending"]
    )
    assert [row["failure"] for row in remapping.rows] == ["0"] * 8
    table = nvidia_smi.parse_table((folder / "a100x8-query.csv").read_text(), ["index", *"bcdefgh"])
    assert [nvidia_smi.amount(row["d"]) for row in table.rows] == [40960] * 8
    assert as_rows(parse_matrix((folder / "t4x4-topo.txt").read_text(), "GPU"))[1] == ["PIX", "X", "PIX", "PIX"]
    assert set(gpus.ESSENTIAL_FIELDS) <= set((folder / "query-gpu-fields.txt").read_text().split())
