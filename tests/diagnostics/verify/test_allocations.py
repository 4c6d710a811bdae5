"""The allocating program against a library in memory, and the verdicts on what it prints."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hami_plugin.diagnostics.verify import allocate, judging, script
from hami_plugin.diagnostics.verify.judging import Booking
from hami_plugin.vendors.canary import AssignedDevice, CanaryOutput
from hami_plugin.vendors.registry import VENDORS

GPU = VENDORS["nvidia"].canary
API = GPU.memory_api


def verdicts(printed, share=1024, unbooked=8192, canary=GPU):
    booked = Booking(AssignedDevice("GPU-a", 0, "", share, 0), unbooked)
    results = list(judging.judge_allocations(canary, booked, CanaryOutput({}, frozenset(), "", "", "", printed)))
    assert all(result.remedy for result in results if result.status == "failed")
    return " ".join(result.status for result in results)


@pytest.mark.parametrize(
    ("variable", "granted", "errors", "most_held", "expected"),
    [
        pytest.param("1024m", 724, {}, 704, "ok ok", id="enforced"),
        pytest.param("1024m", 1024, {}, 1024, "ok ok", id="enforced to the last MiB"),
        pytest.param("1024m", 40960, {}, 1088, "ok failed", id="not enforced"),
        pytest.param("2048m", 1748, {}, 1664, "ok failed", id="a larger limit"),
        pytest.param("512m", 40960, {}, 544, "ok skipped", id="a smaller limit that is not enforced"),
        pytest.param("", 40960, {}, 16, "ok skipped", id="no limit is named"),
        pytest.param("1024m", 200, {}, 192, "ok skipped", id="the card is full"),
        pytest.param("1024m", 0, {}, 0, "failed", id="nothing can be allocated"),
        pytest.param("1024m", 724, {"refusal": 700}, 704, "failed", id="another error"),
        pytest.param("1024m", 724, {"init": 100}, 0, "failed", id="no device"),
    ],
)
def test_it_stops_one_step_past_the_limit(monkeypatch, variable, granted, errors, most_held, expected):
    held = []

    def retain(context, device):
        ctypes.cast(context, ctypes.POINTER(ctypes.c_void_p))[0] = 1 << 40
        return 0

    def alloc(pointer, size):
        if sum(held) + (size.value >> 20) > granted:
            return errors.get("refusal", 2)
        held.append(size.value >> 20)
        return 0

    library = SimpleNamespace(
        cuInit=lambda flags: errors.get("init", 0),
        cuDevicePrimaryCtxRetain=retain,
        cuCtxSetCurrent=lambda context: 0 if context.value == 1 << 40 else 201,
        cuMemAlloc_v2=alloc,
    )
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": library}.get)
    monkeypatch.setenv("CUDA_DEVICE_MEMORY_LIMIT_0", variable)
    printed = "result: " + allocate.main(API.library, API.limit_variable, *API.setup, API.allocate)
    assert (sum(held), verdicts(printed)) == (most_held, expected)


@pytest.mark.parametrize(
    ("printed", "options", "expected"),
    [
        pytest.param(
            "[HAMI-core ERROR] OOM\n\nresult: allocated 704 1024 2\n", {}, "ok ok", id="with the limiter's log"
        ),
        pytest.param("result: allocated 704 1024 2", {"unbooked": 1023}, "ok skipped", id="tenants have the rest"),
        pytest.param("result: allocated 1088 1024 0", {"unbooked": 0}, "ok failed", id="exceeded on a full card"),
        pytest.param("result: allocated 16 0 0", {"share": 0}, "ok", id="a whole card"),
        pytest.param(None, {}, "skipped skipped", id="no python3"),
        pytest.param(None, {"share": 0}, "skipped", id="no python3 and no limit"),
        pytest.param("ModuleNotFoundError: No module named '_ctypes'", {}, "skipped skipped", id="half a python3"),
        pytest.param("Segmentation fault", {}, "failed", id="a crash"),
        pytest.param("", {}, "failed", id="killed"),
        pytest.param(None, {"canary": VENDORS["ascend"].canary}, "skipped skipped", id="a vendor without the means"),
    ],
)
def test_only_a_refusal_by_the_limiter_counts_as_enforcement(printed, options, expected):
    assert verdicts(printed, **options) == expected


def test_the_script_carries_the_program_and_prints_no_other_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(type(GPU), "memory_api", API._replace(library="libabsent.so"))
    (tmp_path / "python3").symlink_to(sys.executable)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "CUDA_X": "1", "TOKEN": "secret"}
    monkeypatch.setattr(type(GPU), "program", "absent-smi")
    log = subprocess.run(["sh", "-c", script.for_canary(GPU, 0)], env=env, capture_output=True, text=True).stdout
    output = script.read_log(log)
    assert (output.env, output.answer, "/dev/null" in output.device_files) == ({"CUDA_X": "1"}, None, True)
    assert ("unloadable libabsent.so" in output.allocations, verdicts(output.allocations)) == (True, "skipped skipped")
