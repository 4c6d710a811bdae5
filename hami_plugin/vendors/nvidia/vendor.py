"""NVIDIA GPUs as shareable devices."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from hami_plugin import clock
from hami_plugin.config.options import COMMAND_TIMEOUT, POLL_INTERVAL
from hami_plugin.config.sources import Choice, Source
from hami_plugin.config.view import ConfigView, Effective
from hami_plugin.errors import CommandError, Refusal
from hami_plugin.host.state import conform
from hami_plugin.model.allocation import (
    Allocation,
    AllocationRequest,
    ContainerEdits,
    IdsInUse,
    ProtectedVariable,
    Share,
    Use,
)
from hami_plugin.model.devices import Device, Inventory, Resource, Unit
from hami_plugin.model.faults import Fault, worst
from hami_plugin.model.policy import Mode
from hami_plugin.model.problems import Problem
from hami_plugin.model.processes import ProcessListing
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.vendors.api import Context, Monitor, PciMatch, PodLister, Vendor
from hami_plugin.vendors.nvidia import (
    dra,
    feedback,
    flags,
    mig_profiles,
    plugin_config_map,
    reset,
    scheduling,
    sharing,
    variables,
)
from hami_plugin.vendors.nvidia.canary import GpuCanary
from hami_plugin.vendors.nvidia.cdi_fallback import CdiFallback, fallback_edits
from hami_plugin.vendors.nvidia.config import read_family, read_settings
from hami_plugin.vendors.nvidia.driver import Driver, pause_label
from hami_plugin.vendors.nvidia.dynamic_mig import DynamicMig, MigLayouts
from hami_plugin.vendors.nvidia.exposure import Exposure
from hami_plugin.vendors.nvidia.fabric import Registration
from hami_plugin.vendors.nvidia.gpus import Gpu, Gpus
from hami_plugin.vendors.nvidia.inventory import TIME_SLICED_IDS, WORD, InventoryBuilder, as_devices
from hami_plugin.vendors.nvidia.limits import Limits
from hami_plugin.vendors.nvidia.mig_devices import MigDevice, MigDevices
from hami_plugin.vendors.nvidia.probe import GpuProbe
from hami_plugin.vendors.nvidia.processes import ProcessLister
from hami_plugin.vendors.nvidia.traits import Traits
from hami_plugin.vendors.nvidia.xids import RECOVERY_CHANGED, XidLog, XidMemory, xid_fault

_PATIENCE_WITHOUT_PERSISTENCE = 4


@dataclass(frozen=True)
class _Facts:
    """The schema of the facts that are stored across restarts."""

    gpus: tuple[Gpu, ...] = ()
    xids: XidMemory = field(default_factory=XidMemory)
    mig_devices: tuple[MigDevice, ...] = ()
    mig_profiles: dict[str, MigLayouts] = field(default_factory=dict)
    traits: dict[str, dict[str, str]] = field(default_factory=dict)


class Nvidia(Vendor):
    """Serves NVIDIA cards, shared through a limiter or as MIG instances that are made beforehand or on demand."""

    name = "nvidia"
    pci = PciMatch("0x10de", "class", ("0x03",))
    options = (scheduling.REGISTER_FORMAT, *flags.ALL)
    scheduler_keys = MappingProxyType({"hami": scheduling.hami_keys, "volcano": scheduling.volcano_keys})
    dra_profiles = dra.PROFILES
    resource_prefixes = ("nvidia.com/",)
    config_blocks = ("nvidia", "version")
    version_file = "/sys/module/nvidia/version"
    driver_files = ("/dev/nvidiactl", "/proc/driver/nvidia/gpus/*/information")
    monitor = Monitor("NVIDIA-", zone="vGPU")
    canary = GpuCanary()
    program = "nvidia-smi"

    def __init__(self, context: Context, facts: Mapping[str, Any]) -> None:
        super().__init__(context, facts)
        stored = conform(_Facts, facts)
        self._driver = Driver(self.host)
        self._gpus = Gpus({gpu.uuid: gpu for gpu in stored.gpus})
        self._faults: dict[str, Fault | None] = {}  # as of the last probe
        self._xids = XidLog(self.host, self.flags[flags.IGNORED_XIDS], self.flags[flags.FATAL_XIDS], stored.xids)
        self.kernel_log = self._xids.log
        self._instances = MigDevices(self.host, self._driver, stored.mig_devices)
        self._dynamic = DynamicMig(self.name, context, self._driver, self._instances, stored.mig_profiles)
        self._traits = Traits(self.host, self._driver, stored.traits)
        self._registration = Registration()
        self._lister = ProcessLister(self.host, self._driver)
        self._resetter = reset.GpuResetter(self.host, self._driver, context.state.file("nvidia-reset"))
        self._probe = GpuProbe(self.host, self._driver, context.queries)
        self._exposed: Exposure | None = None
        self._fallback = CdiFallback(self.host)
        self._limits = Limits(self.name, context)
        self._feedback = feedback.Feedback(self.flags[flags.TASK_PRIORITIES])
        self.regulating_seconds = self._feedback.period(self.flags[POLL_INTERVAL])
        self._cards: dict[str, Device] = {}  # as of the last inventory
        self._usable: set[str] = set()  # the cards that are neither faulty nor hidden
        self._reloads = 0
        self._preparation_problems: list[Problem] = []  # as of the last preparation

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        return [read_family(config, capabilities, WORD)]

    def facts(self) -> dict[str, Any]:
        return {
            "gpus": [vars(gpu) for gpu in self._gpus.in_order()],
            "xids": self._xids.facts(),
            "mig_devices": self._instances.known,
            "mig_profiles": self._dynamic.mig_layouts,
            "traits": self._traits.by_uuid,
        }

    def choose_config(
        self, sources: Sequence[Source], earlier: Sequence[Source], labels: Mapping[str, str], blocks: Sequence[str]
    ) -> Choice:
        return plugin_config_map.choose(sources, earlier, labels, self.flags, blocks)

    def configure(self, config: ConfigView) -> None:
        self._settings = read_settings(config, self.context.capabilities)
        self.device_filter = self._settings.hidden
        self.device_rules = self._settings.rules
        self._locate_driver()

    def follow_labels(self, labels: Mapping[str, str]) -> str | None:
        self._driver.paused_by = pause_label(labels)
        return self._driver.paused_by

    def forget(self, device_id: str) -> None:
        self._gpus = self._gpus.without(device_id)

    def clear_fault(self, device_id: str) -> None:
        if device_id in self._gpus.by_uuid:
            self._xids.read()
            self._xids.held.pop(self._gpus.by_uuid[device_id].address, None)
            self._xids.switches.held.clear()  # they name no card

    async def probe(self, reloaded: bool) -> Sequence[Device]:
        self._locate_driver()
        if cause := self._driver.why_not_ready():
            raise CommandError(cause)
        self._xids.read()
        announced = {address for address, xid in self._xids.held.items() if xid == RECOVERY_CHANGED}
        found = await self._timed_probe(reloaded)
        await self._read_mig([gpu for gpu in found.in_order() if gpu.mig_enabled and not found.fault(gpu.uuid)])
        if self.context.capabilities.selects_by_attributes:
            await self._read_traits(found)
        for uuid, gpu in found.by_uuid.items():
            was_reset = uuid in self._gpus.by_uuid and self._gpus.by_uuid[uuid].reset_due and not gpu.reset_due
            if was_reset or (gpu.address in announced and found.needs_no_recovery(uuid)):
                self._xids.held.pop(gpu.address, None)
        self._xids.read()
        self._gpus = found
        self._registration.observe(found.rows)
        self._faults = {
            uuid: worst(found.fault(uuid), self._logged_fault(gpu), self._registration.fault(uuid))
            for uuid, gpu in found.by_uuid.items()
        }
        return self.devices()

    async def _timed_probe(self, reloaded: bool) -> Gpus:
        """Probes with a deadline and a pace that suit the driver. Without persistence mode a call can take 30 s."""
        may_be_slow = (self._gpus.unpersisted or not self._gpus.rows) and not self.flags.origin(COMMAND_TIMEOUT)
        self._driver.patience = _PATIENCE_WITHOUT_PERSISTENCE if may_be_slow else 1
        began = clock.now()
        found = await self._probe.run(self._gpus, self._xids.contained, reloaded)
        self._reloads += reloaded
        self.min_probe_pause = 2 * (clock.now() - began) if found.unpersisted else 0
        return found

    def _locate_driver(self) -> None:
        self._driver.find(self._settings.delivery.driver_root, self._settings.delivery.dev_root)

    @property
    def _exposure(self) -> Exposure:
        basis = self._settings.delivery, self._driver.location
        if self._exposed is None or self._exposed.basis != basis:
            self._exposed = Exposure(self.host, *basis)
        return self._exposed

    def logged_faults(self) -> Mapping[str, Fault]:
        self._xids.read()
        return {uuid: fault for uuid, gpu in self._gpus.by_uuid.items() if (fault := self._logged_fault(gpu))}

    def _logged_fault(self, gpu: Gpu) -> Fault | None:
        """Returns a card's fault from the kernel log. For an XID that the catalogue lacks, the driver has a say."""
        xid = self._xids.held.get(gpu.address)
        if xid and self._xids.is_doubtful(xid) and (not self._gpus.rows or self._gpus.needs_no_recovery(gpu.uuid)):
            xid = None
        return worst(xid_fault(xid, gpu.uuid) if xid else None, self._xids.switches.fault_of_every_card())

    async def _read_mig(self, split: Sequence[Gpu]) -> None:
        ask = self.context.queries.ask
        if self._may_make_instances():
            for gpu in split:
                read = functools.partial(self._dynamic.read_layouts, gpu)
                await ask(f"profiles {gpu.uuid}", f"the MIG profiles of {gpu.uuid} are unknown", read)
        elif split and self._settings.mig_strategy != "none":
            await ask("instances", "changes to MIG instances go unnoticed", self._read_instances)

    def _may_make_instances(self) -> bool:
        """Tells whether any card has the mode mig or is to get it, and instances can be made on demand."""
        rules = self._settings.rules
        modes = {rules.usual_mode, *(rule.mode for rule in rules.rules)}
        modes.update(card.policy.mode for card in self._cards.values())
        return Mode.MIG in modes and not self._settings.why_no_dynamic_mig

    async def _read_instances(self) -> None:
        await self._instances.refresh()

    async def _read_traits(self, found: Gpus) -> None:
        ask = self.context.queries.ask
        self._traits.keep_only({*found.by_uuid, *(instance.uuid for instance in self._instances.known)})
        if self._traits.are_due(found.rows):
            read = functools.partial(self._traits.read_cards, [found.by_uuid[uuid] for uuid in found.rows])
            await ask("traits", "claims cannot select a GPU by its architecture or CUDA version", read)
        for gpu in found.rows:
            devices = [instance for instance in self._instances.known if instance.gpu == gpu]
            if self._traits.are_due(device.uuid for device in devices):
                read = functools.partial(self._traits.read_instances, gpu, devices)
                await ask(f"placements {gpu}", f"new MIG instances of {gpu} are not offered", read)

    def devices(self) -> Sequence[Device]:
        instances = self._instances.known if self._settings.mig_strategy != "none" else []
        return as_devices(self.name, self._gpus, self._faults, instances, self._traits.by_uuid)

    def inventory(self, devices: Sequence[Device], in_use: IdsInUse) -> Inventory:
        found = InventoryBuilder(
            vendor=self.name,
            capabilities=self.context.capabilities,
            settings=self._settings,
            gpus=self._gpus,
            mig_layouts=self._dynamic.mig_layouts,
            foreign=self._dynamic.foreign,
            in_use=in_use.ids,
        ).inventory(devices)
        self._usable = {device.id for device in devices if not device.fault and not device.hidden}
        self._cards = {device.id: device for device in found.devices if not device.parent}
        return replace(found, problems=(*found.problems, *self._other_problems()))

    def _other_problems(self) -> list[Problem]:
        problems = self._gpus.problems(self.name) + self._xids.switches.problems(self.name)
        problems += self._registration.problems(self.name)
        if self._gpus.unpersisted:
            message = "persistence mode is off, so probes and pods start slowly; run nvidia-persistenced on the host"
            problems.append(Problem("PersistenceModeOff", message, self.name))
        if self._feedback.contested:
            message = (
                "another program, probably upstream's vGPUmonitor, switches core limits in containers' regions, so "
                "this daemon leaves those alone; remove it, since it ends core limits under recent limiters"
            )
            problems.append(Problem("OtherMonitor", message, self.name))
        if self._exposed and self._exposed.cdi:
            for kind, error in self._exposed.cdi.errors.items():
                problems.append(Problem("CdiSpecMissing", error, self.name, kind, blocking=kind == "gpu"))
        return problems + self._preparation_problems + self._dynamic.problems

    def _needs_limiter(self) -> bool:
        return sharing.needs_limiter(self._cards.values(), self._settings, self.context.capabilities)

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        slicing = self._settings.time_slicing
        if resource.unit_format != TIME_SLICED_IDS:
            return super().shares_of(resource, units)
        if len(units) > 1 and slicing.one_at_most:
            raise Refusal(f"failRequestsGreaterThanOne is set, and it asks for {len(units)} of {resource.name}")
        return tuple(map(Share, dict.fromkeys(unit.device.id for unit in units)))

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        cards = [card for share in shares for card in resource.devices if card.id == share.device]
        if sharing.are_instances(cards, self._settings) and len(shares) == count:
            return tuple(map(mig_profiles.validate_shares, shares, cards))
        sharing.check_plain(shares, cards)
        return super().validate_shares(resource, shares, count)

    async def container_edits(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        if request.pod and all(map(self._settings.makes_instances, request.devices)):
            made = [await self._dynamic.provide(share, request.pod.uid, pods) for share in request.shares]
            await self._refresh_cdi()
            latest = {instance.uuid: instance for instance in self._instances.known}
            edits = self._exposure.container_edits(request.devices, [latest.get(mig.uuid, mig) for mig in made])
            edits.made = [
                {"migUUID": mig.uuid, "gpuInstanceID": mig.gpu_instance, "computeInstanceID": mig.compute_instance}
                for mig in made
            ]
            return edits
        await self._refresh_cdi()
        await self._exposure.require_files(device.id for device in request.devices)
        known = {instance.uuid: instance for instance in self._instances.known}
        instances = [known.get(device.id) for device in request.devices]
        cards = [self._cards[known[device.id].gpu] if device.id in known else device for device in request.devices]
        runtime_class = self._settings.runtime_class if request.pod and not request.pod.runtime_class else ""
        if fallback := self._fallback.exposure(self._exposure, runtime_class, cards):
            edits = fallback_edits(fallback, runtime_class, cards, instances)
        else:
            edits = self._exposure.container_edits(cards, instances)
        is_limited = sharing.needs_limiter(cards, self._settings, self.context.capabilities)
        # A claim keeps the size that it booked, whatever the settings have become since.
        if not any(instances) and (is_limited or (request.reusable and request.is_partial)):
            self._limits.add_to(edits, request, self._settings)
        return edits

    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        is_limited = variables.SHARED_CACHE in edits.env and request.is_partial
        policy = self._settings.core_policy if self._settings.core_limit else "disable"
        skipped_by_webhook = self.context.capabilities.scheduled and not request.resource.scheduled
        return list(variables.protected(request, edits, is_limited, policy, skipped_by_webhook))

    def share_in(self, edits: ContainerEdits, unit: Unit, position: int) -> Share:
        return variables.share_in(unit, position, edits)

    async def check_restart(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        await self._refresh_cdi()
        variables.check_replay(edits, [self._cards.get(device.parent or "", device) for device in request.devices])
        self._limits.fill_region(edits, request)

    async def _refresh_cdi(self) -> None:
        fallback = self._fallback.exposure(self._exposure, self._settings.runtime_class, self._cards.values())
        if (specs := (fallback or self._exposure).cdi) and self._cards and not self._driver.paused_by:
            cards = [(card.id, card.index, card.minor, card.healthy) for card in self._cards.values()]
            await specs.refresh((cards, self._instances.known, self._reloads))

    async def prepare(self) -> bool:
        before = self._other_problems()
        try:
            if self._needs_limiter():
                self._limits.prepare()  # first, since a reboot's containers wait for it and the toolkit may be slow
        finally:
            self._preparation_problems = self._setup_problems(has_limiter=bool(self._limits.limiter.current()))
            await self._refresh_cdi()
        return self._other_problems() != before

    def diagnose(self) -> list[Problem]:
        return self._setup_problems(bool(self._limits.limiter.source())) + self._exposure.runtime_problems(self.name)

    def detected(self) -> list[Effective]:
        strategies, reason = self._exposure.choice()
        origin = "DRA" if self.context.capabilities.requires_cdi else reason
        return [Effective("device list strategy", strategies, origin)]

    def _setup_problems(self, has_limiter: bool) -> list[Problem]:
        problems = []
        if cause := self._xids.log.error:
            message = f"{cause}, so XID errors go unnoticed; run the daemon in a privileged container"
            problems.append(Problem("XidsUnwatched", message, self.name))
        if self._needs_limiter():
            problems += self._limits.problems()
        if self._needs_limiter() and not has_limiter:
            message = f"partial shares are refused, because {self._limits.limiter.why_missing()}"
            problems.append(Problem("LimiterMissing", message, self.name, blocking=True))
        return problems

    async def usage(self, allocations: Sequence[Allocation]) -> Sequence[Use]:
        return [*await asyncio.to_thread(self._limits.usage, allocations), *self._instances.uses(allocations)]

    async def processes(self, since: float) -> ProcessListing:
        return await self._lister.list_all(self._gpus, self._instances.known, any(self._faults.values()))

    def reset_command(self, device_id: str) -> str:
        return reset.command(self._gpus.by_uuid[device_id])

    async def reset(self, device_id: str) -> None:
        await self._resetter.reset(self._gpus.by_uuid[device_id])

    async def finish_reset(self, device_id: str) -> bool:
        return await self._resetter.restore_persistence(device_id)

    async def regulate(self, allocations: Sequence[Allocation]) -> None:
        containers = self._limits.caches.of(allocations)
        await asyncio.to_thread(self._feedback.run, containers, self._settings.priority_resource, clock.now())

    async def stop_regulating(self) -> None:
        await asyncio.to_thread(self._feedback.stop, self._limits.caches.every_folder())

    async def clean_up(self, pods: PodLister) -> None:
        await self._limits.caches.clean_up(pods)
        if self._driver.paused_by:
            return
        usable = [
            gpu for gpu in self._gpus.in_order() if gpu.uuid in self._usable and self._gpus.can_partition(gpu.uuid)
        ]
        in_mig_mode = [gpu for gpu in usable if self._settings.makes_instances(self._cards[gpu.uuid])]
        allowed = [gpu for gpu in in_mig_mode if self._settings.may_partition(gpu.name)]
        # Under a MIG strategy the operator may be about to make instances on a card that has none yet.
        by_hand = self._settings.mig_strategy != "none"
        without_mig = [gpu for gpu in usable if not by_hand and self._cards[gpu.uuid].policy.mode is not Mode.MIG]
        await self._dynamic.clean_up(allowed, without_mig, pods)
