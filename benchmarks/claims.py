"""Pods with DRA claims beside pods without, under the stock scheduler. Needs a cluster started with DRA=1."""

import statistics
import time
from pathlib import Path

from benchmarks.on_cluster import clear
from benchmarks.report import row, size
from hami_plugin.simulation.stage import wait_for
from tests.cluster.dra.driving import Dra
from tests.cluster.node import CLAIMS
from tests.support.claims import GPUS, claim, claiming_pod, request
from tests.support.pods import pod

PODS = size(64, 3)  # of 80 that fit
ROUNDS = size(5, 1)


def rate(node, names, make):
    """Up to the last container that printed, and how many never did. Watching files costs little."""
    began = progressed = time.monotonic()
    for name in names:
        node.create(make(name))
    waiting = set(names)
    while waiting and time.monotonic() - progressed < 20:
        time.sleep(0.1)
        logs = [log for log in Path("/var/log/pods").glob("default_*/main/0.log") if log.stat().st_size]
        if started := waiting & {log.parts[-3].split("_")[1] for log in logs}:
            waiting -= started
            progressed = time.monotonic()
    clear(node)
    return (len(names) - len(waiting)) / (progressed - began), len(waiting)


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
    with_claims, without = (statistics.median(speed for speed, _ in rounds) for rounds in (claimed, plain))
    value = f"{with_claims:.1f}, {with_claims / without:.0%} of pods without claims"
    row("Pods started a second with DRA claims", value, "90%", with_claims >= 0.9 * without)
    row("... left waiting, since the scheduler overbooked", f"{sum(left for _, left in claimed)} of {ROUNDS * PODS}")


SECTIONS = {"claims": claims}
