import json
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import assert_passes, canary_image, verify, verify_command
from tests.cluster.conftest import peer
from tests.cluster.images import SYSTEM, helm
from tests.cluster.node import PODS, sh
from tests.cluster.schedulers import Hami, Volcano
from tests.support.pods import B3, CORE, GPU, VGPU, VGPU_MEMORY, cards, pod

ALL = ("ascend", "neuron", "nvidia")
BARE = "localhost/busybox:1"
UNSCHEDULED = "--scheduler=none", "--device-split-count=4"


def test_it_passes_without_a_scheduler(node):
    node.simulate("mixed")
    image = canary_image(node)
    config = node.write("node.yaml", "nodes: [{name: node-1, vDeviceCount: 4}]")
    node.start(None, *UNSCHEDULED, f"--node-config-file={config}")
    for resource, count in ((GPU, 32), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, count)
    assert_passes(node, image, ALL)
    print(shown := sh(*verify_command(node, image)))
    assert (shown.splitlines()[-1], max(map(len, shown.splitlines())) <= 80) == ("node-1 passed.", True)


@peer("HAMI_SCHEDULER")
def test_it_passes_under_hami(node):
    node.simulate("mixed")
    image = canary_image(node)
    node.start()
    for resource, count in ((GPU, 80), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, count)
    Hami(node).wait_until_read("hami.io/node-handshake")
    assert_passes(node, image, ALL)


@peer("VOLCANO_SCHEDULER")
def test_it_passes_under_volcano(node):
    node.simulate("a100")
    image = canary_image(node)
    node.start(None, "--scheduler=volcano")
    node.wait_allocatable(VGPU, 80)
    node.wait_allocatable(VGPU_MEMORY, 8 * 40960)
    volcano = Volcano(node, VGPUEnable=True, NodeLockEnable=True)
    with ThreadPoolExecutor() as threads:
        verifying = threads.submit(assert_passes, node, image, ["nvidia"])
        wait_for(lambda: volcano.group_others_pods() or verifying.done(), "verify", 300)
    verifying.result()


def test_it_fails_when_nothing_is_injected_the_card_is_wrong_or_the_limiter_is_missing_or_idle(node):
    node.simulate("a100")
    image = canary_image(node)
    wrong = canary_image(node, f"MOCK_CARDS={cards(node.machine)[5]}")
    library = node.machine.folder / "limiters/libvgpu.so"
    content = library.read_bytes()
    library.unlink()
    daemon = node.start(None, *UNSCHEDULED, ready=False)
    node.wait_allocatable(GPU, 32)

    def fails(image, *phrases):
        status, found = verify(node, image)
        assert status == 1
        assert any("failed" in line and all(each in line for each in phrases) for line in found["nvidia"]), found

    fails(image, "start failed hami-plugin refuses", "libvgpu.so")
    library.write_bytes(content)
    daemon.wait_until_ready()
    fails(BARE, "the runtime injected nothing", "container toolkit")
    fails(wrong, f"sees {cards(node.machine)[5]}", "keep tenants off the node")
    fails("localhost/absent:1", "start failed", "pass --image")
    library.write_text("no library")
    installed = Path("/usr/local/vgpu/hami-plugin")
    wait_for(lambda: b"no library" in [each.read_bytes() for each in installed.glob("*/libvgpu.so")], "the update")
    fails(image, "sees 40960 MiB, and its share is 10240", "the limiter is missing or does not load")


def test_it_takes_only_free_capacity(node):
    node.start("t4", "--scheduler=none", "--device-split-count=2")
    node.wait_allocatable(GPU, 2)

    def checks(holder):
        node.run(pod(holder, {GPU: 1}))
        wait_for(lambda: holder in node.annotations()["hami-plugin.io/devices"], "the holder to show")
        status, found = verify(node, BARE)
        return status, [" ".join(line.split()[:2]) for line in found["nvidia"]]

    assert checks("first") == (1, ["device failed", "sharing skipped"])
    assert checks("second") == (1, ["start skipped"])
    assert node.undisturbed("first") and node.undisturbed("second")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, None])
def test_it_has_a_deadline_and_removes_its_pods_on_every_exit(node, ending):
    node.start("t4")
    wait_for(lambda: "hami-plugin.io/devices" in node.annotations())
    command = verify_command(node, BARE, "--scheduler-name=nobody", f"--timeout={60 if ending else 2}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(node.api.request("GET", PODS)["items"]) == 2, "the canaries")
        if ending:
            process.send_signal(ending)
        said = process.communicate(timeout=50)[0]
    assert (process.returncode, node.api.request("GET", PODS)["items"]) == (130 if ending else 1, [])
    if not ending:
        assert "check that nobody runs" in said
        assert "webhook" in verify(node, BARE)[1]["nvidia"][0]


def test_a_record_has_the_answers_the_settings_and_the_logs(host):
    node = host
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")
    assert "STATUS: deployed" in helm("install", "kube-system", "vendors={ascend}", "scheduler=none")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    sh(*SYSTEM, "rollout", "status", "daemonset/ours", "--timeout=180s")
    node.wait_allocatable(B3, 8)
    record = node.folder / "record"
    assert verify(node, canary_image(node), f"--record={record}")[0] == 0
    assert "registered huawei.com/Ascend910B3" in (record / "daemon.log").read_text()
    assert "vDeviceCount" in (record / "settings.txt").read_text()
    assert "Bus-Id" in (record / "canary-0.log").read_text()
    with tarfile.open(record / "answers.tar") as archive:
        archive.extractall(record, filter="data")
    replayed = json.loads(sh("hami-plugin", "discover", "-o", "json", "--vendors=ascend", f"--replay={record}/answers"))
    assert len(replayed["devices"]) == 8
    again = subprocess.run(verify_command(node, BARE, f"--record={record}"), capture_output=True, text=True)
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)
