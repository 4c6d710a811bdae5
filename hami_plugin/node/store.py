"""The node's state, and its one owner."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from hami_plugin.model.devices import Device, Inventory, Resource
from hami_plugin.model.faults import Fault, Remedy


def withdrawn(resource: Resource) -> Resource:
    """Returns the resource with its devices unusable. Schedulers would keep their old view of an empty list."""
    fault = Fault("it is no longer offered", Remedy.NONE, from_device=False)
    devices = tuple(replace(device, shares=0, fault=fault) for device in resource.devices)
    return replace(resource, devices=devices, tallies=(0,) * len(resource.tallies))


def with_cordons(found: Inventory, ids: frozenset[str]) -> Inventory:
    """Marks the cordoned devices. A card's cordon closes its fixed partitions too."""

    def marked(device: Device) -> Device:
        return replace(
            device, cordoned=device.cordoned or not ids.isdisjoint((device.id, device.parent, *device.aliases))
        )

    if not ids:
        return found
    resources = tuple(replace(resource, devices=tuple(map(marked, resource.devices))) for resource in found.resources)
    return replace(found, devices=tuple(map(marked, found.devices)), resources=resources)


@dataclass(frozen=True)
class NodeState:
    """What the node has at one moment. Every view of the node is derived from one of these."""

    inventories: Mapping[str, Inventory] = field(default_factory=dict)  # by vendor
    resources: Mapping[str, Resource] = field(default_factory=dict)  # by resource; one that has ended stays, withdrawn
    probed: frozenset[str] = frozenset()  # vendors whose hardware has been asked, rather than remembered
    withheld: frozenset[str] = frozenset()  # vendors whose first devices are still being prepared
    informed: bool = False  # the node's labels and the ids that pods hold have been taken into account

    @property
    def devices(self) -> list[Device]:
        return [device for found in self.inventories.values() for device in found.devices]

    def resources_of(self, vendor: str) -> list[Resource]:
        return [resource for resource in self.resources.values() if resource.vendor == vendor]

    def with_inventories(self, found: Iterable[Inventory]) -> "NodeState":
        inventories = {**self.inventories, **{inventory.vendor: inventory for inventory in found}}
        current = {resource.name: resource for inventory in inventories.values() for resource in inventory.resources}
        resources = {name: withdrawn(old) for name, old in self.resources.items() if name not in current} | current
        # Unchanged resources keep their identity, which is what caches go by.
        resources |= {name: old for name, old in self.resources.items() if resources[name] == old}
        return replace(self, inventories=inventories, resources=resources)


class Store:
    """Holds the current state, and tells its listeners of each change."""

    def __init__(self) -> None:
        self.state = NodeState()
        self.listeners: list[Callable[[], None]] = []

    def swap(self, state: NodeState) -> None:
        changed = state != self.state
        self.state = state  # also when equal, since figures of use do not count as a change
        if changed:
            for listener in self.listeners:
                listener()
