"""Restarts, upgrades and hosts that get in the way, on the real kubelet."""

import json
import os
import sys
import threading
import time
from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import PODS, sh
from tests.cluster.schedulers import Hami
from tests.cluster.test_nvidia import limits
from tests.support.pods import B3, CORE, GPU, LOCK, ascend_pod, cards, chips, gpu_pod, pod
from tests.vendors.nvidia.test_mig import MIG_NODE, mig_pod


def served_by(daemon):
    lines = daemon.get("/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if 'allocations_total{outcome="served"' in line)


def test_a_restarted_daemon_serves_from_memory_while_its_clis_have_not_answered(node):
    node.start("mixed").stop()
    wait_for(lambda: not node.kubelet_allocatable(), "the kubelet to drop the devices")
    with node.machine.edit() as state:
        state["delay"] = 3600
    daemon = node.start(None, "--command-timeout=600", ready=False)
    wait_for(lambda: [node.kubelet_allocatable()[name] for name in (B3, CORE, GPU)] == [32, 12, 80], "registration")
    assert node.run(ascend_pod("npu", chips(node.machine)[1])).env["ASCEND_VISIBLE_DEVICES"] == "1"
    assert limits(node.run(gpu_pod("gpu", (cards(node.machine)[1], 500, 5))))[1] == "500m"
    assert "the first probe is not done" in daemon.get("/readyz")[1]


def test_what_was_remembered_is_corrected_by_the_first_probe(node):
    node.start("910b3").stop()
    node.machine.set_fault("ascend", 2, "Alarm")
    with node.machine.edit() as state:
        state["delay"] = 1
    node.start(ready=False)
    for healthy in (32, 28):
        wait_for(lambda healthy=healthy: node.kubelet_allocatable()[B3] == healthy, f"{healthy} healthy shares")


def test_a_successor_takes_over_only_once_it_can_serve(node):
    old, link = node.start("t4"), node.proxy()
    card = cards(node.machine)[0]
    link.fail(403)
    new = node.start(None, link.argument, ready=False)
    wait_for(lambda: "the earlier daemon keeps serving" in (text := new.get("/readyz")[1]) and "403" in text)
    node.run(gpu_pod("while-blind", (card, 100, 0)))
    link.heal()
    link.status = lambda method, path: 403 if method == "PATCH" and "/pods/" in path else None
    assert "the proxy answers 403" in wait_for(lambda: node.events("TakeoverDelayed"))[0]
    time.sleep(4)
    node.run(gpu_pod("while-read-only", (card, 100, 0)))
    assert (old.get("/readyz")[0], new.get("/readyz")[0], served_by(new)) == (200, 503, 0)
    link.heal()
    new.wait_until_ready()
    node.run(gpu_pod("after", (card, 100, 0)))
    assert served_by(new) == 1


def test_the_departing_daemon_holds_the_lock_until_its_successor_is_back(node):
    old, link = node.start("t4", (old_link := node.proxy()).argument), node.proxy()
    new = node.start(None, link.argument)
    moments = []

    def observe(method, path):
        if method == "PATCH" and "/nodes/" in path:
            moments.append(
                (LOCK in node.annotations(), node.log.count("registered nvidia"), node.kubelet_allocatable())
            )

    time.sleep(1)
    old_link.status = observe
    old.stop()
    assert moments == [(False, 2, {GPU: 10}), (True, 3, {GPU: 10})]
    assert (LOCK in node.annotations(), new.get("/readyz")[0]) == (False, 200)


@peer("HAMI_SCHEDULER")
def test_upgrades_under_hami_lose_none_of_the_pods_that_keep_arriving(node):
    daemon = node.start("910b3+a100")
    hami, done, phases = Hami(node), threading.Event(), {}
    hami.run(pod("first", {GPU: 1, "nvidia.com/gpumem": 100}))
    node.run(pod("resident", {}))  # as the daemon's own pod would be
    phases["resident"] = "Running"

    def arrive():
        number = 0
        while not done.is_set() or "Pending" in phases.values():
            for each in node.api.request("GET", PODS)["items"]:
                name, status = each["metadata"]["name"], each["status"]
                if phases.get(name, "Pending") == "Pending" and status["phase"] != "Pending":
                    phases[name] = status.get("message") or status["phase"]
                    node.force_delete(name)
            while list(phases.values()).count("Pending") < 8 and not done.is_set():
                number += 1
                wanted = {GPU: 1, "nvidia.com/gpumem": 100} if number % 3 else {B3: 1, f"{B3}-memory": 16384}
                phases[hami.submit(pod(f"p{number}", wanted))] = "Pending"
            time.sleep(0.1)

    arrivals = threading.Thread(target=arrive, daemon=True)
    arrivals.start()
    try:
        for _ in range(20):
            old, daemon = daemon, node.start()
            time.sleep(1)
            old.stop()
    finally:
        done.set()
        arrivals.join(120)
    print(f"{len(phases)} pods arrived during 20 upgrades")
    print(f"handovers that gave up waiting: {node.log.count('during the handover may fail')}")
    assert set(phases.values()) == {"Running"}
    assert len(phases) > 60


@peer("HAMI_SCHEDULER")
def test_under_hami_a_faulty_neuron_device_costs_two_pods_at_most(node):
    def replicas():
        return [each["status"]["phase"] for each in node.api.request("GET", PODS)["items"]]

    node.start("inf2.24xlarge")
    node.wait_allocatable(CORE, 12)
    Hami(node)
    node.machine.set_fault("neuron", 5, "ecc")  # the one that HAMi fills first
    node.wait_allocatable(CORE, 10)
    assert not node.get()["spec"].get("taints")
    template = {"metadata": {"labels": {"app": "infer"}}, "spec": pod("", {CORE: 1}, restartPolicy="Always")["spec"]}
    spec = {"replicas": 6, "selector": {"matchLabels": {"app": "infer"}}, "template": template}
    node.apply({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "infer"}, "spec": spec})
    wait_for(lambda: "Failed" in replicas(), "the scheduler to reach the faulty device", 60)
    time.sleep(15)
    assert replicas().count("Failed") <= 2
    node.machine.set_fault("neuron", 5, None)
    wait_for(lambda: replicas().count("Running") == 6, "the replicas to come back", 90)


