"""Neuron devices and their cores, as two resources over one set of hardware."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from hami_plugin import clock
from hami_plugin.config.flags import Option, one_of
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import ConfigError, NotFound, Refusal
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
from hami_plugin.model.devices import FABRIC_SCORE, Device, Inventory, Link, Resource, Unit, UnitKind
from hami_plugin.model.faults import Fault, Remedy, worst
from hami_plugin.model.problems import Problem
from hami_plugin.model.processes import ProcessListing
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.vendors.api import Context, PciMatch, PodLister, Vendor
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.neuron import cores, dra, faults, geometry, neuron_ls, processes, scheduling
from hami_plugin.vendors.neuron.canary import NeuronCanary
from hami_plugin.vendors.neuron.neuron_ls import SYSFS, Entry

WORD = "AWSNeuron"
DEVICE_RESOURCE = "aws.amazon.com/neuron"
CORE_RESOURCE = "aws.amazon.com/neuroncore"
VISIBLE_CORES = Option(
    "neuron-visible-cores",
    one_of("relative", "host"),
    "relative",
    "whether NEURON_RT_VISIBLE_CORES of an unprivileged container counts from its own first device or from the host's",
)
_VARIABLE = "NEURON_RT_VISIBLE_CORES"
_LINK = Link("NeuronLink", FABRIC_SCORE)


def read_resources(config: ConfigView) -> tuple[str, str]:
    block = config.shared("awsneuron").section("awsneuron")
    block.check_keys(("resourceCountName", "resourceCoreName"))
    devices = config.pick("resourceCountName", resource_name, DEVICE_RESOURCE, block)
    single_cores = config.pick("resourceCoreName", resource_name, CORE_RESOURCE, block)
    if devices == single_cores:
        raise ConfigError(f"{block.where()} gives devices and cores one resource name; give each its own")
    return devices, single_cores


class Neuron(Vendor):
    """Serves Neuron devices, whole or core by core."""

    name = "neuron"
    pci = PciMatch("0x1d0f", "device", ("0x706", "0x716", "0x726", "0x736", "0x756"))
    options = (scheduling.FAULT_TAINT, VISIBLE_CORES)
    scheduler_keys = MappingProxyType({"hami": scheduling.hami_keys})
    dra_profiles = dra.PROFILES
    resource_prefixes = ("aws.amazon.com/neuron",)
    version_file = "/sys/module/neuron/version"
    config_blocks = ("awsneuron",)
    canary = NeuronCanary()

    def __init__(self, context: Context, facts: Mapping[str, Any]) -> None:
        super().__init__(context, facts)
        self._faults: dict[int, Fault | None] = {}  # as of the last probe
        self._entries = conform(list[Entry], facts.get("devices", []))  # always a valid geometry
        self._invalid: list[Entry] = []
        self._flaw: str | None = None
        self._json_flags = list(neuron_ls.JSON_FLAGS)
        self._answered = -math.inf, ""  # when neuron-ls was last asked, and its JSON
        self._heartbeats = faults.Heartbeats(self.host)
        self._errors = faults.ErrorLog(self.host, conform(faults.ErrorMemory, facts.get("errors", {})))
        self.kernel_log = self._errors.log

    @classmethod
    def families(cls, config: ConfigView, capabilities: SchedulerCapabilities) -> Sequence[Family]:
        devices, single_cores = read_resources(config)
        return [Family(WORD, single_cores, whole_resource=devices)]

    def facts(self) -> dict[str, Any]:
        return {"devices": [vars(entry) for entry in self._entries], "errors": self._errors.facts()}

    def configure(self, config: ConfigView) -> None:
        self._resources = read_resources(config)

    def forget(self, device_id: str) -> None:
        # Only the last device can go: any other would leave a gap.
        if self._entries and self._id(self._entries[-1].index) == device_id:
            self._entries.pop()

    def clear_fault(self, device_id: str) -> None:
        self._errors.read()
        for entry in self._entries:
            if self._id(entry.index) == device_id:
                self._errors.held.pop(str(entry.index), None)
                self._errors.held.pop(faults.EVERY_DEVICE, None)

    def _logged_fault(self, index: int) -> Fault | None:
        return self._errors.fault(index, self._id(index))

    def logged_faults(self) -> Mapping[str, Fault]:
        self._errors.read()
        return {self._id(entry.index): fault for entry in self._entries if (fault := self._logged_fault(entry.index))}

    def diagnose(self) -> list[Problem]:
        if cause := self._errors.log.error:
            return [
                Problem(
                    "KernelLogUnread",
                    f"{cause}, so hardware errors go unnoticed; run the daemon as a privileged container",
                    self.name,
                )
            ]
        return []

    async def _ask(self) -> str:
        """Returns the JSON of neuron-ls, and keeps it for `processes`."""
        began = clock.now()
        failures = []
        for flags in list(self._json_flags):
            answer = await self.host.run(neuron_ls.TOOL, *flags)
            if answer.status == 0 and answer.stdout.lstrip().startswith(("[", "{")):
                self._json_flags.sort(key=lambda other: other != flags)
                self._answered = began, answer.stdout
                return answer.stdout
            failures.append(answer)
        # One of the two answers only complains of the flag that this release lacks.
        raise neuron_ls.failure_of(min(failures, key=lambda failure: "flag" in failure.stderr))

    async def _list(self) -> list[Entry]:
        try:
            return neuron_ls.parse_listing(await self._ask())
        except NotFound:
            if entries := neuron_ls.read_sysfs(self.host):
                return entries
            raise

    async def probe(self, reloaded: bool) -> Sequence[Device]:
        listed = await self._list()
        known = {entry.index: entry for entry in self._entries}
        present = {entry.index: entry for entry in listed}
        for entry in listed:
            entry.model = entry.model or (known[entry.index].model if entry.index in known else None)
            entry.model = entry.model or self.host.read(f"{SYSFS}/neuron{entry.index}/info/architecture/instance_type")
            if entry.numa_node is None:
                entry.numa_node = self.host.numa_node(entry.bus_id)
        # A vanished device keeps its place, with the others' core count should that have changed.
        vanished = [replace(known[i], cores=listed[0].cores, core_ids=None) for i in known if i not in present]
        merged = sorted(listed + vanished, key=lambda entry: entry.index)
        self._flaw = geometry.flaw(merged)
        if self._flaw is None:
            self._entries = merged
        self._invalid = listed if self._flaw and not self._entries else []
        self._errors.read()
        entries = self._entries or self._invalid
        self._faults = {entry.index: self._fault(entry, present.get(entry.index)) for entry in entries}
        return self.devices()

    def _fault(self, entry: Entry, listed: Entry | None) -> Fault | None:
        if listed is None:
            return Fault("it is no longer listed", Remedy.REBOOT)
        if listed.cores != entry.cores:
            return Fault(
                f"it now reports {listed.cores} cores instead of {entry.cores}", Remedy.REBOOT, from_device=False
            )
        if not self.host.exists(f"/dev/neuron{entry.index}"):
            return Fault(f"/dev/neuron{entry.index} is missing", Remedy.REBOOT, from_device=False)
        folders = faults.health_folders(self.host, entry.index)
        return worst(
            faults.in_sysfs(self.host, entry.index, folders),
            self._logged_fault(entry.index),
            self._heartbeats.fault(entry.index, folders),
        )

    def _id(self, index: int) -> str:
        return f"{self.context.node_name}-{WORD}-{index}"

    def devices(self) -> Sequence[Device]:
        entries = self._entries or self._invalid
        indexes = {entry.index for entry in entries}
        return tuple(
            Device(
                vendor=self.name,
                id=self._id(entry.index),
                index=entry.index,
                model=entry.model or WORD,
                shares=0,
                memory_mib=entry.memory_mib,
                cores=entry.cores,
                fault=self._faults.get(entry.index),
                slot=str(entry.index),
                bus_id=entry.bus_id,
                numa_node=entry.numa_node,
                minor=entry.index,
                links={self._id(peer): _LINK for peer in entry.connected_to or () if peer in indexes - {entry.index}},
                aliases=(f"{WORD}-{entry.index}",),
                offered_memory_mib=entry.memory_mib or 0,
                offered_cores=entry.cores,
                traits={"logical_config": str(entry.logical_config or 1)},
            )
            for entry in entries
        )

    def inventory(self, devices: Sequence[Device], in_use: IdsInUse) -> Inventory:
        devices = tuple(replace(device, shares=device.offered_cores if self._entries else 0) for device in devices)
        problems = []
        if self._flaw:
            kept = "the last valid layout of devices and cores stays in use" if self._entries else "nothing is offered"
            message = f"{self._flaw}, so {kept}; check the driver and `neuron-ls` on this node"
            problems.append(Problem("GeometryInvalid", message, self.name, blocking=True))
        if not self._entries:
            return Inventory(self.name, devices, (), tuple(problems))
        scheduled = self.context.capabilities.scheduled
        whole = Resource(
            vendor=self.name,
            name=self._resources[0],
            word=WORD,
            devices=devices,
            scheduled=scheduled,
            unit_kind=UnitKind.DEVICE,
            unit_format="{serial}",
            shape=geometry.shape(self._entries),
            numa_hints=not scheduled,
            rival_sockets=("*neuron*",),
        )
        by_core = replace(whole, name=self._resources[1], unit_kind=UnitKind.CORE)
        return Inventory(self.name, devices, (whole, by_core), tuple(problems), sharing="cores")

    def validate_shares(self, resource: Resource, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        index = {device.id: device.index for device in resource.devices}
        shares = sorted((replace(share, memory_mib=0) for share in shares), key=lambda share: index[share.device])
        cores.require_run([index[share.device] for share in shares])
        stride = resource.devices[0].shares
        if resource.unit_kind is UnitKind.CORE:
            return cores.take_cores(shares, stride, count)
        return tuple(cores.whole_device(share, stride) for share in super().validate_shares(resource, shares, count))

    def shares_of(self, resource: Resource, units: Sequence[Unit]) -> tuple[Share, ...]:
        masks: dict[str, int] = {}
        for unit in units:
            masks[unit.device.id] = masks.get(unit.device.id, 0) | 1 << unit.number
        picked = [Share(device, cores=mask) for device, mask in masks.items()]
        shares = self.validate_shares(resource, picked, len(units))
        # The kubelet still counts the other cores of these devices as free, so no gap may be closed with them.
        if resource.unit_kind is UnitKind.CORE and {share.device: share.cores for share in shares} != masks:
            raise Refusal(f"no {len(units)} consecutive cores are free; create the pod again when more are free")
        return shares

    async def container_edits(self, request: AllocationRequest, pods: PodLister) -> ContainerEdits:
        if request.container and all(request.container.limits.get(resource) for resource in self._resources):
            raise Refusal(f"it asks for both {' and '.join(self._resources)}; ask for one of them")
        edits = ContainerEdits()
        for device in request.devices:
            edits.device_files[f"/dev/neuron{device.index}"] = self.host.device_file(f"/dev/neuron{device.index}")
        if visible := self._visible_cores(request):
            edits.env[_VARIABLE] = visible
        counts_cores = request.resource.unit_kind is UnitKind.CORE or self.context.capabilities.selects_by_attributes
        if counts_cores and self._entries and self._entries[0].logical_config:
            edits.env["NEURON_LOGICAL_NC_CONFIG"] = str(self._entries[0].logical_config)
        return edits

    def _visible_cores(self, request: AllocationRequest) -> str | None:
        """Numbers the assigned cores as the container sees them, or returns None if it owns every core that it sees.

        A privileged container sees every device of the node, so its numbers count from the node's first core.
        """
        masks = {device.index: share.cores for device, share in zip(request.devices, request.shares, strict=True)}
        stride = request.devices[0].shares
        values = set()
        for privileged in {container.privileged for container in request.users} or {False}:
            seen = len(self._entries) if privileged else len(masks)
            owns_all = sum(mask.bit_count() for mask in masks.values()) == seen * stride
            relative = not privileged and self.flags[VISIBLE_CORES] == "relative"
            values.add(None if owns_all else cores.visible_cores(masks, stride, relative))
        if len(values) > 1:
            raise Refusal(
                "privileged and unprivileged containers number Neuron cores differently, so they cannot use one "
                "claim; give each kind a claim of its own"
            )
        return values.pop()

    def protected_variables(self, request: AllocationRequest, edits: ContainerEdits) -> Sequence[ProtectedVariable]:
        assigned = edits.env.get(_VARIABLE)
        return (
            [ProtectedVariable(_VARIABLE, assigned, functools.partial(cores.lies_within, assigned))] if assigned else []
        )

    async def check_restart(self, request: AllocationRequest, edits: ContainerEdits) -> None:
        is_privileged = any(container.privileged for container in request.users)
        if is_privileged and edits.env.get(_VARIABLE) not in (None, self._visible_cores(request)):
            raise Refusal(f"it is privileged, so the {_VARIABLE} that it was given points at other pods' cores")

    async def usage(self, allocations: Sequence[Allocation]) -> Sequence[Use]:
        """Reads each container's memory from sysfs. The driver counts it by core, and a core has one holder."""
        entries = {self._id(entry.index): entry for entry in self._entries}
        uses = []
        for allocation in allocations:
            for position, share in enumerate(allocation.shares):
                if entry := entries.get(share.device):
                    memory = neuron_ls.memory_in_use(self.host, entry, cores.bits(share.cores))
                    uses.append(Use(allocation, position, memory))
        return uses

    async def processes(self, since: float) -> ProcessListing:
        if self._answered[0] < since:
            await self._ask()
        taken_at, text = self._answered
        listed = processes.parse(text)
        return ProcessListing(
            taken_at=taken_at,
            by_device={self._id(index): found for index, found in listed.items()},
            memory_by_core={
                self._id(entry.index): {
                    core: neuron_ls.memory_in_use(self.host, entry, [core]) or 0 for core in range(entry.cores)
                }
                for entry in self._entries
                if listed.get(entry.index)
            },
        )
