"""Ascend chips as shareable devices."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import yaml

from hami_plugin.config.view import ConfigView
from hami_plugin.errors import Refusal
from hami_plugin.host.state import conform
from hami_plugin.model import topology
from hami_plugin.model.allocation import (
    Allocation,
    AllocationRequest,
    ContainerEdits,
    IdsInUse,
    ProtectedVariable,
    Share,
    Use,
)
from hami_plugin.model.devices import Device, Inventory, Link, Resource, Shape, Slice, Unit
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.policy import Policy
from hami_plugin.model.problems import Problem
from hami_plugin.model.processes import ProcessListing
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.text import excerpt
from hami_plugin.vendors import runtimes
from hami_plugin.vendors.api import Context, Monitor, PciMatch, PodLister, Vendor
from hami_plugin.vendors.ascend import dra, processes, reset, scheduling, slices, table, variables
from hami_plugin.vendors.ascend.canary import NpuCanary
from hami_plugin.vendors.ascend.chips import Chip, Chips
from hami_plugin.vendors.ascend.config import SOFT_SHARES, ChipSpec, read_chips, read_settings
from hami_plugin.vendors.ascend.ids import IdForm, settle_forms
from hami_plugin.vendors.ascend.probe import ChipProbe
from hami_plugin.vendors.ascend.soft import SoftSlicing
from hami_plugin.vendors.ascend.vnpus import VnpuSweeper

LINK_SCORES = {**topology.PCIE_SCORES, "HCCS_SW": 200, "HCCS": 200, "UB": 200, "SIO": 400}
SOFT_MODE = "hami-core"
_RUNTIME = runtimes.Runtime("ascend-docker-runtime", ("/usr/local/Ascend/Ascend-Docker-Runtime",))
_PASTE = "`hami-plugin config` on this node prints the entry to put in the scheduler's device-config.yaml"
_TWO_CHIP_NAME = "Ascend910"  # the 910C, whose two chips make one module


class Ascend(Vendor):
    """Serves Ascend chips, cut by the driver's templates or shared through a limiter."""

    name = "ascend"
    pci = PciMatch("0x19e5", "device", ("0xd1", "0xd5", "0xd8"))
    scheduler_keys = MappingProxyType({"hami": scheduling.hami_keys, "volcano": scheduling.volcano_keys})
    dra_profiles = dra.PROFILES
    resource_prefixes = ("huawei.com/Ascend",)
    config_blocks = ("vnpus",)
    version_file = "/usr/local/Ascend/driver/version.info"
    driver_files = ("/dev/davinci*",)
    monitor = Monitor("Ascend-")
    canary = NpuCanary()
    program = "npu-smi"

    def __init__(self, context: Context, facts: Mapping[str, Any]) -> None:
        super().__init__(context, facts)
        chips = conform(list[Chip], facts.get("chips", []))
        forms = conform(list[IdForm], facts.get("chips", []))
        self._chips = Chips({chip.key: chip for chip in chips})
        self._forms = {chip.key: form for chip, form in zip(chips, forms, strict=True)}
        self._probe = ChipProbe(self.host, context.queries)
        self._soft = SoftSlicing(self.name, context)
        self._sweeper = VnpuSweeper(self.name, context)
        self._healthy: dict[str, tuple[Chip, Device]] = {}  # the offered chips that have no fault, by published id

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        return [
            Family(
                word=chip.word,
                resource=chip.resource,
                memory_resource=chip.memory_resource,
                core_resource=f"{chip.resource}-core",
                memory_mib=chip.memory_mib,
                most_memory_mib=chip.capacity_mib,
                in_pairs=chip.super_pod and chip.word == "Ascend910C",
                cores=chip.ai_cores,
                shares=chip.shares,
                slices=chip.templates,
                shares_setting="vDeviceCount",
            )
            for chip in read_chips(config)[0]
        ]

    def facts(self) -> dict[str, Any]:
        return {"chips": [vars(chip) | vars(self._forms.get(chip.key, IdForm())) for chip in self._chips.in_order()]}

    def configure(self, config: ConfigView) -> None:
        self._settings = read_settings(config)
        self.device_filter = self._settings.hidden
        self.device_rules = self._settings.rules

    async def probe(self, reloaded: bool) -> Sequence[Device]:
        self._chips = await self._probe.run(self._chips, reloaded)
        return self.devices()

    def forget(self, device_id: str) -> None:
        for chip in self._chips.in_order():
            if device_id in (chip.die_id, self._early_id(chip)):
                self._chips = self._chips.without(chip.key)

    def _physical(self, chip: Chip) -> int | None:
        return self._settings.physical_ids.get(chip.key, chip.physical)

    def _measured_spec(self, name: str) -> ChipSpec | None:
        """Returns the entry that the config should have for this model, if it has none or one of another size."""
        configured = self._settings.spec(name)
        memory = table.smallest_memory(self._chips.in_order(), name)
        if memory is None or (configured and not table.disagrees(configured, memory)):
            return None
        return table.measured_spec(name, memory, self._chips.templates.get(name, {}), configured)

    def _spec_of(self, name: str) -> ChipSpec | None:
        """Returns the model's entry. Unless a scheduler counts by the config, measured sizes beat built-in ones."""
        configured = self._settings.spec(name)
        capabilities = self.context.capabilities
        if capabilities.has_device_config or (configured and not self._settings.built_in):
            return configured
        return self._measured_spec(name) or configured

    def _misdescribed(self) -> list[ChipSpec]:
        names = dict.fromkeys(chip.name for chip in self._chips.in_order())
        return [spec for name in names if (spec := self._measured_spec(name)) and spec != self._spec_of(name)]

    def config_to_add(self) -> str | None:
        entries = [table.entry(spec, self._chips.templates.get(spec.name, {})) for spec in self._misdescribed()]
        return yaml.safe_dump({"vnpus": {"configs": entries}}, sort_keys=False) if entries else None

    def _early_id(self, chip: Chip) -> str:
        spec = self._spec_of(chip.name)
        physical = self._physical(chip)
        number = f"{chip.card}.{chip.chip}" if physical is None else physical
        return f"{spec.word if spec else 'Ascend'}-{number}"

    def devices(self) -> Sequence[Device]:
        """Returns the chips under their die ids. One whose die id was never readable has only its early id."""
        chips = self._chips.in_order()
        ids = {chip.key: chip.die_id or self._early_id(chip) for chip in chips}
        return [
            Device(
                vendor=self.name,
                id=ids[chip.key],
                index=index,
                model=chip.name,
                shares=0,
                memory_mib=chip.memory_mib,
                fault=self._chips.fault(chip.key) if self._chips.rows else None,
                slot=chip.key,
                card=chip.card,
                listed=chip.key in self._chips.rows,
                bus_id=chip.bus_id,
                numa_node=chip.numa_node,
                minor=self._physical(chip),
                links={
                    ids[key]: Link(link, LINK_SCORES.get(link, 0)) for key, link in chip.links.items() if key in ids
                },
                aliases=(self._early_id(chip),) if chip.die_id else (),
                usage=self._chips.usage(chip.key),
                traits={} if chip.logic is None else {"logic_id": str(chip.logic)},
            )
            for chip, index in zip(chips, _indexes(chips), strict=True)
        ]

    def _as_published(self, devices: Sequence[Device], in_use: IdsInUse) -> list[Device]:
        """Gives their early ids back to the chips that pods still hold under them."""
        chips = self._chips.in_order()
        self._forms = settle_forms(chips, self._forms, {chip.key: self._early_id(chip) for chip in chips}, in_use)
        early = {chip.id: chip.aliases[0] for chip in devices if chip.aliases and self._forms[chip.slot].early}
        return [
            replace(
                device,
                id=early.get(device.id, device.id),
                aliases=(device.id,) if device.id in early else device.aliases,
                links={early.get(peer, peer): link for peer, link in device.links.items()},
            )
            for device in devices
        ]

    def inventory(self, devices: Sequence[Device], in_use: IdsInUse) -> Inventory:
        problems: list[Problem] = []
        known = self._as_published(devices, in_use)
        chips = self._chips.in_order()
        devices = [self._with_shares(device, problems) for device in known]
        measured = any(device.links for device in devices)
        groups = {device.id: number for number, group in enumerate(topology.link_groups(devices)) for device in group}
        for position, device in enumerate(devices):
            # Without a link matrix, upstream's guess stands: two rings of four.
            guess = 0 if device.model == _TWO_CHIP_NAME else int(device.index > 3)
            devices[position] = replace(device, group=groups[device.id] if measured else guess)
        faulty = {device.slot for device in known if device.fault}
        healthy = [device for device in devices if device.shares and device.slot not in faulty]
        self._healthy = {device.id: (self._chips.by_key[device.slot], device) for device in healthy}

        by_resource: dict[str, tuple[ChipSpec, list[Device]]] = {}
        for device in devices:
            if device.shares and (spec := self._spec_of(device.model)):
                by_resource.setdefault(spec.resource, (spec, []))[1].append(device)
        resources = tuple(self._resource(spec, members, measured) for spec, members in by_resource.values())
        for spec, _ in by_resource.values():
            problems += self._template_problems(spec) + self._memory_problems(spec)
        if any(chip.assumed and chip.key not in self._settings.physical_ids for chip in chips):
            message = "`npu-smi info -t phyid-remap` failed; the /dev/davinciN numbers equal the logic ids and are used"
            problems.append(Problem("PhysicalIdsAssumed", message, self.name))
        problems += self._soft.problems if self._settings.soft else self._sweeper.problems
        sharing = SOFT_MODE if self._settings.soft else "template"
        return Inventory(self.name, tuple(devices), resources, tuple(problems), sharing=sharing)

    def _with_shares(self, device: Device, problems: list[Problem]) -> Device:
        """Gives a chip its shares, or adds to `problems` why it gets none."""
        settings = self._settings
        chip = self._chips.by_key[device.slot]
        spec = self._spec_of(chip.name)
        physical = device.minor
        refusal = self._soft.refusals.get(chip.key) if settings.soft else None
        unshareable = Fault(refusal, Remedy.NONE, from_device=False) if refusal else None
        device = replace(device, cores=spec.ai_cores if spec else None, fault=device.fault or unshareable)
        if device.hidden:
            code = "DeviceFiltered"
            reason = "filterDevices hides it"
        elif spec is None:
            known = ", ".join(spec.name for spec in settings.chips) or "no chips"
            code = "ChipNotConfigured"
            reason = f"the config has no chipName {excerpt(chip.name)}, only {known}; "
            reason += f"it has {chip.memory_mib} MiB, and {_PASTE}"
        elif physical is None or sum(self._physical(other) == physical for other in self._chips.by_key.values()) > 1:
            code = "PhysicalIdUnknown"
            reason = (
                "its physical id is unknown or not its own: phyid-remap gave none, and the /dev/davinciN numbers "
                f"do not equal the logic ids; set physicalIds: {{{chip.key}: N}} in the per-node file"
            )
        else:
            return replace(
                device,
                shares=self._share_count(spec, device.policy),
                offered_memory_mib=spec.memory_mib,
                offered_cores=round(100 * settings.core_scaling) if settings.soft else spec.ai_cores,
                mode=SOFT_MODE if settings.soft else "",
                slices=() if settings.soft else self._makeable(spec),
            )
        problems.append(Problem(code, f"chip {chip.key} is not offered: {reason}", self.name, device.id))
        return device

    def _makeable(self, spec: ChipSpec) -> tuple[Slice, ...]:
        supported = self._chips.templates.get(spec.name)
        return tuple(template for template in spec.templates if supported is None or template.name in supported)

    def _share_count(self, spec: ChipSpec, policy: Policy) -> int:
        capabilities = self.context.capabilities
        most = spec.shares if capabilities.has_device_config else min(spec.shares, spec.ai_cpus or spec.shares)
        built_in = (SOFT_SHARES if self._settings.soft else most) if capabilities.scheduled else 1
        wanted = policy.shares(self._settings.share_count or built_in)
        # Where nobody counts memory, there can be no more shares than templates fit.
        is_counted = capabilities.scheduled and not policy.resource_name
        return wanted if is_counted or self._settings.soft else min(wanted, spec.shares)

    def _resource(self, spec: ChipSpec, devices: list[Device], measured: bool) -> Resource:
        ringed = measured and len({device.group for device in devices}) < len(devices)
        return Resource(
            vendor=self.name,
            name=spec.resource,
            word=spec.word,
            devices=tuple(devices),
            scheduled=self.context.capabilities.scheduled,
            shape=Shape.PAIRS if spec.name == _TWO_CHIP_NAME else Shape.GROUP if ringed else Shape.ANY,
            numa_hints=not self.context.capabilities.scheduled,
            memory_resource=spec.memory_resource,
            rival_sockets=(f"{spec.word}.sock",),
        )

    def _memory_problems(self, spec: ChipSpec) -> list[Problem]:
        measured = self._measured_spec(spec.name)
        if measured is None or measured == spec:
            return []
        message = (
            f"the chip {spec.name} has {measured.memory_mib} MiB, but the config's entry says memoryAllocatable: "
            f"{spec.memory_mib}, and pods are placed by that; {_PASTE}"
        )
        return [Problem("ChipMemoryDiffers", message, self.name)]

    def _template_problems(self, spec: ChipSpec) -> list[Problem]:
        supported = self._chips.templates.get(spec.name)
        missing = [template.name for template in spec.templates if supported and template.name not in supported]
        if not missing or not supported or self._settings.soft:
            return []
        message = (
            f"the config gives {spec.name} the templates {', '.join(missing)}, but its driver has only "
            f"{', '.join(supported)}; pods that need them are refused until the config is corrected"
        )
        return [Problem("TemplateUnknown", message, self.name)]

    def _spec(self, resource: Resource, share: Share) -> ChipSpec:
        device = resource.find(share.device)
        if device and (spec := self._spec_of(device.model)):
            return spec
        raise Refusal(f"the chip {excerpt(share.device)} is no longer in the config")

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        validated = []
        for share in super().validate_shares(resource, shares, count):
            spec = self._spec(resource, share)
            if slices.wants_soft(share, spec, self._settings.soft):
                validated.append(slices.validate_soft(share, self._settings.soft))
            else:
                supported = self._chips.templates.get(spec.name)
                validated.append(slices.validate_template(share, spec, supported, self._settings.soft))
        if count > 1 and any(share.details["template"] for share in validated):
            remedy = "ask for one slice, or for whole chips"
            if self.context.capabilities.has_device_config and resource.shape is Shape.PAIRS and count == 2:
                remedy = (
                    "with superPod: true, HAMi's webhook turns a request for one 910C slice into two, "
                    "so set superPod: false for this chip in the scheduler's config, or ask for whole chips"
                )
            raise Refusal(f"the runtime makes a vNPU on one chip only; {remedy}")
        return tuple(validated)

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        shares = []
        for unit, share in zip(units, super().shares_of(resource, units), strict=True):
            if unit.device.shares > 1 and self._settings.soft:
                shares.append(replace(share, details={"soft": True}))
            elif unit.device.shares > 1:
                shares.append(Share(share.device, self._spec(resource, share).templates[0].memory_mib))
            else:
                shares.append(share)
        return self.validate_shares(resource, shares, len(units))

    async def container_edits(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        edits = ContainerEdits(env={variables.VISIBLE_DEVICES: variables.physical_ids(request.devices)})
        details = request.shares[0].details
        if details["soft"]:
            self._soft.add_to(edits, request)
        elif details["template"]:
            edits.env[variables.TEMPLATE] = details["template"]
            for chip in self._chips.by_key.values():
                if self._physical(chip) == request.devices[0].minor:
                    self._sweeper.watch(chip)
        return edits

    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        return list(variables.protected(edits, self.context.capabilities.scheduled and not request.resource.scheduled))

    def share_in(self, edits: ContainerEdits, unit: Unit, position: int) -> Share:
        return variables.share_in(unit.device, self._spec_of(unit.device.model), edits)

    async def check_restart(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        variables.check_replay(edits, request.devices)

    async def prepare(self) -> bool:
        before = self._soft.problems, dict(self._soft.refusals)
        if self._settings.soft:
            await self._soft.prepare([chip for chip, _ in self._healthy.values()])
        return (self._soft.problems, self._soft.refusals) != before

    def diagnose(self) -> list[Problem]:
        lacking = self._soft.setup_problems(bool(self._soft.limiter.source())) if self._settings.soft else []
        return lacking + runtimes.problems(self.host, self.name, _RUNTIME)

    async def usage(self, allocations: Sequence[Allocation]) -> Sequence[Use]:
        return await asyncio.to_thread(self._soft.usage, allocations)

    async def processes(self, since: float) -> ProcessListing:
        taken_at, info = await self._probe.info_since(since)
        chips = {device.id: self._chips.by_key[device.slot] for device in self.devices() if device.listed}
        return ProcessListing(taken_at=taken_at, by_device=await processes.list_all(self.host, info, chips))

    def _chip(self, device_id: str) -> Chip:
        return next(self._chips.by_key[device.slot] for device in self.devices() if device.id == device_id)

    def reset_command(self, device_id: str) -> str:
        return reset.command(self._chip(device_id), self._chips.in_order())

    async def reset(self, device_id: str) -> None:
        await reset.reset(self.host, self._chip(device_id))

    async def finish_reset(self, device_id: str) -> bool:
        return True  # a reset changes nothing on the host

    async def clean_up(self, pods: PodLister) -> None:
        await self._soft.caches.clean_up(pods)
        await self._sweeper.sweep(self._healthy, pods)


def _indexes(chips: Sequence[Chip]) -> list[int]:
    """Numbers the chips before filtering. Schedulers pair 910C chips by `index // 2`, so a missing one leaves a gap."""
    if chips and all(chip.name == _TWO_CHIP_NAME and chip.chip in (0, 1) for chip in chips):
        cards = list(dict.fromkeys(chip.card for chip in chips))
        return [cards.index(chip.card) * 2 + chip.chip for chip in chips]
    return list(range(len(chips)))
