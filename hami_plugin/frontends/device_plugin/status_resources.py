"""Amounts with more ids than the kubelet can take, which go into the node's status instead."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from hami_plugin.host.state import StateDirectory
from hami_plugin.kube.kubelet.checkpoint import Checkpoint
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.model.list_size import MESSAGE_LIMIT, encoded_size
from hami_plugin.model.pods import Node, Pod
from hami_plugin.model.problems import Problem


def smallest_factor(resource: Resource) -> int:
    scale = next(scale for scale in range(1, 1 << 20) if encoded_size(resource, scale) <= MESSAGE_LIMIT)
    return scale * resource.memory_unit_mib


@dataclass(frozen=True)
class _Remembered:
    """The schema of status-resources.json and status-totals.json."""

    resources: tuple[str, ...] = ()


class StatusResources:
    """Routes resources through the status. One that went there once stays: the kubelet takes a change badly."""

    def __init__(self, state: StateDirectory) -> None:
        self._file = state.file("status-resources")
        self._totals_file = state.file("status-totals")
        self.total_names = set(self._totals_file.load_as(_Remembered, _Remembered()).resources)
        self.names = set(self._file.load_as(_Remembered, _Remembered()).resources)

    def takes(self, resource: Resource) -> bool:
        if resource.unit_kind is not UnitKind.TALLY:
            return False
        if encoded_size(resource) > MESSAGE_LIMIT:
            self.names.add(resource.name)
        if resource.name in self.names:
            self._file.save({"resources": sorted(self.names)})
        return resource.name in self.names

    def totals(self, resources: Iterable[Resource], pods: Iterable[Pod], node: Node | None) -> dict[str, int | None]:
        """Returns amounts that are only for show. The kubelet counts them anyway, so none falls below what pods ask."""
        wanted = {name: amount for resource in resources for name, amount in resource.totals.items()}
        containers = [container for pod in pods if not pod.finished for container in pod.containers] if wanted else []
        shown = self.total_names & node.capacity.keys() if node else self.total_names
        if (names := shown | wanted.keys()) != self.total_names:
            self.total_names = names
            self._totals_file.save({"resources": sorted(names)})
        asked = {name: sum(container.limits.get(name, 0) for container in containers) for name in wanted}
        return {name: max(wanted[name], asked[name]) if name in wanted else None for name in names}

    def forget(self) -> None:
        self._totals_file.save({})
        self.names.clear()
        self._file.save({})

    def obstacles(
        self, resources: list[Resource], checkpoint: Checkpoint | None, held: Collection[str]
    ) -> list[Problem]:
        return [problem for resource in resources if (problem := self._obstacle(resource, checkpoint, held))]

    def _obstacle(self, resource: Resource, checkpoint: Checkpoint | None, held: Collection[str]) -> Problem | None:
        """Returns a problem while the kubelet, which is slow to let go, still takes the name for a plugin's."""
        if resource.name in held:
            cause = (
                "while pods that got it from the earlier plugin remain, new pods fail; let them finish or delete them"
            )
        elif checkpoint and resource.name in checkpoint.resources:
            cause = "it overwrites the amount for up to 5 minutes after that plugin stopped; no action is needed"
        else:
            return None
        message = (
            f"{resource.name} is too large for the kubelet's list and is published in the node's status, but the "
            f"kubelet still takes it for a plugin's resource, so no new pod is placed here: {cause}. "
            f"(A {resource.unit_setting} of {smallest_factor(resource)} would fit the list, "
            "and changes the unit for every pod.)"
        )
        return Problem("ResourceNameInUse", message, resource.vendor, blocking=True)
