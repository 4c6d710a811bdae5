"""Answers the kubelet's two calls for a claim.

Every prepare starts from the claim in the API server and the hardware as it is now. From its checks to its record it
holds the vendor's lock, so no two claims are judged against the same ledger.
"""

import asyncio
import functools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.errors import ApiError, Conflict, PluginError, Refusal, TemporaryConflict
from hami_plugin.frontends.dra import parts, sharing, upkeep
from hami_plugin.frontends.dra.allocations import User, users_by_claim
from hami_plugin.frontends.dra.pools import Pool, Pools
from hami_plugin.frontends.dra.records import (
    CDI_KIND,
    JOINED_BY,
    WHOLE_CLAIM,
    PreparedClaim,
    PreparedClaims,
    record_name,
)
from hami_plugin.kube.api import claim_path
from hami_plugin.kube.kubelet.dra_service import ClaimRef, PreparedDevice
from hami_plugin.model.allocation import AllocationRequest
from hami_plugin.model.claims import ResourceClaim, Result
from hami_plugin.model.pods import Pod
from hami_plugin.node.allocate import Allocated, allocate
from hami_plugin.node.checks import FaultyDevice
from hami_plugin.node.core import NodeCore
from hami_plugin.telemetry import metrics
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import DraProfile

log = logging.getLogger(__name__)
_API_RETRY_SECONDS = 1.0
_CONFLICT_REMEDY = "the pod starts when that changes; to have it placed elsewhere, create it again"
_FILE_NAME = re.compile(r"[a-z0-9-]{1,63}")


