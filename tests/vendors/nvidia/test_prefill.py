"""A container's region is filled with its limits before any of its processes runs."""

import gzip
import json
import re
import shutil
import struct

import pytest

from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.nvidia import prefill
from hami_plugin.vendors.nvidia.region import LAYOUTS
from tests.support.claims import GPUS
from tests.support.dra_scene import booked
from tests.support.pods import cards, gpu_pod
from tests.vendors.test_captures import FOLDER

REGIONS = FOLDER / "usage/regions"
SIZE = 2008953
LIMITS_AT, PERCENTS_AT, PRIORITY_AT = 1600, 1728, 2008908


def library(size=SIZE, more=b"sem_postinit"):
    """Has the one instruction by which a build is known: `mov esi, size of the structure`."""
    return b"\x7fELF\xbe" + struct.pack("<I", size - 1) + more


def build_of(tmp_path, code):
    (tmp_path / "libvgpu.so").write_bytes(code)
    return prefill.build_of(tmp_path / "libvgpu.so")


@pytest.mark.skipif(not REGIONS.exists(), reason="the captures are not here")
@pytest.mark.parametrize(
    "name", ["fb11ec3-one-process", "ec8979d-two-processes", "94fff56-two-processes", "8f3a89c-two-processes"]
)
def test_a_filled_region_has_the_bytes_that_each_real_build_wrote(tmp_path, name):
    index = json.loads((REGIONS / "index.json").read_text())["regions"]
    expected = next(each["expected"] for each in index if each["file"] == f"{name}.cache.gz")
    real = gzip.decompress((REGIONS / f"{name}.cache.gz").read_bytes())
    build = build_of(tmp_path, library(len(real), b"sem_postinit" if name[:7] in ("94fff56", "8f3a89c") else b""))
    percents = [*expected["core_limit"], *expected["core_limit"][:1] * 16][:16]
    prefill.fill(tmp_path / "region", build, expected["limit_bytes"], percents, expected["priority"])
    ours, layout = (tmp_path / "region").read_bytes(), LAYOUTS[len(real)]
    first = build.semaphores[0]
    fields = [(0, 12 if build.minor_version else 4), (first, 12), (layout.slots - 256, 256), (layout.tail + 12, 4)]
    fields += [(build.semaphores[1], 12)] if name[:7] in ("94fff56", "8f3a89c") else []
    assert [ours[at : at + size] for at, size in fields] == [real[at : at + size] for at, size in fields]
    assert len(ours) == len(real)


def test_a_build_is_known_on_arm64_too_and_an_ambiguous_one_is_not(tmp_path):
    mov_and_movk = bytes.fromhex("01ef94d2c103a0f2")  # mov x1, #0xa778; movk x1, #0x1e, lsl #16
    assert build_of(tmp_path, mov_and_movk).size == SIZE
    assert build_of(tmp_path, library() + library(1197897)) is None


def region_of(node, served):
    (mount,) = (each for each in served[0].response.mounts if each.container_path == "/tmp/cudevshr.cache")
    return node.host_root / mount.host_path.lstrip("/")


def limits_in(path):
    data = path.read_bytes()
    fields = ("<Q", LIMITS_AT), ("<Q", PERCENTS_AT), ("<i", PRIORITY_AT)
    return [struct.unpack_from(form, data, at)[0] for form, at in fields]


@pytest.fixture
def node(scene):
    made = scene("t4")
    (made.machine.folder / "limiters/libvgpu.so").write_bytes(library())
    return made


def test_the_region_is_mounted_where_a_login_looks_from_a_folder_that_no_tenant_can_write(node):
    daemon = node.start(node.limiters)
    served = node.run(gpu_pod("p", (cards(node.machine)[0], 3000, 30)))
    region = region_of(node, served)
    assert served[0].response.envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"] == "/tmp/cudevshr.cache"
    assert (limits_in(region), region.stat().st_mode & 0o777) == ([3000 << 20, 30, 1], 0o666)
    assert not region.parent.stat().st_mode & 0o022
    assert not any(str(region.parent).endswith(mount.host_path) for mount in served[0].response.mounts)
    wait_for(lambda: re.search(r'"idle_seconds": [0-9]', daemon.get("/usage")[1]), "the unused share to count as idle")


def test_a_container_keeps_its_own_lower_limit_and_its_priority(node):
    node.start(node.limiters)
    env = {"CUDA_DEVICE_MEMORY_LIMIT_0": "1g", "CUDA_TASK_PRIORITY": "0"}
    served = node.run(gpu_pod("p", (cards(node.machine)[0], 3000, 30), env=env))
    assert limits_in(region_of(node, served)) == [1 << 30, 30, 0]


def test_a_region_that_is_lost_is_filled_again_before_the_container_restarts_and_a_sound_one_is_kept(node):
    node.start(node.limiters)
    served = node.run(gpu_pod("p", (cards(node.machine)[0], 3000, 30)))
    region = region_of(node, served)
    inode = region.stat().st_ino
    node.kubelet.pre_start(served[0])
    assert region.stat().st_ino == inode
    shutil.rmtree(region.parent)
    region.mkdir(parents=True)  # as the runtime does for a missing source
    node.kubelet.pre_start(served[0])
    assert limits_in(region) == [3000 << 20, 30, 1]


def test_an_unknown_build_is_reported_and_makes_its_own_region(node):
    (node.machine.folder / "limiters/libvgpu.so").write_bytes(library(3000000))
    node.start(node.limiters)
    assert "SSH login" in wait_for(lambda: node.events("LimiterUnknown"), "the warning")[0]
    env = node.env(gpu_pod("p", (cards(node.machine)[0], 3000, 30)))
    assert env["CUDA_DEVICE_MEMORY_SHARED_CACHE"].startswith("/usr/local/vgpu/")


def test_a_claim_whose_containers_can_write_its_folder_never_gets_a_file_from_there(dra):
    node = dra("t4", GPUS)
    node.serve()
    share = booked("hami-gpu-0", memory="1000Mi")
    before = node.served("old", share)
    (node.machine.folder / "limiters/libvgpu.so").write_bytes(library())
    wait_for(lambda: node.log.count("installed") > 2, "the new build")
    assert node.served("new", share)["CUDA_DEVICE_MEMORY_SHARED_CACHE"] == "/tmp/cudevshr.cache"
    assert node.served("old") == before
