"""The latest inventory of every vendor, and the offers that follow from them."""

from dataclasses import replace

from hami_plugin.allocation.ledger import Ledger
from hami_plugin.allocation.stock import Stock
from hami_plugin.daemon.steward import Steward
from hami_plugin.model import Device, Held, Inventory, Offer


def withdrawn(offer: Offer) -> Offer:
    """Schedulers keep their old view when a list is empty or missing, so the devices stay, unusable."""
    devices = tuple(replace(device, shares=0, fault="it is no longer offered") for device in offer.devices)
    return replace(offer, devices=devices, tallies=(0,) * len(offer.tallies))


class Snapshot:
    def __init__(self, stock: Stock, ledger: Ledger) -> None:
        self._stock, self._ledger = stock, ledger
        self._stewards: dict[str, Steward] = {}
        self._held = Held()
        self.inventories: dict[str, Inventory] = {}
        self.has_news = False

    @property
    def devices(self) -> list[Device]:
        return [device for found in self.inventories.values() for device in found.devices]

    @property
    def informed(self) -> bool:
        """The ids that live pods hold have been taken into account."""
        return self._held.complete

    def take_news(self) -> bool:
        news, self.has_news = self.has_news, False
        return news

    def refresh(self) -> None:
        """After a change of pods or settings."""
        self._held, self.has_news = self._ledger.held(), True
        for steward in self._stewards.values():
            if not steward.vendor.settling:  # its poll will bring it up to date
                self.update(steward)

    def update(self, steward: Steward) -> Inventory:
        """After a probe."""
        if not self._stewards:
            self._held = self._ledger.held()
        self._stewards[steward.name] = steward
        resources = set(self._stock.offers)
        # What pods hold of a resource can be read only once it is on offer.
        offered = any(offer.vendor == steward.name for offer in self._stock.offers.values())
        self._take(steward.inventory(self._held if offered else Held(self._held.ids)))
        if self._stock.offers.keys() != resources:
            self.refresh()
        return self.inventories[steward.name]

    def _take(self, found: Inventory) -> None:
        changed, self.inventories[found.vendor] = found != self.inventories.get(found.vendor), found
        if changed:
            before, self.has_news = self._stock.offers, True
            current = {offer.resource: offer for each in self.inventories.values() for offer in each.offers}
            gone = {resource: withdrawn(offer) for resource, offer in before.items() if resource not in current}
            # Unchanged offers keep their identity, which is what caches go by.
            self._stock.offers = {r: before[r] if before.get(r) == o else o for r, o in (gone | current).items()}
