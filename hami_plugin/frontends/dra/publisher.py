"""Keeps this node's ResourceSlices equal to what they should show.

Invariant: a slice counts as written only while the watch shows what the server answered to our last write of it. So
one that the kubelet deletes, or that someone edits, is written again, and the server's own defaults cause no write.
"""

import asyncio
import logging
import math
import zlib
from collections.abc import Callable, Mapping

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.frontends.dra.slices import ClusterFeatures
from hami_plugin.kube.api import SLICES, Api, claim_path
from hami_plugin.kube.client import NodeClient
from hami_plugin.kube.informer import Informer
from hami_plugin.model.claims import ResourceSlice
from hami_plugin.model.pods import Json, Node
from hami_plugin.text import integer

log = logging.getLogger(__name__)
PREFIX = "hami-plugin-"
_RELEARN_SECONDS = 600
_PAUSE = 0.2
_LONGEST_PAUSE = 5
_LAST_TO_NEED_PADDING = 1, 34
# By driver. No slices takes back ours; a driver that is absent is someone else's to write.
DesiredSlices = Mapping[str, list[list[Json]]]


def slice_name(node_name: str, driver: str, number: int) -> str:
    return f"{PREFIX}{node_name[:100].rstrip('.-')}-{zlib.crc32(node_name.encode()):08x}-{driver}-{number}"


async def discover_features(api: Api, node_name: str) -> ClusterFeatures:
    """Learns the API server's features from a dry run, since it drops unknown fields in silence. Raises ApiError."""
    device = {"name": "trial", "allowMultipleAllocations": True, "taints": [{"key": "trial", "effect": "NoSchedule"}]}
    pool = {"name": node_name, "resourceSliceCount": 1}
    spec = {"driver": "trial.hami-plugin.io", "nodeName": node_name, "pool": pool, "devices": [device]}
    try:
        answer = await api.call("POST", f"{SLICES}?dryRun=All", {"metadata": {"generateName": PREFIX}, "spec": spec})
    except ApiError as error:
        if error.status == 404:
            remedy = "DRA needs Kubernetes 1.34 or later; use another --scheduler"
            raise ApiError(f"the cluster does not serve resource.k8s.io/v1: {remedy}", 404) from None
        raise
    await api.call_unless_absent("GET", claim_path("default/hami-plugin-access-check"))  # a 403 comes before the 404
    version = await api.call("GET", "/version")
    release = tuple(integer(str(version.get(part)).rstrip("+")) or 0 for part in ("major", "minor"))
    kept = answer["spec"]["devices"][0]
    return ClusterFeatures("allowMultipleAllocations" in kept, "taints" in kept, release <= _LAST_TO_NEED_PADDING)


class SlicePublisher:
    """The only writer of slices."""

    def __init__(self, cluster: NodeClient, on_change: Callable[[], None]) -> None:
        self._cluster = cluster
        self._on_change = on_change
        self._informer = Informer(cluster.api, SLICES, f"spec.nodeName={cluster.node_name}", ResourceSlice.parse)
        self._wake = asyncio.Event()
        self._desired: DesiredSlices = {}
        self._written: dict[str, tuple[object, Json]] = {}  # by name: what was meant, and what the server made of it
        self._learnt_at = -math.inf
        self.features: ClusterFeatures | None = None
        self.trouble: str | None = "the API server has not been asked what it supports yet"
        self._informer.listeners.append(self._wake.set)
        cluster.nodes.listeners.append(self._wake.set)

    def start_watching(self) -> None:
        self._informer.start()

    def want(self, desired: DesiredSlices) -> None:
        if desired != self._desired:
            self._desired = desired
            self._wake.set()

    def shows(self, driver: str) -> bool:
        return driver in self._desired and not self._due(driver) and not self._surplus(driver)

    async def run(self) -> None:
        retries = clock.Backoff(2 * _PAUSE, _LONGEST_PAUSE)
        while True:
            before = self.trouble, self.features
            try:
                await self._sync()
                self.trouble = self._informer.error
            except ApiError as error:
                self.trouble = str(error)
                if self.trouble != before[0]:
                    log.warning("the slices cannot be written, and will be tried again: %s", error)
            if (self.trouble, self.features) != before:
                self._on_change()
            if not self.trouble:
                retries.reset()
            await asyncio.sleep(_PAUSE)  # so that a fight with another writer stays slow
            await clock.wait(self._wake, retries.next() if self.trouble else _RELEARN_SECONDS)

    async def _sync(self) -> None:
        if self._informer.error and self._informer.synced:
            self._learnt_at = -math.inf  # the server may come back with other gates
        elif clock.now() - self._learnt_at >= _RELEARN_SECONDS:
            before = self.features
            self.features = await discover_features(self._cluster.api, self._cluster.node_name)
            self._learnt_at = clock.now()
            if self.features != before:
                self._desired = {}  # it was made for other abilities
        if (node := self._cluster.node) and self._informer.synced:
            for driver in self._desired:
                await self._sync_driver(driver, node)

    def _names(self, driver: str) -> list[str]:
        return [slice_name(self._cluster.node_name, driver, n) for n in range(len(self._desired.get(driver, ())))]

    def _due(self, driver: str) -> dict[str, list[Json]]:
        slices = self._desired.get(driver, [])
        live = self._informer.items
        return {
            name: devices
            for name, devices in zip(self._names(driver), slices, strict=True)
            if name not in live or self._written.get(name) != ((devices, len(slices)), live[name].spec)
        }

    def _surplus(self, driver: str) -> list[ResourceSlice]:
        """Returns the slices to delete. Those of a driver that has left count only while we publish under its name."""
        names = self._names(driver)
        present = [each for each in self._informer.items.values() if each.driver == driver and each.name not in names]
        return [each for each in present if names or each.name.startswith(PREFIX)]

    async def _sync_driver(self, driver: str, node: Node) -> None:
        due = self._due(driver)
        surplus = self._surplus(driver)
        slices = dict(zip(self._names(driver), self._desired.get(driver, ()), strict=True))
        generation = max(
            (each.generation for each in self._informer.items.values() if each.driver == driver), default=1
        )
        if len(due) > 1:  # a scheduler must not see some old slices and some new ones as one pool
            generation += 1
            due = slices
        for each in surplus:
            await self._cluster.api.call_unless_absent("DELETE", f"{SLICES}/{each.name}")
        for name, devices in due.items():
            pool = {"name": node.name, "generation": generation, "resourceSliceCount": len(slices)}
            spec = {"driver": driver, "nodeName": node.name, "pool": pool, "devices": devices}
            written = await self._put(name, spec, node)
            self._written[name] = (devices, len(slices)), written.spec

    async def _put(self, name: str, spec: Json, node: Node) -> ResourceSlice:
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
        body = {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}
        api = self._cluster.api
        answer = await api.call_unless_absent("PUT", f"{SLICES}/{name}", body) or await api.call("POST", SLICES, body)
        return self._informer.put(answer)
