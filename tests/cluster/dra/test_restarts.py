"""Prepared claims through kills, restarts, reboots and upgrades."""

import json
import shutil
from pathlib import Path

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.dra.driving import EXAMPLES
from tests.cluster.images import ROOT, SYSTEM, helm
from tests.cluster.node import sh
from tests.support.claims import GPUS, NEURONS, NPUS, request
from tests.support.pods import B3, pod
from tests.support.stage import patched

CORE = request(NEURONS, cores=1)
SPECS = Path("/var/run/cdi")


def core_of(dra, name):
    seen = dra.node.seen(name)
    return *seen.neuron_files, seen.env["NEURON_RT_VISIBLE_CORES"]


def specs():
    return list(SPECS.glob("hami-plugin*"))


@pytest.mark.parametrize(
    "step",
    [
        "PreparedClaims.save = die",
        "PreparedClaims._write_file = die",
        "save = PreparedClaims.save; PreparedClaims.save = lambda *given: (save(*given), die())",
        "PreparedClaims.remove = die",
        "PreparedClaims._remove_file = die",
    ],
)
def test_a_kill_at_any_step_costs_no_pod_and_leaks_nothing(dra, step):
    node = dra.node
    dying = patched(
        "import os",
        "from hami_plugin.frontends.dra.records import PreparedClaims",
        "die = lambda *_: os._exit(9)",
        step,
    )
    daemon = dra.start("inf2.24xlarge", launcher=dying)
    dra.submit("a", CORE)
    if "remove" in step:
        node.seen("a")
        node.api.request("DELETE", "/api/v1/namespaces/default/pods/a")
    assert daemon.process.wait(60) == 9
    dra.start()
    if "remove" not in step:
        dra.submit("b", CORE)
        assert sorted(core_of(dra, name) for name in "ab") == [("/dev/neuron0", "0"), ("/dev/neuron0", "1")]
        node.api.request("DELETE", "/api/v1/namespaces/default/pods")
    wait_for(lambda: not node.api.request("GET", "/api/v1/pods")["items"], "the pods to go", 60)
    assert specs() == list(node.folder.glob("state-*/claims/*")) == []


def test_slices_return_after_a_kubelet_restart_and_pods_after_a_reboot_with_the_daemon_late(dra, monkeypatch):
    node = dra.node
    monkeypatch.setenv("KUBELET_GATES", "ResourceHealthStatus=false")  # docs/schedulers/dra.md says why
    daemon = dra.start("inf2.24xlarge+t4")
    always = {"restartPolicy": "Always"}
    wishes = {"a": CORE, "b": CORE, "gpu": request(GPUS, memory="3000Mi", cores=0)}
    before = {name: dra.run(name, wish, spec=always).env for name, wish in wishes.items()}
    uids = sh("kubectl", "get", "resourceslices", "-o", "jsonpath={..metadata.uid}").split()
    node.restart_kubelet()

    def renewed():
        now = sh("kubectl", "get", "resourceslices", "-o", "jsonpath={..metadata.uid}").split()
        return len(set(now) - set(uids)) == 2

    wait_for(renewed, "new slices")
    assert dra.run("after", CORE).neuron_files == ["/dev/neuron1"]
    node.delete("after")

    daemon.stop(kill=True)
    for folder in (SPECS, Path("/tmp/vgpulock"), Path("/var/log/pods")):
        for each in folder.iterdir():
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    node.restart_kubelet(reboot=True)
    wait_for(lambda: len(node.events("FailedPrepareDynamicResources")) >= 3, "the pods to wait", 60)
    dra.start()
    for name, env in before.items():
        again = node.outcome(name, seconds=40).env  # the kubelet by itself would take over a minute
        assert {key: value for key, value in again.items() if key.startswith(("NEURON", "CUDA"))}.items() <= env.items()


def test_two_overlapping_daemons_share_one_ledger_and_the_slices_stay(dra):
    node = dra.node
    old = dra.start("inf1.6xlarge")
    dra.run("a", CORE)
    dra.run("b", CORE)
    uid = sh("kubectl", "get", "resourceslices", "-o", "jsonpath={..metadata.uid}")
    dra.start()
    dra.run("c", CORE)
    node.delete("a")
    old.stop()
    dra.run("d", CORE)
    assert [core_of(dra, name)[1] for name in "bcd"] == ["1", "2", "0"]
    assert sh("kubectl", "get", "resourceslices", "-o", "jsonpath={..metadata.uid}") == uid


def test_cleanup_waits_for_the_daemon_and_then_removes_slices_and_labels(dra):
    node = dra.node
    daemon = dra.start("t4")
    dra.run("p", request(GPUS))
    cleanup = "hami-plugin", "cleanup", "--scheduler=dra", *node.arguments()
    assert "a DRA driver still listens" in sh(*cleanup, check=False)
    daemon.stop()
    sh("kubectl", "delete", "resourceslices", "--all")
    assert dra.ask("inspect")["nodes"][0]["findings"][0]["code"] == "SlicesMissing"
    dra.start().stop()
    said = sh(*cleanup)
    assert ("Removed the ResourceSlice" in said, "Kept the claims default/p" in said) == (True, True)
    assert (dra.published(), len(specs()), "hami-plugin.io" in json.dumps(node.get()["metadata"]["labels"])) == (
        {},
        1,
        False,
    )
    dra.start()
    node.delete("p")


def test_the_chart_moves_a_node_to_dra_and_back(host, dra):
    node = host
    assert sh(ROOT / "scripts/render-manifest", "classes") == (EXAMPLES / "classes.yaml").read_text()
    sh("kubectl", "delete", "-f", EXAMPLES / "classes.yaml")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")

    def roll_out(verb, scheduler):
        assert "STATUS: deployed" in helm(
            verb, "kube-system", "vendors={ascend}", f"scheduler={scheduler}", f"port={ports.pop()}"
        )
        sh(*SYSTEM, "rollout", "status", "daemonset/ours", "--timeout=180s")

    ports = [9401, 9402, 9403]  # on the host's network two daemons cannot share one
    roll_out("install", "none")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    node.wait_allocatable(B3, 8)
    roll_out("upgrade", "dra")
    assert dra.run("p", request(NPUS, memory="10Gi")).env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"
    assert node.allocatable(B3) == 0
    assert "every permission is there" in sh(*SYSTEM, "exec", "daemonset/ours", "--", "hami-plugin", "doctor")
    account = "--as=system:serviceaccount:kube-system:ours"
    for verb in ("update resourceclaims", "delete pods", "list configmaps"):
        assert sh("kubectl", "auth", "can-i", *verb.split(), account, check=False) == "no\n"
    node.delete("p")
    roll_out("upgrade", "none")
    node.wait_allocatable(B3, 8)
    assert "ASCEND_VISIBLE_DEVICES" in node.run(pod("back", {B3: 1})).env
