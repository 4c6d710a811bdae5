"""The immutable values that pass between vendors, scheduler dialects and the kubelet."""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hami_plugin.model.pods import Container, Pod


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
    fault: str | None = None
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
    cordoned: bool = False  # closed to new pods by the operator, while its own run on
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
    tallies: tuple[int, ...] = ()  # per device, for Grain.TALLY
    shape: Shape = Shape.ANY
    numa_hints: bool = False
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
        if self.unit_kind is UnitKind.TALLY:
            return self.tallies
        return tuple(1 if self.unit_kind is UnitKind.DEVICE else device.shares for device in self.devices)

    def units(self) -> Iterator[Unit]:
        for device, count in zip(self.devices, self.counts(), strict=True):
            for number in range(count):
                serial = device.index * count + number
                yield Unit(self.unit_format.format(id=device.id, number=number, serial=serial), device, number)

    def find(self, device_id: str) -> Device | None:
        return next((d for d in self.devices if d.id == device_id or device_id in d.aliases), None)


@dataclass(frozen=True)
class Problem:
    """Something that is wrong for as long as it is reported."""

    code: str  # stable, and used as an Event's reason
    message: str
    vendor: str | None = None
    device: str | None = None
    blocking: bool = False  # the node does not do its job, so the daemon is not ready

    def __str__(self) -> str:
        return f"{self.vendor}: {self.message}" if self.vendor else self.message


class RivalKind(enum.Enum):
    """Who a rival is."""

    OTHER_PLUGIN = enum.auto()  # or pods that hold the devices through the other front end
    NEWER_DAEMON = enum.auto()
    EARLIER_DAEMON = enum.auto()


class Rival(NamedTuple):
    """Someone else who serves a vendor's devices."""

    vendor: str
    kind: RivalKind
    resource: str = ""  # empty for all of the vendor's resources
    problem: Problem | None = None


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


@dataclass(frozen=True)
class Family:
    """One kind of device as the scheduler's config describes it. This is all that a command knows far from the node."""

    word: str
    resource: str  # counts its shares
    memory_resource: str | None = None
    core_resource: str | None = None
    whole_resource: str | None = None  # counts its devices, where a share is one core and assignments hold bit masks
    memory_mib: int | None = None
    cores: int | None = None
    shares: int | None = None
    slices: tuple[Slice, ...] = ()  # smallest first
    shares_setting: str = "share count"
    unit_setting: str = "unit"
    percent_resource: str | None = None  # asks for memory as a percentage of the device's
    memory_factor: int = 1  # the scheduler multiplies a request by it
    default_memory: int = 0  # for a request that names none; 0 is the whole device
    default_cores: int = 0


@dataclass(frozen=True)
class LimiterLayout:
    """Where the plugin that we stand in for puts a preloaded limiter, and what it tells it. The defaults are HAMi's."""

    below_hook_path: str = "/vgpu"  # from $HOOK_PATH to the library's folder
    caches: str = "containers"  # from there to the containers' folders
    earlier_caches: tuple[str, ...] = ()  # where its older releases kept them
    mounted_at: str | None = None  # the library's folder in a container, if not the host's
    oversubscribes_by_cores: bool = False  # else by memory
    sets_log_level: bool = True
    mounts_licence: bool = True
    opts_out_by_any_value: bool = False


@dataclass(frozen=True)
class SchedulerCapabilities:
    """How a scheduler wants a vendor's devices offered, and the habits of the plugin we stand in for."""

    scheduled: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # built-in config values that differ
    flags_beat_file: bool = True
    tallied: bool = False  # memory and cores are kubelet resources of their own
    partitions_on_demand: bool = False
    shared_cache: str | None = None  # where containers see the limiter's cache, if not beside the library
    limiter: LimiterLayout = LimiterLayout()
    has_device_config: bool = False  # it sizes shares by a config of its own, and not only by what the node publishes
    selects_by_attributes: bool = False  # a pod can ask for any kind of device that the node has, by its attributes
    requires_cdi: bool = False  # a container's edits reach the runtime only through CDI


@dataclass(frozen=True)
class Share:
    """The part of one device that one container gets."""

    device: str
    memory_mib: int = 0
    cores: int = 0  # a percentage, or a bit mask where cores are handed out one by one
    slots: frozenset[int] = frozenset()  # cores that nobody else may hold
    details: Mapping[str, Any] = field(default_factory=dict)  # vendor-specific, and untrusted
    booking: str = ""  # where several containers can use one share: equal for all that do


@dataclass(frozen=True, kw_only=True)
class AllocationRequest:
    """A checked request for one container."""

    resource: Resource
    shares: tuple[Share, ...]
    devices: tuple[Device, ...]  # one per share
    folder: str  # a file name that is this container's alone
    pod: Pod | None = None  # unknown at times when no scheduler is involved
    container: Container | None = None
    users: tuple[Container, ...] = ()  # every container that gets the grant, as far as they are known
    reusable: bool = False  # containers that start later get the same edits, and must share one limit


class Mount(NamedTuple):
    """A file or folder of the host that a container gets."""

    container_path: str
    host_path: str
    read_only: bool = True


@dataclass
class ContainerEdits:
    """What a container needs in order to use its shares."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    device_files: dict[str, str] = field(default_factory=dict)  # host path by container path
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)
    forced_env: dict[str, str] = field(default_factory=dict)  # must reach the runtime through CDI, to beat the pod's
    made: list[Mapping[str, Any]] = field(default_factory=list)  # per share: the partition made for it


class ProtectedVariable(NamedTuple):
    """An environment variable by which a container could leave its share."""

    name: str
    safe_value: str | None  # what to force it to; None where only leaving it out is safe
    is_harmless: Callable[[str], bool] = lambda value: False  # for other values than the granted one


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """Shares that a live container has been given."""

    vendor: str
    resource: str
    pod_uid: str
    container_name: str
    shares: tuple[Share, ...]  # empty when its assignment cannot be read
    pod: Pod | None = None
    container: Container | None = None
    response: bytes = b""  # what the kubelet stored, which a pod's owner cannot edit
    folder: str = ""  # as in its Claim

    @property
    def key(self) -> tuple[str, str, str]:
        return self.pod_uid, self.container_name, self.resource


@dataclass(frozen=True)
class Use:
    """What a container uses of one of its shares. A figure that was not measured is None."""

    allocation: Allocation
    position: int  # of the share
    memory_bytes: int | None = None
    busy_percent: int | None = None
    active_at: float | None = None  # Unix time of its last kernel; where it has run none, of its grant
    memory_parts: Mapping[str, int] = field(default_factory=dict)  # context, module, buffer and offset
    partition: Mapping[str, str] = field(default_factory=dict)  # what identifies the one that was made for it


class IdsInUse(NamedTuple):
    """Device and kubelet ids in use on this node."""

    ids: frozenset[str] = frozenset()
    complete: bool = False  # the API server has been heard from


@dataclass(frozen=True)
class PodSnapshot:
    """Who lives on this node, for deciding what may be cleaned up."""

    live: frozenset[str]  # uids of unfinished pods
    lingering: frozenset[str]  # deleted from the API, but the kubelet is not done with them
    allocations: tuple[Allocation, ...]

    def ended(self, pod_uid: str) -> bool:
        return pod_uid not in self.live and pod_uid not in self.lingering
