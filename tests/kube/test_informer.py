import asyncio
import threading

import pytest

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from hami_plugin.kube.informer import Informer
from hami_plugin.model.pods import Pod
from tests.support.clocked import Cluster, clocked
from tests.support.pods import pod


def names(cluster):
    return sorted(each.name for each in cluster.pods.items.values())


@pytest.mark.parametrize("read", ["list", "get"])
@pytest.mark.parametrize("others_deleted", [0, 200])
@clocked
async def test_a_pod_deleted_while_a_reply_is_in_flight_stays_deleted(read, others_deleted):
    cluster = await Cluster().connect()
    cluster.bind(pod("gone", {}))
    cluster.delay = lambda method, path: 5
    reading = asyncio.create_task(cluster.pods.refresh() if read == "list" else cluster.read_pod("default/gone"))
    await asyncio.sleep(1)
    cluster.delete("gone")
    for number in range(others_deleted):
        cluster.delete(cluster.bind(pod(f"p{number}", {})).name)
    cluster.deliver()
    await reading
    assert names(cluster) == []


@pytest.mark.parametrize("read", ["list", "get"])
@clocked
async def test_a_lagging_watch_does_not_undo_what_a_request_has_shown(read):
    cluster = await Cluster().connect()
    first = cluster.bind(pod("p", {}))
    cluster.delete("p")
    second = cluster.bind(pod("p", {}))
    await (cluster.pods.refresh() if read == "list" else cluster.read_pod("default/p"))
    seen = []
    cluster.pods.listeners.append(lambda: seen.append(cluster.pods.items["default/p"].uid))
    cluster.deliver()
    assert first.uid != second.uid
    assert set(seen) == {second.uid}


@clocked
async def test_a_slow_list_keeps_a_pod_that_was_read_after_it_and_a_restored_store_wins():
    cluster = await Cluster().connect()
    cluster.bind(pod("old", {}))
    cluster.delay = lambda method, path: 5 if "?" in path else 0
    listing = asyncio.create_task(cluster.pods.refresh())
    await asyncio.sleep(1)
    cluster.bind(pod("new", {}))
    await cluster.read_pod("default/new")
    await listing
    assert names(cluster) == ["new", "old"]
    cluster.store = Cluster().store
    await cluster.pods.refresh()
    assert (names(cluster), len(cluster.pods.deleted)) == ([], 2)


@clocked
async def test_failing_lists_are_paced():
    cluster = await Cluster().connect()
    cluster.status, cluster.calls, until = lambda method, path: 500, [], clock.now() + 10
    while clock.now() < until:
        await cluster.pods.news(until)
    assert len(cluster.calls) == 10


@clocked
async def test_a_patch_for_one_pod_never_lands_on_its_namesake():
    cluster = await Cluster().connect()
    first = cluster.bind(pod("p", {}))
    cluster.delete("p")
    cluster.bind(pod("p", {}))
    with pytest.raises(ApiError):
        await cluster.annotate_pod(first, {"outcome": "failed"})
    assert cluster.store.objects["pods"]["p"]["metadata"]["annotations"] == {}


@pytest.mark.parametrize("failure", [RecursionError, OverflowError, KeyError])
def test_no_failure_ends_the_watch_or_goes_unreported(failure):
    class Failing(Api):
        failures = iter([failure])

        def request(self, *arguments, **named):
            for error in self.failures:
                raise error
            return {"metadata": {"resourceVersion": "1"}}

        def watch(self, path, silence):
            threading.Event().wait()

    async def follow():
        informer = Informer(Failing(), "/", "", Pod.parse)
        informer.error = None
        informer.start()
        assert await informer.changed(10)
        assert failure.__name__ in informer.error
        while informer.error:
            assert await informer.changed(10)

    asyncio.run(follow())


@clocked
async def test_a_heartbeat_wakes_no_listener_and_still_shows_that_the_watch_lives():
    cluster, woken = await Cluster().connect(), []
    cluster.nodes.listeners.append(lambda: woken.append(dict(cluster.node.annotations)))
    await asyncio.sleep(5)
    cluster.store.patch("nodes", "node-1", {"status": {"nodeInfo": {"bootID": "not read"}}})
    cluster.deliver()
    assert (woken, cluster.nodes.heard) == ([], clock.now())
    cluster.annotate({"a": "b"})
    assert woken == [{"a": "b"}]
