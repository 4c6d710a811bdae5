"""Who holds what on this node.

Invariant: nothing is stored here. Each front end derives its holds from its own records and the pods, and whatever
cannot be shown to have ended counts as held.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from hami_plugin.cluster.mirror import Mirror
from hami_plugin.files import list_folder
from hami_plugin.model import Census, Held, Hold, Offer
from hami_plugin.node.store import Store
from hami_plugin.pods import Pod


class HoldSource(Protocol):
    """A front end's account of its containers. `offers` is by resource."""

    def holds(self, offers: Mapping[str, Offer]) -> Iterable[Hold]:
        """The shares that live containers have been given."""

    def ids_in_use(self, offers: Mapping[str, Offer]) -> Iterable[str]:
        """The ids that must keep their meaning, those of pods that are placed but not yet served too."""


class Ledger:
    """The sum of the hold sources. It is also what vendors ask before they clean up."""

    def __init__(self, store: Store, pods: Mirror[Pod], kubelet_dir: Path) -> None:
        self._store = store
        self._pods = pods
        self._pod_folders = kubelet_dir / "pods"
        self.sources: list[HoldSource] = []

    def holds(self, vendor: str | None = None) -> list[Hold]:
        offers = {name: offer for name, offer in self._store.state.offers.items() if vendor in (None, offer.vendor)}
        return [hold for source in self.sources for hold in source.holds(offers)]

    def held(self, offers: Mapping[str, Offer]) -> Held:
        ids = frozenset(each for source in self.sources for each in source.ids_in_use(offers))
        return Held(ids, complete=self._pods.synced)

    def admitted_uids(self) -> frozenset[str]:
        """The kubelet makes a pod's folder after admitting it, and keeps it until the containers are gone."""
        return frozenset(list_folder(self._pod_folders))

    def cached(self) -> Census | None:
        return None if self._pods.error or not self._pods.synced else self._census()

    async def fresh(self) -> Census:
        await self._pods.refresh()
        return self._census()

    def _census(self) -> Census:
        pods = self._pods.items.values()
        live = frozenset(pod.uid for pod in pods if not pod.finished)
        lingering = self.admitted_uids() - {pod.uid for pod in pods}
        return Census(live, lingering, tuple(self.holds()))
