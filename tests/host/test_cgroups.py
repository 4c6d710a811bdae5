"""From a host PID to its pod and container."""

import os
import subprocess
from pathlib import Path

import pytest

from hami_plugin.host import cgroups
from hami_plugin.host.cgroups import Cgroup
from hami_plugin.simulation.stage import wait_for

UID = "3f2c8a1e-7b44-4d0c-9e55-0a1b2c3d4e5f"
SLICE = f"kubepods-burstable-pod{UID.replace('-', '_')}.slice"
ID, INNER = "ab" * 32, "cd" * 32


@pytest.mark.parametrize(
    "text",
    [
        f"0::/kubepods/burstable/pod{UID}/{ID}",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/cri-containerd-{ID}.scope",
        f"0::/kubepods.slice/kubepods-burstable.slice/{SLICE}/crio-{ID}.scope/container",
        f"0::/../../pod{UID}/crio-{ID}",
        f"12:rdma:/\n11:memory:/kubepods/pod{UID}/{ID}\n0::/system.slice/containerd.service\n",
    ],
)
def test_each_runtime_driver_and_version(text):
    assert cgroups.parse(text) == Cgroup((UID,), (ID,))


def test_a_static_pod_and_a_runtime_inside_a_pod():
    assert cgroups.parse(f"0::/kubepods/pod{'0f' * 16}/{ID}/docker/{INNER}") == Cgroup(("0f" * 16,), (ID, INNER))


@pytest.mark.parametrize("text", ["0::/user.slice/session-3.scope", f"0::/system.slice/docker-{ID}.scope", ""])
def test_a_process_of_the_host_has_no_pod(text):
    assert cgroups.parse(text) == Cgroup()


def test_a_process_that_is_younger_than_the_listing_or_has_ended_is_dropped():
    proc = Path("/proc")
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            assert cgroups.of_process(proc, child.pid, 0) == cgroups.parse((proc / "self/cgroup").read_text())
            assert cgroups.of_process(proc, child.pid, 600) is None
        finally:
            child.kill()
        wait_for(lambda: os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG))
        assert cgroups.of_process(proc, child.pid, 0) is None  # a zombie
    assert cgroups.of_process(proc, child.pid, 0) is None


def test_a_name_cannot_pass_for_the_fields_after_it(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7/cgroup").write_text(f"0::/pod{UID}/{ID}")
    (tmp_path / "7/stat").write_text("7 (a) Z 1 (b) S" + " 0" * 40)
    assert cgroups.of_process(tmp_path, 7, 0) == Cgroup((UID,), (ID,))
