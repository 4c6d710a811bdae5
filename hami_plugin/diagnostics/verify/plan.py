"""Chooses the canaries that fit a node's free capacity. Pure functions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.model.description import PREFERRED_DEVICE

# They differ, so that a canary with the other's limit shows. Each leaves room beside a CUDA context, which counts too.
_SIZES_MIB = (1024, 1536)
_CORE_PERCENT = 10  # where a pod that names none would get more, such as all of the device


class Plan(NamedTuple):
    """One canary, and the device that it asks for."""

    register: Register
    device: str
    limits: Mapping[str, int]


def annotations(register: Register, device: str) -> dict[str, str]:
    """Returns the annotations that ask for this device. Where no scheduler chooses devices, the daemon reads them."""
    if not register.scheme.keys.capabilities.scheduled:
        return {PREFERRED_DEVICE: device}
    placing = register.scheme.keys.placing
    pinned = {register.annotation(placing.ids): device} if placing.ids else {}
    return pinned | (dict([placing.soft]) if placing.soft and register.soft else {})


def _limits(register: Register, mib: int) -> dict[str, int]:
    family = register.family
    if register.by_core or not register.scheme.keys.capabilities.scheduled or not family.memory_resource:
        return {family.resource: 1}
    mib = family.slices[0].memory_mib if family.slices and not register.soft else mib
    limits = {family.resource: 1, family.memory_resource: -(-mib // (register.memory_unit * family.memory_factor))}
    if family.core_resource and (register.uses_dra or family.default_cores):
        limits[family.core_resource] = 0 if register.uses_dra else _CORE_PERCENT
    return limits


def _fit(report: NodeReport, register: Register, device: str, limits: Sequence[Mapping[str, int]]) -> list[Plan]:
    """Returns a canary for each of the limits if the daemon offers the device and all of them fit it, or else none."""
    described = report.described.get(device)
    if not described or described.count < len(limits) or not register.family.resource:
        return []
    if register.uses_dra and described.reserved_as:
        return []  # no DeviceClass of ours selects it
    asked = annotations(register, device)
    requests = [fitting.request_of(register, amounts, asked) for amounts in limits]
    alone = replace(register, uses={device: register.uses[device]})
    if fitting.fit(report.node, alone, requests, asked).obstacle:
        return []
    return [Plan(register, device, amounts) for amounts in limits]


def pair(report: NodeReport, register: Register) -> list[Plan]:
    """Plans two canaries on the emptiest device that has room for both, or none."""
    limits = [_limits(register, mib) for mib in _SIZES_MIB]
    uses = register.uses
    # Partitions come last, since two of them show less about sharing than two shares of a limiter do.
    emptiest_first = sorted(uses, key=lambda device: (bool(uses[device].device.profiles), uses[device].shares))
    return next(filter(None, (_fit(report, register, device, limits) for device in emptiest_first)), [])


def singles(report: NodeReport, register: Register, devices: Collection[str]) -> list[Plan]:
    """Plans one canary on each of these devices that has room for it."""
    limits = [_limits(register, _SIZES_MIB[0])]
    chosen = (device for device in register.uses if device in devices)
    return [planned for device in chosen for planned in _fit(report, register, device, limits)]
