"""AMD cards and their partitions, whole or shared by compute units and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from types import MappingProxyType
from typing import Any

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import Refusal
from hami_plugin.host.state import conform
from hami_plugin.model.allocation import AllocationRequest, ContainerEdits, IdsInUse, Mount, ProtectedVariable, Share
from hami_plugin.model.devices import Device, Inventory, Resource, Unit
from hami_plugin.model.faults import Fault, worst
from hami_plugin.model.problems import Problem
from hami_plugin.model.processes import ProcessListing
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.vendors.amd import config as settings
from hami_plugin.vendors.amd import dra, exposure, inventory, masks, models, processes, scheduling
from hami_plugin.vendors.amd.canary import AmdCanary
from hami_plugin.vendors.amd.cards import Card, Gpu
from hami_plugin.vendors.amd.health import ErrorMemory, Errors, Reading
from hami_plugin.vendors.amd.probe import KFD_FILE, UNREADABLE, Findings, Prober
from hami_plugin.vendors.api import Context, PciMatch, PodLister, Vendor
from hami_plugin.vendors.folders import Place
from hami_plugin.vendors.limiter import Limiter

_LIMITER = "libamvgpu.so"
_LIMITER_HOME = "/usr/local/vgpu"  # on the host and in containers, as with HAMi's AMD plugin


@dataclass(frozen=True)
class _Facts:
    """The schema of the facts that are stored across restarts."""

    cards: tuple[Card, ...] = ()
    errors: ErrorMemory = field(default_factory=ErrorMemory)


class Amd(Vendor):
    """Serves AMD GPUs. It resets none, because the driver resets every card of an XGMI hive at once."""

    name = inventory.VENDOR
    # Display adapters have AMD's vendor id too, so only an Instinct card without its driver is a problem.
    pci = PciMatch("0x1002", "device", models.INSTINCT_ID_PREFIXES)
    options = settings.OPTIONS
    scheduler_keys = MappingProxyType({"hami": scheduling.hami_keys})
    dra_profiles = dra.PROFILES
    resource_prefixes = (settings.RESOURCE, *(f"amd.com/{mode}px_nps" for mode in "sdtqc"))
    config_blocks = (settings.BLOCK,)
    version_file = "/sys/module/amdgpu/version"
    driver_files = (KFD_FILE, "/dev/dri/renderD*")
    canary = AmdCanary()

    def __init__(self, context: Context, facts: Mapping[str, Any]) -> None:
        super().__init__(context, facts)
        stored = conform(_Facts, facts)
        self._prober = Prober(context, self.flags[settings.DISPLAY_GRAPHICS])
        cards = (card for card in stored.cards if card.gpus and self._prober.is_served(card.gfx_version))
        self._found = Findings(cards=tuple(cards))
        self._readings: dict[str, Reading] = {}  # by device id, as of the last probe
        self._faults: dict[str, Fault] = {}  # likewise
        self._errors = Errors(self.host, stored.errors)
        self.kernel_log = self._errors.log
        home = Place(self.host, context.hook_path(self.name, _LIMITER_HOME))
        self._limiter = Limiter(home, _LIMITER, _LIMITER_HOME, self.flags[options.LIMITER_SOURCE])
        self._has_limiter = True  # until `prepare` has looked
        self._usable: dict[str, Device] = {}  # whole cards and partitions, as of the last inventory

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        return [settings.read_family(config, config.shared(settings.BLOCK).section(settings.BLOCK))]

    def facts(self) -> dict[str, Any]:
        return {"cards": [asdict(card) for card in self._found.cards], "errors": self._errors.facts()}

    def configure(self, config: ConfigView) -> None:
        self._settings = settings.read_settings(config, self.context.capabilities)
        self.device_filter = self._settings.hidden
        self.device_rules = self._settings.rules

    def forget(self, device_id: str) -> None:
        self._found = replace(self._found, cards=tuple(card for card in self._found.cards if card.id != device_id))

    def clear_fault(self, device_id: str) -> None:
        for card in self._found.cards:
            if device_id in (card.id, *map(card.id_of, card.gpus)):
                self._errors.clear(card)

    def logged_faults(self) -> Mapping[str, Fault]:
        self._errors.read_log()
        return {card.id: fault for card in self._found.cards if (fault := self._errors.logged_fault(card))}

    async def probe(self, reloaded: bool) -> Sequence[Device]:
        self._found = await self._prober.run(self._found, reloaded)
        self._readings = self._prober.with_metrics(self._found)
        self._errors.read_log()
        self._faults = dict(self._found.faults)
        for card in self._found.cards:
            reading = self._readings.get(card.id, Reading())
            self._errors.observe(card, reading)
            faults = self._errors.logged_fault(card), self._errors.counted_fault(card, reading)
            if fault := worst(*faults, self._faults.get(card.id)):
                self._faults[card.id] = fault
        return self.devices()

    def devices(self) -> Sequence[Device]:
        return inventory.as_devices(self._found.cards, self._readings, self._faults)

    def inventory(self, devices: Sequence[Device], in_use: IdsInUse) -> Inventory:
        found = inventory.InventoryBuilder(self._settings, self.context.capabilities, in_use).inventory(devices)
        gpus = self._gpus()
        self._usable = {device.id: device for device in found.devices if device.id in gpus}
        problems = [Problem("QueryFailed", UNREADABLE, self.name)] if self._found.topology.unreadable else []
        return replace(found, problems=(*found.problems, *problems, *self._limiter_problems(self._has_limiter)))

    def _gpus(self) -> dict[str, Gpu]:
        return {card.id_of(gpu): gpu for card in self._found.cards for gpu in card.gpus}

    def _is_shared(self) -> bool:
        return any(device.shares > 1 for device in self._usable.values())

    def _limiter_problems(self, has_limiter: bool) -> list[Problem]:
        if has_limiter or not self._is_shared():
            return []
        message = f"the memory of shares is booked but not enforced, because {self._limiter.why_missing()}"
        return [Problem("LimiterMissing", message, self.name)]

    async def prepare(self) -> bool:
        had_limiter = self._has_limiter
        if self._is_shared():
            self._limiter.install()
            self._has_limiter = self._limiter.current() is not None
        return self._has_limiter != had_limiter

    def diagnose(self) -> list[Problem]:
        problems = self._limiter_problems(has_limiter=self._limiter.source() is not None)
        if cause := self._errors.log.error:
            message = f"{cause}, so a failed reset of a GPU goes unnoticed; run the daemon privileged"
            problems.append(Problem("KernelLogUnread", message, self.name))
        return problems

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        for share in shares:
            device = self._usable[share.device]
            if not 0 < share.cores <= device.offered_cores:
                total = device.offered_cores
                raise Refusal(f"it is assigned {share.cores} compute units of {device.id}, which has {total}")
            if device.offered_memory_mib and not share.memory_mib:
                raise Refusal("it is assigned 0 MiB, which the limiter would take for no limit at all")
        return super().validate_shares(resource, shares, count)

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        pairs = zip(super().shares_of(resource, units), (unit.device for unit in units), strict=True)
        return tuple(replace(share, cores=device.offered_cores // device.shares) for share, device in pairs)

    def choose_cores(self, share: Share, device: Device, held: frozenset[int], ending: frozenset[int]) -> Share:
        group = int(device.traits[inventory.UNITS_PER_GROUP])
        units = masks.choose(share.cores, device.offered_cores, group, held, ending)
        return replace(share, cores=len(units), slots=units)

    def shares_in(self, edits: ContainerEdits) -> tuple[Share, ...]:
        return exposure.shares_in(edits, list(self._usable.values()))

    async def container_edits(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        shares = exposure.in_runtime_order(request, self._gpus())
        edits = ContainerEdits(
            env=exposure.limits(shares),
            device_files={path: self.host.device_file(path) for path in self._device_files(request)},
        )
        if edits.env:
            edits.env[exposure.VISIBLE] = self._visible_devices(request)
        if exposure.MEMORY_LIMIT in edits.env:
            self._limiter.install()
            if installed := self._limiter.current():
                edits.env[exposure.AUDIT] = f"{_LIMITER_HOME}/{_LIMITER}"
                edits.mounts.append(Mount(edits.env[exposure.AUDIT], installed.library))
        if not request.reusable:  # a claim's record has the ids
            edits.env[exposure.DEVICES] = ",".join(share.device for share, _ in shares)
        return edits

    def _device_files(self, request: AllocationRequest) -> list[str]:
        own = exposure.in_runtime_order(request, self._gpus())
        return [KFD_FILE, *(path for _, gpu in own for path in gpu.device_files)]

    def _visible_devices(self, request: AllocationRequest) -> str:
        own = [gpu for _, gpu in exposure.in_runtime_order(request, self._gpus())]
        is_privileged = any(container.privileged for container in request.users)
        return exposure.visible_devices(own, self._found.topology.nodes, is_privileged)

    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        return list(exposure.protected(request, edits.env))

    async def check_restart(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        ids = ",".join(share.device for share, _ in exposure.in_runtime_order(request, self._gpus()))
        is_ours = exposure.DEVICES in edits.env
        visible = edits.env.get(exposure.VISIBLE) if is_ours and request.users else None
        if is_ours and (
            edits.env[exposure.DEVICES] != ids or set(edits.device_files) != set(self._device_files(request))
        ):
            raise Refusal("its GPUs were renumbered or repartitioned, so its device files no longer lead to them")
        if visible not in (None, self._visible_devices(request)):
            raise Refusal(f"the node's GPUs were renumbered, so its {exposure.VISIBLE} no longer names its own")

    async def processes(self, since: float) -> ProcessListing:
        taken_at = clock.now()
        listed = [card for card in self._found.cards if card.id in self._found.readings]
        busy = {name: reading.usage.busy_percent for name, reading in self._readings.items()}
        found = await self._prober.processes(listed)
        by_card = {card: processes.with_activity(on_card, busy.get(card)) for card, on_card in found.items()}
        return ProcessListing(taken_at=taken_at, by_device=by_card)
