"""A repair under `--repair reset` on the real kubelet, with a pod on every card."""

import time

from benchmarks.report import row, size
from hami_plugin.node.health import GOOD_PROBES_TO_RECOVER
from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import PODS
from tests.support.pods import GPU, cards, gpu_pod

POLL_SECONDS = 10
ROUNDS = size(5, 1)


def repair(node):
    node.start("pcie", "--repair=reset", f"--poll-interval={POLL_SECONDS}")
    node.wait_allocatable(GPU, 80)
    names = [f"on-{index}" for index in range(8)]
    for name, card in zip(names, cards(node.machine), strict=True):
        node.run(gpu_pod(name, (card, 1000, 0)))

    def is_healthy(index):
        return node.registered("hami.io/node-nvidia-register")[index].get("health")

    def staying():
        pods = node.api.request("GET", PODS)["items"]
        return {pod["metadata"]["name"]: "deletionTimestamp" not in pod["metadata"] for pod in pods}

    def when(condition):
        wait_for(condition, seconds=120)
        return time.monotonic()

    to_eviction = []
    to_service = []
    for index in range(ROUNDS):
        node.machine.log_fault("nvidia", index, "xid48")
        annotated = when(lambda index=index: not is_healthy(index))
        to_eviction.append(when(lambda index=index: not staying().get(names[index])) - annotated)
        emptied = when(lambda index=index: names[index] not in staying())
        to_service.append(when(lambda index=index: is_healthy(index)) - emptied)
    slowest = max(to_eviction)
    row("A fault to its pod's eviction, after the annotation", f"{slowest:.2f} s at most", "2 s", slowest <= 2)
    allowed = POLL_SECONDS + GOOD_PROBES_TO_RECOVER  # the simulated reset takes no time, and the probes are 1 s apart
    slowest = max(to_service)
    row("An emptied card to back in service", f"{slowest:.1f} s at most", f"{allowed} s", slowest <= allowed)
    harmed = sum(not staying().get(name) for name in names[ROUNDS:])
    row("Pods on sound devices that a repair evicts", harmed, "0", not harmed)


SECTIONS = {"repair": repair}
