"""Answers the kubelet's GetPreferredAllocation and Allocate calls."""

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin import clock, metrics
from hami_plugin.cluster.link import ClusterLink
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.device_plugin import assignments, capacity, steering
from hami_plugin.device_plugin.forced_env import ForcedEnv, runtime_reads_cdi
from hami_plugin.device_plugin.holds import CheckpointHolds
from hami_plugin.device_plugin.identify import Identifier, Unidentified
from hami_plugin.device_plugin.matching import Candidate
from hami_plugin.device_plugin.outcomes import Outcomes
from hami_plugin.device_plugin.start_check import StartCheck
from hami_plugin.errors import ApiError, PluginError, Refusal
from hami_plugin.model import Claim, Grain, Grant, Offer, Share
from hami_plugin.node import checks, environment
from hami_plugin.node.owner import NodeCore
from hami_plugin.schedulers.dialect import Dialect
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import printable

log = logging.getLogger(__name__)
_OPTIONAL_SECONDS = 2.0  # for what only improves an answer
_PAIR_SECONDS = 1.0  # the longest that Allocate is expected after its preference
_WAITING_PART = 0.8  # of the time allowed; the rest is for making the grant


class Expected(NamedTuple):
    """What the last preference found out. The kubelet's Allocate follows it with no other pod in between."""

    resource: str
    size: int
    ids: frozenset[str]
    who: Candidate | Refusal


