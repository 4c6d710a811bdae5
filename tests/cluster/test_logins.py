"""A process that has lost its environment keeps its container's limits, with the real `libvgpu.so`."""

import os
import re
import shutil
from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import build_driver
from tests.cluster.conftest import peer
from tests.support.pods import cards, gpu_pod

pytestmark = peer("LIBVGPU")
# What sshd and sudo leave. The stand-in driver lies outside the usual library folders, and shows the cards it is told.
LOGIN = "env -i LD_LIBRARY_PATH=/driver NVIDIA_VISIBLE_DEVICES=$NVIDIA_VISIBLE_DEVICES /driver/probe"


def test_a_login_that_comes_first_is_limited_and_shares_one_total_with_the_containers_own_processes(node):
    node.simulate("a100-single")
    shutil.copy(os.environ["LIBVGPU"], node.machine.folder / "limiters/libvgpu.so")
    build_driver(node)
    node.start()
    made = gpu_pod("p", (cards(node.machine)[0], 3000, 30), env={"LD_LIBRARY_PATH": "/driver"})
    folders = {"/driver": str(node.folder / "driver"), "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
    volumes = [{"name": f"v{i}", "hostPath": {"path": path}} for i, path in enumerate(folders.values())]
    mounts = [{"name": f"v{i}", "mountPath": path, "readOnly": True} for i, path in enumerate(folders)]
    made["spec"] |= {"volumes": [*volumes, {"name": "tmp", "emptyDir": {}}], "securityContext": {"runAsUser": 1000}}
    script = (
        f"{LOGIN} d0 a4000 a1500 i h > /tmp/login & until grep -q cuMemGetInfo /tmp/login; do sleep 1; done; "
        "cat /tmp/login; /driver/probe d0 a1000 a800; echo END; wait"
    )
    mounts.append({"name": "tmp", "mountPath": "/tmp"})
    made["spec"]["containers"][0] |= {"command": ["sh", "-c", script], "volumeMounts": mounts}
    node.bind(made)

    def printed():
        return "".join(log.read_text() for log in Path("/var/log/pods").glob("default_p_*/main/*.log"))

    said = wait_for(lambda: "END" in printed() and printed(), "the probes", 120)
    # Each process's context takes 300 MiB, and 2 is CUDA's code for out of memory.
    results = re.findall(r"alloc ([0-9]+) MiB -> ([0-9]+)", said)
    assert results == [("4000", "2"), ("1500", "0"), ("1000", "2"), ("800", "0")], said
