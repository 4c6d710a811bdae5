"""The contract between the node core and a vendor.

A vendor subclasses `Vendor` and writes its six abstract methods. Each protocol below it adds one ability, and a vendor
has that ability simply by having the protocol's methods.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option
from hami_plugin.config.view import ConfigView, Effective
from hami_plugin.errors import Refusal
from hami_plugin.host.kernel_log import KernelLog
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.model.allocation import (
    Allocation,
    AllocationRequest,
    ContainerEdits,
    IdsInUse,
    PodSnapshot,
    ProtectedVariable,
    Share,
    Use,
)
from hami_plugin.model.devices import Device, Inventory, Resource, Unit
from hami_plugin.model.faults import Fault
from hami_plugin.model.problems import Problem
from hami_plugin.model.processes import ProcessListing
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.vendors.canary import Canary
from hami_plugin.vendors.dra import DraProfile
from hami_plugin.vendors.filters import DeviceFilter
from hami_plugin.vendors.queries import OptionalQueries
from hami_plugin.vendors.rules import DeviceRules


class Notice(NamedTuple):
    """A change that a vendor made to a device's own state. Each is logged, counted and raised as an Event."""

    vendor: str
    action: str
    message: str


class PodLister(Protocol):
    """Tells a vendor which pods live on the node and what they hold."""

    def cached(self) -> PodSnapshot | None:
        """Returns what the watch shows, without a request. None while the API server is out of reach."""

    async def fresh(self) -> PodSnapshot:
        """Lists the pods anew, which is required before destroying a partition. Raises ApiError."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a vendor is given to work with."""

    host: Host
    state: StateDirectory
    flags: Flags
    capabilities: SchedulerCapabilities
    node_name: str
    report: Callable[[Notice], None]
    queries: OptionalQueries = field(default_factory=OptionalQueries)

    def hook_path(self, vendor: str, default: str) -> str:
        """Returns the folder of the host where a vendor's limiter lives."""
        given = dict(self.flags[options.HOOK_PATH])
        return given.get(vendor) or given.get("") or default


class PciMatch(NamedTuple):
    """A PCI vendor id, and what one more sysfs attribute of its devices starts with."""

    vendor: str
    attribute: str
    prefixes: tuple[str, ...]


class Monitor(NamedTuple):
    """How upstream's monitor labels a vendor's series."""

    type_prefix: str
    zone: str = ""  # one that has a zone also names the node


