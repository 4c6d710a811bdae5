"""Takes each vendor's process listing after its poll, and keeps what the latest one says of each share."""

import asyncio
import logging
from collections import defaultdict
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host import cgroups
from hami_plugin.model.processes import ProcessListing
from hami_plugin.node import attribution
from hami_plugin.node.attribution import Excess, Measured
from hami_plugin.node.core import NodeCore
from hami_plugin.node.fractions import HeldKey, held_shares
from hami_plugin.node.outside_use import OutsideUseReporter
from hami_plugin.node.ownership import Owner
from hami_plugin.vendors.api import ListsProcesses

log = logging.getLogger(__name__)
_OLDEST_SECONDS = 60


class _Result(NamedTuple):
    """What one vendor's listing came to."""

    at: float
    cards: frozenset[str]  # those whose processes were read
    measured: dict[HeldKey, Measured]
    excesses: list[Excess]


class Listings:
    """Runs one loop for each vendor that lists processes, so that a hung CLI delays no other.

    Invariant: only a poll leads to a listing. No HTTP request makes a CLI call or brings an Event forward.
    """

    def __init__(self, core: NodeCore, poll_interval: float) -> None:
        self._core = core
        self._interval = poll_interval
        self._results: dict[str, _Result] = {}
        self._failing: set[str] = set()
        self.outside_use = OutsideUseReporter(core)
        self.vendors = {
            name: runner.vendor for name, runner in core.runners.items() if isinstance(runner.vendor, ListsProcesses)
        }

    async def run(self, vendor: str) -> None:
        polled = self._core.runners[vendor].polled
        while True:
            since = clock.now()
            polled.clear()
            await polled.wait()
            polled_at = clock.now()
            await self.take(vendor, since)
            # The probes that confirm a recovery come faster than polls, and must not each count as a sample.
            await asyncio.sleep(polled_at + self._interval / 2 - clock.now())

    async def take(self, vendor: str, since: float) -> None:
        """Lists a vendor's processes and reports on them. A listing that fails withdraws the earlier figures."""
        core = self._core
        if not any(device.vendor == vendor for device in core.state.devices):
            return
        self._results[vendor] = result = self._assess(vendor, await self._list(vendor, since))
        is_ours = core.ownership.owner(vendor) is Owner.OURS
        self.outside_use.update(vendor, result.excesses if is_ours else None)

    async def _list(self, vendor: str, since: float) -> ProcessListing:
        try:
            if not self._core.host.sees_all_processes():
                raise CommandError("the daemon is outside the host's PID namespace; run it with hostPID")
            listing = await self.vendors[vendor].processes(since)
        except (CommandError, ParseError) as error:
            if vendor not in self._failing:
                log.warning("%s's processes cannot be listed, so use outside a share goes unnoticed: %s", vendor, error)
            self._failing.add(vendor)
            return ProcessListing(taken_at=since, by_device={})
        self._failing.discard(vendor)
        return listing

    def _assess(self, vendor: str, listing: ProcessListing) -> _Result:
        core = self._core
        devices = [device for device in core.state.devices if device.vendor == vendor]
        cards = {name: device for device in devices for name in (*device.aliases, device.id)}
        allocations = core.ledger.allocations(vendor) if listing.by_device else []
        held_by_card = defaultdict(list)
        for entry in held_shares(allocations, cards):
            held_by_card[entry.device.parent or entry.device.id].append(entry)
        pods = {pod.uid: pod for pod in core.cluster.pods.items.values()}
        proc = core.host.path("/proc")
        pids = {process.pid for processes in listing.by_device.values() for process in processes}
        cgroup_of = {pid: cgroups.of_process(proc, pid, clock.now() - listing.taken_at) for pid in pids}
        measured: dict[HeldKey, Measured] = {}
        excesses = []
        for name in listing.by_device.keys() & cards.keys():
            placed = [attribution.place(process, cgroup_of[process.pid], pods) for process in listing.by_device[name]]
            by_core = (listing.memory_by_core or {}).get(name)
            use = attribution.assess(cards[name], placed, held_by_card[cards[name].id], by_core)
            measured |= use.measured
            excesses += use.excesses
        resources = tuple(resource.name for resource in core.state.resources_of(vendor))
        prefixes = resources + core.runners[vendor].vendor.resource_prefixes
        return _Result(
            at=clock.now(),
            cards=frozenset(cards[name].id for name in listing.by_device if name in cards),
            measured=measured if listing.memory_by_core is None else {},  # then the vendor's `usage` has the figures
            excesses=[excess for excess in excesses if attribution.can_be_judged(excess, allocations, prefixes)],
        )

    def _recent(self) -> list[_Result]:
        oldest = clock.now() - max(_OLDEST_SECONDS, 3 * self._interval)
        return [result for result in self._results.values() if result.at > oldest]

    def measured(self) -> dict[HeldKey, Measured]:
        """Returns the driver's figures for each share that the latest listings speak for."""
        return {key: figures for result in self._recent() for key, figures in result.measured.items()}

    def listed(self) -> dict[str, bool]:
        """Tells for each device whether its processes were read. It leaves out vendors that were never asked."""
        cards = {card for result in self._recent() for card in result.cards}
        devices = self._core.state.devices
        return {
            device.id: (device.parent or device.id) in cards for device in devices if device.vendor in self._results
        }
