"""The vendor's part of a DRA driver: its names, how it shows a device, and how it reads a booking."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hami_plugin.host.system import pci_address
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import MIB, Device, Resource
from hami_plugin.model.pods import Container, Json

MEMORY = "memory"
CORES = "cores"
SHARES = "shares"


class Version(str):
    """An attribute that selectors compare as a semantic version."""

    @classmethod
    def of(cls, text: str) -> "Version":
        """Makes a version of three numbers without leading zeros, since the API server takes nothing else."""
        numbers = [*map(int, re.findall(r"[0-9]{1,9}", text)), 0, 0, 0]
        return cls(".".join(map(str, numbers[:3])))


Attributes = dict[str, str | int]


class Capacity(NamedTuple):
    """An amount that claims share."""

    total: int
    choices: Sequence[int]  # what a claim's amount is rounded up to
    default: int | None = None  # for a claim that names no amount; None stands for the largest choice


class NodeFacts(NamedTuple):
    """What a device's attributes need to know of its node."""

    labels: Mapping[str, str]
    driver_version: str


@dataclass(frozen=True)
class DraProfile:
    """Publishes any vendor's devices, shared by memory. Subclasses use the names of an upstream driver."""

    vendor: str
    name: str
    device_class: str
    kind_attribute: str = "type"  # the class selects by it, and so leaves out the padding
    aliases: tuple[str, ...] = ()  # upstream drivers whose DeviceClass, of their name, and parameters it serves too
    rivals: tuple[str, ...] = ()  # other drivers that hand out the same hardware
    plugin_resources: tuple[str, ...] = ()  # glob patterns of what device plugins call it
    linked: bool = True
    by_core: bool = False  # `cores` counts cores, and is no percentage

    def serves(self, device: Device) -> bool:
        return True

    def resource(self, resources: Sequence[Resource], ids: Collection[str]) -> Resource:
        """Gathers the devices with these ids from the vendor's resources into one."""
        ours = [each for each in resources if any(device.id in ids for device in each.devices)]
        devices = {device.id: device for each in ours for device in each.devices if device.id in ids}
        return replace(ours[0], devices=tuple(devices.values()), scheduled=True)

    def device_number(self, device: Device) -> int | None:
        """Returns the number that a new card's name should have, or None while that is unknown."""
        return device.index

    def device_name(self, device: Device, number: int) -> str | None:
        """Returns a DNS label whose first digits are the card's number, or None while a fact for it is unknown."""
        return f"device-{number}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        """Returns a device's attributes. All devices need the same names, since a selector fails on a missing one."""
        return {"type": "device", "uuid": device.id, "index": device.index, "productName": device.model}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return {MEMORY: any_memory(device)} if device.offered_memory_mib else {}

    def is_shareable(self, device: Device) -> bool:
        return device.shares > 1

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        """Turns consumed capacity into a share. `taken` has the device's cores that others hold. Raises Refusal."""
        memory = consumed.get(MEMORY, device.offered_memory_mib * MIB)
        return Share(device.id, -(-memory // MIB))

    def vetting_terms(self, resource: Resource, shares: Sequence[Share]) -> tuple[Resource, int]:
        """Returns the resource and the count that the vendor validates these shares against. Raises Refusal."""
        return resource, len(shares)

    def check_users(self, shares: Sequence[Share], users: Sequence[Container], overlap: bool) -> None:
        """Raises Refusal unless these containers can get the shares. `overlap` says that two can run at once."""

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        """Whether a claim's opaque parameters are understood. Raises Refusal where they cannot be met."""
        return False


def pci_attributes(device: Device) -> Attributes:
    """Returns the standard PCI attributes that are known. Other drivers' devices would match a blank one."""
    known = {
        "pciBusID": pci_address(device.bus_id) if device.bus_id else None,
        "pcieRoot": device.traits.get("pcie_root") or None,
        "numaNode": device.numa_node,
    }
    return {f"resource.kubernetes.io/{name}": value for name, value in known.items() if value is not None}


def for_selectors(total: int) -> Capacity:
    """Returns a capacity that selectors can read and that no claim consumes, so that it never prevents sharing."""
    return Capacity(total, [0])


def any_memory(device: Device) -> Capacity:
    total = device.offered_memory_mib * MIB
    return Capacity(total, range(MIB, total + 1, MIB))


def memory_and_percent(device: Device) -> dict[str, Capacity]:
    """Returns a card's capacities. A claim that names nothing books all memory, and so needs no cores to be alone."""
    percent = Capacity(device.offered_cores, range(min(100, device.offered_cores) + 1), default=0)
    return {MEMORY: any_memory(device), CORES: percent}


def with_percent(share: Share, device: Device, consumed: Mapping[str, int]) -> Share:
    """Adds the booked cores to a share. One with all the memory and no core limit has the whole device."""
    cores = consumed.get(CORES, 0)
    is_whole = not cores and share.memory_mib >= device.offered_memory_mib
    return replace(share, cores=min(100, device.offered_cores) if is_whole else cores)
