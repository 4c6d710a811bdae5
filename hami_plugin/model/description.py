"""What a Node says under our own prefix: its devices, its labels, and the devices that are cordoned."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

from hami_plugin.errors import ParseError
from hami_plugin.host.state import conform
from hami_plugin.host.system import pci_address
from hami_plugin.model import foreign_labels
from hami_plugin.model.allocation import Allocation
from hami_plugin.model.devices import Device, Inventory, Resource, UnitKind
from hami_plugin.model.pods import Node
from hami_plugin.model.policy import Mode, Policy
from hami_plugin.text import compact_json, load_json, printable

DEVICES = "hami-plugin.io/devices"
CORDON = "hami-plugin.io/cordon"
CLEAR_FAULT = "hami-plugin.io/clear-fault"  # a device's id, until the daemon takes the request
PREFERRED_DEVICE = "hami-plugin.io/preferred-device"  # on a pod that no scheduler places, such as a canary: an id
_LABELS = ("present", "model", "memory", "count", "driver", "sharing")
_FAULT_LENGTH = 200
_MOST_AWAITED = 10
Metadata = dict[str, dict[str, str | None]]  # labels and annotations; None for one that must be absent


@dataclass
class DesiredNode:
    """What the Node should show."""

    annotations: dict[str, str] = field(default_factory=dict)
    handshakes: set[str] = field(default_factory=set)
    conditions: dict[str, str | None] = field(default_factory=dict)  # None: must be absent
    taints: dict[str, bool] = field(default_factory=dict)  # one that is missing here stays as it is
    capacity: dict[str, int | None] = field(default_factory=dict)  # None: must be absent
    description: dict[str, dict[str, str | None]] = field(default_factory=dict)  # our own labels and annotations
    optional: set[str] = field(default_factory=set)  # annotations to leave out rather than lose the others


@dataclass(frozen=True)
class DeviceSummary:
    """One device. The fields from `resource` on are set only where no scheduler's register has them."""

    id: str
    vendor: str
    index: int = 0
    count: int = 0  # 0 when it is not offered; a cordon does not change it
    fault: str = ""
    cordoned: bool = False
    memory_unit: int = 1  # MiB in one unit of the register's
    bus: str = ""
    resource: str = ""
    whole_resource: str = ""
    model: str = ""
    memory: int = 0
    cores: int = 0
    holders: tuple[tuple[str, str, int, int], ...] = ()  # pod, container, MiB and cores
    published_as: str = ""  # its name in a ResourceSlice; `resource` is then its DeviceClass
    sizes: tuple[int, ...] = ()  # in MiB, where a claim's memory is rounded up to one of them
    remedy: str = ""  # of the fault; earlier releases gave none
    mode: str = Mode.SHARED.value  # this and the following come from its policy, and are set for every device
    reserved_as: str = ""  # the resource name that a rule has given it
    becomes: str = ""  # the policy that takes effect once it is empty; it is cordoned until then
    waits_for: tuple[str, ...] = ()


def basics(device: Device) -> DeviceSummary:
    """Returns what the Node says of every device, whoever hands it out."""
    awaited = device.pending.waits_for if device.pending else ()
    if len(awaited) > _MOST_AWAITED:
        awaited = (*awaited[:_MOST_AWAITED], f"{len(awaited) - _MOST_AWAITED} more")
    return DeviceSummary(
        id=device.id,
        vendor=device.vendor,
        index=device.index,
        count=device.shares,
        fault=printable(device.fault or "", _FAULT_LENGTH),
        cordoned=device.cordoned,
        bus=pci_address(device.bus_id) if device.bus_id else "",
        remedy=device.fault.remedy.value if device.fault else "",
        mode=device.policy.mode.value,
        reserved_as=device.policy.resource_name,
        becomes=str(device.pending.policy) if device.pending else "",
        waits_for=awaited,
    )


