"""What a DRA driver is made of: its names, how it shows a device, and how it reads a booking."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import MIB, Device, Resource
from hami_plugin.model.pods import ClaimUse, Json

MEMORY = "memory"
CORES = "cores"
SHARES = "shares"


class Version(str):
    """An attribute that selectors compare as a semantic version."""

    @classmethod
    def of(cls, text: str) -> "Version":
        """The API server takes three numbers without leading zeros, and nothing else."""
        numbers = [*map(int, re.findall(r"[0-9]{1,9}", text)), 0, 0, 0]
        return cls(".".join(map(str, numbers[:3])))


Attributes = dict[str, str | int]


class Capacity(NamedTuple):
    """An amount that claims share. One that names none takes the most that it could name."""

    total: int
    choices: Sequence[int]  # what a claim's amount is rounded up to


class NodeFacts(NamedTuple):
    """What a device's attributes need to know of its node."""

    labels: Mapping[str, str]
    driver_version: str


@dataclass(frozen=True)
class DraProfile:
    """As it stands it serves any vendor, by memory. Subclasses speak as an upstream driver does."""

    vendor: str
    name: str
    device_class: str
    kind_attribute: str = "type"  # the class selects by it, and so leaves out the padding
    rivals: tuple[str, ...] = ()  # other drivers that hand out the same hardware
    plugin_resources: tuple[str, ...] = ()  # glob patterns of what device plugins call it
    linked: bool = True
    by_core: bool = False  # `cores` counts cores, and is no percentage

    def serves(self, device: Device) -> bool:
        return True

    def resource(self, resources: Sequence[Resource]) -> Resource | None:
        """All that this driver has to give, as one offer."""
        ours = [each for each in resources if each.vendor == self.vendor and any(map(self.serves, each.devices))]
        devices = {d.id: d for each in ours for d in each.devices if self.serves(d) and self.device_name(d)}
        return replace(ours[0], devices=tuple(devices.values()), scheduled=True) if devices else None

    def device_name(self, device: Device) -> str | None:
        """A DNS label; None while what it is made from is unknown."""
        return f"device-{device.index}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        """The same names for every device, since a selector fails on one that a device lacks."""
        return {"type": "device", "uuid": device.id, "index": device.index, "productName": device.model}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return {MEMORY: any_memory(device)} if device.offered_memory_mib else {}

    def is_shareable(self, device: Device) -> bool:
        return device.shares > 1

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        """`taken` are the device's cores that others hold. Raises Refusal."""
        memory = consumed.get(MEMORY, device.offered_memory_mib * MIB)
        return Share(device.id, -(-memory // MIB))

    def vetting_terms(self, resource: Resource, shares: Sequence[Share]) -> tuple[Resource, int]:
        """The offer and the count that the vendor judges these shares by. Raises Refusal."""
        return resource, len(shares)

    def check_users(self, shares: Sequence[Share], users: Sequence[ClaimUse]) -> None:
        """`users` are the containers that get these vetted shares. Raises Refusal."""

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        """Whether a claim's opaque parameters are understood. Raises Refusal where they cannot be met."""
        return False


def any_memory(device: Device) -> Capacity:
    total = device.offered_memory_mib * MIB
    return Capacity(total, range(MIB, total + 1, MIB))


def memory_and_percent(device: Device) -> dict[str, Capacity]:
    percent = Capacity(device.offered_cores, range(min(100, device.offered_cores) + 1))
    return {MEMORY: any_memory(device), CORES: percent}


def with_percent(share: Share, device: Device, consumed: Mapping[str, int]) -> Share:
    return replace(share, cores=consumed.get(CORES, min(100, device.offered_cores)))
