"""Which containers have which shares on this node.

Invariant: nothing is stored here. Each front end derives its allocations from its own records and the pods, and
whatever cannot be shown to have ended counts as allocated.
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
    """A front end's account of its containers. `resources` is by name."""

    def allocations(self, resources: Mapping[str, Resource]) -> Iterable[Allocation]:
        """Returns the shares that live containers have been given."""

    def ids_in_use(self, resources: Mapping[str, Resource]) -> Iterable[str]:
        """Returns the ids that must keep their meaning, including those of pods that are placed but not yet served."""


class Ledger:
    """Joins the front ends' allocations. Vendors also ask it about the pods before they clean up."""

    def __init__(self, store: Store, pods: Informer[Pod], kubelet_dir: Path) -> None:
        self._store = store
        self._pods = pods
        self._pod_folders = kubelet_dir / "pods"
        self.sources: list[AllocationSource] = []

    def allocations(self, vendor: str | None = None) -> list[Allocation]:
        known = self._store.state.resources
        resources = {name: resource for name, resource in known.items() if vendor in (None, resource.vendor)}
        return [allocation for source in self.sources for allocation in source.allocations(resources)]

    def ids_in_use(self, resources: Mapping[str, Resource]) -> IdsInUse:
        ids = frozenset(name for source in self.sources for name in source.ids_in_use(resources))
        return IdsInUse(ids, complete=self._pods.synced)

    def admitted_uids(self) -> frozenset[str]:
        """Returns the pods that have a kubelet folder, which lasts from admission until the containers are gone."""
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
