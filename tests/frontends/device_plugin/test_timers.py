"""The loops that act when time has passed, on a clock that jumps."""

import asyncio
from types import SimpleNamespace

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin.locks import Locks
from hami_plugin.kube import events
from hami_plugin.model.description import DesiredNode
from hami_plugin.model.devices import Resource
from hami_plugin.node.writer import NodeWriter
from hami_plugin.schedulers import handshake
from hami_plugin.vendors.registry import chosen_scheduler
from tests.support.clocked import Cluster, clocked
from tests.support.pods import GPU, LOCK, pod

STAMP = "2026-01-01T00:00:00Z"


async def after(seconds, read):
    await asyncio.sleep(seconds)
    return read()


async def locks():
    cluster, resources = await Cluster().connect(), [Resource("nvidia", GPU, "NVIDIA", (), True)]
    made = Locks(
        chosen_scheduler(Flags()), SimpleNamespace(scheduled=lambda: resources, uncontested=lambda: resources), cluster
    )
    made.task = asyncio.create_task(made.run())
    return cluster, made


LOCKS = {
    "a pod that waits for the kubelet": (f"{STAMP},default,p", {}, None),
    "a pod that has started": (f"{STAMP},default,p", {"startTime": STAMP}, 0),
    "a pod that has failed": (f"{STAMP},default,p", {"phase": "Failed"}, 0),
    "a pod that is gone": (f"{STAMP},default,gone", {}, 1),
    "no pod, while one waits": (STAMP, {}, None),
    "no pod, while none waits": (STAMP, {"startTime": STAMP}, 8),
    "nonsense": ("a,b", {}, 8),
}


@pytest.mark.parametrize("case", LOCKS)
@clocked
async def test_when_a_lock_is_released(case):
    value, status, seconds = LOCKS[case]
    cluster, _ = await locks()
    cluster.bind(pod("p", {GPU: 1}), **status)
    cluster.annotate({LOCK: value})
    assert await after(600 if seconds is None else seconds, lambda: LOCK in cluster.annotations)
    assert await after(1.5, lambda: LOCK in cluster.annotations) == (seconds is None)


@clocked
async def test_a_lock_outlasts_the_stale_copy_of_a_namesake_and_the_time_that_binding_takes():
    cluster, _ = await locks()
    cluster.bind(pod("p", {GPU: 1}), startTime=STAMP)
    cluster.annotate({LOCK: f"{STAMP},default,p"})
    cluster.delete("p")
    cluster.store.put("pods", pod("p", {GPU: 1}))
    assert await after(7, lambda: LOCK in cluster.annotations)
    assert await after(3, lambda: LOCK not in cluster.annotations)


@clocked
async def test_a_handover_takes_the_lock_waits_for_its_pod_and_then_holds_the_node():
    cluster, made = await locks()
    cluster.bind(pod("resident", {}), phase="Running", startTime=STAMP)
    cluster.annotate({LOCK: f"{STAMP},default,p"})
    inside = asyncio.Event()

    async def hand_over():
        async with made.holding_off_pods():
            inside.set()
            await asyncio.sleep(20)

    handover = asyncio.create_task(hand_over())
    assert await after(2, lambda: cluster.annotations[LOCK].endswith(".0Z,default,resident") and not inside.is_set())
    cluster.bind(pod("p", {GPU: 1}))
    cluster.deliver()
    assert not await after(2, inside.is_set)
    cluster.store.patch("pods", "p", {"status": {"startTime": STAMP}})
    cluster.deliver()
    assert await after(0.1, inside.is_set)
    assert await after(15, lambda: LOCK in cluster.annotations)
    await handover
    assert LOCK not in cluster.annotations


@clocked
async def test_a_successor_leaves_a_handovers_lock_for_a_time_although_its_pod_has_started():
    cluster, _ = await locks()
    cluster.bind(pod("resident", {}), phase="Running", startTime=STAMP)
    cluster.annotate({LOCK: "2026-01-01T00:00:00.0Z,default,resident"})
    assert await after(7, lambda: LOCK in cluster.annotations)
    assert await after(3, lambda: LOCK not in cluster.annotations)


async def publisher(desired_node):
    cluster = await Cluster().connect()
    made = NodeWriter(cluster, handshake, lambda problems: None)
    made.want(desired_node)
    made.task = asyncio.create_task(made.run())
    return cluster, made


@pytest.mark.parametrize("watched", [True, False])
@clocked
async def test_a_handshake_is_answered_before_the_schedulers_minute_is_up_but_not_at_once(watched):
    cluster, _ = await publisher(DesiredNode({"register": "x"}, {"handshake"}))
    await asyncio.sleep(1)
    cluster.store.patch("nodes", "node-1", {"metadata": {"annotations": {"handshake": "Requesting_now"}}})
    if watched:
        cluster.deliver()
    assert await after(21, lambda: cluster.annotations["handshake"]) == "Requesting_now"
    assert await after(8 if watched else 38, lambda: cluster.annotations["handshake"].startswith("Reported"))


@clocked
async def test_a_denied_optional_annotation_blocks_nothing_and_is_tried_again_later():
    cluster, made = await publisher(DesiredNode({"register": "x", "scores": "y"}, optional={"scores"}))
    denials = [422]
    cluster.status = lambda method, path: denials.pop() if denials else None
    assert await after(500, lambda: cluster.annotations) == {"register": "x"}
    assert ([problem.code for problem in made.problems], made.shows({"register"})) == (["AnnotationLeftOut"], True)
    assert await after(200, lambda: (cluster.annotations.get("scores"), made.problems)) == ("y", [])


@clocked
async def test_a_denied_status_does_not_hold_up_the_register():
    cluster, made = await publisher(DesiredNode({"register": "x"}, capacity={"a/b": 1}, taints={"t": True}))
    denials = [403]
    cluster.status = lambda method, path: 403 if path.endswith("/status") else denials.pop() if denials else None
    assert await after(0.1, lambda: (cluster.annotations, cluster.store.node["spec"])) == ({"register": "x"}, {})
    assert [problem.code for problem in made.problems] == ["NodeUpdateDenied"]


@clocked
async def test_events_come_in_one_burst_and_then_at_a_steady_rate():
    cluster = await Cluster().connect()
    sending = asyncio.create_task(cluster.events.run())
    for number in range(50):
        cluster.events.on_node("Reason", f"message {number}")
    assert await after(5, lambda: len(cluster.store.events)) == events.BURST
    assert await after(10 * events.REFILL_SECONDS, lambda: len(cluster.store.events)) == events.BURST + 10
    sending.cancel()
