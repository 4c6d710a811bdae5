"""Releases the scheduler's node lock. It is never used to tell which pod a call is for."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime

from hami_plugin import metrics
from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import ApiError, ParseError
from hami_plugin.model import Offer
from hami_plugin.pods import Node, Pod
from hami_plugin.schedulers.handshake import parse_lock
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)
BIND_SECONDS = 8.0  # far longer than a scheduler takes between locking the node and binding the pod
HANDOVER_SECONDS = 8.0


class Locks:
    def __init__(self, stock: Stock, cluster: Cluster) -> None:
        self._stock, self._cluster = stock, cluster
        self._seen: dict[str, tuple[str, float]] = {}
        self._wake = asyncio.Event()
        self._releasing: set[asyncio.Task[None]] = set()
        self._handing_over = False
        cluster.nodes.listeners.append(self._wake.set)
        cluster.pods.listeners.append(self._wake.set)

    def look_again(self) -> None:
        """Which locks are ours to release depends on what is offered."""
        self._wake.set()

    def _keys(self, offers: Iterable[Offer], pod: Pod | None = None) -> set[str]:
        rows = [self._stock.dialect.rows[o.vendor] for o in offers if pod is None or pod.requesting(o.resource)]
        return {row.lock for row in rows if row.lock}

    def _is_for(self, value: str | None, pod: Pod) -> bool:
        if value is None or "," not in value:
            return value is not None and self._stock.dialect.anonymous_lock
        return value.endswith(f",{pod.namespace},{pod.name}")

    def release_for(self, pod: Pod) -> asyncio.Task[None]:
        """Goes on after the caller has stopped waiting."""
        task = asyncio.create_task(self._release_for(pod))
        self._releasing.add(task)
        task.add_done_callback(self._releasing.discard)
        return task

    async def _release_for(self, pod: Pod) -> None:
        try:
            for key in self._keys(self._stock.uncontested(), pod):
                node = self._cluster.node
                if node and self._is_for(node.annotations.get(key), pod) and await self._remove(node, key, "served"):
                    continue
                node = await self._cluster.read_node()  # the watch may not have shown this lock yet
                if self._is_for(node.annotations.get(key), pod):
                    await self._remove(node, key, "served")
        except ApiError as error:
            log.warning("the node lock of %s is not released yet, and will be tried again: %s", pod.key, error)

    async def _remove(self, node: Node, key: str, cause: str) -> bool:
        """Only the value that was seen is removed, never a newer pod's lock."""
        removed = await self._cluster.swap_annotation(key, node.annotations[key], None)
        if removed:
            metrics.LOCK_RELEASES.add(cause)
        return removed

    @contextlib.asynccontextmanager
    async def holding_off_pods(self) -> AsyncIterator[None]:
        """Keeps the scheduler from binding, and lets the pods that are already bound get through admission.

        A lock that names no pod is one that schedulers respect, and that a daemon clears should this one die.
        """
        value = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        keys = self._keys(self._stock.uncontested())
        self._handing_over = True
        try:
            try:
                async with asyncio.timeout(HANDOVER_SECONDS):
                    for key in keys:
                        await self._take(key, value)
                    await self._cluster.pods.refresh()
                    while any(map(self._is_waiting, self._cluster.pods.items.values())):
                        await self._cluster.pods.changed(1)
            except (ApiError, TimeoutError) as error:
                cause = str(error) or "the node did not come to rest"
                log.warning("a pod that arrives during the handover may fail: %s", cause)
            yield
        finally:
            with contextlib.suppress(ApiError, TimeoutError):  # the daemon that stays clears it
                async with asyncio.timeout(3):
                    for key in keys:
                        await self._cluster.swap_annotation(key, value, None)

    async def _take(self, key: str, value: str) -> None:
        while not await self._cluster.swap_annotation(key, None, value):
            while (node := self._cluster.node) and key in node.annotations:
                await self._cluster.nodes.changed(1)

    def _is_waiting(self, pod: Pod) -> bool:
        return not pod.started and not pod.finished and any(map(pod.requesting, self._stock.offers))

    async def run(self) -> None:
        """For the outcomes that no Allocate call sees: a rejection, a deleted pod, a crash in between."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), 1 if self._seen else None)
            await asyncio.sleep(0.1)  # most locks are gone by then
            self._wake.clear()
            node, now = self._cluster.node, time.monotonic()
            if node is None or self._cluster.trouble or self._handing_over:
                continue
            keys = self._keys(self._stock.scheduled())
            values = {key: node.annotations[key] for key in keys if key in node.annotations}
            self._seen = {k: self._seen[k] if self._seen.get(k, ("",))[0] == v else (v, now) for k, v in values.items()}
            for key, (value, since) in self._seen.items():
                with contextlib.suppress(ApiError):
                    if (reason := await self._abandoned(key, value, now - since)) and await self._remove(
                        node, key, "stale"
                    ):
                        log.info("released the node lock %s, because %s", excerpt(value), reason)

    async def _abandoned(self, key: str, value: str, age: float) -> str | None:
        overdue, pods = age > BIND_SECONDS, self._cluster.pods
        try:
            holder = parse_lock(value).holder
        except ParseError:
            return "it is malformed and would never expire" if overdue else None
        if holder is None:
            waiting = any(map(self._is_waiting, pods.items.values()))
            return "no pod is waiting for devices" if overdue and not waiting else None
        known = pods.items.get(holder)
        if not overdue and not (known.started or known.finished if known else age > 1):
            return None
        try:
            pod = await self._cluster.read_pod(holder)  # the copy may be of an earlier pod by that name
        except ApiError as error:
            if error.status not in (400, 404):
                raise
            return "its pod is gone"
        if pod.node != self._cluster.node_name:
            return "its pod was not bound to this node" if overdue else None
        return "the kubelet has dealt with its pod" if pod.started or pod.finished else None
