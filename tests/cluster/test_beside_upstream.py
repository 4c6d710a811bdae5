"""HAMi's own plugin and ours on the same cards. Ours reads them through the real `nvidia-smi`."""

import json
import os
import re
from pathlib import Path

from hami_plugin.kube.kubelet import checkpoint
from hami_plugin.kube.kubelet.stubs.deviceplugin_pb2 import ContainerAllocateResponse
from hami_plugin.simulation.stage import DaemonProcess, wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import PLUGINS
from tests.cluster.schedulers import Hami
from tests.cluster.upstream import mock_driver, start_hami_plugin
from tests.support.pods import GPU, pod

pytestmark = peer("HAMI_SCHEDULER", "HAMI_NVIDIA_PLUGIN", "MOCK_NVML", "NVIDIA_SMI")
REGISTER, SCORES = "hami.io/node-nvidia-register", "hami.io/node-nvidia-score"


def views(node):
    ids = json.loads((PLUGINS / checkpoint.FILE_NAME).read_text())["Data"]["RegisteredDevices"][GPU]
    scores = {each["uuid"]: each["score"] for each in node.registered(SCORES)}
    return sorted(ids), sorted(node.registered(REGISTER), key=lambda card: card["id"]), scores


def response(node, name):
    """With the pod's uid and the cache's random name taken out."""
    uid = node.pod(name)["metadata"]["uid"]
    stored = checkpoint.parse((PLUGINS / checkpoint.FILE_NAME).read_bytes()).entries[uid, "main", GPU].response
    given = ContainerAllocateResponse.FromString(stored)
    env = {key: re.sub(r"[0-9a-f-]{36}\.cache", "RANDOM.cache", value) for key, value in given.envs.items()}
    mounts = {each.container_path: (each.host_path.replace(uid, "UID"), each.read_only) for each in given.mounts}
    return env, mounts, (list(given.devices), dict(given.annotations), list(given.cdi_devices))


def test_ours_matches_it_and_a_node_switches_both_ways_under_running_pods(node, monkeypatch):
    upstream = start_hami_plugin(node)
    node.wait_allocatable(GPU, 80)
    wait_for(lambda: REGISTER in node.annotations())
    their_ids, their_cards, their_scores = views(node)
    hami, card = Hami(node), their_cards[3]["id"]

    def pinned(name):
        limits = {GPU: 1, "nvidia.com/gpumem": 13000, "nvidia.com/gpucores": 20}
        return pod(name, limits, annotations={"nvidia.com/use-gpuuuid": card})

    hami.run(pinned("theirs"))
    for name, value in mock_driver().items():
        monkeypatch.setenv(name, value)
    (node.folder / "nvidia-smi").symlink_to(os.environ["NVIDIA_SMI"])
    monkeypatch.setenv("PATH", str(node.folder), prepend=os.pathsep)
    ours = DaemonProcess(
        [f"--state-dir={node.folder}/state", f"--config-file={node.folder}/upstream.yaml"], node.folder / "log"
    )
    node.cleanups.callback(ours.stop, kill=True)
    assert "nvidia-gpu.sock" in wait_for(lambda: node.events("RivalPlugin"))[0]
    upstream.terminate()
    ours.wait_until_ready()
    hami.run(pinned("ours"))

    our_ids, our_cards, our_scores = views(node)
    assert our_ids == their_ids
    assert our_cards == their_cards
    # `topo -m` hides the PCIe path behind an NVLink, so only the hundreds, which count NVLinks, must agree.
    for uuid, peers in their_scores.items():
        assert {other: score // 100 for other, score in our_scores[uuid].items()} == {
            o: s // 100 for o, s in peers.items()
        }
    (their_env, their_mounts, their_rest), (our_env, our_mounts, our_rest) = (
        response(node, "theirs"),
        response(node, "ours"),
    )
    assert (our_env, our_rest, our_mounts.keys()) == (their_env, their_rest, their_mounts.keys())
    # The limiter's two files are equal in content, but ours lie under a content hash so that they never change.
    differing = {path for path in our_mounts if our_mounts[path] != their_mounts[path]}
    assert differing == {"/usr/local/vgpu/libvgpu.so", "/etc/ld.so.preload"}
    for path in differing:
        assert Path(our_mounts[path][0]).read_bytes() == Path(their_mounts[path][0]).read_bytes()
        assert our_mounts[path][1] == their_mounts[path][1]

    ours.stop()
    node.wait_allocatable(GPU, 0)
    start_hami_plugin(node)
    node.wait_allocatable(GPU, 80)
    hami.run(pinned("theirs-again"))
    assert hami.keeps_waiting(hami.submit(pinned("one-too-many")))
    assert all(node.undisturbed(name) for name in ("theirs", "ours", "theirs-again"))
