"""Keeps each resource within the size of the kubelet's device list. Pure functions.

The kubelet drops a longer list without a word, and the node would then offer nothing with no reason given.
"""

import bisect
from dataclasses import replace

from hami_plugin.model.devices import Inventory, Resource, UnitKind
from hami_plugin.model.list_size import MESSAGE_LIMIT, encoded_size
from hami_plugin.model.problems import Problem


def within_list_limit(found: Inventory) -> Inventory:
    """Drops a resource's NUMA hints if that makes its list fit, and otherwise leaves the resource out."""
    resources = []
    problems = list(found.problems)
    left_out: set[str] = set()
    for resource in found.resources:
        if resource.unit_kind is not UnitKind.SHARE or _fits(resource):
            resources.append(resource)
            continue
        without_hints = replace(resource, numa_hints=False)
        size = f"{sum(resource.counts())} replicas on {len(resource.devices)} devices"
        if _fits(without_hints):
            resources.append(without_hints)
            message = (
                f"{resource.name} is offered without NUMA hints, because its {size} would not fit the kubelet's "
                f"device list with them; if the kubelet's Topology Manager must align these devices, set replicas to "
                f"at most {_most_shares(resource)}"
            )
            problems.append(Problem("ConfigWarning", message, found.vendor))
        else:
            left_out.update(device.id for device in resource.devices)
            message = (
                f"{resource.name} is not offered, because its {size} exceed the {MESSAGE_LIMIT >> 20} MiB that the "
                f"kubelet accepts for one device list; set replicas to at most {_most_shares(without_hints)}"
            )
            problems.append(Problem("ConfigInvalid", message, found.vendor, blocking=True))
    devices = tuple(replace(device, shares=0) if device.id in left_out else device for device in found.devices)
    return replace(found, devices=devices, resources=tuple(resources), problems=tuple(problems))


def _fits(resource: Resource) -> bool:
    return encoded_size(resource) <= MESSAGE_LIMIT


def _most_shares(resource: Resource) -> int:
    """Returns the highest limit on the shares of each device under which the list fits."""

    def is_too_many(limit: int) -> bool:
        devices = tuple(replace(device, shares=min(limit, device.shares)) for device in resource.devices)
        return not _fits(replace(resource, devices=devices))

    return bisect.bisect_left(range(1, MESSAGE_LIMIT), True, key=is_too_many)
