"""Answers the kubelet's GetPreferredAllocation and Allocate calls."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, PluginError, Refusal
from hami_plugin.frontends.device_plugin import assignments, steering
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.forced_env import ForcedEnv
from hami_plugin.frontends.device_plugin.identify import Identifier, Unidentified
from hami_plugin.frontends.device_plugin.matching import Candidate
from hami_plugin.frontends.device_plugin.outcomes import Outcomes
from hami_plugin.frontends.device_plugin.start_check import StartCheck
from hami_plugin.model.allocation import AllocationRequest, ContainerEdits, Share
from hami_plugin.model.description import PREFERRED_DEVICE
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.node import checks
from hami_plugin.node.allocate import Allocated, allocate
from hami_plugin.node.core import NodeCore
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.segments import Segment
from hami_plugin.telemetry import metrics
from hami_plugin.text import printable

log = logging.getLogger(__name__)
_OPTIONAL_SECONDS = 2.0  # for what only improves an answer
_PAIR_SECONDS = 1.0  # the longest that Allocate is expected after its preference
_WAITING_PART = 0.8  # of the time allowed; the rest is for making the edits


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
        scheduler: Scheduler,
        allocations: CheckpointAllocations,
        identifier: Identifier,
        outcomes: Outcomes,
        forced_env: ForcedEnv,
        on_faulty_device: Callable[[str], Awaitable[None]],
    ) -> None:
        self._core = core
        self._scheduler = scheduler
        self._cluster = core.cluster
        self._allocations = allocations
        self._identifier = identifier
        self._outcomes = outcomes
        self._forced_env = forced_env
        self._start_check = StartCheck(core, allocations, forced_env)
        self._on_faulty_device = on_faulty_device
        self._budget = flags[options.ALLOCATE_TIMEOUT]
        self._share_policy = flags[options.SHARE_POLICY] if flags.origin(options.SHARE_POLICY) else None
        self._expected: Expected | None = None
        self._busy = asyncio.Lock()
        self._calls = 0
        self._preferred_at = -math.inf  # of a preference whose Allocate has not come yet

    async def drain(self) -> None:
        """Waits for a lull, so that a pod is not cut off between two of its calls."""
        deadline = clock.now() + 2 * self._budget  # each of the two has its own
        quiet_checks = 0
        while quiet_checks < 2 and clock.now() < deadline:  # the second lets the last answer reach the kubelet
            calls = self._calls
            await asyncio.sleep(0.05)
            allocate_is_due = clock.now() < self._preferred_at + _PAIR_SECONDS
            quiet_checks = 0 if calls != self._calls or self._busy.locked() or allocate_is_due else quiet_checks + 1

    def _resource(self, resource: str) -> Resource:
        return self._core.state.resources[resource]

    def _segment(self, resource: Resource, who: Candidate) -> Segment:
        return assignments.segment_of(self._scheduler, self._core.state.resources.values(), resource, *who)

    def _assigned(self, resource: Resource, who: Candidate, count: int) -> tuple[Share, ...]:
        vendor = self._core.runners[resource.vendor].vendor
        return assignments.assigned(vendor, resource, self._segment(resource, who), count)

    async def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Identifies the container and returns the ids to prefer for it.

        This is the safe moment to ask the kubelet for its pods: inside Allocate, that can hand an id out twice.
        """
        self._expected = None
        self._calls += 1
        began = clock.now()
        who: Candidate | Refusal | None = None
        ids: list[str] = []
        try:
            async with asyncio.timeout(self._budget + 2 * _OPTIONAL_SECONDS), self._busy:
                try:
                    who = await self._identify(self._resource(resource), size, in_preference=True)
                except Refusal as refusal:
                    who = refusal
                known = who if isinstance(who, Candidate) else None
                ids = await self._preferred(self._resource(resource), known, available, required, size)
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
        self, resource: Resource, who: Candidate | None, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        units = resource.units_by_id
        kept = [units[unit_id] for unit_id in required if unit_id in units]
        free = [units[unit_id] for unit_id in set(available).difference(required) if unit_id in units]
        free.sort(key=lambda unit: (unit.device.index, unit.number))
        if resource.scheduled:
            if who is None:
                return []
            shares = self._assigned(resource, who, size)
            return list(dict.fromkeys([*required, *steering.follow(resource, shares, free, kept), *available]))[:size]
        free = [unit for unit in free if not unit.device.cordoned]  # one may have been freed since the last list
        if resource.unit_kind is not UnitKind.SHARE and self._allocations.has_unknown_pods():
            with contextlib.suppress(ApiError, TimeoutError):  # then their devices count as taken
                await asyncio.wait_for(self._cluster.pods.refresh(), _OPTIONAL_SECONDS)
        pod, container = who or (None, None)
        others = [other for other in self._core.ledger.allocations(resource.vendor) if other.resource != resource.name]
        elsewhere = [share for other in others if checks.runs_beside(other, pod, container) for share in other.shares]
        taken = {(share.device, slot) for share in elsewhere for slot in share.slots}
        packs = self._share_policy == "pack" if self._share_policy else not resource.spreads
        if pod and size == 1 and not kept and (preferred := pod.annotations.get(PREFERRED_DEVICE)):
            on_it = [unit for unit in free if unit.device.id == preferred]
            if chosen := steering.pick(resource, on_it, kept, size, taken, packs):
                return chosen
        return steering.pick(resource, free, kept, size, taken, packs)

    async def allocate(self, resource_name: str, ids: Sequence[str]) -> ContainerEdits:
        resource = self._resource(resource_name)
        began = clock.now()
        self._calls += 1
        if began > self._preferred_at + _PAIR_SECONDS:
            self._expected = None
        self._preferred_at = -math.inf
        if resource.unit_kind is UnitKind.TALLY:
            return ContainerEdits()
        who = None
        outcome = "refused"
        async with self._busy:
            try:
                async with asyncio.timeout_at(began + self._budget):
                    who = await self._whose(resource, ids)
                    ((request, edits),) = await allocate(
                        self._core,
                        resource.vendor,
                        make_requests=lambda: [self._request(resource_name, ids, who)],
                        record=self._record,
                        deadline=began + self._budget * _WAITING_PART,
                    )
                if who and resource.scheduled:
                    await self._outcomes.served(resource, who.pod, self._segment(resource, who), edits)
                self._report(request)
                outcome = "served"
                return edits
            except Exception as error:
                raise await self._refuse(resource, who, error) from None
            finally:
                metrics.ALLOCATIONS.labels(resource_name, outcome).inc()
                metrics.ALLOCATION_SECONDS.labels(resource_name).observe(clock.now() - began)

    def _record(self, allocated: Allocated) -> None:
        for request, edits in allocated:
            self._forced_env.add_to(edits)
            self._allocations.record(request)

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        await self._start_check.check(resource, ids)

    async def _whose(self, resource: Resource, ids: Sequence[str]) -> Candidate | None:
        """Identifies the container. Without a scheduler the ids are the devices, so it may stay unknown."""
        try:
            return self._expected_for(resource, ids) or await self._identify(resource, len(ids), in_preference=False)
        except Refusal:
            if resource.scheduled:
                raise
            return None

    def _expected_for(self, resource: Resource, ids: Sequence[str]) -> Candidate | None:
        expected = self._expected
        self._expected = None
        if expected is None or (expected.resource, expected.size) != (resource.name, len(ids)):
            return None
        if isinstance(expected.who, Refusal):
            raise expected.who
        return expected.who if expected.ids == set(ids) or not resource.scheduled else None

    async def _identify(self, resource: Resource, count: int, in_preference: bool) -> Candidate | None:
        now = clock.now()
        if resource.scheduled:
            return await self._identifier.identify(resource.name, count, now + self._budget * _WAITING_PART)
        if self._cluster.trouble:
            return None
        deadline = now + min(_OPTIONAL_SECONDS, self._budget / 4)
        identify = self._identifier.identify
        return await identify(resource.name, count, deadline, may_list=in_preference, trust_watch=False)

    def _request(self, resource_name: str, ids: Sequence[str], who: Candidate | None) -> AllocationRequest:
        if not ids:
            raise Refusal("the kubelet asked for no devices")
        resource = self._resource(resource_name)
        if who and resource.scheduled:
            shares = self._assigned(resource, who, len(ids))
        else:
            shares = assignments.chosen(self._core.runners[resource.vendor].vendor, resource, ids)
        devices = tuple(device for share in shares for device in resource.devices if device.id == share.device)
        folder = assignments.named_folder(who.pod.uid, who.container.name) if who else assignments.nameless_folder(ids)
        request = AllocationRequest(resource=resource, shares=shares, devices=devices, folder=folder)
        return replace(request, pod=who.pod, container=who.container, users=(who.container,)) if who else request

    def _report(self, request: AllocationRequest) -> None:
        resource = request.resource
        pod = request.pod
        container = request.container
        given = ", ".join(f"{share.device} ({share.memory_mib} MiB, cores {share.cores})" for share in request.shares)
        log.info("gave %s %s", f"{pod.key} container {container.name}" if pod and container else "a container", given)
        asked = container.limits.get(resource.memory_resource or "", 0) * resource.memory_unit_mib if container else 0
        if pod and container and resource.scheduled and asked > request.shares[0].memory_mib:
            message = f"container {container.name} asks for {asked} MiB, and the scheduler assigned it {given}"
            self._cluster.events.on_pod(pod, "AssignmentDiffers", message)

    async def _refuse(self, resource: Resource, who: Candidate | None, error: Exception) -> Refusal:
        reason = str(error)
        if isinstance(error, TimeoutError):
            reason = f"it could not be served within {self._budget:g} s; see the daemon's log, and create the pod again"
        elif isinstance(error, Unidentified):
            reason = f"it could not be served within {self._budget:g} s, because {error}; create the pod again"
        elif not isinstance(error, PluginError):
            log.exception("Allocate failed")
            reason = f"the daemon failed ({error!r}); please report this"
        subject = f"{who.container.role.value} {who.container.name} of {who.pod.key}" if who else "a container"
        message = printable(f"hami-plugin refuses {resource.name} to {subject}: {reason}", 1000)
        log.warning("%s", message)
        if isinstance(error, checks.FaultyDevice):
            await self._on_faulty_device(error.device)
        if who:
            self._allocations.record_refusal(who.pod)
            self._cluster.events.on_pod(who.pod, "AllocationRefused", message)
            if resource.scheduled:
                await self._outcomes.refused(resource, who.pod)
        return Refusal(message)
