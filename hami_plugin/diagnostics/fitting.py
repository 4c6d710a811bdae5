"""Whether a request fits a node's devices, and what stands in its way. Pure functions."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics.report import Register, Use
from hami_plugin.model.pods import Node
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers.placing import span

ALL_DEVICES = "allocationMode=All"  # among the limits that stand for a claim's request; no resource can have this name


class Obstacle(enum.IntEnum):
    """Why a request does not fit a device, from the nearest miss to the farthest."""

    NONE = 0
    NOT_LINKED = 1
    CORDONED = 2
    FAULTY = 3
    SHARES = 4
    CORES = 5
    MEMORY = 6
    TOO_LARGE = 7
    SELECTOR = 8
    TOO_FEW_DEVICES = 9


class Request(NamedTuple):
    """What one container asks of each of its devices, in the register's units."""

    devices: int
    memory: int = 0
    percent: int = 0  # of the device's memory, where `memory` is 0
    cores: int = 0
    lasts: bool = True  # an init container's share is free again when the next container starts
    all_devices: bool = False  # it takes every device that has room, and `devices` is 1

    def memory_on(self, use: Use) -> int:
        return self.memory or use.device.memory * self.percent // 100


class Verdict(NamedTuple):
    """Whether a request fits. For a miss, `use` is the best device that it would still have needed."""

    obstacle: Obstacle
    request: Request
    use: Use | None = None


def asks_for(family: Family, limits: Mapping[str, int]) -> bool:
    names = (family.resource, family.whole_resource, family.memory_resource, family.percent_resource)
    return any(limits.get(name or "") for name in names)


def is_soft(register: Register, annotations: Mapping[str, str]) -> bool:
    asked = register.scheme.keys.placing.soft
    return bool(asked and annotations.get(asked[0]) == asked[1])


def request_of(register: Register, limits: Mapping[str, int], annotations: Mapping[str, str]) -> Request:
    """Reads a container's limits as the scheduler does, once its webhook has completed them."""
    return _amounts_of(register, limits, annotations)._replace(all_devices=ALL_DEVICES in limits)


def _amounts_of(register: Register, limits: Mapping[str, int], annotations: Mapping[str, str]) -> Request:
    family = register.family
    count = limits.get(family.resource, 0)
    if register.by_core:
        stride = max(1, max((use.device.count for use in register.uses.values()), default=1))
        stride = min(stride, register.scheme.keys.placing.addressable_cores or stride)
        whole = limits.get(family.whole_resource or "", 0)
        return Request(whole, cores=stride) if whole else Request(-(-count // stride), cores=min(count, stride))
    if not register.scheme.keys.capabilities.scheduled:
        return Request(count)
    memory = limits.get(family.memory_resource or "", 0) * family.memory_factor
    percent = min(100, limits.get(family.percent_resource or "", 0))
    if not memory and not percent:
        memory = family.default_memory
    if family.memory_mib and not is_soft(register, annotations):
        sizes = [*(template.memory_mib for template in family.slices), family.memory_mib]
        memory = next((size for size in sizes if size >= memory > 0), memory)
    cores = min(100, limits.get(family.core_resource or "", family.default_cores))
    return Request(count or 1, memory, percent or 100, cores)


def free_cores(register: Register, use: Use) -> int:
    if not register.by_core:
        return use.device.cores - use.cores
    addressable = min(use.device.count, register.scheme.keys.placing.addressable_cores or use.device.count)
    return addressable - use.cores.bit_count()


def _free_slices(use: Use, memory: int) -> range | None:
    """Returns where the smallest partition that is large enough can be made."""
    profiles = [
        profile
        for profile in use.device.profiles
        if isinstance(profile, dict) and isinstance(profile.get("memoryMB"), int)
    ]
    for profile in sorted(profiles, key=lambda profile: profile["memoryMB"]):
        placements = profile.get("placements") if profile["memoryMB"] >= memory else None
        for slices in map(span, placements if isinstance(placements, list) else ()):
            if use.slices_taken.isdisjoint(slices):
                return slices
    return None


def obstacle(register: Register, use: Use, request: Request, annotations: Mapping[str, str]) -> Obstacle:
    """Returns the farthest reason why the request does not fit this device, or NONE."""
    device = use.device
    memory = request.memory_on(use)
    if annotations and not register.scheme.keys.placing.selects(device, register.family.word, annotations):
        return Obstacle.SELECTOR
    if annotations and is_soft(register, annotations) and not register.soft:
        return Obstacle.SELECTOR
    if memory > device.memory:
        return Obstacle.TOO_LARGE
    if (memory and memory > device.memory - use.memory) or (device.profiles and not _free_slices(use, memory)):
        return Obstacle.MEMORY
    if register.scheme.keys.capabilities.scheduled or register.by_core:
        free = free_cores(register, use)
        wants_it_alone = request.cores == device.cores == 100 and use.shares
        if free < request.cores or (not register.uses_dra and (wants_it_alone or (free == 0 and device.cores))):
            return Obstacle.CORES
    if not device.healthy:
        return Obstacle.FAULTY
    if use.cordoned:
        return Obstacle.CORDONED
    return Obstacle.SHARES if use.shares >= device.count else Obstacle.NONE


def _charged(register: Register, use: Use, request: Request) -> Use:
    """Returns the device's use with the request added."""
    memory = request.memory_on(use)
    cores = use.cores + request.cores
    if register.by_core:
        cores = (1 << use.cores.bit_count() + request.cores) - 1  # only their number matters here
    slices = use.slices_taken.union(_free_slices(use, memory) or ())
    return replace(use, shares=use.shares + 1, memory=use.memory + memory, cores=cores, slices_taken=slices)


def _demanded_by_all(register: Register, use: Use, request: Request) -> bool:
    """Tells whether `allocationMode: All` needs this device.

    The scheduler of Kubernetes 1.34 leaves out a device that is too small, or shared and without room. It needs
    every other one, even if that is tainted or is another claim's.
    """
    found = obstacle(register, use, request, {})
    if use.withdrawn or found is Obstacle.TOO_LARGE:
        return False
    return use.exclusive or (found < Obstacle.SHARES and use.shares < use.device.count)


def fit(node: Node, register: Register, requests: Sequence[Request], annotations: Mapping[str, str]) -> Verdict:
    """Places the containers in turn, each on the emptiest devices, as schedulers do by default."""
    uses = register.uses
    for position, request in enumerate(requests, 1):
        if request.all_devices:
            needed = [use for use in uses.values() if _demanded_by_all(register, use, request)]
            for use in needed:
                if blocked := obstacle(register, use, request, {}):
                    return Verdict(blocked, request, use)
            request = request._replace(devices=len(needed) or 1, all_devices=False)
        if request.devices > len(uses):
            return Verdict(Obstacle.TOO_FEW_DEVICES, request)
        judged = sorted(
            ((obstacle(register, use, request, annotations), use) for use in uses.values()),
            key=lambda pair: (pair[0], pair[1].memory - pair[1].device.memory),
        )
        worst, use = judged[request.devices - 1]
        if worst:
            return Verdict(worst, request, use)
        free = [use.device for found, use in judged if not found]
        chosen = register.scheme.keys.placing.choose(free, request.devices, annotations, node)
        if len(chosen) < request.devices:
            return Verdict(Obstacle.NOT_LINKED, request, use)
        if request.lasts and position < len(requests):
            uses = uses | {device.id: _charged(register, uses[device.id], request) for device in chosen}
    return Verdict(Obstacle.NONE, requests[-1])
