"""An outcome reaches its pod in the end, and its owner hears of a denial once."""

import asyncio
from unittest import mock

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin.outcomes import Outcomes
from hami_plugin.host.state import StateDirectory
from hami_plugin.model.devices import Resource
from hami_plugin.vendors.registry import chosen_scheduler
from tests.support.clocked import Cluster, clocked
from tests.support.pods import GPU, pod

RESOURCE = Resource("nvidia", GPU, "NVIDIA", (), True)


class Node:
    def __init__(self, cluster, folder):
        self.cluster = cluster
        self.pod = cluster.bind(pod("p", {GPU: 1}))
        cluster.deliver()
        cluster.calls.clear()
        cluster.events = mock.Mock()
        self.file = StateDirectory(folder).file("outcomes")
        locks = mock.Mock(release_for=lambda pod: asyncio.create_task(asyncio.sleep(0)))
        self.outcomes = Outcomes(chosen_scheduler(Flags()), None, cluster, None, locks, self.file)

    async def refuse(self, status=None):
        self.cluster.status = lambda method, path: status
        await self.outcomes.refused(RESOURCE, self.pod)


@clocked
async def test_an_outcome_that_is_written_at_once_never_touches_the_disk(tmp_path):
    node = Node(await Cluster().connect(), tmp_path)
    await node.refuse()
    assert (len(node.cluster.calls), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize(("status", "events"), [(403, 1), (500, 0)])
@clocked
async def test_a_denial_is_reported_once_and_an_outage_not_at_all(tmp_path, status, events):
    node = Node(await Cluster().connect(), tmp_path)
    await node.refuse(status)
    await asyncio.sleep(60)
    assert node.cluster.events.on_pod.call_count == events


@clocked
async def test_a_pod_that_was_replaced_meanwhile_is_not_told_of_a_denial(tmp_path):
    node = Node(await Cluster().connect(), tmp_path)
    node.cluster.delay = lambda method, path: 1
    node.cluster.delete("p")
    asyncio.get_running_loop().call_later(0.5, node.cluster.deliver)
    await node.refuse(422)
    node.cluster.events.on_pod.assert_not_called()


@clocked
async def test_a_deleted_pod_is_given_up_before_the_watch_shows_it(tmp_path):
    node = Node(await Cluster().connect(), tmp_path)
    await node.refuse(404)
    assert (len(node.cluster.calls), node.file.load()) == (1, {})


@clocked
async def test_a_pod_has_one_writer_however_many_outcomes(tmp_path):
    node = Node(await Cluster().connect(), tmp_path)
    await asyncio.gather(node.refuse(), node.refuse())
    assert len(node.cluster.calls) == 1


@clocked
async def test_a_stored_outcome_is_not_dropped_before_the_pods_are_known(tmp_path):
    file = StateDirectory(tmp_path).file("outcomes")
    file.save(stored := {"uid": {"hami.io/bind-phase": "success"}})
    cluster = Cluster()
    outcomes = Outcomes(None, None, cluster, None, None, file)
    outcomes.resume()
    assert file.load() == stored
    await cluster.connect()
    outcomes.resume()
    assert file.load() == {}
