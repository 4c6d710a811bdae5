"""Answers the kubelet's two calls for a claim.

Invariant: every prepare starts from the claim in the API server and the hardware as it is now. From its checks to its
record it holds the lock, so no two claims are judged against the same ledger.
"""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.errors import ApiError, Conflict, PluginError, Refusal, StateError, TemporaryConflict
from hami_plugin.frontends.dra import parts
from hami_plugin.frontends.dra.allocations import User, users_by_claim, users_of
from hami_plugin.frontends.dra.records import CDI_KIND, WHOLE_CLAIM, PreparedClaim, PreparedClaims, booking, record_name
from hami_plugin.host.files import locked
from hami_plugin.kube.api import claim_path
from hami_plugin.kube.kubelet.dra_service import ClaimRef, PreparedDevice
from hami_plugin.model.allocation import AllocationRequest
from hami_plugin.model.claims import ResourceClaim, Result
from hami_plugin.model.pods import Pod
from hami_plugin.node.allocate import Allocated, allocate
from hami_plugin.node.core import NodeCore
from hami_plugin.telemetry import metrics
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import DraProfile

log = logging.getLogger(__name__)
_API_RETRY_SECONDS = 1.0
_CONFLICT_REMEDY = "the pod starts when that changes, or create it again to have it placed anew"
_FILE_NAME = re.compile(r"[a-z0-9-]{1,63}")


