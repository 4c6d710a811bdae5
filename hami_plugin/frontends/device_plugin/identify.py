"""Gathers the evidence for `matching`, and waits until it points at one container.

Invariant: the pod that is returned was read from the API server after the call began, or the kubelet's records tie its
uid to the listed name. The one exception is a live watch while every request fails; see `_vouched_for`.
"""

import asyncio
import contextlib
import functools
import logging
from dataclasses import dataclass

from hami_plugin import clock
from hami_plugin.errors import ApiError, KubeletError, Refusal
from hami_plugin.frontends.device_plugin import matching
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.matching import Candidate, Evidence
from hami_plugin.kube.client import NodeClient
from hami_plugin.kube.kubelet.checkpoint import CheckpointReader
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.model.pods import Container, Pod
from hami_plugin.node.ledger import Ledger

log = logging.getLogger(__name__)
_MOST_SINGLE_READS = 4  # beyond that one list is cheaper
_SINGLE_READ_SECONDS = 1.0
_PATIENCE_WITHOUT_LISTING = 1.5  # queued pods never drop out, so only a lagging status is worth waiting for
WATCH_QUIET_SECONDS = 3.0  # a pod is admitted as it arrives, so a watch that was quiet for longer has missed it


class Unidentified(Refusal):
    """The API server did not say in time which pod has the name that the kubelet is admitting."""


@dataclass(eq=False)
class Identifier:
    """Names the container that the kubelet's nameless call is for."""

    cluster: NodeClient
    kubelet: PodResources
    checkpoint: CheckpointReader
    ledger: Ledger
    allocations: CheckpointAllocations

    def __post_init__(self) -> None:
        self._pods = self.cluster.pods
        self._absent: set[str] = set()  # listed by the kubelet, and missing from the last list of the API's

    async def identify(
        self, resource: str, count: int, deadline: float, may_list: bool = True, trust_watch: bool = True
    ) -> Candidate:
        began = clock.now()
        evidence = await self._gather(resource, count, may_list)
        if found := await self._read_open_names(evidence):
            return found
        while True:
            limit = deadline
            if self._pods.listed_at >= began:
                remaining = self._judge_fresh_copy(evidence)
                if len(remaining) == 1:
                    return remaining[0]
                if evidence.listing is None:
                    limit = min(deadline, began + _PATIENCE_WITHOUT_LISTING)
                if clock.now() >= limit:
                    raise Refusal(self._doubt(remaining, evidence))
            elif trust_watch and (found := self._vouched_for(evidence, began, clock.now() >= deadline)):
                return found
            elif clock.now() >= deadline:
                cause = self._pods.list_error or self._pods.error or "the API server is too slow"
                raise Unidentified(f"the API server did not confirm which pod it is ({cause})")
            await self._pods.news(limit)

    async def _gather(self, resource: str, count: int, may_list: bool) -> Evidence:
        held = None
        try:
            held = await self.kubelet.pods() if may_list else None
        except KubeletError as error:
            log.warning("pod resources cannot be asked, so only a lone waiting pod can be served: %s", error)
        listing = None
        if held is not None:
            listing = {name: {container for container, of in pairs if of == resource} for name, pairs in held.items()}
        checkpoint = self.checkpoint.read(force=True)

        def recorded(pod: Pod, container: Container) -> bool:
            if checkpoint is None:
                return self.allocations.has_allocated(pod, container, resource)
            return (pod.uid, container.name, resource) in checkpoint.entries

        admitted = self.ledger.admitted_uids()
        return Evidence(resource, count, listing, recorded, checkpoint is not None, admitted, held or {})

    async def _read_open_names(self, evidence: Evidence) -> Candidate | None:
        """Reads the few pods that the call may be for. This settles the usual case in one round trip."""
        names = matching.open_names(self._pods.items, evidence)
        if not self._pods.synced or len(names) > _MOST_SINGLE_READS:
            return None
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_SINGLE_READ_SECONDS):
                pods = await asyncio.gather(*map(self._read_if_here, names))
            found = matching.candidates(filter(None, pods), evidence)
            return found[0] if len(found) == 1 else None
        return None

    async def _read_if_here(self, name: str) -> Pod | None:
        try:
            pod = await self.cluster.read_pod(name)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        return pod if pod.node == self.cluster.node_name else None

    def _judge_fresh_copy(self, evidence: Evidence) -> list[Candidate]:
        self._absent = set(evidence.listing or ()) - set(self._pods.items)
        if found := matching.candidates(self._pods.items.values(), evidence):
            return found
        unknown = sorted(name for name in self._absent if evidence.listing and not evidence.listing[name])
        readmitted = matching.candidates(self._pods.items.values(), evidence, started=True)
        if readmitted and not unknown and (evidence.listing is not None or evidence.authoritative):
            return readmitted
        raise Refusal(self._why_nobody(unknown, evidence))

    def _why_nobody(self, unknown: list[str], evidence: Evidence) -> str:
        # The kubelet appends the node's name to a static pod's, and makes its mirror pod only after admitting it.
        deleted = {pod.key for pod in self._pods.deleted}
        if static := [name for name in unknown if name.endswith(f"-{self.cluster.node_name}") and name not in deleted]:
            return (
                f"{static[0]} is a static pod, which no scheduler assigns devices to; "
                "create it through the API server, or run this node with --scheduler none"
            )
        return f"no pod on this node is waiting for {evidence.resource}; it was probably deleted meanwhile"

    def _vouched_for(self, evidence: Evidence, began: float, out_of_time: bool) -> Candidate | None:
        """Returns the cache's lone candidate, for use while no request gets through.

        A watch does not say how far behind it is. So it gets all the time there is to bring a namesake, unless the
        kubelet's own records settle the uid.
        """
        found = matching.candidates(self._pods.items.values(), evidence)
        explained = self._pods.items.keys() | self._absent | {pod.key for pod in self._pods.deleted}
        if len(found) != 1 or not explained.issuperset(evidence.listing or ()):
            return None
        answered = functools.partial(self.allocations.has_answered, resource=evidence.resource)
        if matching.looks_replaced(found[0], evidence, answered):
            return None
        watch_is_live = not self._pods.error and self._pods.watched_at >= began - WATCH_QUIET_SECONDS
        settled = matching.is_the_listed_one(found[0].pod, evidence) or (out_of_time and watch_is_live)
        return found[0] if settled else None

    def _doubt(self, found: list[Candidate], evidence: Evidence) -> str:
        if any(candidate.pod.started for candidate in found):
            cause = "the kubelet has lost its device checkpoint"
        elif evidence.listing is None:
            cause = f"{self.kubelet.path} does not answer (check the daemon's --kubelet-dir)"
        else:
            cause = "the kubelet has not reported their status"
        names = ", ".join(candidate.pod.key for candidate in found[:5])
        return (
            f"the kubelet's request could be for any of {len(found)} pods ({names}), because {cause}; create the "
            "pod again"
        )
