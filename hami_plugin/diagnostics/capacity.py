"""What is free and held by model, and where a given request fits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.report import Holder, NodeReport, Register, Use
from hami_plugin.model.pods import Json
from hami_plugin.text import natural

_SUMS = (
    "devices",
    "unavailable",
    "shares",
    "shares_held",
    "shares_free",
    "memory_mib",
    "memory_held_mib",
    "memory_free_mib",
)


class DeviceRequest(NamedTuple):
    """What one container would request of each of its devices."""

    devices: int
    memory_mib: int  # 0 is the whole device
    cores: int


def _amounts(register: Register, use: Use) -> dict[str, int]:
    """Returns one device's part of the totals. Memory is free only on an open device with a share and a core left."""
    device = use.device
    held = use.cores.bit_count() if register.by_core else use.shares
    is_open = device.healthy and not use.cordoned
    is_full = held >= device.count or (not register.by_core and 0 < device.cores <= use.cores)
    memory_held = device.memory * held // max(1, device.count) if register.by_core else use.memory
    usable = is_open and not is_full
    amounts = (
        *(1, not is_open, device.count, held, device.count - held if usable else 0),
        *(amount * register.memory_unit for amount in (device.memory, memory_held)),
        max(0, device.memory - memory_held) * register.memory_unit if usable else 0,
    )
    return dict(zip(_SUMS, map(int, amounts), strict=True))


def _of_model(register: Register, model: str) -> Register:
    return replace(
        register, uses={key: use for key, use in register.uses.items() if model.lower() in use.device.type.lower()}
    )


def totals(reports: Sequence[NodeReport], model: str) -> list[Json]:
    """Sums what is free and in use, by vendor, model and resource."""
    sums: dict[tuple[str, str, str], Counter[str]] = {}
    nodes: dict[tuple[str, str, str], set[str]] = {}
    for report in reports:
        for register in report.registers:
            for use in _of_model(register, model).uses.values():
                key = register.scheme.vendor, use.device.type, register.family.resource
                amounts = _amounts(register, use)
                total = sums.setdefault(key, Counter())
                total.update(amounts)
                total["largest_free_mib"] = max(total["largest_free_mib"], amounts["memory_free_mib"])
                nodes.setdefault(key, set()).add(report.node.name)
    return [
        {"vendor": key[0], "model": key[1], "resource": key[2], "nodes": len(nodes[key]), **sums[key]}
        for key in sorted(sums, key=lambda key: (key[0], natural(key[1])))
    ]


def _fraction(register: Register, use: Use, holder: Holder) -> float:
    """Returns the holder's part of the device: the larger of its memory and its cores, or else one equal share."""
    device = use.device
    if register.by_core:
        return min(1, holder.cores.bit_count() / max(1, device.count))
    memory = holder.memory / device.memory if device.memory else 0
    return min(1, max(memory, holder.cores / max(100, device.cores))) or 1 / max(1, device.count)


def by_namespace(reports: Sequence[NodeReport], model: str) -> list[Json]:
    """Sums what each namespace holds of each model, in devices and in memory."""
    devices: dict[tuple[str, str, str], float] = defaultdict(float)
    memory: Counter[tuple[str, str, str]] = Counter()
    pods: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for register in (register for report in reports for register in report.registers):
        for use in _of_model(register, model).uses.values():
            for holder in use.counted:
                key = holder.pod.partition("/")[0], register.scheme.vendor, use.device.type
                fraction = _fraction(register, use, holder)
                held = round(use.device.memory * fraction) if register.by_core else holder.memory
                devices[key] += fraction
                memory[key] += held * register.memory_unit
                pods[key].add(holder.pod)
    return [
        dict(zip(("namespace", "vendor", "model"), key, strict=True))
        | {"pods": len(pods[key]), "devices_held": round(devices[key], 4), "memory_held_mib": memory[key]}
        for key in sorted(devices)
    ]


def _request(register: Register, wanted: DeviceRequest) -> fitting.Request:
    family = register.family
    if register.by_core:
        by_core = wanted.cores * wanted.devices
        limits = {family.resource: by_core} if by_core else {family.whole_resource or "": wanted.devices}
    else:
        memory = -(-wanted.memory_mib // (register.memory_unit * family.memory_factor))
        limits = {
            family.resource: wanted.devices,
            family.memory_resource or "": memory,
            family.core_resource or "": wanted.cores,
        }
    return fitting.request_of(register, limits, {})


def _share_is_too_small(register: Register, use: Use, request: fitting.Request, wanted: DeviceRequest) -> bool:
    """Tells whether a share's fixed part of the memory falls short, where a request cannot name an amount."""
    if register.scheme.keys.capabilities.scheduled and not register.by_core:
        return False
    return use.device.memory * max(1, request.cores) // max(1, use.device.count) < wanted.memory_mib


def places(reports: Sequence[NodeReport], model: str, wanted: DeviceRequest) -> list[Json]:
    """Lists the nodes where the request fits, each with its devices that have room."""
    found = []
    for report in reports:
        for whole in report.registers:
            request = _request(whole, wanted)
            register = _of_model(whole, model)
            register.uses = {
                key: candidate
                for key, candidate in register.uses.items()
                if not _share_is_too_small(whole, candidate, request, wanted)
            }
            if not fitting.fit(report.node, register, [request], {}).obstacle:
                free = [
                    use.device for use in register.uses.values() if not fitting.obstacle(register, use, request, {})
                ]
                about = {"node": report.node.name, "resource": register.family.resource, "model": free[0].type}
                found.append(about | {"devices": sorted(device.index for device in free)})
    return found
