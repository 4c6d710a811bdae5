"""The node lock is released only on evidence, and never when it is another pod's."""

import asyncio
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin.locks import Locks
from hami_plugin.model.devices import Resource
from hami_plugin.vendors.registry import chosen_scheduler
from tests.support.clocked import Cluster, clocked
from tests.support.pods import GPU, LOCK, pod

STAMP = "2026-01-01T00:00:00Z"
HAMI = chosen_scheduler(Flags())


def locks_of(cluster, scheduler=HAMI):
    resources = [Resource("nvidia", GPU, "NVIDIA", (), True)]
    return Locks(scheduler, SimpleNamespace(scheduled=lambda: resources, uncontested=lambda: resources), cluster)


@pytest.mark.parametrize("doubt", ["the watch is cut", "the pod cannot be read"])
@clocked
async def test_a_lock_stays_while_its_pod_could_still_be_waiting(doubt):
    cluster = await Cluster().connect()
    releasing = asyncio.create_task(locks_of(cluster).run())
    if doubt == "the watch is cut":
        cluster.pods.error = "cut"
        cluster.annotate({LOCK: STAMP})
    else:
        cluster.status = lambda method, path: 500 if "/pods/" in path else None
        cluster.annotate({LOCK: f"{STAMP},default,p"})
    await asyncio.sleep(60)
    assert LOCK in cluster.annotations
    cluster.pods.error, cluster.status = None, lambda method, path: None
    cluster.annotate({"news": "wakes the loop"})
    await asyncio.sleep(10)
    assert LOCK not in cluster.annotations
    releasing.cancel()


@clocked
async def test_a_served_pod_does_not_release_the_next_pods_lock():
    cluster = await Cluster().connect()
    served = cluster.bind(pod("served", {GPU: 1}))
    cluster.annotate({LOCK: f"{STAMP},default,next"})
    await locks_of(cluster).release_for(served)
    assert LOCK in cluster.annotations


@clocked
async def test_a_served_pods_lock_is_released_in_one_request():
    cluster = await Cluster().connect()
    served = cluster.bind(pod("served", {GPU: 1}))
    cluster.annotate({LOCK: f"{STAMP},default,served"})
    cluster.calls.clear()
    await locks_of(cluster).release_for(served)
    assert (cluster.annotations, len(cluster.calls)) == ({}, 1)


@clocked
async def test_a_handover_names_no_pod_in_a_lock_that_the_scheduler_reads_as_a_time():
    cluster = await Cluster().connect()
    cluster.bind(pod("resident", {}), phase="Running", startTime=STAMP)
    cluster.deliver()
    async with locks_of(cluster, replace(HAMI, anonymous_lock=True)).holding_off_pods():
        assert datetime.fromisoformat(cluster.annotations[LOCK])