class Allocator:
    """The handler of the kubelet's two calls. They come one at a time, and in pairs."""

    def __init__(
        self,
        flags: Flags,
        core: NodeCore,
        dialect: Dialect,
        cluster: ClusterLink,
        holds: CheckpointHolds,
        identifier: Identifier,
        outcomes: Outcomes,
        forced_env: ForcedEnv,
        on_faulty_device: Callable[[str], Awaitable[None]],
    ) -> None:
        self._core = core
        self._dialect = dialect
        self._cluster = cluster
        self._holds = holds
        self._identifier = identifier
        self._outcomes = outcomes
        self._forced_env = forced_env
        self._start_check = StartCheck(core, cluster, holds, forced_env)
        self._on_faulty_device = on_faulty_device
        self._budget = flags[options.ALLOCATE_TIMEOUT]
        self._pack = flags[options.SHARE_POLICY] == "pack"
        self._expected: Expected | None = None
        self._busy = asyncio.Lock()
        self._calls = 0
        self._preferred_at = -math.inf  # of a preference whose Allocate has not come yet

    async def drain(self) -> None:
        """Returns after a lull, so that a pod is not cut off between two of its calls."""
        deadline = clock.now() + 2 * self._budget  # each of the two has its own
        quiet_checks = 0
        while quiet_checks < 2 and clock.now() < deadline:  # the second lets the last answer reach the kubelet
            calls = self._calls
            await asyncio.sleep(0.05)
            allocate_is_due = clock.now() < self._preferred_at + _PAIR_SECONDS
            quiet_checks = 0 if calls != self._calls or self._busy.locked() or allocate_is_due else quiet_checks + 1

    def _offer(self, resource: str) -> Offer:
        return self._core.state.offers[resource]

    def _segment(self, offer: Offer, who: Candidate) -> Segment:
        return assignments.segment_of(self._dialect, self._core.state.offers.values(), offer, *who)

    def _assigned(self, offer: Offer, who: Candidate, count: int) -> tuple[Share, ...]:
        return assignments.assigned(self._core.runners[offer.vendor].vendor, offer, self._segment(offer, who), count)

    async def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Also the safe moment to ask the kubelet for its pods: inside Allocate that can hand an id out twice."""
        self._expected = None
        self._calls += 1
        began = clock.now()
        who: Candidate | Refusal | None = None
        ids: list[str] = []
        try:
            async with asyncio.timeout(self._budget + 2 * _OPTIONAL_SECONDS), self._busy:
                try:
                    who = await self._identify(self._offer(resource), size, in_preference=True)
                except Refusal as refusal:
                    who = refusal
                known = who if isinstance(who, Candidate) else None
                ids = await self._preferred(self._offer(resource), known, available, required, size)
        except (PluginError, TimeoutError) as error:
            log.debug("no preference for %s, and Allocate will say why: %r", resource, error)
        except Exception:
            log.exception("no preference for %s", resource)
        metrics.PREFERENCE_SECONDS.labels(resource).observe(clock.now() - began)
        self._preferred_at = clock.now()
        if who is not None:
            self._expected = Expected(resource, size, frozenset(ids), who)
        return ids

    async def _preferred(
        self, offer: Offer, who: Candidate | None, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        units = offer.units_by_id
        kept = [units[each] for each in required if each in units]
        free = [units[each] for each in set(available).difference(required) if each in units]
        free.sort(key=lambda unit: (unit.device.index, unit.number))
        if offer.scheduled:
            if who is None:
                return []
            shares = self._assigned(offer, who, size)
            return list(dict.fromkeys([*required, *steering.follow(offer, shares, free, kept), *available]))[:size]
        free = [unit for unit in free if not unit.device.cordoned]  # one may have been freed since the last list
        if offer.grain is not Grain.SHARE and self._holds.has_strangers():
            with contextlib.suppress(ApiError, TimeoutError):  # then their devices count as taken
                await asyncio.wait_for(self._cluster.pods.refresh(), _OPTIONAL_SECONDS)
        others = checks.concurrent(self._core.ledger.holds(offer.vendor), *(who or (None, None)))
        elsewhere = [share for hold in others if hold.resource != offer.resource for share in hold.shares]
        taken = {(share.device, slot) for share in elsewhere for slot in share.slots}
        return steering.pick(offer, free, kept, size, taken, self._pack)

    async def allocate(self, resource: str, ids: Sequence[str]) -> Grant:
        offer = self._offer(resource)
        began = clock.now()
        self._calls += 1
        if began > self._preferred_at + _PAIR_SECONDS:
            self._expected = None
        self._preferred_at = -math.inf
        if offer.grain is Grain.TALLY:
            return Grant()
        who = None
        outcome = "refused"
        async with self._busy:
            try:
                async with asyncio.timeout_at(began + self._budget):
                    who = await self._whose(offer, ids)
                    make_claim = functools.partial(self._claim, resource, ids, who)
                    claim, grant = await self._core.grant(
                        offer.vendor, make_claim, began + self._budget * _WAITING_PART
                    )
                self._protect_environment(claim, grant)
                self._holds.record(claim)
                if who and offer.scheduled:
                    await self._outcomes.served(offer, who.pod, self._segment(offer, who), grant)
                self._report(claim)
                outcome = "served"
                return grant
            except Exception as error:
                raise await self._refuse(offer, who, error) from None
            finally:
                metrics.ALLOCATIONS.labels(resource, outcome).inc()
                metrics.ALLOCATION_SECONDS.labels(resource).observe(clock.now() - began)

    def _protect_environment(self, claim: Claim, grant: Grant) -> None:
        """Makes our variables beat the container's own where the runtime reads CDI, and otherwise raises Refusal."""
        if not any(container.env or container.has_env_from for container in claim.users):
            return
        node = self._cluster.node
        has_cdi = bool(grant.cdi_devices) or runtime_reads_cdi(self._core.host, node.container_runtime if node else "")
        variables = self._core.runners[claim.offer.vendor].vendor.protected_variables(claim, grant)
        self._forced_env.add_to(grant, environment.values_to_force(variables, grant, claim.users, has_cdi))

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        await self._start_check.check(resource, ids)

    async def _whose(self, offer: Offer, ids: Sequence[str]) -> Candidate | None:
        """Without a scheduler the ids are the devices themselves, and a name is only a help."""
        try:
            return self._expected_for(offer, ids) or await self._identify(offer, len(ids), in_preference=False)
        except Refusal:
            if offer.scheduled:
                raise
            return None

    def _expected_for(self, offer: Offer, ids: Sequence[str]) -> Candidate | None:
        expected = self._expected
        self._expected = None
        if expected is None or (expected.resource, expected.size) != (offer.resource, len(ids)):
            return None
        if isinstance(expected.who, Refusal):
            raise expected.who
        return expected.who if expected.ids == set(ids) or not offer.scheduled else None

    async def _identify(self, offer: Offer, count: int, in_preference: bool) -> Candidate | None:
        now = clock.now()
        if offer.scheduled:
            return await self._identifier.identify(offer.resource, count, now + self._budget * _WAITING_PART)
        if self._cluster.trouble:
            return None
        deadline = now + min(_OPTIONAL_SECONDS, self._budget / 4)
        return await self._identifier.identify(
            offer.resource, count, deadline, may_list=in_preference, trust_watch=False
        )

    def _claim(self, resource: str, ids: Sequence[str], who: Candidate | None) -> Claim:
        if not ids:
            raise Refusal("the kubelet asked for no devices")
        offer = self._offer(resource)
        if who and offer.scheduled:
            shares = self._assigned(offer, who, len(ids))
        else:
            shares = assignments.chosen(self._core.runners[offer.vendor].vendor, offer, ids)
        devices = tuple(device for share in shares for device in offer.devices if device.id == share.device)
        claim = Claim(offer, shares, devices, assignments.nameless_folder(ids))
        if capacity.applies_to(offer):
            capacity.check_room(claim, ids, self._holds.shares_by_id(offer))
        if who is None:
            return claim
        folder = assignments.named_folder(who.pod.uid, who.container.name)
        return replace(claim, folder=folder, pod=who.pod, container=who.container, users=(who.container,))

    def _report(self, claim: Claim) -> None:
        offer = claim.offer
        pod = claim.pod
        container = claim.container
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
            await self._on_faulty_device(error.device)
        if who:
            self._holds.record_refusal(who.pod)
            self._cluster.events.on_pod(who.pod, "AllocationRefused", message)
            if offer.scheduled:
                await self._outcomes.refused(offer, who.pod)
        return Refusal(message)
