"""The real node under DRA and the stock scheduler, as the tests and the benchmarks drive it."""

import json
import os
import time
from pathlib import Path

from hami_plugin.kube.api import SLICES
from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import CLAIMS, PODS, sh
from tests.support.claims import claim, claiming_pod

EXAMPLES = Path(__file__).parents[3] / "examples/dra"


class Dra:
    def __init__(self, node):
        assert os.environ.get("DRA") == "1", "start the cluster with DRA=1"
        self.node = node
        sh("kubectl", "apply", "-f", EXAMPLES / "classes.yaml")

    def start(self, profile=None, *arguments, **more):
        return self.node.start(profile, "--scheduler=dra", *arguments, **more)

    def end_pods(self):
        """While a daemon still runs, since no pod can end without one."""
        self.node.api.request("DELETE", PODS, timeout=60)
        wait_for(lambda: not self.node.api.request("GET", PODS)["items"], "the pods to go", 120)

    def published(self):
        slices = self.node.api.request("GET", SLICES)["items"]
        return {d["name"]: d for each in slices for d in each["spec"]["devices"] if "padding" not in d["name"]}

    def submit(self, name, *requests, containers=(), spec=None, **more):
        self.node.api.request("POST", CLAIMS, claim(name, *requests, **more))
        self.node.create(claiming_pod(name, *containers, **spec or {}))
        return name

    def run(self, name, *requests, **more):
        return self.node.seen(self.submit(name, *requests, **more))

    def keeps_waiting(self, name):
        def conditions():
            return {each["type"]: each["status"] for each in self.node.pod(name)["status"].get("conditions", ())}

        wait_for(lambda: "PodScheduled" in conditions(), "the scheduler")
        time.sleep(1)
        return conditions()["PodScheduled"] == "False"

    def ask(self, *command):
        return json.loads(sh("kubectl", "hami", *command, "-o", "json", check=False))

    def why(self, name):
        return self.ask("why", name)["pods"][0]
