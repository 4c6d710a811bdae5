"""Applies the operator's filter, which keeps devices from pods."""

from collections.abc import Sequence

from hami_plugin.host.state import StateFile
from hami_plugin.model.devices import Device
from hami_plugin.node.selection import PinnedIndexes, index_complaints, match_ids
from hami_plugin.vendors.filters import DeviceFilter


class HiddenDevices:
    """Finds the devices that a filter hides."""

    def __init__(self, file: StateFile) -> None:
        self._pins = PinnedIndexes(file)

    def resolve(self, rules: DeviceFilter, devices: Sequence[Device]) -> tuple[frozenset[str], list[str]]:
        """Returns the ids of the hidden devices, and warnings about the rules."""
        if not devices or not rules.configured:
            return frozenset(), []
        hidden, complaints = match_ids(rules.ids, devices)
        for index, found in self._pins.resolve(rules.indexes, devices).items():
            hidden.update(device.id for device in found)
            complaints += index_complaints(index, found)
        return frozenset(hidden), [f"filterDevices.{complaint}" for complaint in dict.fromkeys(complaints)]
