"""Finds the devices of a node that a request's class and selectors leave."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.dra.devices import Device, Inventory
from hami_plugin.diagnostics.dra.selectors import MissingKey, NotEvaluated, Selector
from hami_plugin.diagnostics.dra.specs import DeviceClass, Request
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import DraProfile


class Failure(NamedTuple):
    """A selector that reads something which a device lacks."""

    device: Device
    selector: str
    key: str
    is_first: bool  # no selected device is listed before this one


class Selected(NamedTuple):
    """What selectors leave of one node's devices. One that was not evaluated rules nothing out."""

    devices: Sequence[Device]
    failures: Sequence[Failure] = ()
    not_checked: frozenset[str] = frozenset()


class Selection:
    """Applies classes and selectors to nodes, and remembers the results.

    `classes` is None where they were not read. The classes in `profiles` then select what the chart's do.
    """

    def __init__(
        self, inventory: Inventory, classes: Mapping[str, DeviceClass] | None, profiles: Mapping[str, DraProfile]
    ) -> None:
        self._inventory = inventory
        self._classes = classes
        self._profiles = profiles
        self._selector = functools.cache(Selector)
        self._results: dict[tuple[str, str, tuple[str, ...]], Selected] = {}

    def of_class(self, node: str, name: str) -> Selected:
        key = node, name, ()
        if key not in self._results:
            self._results[key] = self._by_class(self._inventory.on(node), name)
        return self._results[key]

    def of_request(self, node: str, request: Request) -> Selected:
        in_class = self.of_class(node, request.device_class)
        key = node, request.device_class, request.selectors
        if key not in self._results:
            own = self._narrow(in_class.devices, request.selectors)
            failures = (*in_class.failures, *own.failures)
            self._results[key] = Selected(own.devices, failures, in_class.not_checked | own.not_checked)
        return self._results[key]

    def _by_class(self, devices: Sequence[Device], name: str) -> Selected:
        profile = self._profiles.get(name)
        own = [device for device in devices if profile and device.driver == profile.name and not device.is_padding]
        own = [device for device in own if not (device.summary and device.summary.reserved_as)]
        if self._classes is None:
            return Selected(own)
        selected = self._narrow(devices, self._classes[name].selectors)
        # A withdrawn device has no attributes to select by. It is kept so that it can be named as the cause.
        return selected._replace(devices=[*selected.devices, *(device for device in own if device.withdrawn)])

    def _narrow(self, devices: Sequence[Device], expressions: Sequence[str]) -> Selected:
        kept: list[Device] = []
        failures = []
        not_checked = set()
        for device in (device for device in devices if not device.withdrawn):
            for expression in expressions:
                try:
                    if not self._selector(expression).matches(device):
                        break
                except MissingKey as error:
                    if not device.held_whole:  # the scheduler skips such a device before it reads a selector
                        failures.append(Failure(device, expression, str(error), is_first=not kept))
                    break
                except NotEvaluated as error:
                    not_checked.add(f"the selector {excerpt(expression)}, which was not evaluated because {error}")
            else:
                kept.append(device)
        return Selected(kept, failures, frozenset(not_checked))
