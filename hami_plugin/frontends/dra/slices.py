"""Turns a pool into the devices of its ResourceSlices. Pure functions."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.frontends.dra.pools import Pool
from hami_plugin.model import description, topology
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.devices import MIB, Device, Resource
from hami_plugin.model.pods import Json
from hami_plugin.vendors.dra import CORES, MEMORY, SHARES, Attributes, Capacity, DraProfile, NodeFacts, Version

LINK_GROUP_SIZES = (8, 4, 2)
PADDING = 32  # the most devices that one claim can get
_SLICE_LENGTH = 64  # the most that a slice with taints may hold from Kubernetes 1.35 on
_STRING_BYTES = 64
_PLENTY = 1 << 50
NO_SHARING = (
    "devices are offered whole, because this API server drops the fields for sharing; switch on the feature gate "
    "DRAConsumableCapacity in the API server, the scheduler and the kubelet"
)


class ClusterFeatures(NamedTuple):
    """What this cluster's API server keeps of a slice, and what its scheduler needs."""

    sharing: bool
    taints: bool
    needs_padding: bool


def link_groups(resource: Resource) -> dict[str, tuple[int, ...]]:
    """Returns each device's group of each size. Smaller groups lie within larger ones, and faults change none."""
    groups: dict[str, tuple[int, ...]] = {device.id: () for device in resource.devices}
    parts = [sorted(resource.devices, key=lambda device: device.index)]
    for size in LINK_GROUP_SIZES:
        numbers = itertools.count()
        smaller = []
        for rest in parts:
            while chosen := topology.choose(rest, size, resource.shape, resource.devices):
                number = next(numbers)
                groups |= {device.id: (*groups[device.id], number) for device in chosen}
                smaller.append(chosen)
                rest = [device for device in rest if device not in chosen]
            groups |= {device.id: (*groups[device.id], next(numbers)) for device in rest}  # each is alone
            smaller.append(rest)
        parts = smaller
    return groups


def _attribute(value: str | int) -> Json:
    if isinstance(value, int):
        return {"int": value}
    if isinstance(value, Version):
        return {"version": value}
    return {"string": value.encode()[:_STRING_BYTES].decode(errors="ignore")}


def _capacity(name: str, capacity: Capacity, shared: bool) -> Json:
    def written(amount: int) -> str:
        return f"{amount // MIB}Mi" if name == MEMORY else str(amount)

    if not shared:
        return {"value": written(capacity.total)}
    choices = capacity.choices
    policy: Json = {"default": written(choices[-1] if capacity.default is None else capacity.default)}
    if isinstance(choices, range):
        policy["validRange"] = {"min": written(choices[0]), "max": written(choices[-1]), "step": written(choices.step)}
    else:
        policy["validValues"] = list(map(written, choices))
    return {"value": written(capacity.total), "requestPolicy": policy}


def _taint(reason: str) -> Json:
    return {"key": f"hami-plugin.io/{reason}", "effect": "NoSchedule"}


def _with_policy(driver: DraProfile, device: Device, attributes: Attributes) -> Attributes:
    """Adds the device's policy. One with a resource name gets a type that none of the usual DeviceClasses selects."""
    policy = device.policy
    kinds = [name for name in attributes if name.rpartition("/")[2] == driver.kind_attribute]
    reserved = dict.fromkeys(kinds, "reserved") if policy.resource_name else {}
    return {
        **attributes,
        **reserved,
        "hami-plugin.io/mode": policy.mode.value,
        "hami-plugin.io/resourceName": policy.resource_name,
    }


def _entry(pool: Pool, device: Device, attributes: Attributes, features: ClusterFeatures) -> Json:
    driver = pool.driver
    shared = features.sharing and driver.is_shareable(device)
    capacities = driver.capacities(device) | ({SHARES: Capacity(device.shares, [1])} if shared else {})
    reasons = [name for name, applies in (("unhealthy", device.fault), ("cordoned", device.cordoned)) if applies]
    return {
        "name": pool.names[device.id],
        "attributes": {name: _attribute(value) for name, value in attributes.items()},
        "capacity": {name: _capacity(name, each, shared) for name, each in capacities.items()},
        **({"allowMultipleAllocations": True} if shared else {}),
        **({"taints": list(map(_taint, reasons))} if reasons else {}),
    }


def _padding(driver: DraProfile, entries: Sequence[Json], first: int, features: ClusterFeatures) -> list[Json]:
    """Returns roomy devices for a slice's start, since Kubernetes 1.34 checks the k-th pick against the k-th device."""
    capacity = {name: {"value": str(_PLENTY)} for entry in entries for name in entry["capacity"]}
    return [
        {
            "name": f"padding-{first + number}",
            "attributes": {driver.kind_attribute: _attribute("padding")},
            "capacity": capacity,
            "allowMultipleAllocations": True,
            **({"taints": [_taint("padding")]} if features.taints else {}),
        }
        for number in range(PADDING)
    ]


def devices_by_slice(pool: Pool, around: NodeFacts, features: ClusterFeatures) -> list[list[Json]]:
    """Returns each slice's devices. Linked ones stand together, because the scheduler takes the first that fit."""
    driver, resource, _ = pool
    groups = link_groups(resource) if driver.linked else {}
    entries = []
    for device in sorted(resource.devices, key=lambda device: (groups.get(device.id, ()), device.index)):
        # A server that drops taints would hand out a tainted device.
        if device.shares and (features.taints or not (device.fault or device.cordoned)):
            linked = dict(
                zip((f"linkGroup{size}" for size in LINK_GROUP_SIZES), groups.get(device.id, ()), strict=False)
            )
            attributes = _with_policy(driver, device, driver.attributes(device, around) | linked)
            entries.append(_entry(pool, device, attributes, features))
    padded = features.needs_padding and any("allowMultipleAllocations" in entry for entry in entries)
    length = _SLICE_LENGTH - PADDING if padded else _SLICE_LENGTH
    return [
        (_padding(driver, entries, start, features) if padded else []) + entries[start : start + length]
        for start in range(0, len(entries), length)
    ]


def summaries(devices: Iterable[Device], pools: Sequence[Pool], sharing: bool) -> list[DeviceSummary]:
    """Describes the devices for our Node annotation. The claims name the holders, so it need not change with pods."""
    found = {device.id: description.basics(device) for device in devices}
    for driver, resource, names in pools:
        for device in (each for each in resource.devices if each.shares):
            is_shared = sharing and driver.is_shareable(device)
            found[device.id] = replace(
                description.basics(device),
                count=device.shares if is_shared else 1,
                resource=driver.device_class,
                published_as=names[device.id],
                model=device.model,
                memory=device.offered_memory_mib,
                cores=device.offered_cores if CORES in driver.capacities(device) else 0,
                sizes=tuple(each.memory_mib for each in device.slices if is_shared),
            )
    return list(found.values())
