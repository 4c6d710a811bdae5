"""The scheduler's node lock. It is never used to tell which pod a call is for."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime

from hami_plugin import clock
from hami_plugin.errors import ApiError, ParseError
from hami_plugin.frontends.device_plugin.rivals import PluginRivals
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Node, Pod
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.handshake import parse_lock
from hami_plugin.telemetry import metrics
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)
BIND_SECONDS = 8.0  # far longer than a scheduler takes between locking the node and binding the pod
HANDOVER_SECONDS = 8.0
_HANDOVER_MARK = ".0Z"  # schedulers read a fraction of a second, and write none


def _holder(value: str) -> str | None:
    """Returns the pod that the lock was taken for. Raises ParseError."""
    holder = parse_lock(value).holder
    return None if value.partition(",")[0].endswith(_HANDOVER_MARK) else holder


class Locks:
    """Frees the node for the next pod, and holds it shut while one daemon hands over to another."""

    def __init__(self, scheduler: Scheduler, rivals: PluginRivals, cluster: NodeClient) -> None:
        self._scheduler = scheduler
        self._rivals = rivals
        self._cluster = cluster
        self._seen: dict[tuple[str, str], float] = {}  # since when, by key and value
        self._wake = asyncio.Event()
        self._releasing: set[asyncio.Task[None]] = set()
        self._handing_over = False
        cluster.nodes.listeners.append(self._wake.set)
        cluster.pods.listeners.append(self._wake.set)

    def look_again(self) -> None:
        """Has the locks judged again, since which are ours to release depends on what is offered."""
        self._wake.set()

    def _keys(self, resources: Iterable[Resource], pod: Pod | None = None) -> set[str]:
        vendors = {resource.vendor for resource in resources if pod is None or pod.requesting(resource.name)}
        return {lock for vendor in vendors if (lock := self._scheduler.vendor_keys[vendor].lock)}

    def _is_for(self, value: str | None, pod: Pod) -> bool:
        if value is None or "," not in value:
            return value is not None and self._scheduler.anonymous_lock
        return value.endswith(f",{pod.namespace},{pod.name}")

    def release_for(self, pod: Pod) -> asyncio.Task[None]:
        """Starts releasing a pod's locks. The task goes on after the caller has stopped waiting."""
        task = asyncio.create_task(self._release_for(pod))
        self._releasing.add(task)
        task.add_done_callback(self._releasing.discard)
        return task

    async def _release_for(self, pod: Pod) -> None:
        try:
            for key in self._keys(self._rivals.uncontested(), pod):
                node = self._cluster.node
                if node and self._is_for(node.annotations.get(key), pod) and await self._remove(node, key, "served"):
                    continue
                node = await self._cluster.read_node()  # the watch may not have shown this lock yet
                if self._is_for(node.annotations.get(key), pod):
                    await self._remove(node, key, "served")
        except ApiError as error:
            log.warning("the node lock of %s is not released yet, and will be tried again: %s", pod.key, error)

    async def _remove(self, node: Node, key: str, cause: str) -> bool:
        """Removes the lock only if it still has the value that was seen, and so never a newer pod's."""
        removed = await self._cluster.swap_annotation(key, node.annotations[key], None)
        if removed:
            metrics.LOCK_RELEASES.labels(cause).inc()
        return removed

    @contextlib.asynccontextmanager
    async def holding_off_pods(self) -> AsyncIterator[None]:
        """Keeps the scheduler from binding, and lets the pods that are already bound get through admission."""
        value = self._handover_value()
        keys = self._keys(self._rivals.uncontested())
        self._handing_over = True
        try:
            try:
                async with asyncio.timeout(HANDOVER_SECONDS):
                    holders = {await self._take(key, value) for key in keys} - {None}
                    pods = self._cluster.pods
                    await pods.refresh()
                    while holders - {pod.key for pod in (*pods.items.values(), *pods.deleted)} or any(
                        map(self._is_waiting, pods.items.values())
                    ):
                        await pods.changed(1)
            except (ApiError, TimeoutError) as error:
                cause = str(error) or "pods were still being admitted when the wait ran out"
                log.warning("a pod that arrives during the handover may fail: %s", cause)
            yield
        finally:
            with contextlib.suppress(ApiError, TimeoutError):  # the daemon that stays clears it
                async with asyncio.timeout(3):
                    for key in keys:
                        await self._cluster.swap_annotation(key, value, None)

    def _handover_value(self) -> str:
        """Returns a lock value that names a pod that stays. HAMi's next bind drops any other lock."""
        stamp = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}{_HANDOVER_MARK}"
        running = [pod for pod in self._cluster.pods.items.values() if pod.started and not pod.finished]
        if self._scheduler.anonymous_lock or not running:
            return stamp
        pod = min(running, key=lambda pod: (pod.terminating, bool(pod.containers), pod.version))
        return f"{stamp},{pod.namespace},{pod.name}"

    async def _take(self, key: str, value: str) -> str | None:
        """Takes the lock from a pod that holds it, and returns that pod, which may not be bound yet.

        A busy scheduler wins every race for a free lock.
        """
        while True:
            old = self._cluster.node.annotations.get(key) if self._cluster.node else None
            holder = None
            with contextlib.suppress(ParseError):
                holder = _holder(old) if old else None
            if old and not holder:
                await self._cluster.nodes.changed(1)
            elif await self._cluster.swap_annotation(key, old, value):
                return holder

    def _is_waiting(self, pod: Pod) -> bool:
        asks = any(pod.requesting(resource.name) for resource in self._rivals.uncontested())
        return asks and not pod.started and not pod.finished

    async def run(self) -> None:
        """Releases the locks that no Allocate call ends: after a rejection, a deleted pod or a crash in between."""
        while True:
            await clock.wait(self._wake, 1 if self._seen else None)
            await asyncio.sleep(0.1)  # most locks are gone by then
            node = self._cluster.node
            if node is None or self._cluster.trouble or self._handing_over:
                continue
            keys = self._keys(self._rivals.scheduled())
            held = [(key, node.annotations[key]) for key in keys if key in node.annotations]
            self._seen = {lock: self._seen.get(lock, clock.now()) for lock in held}
            for (key, value), since in self._seen.items():
                try:
                    reason = await self._abandoned(value, clock.now() - since)
                    if reason and await self._remove(node, key, "stale"):
                        log.info("released the node lock %s, because %s", excerpt(value), reason)
                except ApiError as error:
                    log.debug("the node lock is looked at again in a second: %s", error)

    async def _abandoned(self, value: str, age: float) -> str | None:
        overdue = age > BIND_SECONDS
        pods = self._cluster.pods
        try:
            holder = _holder(value)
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
