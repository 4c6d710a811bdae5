"""Devices, and the kubelet resources that they are offered as."""

import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hami_plugin.model.faults import Fault
from hami_plugin.model.policy import PendingChange, Policy
from hami_plugin.model.problems import Problem


class Link(NamedTuple):
    """The path between two devices."""

    name: str  # as the vendor's CLI prints it
    score: int  # higher is faster; FABRIC_SCORE and up bypasses PCIe


FABRIC_SCORE = 100
MIB = 1 << 20


class Usage(NamedTuple):
    """What the driver says is in use of a whole device."""

    memory_mib: int | None = None
    busy_percent: int | None = None


@dataclass(frozen=True)
class Profile:
    """A hardware partition that a device can be cut into on demand."""

    name: str
    memory_mib: int
    core_percent: int
    slices: int
    starts: tuple[int, ...]
    size: int


class Slice(NamedTuple):
    """A fixed size that a device can be cut to."""

    memory_mib: int
    name: str


@dataclass(frozen=True)
class Device:
    """One card, chip or fixed partition: what was measured, and what is offered of it."""

    vendor: str
    id: str
    index: int
    model: str  # as the vendor's CLI names it
    shares: int  # how many containers may use it at once; 0 when it is not offered
    memory_mib: int | None = None  # measured
    cores: int | None = None
    fault: Fault | None = None
    bus_id: str | None = None
    numa_node: int | None = None
    minor: int | None = None  # N in the name of its device file
    links: Mapping[str, Link] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # other ids that an assignment may call it by
    offered_memory_mib: int = 0  # what schedulers may hand out, after scaling
    offered_cores: int = 0
    mode: str = ""
    group: int | None = None  # devices that can run one job together
    profiles: tuple[Profile, ...] = ()
    usage: Usage = field(default=Usage(), compare=False)
    memory_busy_percent: int | None = field(default=None, compare=False)
    parent: str | None = None  # the device that a fixed partition lies on
    slot: str = ""  # how the vendor's CLI addresses it
    card: int | None = None  # the index that a filter calls it by, where that is not `index`
    listed: bool = field(default=True, compare=False)  # the last probe found it, so its index is current
    hidden: bool = False  # the operator's filter keeps it from pods
    cordoned: bool = False  # closed to new pods, while its own run on
    policy: Policy = field(default_factory=Policy)  # the one in force
    pending: PendingChange | None = None  # the device is cordoned meanwhile
    slices: tuple[Slice, ...] = ()  # the only sizes below the whole that it can be cut to, smallest first
    traits: Mapping[str, str] = field(default_factory=dict)  # further facts, by the vendor's names for them

    @property
    def healthy(self) -> bool:
        return self.fault is None


class UnitKind(enum.Enum):
    """What one kubelet id of a resource stands for."""

    SHARE = enum.auto()  # one of a device's `shares`
    DEVICE = enum.auto()
    CORE = enum.auto()
    TALLY = enum.auto()  # an amount that is only counted, such as a MiB


class Shape(enum.Enum):
    """Which sets of devices one container can use together."""

    ANY = "any devices"
    GROUP = "devices of one link group"
    PAIRS = "both chips of each card"
    RUN = "devices with consecutive indexes"
    ALIGNED_RUN = "1, 4, 8 or 16 consecutive devices, starting at a multiple of that number"


class Unit(NamedTuple):
    """One kubelet id, and the device that it lies on."""

    id: str
    device: Device
    number: int


@dataclass(frozen=True)
class Resource:
    """One kubelet resource. The kubelet's list and the node annotations both come from it."""

    vendor: str
    name: str
    word: str  # the vendor word in annotation keys and assignments
    devices: tuple[Device, ...]
    scheduled: bool  # a scheduler picks the devices, and the kubelet's ids are only tokens
    unit_kind: UnitKind = UnitKind.SHARE
    unit_format: str = "{id}-{number}"
    tallies: tuple[int, ...] = ()  # per device, for UnitKind.TALLY
    shape: Shape = Shape.ANY
    numa_hints: bool = False
    spreads: bool = False  # without a scheduler or --share-policy, a share goes to the emptiest device
    memory_unit_mib: int = 1
    memory_resource: str | None = None
    rival_sockets: tuple[str, ...] = ()  # glob patterns of other plugins' sockets for this resource
    unit_setting: str = "unit"  # the config key that sets `memory_unit_mib`
    totals: Mapping[str, int] = field(default_factory=dict)  # amounts to show in the node's status, by resource

    @functools.cached_property
    def units_by_id(self) -> Mapping[str, Unit]:
        return {unit.id: unit for unit in self.units()}

    @functools.cached_property
    def devices_by_name(self) -> Mapping[str, Device]:
        """Returns the offered devices by each of their ids."""
        return {name: device for device in self.devices if device.shares for name in (device.id, *device.aliases)}

    def counts(self) -> tuple[int, ...]:
        """Returns how many kubelet ids each device has."""
        if self.unit_kind is UnitKind.TALLY:
            return self.tallies
        return tuple(1 if self.unit_kind is UnitKind.DEVICE else device.shares for device in self.devices)

    def units(self) -> Iterator[Unit]:
        for device, count in zip(self.devices, self.counts(), strict=True):
            for number in range(count):
                serial = device.index * count + number
                yield Unit(self.unit_format.format(id=device.id, number=number, serial=serial), device, number)

    def find(self, device_id: str) -> Device | None:
        return next((device for device in self.devices if device_id == device.id or device_id in device.aliases), None)


@dataclass(frozen=True)
class Inventory:
    """All that one vendor has on this node."""

    vendor: str
    devices: tuple[Device, ...] = ()
    resources: tuple[Resource, ...] = ()
    problems: tuple[Problem, ...] = ()
    absence: str | None = None  # why this machine is taken to have none of the vendor's devices
    driver: str = ""  # its version
    sharing: str = ""  # one word for how a device is divided
    foreign_labels: Mapping[str, str | None] = field(default_factory=dict)  # for the Node; None removes one of ours
