"""`bill` and the recording rules on the real Prometheus that $PROMETHEUS names."""

import os
import time
from datetime import UTC, datetime

import pytest
import yaml

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.test_prometheus import ADDRESS, EXAMPLES, get, has_data
from tests.support.pods import CORE, ascend_pod, cards, chips, gpu_pod, neuron_pod
from tests.support.prometheus import STALE, backfill

pytestmark = peer("PROMETHEUS")
URL = f"http://{ADDRESS}"
HOUR = 3600
RULES = [EXAMPLES / "recording-rules.yaml", EXAMPLES / "opencost-rules.yaml"]


def start_prometheus(node, config):
    flags = f"--config.file={node.write('prometheus.yaml', config)}", f"--storage.tsdb.path={node.folder}/tsdb"
    flags += f"--web.listen-address={ADDRESS}", "--web.enable-remote-write-receiver"
    node.spawn("prometheus", os.environ["PROMETHEUS"], *flags)
    wait_for(lambda: has_data("vector(1)"), "Prometheus", 60)


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def test_each_pod_is_billed_within_two_scrape_intervals_across_a_restart(node, cli):
    interval = 3
    daemon = node.start("mixed")
    address = daemon.address
    targets = [{"targets": [address], "labels": {"node": node.name}}]
    job = {"job_name": "daemon", "scrape_interval": f"{interval}s", "honor_labels": True, "static_configs": targets}
    start_prometheus(node, {"scrape_configs": [job]})
    wait_for(lambda: has_data("hami_plugin_ready"), "the first scrape", 60)
    start = int(time.time()) + interval
    time.sleep(interval)
    card, lifetimes = cards(node.machine)[0], {}
    memory = node.registered("hami.io/node-nvidia-register")[0]["devmem"]

    def begin(made):
        node.bind(made)
        name = made["metadata"]["name"]
        wait_for(lambda: node.pod_annotations(name)["hami.io/bind-phase"] == "success")
        lifetimes[name] = -time.time()
        node.seen(name)

    def end(name):
        node.delete(name)
        lifetimes[name] += time.time()

    begin(gpu_pod("through", (card, memory // 4, 10)))
    begin(ascend_pod("npu", chips(node.machine)[0]))
    begin(gpu_pod("before", (card, 100, 50)))
    time.sleep(3 * interval)
    end("before")
    time.sleep(2 * interval)
    daemon.stop(kill=True)
    time.sleep(5 * interval)
    daemon = node.start(None, f"--listen={address}", ready=False)
    daemon.address = address
    daemon.wait_until_ready()
    time.sleep(2 * interval)
    begin(neuron_pod("after", CORE, 1, {0: 1}))
    time.sleep(3 * interval)
    for name in ("npu", "through", "after"):
        end(name)
    time.sleep(2 * interval)

    flags = f"--from={iso(start)}", f"--scrape-interval={interval}s", "--max-gap=5m", "--by=pod", "-o", "json"
    bill = cli("bill", f"--prometheus={URL}", *flags)
    fractions = {"through": 0.25, "npu": 0.25, "before": 0.5, "after": 0.5}
    billed = {line["pod"]: line["held_hours"] * HOUR / fractions[line["pod"]] for line in bill.json["lines"]}
    print("seconds billed", billed, "and lived", lifetimes)
    assert billed == pytest.approx(lifetimes, abs=2 * interval)
    assert {line["pod"] for line in bill.json["lines"] if line["estimated_hours"]} == {"through", "npu"}
    assert "no ready daemon was scraped for node-1" in bill.err


class Past:
    """Series as a scrape every 30 s would have left them. Times are in hours from a midnight some days ago."""

    def __init__(self):
        self.zero = (int(time.time()) // 86400 - 3) * 86400
        self.series = []

    def at(self, hours):
        return self.zero + round(hours * HOUR)

    def add(self, name, value, *spans, marked=True, **labels):
        samples = []
        for start, end in spans:
            samples += [(moment - 7, value) for moment in range(self.at(start), self.at(end), 30)]
            samples += [(self.at(end) - 7, STALE)] if marked else []
        self.series.append(({"__name__": name, "job": "daemon", "instance": labels["node"], **labels}, samples))

    def daemon(self, node, *spans, ready=1, **more):
        self.add("hami_plugin_ready", ready, *spans, node=node, **more)
        self.add("hami_plugin_device_info", 1, *spans, node=node, vendor="nvidia", device="0", model="T4", **more)

    def pod(self, node, name, value, *spans, series="device_fraction", **more):
        labels = {"vendor": "nvidia", "device": "0", "namespace": "team", "pod": name, "container": "main", **more}
        self.add(f"hami_plugin_container_{series}", value, *spans, node=node, **labels)


def test_a_day_with_every_kind_of_gap_and_copy(node, cli):
    past = Past()
    past.daemon("steady", (0, 14))
    past.pod("steady", "long", 0.25, (1, 13))
    past.pod("steady", "long", 0.1, (2, 10), series="cores_used_ratio")
    past.pod("steady", "namesake", 1, (1, 2), (2.5, 3))
    unhonoured = {"namespace": "kube-system", "exported_namespace": "other", "exported_pod": "relabelled"}
    past.pod("steady", "daemon", 0.5, (1, 3), **unhonoured)
    for instance, span in (("old", (0, 5)), ("new", (4, 14))):
        past.daemon("upgraded", span, instance=instance)
        past.pod("upgraded", "twice", 0.5, span, instance=instance)
    past.daemon("restarted", (0, 3), (3.5, 6), (9, 14))
    past.daemon("restarted", (3.25, 3.5), ready=0, instance="starting")
    past.pod("restarted", "bridged", 1, (2, 3), (3.5, 6), (9, 10))
    past.daemon("unwatched", (0, 2), (4, 14), marked=False)  # Prometheus itself was down
    past.pod("unwatched", "unmarked", 1, (1, 2), marked=False)
    past.daemon("released", (0, 14))
    past.pod("released", "unpriced", 30, (1, 2), series="cores_allocated")
    for name in ("steady", "plain"):
        requested = {"resource": "nvidia_com_gpu", "namespace": "team", "pod": f"on-{name}", "container": "main"}
        past.add("kube_pod_container_resource_requests", 2, (4, 5), node=name, **requested)
    start_prometheus(node, {})
    backfill(URL, past.series)

    def bill(start, end, *flags):
        period = f"--from={iso(past.at(start))}", f"--to={iso(past.at(end))}"
        return cli("bill", f"--prometheus={URL}", *period, *flags)

    def held(*arguments):
        return {line["pod"]: line["held_hours"] for line in bill(*arguments, "--by=pod", "-o", "json").json["lines"]}

    hours = {"long": 3, "namesake": 1.5, "relabelled": 1, "twice": 7, "bridged": 5}
    assert held(0, 14) == hours | {"unmarked": pytest.approx(1 + 60 / HOUR)}
    assert held(0, 14, "--max-gap=3h")["bridged"] == 8
    assert held(0, 3.1)["bridged"] + held(3.1, 14)["bridged"] == pytest.approx(5)
    assert held(0, 14, '--match=node="upgraded"') == {"twice": 7}
    whole = bill(0, 14, "-o", "json").json
    other, team = whole["lines"]
    assert (other["namespace"], other["model"], other["used_hours"]) == ("other", "T4", None)
    assert (team["estimated_hours"], team["used_hours"], team["measured_hours"]) == (0.5, 0.8, 2)
    gaps = [("released", 1, 2), ("unwatched", 2 + 60 / HOUR, 4), ("restarted", 3, 3.5), ("restarted", 6, 9)]
    assert [(gap["node"], gap["from"], gap["to"]) for gap in whole["gaps"]] == [
        (name, iso(past.at(start)), iso(past.at(end))) for name, start, end in gaps
    ]
    assert bill(0, 14).out.splitlines()[3].split() == ["team", "T4", "17.52", "0.50", "0.80", "2.00"]
    assert (bill(-9, -5).status, "retention" in bill(-9, -5).err) == (2, True)

    def recorded(rule, label):
        answer = get("query", query=rule["expr"], time=past.at(4.5))["result"]
        return {series["metric"][label]: float(series["value"][1]) for series in answer}

    devices_held, devices_used, opencost = (
        rule for file in RULES for rule in yaml.safe_load(file.read_text())["groups"][0]["rules"]
    )
    assert recorded(devices_held, "node") == {"steady": 0.25, "upgraded": 0.5, "restarted": 1}
    assert recorded(devices_used, "model") == {"T4": 0.1}
    assert recorded(opencost, "pod") == {"long": 0.25, "twice": 0.5, "bridged": 1, "on-plain": 2}
