"""Gathers the evidence for `matching`, and waits until it points at one container."""

import asyncio
import logging
import time

from hami_plugin.allocation import matching
from hami_plugin.allocation.ledger import Ledger
from hami_plugin.allocation.matching import Candidate, Evidence
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import ApiError, KubeletError, Refusal
from hami_plugin.kubelet.checkpoint import CheckpointReader
from hami_plugin.kubelet.pod_resources import PodResources

log = logging.getLogger(__name__)
_WATCH_LAG = 0.05
_PATIENCE_WITHOUT_LISTING = 1.5  # queued pods never drop out, so only a lagging status is worth waiting for


class Identifier:
    def __init__(self, cluster: Cluster, kubelet: PodResources, checkpoint: CheckpointReader, ledger: Ledger) -> None:
        self._cluster, self._kubelet, self._checkpoint, self._ledger = cluster, kubelet, checkpoint, ledger
        self._absent: set[str] = set()  # listed by the kubelet, and known to be missing from the API

    async def identify(self, resource: str, count: int, deadline: float, may_list: bool = True) -> Candidate:
        evidence = await self._gather(resource, count, may_list)
        pods, began = self._cluster.pods, time.monotonic()
        reread = not await self._mirror_covers(evidence)
        while True:
            limit, found = deadline, []
            try:
                if reread:
                    await pods.refresh()
                    self._absent = set(evidence.listing or ()) - set(pods.items)
                found = matching.candidates(pods.items.values(), evidence)
                if len(found) == 1 and (confirmed := found[0] if reread else await self._confirm(found[0], evidence)):
                    return confirmed
                if not found and reread and len(found := self._readmitted(evidence)) == 1:
                    return found[0]
                doubt = self._doubt(found, evidence)
                if evidence.listing is None:
                    limit = min(deadline, began + _PATIENCE_WITHOUT_LISTING)
            except ApiError as error:
                doubt = f"the pod cannot be identified, because {error}; create it again"
                await asyncio.sleep(0.2)
            if time.monotonic() > limit and reread:
                raise Refusal(doubt)
            reread = len(found) < 2 or time.monotonic() > limit or not await pods.changed(0.15)

    async def _gather(self, resource: str, count: int, may_list: bool) -> Evidence:
        asked = asyncio.create_task(self._kubelet.pods(resource)) if may_list else None
        await asyncio.sleep(0)  # lets the kubelet work while the checkpoint is parsed
        checkpoint, listing = self._checkpoint.read(force=True), None
        try:
            listing = await asked if asked else None
        except KubeletError as error:
            log.warning("pod resources cannot be asked, so only a lone waiting pod can be served: %s", error)
        if checkpoint is None:
            return Evidence(resource, count, listing, lambda p, c: self._ledger.has_granted(p, c, resource), False)
        return Evidence(resource, count, listing, lambda p, c: (p.uid, c.name, resource) in checkpoint.entries, True)

    async def _mirror_covers(self, evidence: Evidence) -> bool:
        pods = self._cluster.pods
        if evidence.listing is None or not pods.synced:
            return False
        until = time.monotonic() + _WATCH_LAG
        while evidence.listing.keys() - pods.items.keys() - self._absent - {pod.key for pod in pods.deleted}:
            if not await pods.changed(until - time.monotonic()):
                return False
        return True

    async def _confirm(self, candidate: Candidate, evidence: Evidence) -> Candidate | None:
        """The copy may be stale. If the API server is down it has to do, since it knew every listed pod."""
        try:
            pod = await self._cluster.read_pod(candidate.pod.key)
        except ApiError as error:
            return None if error.status == 404 else candidate
        # Judged again as a whole, since the watch may have caught up meanwhile.
        found = matching.candidates(self._cluster.pods.items.values(), evidence)
        return found[0] if len(found) == 1 and found[0].pod.uid == pod.uid else None

    def _readmitted(self, evidence: Evidence) -> list[Candidate]:
        deleted = [key for key in self._absent if evidence.listing and not evidence.listing[key]]
        found = matching.candidates(self._cluster.pods.items.values(), evidence, started=True)
        if not found or deleted or (evidence.listing is None and not evidence.authoritative):
            raise Refusal(f"no pod on this node is waiting for {evidence.resource}; it was probably deleted meanwhile")
        return found

    def _doubt(self, found: list[Candidate], evidence: Evidence) -> str:
        if any(each.pod.started for each in found):
            cause = "the kubelet has lost its device checkpoint"
        elif evidence.listing is None:
            cause = f"{self._kubelet.path} does not answer (check the daemon's --kubelet-dir)"
        else:
            cause = "the kubelet has not reported their status"
        names = ", ".join(each.pod.key for each in found[:5])
        return f"the call could be for any of {len(found)} pods ({names}), because {cause}; create the pod again"
