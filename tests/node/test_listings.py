"""When a listing is taken, and when what it shows becomes an Event."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from hami_plugin import clock
from hami_plugin.errors import CommandError
from hami_plugin.host import cgroups
from hami_plugin.model.devices import MIB
from hami_plugin.model.processes import DeviceProcess, ProcessListing
from hami_plugin.model.usage import OUTSIDE_USE
from hami_plugin.node.listings import Listings
from hami_plugin.node.ownership import Owner
from tests.node.test_attribution import CARD, A, share
from tests.support.clocked import clocked

HONEST, GREEDY, UNREADABLE = 4000, 9000, None


@pytest.fixture(autouse=True)
def every_process_is_in_one_pod(monkeypatch):
    monkeypatch.setattr(cgroups, "of_process", lambda *_: cgroups.Cgroup(("a",)))


class Node:
    """One card with one pod, whose share is 4000 MiB. It is polled every 10 s."""

    resource_prefixes = ()

    def __init__(self):
        self.events, self.annotations, self.calls, self.owner, self.host_pid = [], {}, 0, Owner.OURS, True
        self.polled = asyncio.Event()
        core = SimpleNamespace(
            runners={"nvidia": SimpleNamespace(vendor=self, polled=self.polled)},
            state=SimpleNamespace(devices=[CARD], resources_of=lambda vendor: []),
            ledger=SimpleNamespace(allocations=lambda vendor: [share(A, 4000).allocation]),
            host=SimpleNamespace(sees_all_processes=lambda: self.host_pid, path=Path),
            ownership=SimpleNamespace(owner=lambda vendor: self.owner),
            writer=SimpleNamespace(add_optional=lambda annotations: setattr(self, "annotations", annotations)),
            cluster=SimpleNamespace(
                pods=SimpleNamespace(items={"a": A}),
                events=SimpleNamespace(on_pod=lambda pod, reason, message: self.events.append(message)),
            ),
        )
        self.listings = Listings(core, 10)
        self.task = asyncio.create_task(self.listings.run("nvidia"))

    async def processes(self, since):
        self.calls += 1
        if self.mib is UNREADABLE:
            raise CommandError("refused")
        return ProcessListing(taken_at=clock.now(), by_device={"card": [DeviceProcess(7, self.mib * MIB)]})

    async def poll(self, *sizes, seconds=10):
        """Returns how many Events there are after each poll."""
        counts = []
        for self.mib in sizes:
            await asyncio.sleep(seconds - 0.01)
            self.polled.set()
            await asyncio.sleep(0.01)
            counts.append(len(self.events))
        return counts


@clocked
async def test_the_third_sample_raises_one_event_and_the_first_sound_one_clears_the_report():
    node = Node()
    assert await node.poll(HONEST, *[GREEDY] * 5) == [0, 0, 0, 1, 1, 1]
    assert "uses 9000 MiB of card (index 0), but its share is 4000 MiB" in node.events[0]
    assert "ShareExceeded" in node.annotations[OUTSIDE_USE]
    await node.poll(HONEST)
    assert (node.listings.outside_use.current(), node.annotations) == ([], {OUTSIDE_USE: None})


@pytest.mark.parametrize("gap", [HONEST, UNREADABLE])
@clocked
async def test_the_samples_must_be_consecutive(gap):
    assert (await Node().poll(GREEDY, GREEDY, gap, GREEDY, GREEDY, GREEDY)) == [0, 0, 0, 0, 0, 1]


@clocked
async def test_a_pod_gets_its_event_once_an_hour_however_often_it_comes_and_goes():
    counts = await Node().poll(*[GREEDY, GREEDY, GREEDY, HONEST] * 100)
    assert (counts[359], counts[-1]) == (1, 2)


@clocked
async def test_probes_that_confirm_a_recovery_are_not_each_a_sample():
    node = Node()
    assert (await node.poll(*[GREEDY] * 4, seconds=1), node.calls) == ([0] * 4, 1)


@clocked
async def test_a_daemon_that_yields_to_another_blames_nobody_and_leaves_the_annotation():
    node = Node()
    node.owner = Owner.THEIRS
    assert (await node.poll(*[GREEDY] * 4), node.annotations) == ([0] * 4, {})


@pytest.mark.parametrize("cause", ["refusal", "no hostPID", "no more polls"])
@clocked
async def test_figures_are_withdrawn_and_never_zero_when_there_is_no_listing(cause):
    node = Node()
    await node.poll(HONEST)
    assert (len(node.listings.measured()), node.listings.listed()) == (1, {"card": True})
    node.host_pid = cause != "no hostPID"
    await (asyncio.sleep(61) if cause == "no more polls" else node.poll(UNREADABLE if node.host_pid else HONEST))
    assert (node.listings.measured(), node.listings.listed()) == ({}, {"card": False})
