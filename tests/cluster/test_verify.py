import json
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import (
    THEIR_DEVICES,
    THREE_VENDORS,
    assert_passes,
    by_result,
    canary_image,
    verify,
    verify_checks,
    verify_command,
)
from tests.cluster.conftest import peer
from tests.cluster.images import SYSTEM, helm
from tests.cluster.network import add_pod_network
from tests.cluster.node import PODS, sh
from tests.cluster.schedulers import Hami, Volcano
from tests.support.pods import B3, CORE, GPU, VGPU, VGPU_MEMORY, cards, pod

BARE = "localhost/busybox:1"
UNSCHEDULED = "--scheduler=none", "--device-split-count=4"


def test_it_passes_without_a_scheduler(node):
    node.simulate(THREE_VENDORS)
    image = canary_image(node)
    config = node.write("node.yaml", "nodes: [{name: node-1, vDeviceCount: 4}]")
    node.start(None, *UNSCHEDULED, f"--node-config-file={config}")
    for resource, count in ((GPU, 32), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, count)
    assert_passes(node, image, THEIR_DEVICES)


@peer("HAMI_SCHEDULER")
def test_it_passes_under_hami(node):
    node.simulate(THREE_VENDORS)
    image = canary_image(node)
    node.start()
    for resource, count in ((GPU, 80), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, count)
    Hami(node).wait_until_read("hami.io/node-handshake")
    assert_passes(node, image, THEIR_DEVICES)


@peer("VOLCANO_SCHEDULER")
def test_it_passes_under_volcano(node):
    node.simulate("a100")
    image = canary_image(node)
    node.start(None, "--scheduler=volcano")
    node.wait_allocatable(VGPU, 80)
    node.wait_allocatable(VGPU_MEMORY, 8 * 40960)
    volcano = Volcano(node, VGPUEnable=True, NodeLockEnable=True)
    with ThreadPoolExecutor() as threads:
        verifying = threads.submit(assert_passes, node, image, {"nvidia": 8})
        wait_for(lambda: volcano.group_others_pods() or verifying.done(), "verify", 300)
    verifying.result()


def test_it_fails_when_nothing_is_injected_the_card_is_wrong_or_the_limiter_is_missing_or_idle(node):
    node.simulate("a100-single")
    image = canary_image(node, python=False)
    other_card = cards(node.machine)[0][:-4] + "beef"
    wrong = canary_image(node, f"MOCK_CARDS={other_card}", python=False)
    library = node.machine.folder / "limiters/libvgpu.so"
    content = library.read_bytes()
    library.unlink()
    daemon = node.start(None, *UNSCHEDULED, ready=False)
    node.wait_allocatable(GPU, 4)

    def fails(image, *phrases):
        status, found = verify(node, image)
        assert status == 1
        assert any("failed" in line and all(phrase in line for phrase in phrases) for line in found["nvidia"]), found

    fails(image, "start failed hami-plugin refuses", "libvgpu.so")
    library.write_bytes(content)
    daemon.wait_until_ready()
    fails(BARE, "the runtime injected nothing", "container toolkit")
    fails(wrong, f"sees {other_card}", "keep tenants off the node")
    fails("localhost/absent:1", "start failed", "pass --image")
    library.write_text("no library")
    installed = Path("/usr/local/vgpu/hami-plugin")
    wait_for(lambda: b"no library" in [file.read_bytes() for file in installed.glob("*/libvgpu.so")], "the update")
    fails(image, "sees 40960 MiB, and the share is 10240", "the limiter is missing or does not load")


@pytest.mark.parametrize("scheduler", ["none", pytest.param("hami", marks=peer("HAMI_SCHEDULER"))])
def test_it_covers_a_whole_a_shared_a_mig_and_a_renamed_card_of_one_node(node, scheduler):
    with node.simulate("a100").edit() as state:
        del state["nvidia"]["devices"][4:]
    card = cards(node.machine)
    image = canary_image(node, f"MOCK_MIG_CARD={card[2]}", limiter="")
    rules = [{"index": [0], "mode": "whole"}, {"index": [3], "mode": "whole", "resourceName": "example.com/a100"}]
    if scheduler == "hami":
        rules.append({"index": [2], "mode": "mig"})
    else:
        node.machine.call("nvidia-smi", ["-i", card[2], "-mig", "1"])
        assert node.machine.call("nvidia-smi", ["mig", "-i", card[2], "-cgi", "19:6", "-C"]).status == 0
    config = node.write("node.json", {"nodeconfig": [{"name": node.name, "devicesplitcount": 4, "devices": rules}]})
    strategy = "none" if scheduler == "hami" else "mixed"
    node.start(None, f"--scheduler={scheduler}", f"--mig-strategy={strategy}", f"--node-config-file={config}")
    node.wait_allocatable("example.com/a100", 1)
    node.wait_allocatable(GPU, 12 if scheduler == "hami" else 5)
    if scheduler == "hami":
        Hami(node).wait_until_read("hami.io/node-handshake")
    else:
        node.wait_allocatable("nvidia.com/mig-1g.5gb", 1)
    status, checks = verify_checks(node, image)
    found = by_result(checks, "nvidia")
    every_card = {0, 1, 2, 3} if scheduler == "hami" else {0, 1, 3, 4}  # a fixed instance has an index of its own
    assert (status, found["device ok"], found["allocation ok"]) == (0, every_card, every_card), checks
    assert (found["sharing ok"], 1 in found["enforcement ok"], "start skipped" in found) == ({1}, True, False), checks


def faulty(node):
    return sum("fault" in device for device in json.loads(node.annotations()["hami-plugin.io/devices"]))


