"""The one allocation path, called as a front end calls it."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hami_plugin import clock
from hami_plugin.errors import Conflict
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.node.allocate import allocate
from tests.support.clocked import Cluster, clocked
from tests.support.values import allocation, claim, made

PATIENCE = 10


class FrontEnd:
    """Its vendor takes a second over each container."""

    def __init__(self, cluster):
        self.allocations = []
        self.lock = asyncio.Lock()
        vendor = SimpleNamespace(
            container_edits=lambda *_: asyncio.sleep(1, ContainerEdits()),
            context=SimpleNamespace(capabilities=SchedulerCapabilities(scheduled=True)),
        )
        self.core = SimpleNamespace(
            runners={"any": SimpleNamespace(vendor=vendor, until_ready=lambda deadline: asyncio.sleep(0))},
            cluster=cluster,
            ledger=SimpleNamespace(allocations=lambda vendor: self.allocations),
        )

    async def allocate(self, request):
        held = replace(allocation(request.pod), shares=request.shares)
        return await allocate(
            self.core,
            "any",
            make_requests=lambda: [request],
            record=lambda allocated: self.allocations.append(held),
            deadline=clock.now() + PATIENCE,
            lock=lambda: self.lock,
        )


@clocked
async def test_two_calls_at_once_cannot_both_have_the_last_room():
    front_end = FrontEnd(await Cluster().connect())
    calls = [front_end.allocate(claim(made(name), 60)) for name in ("first", "second")]
    _, second = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(second, Conflict)
    assert [held.pod_uid for held in front_end.allocations] == ["first"]


@pytest.mark.parametrize(("terminating", "seconds"), [(False, 0), (True, PATIENCE)])
@clocked
async def test_only_a_holder_that_is_leaving_is_waited_for_and_only_until_the_deadline(terminating, seconds):
    front_end = FrontEnd(await Cluster().connect())
    front_end.allocations.append(allocation(made("holder", terminating=terminating), slots=[0]))
    began = clock.now()
    with pytest.raises(Conflict):
        await asyncio.wait_for(front_end.allocate(claim(made("asker"), slots=[0])), 2 * PATIENCE)
    assert round(clock.now() - began) == seconds
