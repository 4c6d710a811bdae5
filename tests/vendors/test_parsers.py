"""Each parser on text in its tool's own layout, with made-up ids. None of it comes from the simulator."""

from pathlib import Path

import pytest

from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.matrix import parse_matrix
from hami_plugin.vendors.neuron import neuron_ls
from hami_plugin.vendors.neuron.neuron_ls import Entry
from hami_plugin.vendors.nvidia import mig_cli, nvidia_smi

FOLDER = Path(__file__).with_name("cli_output")
GPU, MIG = "GPU-0b1c2d3e-1111-2222-3333-444455556666", "MIG-9a8b7c6d-aaaa-5bbb-8ccc-ddddeeeeffff"
QUERY = ("index", "uuid", "name", "memory.total", "mig.mode.current")
CASES = {
    "npu-info-910b.txt": (
        npu_smi.parse_info,
        [
            (2, 0, None, None, "910B4", "OK", "0000:C2:00.0", 32768, 21007, 87),
            (5, 0, None, None, "910B4", "Warning", "0000:02:00.0", 32768, 2841, 0),
        ],
    ),
    "npu-info-310p.txt": (
        npu_smi.parse_info,
        [
            (1536, 0, 0, None, "310P3", "OK", "0000:07:00.0", 44280, 1711, 4),
            (1536, 1, 1, None, "310P3", "OK", "0000:07:00.0", 43693, 1302, 0),
        ],
    ),
    "npu-map.txt": (npu_smi.parse_map, [(2, 0, 0, None, "Ascend 910B4"), (5, 0, 1, None, "Ascend 910B4")]),
    "npu-board.txt": (npu_smi.parse_board, ("910B4", "0A1B2C3D-11223344-55667788-99AABBCC-DDEEFF00", "0000:C2:00.0")),
    "npu-topo.txt": (npu_smi.parse_topology, (False, {2: {2: "X", 5: "HCCS"}, 5: {2: "HCCS", 5: "X"}})),
    "npu-templates.txt": (npu_smi.parse_templates, {"vir10_3c_16g": (10, 16, 3), "vir05_1c_8g": (5, 8, 1)}),
    "npu-vnpus.txt": (
        npu_smi.parse_vnpus,
        [(132, "ffffffffffff", True, "vir05_1c_8g"), (133, "000000000000", False, "vir10_3c_16g")],
    ),
    "neuron-ls.json": (
        neuron_ls.parse_listing,
        [Entry(0, 2, 32768, "0000:10:1e.0", 0, [1], [0, 1]), Entry(1, 2, 32768, "0000:20:1e.0", None, [], [2, 3])],
    ),
    "gpu-query.csv": (
        lambda text: nvidia_smi.parse_table(text, QUERY),
        ([dict(zip(QUERY, ("0", GPU, "NVIDIA L40S", "46068 MiB", None), strict=True))], ["0000:3b:00.0"], {}),
    ),
    "gpu-list.txt": (nvidia_smi.parse_list, [(0, "NVIDIA A30", GPU, [(0, "2g.12gb", MIG)])]),
    "gpu-details.xml": (
        nvidia_smi.parse_details,
        {GPU: (3, {0: (1, 0, 12032)}, {"brand": "NVIDIA", "architecture": "Ampere", "cuda_version": "12.2"})},
    ),
    "gpu-topo.txt": (lambda text: parse_matrix(text, "GPU"), {0: {0: "X", 1: "NV4"}, 1: {0: "NV4", 1: "X"}}),
    "mig-profiles.txt": (mig_cli.parse_profiles, [(0, "1g.6gb+me", 21, 1, 5.81, 14), (0, "2g.12gb", 5, 2, 11.75, 28)]),
    "mig-placements.txt": (mig_cli.parse_placements, {14: ((0, 1, 2, 3), 1), 0: ((0,), 4)}),
    "mig-instances.txt": (mig_cli.parse_instances, [(0, "2g.12gb", 5, 1, 0, 2)]),
}


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_output_in_the_tools_own_layout(name):
    parse, wanted = CASES[name]
    assert parse((FOLDER / name).read_text()) == wanted
