"""Keeps the Node equal to what it should show, comparing with the live object and never with a memory."""

import asyncio
import contextlib
import logging
import random
import time
from datetime import UTC, datetime

from hami_plugin.cluster.api import STRATEGIC_PATCH
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import ApiError
from hami_plugin.pods import Json, Node
from hami_plugin.schedulers import handshake
from hami_plugin.schedulers.dialect import Advert

log = logging.getLogger(__name__)
# The scheduler asks again after each answer, so answering at once would never end. It waits for 60 s.
ANSWER_SECONDS = (22.0, 28.0)
_RECHECK_SECONDS = 30  # a watch that has silently died must not make us miss a request
_PAUSE = 0.5


class Publisher:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._advert = Advert()
        self._answer_at: float | None = 0  # a request found at start may be old already
        self._syncing = asyncio.Lock()
        self._wake = asyncio.Event()
        self.trouble: str | None = None
        cluster.nodes.listeners.append(self._wake.set)

    def want(self, advert: Advert) -> bool:
        changed, self._advert = advert != self._advert, advert
        if changed:
            self._wake.set()
        return changed

    @property
    def wants_anything(self) -> bool:
        return self._advert != Advert()

    @property
    def in_step(self) -> bool:
        node = self._cluster.node
        return self.wants_anything and self._advert.annotations.items() <= (node.annotations if node else {}).items()

    async def run(self) -> None:
        delay = _PAUSE
        while True:
            due = _RECHECK_SECONDS + self._cluster.nodes.heard if self._advert.handshakes else float("inf")
            wait = delay if self.trouble else min(self._answer_at or due, due) - time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), min(60, max(wait, _PAUSE)))
            self._wake.clear()
            if await self.sync() or self.trouble:
                await asyncio.sleep(_PAUSE)  # so that a fight with another writer stays slow
            delay = min(3, delay * 2) if self.trouble else _PAUSE

    async def sync(self) -> bool:
        """One pass; says whether it wrote."""
        async with self._syncing:
            node = self._cluster.node
            if node is None:
                return False
            try:
                if self._advert.handshakes and time.monotonic() - self._cluster.nodes.heard >= _RECHECK_SECONDS:
                    node = await self._cluster.read_node()
                patch, status = self._node_patch(node), self._status_patch(node)
                if patch:
                    await self._cluster.patch_node(patch)
                    if self._advert.handshakes & patch["metadata"]["annotations"].keys():
                        self._answer_at = None
                if status:
                    await self._cluster.patch_node({"status": status}, "/status", STRATEGIC_PATCH)
            except ApiError as error:
                if not self.trouble and error.status != 409:
                    log.warning("the Node cannot be updated, and will be tried again: %s", error)
                self.trouble = str(error)
                return False
            self.trouble = None
            return bool(patch or status)

    def _node_patch(self, node: Node) -> Json:
        advert = self._advert
        changes = {key: value for key, value in advert.annotations.items() if node.annotations.get(key) != value}
        values = [node.annotations.get(key, "") for key in advert.handshakes]
        if not any(map(handshake.is_request, values)):
            self._answer_at = None if values else self._answer_at
        elif self._answer_at is None:
            self._answer_at = time.monotonic() + random.uniform(*ANSWER_SECONDS)
        due = self._answer_at is not None and time.monotonic() >= self._answer_at
        if changes or due or not all(handshake.is_answer(v) or handshake.is_request(v) for v in values):
            changes |= dict.fromkeys(advert.handshakes, handshake.answer(datetime.now(UTC)))

        present = {taint.get("key") for taint in node.taints}
        if all((key in present) == wanted for key, wanted in advert.taints.items()):
            return {"metadata": {"annotations": changes}} if changes else {}
        taints = [taint for taint in node.taints if taint.get("key") not in advert.taints]
        taints += [{"key": key, "effect": "NoSchedule"} for key, wanted in advert.taints.items() if wanted]
        # The list is replaced whole, so the write must not cross someone else's.
        return {"metadata": {"annotations": changes, "resourceVersion": str(node.version)}, "spec": {"taints": taints}}

    def _status_patch(self, node: Node) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        raised = {"status": "True", "reason": "DeviceUnhealthy", "lastHeartbeatTime": now, "lastTransitionTime": now}
        conditions = [
            {"type": name, **({**raised, "message": message} if message else {"$patch": "delete"})}
            for name, message in self._advert.conditions.items()
            if node.conditions.get(name) != message
        ]
        capacity = {name: str(n) for name, n in self._advert.capacity.items() if node.capacity.get(name) != n}
        return {key: value for key, value in (("conditions", conditions), ("capacity", capacity)) if value}
