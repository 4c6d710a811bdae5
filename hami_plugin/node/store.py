"""The node's state, and its one owner."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from hami_plugin.model import Device, Inventory, Offer


def withdrawn(offer: Offer) -> Offer:
    """Schedulers keep their old view when a list is empty or missing, so the devices stay, unusable."""
    devices = tuple(replace(device, shares=0, fault="it is no longer offered") for device in offer.devices)
    return replace(offer, devices=devices, tallies=(0,) * len(offer.tallies))


def with_cordons(found: Inventory, ids: frozenset[str]) -> Inventory:
    """A card's cordon closes its fixed partitions too."""

    def marked(devices: Iterable[Device]) -> tuple[Device, ...]:
        return tuple(replace(d, cordoned=not ids.isdisjoint((d.id, d.parent, *d.aliases))) for d in devices)

    if not ids:
        return found
    offers = tuple(replace(offer, devices=marked(offer.devices)) for offer in found.offers)
    return replace(found, devices=marked(found.devices), offers=offers)


@dataclass(frozen=True)
class NodeState:
    """What the node has at one moment. Every view of the node is derived from one of these."""

    inventories: Mapping[str, Inventory] = field(default_factory=dict)  # by vendor
    offers: Mapping[str, Offer] = field(default_factory=dict)  # by resource; one that has ended stays, withdrawn
    probed: frozenset[str] = frozenset()  # vendors whose hardware has been asked, rather than remembered
    withheld: frozenset[str] = frozenset()  # vendors whose first devices are still being prepared
    informed: bool = False  # the node's labels and the ids that pods hold have been taken into account

    @property
    def devices(self) -> list[Device]:
        return [device for found in self.inventories.values() for device in found.devices]

    def with_inventories(self, found: Iterable[Inventory]) -> "NodeState":
        inventories = {**self.inventories, **{each.vendor: each for each in found}}
        current = {offer.resource: offer for each in inventories.values() for offer in each.offers}
        ended = {resource: withdrawn(offer) for resource, offer in self.offers.items() if resource not in current}
        # Unchanged offers keep their identity, which is what caches go by.
        offers = {name: self.offers[name] if self.offers.get(name) == o else o for name, o in (ended | current).items()}
        return replace(self, inventories=inventories, offers=offers)


class Store:
    """Holds the current state, and tells its listeners of each change."""

    def __init__(self) -> None:
        self.state = NodeState()
        self.listeners: list[Callable[[], None]] = []

    def swap(self, state: NodeState) -> None:
        changed = state != self.state
        self.state = state  # also when equal, since figures of use do not count as a change
        for listener in self.listeners if changed else ():
            listener()
