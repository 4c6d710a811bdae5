"""The programs that start for every CLI call or probe do not load the daemon."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("program", ["hami_plugin.simulation.machine", "hami_plugin.daemon.probe"])
def test_a_small_program_loads_no_large_library(program):
    command = [sys.executable, "-c", f"import sys, {program}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert program in loaded
    assert not loaded & {"kubernetes", "grpc", "aiohttp", "pydantic", "hami_plugin.vendors.registry"}
