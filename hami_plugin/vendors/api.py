"""What a vendor implements, and the behaviour that all vendors share."""

import abc
import dataclasses
import logging
import re
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option
from hami_plugin.config.view import ConfigView, Effective
from hami_plugin.errors import CommandError, NotFound, ParseError, Refusal
from hami_plugin.host.files import signature
from hami_plugin.host.kernel_log import KernelLog
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.model.devices import (
    Allocation,
    AllocationRequest,
    ContainerEdits,
    Family,
    IdsInUse,
    Inventory,
    PodSnapshot,
    Problem,
    ProtectedVariable,
    Resource,
    SchedulerCapabilities,
    Share,
    Unit,
    Use,
)
from hami_plugin.node.health import Health
from hami_plugin.vendors.canary import Canary
from hami_plugin.vendors.queries import OptionalQueries

log = logging.getLogger(__name__)


class Notice(NamedTuple):
    """A change made to a device's own state. Each is logged, counted and raised as an Event."""

    vendor: str
    action: str
    message: str


class PodLister(Protocol):
    """Who lives on the node, as a vendor may ask it."""

    def cached(self) -> PodSnapshot | None:
        """Costs no request; None while the API server is out of reach."""

    async def fresh(self) -> PodSnapshot:
        """Required before destroying a partition. Raises ApiError."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What a vendor and its helpers are given to work with."""

    host: Host
    state: StateDirectory
    flags: Flags
    capabilities: SchedulerCapabilities
    node_name: str
    report: Callable[[Notice], None] = lambda notice: None

    def hook_path(self, vendor: str, upstream: str) -> str:
        """Where a vendor's limiter lives on the host."""
        given = dict(self.flags[options.HOOK_PATH])
        return given.get(vendor) or given.get("") or upstream


class PciMatch(NamedTuple):
    """A PCI vendor id, and what one more sysfs attribute of its devices starts with."""

    vendor: str
    attribute: str
    prefixes: tuple[str, ...]


class Monitor(NamedTuple):
    """How upstream's monitor labels a vendor's series."""

    type_prefix: str
    zone: str = ""  # one that has a zone also names the node


@dataclasses.dataclass(frozen=True)
class _Memory:
    """The schema of VENDOR.json. The facts have the vendor's own."""

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    driver_load: int | None = None  # the one in which the facts were read


