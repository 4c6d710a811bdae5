"""How long a daemon that is told to stop goes on answering."""

import asyncio
from types import SimpleNamespace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin.allocator import Allocator
from hami_plugin.frontends.device_plugin.identify import Candidate
from hami_plugin.model.allocation import AllocationRequest, ContainerEdits
from hami_plugin.model.devices import Resource
from tests.support.clocked import clocked
from tests.support.pods import GPU

BUDGET = Flags()[options.ALLOCATE_TIMEOUT]


class Slow(Allocator):
    """Takes `seconds` to identify a pod, and as long again to make its grant."""

    def __init__(self, seconds):
        self.seconds, self.resource = seconds, Resource("nvidia", GPU, "NVIDIA", (), False)
        runner = SimpleNamespace(until_ready=self._nothing, vendor=SimpleNamespace(container_edits=self.edits))
        core = SimpleNamespace(
            state=SimpleNamespace(resources={GPU: self.resource}),
            cluster=SimpleNamespace(pods=None, node=None),
            runners={"nvidia": runner},
            ledger=SimpleNamespace(allocations=lambda vendor: []),
        )
        super().__init__(Flags(), core, None, SimpleNamespace(record=id), None, None, SimpleNamespace(add_to=id), None)

    async def _nothing(self, deadline):
        return

    def _request(self, *arguments):
        return AllocationRequest(resource=self.resource, shares=(), devices=(), folder="")

    async def _identify(self, resource, count, in_preference):
        return await asyncio.sleep(self.seconds, Candidate(None, None))

    async def _preferred(self, *arguments):
        return ["id"]

    async def edits(self, *arguments):
        return await asyncio.sleep(self.seconds, ContainerEdits())

    async def admit(self, pods=1):
        for _ in range(pods):
            ids = await self.prefer(GPU, ["id"], [], 1)
            await asyncio.sleep(0.5)
            await self.allocate(GPU, ids)


@clocked
async def test_a_pod_is_seen_through_when_both_of_its_calls_are_slow():
    allocator = Slow(BUDGET * 0.7)
    admission = asyncio.create_task(allocator.admit())
    await allocator.drain()
    assert admission.done() and not admission.exception()


@clocked
async def test_a_stream_of_pods_does_not_keep_the_daemon_for_ever():
    allocator, began = Slow(1), clock.now()
    admission = asyncio.create_task(allocator.admit(pods=1000))
    await allocator.drain()
    assert not admission.done()
    assert clock.now() - began < 2 * BUDGET + 1
