"""Gives each device the name that it has in the node's ResourceSlices.

An allocated claim knows its device only by that name, so a name stays with its device for good. It is made from the
number that the driver gave the device when it was first seen, and no number is given out twice.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.model import description
from hami_plugin.model.devices import Device, Resource
from hami_plugin.model.pods import Node
from hami_plugin.node.core import NodeCore
from hami_plugin.vendors.dra import DraProfile

Numbers = dict[str, int]  # by the id of a card or chip


class Pool(NamedTuple):
    """The devices that one driver publishes, and their names by id."""

    driver: DraProfile
    resource: Resource
    names: Mapping[str, str]


class Pools:
    """Builds each driver's pool from the node's state and the stored numbers."""

    def __init__(self, core: NodeCore, records: PreparedClaims) -> None:
        self._core = core
        self._records = records
        self._file = records.state.file("device-numbers")

    def of(self, driver: DraProfile) -> Pool | None:
        """Returns the driver's pool, or None if it has no device with a name."""
        resources = self._core.state.resources_of(driver.vendor)
        if not any(driver.serves(device) for resource in resources for device in resource.devices):
            return None
        numbers = self._numbers(driver)
        names = {
            device.id: name
            for resource in resources
            for device in resource.devices
            if driver.serves(device)
            and _card(device) in numbers
            and (name := driver.device_name(device, numbers[_card(device)]))
        }
        return Pool(driver, driver.resource(resources, names), names) if names else None

    def _numbers(self, driver: DraProfile) -> Numbers:
        """Returns the vendor's stored numbers, after giving one to each device that is new."""
        stored = self._file.load_as(dict[str, Numbers], dict[str, Numbers]())
        numbers = stored.setdefault(driver.vendor, {})
        devices = self._core.state.inventories[driver.vendor].devices
        new = [device for device in devices if _card(device) not in numbers]
        if new and (node := self._core.cluster.node):
            for card, number in self._published_numbers(driver.vendor, node, new):
                if number not in numbers.values():
                    numbers.setdefault(card, number)
            _number_the_rest(numbers, {_card(device): driver.device_number(device) for device in new})
        self._file.save(stored)
        return numbers

    def _published_numbers(self, vendor: str, node: Node, devices: Sequence[Device]) -> Iterator[tuple[str, int]]:
        """Yields the numbers in the names that claims and the Node show, which outlive the state directory."""
        cards = {name: _card(device) for device in devices for name in (device.id, *device.aliases)}
        claimed = (each for record in self._records.all() if record.vendor == vendor for each in record.devices())
        names = [(each.device, each.name) for each in claimed]
        with contextlib.suppress(ParseError):
            summaries = description.decode(node.annotations).values()
            names += [(each.id, each.published_as) for each in summaries if each.vendor == vendor]
        for device_id, name in names:
            # A device that has gone keeps its number too, or its claims would start on its replacement.
            is_known = device_id in cards or "-mig-" not in name
            if is_known and (number := re.search(r"[0-9]{1,6}", name)):
                yield cards.get(device_id, device_id), int(number[0])


def _card(device: Device) -> str:
    return device.parent or device.id


def _number_the_rest(numbers: Numbers, wanted: Mapping[str, int | None]) -> None:
    """Gives each card the driver's number for it if no other ever had that, and else one above all others."""
    known = {card: number for card, number in wanted.items() if number is not None}
    for card, number in known.items():
        if number not in numbers.values():
            numbers.setdefault(card, number)
    for card in known:
        numbers.setdefault(card, max(numbers.values()) + 1)
