"""Answers the kubelet's GetPreferredAllocation and Allocate calls."""

import asyncio
import contextlib
import hashlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from hami_plugin import metrics
from hami_plugin.allocation import checks, steering
from hami_plugin.allocation.identify import Identifier, Unidentified
from hami_plugin.allocation.ledger import Ledger
from hami_plugin.allocation.matching import Candidate
from hami_plugin.allocation.records import Records
from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.view import Cluster
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, Conflict, PluginError, Refusal
from hami_plugin.model import Claim, Grain, Grant, Offer, Share
from hami_plugin.text import printable

log = logging.getLogger(__name__)
_OPTIONAL_SECONDS = 2.0  # for what only improves an answer
_WAITING_PART = 0.8  # of the time allowed; the rest is for making the grant
_STATUS_LAG = 1.0  # the kubelet frees a finished pod's ids a moment before the API shows it finished


class Expected(NamedTuple):
    """What the last preference found out. The kubelet's Allocate follows it with no other pod in between."""

    resource: str
    size: int
    ids: frozenset[str]
    who: Candidate | Refusal
    at: float


class Allocator:
    def __init__(
        self, stock: Stock, cluster: Cluster, ledger: Ledger, identifier: Identifier, records: Records, flags: Flags
    ) -> None:
        self._stock, self._cluster, self._ledger = stock, cluster, ledger
        self._identifier, self._records = identifier, records
        self._budget, self._pack = flags[options.ALLOCATE_TIMEOUT], flags[options.SHARE_POLICY] == "pack"
        self._expected: Expected | None = None
        self._busy = asyncio.Lock()
        self._calls = 0
        self.until_prepared: Callable[[str], Awaitable[None]]
        self.on_faulty_device: Callable[[str], Awaitable[None]]

    async def idle(self) -> None:
        """Returns after a lull, so that a pod is not cut off between two of its calls."""
        while True:
            calls = self._calls
            await asyncio.sleep(0.05)
            if calls == self._calls and not self._busy.locked():
                return

    async def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Also the safe moment to ask the kubelet for its pods: inside Allocate that can hand an id out twice."""
        self._expected = None
        self._calls += 1
        began = time.monotonic()
        who: Candidate | Refusal | None = None
        ids: list[str] = []
        try:
            async with asyncio.timeout(self._budget + 2 * _OPTIONAL_SECONDS), self._busy:
                try:
                    who = await self._identify(self._stock.offers[resource], size, in_preference=True)
                except Refusal as refusal:
                    who = refusal
                known = who if isinstance(who, Candidate) else None
                ids = await self._preferred(self._stock.offers[resource], known, available, required, size)
        except (PluginError, TimeoutError) as error:
            log.debug("no preference for %s, and Allocate will say why: %r", resource, error)
        except Exception:
            log.exception("no preference for %s", resource)
        metrics.PREFERENCE_SECONDS.add(resource, amount=time.monotonic() - began)
        if who is not None:
            self._expected = Expected(resource, size, frozenset(ids), who, time.monotonic())
        return ids

    def _needs_identity(self, offer: Offer) -> bool:
        """A whole device that nothing else overlaps goes to whoever the kubelet gives it to."""
        return any(device.shares > 1 for device in offer.devices)

    async def _preferred(
        self, offer: Offer, who: Candidate | None, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        units = self._stock.units(offer)
        kept = [units[each] for each in required if each in units]
        free = [units[each] for each in set(available).difference(required) if each in units]
        free.sort(key=lambda unit: (unit.device.index, unit.number))
        if offer.scheduled:
            if who is None:
                return []
            shares = self._stock.assigned(offer, self._stock.segment(offer, *who), size)
            return list(dict.fromkeys([*required, *steering.follow(offer, shares, free, kept), *available]))[:size]
        if offer.grain is not Grain.SHARE and self._ledger.has_strangers():
            with contextlib.suppress(ApiError, TimeoutError):
                await asyncio.wait_for(self._ledger.refresh(), _OPTIONAL_SECONDS)
        others = checks.concurrent(self._ledger.holds(offer.vendor), *(who or (None, None)))
        elsewhere = [share for hold in others if hold.resource != offer.resource for share in hold.shares]
        taken = {(share.device, slot) for share in elsewhere for slot in share.slots}
        return steering.pick(offer, free, kept, size, taken, self._pack)

    async def allocate(self, resource: str, ids: Sequence[str]) -> Grant:
        offer = self._stock.offers[resource]
        began = time.monotonic()
        self._calls += 1
        if offer.grain is Grain.TALLY:
            return Grant()
        who = None
        outcome = "refused"
        async with self._busy:
            try:
                async with asyncio.timeout_at(began + self._budget):
                    who = await self._whose(offer, ids)
                    await self.until_prepared(offer.vendor)
                    claim, grant = await self._serve_when_free(resource, ids, who, began + self._budget * _WAITING_PART)
                self._ledger.record(claim)
                if who and offer.scheduled:
                    await self._records.served(offer, who.pod, self._stock.segment(offer, *who), grant)
                self._report(claim)
                outcome = "served"
                return grant
            except Exception as error:
                raise await self._refuse(offer, who, error) from None
            finally:
                metrics.ALLOCATIONS.add(resource, outcome)
                metrics.ALLOCATION_SECONDS.add(resource, amount=time.monotonic() - began)

    async def _whose(self, offer: Offer, ids: Sequence[str]) -> Candidate | None:
        """Without a scheduler the ids are the devices themselves, and a name is only a help."""
        try:
            return self._expected_for(offer, ids) or await self._identify(offer, len(ids), in_preference=False)
        except Refusal:
            if offer.scheduled:
                raise
            return None

    def _expected_for(self, offer: Offer, ids: Sequence[str]) -> Candidate | None:
        expected, self._expected = self._expected, None
        if expected is None or (expected.resource, expected.size) != (offer.resource, len(ids)):
            return None
        if time.monotonic() - expected.at > 1:
            return None
        if isinstance(expected.who, Refusal):
            raise expected.who
        return expected.who if expected.ids == set(ids) or not offer.scheduled else None

    async def _identify(self, offer: Offer, count: int, in_preference: bool) -> Candidate | None:
        now = time.monotonic()
        if offer.scheduled:
            return await self._identifier.identify(offer.resource, count, now + self._budget * _WAITING_PART)
        if not self._needs_identity(offer) or self._cluster.trouble:
            return None
        deadline = now + min(_OPTIONAL_SECONDS, self._budget / 4)
        return await self._identifier.identify(
            offer.resource, count, deadline, may_list=in_preference, trust_watch=False
        )

    async def _serve_when_free(
        self, resource: str, ids: Sequence[str], who: Candidate | None, deadline: float
    ) -> tuple[Claim, Grant]:
        """A conflict counts only once a list of the pods that is younger than it still shows it."""
        first_conflict = None
        confirmed = False
        while True:
            claim = self._claim(self._stock.offers[resource], ids, who)
            try:
                checks.check_devices(claim)
                checks.check_free(claim, self._ledger.holds(claim.offer.vendor))
                return claim, await self._stock.vendors[claim.offer.vendor].grant(claim, self._ledger)
            except Conflict as conflict:
                first_conflict = first_conflict or time.monotonic()
                if time.monotonic() > deadline or (confirmed and not conflict.passing):
                    raise
                lag = 0 if claim.offer.scheduled else _STATUS_LAG
                confirmed = await self._ledger.catch_up(first_conflict + lag, deadline)

    def _claim(self, offer: Offer, ids: Sequence[str], who: Candidate | None) -> Claim:
        if not ids:
            raise Refusal("the kubelet asked for no devices")
        shares: tuple[Share, ...]
        if who and offer.scheduled:
            shares = self._stock.assigned(offer, self._stock.segment(offer, *who), len(ids))
        else:
            shares = self._stock.chosen(offer, ids)
        devices = tuple(device for share in shares for device in offer.devices if device.id == share.device)
        # An id belongs to one container at a time, so it can name the folder of a container that we cannot.
        name = (
            f"{who.pod.uid}_{who.container.name}"
            if who
            else f"unit_{hashlib.sha256(min(ids).encode()).hexdigest()[:16]}"
        )
        return Claim(offer, shares, devices, re.sub(r"[^\w-]", "_", name, flags=re.ASCII), *(who or ()))

    def _report(self, claim: Claim) -> None:
        offer, pod, container = claim.offer, claim.pod, claim.container
        given = ", ".join(f"{share.device} ({share.memory_mib} MiB, cores {share.cores})" for share in claim.shares)
        log.info("gave %s %s", f"{pod.key} container {container.name}" if pod and container else "a container", given)
        asked = container.limits.get(offer.memory_resource or "", 0) * offer.memory_unit_mib if container else 0
        if pod and container and offer.scheduled and asked > claim.shares[0].memory_mib:
            message = f"container {container.name} asks for {asked} MiB, and the scheduler assigned it {given}"
            self._cluster.events.on_pod(pod, "AssignmentDiffers", message)

    async def _refuse(self, offer: Offer, who: Candidate | None, error: Exception) -> Refusal:
        reason = str(error)
        if isinstance(error, TimeoutError):
            reason = f"it could not be served within {self._budget:g} s; see the daemon's log, and create the pod again"
        elif isinstance(error, Unidentified):
            reason = f"it could not be served within {self._budget:g} s, because {error}; create the pod again"
        elif not isinstance(error, PluginError):
            log.exception("Allocate failed")
            reason = f"the daemon failed ({error!r}); please report this"
        subject = f"{who.container.role.value} {who.container.name} of {who.pod.key}" if who else "a container"
        message = printable(f"hami-plugin refuses {offer.resource} to {subject}: {reason}", 1000)
        log.warning("%s", message)
        if isinstance(error, checks.FaultyDevice):
            await self.on_faulty_device(error.device)
        if who:
            self._ledger.record_refusal(who.pod)
            self._cluster.events.on_pod(who.pod, "AllocationRefused", message)
            if offer.scheduled:
                await self._records.refused(offer, who.pod)
        return Refusal(message)
