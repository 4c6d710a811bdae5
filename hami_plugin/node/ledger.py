"""Who holds what on this node.

Invariant: nothing is stored here. Each front end derives its holds from its own records and the pods, and whatever
cannot be shown to have ended counts as held.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from hami_plugin.host.files import list_folder
from hami_plugin.kube.informer import Informer
from hami_plugin.model.allocation import Allocation, IdsInUse, PodSnapshot
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Pod
from hami_plugin.node.store import Store


class AllocationSource(Protocol):
    """A front end's account of its containers. `offers` is by resource."""

    def allocations(self, resources: Mapping[str, Resource]) -> Iterable[Allocation]:
        """The shares that live containers have been given."""

    def ids_in_use(self, resources: Mapping[str, Resource]) -> Iterable[str]:
        """The ids that must keep their meaning, those of pods that are placed but not yet served too."""


class Ledger:
    """The sum of the hold sources. It is also what vendors ask before they clean up."""

    def __init__(self, store: Store, pods: Informer[Pod], kubelet_dir: Path) -> None:
        self._store = store
        self._pods = pods
        self._pod_folders = kubelet_dir / "pods"
        self.sources: list[AllocationSource] = []

    def allocations(self, vendor: str | None = None) -> list[Allocation]:
        resources = {
            name: resource
            for name, resource in self._store.state.resources.items()
            if vendor in (None, resource.vendor)
        }
        return [allocation for source in self.sources for allocation in source.allocations(resources)]

    def ids_in_use(self, resources: Mapping[str, Resource]) -> IdsInUse:
        ids = frozenset(each for source in self.sources for each in source.ids_in_use(resources))
        return IdsInUse(ids, complete=self._pods.synced)

    def admitted_uids(self) -> frozenset[str]:
        """The kubelet makes a pod's folder after admitting it, and keeps it until the containers are gone."""
        return frozenset(list_folder(self._pod_folders))

    def cached(self) -> PodSnapshot | None:
        return None if self._pods.error or not self._pods.synced else self._snapshot()

    async def fresh(self) -> PodSnapshot:
        await self._pods.refresh()
        return self._snapshot()

    def _snapshot(self) -> PodSnapshot:
        pods = self._pods.items.values()
        live = frozenset(pod.uid for pod in pods if not pod.finished)
        lingering = self.admitted_uids() - {pod.uid for pod in pods}
        return PodSnapshot(live, lingering, tuple(self.allocations()))