def test_shared_pods_run_although_the_usual_folders_cannot_be_used(node):
    for folder in ("/usr/local/vgpu", "/tmp/vgpulock"):
        sh("mount", "-o", "remount,ro", folder)
        node.cleanups.callback(sh, "mount", "-o", "remount,rw", folder)
    node.start("t4")
    seen = node.run(gpu_pod("p", (cards(node.machine)[0], 500, 5)))
    assert {"/usr/local/vgpu", "/usr/local/vgpu/libvgpu.so", "/etc/ld.so.preload", "/tmp/vgpulock"} <= seen.mounts
    assert wait_for(lambda: [each for each in node.events("FolderMoved") if "/tmp/vgpulock cannot" in each])
    said = sh(sys.executable, "-m", "hami_plugin", "doctor", "-o", "json", *node.arguments(), check=False)
    warnings = [check["message"] for check in json.loads(said)["checks"] if check["status"] == "warning"]
    assert any("/usr/local/vgpu cannot be used on the host (it is read-only)" in each for each in warnings)


def test_a_slow_cdi_run_does_not_overwrite_the_spec_of_a_mig_device_made_meanwhile(node):
    """The toolkit looks at the hardware at once, and takes long to finish only when the test says so."""
    programs, slow = node.folder / "bin", node.folder / "slow"
    node.simulate("a100-single").install(programs)
    node.machine.call("nvidia-smi", ["-i", "0", "-mig", "1"])  # the cluster has a PID namespace of its own
    (programs / "nvidia-ctk").rename(programs / "real")
    script = f'#!/bin/sh\nspec=$({programs}/real "$@")\nrm {slow} 2>/dev/null && sleep 8\necho "$spec"\n'
    node.write("bin/nvidia-ctk", script).chmod(0o755)
    node.cleanups.callback(os.environ.__setitem__, "PATH", os.environ["PATH"])
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    settings = f"--node-config-file={node.write('config.json', MIG_NODE)}"
    node.start(
        None,
        "--simulate=",
        "--vendors=nvidia",
        "--device-list-strategy=envvar,cdi-annotations",
        settings,
        "--allocate-timeout=40",
    )
    spec = Path("/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json")
    slow.touch()
    spec.unlink()
    wait_for(lambda: not slow.exists(), "the slow run to begin")
    began = time.monotonic()
    granted = node.run(mig_pod(node.machine, "p", "1g.5gb", 0)).env["NVIDIA_VISIBLE_DEVICES"]
    while time.monotonic() < began + 10:
        assert granted in spec.read_text()
        time.sleep(0.05)
