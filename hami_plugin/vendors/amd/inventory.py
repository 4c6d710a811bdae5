"""Turns cards into devices, and groups those into the resources of ROCm's device plugin. Pure functions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import FABRIC_SCORE, Device, Inventory, Link, Resource
from hami_plugin.model.faults import Fault
from hami_plugin.model.problems import Problem
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.model.topology import PCIE_SCORES
from hami_plugin.vendors.amd import models
from hami_plugin.vendors.amd.cards import Card, Gpu
from hami_plugin.vendors.amd.config import WORD, Settings
from hami_plugin.vendors.amd.health import Reading

VENDOR = "amd"
UNITS_PER_GROUP = "units_per_group"  # a trait
_SAME_CARD = Link("CARD", 3 * FABRIC_SCORE)
_DIRECT = Link("xGMI", FABRIC_SCORE + 20)
_SAME_HIVE = Link("HIVE", FABRIC_SCORE)
_RIVAL_SOCKETS = ("amd.com_gpu", "amd.com_?px_nps*")  # of ROCm's plugin and of HAMi's
_CHOSEN_BY_KUBELET = "::"  # in a kubelet id, where that is the device and no mere token


def _link(card: Card, other: Card) -> Link:
    if card is other:
        return _SAME_CARD
    if other.bus in card.xgmi_peers:
        return _DIRECT
    if card.hive and card.hive == other.hive:
        return _SAME_HIVE
    name = "NODE" if card.numa_node == other.numa_node else "SYS"
    return Link(name, PCIE_SCORES[name])


def _gpu_device(whole: Device, card: Card, gpu: Gpu, cards: Sequence[Card]) -> Device:
    """Describes what pods can get of a card: all of it, or one partition."""
    links = {
        other.id_of(peer): link
        for other in cards
        for link in [_link(card, other)]
        for peer in other.gpus
        if peer is not gpu
    }
    return replace(
        whole,
        id=card.id_of(gpu),
        parent=card.id if card.is_partitioned else None,
        memory_mib=gpu.memory_mib,
        cores=gpu.compute_units,
        minor=gpu.render_minor,
        links=links,
        aliases=(gpu.rocm_id,) if gpu.rocm_id else (),
        traits={
            "mode": card.mode,
            "partition": str(gpu.partition),
            "device_id": f"0x{card.device_id:04x}",
            "product_name": card.product_name,
            "pcie_root": card.pcie_root,
            "simds": str(gpu.simds),
            UNITS_PER_GROUP: str(models.units_per_group(card.gfx_version)),
        },
    )


def as_devices(cards: Sequence[Card], readings: Mapping[str, Reading], faults: Mapping[str, Fault]) -> list[Device]:
    """Returns each card, followed by its partitions if it has any. The readings and faults are by device id."""
    devices = []
    for index, card in enumerate(cards):
        sizes = [gpu.memory_mib for gpu in card.gpus]
        whole = Device(
            vendor=VENDOR,
            id=card.id,
            index=index,
            model=card.model,
            shares=0,
            memory_mib=sum(filter(None, sizes)) if all(sizes) else None,
            cores=sum(gpu.compute_units for gpu in card.gpus),
            bus_id=card.bus,
            numa_node=card.numa_node,
            minor=card.gpus[0].render_minor,
            listed=card.id in readings,
        )
        devices += [whole] if card.is_partitioned else []
        devices += [_gpu_device(whole, card, gpu, cards) for gpu in card.gpus]
    unread = Reading()
    return [
        replace(
            device,
            fault=faults.get(device.id),
            usage=readings.get(device.id, unread).usage,
            memory_busy_percent=readings.get(device.id, unread).memory_busy_percent,
        )
        for device in devices
    ]


def _is_held_unscheduled(device: Device, in_use: IdsInUse) -> bool:
    """Tells whether a pod has the device from the kubelet's own choice, through ROCm's plugin or through this one."""
    prefix = device.id + _CHOSEN_BY_KUBELET
    return any(name in device.aliases or name.startswith(prefix) for name in in_use.ids)


class InventoryBuilder:
    """Names and divides the devices as the settings say."""

    def __init__(self, settings: Settings, capabilities: SchedulerCapabilities, in_use: IdsInUse) -> None:
        self._settings = settings
        self._capabilities = capabilities
        self._in_use = in_use
        self._problems: list[Problem] = []

    def inventory(self, devices: Sequence[Device]) -> Inventory:
        partitioned = {device.parent for device in devices}
        usable = [device for device in devices if device.id not in partitioned and not device.hidden]
        names = self._resource_names(usable)
        offered = {device.id: self._divided(device, names[device.id]) for device in usable}
        by_name = defaultdict(list)
        for device in offered.values():
            by_name[names[device.id]].append(device)
        if offered and self._capabilities.has_device_config and not self._settings.is_release_known:
            self._warn(
                "HAMi's device config has no `amd` block, so whole GPUs are offered and the kubelet picks them. HAMi "
                "2.10 and later will not schedule them so; give the daemon HAMi's device config, or set --amd-shares"
            )
        return Inventory(
            VENDOR,
            devices=tuple(offered.get(device.id, device) for device in devices),
            resources=tuple(self._resource(name, members) for name, members in by_name.items()),
            problems=tuple(dict.fromkeys(self._problems)),
            sharing="compute-units" if any(device.shares > 1 for device in offered.values()) else "partitions",
        )

    def _warn(self, message: str) -> None:
        self._problems.append(Problem("ConfigWarning", message, VENDOR))

    def _resource_names(self, devices: Sequence[Device]) -> dict[str, str]:
        """Returns each device's resource by its id.

        Where the cards' modes differ, ROCm's plugin exits unless it names resources by mode. A pod that is given its
        device by the kubelet cannot say what size it needs, so the partitions then get the names of their modes.
        """
        settings = self._settings
        modes = {device.traits["mode"] if device.parent else "" for device in devices}
        must_tell_apart = len(modes) > 1 and not (settings.scheduled or self._capabilities.selects_by_attributes)
        names = {}
        for device in devices:
            mode = device.traits["mode"]
            by_mode = mode and (settings.names_by_mode or (must_tell_apart and device.parent))
            names[device.id] = f"amd.com/{mode}" if by_mode else settings.family.resource
        return names

    def _divided(self, device: Device, resource: str) -> Device:
        compute_units = device.cores or 0
        most = compute_units // int(device.traits[UNITS_PER_GROUP]) if device.memory_mib else 1
        shares = min(self._share_count(device, resource), max(1, most))
        return replace(device, shares=shares, offered_memory_mib=device.memory_mib or 0, offered_cores=compute_units)

    def _share_count(self, device: Device, resource: str) -> int:
        settings = self._settings
        is_hamis = resource == settings.family.resource and not device.policy.resource_name
        if is_hamis and settings.scheduled:
            if _is_held_unscheduled(device, self._in_use):
                message = f"{device.id} is not offered until its pod ends, because HAMi has no record of that pod on it"
                self._problems.append(Problem("DeviceHeld", message, VENDOR, device.id))
                return 0
            return device.policy.shares(settings.split_count)
        wanted = device.policy.shares(1)
        if wanted > 1 and self._capabilities.selects_by_attributes:
            self._warn("devicesplitcount has no effect on AMD GPUs, since a claim takes a whole card or partition")
            return 1
        if wanted > 1 and is_hamis and self._capabilities.has_device_config:
            self._warn(
                "devicesplitcount has no effect on AMD GPUs, since HAMi before 2.10 would take each share for a card; "
                "upgrade HAMi, or give these devices a resourceName"
            )
            return 1
        return wanted

    def _resource(self, name: str, devices: Sequence[Device]) -> Resource:
        family = self._settings.family
        scheduled = self._settings.scheduled and name == family.resource
        return Resource(
            vendor=VENDOR,
            name=name,
            word=WORD,
            devices=tuple(devices),
            scheduled=scheduled,
            unit_format="{id}-{number}" if scheduled else f"{{id}}{_CHOSEN_BY_KUBELET}{{number}}",
            numa_hints=not scheduled,
            memory_resource=family.memory_resource if scheduled else None,
            rival_sockets=_RIVAL_SOCKETS,
        )