def _described(device: Device, resources: Sequence[Resource], allocations: Sequence[Allocation]) -> DeviceSummary:
    here = [resource for resource in resources if resource.unit_kind is not UnitKind.TALLY and resource.find(device.id)]
    if not here or here[0].scheduled:
        return replace(basics(device), memory_unit=here[0].memory_unit_mib if here else 1)
    by_kind = {resource.unit_kind: resource.name for resource in here}
    return replace(
        basics(device),
        resource=by_kind.get(UnitKind.CORE, here[0].name),
        whole_resource=by_kind.get(UnitKind.DEVICE, "") if UnitKind.CORE in by_kind else "",
        model=device.model,
        memory=device.offered_memory_mib,
        cores=device.offered_cores,
        holders=tuple(
            (allocation.pod.key, allocation.container_name, share.memory_mib, share.cores)
            for allocation in allocations
            for share in allocation.shares
            if allocation.pod and share.device == device.id and not (allocation.container and allocation.container.done)
        ),
    )


def with_holders(inventories: Iterable[Inventory], allocations: Sequence[Allocation]) -> list[DeviceSummary]:
    return [_described(device, found.resources, allocations) for found in inventories for device in found.devices]


def encode(described: Iterable[DeviceSummary]) -> str:
    """Returns the annotation's value. Fields at their defaults are left out, to keep it small."""
    defaults = {key.name: key.default for key in fields(DeviceSummary)}
    entries = [{key: value for key, value in vars(device).items() if value != defaults[key]} for device in described]
    return compact_json(entries)


def decode(annotations: Mapping[str, str]) -> dict[str, DeviceSummary]:
    try:
        described = conform(list[DeviceSummary], load_json(annotations.get(DEVICES, "[]"), DEVICES))
        return {device.id: device for device in described}
    except ValueError as error:
        raise ParseError(f"{DEVICES} cannot be read: {printable(' '.join(str(error).split()), 120)}") from None


def policies(annotations: Mapping[str, str]) -> dict[str, Policy]:
    """Returns the policies that a daemon has published, by device id. An unreadable annotation has none."""
    try:
        summaries = decode(annotations).values()
        return {device.id: Policy(mode=Mode(device.mode), resource_name=device.reserved_as) for device in summaries}
    except (ParseError, ValueError):
        return {}


def tells_of_claims(node: Node) -> bool:
    return '"published_as"' in node.annotations.get(DEVICES, "")


def cordoned_ids(annotations: Mapping[str, str], keys: Iterable[str]) -> frozenset[str]:
    return frozenset(name.strip() for key in keys for name in annotations.get(key, "").split(",")) - {""}


def label_keys(vendor: str) -> Iterator[str]:
    return (f"hami-plugin.io/{vendor}.{name}" for name in _LABELS)


def labels(found: Inventory) -> dict[str, str | None]:
    """Returns a vendor's labels, with None for one that must be absent. A fault or a cordon changes none of them."""
    offered = [device for device in found.devices if device.shares]
    if not offered:
        return dict.fromkeys(label_keys(found.vendor))
    models = {device.model for device in offered}
    is_divided = any(device.shares > 1 or device.parent for device in offered)
    sharing = found.sharing if is_divided else "whole"
    values = (
        "true",
        models.pop() if len(models) == 1 else "mixed",
        str(min(device.memory_mib or 0 for device in offered) or ""),
        str(len(offered)),
        found.driver,
        sharing if len({device.policy.mode for device in offered if not device.parent}) <= 1 else "mixed",
    )
    cleaned = (re.sub(r"[^A-Za-z0-9_.]+", "-", value)[:63].strip("-_.") or None for value in values)
    return dict(zip(label_keys(found.vendor), cleaned, strict=True))


def metadata(inventories: Iterable[Inventory], described: Sequence[DeviceSummary]) -> Metadata:
    inventories = list(inventories)
    return {
        "labels": {key: value for found in inventories for key, value in labels(found).items()},
        "foreign_labels": {key: value for found in inventories for key, value in found.foreign_labels.items()},
        "annotations": {DEVICES: encode(described) if described else None},
    }


def changes(node: Node, wanted: Metadata) -> Metadata:
    """Returns the labels and annotations in which the Node differs from what is wanted."""
    if wanted:
        allowed, record = foreign_labels.plan(node, wanted.get("foreign_labels", {}))
        wanted = {
            "labels": wanted.get("labels", {}) | allowed,
            "annotations": wanted.get("annotations", {}) | {foreign_labels.RECORD: record},
        }
    present = {"labels": node.labels, "annotations": node.annotations}
    differing = {
        part: {key: value for key, value in values.items() if present[part].get(key) != value}
        for part, values in wanted.items()
    }
    return {part: values for part, values in differing.items() if values}