class Vendor(abc.ABC):
    """One maker's devices: how to find them, how to divide them, and what a container needs to use them."""

    name: ClassVar[str]
    pci: ClassVar[PciMatch]  # tells absent hardware from an unreachable driver
    scheduler_keys: ClassVar[Mapping[str, Callable[[Flags], SchedulerKeys]]] = {}  # by the scheduler's name
    dra_profiles: ClassVar[tuple[DraProfile, ...]] = ()  # without one, DRA shares its devices by memory
    options: ClassVar[tuple[Option[Any], ...]] = ()
    resource_prefixes: ClassVar[tuple[str, ...]] = ()  # of the names that its plugins usually serve
    config_blocks: ClassVar[tuple[str, ...]] = ()  # a broken file with only these keys stops no other vendor
    version_file: ClassVar[str] = ""  # holds the driver's version before any other number
    driver_files: ClassVar[tuple[str, ...]] = ()  # glob patterns of files that each load of the driver makes anew
    monitor: ClassVar[Monitor | None] = None  # None where upstream has none
    canary: ClassVar[Canary | None] = None  # without one, `verify` only sees that a pod starts

    device_filter = DeviceFilter()  # set by `configure`
    device_rules = DeviceRules()  # likewise; the core turns them into the `policy` of each device
    min_probe_pause = 0.0  # seconds between two probes, for a driver that they keep busy

    def __init__(self, context: Context, facts: Mapping[str, Any]) -> None:
        """Starts from what `facts` returned in an earlier run. Raises ValueError if that has an unknown form."""
        self.context = context
        self.host = context.host
        self.flags = context.flags

    @abc.abstractmethod
    def configure(self, config: ConfigView) -> None:
        """Takes new settings, or raises ConfigError and keeps the old ones."""

    @abc.abstractmethod
    async def probe(self, reloaded: bool) -> Sequence[Device]:
        """Asks the hardware and returns `devices()`. After a driver reload, every device number must be read again."""

    @abc.abstractmethod
    def devices(self) -> Sequence[Device]:
        """Returns every known device as the last probe saw it, with its fault but no shares. It does no I/O."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """Returns what must outlive a restart, as JSON."""

    @abc.abstractmethod
    def inventory(self, devices: Sequence[Device], in_use: IdsInUse) -> Inventory:
        """Divides each device into shares as its `policy` says, and groups the devices into their usual resources.

        A hidden device gets no shares. The core then moves devices whose policy has a resource name into that resource.
        """

    @abc.abstractmethod
    async def container_edits(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        """Returns what a container needs in order to use its shares. Raises Refusal."""

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        """Returns what the config says of its devices, for commands that run far from the node. Raises ConfigError."""
        return ()

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        """Checks and completes the shares that a scheduler chose for a request of `count`. Raises Refusal."""
        if len(shares) != count:
            raise Refusal(f"it asks for {count} of {resource.name} but is assigned {len(shares)}")
        if len({share.device for share in shares}) < count:
            raise Refusal("its assignment names one device twice")
        return tuple(shares)

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        """Returns the shares that the kubelet's ids stand for when no scheduler is involved. Raises Refusal."""
        devices = [unit.device for unit in units]
        if len({device.id for device in devices}) < len(devices):
            raise Refusal(
                f"its {len(units)} units of {resource.name} must lie on as many devices, and too few have a free "
                "share; ask for fewer, or create the pod again when more are free"
            )
        return tuple(
            Share(device.id, device.offered_memory_mib // device.shares, max(1, 100 // device.shares))
            for device in devices
        )


@runtime_checkable
class ForgetsDevices(Protocol):
    def forget(self, device_id: str) -> None:
        """Drops a device that was removed for good. One that is still there comes back with the next probe."""


@runtime_checkable
class WatchesKernelLog(Protocol):
    kernel_log: KernelLog

    def logged_faults(self) -> Mapping[str, Fault]:
        """Returns the faults in the kernel log by device id. It is called whenever the log grows."""

    def clear_fault(self, device_id: str) -> None:
        """Drops the logged faults of a device, which the operator has repaired."""


@runtime_checkable
class FollowsUpgrades(Protocol):
    def follow_labels(self, labels: Mapping[str, str]) -> str | None:
        """Returns the node's label that asks the driver's clients to let go of it. While one does, no tool is run."""


@runtime_checkable
class PreparesHost(Protocol):
    async def prepare(self) -> bool:
        """Puts in place the files that container edits refer to, and returns whether `inventory` has news.

        It runs before the first allocation and at each poll, but never beside another plugin. Raises Refusal.
        """


@runtime_checkable
class CleansUp(Protocol):
    async def clean_up(self, pods: PodLister) -> None:
        """Removes the partitions and files of containers that have ended. It never runs beside another plugin."""


@runtime_checkable
class ProtectsShares(Protocol):
    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        """Returns the environment variables by which a container could get more than these edits give it."""

    async def check_restart(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        """Raises Refusal if a container's earlier edits, which a restart reuses, now lead to other devices."""


@runtime_checkable
class ReadsShareSizes(Protocol):
    def share_in(self, edits: ContainerEdits, unit: Unit, position: int) -> Share:
        """Reads from a container's earlier edits what a kubelet id stood for, which today's settings may not tell."""


@runtime_checkable
class ChoosesCores(Protocol):
    """For a vendor whose scheduler only counts cores, while each container must get particular ones."""

    def choose_cores(self, share: Share, device: Device, held: frozenset[int], ending: frozenset[int]) -> Share:
        """Returns the share with its `slots`. If too few are free, it adds those of `ending` pods and then `held` ones.

        The core then finds the conflict, and waits for a pod that is ending.
        """

    def shares_in(self, edits: ContainerEdits) -> tuple[Share, ...]:
        """Reads a container's shares from its earlier edits, which are the only record of its cores."""


@runtime_checkable
class MeasuresUsage(Protocol):
    async def usage(self, allocations: Sequence[Allocation]) -> Sequence[Use]:
        """Returns what these containers use at present, where that can be measured."""


@runtime_checkable
class ListsProcesses(Protocol):
    async def processes(self, since: float) -> ProcessListing:
        """Returns the processes on each device, as the driver listed them no earlier than `since` on `clock.now`.

        A probe's output is reused if it is that young, so pass the present time for a fresh listing. A device whose
        processes could not be read has no entry. Raises CommandError or ParseError if none could be read.
        """


@runtime_checkable
class ResetsDevices(ListsProcesses, Protocol):
    program: str  # the CLI that resets; the daemon's other calls of it wait meanwhile

    def reset_command(self, device_id: str) -> str:
        """Returns the command by which a person resets a device. Raises Refusal if that is known to be unsafe."""

    async def reset(self, device_id: str) -> None:
        """Resets one device, which `reset_command` has accepted and the core has found idle, and disturbs no other.

        Raises Refusal if it cannot be reset safely, and CommandError or ParseError if another attempt may work.
        """

    async def finish_reset(self, device_id: str) -> bool:
        """Puts back what `reset` has changed on the host, even in an earlier process. Returns whether that is done."""


@runtime_checkable
class RegulatesContainers(Protocol):
    regulating_seconds: float  # between two calls of `regulate`

    async def regulate(self, allocations: Sequence[Allocation]) -> None:
        """Adjusts the limits of running containers. It runs only in the daemon that serves."""

    async def stop_regulating(self) -> None:
        """Leaves every container with the limits that it was started with."""


@runtime_checkable
class Diagnoses(Protocol):
    def diagnose(self) -> list[Problem]:
        """Tells `doctor` what the host and the container runtime lack, without changing anything."""


@runtime_checkable
class DetectsSettings(Protocol):
    def detected(self) -> list[Effective]:
        """Returns the settings that follow from how the host is set up, each with the reason as its origin."""


@runtime_checkable
class SuggestsConfig(Protocol):
    def config_to_add(self) -> str | None:
        """Returns YAML for the scheduler's config, where that does not describe this node's devices."""
