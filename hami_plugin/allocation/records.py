"""Writes an allocation's outcome on the pod, and frees the node for the next one."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from hami_plugin.allocation.ledger import Ledger
from hami_plugin.allocation.locks import Locks
from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import ApiError
from hami_plugin.model import Grant, Offer
from hami_plugin.pods import Pod
from hami_plugin.schedulers.segments import Segment

log = logging.getLogger(__name__)
_BUDGET = 2.0


class Records:
    """A failure here never fails a pod: the grant is right either way, and the write is made up for later."""

    def __init__(self, stock: Stock, cluster: Cluster, ledger: Ledger, locks: Locks) -> None:
        self._stock, self._cluster, self._ledger, self._locks = stock, cluster, ledger, locks
        self._unwritten: dict[str, tuple[Pod, dict[str, str]]] = {}

    async def served(self, offer: Offer, pod: Pod, segment: Segment, grant: Grant) -> None:
        dialect = self._stock.dialect
        ours = [each for each in self._stock.scheduled() if pod.requesting(each.resource)]
        done = not dialect.others_pending(pod, ours) and all(
            self._ledger.is_served(pod, container, each.resource)
            for each in ours
            for container in pod.requesting(each.resource)
        )
        ending = dialect.ending(ours, success=True) if done else {}
        await self._write(pod, dialect.served(offer, pod, segment, grant) | ending, release=done)

    async def refused(self, offer: Offer, pod: Pod) -> None:
        await self._write(pod, self._stock.dialect.ending([offer], success=False), release=True)

    async def _write(self, pod: Pod, annotations: Mapping[str, str], release: bool) -> None:
        self._unwritten[pod.uid] = pod, {**self._unwritten.get(pod.uid, (pod, {}))[1], **annotations}
        try:
            async with asyncio.timeout(_BUDGET):
                await self._flush(pod.uid)
                if release:
                    await self._locks.release_for(pod)
        except (ApiError, TimeoutError) as error:
            log.warning("the outcome for %s is not recorded yet: %s", pod.key, str(error) or "the API server is slow")

    async def _flush(self, uid: str) -> None:
        pending = pod, annotations = self._unwritten[uid]
        try:
            if any(pod.annotations.get(key) != value for key, value in annotations.items()):
                await self._cluster.annotate_pod(pod, annotations)
        except ApiError as error:
            if error.status not in (404, 409, 422):  # gone, or replaced by a namesake
                raise
        if self._unwritten.get(uid) is pending:
            del self._unwritten[uid]

    async def catch_up(self) -> None:
        with contextlib.suppress(ApiError):
            for uid in list(self._unwritten):
                if uid in self._unwritten:
                    await self._flush(uid)
