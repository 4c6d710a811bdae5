"""Releases the scheduler's node lock. It is never used to tell which pod a call is for."""

import asyncio
import contextlib
import logging
import time

from hami_plugin import metrics
from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import ApiError, ParseError
from hami_plugin.pods import Node, Pod
from hami_plugin.schedulers.handshake import parse_lock
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)
BIND_SECONDS = 8.0  # far longer than a scheduler takes between locking the node and binding the pod


class Locks:
    def __init__(self, stock: Stock, cluster: Cluster) -> None:
        self._stock, self._cluster = stock, cluster
        self._seen: dict[str, tuple[str, float]] = {}
        self._wake = asyncio.Event()
        cluster.nodes.listeners.append(self._wake.set)
        cluster.pods.listeners.append(self._wake.set)

    def look_again(self) -> None:
        """Which locks are ours to release depends on what is offered."""
        self._wake.set()

    def _keys(self, pod: Pod | None = None) -> set[str]:
        offers = [offer for offer in self._stock.scheduled() if pod is None or pod.requesting(offer.resource)]
        return {key for offer in offers if (key := self._stock.dialect.rows[offer.vendor].lock)}

    def _is_for(self, value: str | None, pod: Pod) -> bool:
        if value is None or "," not in value:
            return value is not None and self._stock.dialect.anonymous_lock
        return value.endswith(f",{pod.namespace},{pod.name}")

    async def release_for(self, pod: Pod) -> None:
        for key in self._keys(pod):
            node = self._cluster.node
            if node is None or not self._is_for(node.annotations.get(key), pod):
                node = await self._cluster.read_node()  # the watch may not have shown the lock yet
            if self._is_for(node.annotations.get(key), pod):
                await self._remove(node, key, "served")

    async def _remove(self, node: Node, key: str, cause: str) -> bool:
        """The version makes the write conditional, so a newer pod's lock is never removed."""
        value = node.annotations[key]
        for _ in range(5):
            try:
                metadata = {"resourceVersion": str(node.version), "annotations": {key: None}}
                await self._cluster.patch_node({"metadata": metadata})
                metrics.LOCK_RELEASES.add(cause)
                return True
            except ApiError as error:
                if error.status != 409:
                    raise
            if (node := await self._cluster.read_node()).annotations.get(key) != value:
                break
        return False

    async def run(self) -> None:
        """For the outcomes that no Allocate call sees: a rejection, a deleted pod, a crash in between."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), 1 if self._seen else None)
            await asyncio.sleep(0.1)  # most locks are gone by then
            self._wake.clear()
            node, now = self._cluster.node, time.monotonic()
            if node is None or self._cluster.trouble:
                continue
            values = {key: node.annotations[key] for key in self._keys() if key in node.annotations}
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
            waiting = any(not p.started and not p.finished and key in self._keys(p) for p in pods.items.values())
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
