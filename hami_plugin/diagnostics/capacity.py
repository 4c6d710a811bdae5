"""What is free and held by model, and where a given request fits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.constraints import Constraints, Toleration, amounts
from hami_plugin.diagnostics.filters import NodeFilters, Rejection, Rule
from hami_plugin.diagnostics.fitting import Request
from hami_plugin.diagnostics.pools import is_not_served, uncounted_names
from hami_plugin.diagnostics.report import Holder, NodeReport, Register, Use
from hami_plugin.model.pods import Json
from hami_plugin.text import natural, printable
from hami_plugin.vendors.registry import VENDORS

_PREFIXES = tuple(prefix for vendor in VENDORS.values() for prefix in vendor.resource_prefixes)
_HOST_RESOURCES = {"cpu": "its CPU request", "memory": "its request for host memory"}


class DeviceRequest(NamedTuple):
    """What one container would request of each of its devices."""

    devices: int
    memory_mib: int  # 0 is the whole device
    cores: int
    constraints: Constraints = Constraints()  # its pod's tolerations, and requests of CPU and host memory


class Places(NamedTuple):
    """Where a request fits."""

    fits: list[Json]
    ruled_out: list[Json]  # the nodes where something other than a lack of room keeps it off the devices
    not_checked: list[str]


def _amounts(register: Register, use: Use, in_service: bool) -> dict[str, int]:
    """Returns one device's part of the totals. Memory is free only on an open device with a share and a core left."""
    device = use.device
    held = use.cores.bit_count() if register.by_core else use.shares
    is_open = in_service and device.healthy and not use.cordoned
    is_full = held >= device.count or (not register.by_core and 0 < device.cores <= use.cores)
    memory_held = device.memory * held // max(1, device.count) if register.by_core else use.memory
    usable = is_open and not is_full
    if device.profiles and not fitting.largest_piece(use):
        usable = False
    return {
        "devices": 1,
        "unavailable": int(not is_open),
        "shares": device.count,
        "shares_held": held,
        "shares_free": device.count - held if usable else 0,
        "memory_mib": device.memory * register.memory_unit,
        "memory_held_mib": memory_held * register.memory_unit,
        "memory_free_mib": max(0, device.memory - memory_held) * register.memory_unit if usable else 0,
    }


def _of_model(register: Register, model: str) -> Register:
    return replace(
        register, uses={key: use for key, use in register.uses.items() if model.lower() in use.device.type.lower()}
    )


def _by_reservation(report: NodeReport, register: Register) -> dict[str, Register]:
    """Splits a register by the names that rules have reserved devices under. Only under DRA does one hold several."""
    groups: dict[str, dict[str, Use]] = {}
    for device_id, use in register.uses.items():
        described = report.described.get(device_id)
        name = described.reserved_as if described and register.uses_dra else ""
        groups.setdefault(name or register.family.resource, {})[device_id] = use
    return {name: replace(register, uses=uses) for name, uses in groups.items()}


def _registers(report: NodeReport, model: str) -> Iterator[tuple[str, Register]]:
    """Yields the node's devices of a model, grouped by the resource that a pod asks for."""
    for register in report.registers:
        yield from _by_reservation(report, _of_model(register, model)).items()


def totals(reports: Sequence[NodeReport], model: str, filters: NodeFilters) -> list[Json]:
    """Sums what is free and in use, by vendor, model and resource."""
    sums: dict[tuple[str, str, str], Counter[str]] = {}
    nodes: dict[tuple[str, str, str], set[str]] = {}
    for report in reports:
        for resource, register in _registers(report, model):
            is_served = not is_not_served(report, register, register.family.resource)
            in_service = is_served and not filters.is_out_of_service(report.node.name)
            for use in register.uses.values():
                key = register.scheme.vendor, use.device.type, resource
                part = _amounts(register, use, in_service)
                largest = min(part["memory_free_mib"], fitting.largest_piece(use) * register.memory_unit)
                total = sums.setdefault(key, Counter())
                total.update(part)
                total["largest_free_mib"] = max(total["largest_free_mib"], max(0, largest))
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
    cores = holder.cores / max(1 if register.family.counts_cores else 100, device.cores)
    return min(1, max(memory, cores)) or 1 / max(1, device.count)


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


