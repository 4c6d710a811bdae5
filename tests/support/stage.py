"""The demo's stand-in node, with what tests need on top."""

import json

import pytest

from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import Stage, wait_for
from tests.support.pods import LOCK

UNHURRIED = "--poll-interval=1"  # for tests that are not about polls, which at the usual pace are much of their cost


def patched(*statements):
    """A launcher that runs some statements in the daemon first, to shorten its timers."""
    return "-c", "\n".join([*statements, "from hami_plugin.cli import main", "main()"])


class Scene(Stage):
    @property
    def log(self):
        return (self.folder / "log").read_text() if self.daemons else ""

    @property
    def limiters(self):
        return f"--limiter-source={self.machine.folder}/limiters"

    @property
    def annotations(self):
        return self.api.node["metadata"]["annotations"]

    def annotate(self, annotations):
        self.api.patch("nodes", self.api.node_name, {"metadata": {"annotations": annotations}})

    def lock(self, name):
        self.annotate({LOCK: f"2026-01-01T00:00:00Z,default,{name}"})

    def registered(self, key):
        return json.loads(self.annotations.get(key, "[]"))

    def pod_annotations(self, name):
        return self.api.objects["pods"][name]["metadata"]["annotations"]

    def events(self, reason):
        return [event["message"] for event in self.api.events if event["reason"] == reason]

    def write(self, name, content):
        draft = self.folder / "draft"
        draft.write_text(content if isinstance(content, str) else json.dumps(content))
        return draft.replace(self.folder / name)

    def wait_healthy(self, resource, count):
        wait_for(lambda: len(self.kubelet.healthy(resource)) == count, f"{count} healthy {resource}")

    def env(self, pod):
        return dict(self.run(pod)[0].response.envs)

    def refusal(self, pod):
        with pytest.raises(Rejected) as raised:
            self.run(pod)
        return str(raised.value)
