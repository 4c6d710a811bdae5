"""Faults on a real node: the condition, `clear-fault` from afar, and a driver upgrade."""

import os

from hami_plugin.kube.api import node_path
from hami_plugin.model.conditions import HEALTHY
from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.test_prometheus import ADDRESS, EXAMPLES, get, has_data
from tests.support.pods import GPU, cards, gpu_pod

KUBECONFIG = f"--kubeconfig={os.environ.get('KUBECONFIG')}"


def condition(node):
    return next((entry for entry in node.get()["status"]["conditions"] if entry["type"] == HEALTHY), {})


def test_the_condition_follows_a_fault_that_is_cleared_from_afar(node, cli):
    node.start("pcie", "--poll-interval=600")
    wait_for(lambda: condition(node).get("status") == "True")
    node.machine.log_fault("nvidia", 2, "xid119")
    wait_for(lambda: f"{cards(node.machine)[2]} (remedy: reset)" in condition(node)["message"])
    first = condition(node)
    node.machine.log_fault("nvidia", 3, "xid79")
    wait_for(lambda: "(remedy: reboot)" in condition(node)["message"])
    assert (condition(node)["status"], condition(node)["lastTransitionTime"]) == ("False", first["lastTransitionTime"])
    assert cli("inspect", node.name, KUBECONFIG).status == 1
    assert [cli("clear-fault", node.name, index, KUBECONFIG).status for index in "23"] == [0, 0]
    wait_for(lambda: condition(node)["status"] == "True")
    node.wait_allocatable(GPU, 80)


def test_a_driver_upgrade_is_no_fault(node):
    def label(value):
        labels = {"nvidia.com/gpu.deploy.device-plugin": value}
        node.api.request("PATCH", node_path(node.name), {"metadata": {"labels": labels}})

    def counts():
        return {card.get("count", 0) for card in node.registered("hami.io/node-nvidia-register")}

    node.start("pcie", "--poll-interval=0.2")
    wait_for(lambda: counts() == {10})
    label("paused-for-driver-upgrade")
    wait_for(lambda: counts() == {0})
    node.machine.set_mood("nvidia-smi", "missing")
    label("true")
    wait_for(lambda: "the new driver has not answered yet" in node.log)
    assert condition(node)["status"] == "True"
    node.machine.reload_driver("nvidia")
    node.machine.set_mood("nvidia-smi", "ok")
    wait_for(lambda: counts() == {10})
    card = cards(node.machine)[0]
    assert node.run(gpu_pod("after", (card, 100, 0))).env["NVIDIA_VISIBLE_DEVICES"] == card
    assert "DeviceUnhealthy" not in node.log


@peer("PROMETHEUS")
def test_a_daemon_that_has_crashed_raises_an_alert(node):
    daemon = node.start("t4")
    never_up = {"hami-plugin": "127.0.0.1:9", "another-program": "127.0.0.1:9"}
    jobs = {"pods": daemon.address, **never_up}
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(EXAMPLES / "alerts.yaml")],
        "scrape_configs": [
            {"job_name": job, "static_configs": [{"targets": [target]}]} for job, target in jobs.items()
        ],
    }
    flags = f"--config.file={node.write('prometheus.yaml', config)}", f"--storage.tsdb.path={node.folder}/tsdb"
    node.spawn("prometheus", os.environ["PROMETHEUS"], *flags, f"--web.listen-address={ADDRESS}")

    def down():
        alerts = (get("alerts") or {}).get("alerts", ())
        return {alert["labels"]["job"] for alert in alerts if alert["labels"]["alertname"] == "HamiPluginDown"}

    wait_for(lambda: has_data("hami_plugin_ready") and has_data("count(up) == 3"), "the first scrapes", 60)
    wait_for(lambda: down() == {"hami-plugin"})
    daemon.stop(kill=True)
    wait_for(lambda: down() == {"hami-plugin", "pods"})
