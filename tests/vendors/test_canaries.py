"""What each vendor's canary makes of a container's report."""

import json

import pytest

from hami_plugin.vendors.canary import AssignedDevice, CanaryOutput
from hami_plugin.vendors.registry import VENDORS

CARD, MIG = "GPU-aaaa", "MIG-bbbb"
LISTED = f"GPU 0: Tesla T4 (UUID: {CARD})\n"
INSTANCE = f"  MIG 1g.5gb Device 0: (UUID: {MIG})\n"
NEURON = {"files": {"/dev/neuron3"}, "env": {"NEURON_RT_VISIBLE_CORES": "1"}}


def npu(memory, bus="0000:C1:00.0"):
    rows = "NPU Name | Health | Power(W)", "Chip Device | Bus-Id | AICore(%) Memory-Usage(MB)"
    return "".join(
        f"| {row} |\n" for row in (*rows, "7 310Pvir01 | OK | NA 28 0 / 0", f"0 0 | {bus} | 0 249 / {memory}")
    )


def neuron(bus):
    return json.dumps([{"neuron_device": 0, "nc_count": 2, "bdf": bus}])


@pytest.mark.parametrize(
    ("vendor", "answer", "more", "expected"),
    [
        ("nvidia", f"{LISTED}==\n{CARD}, 3072 MiB", {}, "ok ok"),
        ("nvidia", f"{LISTED}==\n{CARD}, 15360 MiB", {}, "ok failed"),
        ("nvidia", f"{LISTED}==\n{CARD}, 1024 MiB", {}, "ok failed"),
        ("nvidia", f"{LISTED}==\n{CARD}, [N/A]", {}, "ok failed"),
        ("nvidia", f"{LISTED}==\n{CARD}, 15360 MiB", {"memory": 0, "cores": 0}, "ok"),
        ("nvidia", f"{LISTED}==\n{CARD}, 15360 MiB", {"memory": 0}, "ok skipped"),
        ("nvidia", f"{LISTED}{INSTANCE}==\n{CARD}, [Insufficient Permissions]", {}, "ok ok"),
        ("nvidia", f"{LISTED}{INSTANCE}{INSTANCE}==\n{CARD}, [Insufficient Permissions]", {}, "failed"),
        ("nvidia", f"{LISTED}GPU 1: Tesla T4 (UUID: GPU-cccc)\n==\n{CARD}, 3072 MiB", {}, "failed"),
        ("nvidia", f"{LISTED}==\n{CARD}, 3072 MiB", {"failure": "Failed to initialize NVML"}, "failed"),
        ("nvidia", "garbage", {}, "failed"),
        ("nvidia", None, {}, "failed"),
        ("ascend", npu(2690), {}, "ok ok"),
        ("ascend", npu(21527), {}, "ok failed"),
        ("ascend", npu(2690, "0000:C2:00.0"), {}, "failed"),
        ("ascend", npu(21527), {"env": {"NPU_MEM_QUOTA": "3072"}, "libraries": "/x/libvnpu.so"}, "ok ok"),
        ("ascend", npu(21527), {"env": {"NPU_MEM_QUOTA": "9999"}, "libraries": "/x/libvnpu.so"}, "ok failed"),
        ("ascend", npu(21527), {"env": {"NPU_MEM_QUOTA": "3072"}}, "ok failed"),
        ("neuron", neuron("c1:00.0"), NEURON, "ok ok"),
        ("neuron", neuron("c2:00.0"), NEURON, "failed"),
        ("neuron", None, NEURON, "ok skipped ok"),
        ("neuron", None, NEURON | {"env": {}}, "ok skipped failed"),
        ("neuron", None, NEURON | {"env": {}, "cores": 0}, "ok skipped"),
        ("neuron", None, NEURON | {"files": {"/dev/neuron3", "/dev/neuron4"}}, "failed"),
        ("neuron", None, {}, "failed"),
    ],
)
def test_verdicts(vendor, answer, more, expected):
    assigned = AssignedDevice(CARD, 3, "0000:c1:00.0", more.get("memory", 3072), more.get("cores", 1))
    output = CanaryOutput(
        more.get("env", {}), more.get("files", ()), more.get("libraries", ""), answer, more.get("failure")
    )
    results = list(VENDORS[vendor].canary.judge(assigned, output))
    assert " ".join(result.status for result in results) == expected
    assert all(result.remedy for result in results if result.status == "failed")
