"""Upgrades on the host's network, where the old and the new daemon have one address and one port."""

import itertools
import json
import time
import urllib.request

from hami_plugin.simulation.stage import wait_for
from tests.cluster.images import SYSTEM, add_hamis_device_config, helm
from tests.cluster.node import sh
from tests.support.pods import B3, ascend_pod, chips

PAST_A_ROLLOUT = 25  # seconds: two readiness probes and minReadySeconds, with room to spare


def daemons():
    """Whether each daemon's pod is ready, by name."""
    pods = json.loads(sh(*SYSTEM, "get", "pods", "-l", "app.kubernetes.io/name=ours", "-o", "json"))["items"]
    return {
        pod["metadata"]["name"]: any(c["ready"] for c in pod["status"].get("containerStatuses", ())) for pod in pods
    }


def test_only_a_daemon_that_is_itself_ready_replaces_the_old_one(host):
    node, names, chip_ids = host, [], itertools.cycle(chips(host.machine))

    def run_a_pod():
        names.append(f"pod-{len(names)}")
        assert node.run(ascend_pod(names[-1], next(chip_ids))).env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"

    add_hamis_device_config(node)
    assert "deployed" in helm("install", "kube-system", "vendors={ascend}")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system")
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true")
    sh(*SYSTEM, "rollout", "status", "daemonset/ours", "--timeout=180s")
    node.wait_allocatable(B3, 32)
    (old,) = daemons()
    run_a_pod()

    # No Neuron device is there, so this daemon lives and never becomes ready.
    assert "deployed" in helm("upgrade", "kube-system", "vendors={neuron}")
    (broken,) = wait_for(lambda: daemons().keys() - {old}, "the new pod", every=0.5)
    wait_for(lambda: "cannot listen" in sh(*SYSTEM, "logs", broken, check=False), "the new daemon", 90, every=0.5)
    time.sleep(PAST_A_ROLLOUT)
    assert daemons() == {old: True, broken: False}
    assert "neuron" in sh(*SYSTEM, "get", "events", f"--field-selector=involvedObject.name={broken},reason=Unhealthy")
    run_a_pod()

    assert "deployed" in helm("upgrade", "kube-system", "vendors={ascend}", "podLabels.attempt=second")
    wait_for(lambda: sum(daemons().values()) == 2, "a ready daemon beside the old one", 120, every=0.5)
    run_a_pod()
    wait_for(lambda: not {old, broken} & daemons().keys(), "the earlier daemons to go", 120, every=0.5)
    run_a_pod()
    assert all(map(node.undisturbed, names))
    with urllib.request.urlopen("http://127.0.0.1:9396/readyz", timeout=10) as response:
        assert response.read() == b"ok\n"