def _limits(register: Register, wanted: DeviceRequest) -> dict[str, int]:
    """Returns the limits that a container would be given for the request."""
    family = register.family
    if register.by_core:
        cores = wanted.cores * wanted.devices
        return {family.resource: cores} if cores else {family.whole_resource or "": wanted.devices}
    memory = -(-wanted.memory_mib // (register.memory_unit * family.memory_factor))
    sizes = {family.memory_resource: memory, family.core_resource: wanted.cores}
    if register.uses_dra and family.core_resource:
        return {family.resource: wanted.devices} | {name: amount for name, amount in sizes.items() if name}
    return {family.resource: wanted.devices} | {name: amount for name, amount in sizes.items() if name and amount}


def _admitted(register: Register, request: Request, annotations: Mapping[str, str]) -> Request | str:
    """Returns the request as the scheduler's webhook passes it on, or the reason why the webhook rejects it."""
    family = register.family
    if not register.scheme.rules.has_webhook or not family.memory_mib:
        return request
    request = request._replace(memory=request.memory or family.memory_mib)
    if request.cores and not fitting.is_soft(register, annotations):
        return "cores can be asked for only where the node slices by a limiter"
    if fitting.is_partial_on_several(register, request, annotations):
        return "a container that has several of these devices must take them whole"
    if family.in_pairs and request.devices % 2:
        return request._replace(devices=2) if request.devices == 1 else "these devices are handed out in pairs"
    return request


def _share_is_too_small(register: Register, use: Use, request: Request, wanted: DeviceRequest) -> bool:
    """Tells whether a share's fixed part of the memory falls short, where a request cannot name an amount."""
    if register.scheme.keys.capabilities.scheduled and not register.by_core:
        return False
    return use.device.memory * max(1, request.cores) // max(1, use.device.count) < wanted.memory_mib


def _note(register: Register, request: Request, wanted: DeviceRequest, annotations: Mapping[str, str]) -> str:
    """Says how the pod must differ from the request, or what it gets instead."""
    notes = [f"the pod needs the annotation {key}: {value}" for key, value in annotations.items()]
    if register.family.slices and wanted.memory_mib not in (0, request.memory):
        notes.append(f"the memory is rounded to {request.memory} MiB")
    if request.devices > wanted.devices:
        notes.append(f"the pod gets {request.devices} devices")
    return "; ".join(notes)


def _place(
    report: NodeReport, resource: str, register: Register, wanted: DeviceRequest, filters: NodeFilters
) -> Json | str | None:
    """Returns where the request fits among a node's devices, or why it may not use their room, or else None."""
    soft = register.scheme.keys.placing.soft
    annotations = dict([soft]) if soft and register.soft else {}
    limits = _limits(register, wanted)
    request = _admitted(register, fitting.request_of(register, limits, annotations), annotations)
    if isinstance(request, str):
        return request
    uses = {key: use for key, use in register.uses.items() if not _share_is_too_small(register, use, request, wanted)}
    if fitting.fit(report.node, replace(register, uses=uses), [request], annotations).obstacle:
        return None
    node = report.node.name
    # Clusters that taint their accelerator nodes with the resource's name usually give its pods that toleration.
    usual = (Toleration(name, "Exists", "", "NoSchedule") for name in register.resources)
    constraints = wanted.constraints._replace(
        tolerations=(*wanted.constraints.tolerations, *usual),
        requests=(*wanted.constraints.requests, *amounts(limits).items()),
    )
    if rejection := filters.exclusion(constraints, node):
        return rejection.phrase
    if is_not_served(report, register, next(iter(limits))):
        return Rejection(Rule.NOT_SERVED, next(iter(limits))).phrase
    if rejection := filters.shortage(constraints, node, limits if register.uses_dra else uncounted_names(register)):
        return rejection.phrase
    notes = [_note(register, request, wanted, annotations)]
    if taint := filters.exclusion(wanted.constraints, node):
        notes.append(f"the pod must tolerate the taint {printable(taint.subject, 120)}")
    free = [use.device for use in uses.values() if not fitting.obstacle(register, use, request, annotations)]
    if resource != register.family.resource:
        notes.append(f"the claim must select the resourceName {printable(resource, 120)}")
    if request.devices > 1 and len({bool(device.profiles) for device in free}) > 1:
        mode = register.scheme.keys.placing.mode
        notes.append(f"the pod must set {mode}, because one container cannot have both partitions and cards")
    return {
        "node": node,
        "resource": resource,
        "model": free[0].type,
        "devices": sorted(device.index for device in free),
        "note": "; ".join(filter(None, notes)),
    }


def places(reports: Sequence[NodeReport], model: str, wanted: DeviceRequest, filters: NodeFilters) -> Places:
    """Lists the nodes where the request fits, each with its devices that have room."""
    fits = []
    ruled_out = []
    not_checked = {"ResourceQuotas": None, "the pod's own affinity and volumes": None}
    requested = dict(wanted.constraints.requests)
    not_checked |= {words: None for name, words in _HOST_RESOURCES.items() if name not in requested}
    for report in reports:
        for resource, register in _registers(report, model):
            place = _place(report, resource, register, wanted, filters)
            if isinstance(place, str):
                ruled_out.append({"node": report.node.name, "resource": resource, "reason": place})
            elif place:
                fits.append(place)
                not_checked |= dict.fromkeys(register.scheme.rules.not_checked)
        if not report.registers and any(
            amount and name.startswith(_PREFIXES) for name, amount in report.node.allocatable.items()
        ):
            not_checked["the nodes whose device plugin does not list its devices on the Node"] = None
    return Places(fits, ruled_out, list(not_checked))
