"""HAMi-core's real `libvgpu.so`, which $LIBVGPU names, in real containers over a stand-in driver."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import build_driver
from tests.cluster.conftest import peer
from tests.daemon.test_usage import series
from tests.support.pods import cards, gpu_pod

pytestmark = peer("LIBVGPU")


@pytest.fixture
def gpu(node):
    node.simulate("a100-single")
    shutil.copy(os.environ["LIBVGPU"], node.machine.folder / "limiters/libvgpu.so")
    build_driver(node)
    return node


def start_probe(node, name, steps, priority="1"):
    """Busybox has no C library, so the host's is mounted."""
    made = gpu_pod(
        name, (cards(node.machine)[0], 3000, 30), env={"LD_LIBRARY_PATH": "/driver", "CUDA_TASK_PRIORITY": priority}
    )
    folders = {"/driver": str(node.folder / "driver"), "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
    made["spec"]["volumes"] = [{"name": f"v{i}", "hostPath": {"path": path}} for i, path in enumerate(folders.values())]
    mounts = [{"name": f"v{i}", "mountPath": path, "readOnly": True} for i, path in enumerate(folders)]
    made["spec"]["containers"][0] |= {"command": ["/driver/probe", *steps.split()], "volumeMounts": mounts}
    node.bind(made)


def printed(name):
    return "".join(log.read_text() for log in Path("/var/log/pods").glob(f"default_{name}_*/main/*.log"))


def rate(name, seconds=4):
    """Kernels a second."""

    def done():
        return int(["0", *re.findall(r"T [0-9]+ ([0-9]+)", printed(name))][-1])

    before = done()
    time.sleep(seconds)
    return (done() - before) / seconds


def test_an_allocation_past_the_limit_fails_and_the_metrics_show_what_is_held(gpu):
    with gpu.machine.edit() as state:
        state["own_pid_namespace"] = True  # with no listing, the figure is the real limiter's own
    daemon = gpu.start()
    start_probe(gpu, "p", "d0 a2000 a1000 a500 i h")
    said = wait_for(lambda: "cuMemGetInfo" in printed("p") and printed("p"), "the probe", 90)
    assert re.findall(r"alloc ([0-9]+) MiB -> ([0-9]+)", said) == [("2000", "0"), ("1000", "2"), ("500", "0")]

    def exported():
        found = series(daemon)
        return [
            value / 2**20 for name in ("used", "limit") for _, value in found.get(f"hami_vgpu_memory_{name}_bytes", ())
        ]

    wait_for(lambda: exported() == [2800, 3000], "the next sample")


def test_a_container_is_free_alone_throttled_beside_an_equal_and_paused_beside_a_more_urgent_one(gpu):
    rates = {}

    def reaches(state, test):
        def measured():
            rates[state] = rate("p")
            return test(rates[state])

        wait_for(measured, f"the state {state}, after {rates}", 60)

    default = gpu.start()
    start_probe(gpu, "p", "d0 k")
    wait_for(lambda: "T " in printed("p"), "the probe", 90)
    time.sleep(8)
    rates["by default"] = limited = rate("p", 8)
    default.stop()
    daemon = gpu.start(None, "--task-priorities")
    reaches("alone", lambda found: found > 1.6 * limited > 0)
    start_probe(gpu, "equal", "d0 k")
    reaches("beside an equal", lambda found: 0 < found < 0.6 * rates["alone"])
    start_probe(gpu, "urgent", "d0 k", priority="0")
    reaches("beside a more urgent one", lambda found: found == 0 and rate("p") == 0)
    gpu.delete("urgent")
    reaches("resumed", lambda found: found > 0)
    start_probe(gpu, "urgent-again", "d0 k", priority="0")
    reaches("paused again", lambda found: found == 0 and rate("p") == 0)
    daemon.stop()
    reaches("after the daemon stopped", lambda found: found > 0)
    print(f"kernels a second: {rates}")
