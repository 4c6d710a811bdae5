"""Moves the devices that a rule has given a resource name into resources of their own. Pure functions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from hami_plugin.model.devices import Device, Inventory, Resource, UnitKind
from hami_plugin.model.problems import Problem


def with_resource_names(found: Inventory) -> Inventory:
    """Takes each renamed device out of every resource that a scheduler counts, and leaves it to the kubelet."""
    if not any(device.policy.resource_name for device in found.devices):
        return found
    resources = {rest.name: rest for rest in map(_without_renamed, found.resources) if rest.devices}
    for source in found.resources:
        for device in source.devices:
            if (name := device.policy.resource_name) and source.unit_kind is not UnitKind.TALLY:
                resources[name] = _with_device(resources.get(name) or _empty_like(source, name), device)
    return replace(found, resources=tuple(resources.values()))


def _without_renamed(resource: Resource) -> Resource:
    kept = [not device.policy.resource_name for device in resource.devices]
    devices = tuple(device for device, is_kept in zip(resource.devices, kept, strict=True) if is_kept)
    tallies = tuple(tally for tally, is_kept in zip(resource.tallies, kept, strict=False) if is_kept)
    return replace(resource, devices=devices, tallies=tallies)


def _empty_like(source: Resource, name: str) -> Resource:
    """Starts a renamed resource. It keeps the rivals of its source, since they would hand out the same devices."""
    return replace(source, name=name, devices=(), scheduled=False, numa_hints=True, memory_unit_mib=1, totals={})


def _with_device(resource: Resource, device: Device) -> Resource:
    return resource if resource.find(device.id) else replace(resource, devices=(*resource.devices, device))


def name_clashes(inventories: Iterable[Inventory]) -> list[Problem]:
    """Reports each name that devices of two vendors have, since the kubelet takes one list for a name."""
    counts = Counter(resource.name for found in inventories for resource in found.resources)
    return [
        Problem(
            "ConfigWarning",
            f"devices of two vendors have the resource name {name}, so only one vendor's are offered under it; "
            "select them by uuid or model, and give each vendor's a resourceName of their own",
        )
        for name, count in counts.items()
        if count > 1
    ]
