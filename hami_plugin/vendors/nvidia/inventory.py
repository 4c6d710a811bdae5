"""Builds the node's NVIDIA devices and resources from its cards, MIG instances and settings."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from hami_plugin.model.devices import Device, Inventory, Link, Resource, UnitKind, Usage
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.policy import Mode
from hami_plugin.model.problems import Problem
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.model.topology import PCIE_SCORES
from hami_plugin.vendors.nvidia import mig_profiles
from hami_plugin.vendors.nvidia.config import UNIT_SETTING, Settings
from hami_plugin.vendors.nvidia.dynamic_mig import MigLayouts
from hami_plugin.vendors.nvidia.gpus import Gpus
from hami_plugin.vendors.nvidia.mig_cli import Instance
from hami_plugin.vendors.nvidia.mig_devices import MigDevice

WORD = "NVIDIA"
TIME_SLICED_IDS = "{id}::{number}"


def link_score(name: str, same_numa_node: bool) -> int:
    """Scores a link with upstream's weights. `topo -m` hides an NVLink's PCIe path, so NUMA nodes stand in for it."""
    if nvlinks := re.fullmatch(r"NV([0-9]{1,2})", name):
        return 100 * int(nvlinks[1]) + PCIE_SCORES["NODE" if same_numa_node else "SYS"]
    return PCIE_SCORES.get(name, 0)


def as_devices(
    vendor: str,
    gpus: Gpus,
    faults: Mapping[str, Fault | None],
    instances: Sequence[MigDevice],
    traits: Mapping[str, Mapping[str, str]],
) -> list[Device]:
    """Returns the cards, and after them the MIG instances that lie on them."""
    peers = gpus.by_uuid
    cards = {
        gpu.uuid: Device(
            vendor=vendor,
            id=gpu.uuid,
            index=gpu.index,
            model=gpu.name,
            shares=0,
            memory_mib=gpu.memory_mib,
            cores=100,
            fault=faults.get(gpu.uuid),
            listed=gpu.uuid in gpus.rows,
            bus_id=gpu.bus_id,
            numa_node=gpu.numa_node,
            minor=gpu.minor,
            links={
                peer: Link(name, link_score(name, peers[peer].numa_node == gpu.numa_node))
                for peer, name in gpu.links.items()
                if peer in peers
            },
            usage=gpus.usage(gpu.uuid),
            memory_busy_percent=gpus.memory_busy_percent(gpu.uuid),
            traits=traits.get(gpu.uuid, {}),
        )
        for gpu in gpus.in_order()
    }
    partitions = [
        replace(
            card,
            id=instance.uuid,
            model=f"{card.model} MIG {instance.profile}",
            memory_mib=instance.memory_mib,
            links={},
            parent=card.id,
            usage=Usage(),
            memory_busy_percent=None,
            traits={
                **card.traits,
                **traits.get(instance.uuid, {}),
                "parent_model": card.model,
                "profile": instance.profile,
            },
        )
        for instance in instances
        if (card := cards.get(instance.gpu)) and peers[card.id].mig_enabled
    ]
    return [*cards.values(), *partitions]


@dataclass(frozen=True, kw_only=True)
class InventoryBuilder:
    """Divides the cards as the settings say, and groups them into resources."""

    vendor: str
    capabilities: SchedulerCapabilities
    settings: Settings
    gpus: Gpus
    mig_layouts: Mapping[str, MigLayouts]
    foreign: Mapping[str, Sequence[Instance]]
    in_use: Collection[str]  # ids

    def inventory(self, known: Sequence[Device]) -> Inventory:
        problems: list[Problem] = []
        known = [replace(device, mode=self._mode(device)) for device in known]
        partitioned = {device.parent for device in known if device.parent}
        cards = [self._card(card, card.id in partitioned, problems) for card in known if not card.parent]
        first_index = max((card.index for card in cards), default=0) + 1
        visible = [device for device in known if device.parent and not device.hidden]
        instances = [
            replace(device, index=index, shares=1, offered_memory_mib=device.memory_mib or 0, offered_cores=100)
            for index, device in enumerate(visible, first_index)
        ]
        # HAMi takes every MIG card of a node for unhealthy if a pod has an instance on one that is not listed.
        held = [card.id for card in cards if self.settings.makes_instances(card) and card.id in self.in_use]
        as_gpus = [card for card in cards if card.shares or card.id in held]
        by_resource = {self.settings.resource: as_gpus}
        for device in instances:
            if self.settings.mig_strategy == "mixed":
                profile = device.traits["profile"].replace("+", ".")
                by_resource.setdefault(f"nvidia.com/mig-{profile}", []).append(device)
            else:
                as_gpus.append(device)
        if self.settings.mig_strategy == "single" and instances and len({device.model for device in as_gpus}) > 1:
            message = "--mig-strategy single needs MIG instances of one profile on every card; use mixed instead"
            problems.append(Problem("MigLayoutInvalid", message, self.vendor, blocking=True))
            by_resource = {}
        resources = [
            sliced
            for resource_name, devices in by_resource.items()
            if devices
            for resource in self._resources(resource_name, devices)
            for sliced in self._time_sliced(resource)
            if sliced.devices
        ]
        problems += self._unmatched_slicing([name for name, devices in by_resource.items() if devices])
        offered = {device.id: device for resource in resources for device in resource.devices}
        devices = tuple(offered.get(device.id, device) for device in (*cards, *instances))
        modes = [card.mode for card in cards if card.shares] or [self.settings.mode]
        mode = "time-slicing" if self.settings.time_slicing.replicas else modes[0]
        sharing = "static-mig" if partitioned else mode
        counted = [device for device in offered.values() if device.shares and not device.policy.resource_name]
        labels = _opencost_labels(counted if self.settings.opencost_labels else [])
        return Inventory(
            self.vendor, devices, tuple(resources), tuple(problems), sharing=sharing, foreign_labels=labels
        )

    def _mode(self, device: Device) -> str:
        """Returns the mode that HAMi's register shows, and that pods select by."""
        if device.policy.mode is not Mode.SHARED and not device.parent:
            return device.policy.mode.value
        return "hami-core" if self.settings.mode == "mig" else self.settings.mode

    def _time_sliced(self, resource: Resource) -> list[Resource]:
        """Gives a time-sliced resource the ids and the name that NVIDIA's plugin gives it. Returns any other as is.

        Where time-sliced cards get a name of their own, the whole ones stay under the plain name.
        """
        slicing = self.settings.time_slicing
        if resource.name not in slicing.replicas:
            return [resource]
        replicas = slicing.replicas[resource.name]
        devices = [replace(device, shares=device.policy.shares(replicas)) for device in resource.devices]
        plain = [device for device in devices if slicing.suffix and device.policy.mode is Mode.WHOLE]
        sliced = replace(
            resource,
            name=resource.name + slicing.suffix,
            devices=tuple(device for device in devices if device not in plain),
            unit_format=TIME_SLICED_IDS,
            rival_sockets=_upstream_sockets(resource.name + slicing.suffix),
            spreads=slicing.spreads,
        )
        return [sliced, replace(resource, devices=tuple(plain))]

    def _unmatched_slicing(self, resource_names: list[str]) -> list[Problem]:
        """Reports time-slicing that matches nothing. A single unmatched name is usual, and meant for other nodes."""
        named = self.settings.time_slicing.replicas.keys()
        if not (named and resource_names and named.isdisjoint(resource_names)):
            return []
        message = (
            f"no device is time-sliced, because sharing.timeSlicing names {', '.join(named)} and this node has "
            f"{', '.join(resource_names)}; check the names and migStrategy"
        )
        return [Problem("ConfigWarning", message, self.vendor)]

    def _card(self, card: Device, has_instances: bool, problems: list[Problem]) -> Device:
        """Gives a card its shares, or adds to `problems` why it gets none."""
        settings = self.settings
        is_scheduled = self.capabilities.scheduled and not card.policy.resource_name
        gpu = self.gpus.by_uuid[card.id]
        memory = gpu.memory_mib or settings.fallback_memory_mib
        if card.hidden:
            code = "DeviceFiltered"
            reason = "filterdevices hides it"
        elif (
            not memory
            and not self.capabilities.selects_by_attributes
            and (is_scheduled or card.policy.shares(settings.split_count) > 1)
        ):
            code = "MemoryUnknown"
            reason = "the driver reports no memory size; set preConfiguredDeviceMemory to the MiB that pods may use"
        elif settings.makes_instances(card):
            rows, placements = self.mig_layouts.get(gpu.uuid, ([], {})) if gpu.mig_enabled else ([], {})
            allowed = settings.allowed_profiles(gpu.name, [row.name for row in rows])
            count, profiles = mig_profiles.offered_profiles(allowed, rows, placements, self.foreign.get(gpu.uuid, ()))
            if count:
                filled = Fault(
                    "other MIG instances fill it, which this daemon did not make", Remedy.NONE, from_device=False
                )
                fault = card.fault or (None if profiles else filled)
                return replace(
                    card, shares=count, offered_memory_mib=memory, offered_cores=100, profiles=profiles, fault=fault
                )
            code = "MigUnavailable"
            reason = (
                "MIG is not switched on yet"
                if settings.may_partition(gpu.name) and self.gpus.can_partition(gpu.uuid) and not gpu.mig_enabled
                else "it has no MIG profile, or migProfileAllowlist allows none of them"
            )
        elif gpu.mig_enabled and has_instances:
            if card.policy.mode is Mode.WHOLE or card.policy.split_count:
                message = (
                    f"{gpu.uuid} (index {gpu.index}) has MIG instances, so they are offered whatever its rule says"
                )
                problems.append(Problem("ConfigWarning", message, self.vendor, gpu.uuid))
            return card
        elif card.policy.mode is Mode.MIG:
            code = "MigUnavailable"
            reason = f"its mode is mig, but {settings.why_no_dynamic_mig}"
        elif gpu.mig_enabled:
            code = "MigUnavailable"
            reason = (
                "MIG is on, so it cannot be used whole; make instances and set --mig-strategy, give it the mode mig, "
                f"or run `nvidia-smi -i {gpu.uuid} -mig 0`"
            )
        else:
            return self._shared(card, memory)
        message = f"{gpu.uuid} (index {gpu.index}) is not offered: {reason}"
        problems.append(Problem(code, message, self.vendor, gpu.uuid))
        return card

    def _shared(self, card: Device, memory: int) -> Device:
        """Gives a card without MIG its shares. A whole card is never oversubscribed, since nobody shares it."""
        settings = self.settings
        most = 1 if card.policy.mode is Mode.WHOLE else math.inf
        unit = 1 if card.policy.resource_name else settings.memory_unit_mib
        scaled = int(memory * min(most, settings.memory_scaling))
        return replace(
            card,
            shares=card.policy.shares(settings.split_count) if memory else 1,  # nothing could size a smaller share
            offered_memory_mib=memory // unit * unit if self.capabilities.tallied else scaled,
            offered_cores=int(100 * min(most, settings.core_scaling)),
        )

    def _resources(self, resource_name: str, devices: list[Device]) -> list[Resource]:
        settings = self.settings
        capabilities = self.capabilities
        resource = Resource(
            vendor=self.vendor,
            name=resource_name,
            word=WORD,
            devices=tuple(devices),
            scheduled=capabilities.scheduled and resource_name == settings.resource,
            unit_format="{id}-{number}" if devices[0].id in self.gpus.by_uuid else "{id}",
            numa_hints=settings.numa_hints,
            memory_unit_mib=settings.memory_unit_mib if capabilities.tallied else 1,
            memory_resource=settings.memory_resource,
            rival_sockets=_upstream_sockets(resource_name),
            unit_setting=UNIT_SETTING,
        )
        if resource.scheduled and not capabilities.tallied and settings.reports_capacity:
            registered = [device for device in devices if not device.policy.resource_name]
            totals = {
                settings.memory_resource: sum(device.offered_memory_mib for device in registered),
                settings.core_resource: sum(device.offered_cores for device in registered),
            }
            return [replace(resource, totals=totals)]
        if not (capabilities.tallied and resource.scheduled):
            return [resource]
        unit = resource.memory_unit_mib
        amounts = {
            (settings.memory_resource, "memory"): [device.offered_memory_mib // unit for device in devices],
            (settings.core_resource, "core"): [device.offered_cores for device in devices],
        }
        return [resource] + [
            replace(
                resource,
                name=name,
                unit_kind=UnitKind.TALLY,
                scheduled=False,
                numa_hints=False,
                unit_format=f"{{id}}-{label}-{{number}}",
                tallies=tuple(tallies),
                rival_sockets=_upstream_sockets(name),
            )
            for (name, label), tallies in amounts.items()
        ]


def _opencost_labels(devices: Sequence[Device]) -> dict[str, str | None]:
    """Returns the two labels without which OpenCost takes every share of a card for a card."""
    return {
        "nvidia.com/gpu.count": str(len(devices)) if devices else None,
        "nvidia.com/gpu.replicas": str(max(device.shares for device in devices)) if devices else None,
    }


def _upstream_sockets(resource: str) -> tuple[str, ...]:
    return (f"nvidia-{resource.partition('/')[2]}.sock",)