class Vendor(abc.ABC):
    """One maker's devices. A subclass fills in the methods down to `stop_regulating`; the node core calls the rest."""

    name: ClassVar[str]
    pci: ClassVar[PciMatch]  # tells absent hardware from an unreachable driver
    options: ClassVar[tuple[Option[Any], ...]] = ()
    resource_prefixes: ClassVar[tuple[str, ...]] = ()  # of the names that its plugins usually serve
    config_blocks: ClassVar[tuple[str, ...]] = ()  # a broken file with only these keys stops no other vendor
    version_file: ClassVar[str] = ""  # holds the driver's version before any other number
    monitor: ClassVar[Monitor | None] = None  # None where upstream has none
    canary: ClassVar[Canary | None] = None  # without one, `verify` only sees that a pod starts

    def __init__(self, context: Context) -> None:
        self.context = context
        self.host = context.host
        self.flags = context.flags
        self.queries = OptionalQueries()
        self.settling = False  # for a probe that changes its facts step by step: while set, `describe` is not called
        self.least_pause = 0.0  # between two probes, for a driver that they keep busy
        self.kernel_log: KernelLog | None = None  # the one that `logged_faults` reads
        self.regulating_seconds: float | None = None  # between calls of `regulate`; None for none
        self._failure: CommandError | ParseError | None = None
        self._driver_version = self._read_driver_version()
        self._on_bus: bool | None = None
        self._memory = context.state.file(self.name)
        stored = self._memory.load_as(_Memory, _Memory())
        self.health = Health(stored.faults)
        self._probed_load = stored.driver_load
        self.driver_reloaded = False  # since the last good probe, so every device number must be read again
        try:
            self.recall(stored.facts)
        except (ValueError, TypeError, KeyError) as error:
            log.warning("what was remembered of %s has an unknown form and is dropped: %s", self.name, error)
            self.recall({})

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        """What the config says of its devices, for commands that run far from the node. Raises ConfigError."""
        return ()

    @abc.abstractmethod
    def recall(self, facts: Mapping[str, Any]) -> None:
        """Starts from what `facts` returned in an earlier run; empty on a new machine."""

    @abc.abstractmethod
    def facts(self) -> dict[str, Any]:
        """What must outlive a restart, as JSON."""

    @abc.abstractmethod
    def configure(self, config: ConfigView) -> None:
        """Takes new settings, or raises ConfigError and keeps the old ones."""

    @abc.abstractmethod
    async def probe(self) -> Mapping[str, str | None]:
        """Asks the hardware. Returns each known device's fault, under a key of the vendor's choosing."""

    @abc.abstractmethod
    def describe(self, held: IdsInUse) -> Inventory:
        """Derives the offers from the last probe and the settings, without I/O."""

    @abc.abstractmethod
    def forget(self, device_id: str) -> None:
        """Drops a device that was removed for good. One that is still there comes back by itself."""

    @abc.abstractmethod
    async def grant(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        """What the container needs. Raises Refusal."""

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        """Checks and completes a scheduler's assignment for a request of `count`. Raises Refusal."""
        if len(shares) != count:
            raise Refusal(f"it asks for {count} of {resource.name} but is assigned {len(shares)}")
        if len({share.device for share in shares}) < count:
            raise Refusal("its assignment names one device twice")
        return tuple(shares)

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        """What the kubelet's ids stand for when no scheduler is involved. Raises Refusal."""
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

    def driver_files(self) -> Sequence[str]:
        """Returns the files that the driver makes anew when it is loaded. When they change, numbers may have too."""
        return [self.version_file] if self.version_file else []

    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        """Returns the environment variables by which a container could get more than this grant."""
        return ()

    def granted_share(self, unit: Unit, position: int, edits: ContainerEdits) -> Share | None:
        """Reads from an earlier grant what a kubelet id stood for then, which the settings of today may not tell."""
        return None

    async def check_replay(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        """Raises Refusal if an earlier grant, which the kubelet reuses for a restart, now leads to other devices."""
        return

    def clear_fault(self, device_id: str) -> None:
        """Drops faults that are held although the hardware no longer shows them."""
        return

    async def prepare(self) -> bool | None:
        """Puts in place what grants refer to. Runs before any grant and at each poll, never beside a rival.

        False says that `describe` has nothing new to tell, which saves calling it.
        """
        return False

    def prerequisites(self) -> list[Problem]:
        """What `prepare` would find lacking, without changing anything."""
        return []

    def runtime_problems(self) -> list[Problem]:
        """What the container runtime lacks to act on a grant. Only `doctor` asks, since this is guesswork."""
        return []

    def detected(self) -> list[Effective]:
        """Settings that depend on how the host is set up, each with the reason as its origin."""
        return []

    def config_to_add(self) -> str | None:
        """YAML for the scheduler's config, where that does not describe this node's devices."""
        return None

    def logged_faults(self) -> Mapping[str, str]:
        """The faults in the kernel log, by the keys of `probe`. Asked whenever `kernel_log` grows."""
        return {}

    async def tidy(self, pods: PodLister) -> None:
        """Removes leftovers. Runs apart from the probes, never beside a rival."""
        return

    async def release(self, allocation: Allocation) -> None:
        """Undoes a grant whose container has ended. One that ends while no daemon runs is left to `tidy`."""
        return

    async def usage(self, allocations: Sequence[Allocation]) -> Sequence[Use]:
        """What these containers use at present, where that can be measured."""
        return ()

    async def regulate(self, allocations: Sequence[Allocation]) -> None:
        """Adjusts running containers' limits. Runs only in the daemon that serves."""
        return

    async def stop_regulating(self) -> None:
        """Leaves every container as its grant made it."""
        return

    async def scan(self) -> None:
        for device_id in self.context.state.take_requests(self.name, "forget"):
            self.forget(device_id)
        for device_id in self.context.state.take_requests(self.name, "clear"):
            self.clear_fault(device_id)
        load = self._driver_load()
        self.driver_reloaded = self._probed_load not in (None, load)
        try:
            self.health.observe(await self.probe())
            self._probed_load = load
            self._driver_version = self._read_driver_version()
            self._failure = None
        except (CommandError, ParseError) as error:
            self.health.miss(str(error))
            self._failure = error
        finally:
            self.settling = False

    def _driver_load(self) -> int:
        """Returns a number that changes with each boot and each load of the driver. It runs no command."""
        files = [signature(self.host.hardware_path(path)) for path in self.driver_files()]
        return zlib.crc32(repr((self.host.boot_id(), files)).encode())

    def numbers_are_current(self) -> bool:
        """Whether the device numbers were read after the driver was last loaded."""
        return self._probed_load == self._driver_load()

    def inventory(self, held: IdsInUse) -> Inventory:
        found = self.describe(held)
        problems = [self.problem("QueryFailed", message) for message in self.queries.messages]
        problems += [
            self.problem("DeviceUnhealthy", f"{device.id} (index {device.index}): {device.fault}", device.id)
            for device in found.devices
            if device.fault
        ]
        if found.devices or self._failure is None:
            self._memory.save({"facts": self.facts(), "faults": self.health.faults, "driver_load": self._probed_load})
        if self._failure:
            expected = bool(found.devices) or self._hardware_on_bus()
            if not expected and isinstance(self._failure, NotFound):
                return Inventory(self.name, absence=f"{self._failure}, and the PCI bus shows no such device")
            remedy = f"check that the {self.name} driver is installed and loaded, and that --host-root is its root"
            problems.insert(0, self.problem("DriverUnreachable", f"{self._failure}; {remedy}", blocking=expected))
        return dataclasses.replace(found, problems=(*found.problems, *problems), driver=self._driver_version)

    def problem(self, code: str, message: str, device: str | None = None, blocking: bool = False) -> Problem:
        return Problem(code, message, self.name, device, blocking)

    def report(self, action: str, message: str) -> None:
        self.context.report(Notice(self.name, action, message))

    def hook_path(self, upstream: str) -> str:
        return self.context.hook_path(self.name, upstream)

    async def read_detail(self, key: str, cost: str | None, read: Callable[[], Awaitable[None]]) -> None:
        """A query that a node may refuse. Its failure is a problem that says its `cost`, if it has one."""
        await self.queries.ask(key, cost, read)

    def drop_detail(self, key: str) -> None:
        self.queries.drop(key)

    async def retry_detail(self) -> None:
        if not self._failure:
            await self.queries.retry_one()

    def _read_driver_version(self) -> str:
        found = re.search(r"[0-9][\w.-]*", self.version_file and (self.host.read(self.version_file) or ""), re.ASCII)
        return found[0] if found else ""

    def _hardware_on_bus(self) -> bool:
        if self._on_bus is None:
            folders = [f"/sys/bus/pci/devices/{name}" for name in self.host.list("/sys/bus/pci/devices")]
            self._on_bus = any(
                self.host.read(f"{folder}/vendor") == self.pci.vendor
                and (self.host.read(f"{folder}/{self.pci.attribute}") or "").startswith(self.pci.prefixes)
                for folder in folders
            )
        return self._on_bus
