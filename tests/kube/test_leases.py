import asyncio

import pytest

from hami_plugin.errors import ApiError
from hami_plugin.kube.leases import DURATION_SECONDS, RENEW_SECONDS, LeaseSemaphore
from tests.support.clocked import Cluster, clocked


def semaphores(cluster, number, count):
    return [
        LeaseSemaphore(cluster.api, namespace="kube-system", prefix="turn", count=count, identity=f"node-{i}")
        for i in range(number)
    ]


@clocked
async def test_of_many_that_ask_at_once_only_so_many_get_a_lease():
    asking = semaphores(Cluster(), 10, 2)
    for _ in ("created", "taken over"):
        held = await asyncio.gather(*(semaphore.acquire() for semaphore in asking))
        assert sum(held) == 2
        assert all(await asyncio.gather(*(semaphore.release() for semaphore in asking)))


@clocked
async def test_a_lease_passes_on_only_after_its_holder_has_stopped_renewing_it():
    holder, other = semaphores(Cluster(), 2, 1)
    for _ in range(2 * DURATION_SECONDS // RENEW_SECONDS):
        assert await holder.acquire()
        assert not await other.acquire()
        await asyncio.sleep(RENEW_SECONDS)
    assert other.holders == ["node-0"]
    assert await other.release() and not await other.acquire()
    await asyncio.sleep(DURATION_SECONDS)
    assert await other.acquire()
    assert not await holder.acquire()


@clocked
async def test_a_restarted_holder_finds_its_own_lease_and_takes_no_second_one():
    cluster = Cluster()
    first, second = semaphores(cluster, 2, 2)
    assert await first.acquire() and await second.acquire() and await first.release()
    restarted = semaphores(cluster, 2, 2)[1]
    assert await restarted.acquire()
    assert await first.acquire()
    assert first.holders == ["node-1"]


@clocked
async def test_a_held_lease_costs_no_request_until_it_is_due_for_renewal():
    cluster = Cluster()
    (holder,) = semaphores(cluster, 1, 3)
    assert await holder.acquire()
    cluster.calls.clear()
    assert await holder.acquire() and not cluster.calls


@clocked
async def test_a_denied_write_is_not_taken_for_a_lost_race():
    cluster = Cluster()
    cluster.status = lambda method, path: 403 if method == "POST" else None
    with pytest.raises(ApiError):
        await semaphores(cluster, 1, 1)[0].acquire()
