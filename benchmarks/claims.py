"""Pods with DRA claims beside pods without, under the stock scheduler. Needs a cluster started with DRA=1."""

import statistics
import time
from pathlib import Path

from benchmarks.on_cluster import clear
from benchmarks.report import row
from hami_plugin.simulation.stage import wait_for
from tests.cluster.dra.driving import Dra
from tests.cluster.node import CLAIMS
from tests.support.claims import GPUS, claim, claiming_pod, request
from tests.support.pods import pod

PODS = 64  # of 80 that fit
ROUNDS = 5


def rate(node, names, make):
    """From the first pod's creation until the last container has printed. Watching files costs little."""
    began = time.monotonic()
    for name in names:
        node.create(make(name))
    for name in names:
        while not any(log.stat().st_size for log in Path("/var/log/pods").glob(f"default_{name}_*/main/0.log")):
            assert time.monotonic() - began < 35, (name, node.events("FailedPrepareDynamicResources"))
            time.sleep(0.1)
    seconds = time.monotonic() - began
    clear(node)
    return len(names) / seconds


def claims(node):
    Dra(node).start("a100", "--poll-interval=10")
    plain, claimed = [], []
    for number in range(ROUNDS):
        plain.append(rate(node, [f"plain-{number}-{i}" for i in range(PODS)], lambda name: pod(name, {})))
        names = [f"claimed-{number}-{i}" for i in range(PODS)]
        for name in names:
            node.api.request("POST", CLAIMS, claim(name, request(GPUS, memory="4Gi", cores=10)))
        claimed.append(rate(node, names, claiming_pod))
        node.api.request("DELETE", CLAIMS, timeout=60)
        wait_for(lambda: not node.api.request("GET", CLAIMS)["items"], "the claims to go", 120)
    ratio = statistics.median(claimed) / statistics.median(plain)
    value = f"{statistics.median(claimed):.1f}, {ratio:.0%} of pods without claims"
    row("Pods started a second with DRA claims", value, "85%", ratio >= 0.85)
    row("... each round, with and without", ", ".join(f"{a:.1f}/{b:.1f}" for a, b in zip(claimed, plain, strict=True)))


SECTIONS = {"claims": claims}