class Preparer:
    """A refusal here ends no pod: the kubelet asks again."""

    def __init__(self, core: NodeCore, drivers: Mapping[str, DraProfile], records: PreparedClaims) -> None:
        self._core = core
        self._cluster = core.cluster
        self._drivers = drivers
        self._records = records
        self._turn = asyncio.Lock()
        self.has_refused = False  # since this was last cleared

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        try:
            async with self._turn, locked(self._records.folder):
                yield
        except OSError as error:
            raise StateError(f"cannot use {self._records.folder} ({error.strerror}); see --state-dir") from None

    async def prepare(self, driver: str, ref: ClaimRef, deadline: float) -> Sequence[PreparedDevice]:
        began = clock.now()
        outcome = "refused"
        try:
            record = await self._prepare_patiently(self._drivers[driver], ref, deadline)
            outcome = "served"
        except PluginError as error:
            self.has_refused = True
            reason = f"{error}; {_CONFLICT_REMEDY}" if isinstance(error, Conflict) else str(error)
            log.warning("refused the claim %s: %s", ref.key, reason)
            raise Refusal(f"hami-plugin refuses the claim {ref.key}: {reason}") from None
        finally:
            metrics.ALLOCATIONS.labels(driver, outcome).inc()
            metrics.ALLOCATION_SECONDS.labels(driver).observe(clock.now() - began)
        log.info("prepared the claim %s on %s", ref.key, ", ".join(each.name for _, _, each in record.cdi_devices()))
        return [
            PreparedDevice(part.request, each.name, [f"{CDI_KIND}={name}", *part.vendor_cdi_ids], each.share_id)
            for name, part, each in record.cdi_devices()
        ]

    async def _prepare_patiently(self, driver: DraProfile, ref: ClaimRef, deadline: float) -> PreparedClaim:
        """Prepares a claim, and waits out what may pass, because the kubelet's next try comes a minute later."""
        while True:
            try:
                claim, users = await self._read(ref)
                break
            except ApiError as error:
                if clock.now() >= deadline or error.denied:
                    raise
                await asyncio.sleep(_API_RETRY_SECONDS)
        results = self._results(driver, claim)
        requests: dict[str, AllocationRequest] = {}

        def make_requests() -> list[AllocationRequest]:
            nonlocal requests
            requests = self._requests(driver, claim, results, users)
            return list(requests.values())

        def as_record(allocated: Allocated) -> PreparedClaim:
            by_booking = {booking(claim.uid, result.position): result for result in results}
            made = (parts.part_of(name, *pair, by_booking) for name, pair in zip(requests, allocated, strict=True))
            return PreparedClaim(claim.uid, claim.key, driver.name, driver.vendor, tuple(claim.pods), tuple(made))

        allocated = await allocate(
            self._core,
            driver.vendor,
            make_requests=make_requests,
            record=lambda allocated: self._records.save(as_record(allocated)),
            deadline=deadline,
            lock=self._alone,
        )
        return as_record(allocated)

    async def _read(self, ref: ClaimRef) -> tuple[ResourceClaim, list[User]]:
        raw = await self._cluster.api.call_unless_absent("GET", claim_path(ref.key))
        if raw is None or (claim := ResourceClaim.parse(raw)).uid != ref.uid:
            raise Refusal("it has been deleted; create the pod again")
        pods = [await self._pod(f"{claim.namespace}/{name}", uid) for uid, name in claim.pods.items()]
        return claim, users_by_claim(filter(None, pods)).get(claim.key, [])

    async def _pod(self, key: str, uid: str) -> Pod | None:
        """The kubelet can hear of a pod, and of its claims' names, before our watch does."""
        pod = self._cluster.pods.items.get(key)
        if pod is None or pod.uid != uid or not pod.claims or not all(use.claim for use in pod.claims):
            try:
                pod = await self._cluster.read_pod(key)
            except ApiError as error:
                if error.status != 404:
                    raise
                return None
        return pod if pod.uid == uid else None

    def _results(self, driver: DraProfile, claim: ResourceClaim) -> list[Result]:
        results = [each for each in claim.results if each.driver == driver.name]
        if not results or any(each.pool != self._cluster.node_name for each in results):
            raise Refusal(f"it is not allocated from {driver.name} on this node; leave the pod to the scheduler")
        for name in (claim.uid, *(each.request for each in results)):
            _require_file_name(name)
        return results

    def _requests(
        self, driver: DraProfile, claim: ResourceClaim, results: Sequence[Result], users: list[User]
    ) -> dict[str, AllocationRequest]:
        """Translates a claim into one request for each of its own, and one for containers that name it whole."""
        self._records.mend()
        name = record_name(claim.uid, driver.name)
        prepared = [each for each in self._records.all() if each.vendor == driver.vendor]
        for rival in self._core.ownership.rivals:
            if rival.vendor == driver.vendor and rival.problem and all(record.name != name for record in prepared):
                raise Refusal(rival.problem.message)
        if driver.vendor not in self._core.state.probed:
            raise TemporaryConflict(f"the first probe of {driver.vendor} is not done")
        if not (resource := driver.resource(list(self._core.state.resources.values()))):
            raise Refusal(f"this node offers no device of {driver.name}; run `hami-plugin doctor` on it")
        requests = {each.request: [r for r in results if r.request == each.request] for each in results}
        parts.check_mentions(claim.key, set(requests), users, [each for each in prepared if each.name != name])
        shares = parts.shares_of(driver, resource, claim.uid, results, self._core.ledger.allocations(driver.vendor))
        vendor = self._core.runners[driver.vendor].vendor

        def claim_for(request: str, members: Sequence[Result]) -> AllocationRequest:
            chosen = [shares[each.position] for each in members]
            made = parts.claim_of(driver, vendor, resource, chosen, parts.folder_name(claim.uid, request))
            return replace(made, users=tuple(use.container for _, use in users if use.request in ("", request)))

        claims = {request: claim_for(request, members) for request, members in requests.items()}
        if len(requests) > 1:
            try:
                claims[WHOLE_CLAIM] = claim_for(WHOLE_CLAIM, results)
            except Refusal:
                if any(not use.request for _, use in users):
                    raise
        for request, each in claims.items():
            driver.check_users(each.shares, [use for _, use in users if use.request in ("", request)])
        self._check_parameters(driver, claim, claims, users)
        return claims

    def _check_parameters(
        self, driver: DraProfile, claim: ResourceClaim, claims: Mapping[str, AllocationRequest], users: Sequence[User]
    ) -> None:
        devices = [device for each in claims.values() for device in each.devices]
        for name, parameters in claim.parameters:
            if name == driver.name and not driver.honours(parameters, devices):
                for pod, _ in users[:1]:
                    message = f"the parameters {excerpt(parameters.get('kind'))} of {claim.key} are not honoured"
                    self._cluster.events.on_pod(pod, "ConfigWarning", message)

    async def unprepare(self, driver: str, ref: ClaimRef) -> None:
        _require_file_name(ref.uid)
        async with self._alone():
            self._records.remove(record_name(ref.uid, driver))
        log.info("released the claim %s", ref.key)

    async def tidy(self) -> None:
        """Keeps the records true to the pods, without holding the lock over a request. Raises PluginError."""
        users = users_by_claim(self._cluster.pods.items.values())
        admitted = self._core.ledger.admitted_uids()
        async with self._alone():
            self._records.mend()
            for record in self._records.all():
                if joined := {pod.uid for pod, _ in users.get(record.key, ())}.difference(record.pod_uids):
                    present = joined | admitted.intersection(record.pod_uids)
                    self._records.save(replace(record, pod_uids=tuple(sorted(present))))
        for record in self._records.all() if self._cluster.pods.synced else ():
            if admitted.isdisjoint(record.pod_uids) and record.key not in users:
                await self._drop_unless_reserved(record)

    async def _drop_unless_reserved(self, record: PreparedClaim) -> None:
        """No kubelet will give it back, as after one has lost its own records."""
        raw = await self._cluster.api.call_unless_absent("GET", claim_path(record.key))
        claim = ResourceClaim.parse(raw) if raw else None
        is_here = claim and any(each.pool == self._cluster.node_name for each in claim.results)
        if claim and claim.uid == record.uid and claim.pods and is_here:
            return
        async with self._alone():
            if record in self._records.all():  # or it was prepared again meanwhile
                self._records.remove(record.name)
                log.info("dropped the claim %s, whose pods are gone", record.key)

    def overused(self) -> list[tuple[PreparedClaim, str]]:
        """The kubelet makes no call for a pod that joins a claim which is already prepared."""
        users = users_by_claim(self._cluster.pods.items.values())
        found = []
        for record in self._records.all():
            for part in record.parts if record.driver in self._drivers else ():
                using = [use for _, use in users_of(part, record, users.get(record.key, ()))]
                try:
                    self._drivers[record.driver].check_users(record.shares(part), using)
                except Refusal as refusal:
                    found.append((record, str(refusal)))
        return found


def _require_file_name(name: str) -> None:
    if not _FILE_NAME.fullmatch(name):
        raise Refusal(f"{excerpt(name)} is not a name that the API server gives out")
