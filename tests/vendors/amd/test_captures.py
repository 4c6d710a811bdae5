"""Output of real AMD machines that others posted, against its model-labelled values. It lives outside the project.

The daemon reads sysfs and amd-smi's JSON. amd-smi's text form is the same tree with its keys in upper case, so it is
turned into JSON here. Links and addresses are read from sysfs, so the captures of commands that the daemon never runs
are replayed as the files that they describe.
"""

import json
import re
import shutil

import pytest
import yaml

from hami_plugin.model import topology
from hami_plugin.vendors.amd import amd_smi, kfd, models
from hami_plugin.vendors.amd.cards import smi_uuid
from tests.vendors.test_captures import FOLDER as CAPTURES

FOLDER = CAPTURES / "amd-smi"
INDEX = json.loads((FOLDER / "index.json").read_text()) if (FOLDER / "index.json").exists() else []
pytestmark = pytest.mark.skipif(not INDEX, reason="no captures here; $CAPTURES names their folder")
COVERED = set()


def captures(pattern):
    found = {entry["file"]: entry["expected"] for entry in INDEX if re.fullmatch(pattern, entry["file"])}
    COVERED.update(found)
    cases = [((FOLDER / name).read_text(), expected) for name, expected in found.items()]
    return pytest.mark.parametrize(("text", "expected"), cases, ids=list(found))


def as_json(text):
    def lowered(value):
        return {key.lower(): lowered(item) for key, item in value.items()} if isinstance(value, dict) else value

    blocks = re.findall(r"^(GPU|AI_NIC): ([0-9]+)\n((?:[ \t].*\n?|\n)*)", text, re.MULTILINE)
    trees = ({kind.lower(): int(number), **lowered(yaml.load(body, yaml.BaseLoader))} for kind, number, body in blocks)
    return json.dumps(list(trees))


def replay(bench, nodes):
    """Returns the offered devices of a machine whose sysfs has these nodes and nothing else of the driver's."""
    node = bench("mi210", scheduler="none")
    node.machine.set_mood("amd-smi", "missing")
    shutil.rmtree(node.machine.root / "sys")
    for number, entry in nodes.items():
        files = {"properties": entry["properties"]}
        for i, link in enumerate(entry.get("io_links", ())):
            files[f"io_links/{i}/properties"] = dict(zip(("node_to", "type", "weight"), link, strict=True))
        for name, values in files.items():
            path = node.host.hardware_path(f"{kfd.NODES}/{number}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{key} {value}\n" for key, value in values.items()))
    return [device for device in node.scan().devices if device.shares]


def node_at(bdf, minor, links=()):
    domain, bus, device, _ = (int(part, 16) for part in re.split("[:.]", bdf))
    where = {"domain": domain, "location_id": bus << 8 | device << 3, "drm_render_minor": minor}
    return {"properties": {"simd_count": 8, "simd_per_cu": 4, **where}, "io_links": links}


@captures(r"static-.*\.json")
def test_static(text, expected):
    found = amd_smi.parse_static(text)
    assert len(found) == expected["count"]
    assert found == {
        gpu["gpu"]: (gpu["name"], gpu["bdf"] and gpu["bdf"].lower(), gpu["compute_units"], gpu["vram_mib"])
        for gpu in expected["devices"]
    }


@captures(r"static-.*\.txt")
def test_static_as_text(text, expected):
    found = list(amd_smi.parse_static(as_json(text)).values())
    values = {
        "count": len(found),
        "names": [gpu.name for gpu in found],
        "bdfs": [gpu.bus for gpu in found],
        "vram": [f"{gpu.memory_mib} MB" for gpu in found],
        "name": found[0].name,
        "compute_units": found[0].compute_units,
        "bdf": found[0].bus,
        "gfx": [models.gfx_name(90402)],  # the version that the topology of an MI300 shows
    }
    wanted = {key: value for key, value in expected.items() if key != "driver"}  # that comes from the module's file
    assert {key: values[key] for key in wanted} == wanted


@captures(r"list-.*\.json")
def test_list(text, expected):
    assert amd_smi.parse_list(text) == {0: (expected["bdf"], expected["uuid"], expected["kfd_id"])}
    assert smi_uuid(0, 0x1586) == expected["uuid"]


@captures(r"list-.*\.txt")
def test_list_as_text(text, expected):
    found = [(gpu.bus, gpu.kfd_id) for gpu in amd_smi.parse_list(as_json(text)).values()]
    buses = expected.get("bdfs") or [expected["bdf"]]
    assert found == list(zip(buses, map(int, expected.get("kfd_ids") or [expected["kfd_id"]]), strict=True))


@captures(r"metric-.*")
def test_metric(text, expected):
    (found,) = amd_smi.parse_metric(text).values()
    assert found.usage == (expected["used_vram_mib"], expected.get("gfx_percent"))
    assert found.uncorrectable == expected["uncorrectable"]


@captures(r"process-.*")
def test_process(text, expected):
    found = amd_smi.parse_processes(text)
    assert {str(gpu): [process.pid for process in listed] for gpu, listed in found.items()} == expected["pids"]
    assert [process.memory_bytes for process in found[0]] == expected["mem_bytes"]


@captures(r"kfd-.*")
def test_kfd(text, expected, bench):
    gpus = replay(bench, json.loads(text))
    assert len({gpu.id for gpu in gpus}) == expected["gpu_nodes"]
    assert len({gpu.parent or gpu.id for gpu in gpus}) == expected["distinct_unique_ids"]
    assert len(topology.link_groups(gpus)) == expected["hives"]
    assert sorted({gpu.cores for gpu in gpus}) == expected["compute_units"]
    assert sorted(gpu.minor for gpu in gpus) == expected["render_minors"]
    assert {gpu.model for gpu in gpus} < {"AMD Instinct MI210", "AMD Instinct MI300X"}
    near = topology.choose(gpus[1:], 4)
    assert {gpu.links[other.id].name for gpu in near for other in near if gpu is not other} == {
        "CARD" if gpus[0].parent else "xGMI"
    }


@captures(r"topology-.*")
def test_cards_on_pcie_are_no_hive(text, expected, bench):
    nodes = {
        entry["gpu"]: node_at(
            entry.get("bdf", f"0000:0{entry['gpu']}:00.0"), 128 + entry["gpu"], [[1 - entry["gpu"], 2, 40]]
        )
        for entry in json.loads(text)
    }
    gpus = replay(bench, nodes)
    bypasses = [[topology.pair_score(one, other) >= topology.FABRIC_SCORE for other in gpus] for one in gpus]
    assert bypasses == [[kind == "XGMI" for kind in row] for row in expected["link_type"]]


@captures(r"default-table-.*")
def test_a_guests_address_has_a_domain_and_a_device(text, expected, bench):
    (bdf,) = re.findall(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", text)
    gpus = replay(bench, {1: node_at(bdf, 128)})
    assert [gpu.bus_id for gpu in gpus] == expected["bdfs"]


def test_every_capture_has_a_test():
    assert {entry["file"] for entry in INDEX} == COVERED
