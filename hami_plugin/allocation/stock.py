"""What is on offer right now, and what a container has been assigned from it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.model import Offer, Share, Unit
from hami_plugin.pods import Container, Pod
from hami_plugin.schedulers.dialect import Dialect
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import excerpt
from hami_plugin.vendors.base import Vendor


class Stock:
    def __init__(self, dialect: Dialect, vendors: Mapping[str, Vendor]) -> None:
        self.dialect, self.vendors = dialect, vendors
        self.offers: dict[str, Offer] = {}  # by resource
        self.yielded: frozenset[str] = frozenset()  # resources that someone else serves
        self.contested: frozenset[str] = frozenset()  # those of them where that is another program
        self._units: dict[str, tuple[Offer, dict[str, Unit]]] = {}

    def scheduled(self) -> list[Offer]:
        return [offer for offer in self.offers.values() if offer.scheduled and offer.resource not in self.yielded]

    def uncontested(self) -> list[Offer]:
        """With those that another instance of this daemon serves, since a call may be under way as it takes over."""
        return [offer for offer in self.offers.values() if offer.scheduled and offer.resource not in self.contested]

    def yields(self, vendor: str) -> bool:
        return any(self.offers[resource].vendor == vendor for resource in self.yielded)

    def units(self, offer: Offer) -> dict[str, Unit]:
        if offer.resource not in self._units or self._units[offer.resource][0] is not offer:
            self._units[offer.resource] = offer, {unit.id: unit for unit in offer.units()}
        return self._units[offer.resource][1]

    def segment(self, offer: Offer, pod: Pod, container: Container) -> Segment:
        siblings = [other.resource for other in self.offers.values() if other.scheduled and other.word == offer.word]
        return self.dialect.assignment(offer, siblings, pod, container)

    def assigned(self, offer: Offer, segment: Segment, count: int) -> tuple[Share, ...]:
        """The scheduler's choice, checked, since anyone who may edit a pod can write its annotations."""
        shares = []
        for share in segment.shares:
            device = offer.find(share.device)
            if device is None or not device.shares:
                raise Refusal(
                    f"it is assigned {excerpt(share.device)}, which this node does not offer; create the pod again"
                )
            shares.append(replace(share, device=device.id))
        return self.vendors[offer.vendor].vet(offer, shares, count)

    def chosen(self, offer: Offer, ids: Sequence[str]) -> tuple[Share, ...]:
        """The kubelet's choice."""
        units = self.units(offer)
        if unknown := [each for each in ids if each not in units]:
            raise Refusal(f"the kubelet chose {excerpt(unknown[0])}, which is no longer offered; create the pod again")
        ordered = sorted((units[each] for each in ids), key=lambda unit: (unit.device.index, unit.number))
        return self.vendors[offer.vendor].shares_of(offer, ordered)
