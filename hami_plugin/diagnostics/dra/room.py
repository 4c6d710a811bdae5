"""Ranks nodes by their free device memory, so that pods which differ only in their amounts need not try every node."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from hami_plugin.diagnostics.dra.devices import Device
from hami_plugin.diagnostics.dra.specs import Request
from hami_plugin.vendors.dra import MEMORY


def _size(device: Device) -> int:
    return device.capacity[MEMORY].largest if MEMORY in device.capacity else 0


class Room:
    """The memory of the devices that one request selects, whatever amounts it asks for."""

    def __init__(self, request: Request, selected: Mapping[str, Sequence[Device]]) -> None:
        """`selected` has the devices by node."""
        self._request = request
        self._devices = {node: [one for one in devices if not one.is_padding] for node, devices in selected.items()}
        # Padding counts here, because the scheduler hands it out to a class that selects it and tolerates its taint.
        most = {node: max(map(self._usable, devices), default=0) for node, devices in selected.items()}
        self._ranked = sorted(most.items(), key=lambda entry: -entry[1])
        self._nearest = [self._best(self._usable), self._best(self._free), self._best(_size)]
        self.free_in_all = sum(self._usable(device) for devices in self._devices.values() for device in devices)

    def _free(self, device: Device) -> int:
        if MEMORY not in device.capacity or (device.held_whole and not self._request.admin_access):
            return 0
        return max(0, device.capacity[MEMORY].total - device.consumed[MEMORY])

    def _usable(self, device: Device) -> int:
        return 0 if device.withdrawn or device.untolerated_taint(self._request) else self._free(device)

    def _best(self, measure: Callable[[Device], int]) -> str:
        """Returns the node on which the last device that the request needs measures most."""

        def rank(node: str) -> tuple[int, int]:
            amounts = sorted(map(measure, self._devices[node]), reverse=True)[: self._request.devices or 1]
            return len(amounts), min(amounts, default=0)

        return max(self._devices, key=rank)

    def worth_trying(self, memory: int) -> list[str]:
        """Returns the nodes that have this much free on a device, and then those of the others that come nearest."""
        roomy = itertools.takewhile(lambda entry: entry[1] >= memory, self._ranked)
        return list(dict.fromkeys([*(node for node, _ in roomy), *self._nearest]))
