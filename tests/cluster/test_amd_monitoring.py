"""The dashboard, the alerts and the bill for a node of AMD GPUs, on the real Prometheus that $PROMETHEUS names."""

import time

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.outside_use import host_pid
from tests.cluster.test_bill import URL, iso, start_prometheus
from tests.cluster.test_prometheus import EXAMPLES, expressions, get, has_data
from tests.support.amd import AMD, REGISTER, amd_pod

pytestmark = peer("PROMETHEUS")


def test_the_dashboard_the_alerts_and_the_bill_cover_amd(node, cli):
    daemon = node.start("mi300x", "--amd-shares")
    node.wait_allocatable(AMD, 80)
    began = time.time()
    node.run(amd_pod("quarter", (node.registered(REGISTER)[0]["id"], 1000, 76)))
    with node.machine.edit() as state:
        state["amd"]["devices"][0] |= {"busy": 20, "processes": [{"pid": host_pid(node, "quarter"), "mib": 3000}]}
        state["amd"]["devices"][1]["fault"] = "ecc"
    targets = [{"targets": [daemon.address], "labels": {"node": node.name}}]
    start_prometheus(
        node,
        {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(EXAMPLES / name) for name in ("alerts.yaml", "recording-rules.yaml")],
            "scrape_configs": [{"job_name": "daemon", "honor_labels": True, "static_configs": targets}],
        },
    )
    for expression in expressions(EXAMPLES / "dashboard.json"):
        wait_for(lambda query=expression: has_data(query.replace("$vendor", "amd")), expression, 120)

    def alerts():
        return {
            alert["labels"]["alertname"] for alert in get("alerts")["alerts"] if alert["labels"].get("vendor") == "amd"
        }

    wait_for(lambda: alerts() >= {"AcceleratorUnhealthy", "ContainerExceedsDeviceShare"}, "the alerts")
    flags = f"--from={iso(int(began))}", "--scrape-interval=1s", "--by=pod", "-o", "json"
    (line,) = cli("bill", f"--prometheus={URL}", *flags).json["lines"]
    assert line["pod"] == "quarter"
    assert 0 < line["held_hours"] * 3600 <= 0.25 * (time.time() - began + 2)
