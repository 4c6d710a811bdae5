"""Images that hold what a vendor's runtime would inject, and `verify` run with them."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cluster.images import import_image
from tests.cluster.node import sh

SOURCES = Path(__file__).with_name("stand_in_driver")
# Without the real limiter, this stands in for it: it acts only where the library is mounted and preloaded.
_NVIDIA_SMI = """#!/bin/sh
card=${MOCK_CARDS:-${SIMULATED_CDI_DEVICE:-$NVIDIA_VISIBLE_DEVICES}}
memory=40960
case $card in MIG-*)
  [ "$1" = -L ] && echo "GPU 0: NVIDIA A100-SXM4-40GB (UUID: $MOCK_MIG_CARD)" || exec echo "$MOCK_MIG_CARD, [N/A]"
  exec echo "  MIG 1g.5gb Device 0: (UUID: $card)" ;;
esac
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
_RESULTS = {
    "nvidia": ("device ok", "limit ok", "allocation ok", "enforcement ok"),
    "ascend": ("device ok", "limit ok", "allocation skipped", "enforcement skipped"),
    "neuron": ("device ok", "limit ok", "allocation skipped"),
}
THREE_VENDORS = "a100+910b3+inf2.24xlarge"
THEIR_DEVICES = {"nvidia": 8, "ascend": 8, "neuron": 6}


def build_driver(node):
    driver = node.folder / "driver"
    if driver.exists():
        return driver
    driver.mkdir()
    shared = ("gcc", "-w", "-shared", "-fPIC", f"-L{driver}", "-Wl,--no-as-needed")
    sh(*shared, "-Wl,-Bsymbolic", SOURCES / "mock.c", "-o", driver / "libmock.so")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        sh(*shared, "-xc", "/dev/null", "-lmock", "-o", driver / name)
    sh("gcc", "-w", "-DOPEN", SOURCES / "probe.c", "-o", driver / "probe", "-ldl")
    sh("gcc", "-w", SOURCES / "smi.c", "-o", driver / "nvidia-smi", "-ldl")
    return driver


def with_libraries(*programs):
    """The files and the shared libraries that they need, each at its own path."""
    needed = re.findall(r"\s(/\S+) \(", sh("ldd", *programs))
    return {os.path.normpath(path): Path(path) for path in (*map(str, programs), *needed)}


def small_python():
    """This machine's Python, with only the modules that the allocating program imports."""
    python = os.path.realpath(sys.executable)
    listing = "import ctypes, os, re, sys; print(*(getattr(m, '__file__', '') for m in sys.modules.values()))"
    modules = sh(python, "-I", "-S", "-c", listing).split()
    binaries = with_libraries(python, *(module for module in modules if module.endswith(".so")))
    folders = ":".join({os.path.dirname(path) for path in binaries})
    launcher = f'#!/bin/sh\nLD_LIBRARY_PATH={folders} exec {python} "$@"\n'
    return {module: Path(module) for module in modules} | binaries | {"/usr/local/sbin/python3": launcher}


def canary_image(node, *env, limiter="LIBVGPU", python=True):
    """The variable that `limiter` names may hold a real limiter, which this puts on the node. Else one is mimicked."""
    files = {"bin/nvidia-smi": _NVIDIA_SMI, "bin/npu-smi": _NPU_SMI, "opt/aws/neuron/bin/neuron-ls": _NEURON_LS}
    driver = build_driver(node)
    files |= {f"lib/{library.name}": library for library in driver.glob("lib*")} | (small_python() if python else {})
    if library := os.environ.get(limiter):
        shutil.copy(library, node.machine.folder / "limiters/libvgpu.so")
        files |= with_libraries(library, driver / "nvidia-smi") | {"bin/nvidia-smi": driver / "nvidia-smi"}
    elif not any(variable.startswith("MOCK_LIMITER=") for variable in env):
        env = (*env, "MOCK_LIMITER=enforcing")
    return import_image(node, f"localhost/canary:{secrets.token_hex(4)}", files, list(env))


def verify_command(node, image, *more, host_network=True):
    flags = [f"--image={image}"] * bool(image) + ["--host-network"] * host_network
    return ["kubectl-hami", "verify", node.name, *flags, *more]


def verify(node, image, *more, **options):
    """The exit status, and each vendor's checks as lines. No canary may be left."""
    status, checks = verify_checks(node, image, *more, **options)
    found = {}
    for row in checks:
        line = " ".join(row[key] for key in ("check", "status", "message", "remedy"))
        found.setdefault(row["vendor"], []).append(line)
    return status, found


def verify_checks(node, image, *more, **options):
    done = subprocess.run(verify_command(node, image, "-o", "json", *more, **options), capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    assert "hami-verify" not in json.dumps(node.api.request("GET", "/api/v1/pods"))
    return done.returncode, json.loads(done.stdout)["checks"]


def by_result(checks, vendor):
    """The indexes of the vendor's devices that have each result, such as `limit ok`."""
    found = {}
    for row in checks:
        if row["vendor"] == vendor:
            found.setdefault(f"{row['check']} {row['status']}", set()).add(row["index"])
    return found


def assert_passes(node, image, devices, *more, **options):
    """`devices` has the number of each vendor's devices, all of which must be verified."""
    status, checks = verify_checks(node, image, *more, **options)
    said = [row for row in checks if row["status"] != "ok"]
    for vendor, count in devices.items():
        found = by_result(checks, vendor)
        assert len(found.pop("sharing ok", ())) == 1, said
        expected = {result: set(range(count)) for result in _RESULTS[vendor]}
        assert found == expected, (found, said)
    assert status == 0, said