class Preparer:
    """Prepares and unprepares claims. A refusal ends no pod, because the kubelet asks again."""

    def __init__(self, core: NodeCore, drivers: Mapping[str, DraProfile], records: PreparedClaims) -> None:
        self._core = core
        self._cluster = core.cluster
        self._drivers = drivers
        self._records = records
        self.pools = Pools(core, records)
        self.has_refused = False  # since this was last cleared
        self._verdicts: dict[str, tuple[frozenset[str], str | None]] = {}  # by record: its pods, and what is wrong

    async def prepare(self, driver: str, ref: ClaimRef, deadline: float) -> Sequence[PreparedDevice]:
        began = clock.now()
        outcome = "refused"
        try:
            record = await self._prepare(self._drivers[driver], ref, deadline)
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
            PreparedDevice(part.requests, each.name, [f"{CDI_KIND}={name}", *part.vendor_cdi_ids], each.share_id)
            for name, part, each in record.cdi_devices()
        ]

    async def unprepare(self, driver: str, ref: ClaimRef) -> None:
        _require_file_name(ref.uid)
        async with self._records.lock(self._drivers[driver].vendor):
            self._records.remove(record_name(ref.uid, driver))
        log.info("released the claim %s", ref.key)

    async def misused(self, vendor: str) -> list[tuple[PreparedClaim, str]]:
        """Returns the vendor's claims that their present pods cannot share, each with the reason.

        The kubelet makes no call for a pod that joins a prepared claim, or after a driver reload, so such a claim is
        prepared again here. That renews its spec, with the values that must beat a new pod's own.
        """
        users = users_by_claim(self._cluster.pods.items.values())
        records = {each.name: each for each in self._records.all()}
        self._verdicts = {name: verdict for name, verdict in self._verdicts.items() if name in records}
        found = []
        for name, record in records.items():
            if record.vendor != vendor or record.driver not in self._drivers:
                continue
            pods = frozenset(pod.uid for pod, _ in users.get(record.key, ())).intersection(record.pod_uids)
            judged, reason = self._verdicts.get(name, (frozenset(sorted(pods)[:1]), None))
            needs_minors = name not in self._verdicts and any(each.minor is None for each in record.devices())
            if record.outdated or needs_minors or (pods != judged and (reason or not pods <= judged)):
                reason = await self._judge(record, pods) if pods else None
            found += [(record, reason)] if reason else []
        return found

    async def _judge(self, record: PreparedClaim, pods: frozenset[str]) -> str | None:
        """Prepares a stored claim again, and returns why that is refused. Trouble on the node puts the verdict off."""
        reason = None
        if record.vendor not in self._core.state.probed:
            return None
        try:
            await self._prepare(self._drivers[record.driver], ClaimRef(record.key, record.uid), clock.now(), record)
        except (Conflict, FaultyDevice):
            return None
        except Refusal as refusal:
            reason = str(refusal)
        self._verdicts[record.name] = pods, reason
        return reason

    async def _prepare(
        self, driver: DraProfile, ref: ClaimRef, deadline: float, stored: PreparedClaim | None = None
    ) -> PreparedClaim:
        """Prepares a claim, and waits out what may pass, because the kubelet's next try comes a minute later.

        With `stored`, it renews that record, and never brings back one that the kubelet has released meanwhile.
        """
        while True:
            try:
                claim, users = await self._read(ref, stored.pod_uids if stored else ())
                await self._review_namesakes(record_name(ref.uid, driver.name), users)
                break
            except ApiError as error:
                if clock.now() >= deadline or error.denied:
                    raise
                await asyncio.sleep(_API_RETRY_SECONDS)
        results = self._results(driver, claim)
        requests: dict[str, AllocationRequest] = {}
        pods = frozenset(pod.uid for pod, _ in users)

        def make_requests() -> list[AllocationRequest]:
            nonlocal requests
            if stored and stored not in self._records.all():
                raise Conflict("it has changed")
            requests = self._requests(driver, claim, results, users)
            return list(requests.values())

        def as_record(allocated: Allocated) -> PreparedClaim:
            made = parts.parts_of(claim.uid, dict(zip(requests, allocated, strict=True)), results, users)
            pod_uids = stored.pod_uids if stored else tuple(claim.pods)
            return PreparedClaim(claim.uid, claim.key, driver.name, driver.vendor, pod_uids, made)

        allocated = await allocate(
            self._core,
            driver.vendor,
            make_requests=make_requests,
            record=lambda allocated: self._records.save(as_record(allocated)),
            deadline=deadline,
            lock=functools.partial(self._records.lock, driver.vendor),
        )
        self._verdicts[record_name(claim.uid, driver.name)] = pods, None
        return as_record(allocated)

    async def _read(self, ref: ClaimRef, known_pods: Sequence[str]) -> tuple[ResourceClaim, list[User]]:
        raw = await self._cluster.api.call_unless_absent("GET", claim_path(ref.key))
        if raw is None or (claim := ResourceClaim.parse(raw)).uid != ref.uid:
            raise Refusal("it has been deleted; create the pod again")
        names = {pod.uid: pod.name for pod in self._cluster.pods.items.values() if pod.uid in known_pods}
        pods = [await self._pod(f"{claim.namespace}/{name}", uid) for uid, name in {**claim.pods, **names}.items()]
        return claim, users_by_claim(filter(None, pods)).get(claim.key, [])

    async def _pod(self, key: str, uid: str) -> Pod | None:
        """Returns a pod with its claims' names. The kubelet can hear of those before our watch does."""
        pod = self._cluster.pods.items.get(key)
        if pod is None or pod.uid != uid or not pod.claims or not all(use.claim for use in pod.claims):
            try:
                pod = await self._cluster.read_pod(key)
            except ApiError as error:
                if error.status != 404:
                    raise
                return None
        return pod if pod.uid == uid else None

    async def _review_namesakes(self, own_name: str, users: Sequence[User]) -> None:
        """Reviews the other stored claims that these pods seem to name, since one may be a deleted claim's leftover."""
        naming = users_by_claim(pod for pod, _ in users)
        for record in self._records.all():
            if record.name != own_name and record.key in naming:
                await upkeep.review(self._core, self._records, record, {pod.uid for pod, _ in naming[record.key]})

    def _results(self, driver: DraProfile, claim: ResourceClaim) -> list[Result]:
        results = [each for each in claim.results if each.driver == driver.name]
        if not results or any(each.pool != self._cluster.node_name for each in results):
            raise Refusal(
                f"it is not allocated from {driver.name} on this node; remove spec.nodeName, so that the "
                "scheduler allocates the claim"
            )
        for name in (claim.uid, *(each.request for each in results)):
            _require_file_name(name)
        return results

    def _pool(self, driver: DraProfile, is_new: bool) -> Pool:
        """Returns the driver's pool. Raises Refusal if this daemon cannot serve the claim from it now."""
        for rival in self._core.ownership.rivals:
            if rival.vendor == driver.vendor and rival.problem and is_new:
                raise Refusal(rival.problem.message)
        if driver.vendor not in self._core.state.probed:
            raise TemporaryConflict(f"the first probe of {driver.vendor} is not done")
        if not (pool := self.pools.of(driver)):
            error = Refusal if self._cluster.node else TemporaryConflict
            raise error(f"this node offers no device of {driver.name}; run `hami-plugin doctor` on it")
        return pool

    def _requests(
        self, driver: DraProfile, claim: ResourceClaim, results: Sequence[Result], users: list[User]
    ) -> dict[str, AllocationRequest]:
        """Makes an allocation request for each group of a claim's requests, and one for the claim as a whole."""
        self._records.mend(driver.vendor)
        others = {each.name: each for each in self._records.all() if each.vendor == driver.vendor}
        earlier = others.pop(record_name(claim.uid, driver.name), None)
        pool = self._pool(driver, is_new=earlier is None)
        names = [each.request for each in results]
        sharing.check_other_claims(names, users, list(others.values()))
        shares = parts.shares_of(pool, claim.uid, results, self._core.ledger.allocations(driver.vendor))
        vendor = self._core.runners[driver.vendor].vendor

        def request_for(group: str) -> AllocationRequest:
            members = [each for each in results if group == WHOLE_CLAIM or each.request in group.split(JOINED_BY)]
            chosen = [shares[each.position] for each in members]
            made = parts.request_of(pool, vendor, chosen, parts.folder_name(claim.uid, group))
            using = sharing.users_of_group(group, users)
            driver.check_users(made.shares, [use.container for _, use in using], bool(sharing.run_together(using)))
            return replace(made, users=tuple(use.container for _, use in using))

        # The kubelet keeps the first answer for as long as a pod uses the claim.
        groups = [part.request for part in earlier.parts] if earlier else sharing.group_requests(names, users)
        requests = {group: request_for(group) for group in groups if group != WHOLE_CLAIM}
        if len(requests) > 1:
            sharing.check_totals([group for group, each in requests.items() if each.is_partial], users)
            try:
                requests[WHOLE_CLAIM] = request_for(WHOLE_CLAIM)
            except Refusal:
                if any(not use.request for _, use in users):
                    raise
        self._check_parameters(driver, claim, requests, users)
        return requests

    def _check_parameters(
        self, driver: DraProfile, claim: ResourceClaim, requests: Mapping[str, AllocationRequest], users: Sequence[User]
    ) -> None:
        devices = [device for each in requests.values() for device in each.devices]
        for name, parameters in claim.parameters:
            if name in (driver.name, *driver.aliases) and not driver.honours(parameters, devices):
                for pod, _ in users[:1]:
                    message = f"the parameters {excerpt(parameters.get('kind'))} of {claim.key} are not honoured"
                    self._cluster.events.on_pod(pod, "ConfigWarning", message)


def _require_file_name(name: str) -> None:
    if not _FILE_NAME.fullmatch(name):
        raise Refusal(f"{excerpt(name)} is not a name that the API server gives out")
