"""Who holds what on this node. Nothing is stored: it is derived from the kubelet's and the API's records."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.view import Cluster
from hami_plugin.errors import Refusal
from hami_plugin.files import list_folder
from hami_plugin.kubelet.checkpoint import CheckpointReader, Entry
from hami_plugin.model import Census, Claim, Grain, Held, Hold, Offer, Share
from hami_plugin.pods import Container, Pod

Key = tuple[str, str, str]  # pod uid, container, resource


class Ledger:
    def __init__(self, stock: Stock, cluster: Cluster, checkpoint: CheckpointReader, kubelet_dir: Path) -> None:
        self._stock, self._pods, self._checkpoint = stock, cluster.pods, checkpoint
        self._pod_folders = kubelet_dir / "pods"
        self._granted: dict[Key, tuple[Share, ...]] = {}  # outranks annotations, which can be edited later
        self._refused: set[str] = set()  # uids
        self._known: dict[Key, tuple[object, Offer, Hold]] = {}
        self._census_holds: tuple[object, tuple[Hold, ...]] = None, ()
        self._gone: set[str] = set()  # uids in the checkpoint that the API is known to lack

    def record(self, claim: Claim) -> None:
        if claim.pod and claim.container:
            key = claim.pod.uid, claim.container.name, claim.offer.resource
            self._granted[key] = claim.shares
            self._known.pop(key, None)

    def record_refusal(self, pod: Pod) -> None:
        self._refused.add(pod.uid)

    def has_answered(self, pod: Pod, container: Container, resource: str) -> bool:
        return pod.uid in self._refused or self.has_granted(pod, container, resource)

    def admitted_uids(self) -> frozenset[str]:
        """The kubelet makes a pod's folder after admitting it, and keeps it until the containers are gone."""
        return frozenset(list_folder(self._pod_folders))

    def has_granted(self, pod: Pod, container: Container, resource: str) -> bool:
        return (pod.uid, container.name, resource) in self._granted

    def is_served(self, pod: Pod, container: Container, resource: str) -> bool:
        return self.has_granted(pod, container, resource) or (pod.uid, container.name, resource) in self._entries()

    def _entries(self) -> dict[Key, Entry]:
        checkpoint = self._checkpoint.read()
        return checkpoint.entries if checkpoint else {}

    async def refresh(self) -> None:
        recorded = {uid for uid, _, _ in self._entries()}
        await self._pods.refresh()
        self._gone = recorded - {pod.uid for pod in self._pods.items.values()}

    async def catch_up(self, since: float, until: float) -> bool:
        """Waits for news of the pods, and says whether all that happened before `since` is known."""
        recorded = {uid for uid, _, _ in self._entries()}
        asked_at = time.monotonic()
        await self._pods.news(until)
        if self._pods.listed_at >= asked_at:
            self._gone = recorded - {pod.uid for pod in self._pods.items.values()}
        return self._pods.listed_at >= since

    def _live_entries(self) -> Iterator[tuple[Entry, Pod | None]]:
        """The kubelet frees ids lazily. A uid that we do not know yet counts as live."""
        pods, entries = {pod.uid: pod for pod in self._pods.items.values()}, self._entries()
        self._gone = {uid for uid, _, _ in entries} & (self._gone | {pod.uid for pod in self._pods.deleted})
        for entry in entries.values():
            pod = pods.get(entry.pod_uid)
            if not pod.finished if pod else entry.pod_uid not in self._gone:
                yield entry, pod

    def has_strangers(self) -> bool:
        return any(pod is None for _, pod in self._live_entries())

    def kubelet_ids(self) -> dict[str, frozenset[str]]:
        ids: dict[str, set[str]] = {}
        for entry, _ in self._live_entries():
            ids.setdefault(entry.resource, set()).update(entry.ids)
        return {resource: frozenset(each) for resource, each in ids.items()}

    def held(self) -> Held:
        """Pods that are bound but not yet served count too: the scheduler has charged them."""
        tallied = {offer.resource for offer in self._stock.offers.values() if offer.grain is Grain.TALLY}
        ids = {each for resource, group in self.kubelet_ids().items() if resource not in tallied for each in group}
        for offer, pod, container in self._requests(self._stock.offers.values()):
            with contextlib.suppress(Refusal):
                ids.update(share.device for share in self._stock.segment(offer, pod, container).shares)
        return Held(frozenset(ids), self._pods.synced)

    def _requests(self, offers: Iterable[Offer]) -> Iterator[tuple[Offer, Pod, Container]]:
        scheduled = {offer.resource: offer for offer in offers if offer.scheduled}
        for pod in self._pods.items.values():
            for container in () if pod.finished else pod.containers:
                for resource, limit in container.limits.items():
                    if limit > 0 and resource in scheduled:
                        yield scheduled[resource], pod, container

    def holds(self, vendor: str | None = None) -> list[Hold]:
        offers = {
            offer.resource: offer
            for offer in self._stock.offers.values()
            if vendor in (None, offer.vendor) and offer.grain is not Grain.TALLY
        }
        entries, holds = self._entries(), []
        for offer, pod, container in self._requests(offers.values()):
            key = pod.uid, container.name, offer.resource
            if key in self._granted or key in entries or pod.phase == "Running":
                holds.append(self._hold(key, offer, pod, container, None))
        if not all(offer.scheduled for offer in offers.values()):
            for entry, owner in self._live_entries():
                if entry.resource in offers and not offers[entry.resource].scheduled:
                    spec = next((c for c in owner.containers if c.name == entry.container), None) if owner else None
                    holds.append(self._hold(entry[:3], offers[entry.resource], owner, spec, entry.ids))
        return holds

    def _hold(
        self, key: Key, offer: Offer, pod: Pod | None, container: Container | None, ids: tuple[str, ...] | None
    ) -> Hold:
        if (known := self._known.get(key)) and known[0] is pod and known[1] is offer:
            return known[2]
        shares: tuple[Share, ...] = ()
        with contextlib.suppress(Refusal):
            if ids is not None:
                shares = self._stock.chosen(offer, ids)
            elif key in self._granted:
                shares = self._granted[key]
            elif pod and container:
                segment = self._stock.segment(offer, pod, container)
                shares = tuple(replace(share, details={}) for share in segment.shares)  # should the next line refuse
                shares = self._stock.assigned(offer, segment, container.limits[offer.resource])
        hold = Hold(offer.vendor, offer.resource, key[0], key[1], shares, pod, container)
        self._known[key] = pod, offer, hold
        return hold

    def prune(self) -> None:
        live = {pod.uid for pod in self._pods.items.values() if not pod.finished}
        self._granted = {key: shares for key, shares in self._granted.items() if key[0] in live}
        self._refused &= live
        self._known = {key: known for key, known in self._known.items() if key[0] in live}

    def cached(self) -> Census | None:
        return None if self._pods.error or not self._pods.synced else self._census()

    async def fresh(self) -> Census:
        await self.refresh()
        return self._census()

    def _census(self) -> Census:
        pods, entries = self._pods.items.values(), self._entries()
        basis = list(pods), entries, self._stock.offers, len(self._granted)
        if basis != self._census_holds[0]:  # an idle node is asked at every poll
            self._census_holds = (
                basis,
                tuple(
                    replace(hold, response=entry.response)
                    if (entry := entries.get((hold.pod_uid, hold.container_name, hold.resource)))
                    else hold
                    for hold in self.holds()
                ),
            )
        lingering = self.admitted_uids() - {pod.uid for pod in pods}
        return Census(
            frozenset(pod.uid for pod in pods if not pod.finished), frozenset(lingering), self._census_holds[1]
        )
