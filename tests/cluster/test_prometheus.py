"""Every query of the dashboard and the alerts, on the real Prometheus that $PROMETHEUS names."""

import contextlib
import json
import os
import re
import struct
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.outside_use import list_process
from tests.cluster.schedulers import Hami, device_config
from tests.support.pods import CORE, ascend_pod, cards, chips, gpu_pod, neuron_pod
from tests.support.regions import Region

pytestmark = peer("PROMETHEUS")
EXAMPLES = Path(__file__).parents[2] / "examples"
ADDRESS = "127.0.0.1:9090"


def get(path, **query):
    with (
        contextlib.suppress(ConnectionError),
        urllib.request.urlopen(f"http://{ADDRESS}/api/v1/{path}?{urllib.parse.urlencode(query)}") as answer,
    ):
        return json.load(answer)["data"]


def has_data(expression):
    with contextlib.suppress(OSError):
        query = re.sub(r"\$(node|vendor|namespace)", ".*", expression).replace("$__range", "1h")
        return get("query", query=query)["result"]


def expressions(dashboard):
    return [
        target["expr"] for panel in json.loads(dashboard.read_text())["panels"] for target in panel.get("targets", ())
    ]


def serve(node, *more_targets):
    soft = node.write("nodes.yaml", "nodes: [{name: node-1, hami-vnpu-core: true}]")
    daemon = node.start("mixed", f"--node-config-file={soft}")
    card = cards(node.machine)[0]
    for made in (
        gpu_pod("gpu", (card, 1000, 30)),
        ascend_pod("npu", chips(node.machine)[0]),
        neuron_pod("core", CORE, 1, {0: 1}),
    ):
        node.run(made)
    (cache,) = Path("/usr/local/vgpu/containers").iterdir()
    Region(cache, [card], [(1, [990], 0)], idle=8000)
    list_process(node, "nvidia", "gpu", 990)
    (shared,) = (node.folder / "vnpu/containers").iterdir()
    (shared / "vnpu_local_shmem").write_bytes(
        (bytes(1080) + struct.pack("<2i8QI4x", 1, 1, *[9] * 8, 1)).ljust(6200, b"\0")
    )
    targets = [{"targets": [daemon.address], "labels": {"node": node.name}}, {"targets": list(more_targets)}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(EXAMPLES / name) for name in ("alerts.yaml", "recording-rules.yaml")],
        "scrape_configs": [{"job_name": "daemon", "honor_labels": True, "static_configs": targets}],
    }
    flags = f"--config.file={node.write('prometheus.yaml', config)}", f"--storage.tsdb.path={node.folder}/tsdb"
    node.spawn("prometheus", os.environ["PROMETHEUS"], *flags, f"--web.listen-address={ADDRESS}")


def test_our_dashboard_and_alerts(node):
    serve(node)
    for expression in expressions(EXAMPLES / "dashboard.json"):
        wait_for(lambda query=expression: has_data(query), expression, 120)
    measured = "hami_plugin_container_memory_used_bytes"
    wait_for(lambda: {each["metric"]["vendor"] for each in has_data(measured)} == {"ascend", "neuron", "nvidia"})
    raised = wait_for(lambda: len(alerts := get("alerts")["alerts"]) >= 2 and alerts)
    wanted = {("ContainerNearDeviceMemoryLimit", "gpu"), ("DeviceHolderIdle", "gpu")}
    assert {(each["labels"]["alertname"], each["labels"]["pod"]) for each in raised} == wanted
    rules = get("rules")["groups"][0]["rules"]
    assert [rule["health"] for rule in rules] == ["ok"] * len(
        yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"][0]["rules"]
    )


@peer("HAMI_SCHEDULER", "HAMI_DASHBOARD")
def test_hamis_own_dashboard(node):
    serve(node, "127.0.0.1:9395")
    Hami(node, config=device_config())
    ours = [
        each
        for each in expressions(Path(os.environ["HAMI_DASHBOARD"]))
        if re.search("hami_(vgpu|host|container)", each)
    ]
    assert len(ours) >= 7
    for expression in ours:
        wait_for(lambda query=expression: has_data(query), expression, 60)
