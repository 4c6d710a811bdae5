"""Images that hold what a vendor's runtime would inject, and `verify` run with them."""

import json
import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.cluster.images import import_image
from tests.cluster.node import PODS, sh

SOURCES = Path(__file__).with_name("stand_in_driver")
# Without the real limiter, this stands in for it: it acts only where the library is mounted and preloaded.
_NVIDIA_SMI = """#!/bin/sh
card=${MOCK_CARDS:-${SIMULATED_CDI_DEVICE:-$NVIDIA_VISIBLE_DEVICES}}
memory=40960
grep -qs placeholder "$(cat /etc/ld.so.preload 2>/dev/null || echo /none)" && memory=${CUDA_DEVICE_MEMORY_LIMIT_0%m}
[ "$1" = -L ] && echo "GPU 0: NVIDIA A100-SXM4-40GB (UUID: $card)" || echo "$card, $memory MiB"
"""
_NPU_SMI = """#!/bin/sh
case $ASCEND_VNPU_SPECS in vir05_1c_16g) memory=14848 ;; *) memory=65536 ;; esac
echo "| NPU   Name | Health | Power(W) Temp(C) Hugepages-Usage(page) |"
echo "| Chip       | Bus-Id | AICore(%) Memory-Usage(MB) HBM-Usage(MB) |"
echo "| $ASCEND_VISIBLE_DEVICES 910B3$ASCEND_VNPU_SPECS | OK | 90.0 40 0 / 0 |"
printf '| 0 | 0000:%02X:00.0 | 0 0 / 0 800 / %d |\\n' $((17 + ASCEND_VISIBLE_DEVICES)) $memory
"""
_NEURON_LS = """#!/bin/sh
index=$(ls /dev | sed -n s/^neuron//p)
printf '[{"neuron_device": 0, "bdf": "%02x:1e.0", "nc_count": 2}]\\n' $((65 + index))
"""


def build_driver(node):
    driver = node.folder / "driver"
    driver.mkdir(exist_ok=True)
    shared = ("gcc", "-w", "-shared", "-fPIC", f"-L{driver}", "-Wl,--no-as-needed")
    sh(*shared, "-Wl,-Bsymbolic", SOURCES / "mock.c", "-o", driver / "libmock.so")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        sh(*shared, "-xc", "/dev/null", "-lmock", "-o", driver / name)
    sh("gcc", "-w", "-DOPEN", SOURCES / "probe.c", "-o", driver / "probe", "-ldl")
    sh("gcc", "-w", SOURCES / "smi.c", "-o", driver / "nvidia-smi", "-ldl")
    return driver


def canary_image(node, *env):
    """With $LIBVGPU, nvidia-smi asks the stand-in driver through the real limiter, which this puts on the node."""
    files = {"bin/nvidia-smi": _NVIDIA_SMI, "bin/npu-smi": _NPU_SMI, "opt/aws/neuron/bin/neuron-ls": _NEURON_LS}
    if library := os.environ.get("LIBVGPU"):
        shutil.copy(library, node.machine.folder / "limiters/libvgpu.so")
        driver = build_driver(node)
        needed = re.findall(r"\s(/\S+) \(", sh("ldd", library, driver / "nvidia-smi"))
        files |= {path: Path(path) for path in needed} | {f"lib/{each.name}": each for each in driver.glob("lib*")}
        files["bin/nvidia-smi"] = driver / "nvidia-smi"
    return import_image(node, f"localhost/canary:{secrets.token_hex(4)}", files, list(env))


def verify_command(node, image, *more):
    return ["kubectl-hami", "verify", node.name, "--host-network", f"--image={image}", *more]


def verify(node, image, *more):
    """The exit status, and each vendor's checks with their results. No canary may be left."""
    done = subprocess.run(verify_command(node, image, "-o", "json", *more), capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    assert "hami-verify" not in json.dumps(node.api.request("GET", PODS))
    found = {}
    for row in json.loads(done.stdout)["checks"]:
        found.setdefault(row["vendor"], []).append(
            " ".join(row[key] for key in ("check", "status", "message", "remedy"))
        )
    return done.returncode, found


def assert_passes(node, image, vendors, *more):
    status, found = verify(node, image, *more)
    results = {vendor: [" ".join(line.split()[:2]) for line in lines] for vendor, lines in found.items()}
    assert results == dict.fromkeys(vendors, ["device ok", "limit ok"] * 2 + ["sharing ok"]), found
    assert status == 0