def test_it_fails_with_seven_of_eight_cards_dead_and_with_the_driver_down(node):
    node.simulate("a100+310p3")
    image = canary_image(node)
    node.start(None, *UNSCHEDULED)
    node.wait_allocatable(GPU, 32)
    for index, fault in enumerate(["ecc", "lost", "remap", "unlisted", "ecc", "lost", "reset"]):
        node.machine.set_fault("nvidia", index, fault)
    node.wait_allocatable(GPU, 4)
    wait_for(lambda: faulty(node) == 7, "the faults to show")
    status, checks = verify_checks(node, image)
    assert (status, len(by_result(checks, "nvidia")["enforcement ok"])) == (1, 1), checks
    assert {row["device"] for row in checks if row["status"] == "failed"} == set(cards(node.machine)[:7])

    node.machine.set_mood("nvidia-smi", "fail")
    wait_for(lambda: faulty(node) == 8, "the driver's absence to show")
    status, checks = verify_checks(node, image)
    assert (status, list(by_result(checks, "nvidia"))) == (1, ["health failed"])
    assert sum(row["status"] == "failed" for row in checks) == 8


@pytest.mark.parametrize("limiter", ["", pytest.param("LIBVGPU_UNENFORCING", marks=peer("LIBVGPU_UNENFORCING"))])
def test_it_fails_with_a_limiter_that_shows_a_limit_and_does_not_enforce_it(node, limiter):
    node.simulate("a100-single")
    image = canary_image(node, "MOCK_LIMITER=showing", limiter=limiter)
    node.start(None, *UNSCHEDULED)
    node.wait_allocatable(GPU, 4)
    status, found = verify(node, image)
    results = {" ".join(line.split()[:2]) for line in found["nvidia"]}
    assert (status, results) == (1, {"device ok", "limit ok", "allocation ok", "enforcement failed", "sharing ok"})
    assert "10880 MiB were allocated in a share of 10240 MiB" in found["nvidia"][3]


def test_it_runs_in_a_restricted_namespace_whose_quota_admits_three_canaries(node):
    node.simulate("a100")
    image = canary_image(node)
    add_pod_network(node)  # the restricted level forbids the host's network
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    hard = {"requests.cpu": "1", "limits.cpu": "750m", "limits.memory": "4Gi"}
    node.cleanups.callback(sh, "kubectl", "wait", "--for=delete", "namespace/strict", "--timeout=120s", check=False)
    node.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}},
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "cpu", "namespace": "strict"},
            "spec": {"hard": hard},
        },
    )
    node.start(None, *UNSCHEDULED)
    node.wait_allocatable(GPU, 32)
    wait_for(lambda: "used" in sh("kubectl", "get", "quota", "-n", "strict", "-o", "json"), "the quota")
    wait_for(lambda: "default" in sh("kubectl", "get", "serviceaccounts", "-n", "strict"), "the service account")
    assert_passes(node, image, {"nvidia": 8}, "-n", "strict", host_network=False)
    refused = subprocess.run(verify_command(node, image, "-n", "strict"), capture_output=True, text=True)
    assert (refused.returncode, "violates PodSecurity" in refused.stderr) == (2, True)


def test_a_selector_verifies_every_node_that_has_the_label_and_sums_them_up(node):
    node.simulate("a100-single")
    image = canary_image(node)
    node.start(None, *UNSCHEDULED)
    node.wait_allocatable(GPU, 4)
    print(shown := sh(*verify_command(node, image)))
    assert (shown.splitlines()[-1], max(map(len, shown.splitlines())) <= 80) == ("node-1 passed.", True)
    sh("kubectl", "label", "node", node.name, "pool=a")
    node.apply(
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2", "labels": {"pool": "a"}}},
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-3", "labels": {"pool": "b"}}},
    )
    command = ["kubectl-hami", "verify", "-l", "pool=a", "--host-network", f"--image={image}"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.stderr.splitlines() == ["[1/2] node-2 did not pass.", "[2/2] node-1 passed."]
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 of 2 nodes passed. These did not pass: node-2.")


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
        wait_for(lambda: node.api.request("GET", PODS)["items"], "a canary")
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
    assert verify(node, canary_image(node, python=False), f"--record={record}")[0] == 0
    assert "registered huawei.com/Ascend910B3" in (record / "daemon.log").read_text()
    assert "vDeviceCount" in (record / "settings.txt").read_text()
    assert "Bus-Id" in (record / "canary-0.log").read_text()
    with tarfile.open(record / "answers.tar") as archive:
        archive.extractall(record, filter="data")
    replayed = json.loads(sh("hami-plugin", "discover", "-o", "json", "--vendors=ascend", f"--replay={record}/answers"))
    assert len(replayed["devices"]) == 8
    again = subprocess.run(verify_command(node, BARE, f"--record={record}"), capture_output=True, text=True)
    assert (again.returncode, "is not empty" in again.stderr) == (2, True)


def test_it_uses_the_daemons_image_and_fails_for_a_driver_that_has_never_answered(host):
    node = host
    node.machine.set_mood("nvidia-smi", "fail")
    # Only the card on the PCI bus tells a driver that is down from a node without GPUs.
    sh("mount", "--bind", node.machine.root / "sys/bus/pci/devices", "/sys/bus/pci/devices")
    node.cleanups.callback(sh, "umount", "--lazy", "/sys/bus/pci/devices")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")
    assert "STATUS: deployed" in helm("install", "kube-system", "vendors={ascend,nvidia}", "scheduler=none")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    node.wait_allocatable(B3, 8, 120)
    wait_for(lambda: "Running" in sh(*SYSTEM, "get", "pods"), "the daemon's pod")
    status, found = verify(node, None)
    assert (status, found[""][0].startswith("daemon failed"), "nvidia" in found) == (1, True, False)
    assert "the container has no npu-smi" in found["ascend"][0]  # so the image was there, and its script ran
