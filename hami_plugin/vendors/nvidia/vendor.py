"""NVIDIA GPUs as shareable devices."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hami_plugin.config.view import ConfigView
from hami_plugin.errors import Refusal
from hami_plugin.model import Claim, Device, Grain, Grant, Held, Inventory, Link, Offer, Problem, Share, Usage
from hami_plugin.topology import PCIE_SCORES
from hami_plugin.vendors.base import Context, PciMatch, Tenants, Vendor
from hami_plugin.vendors.nvidia import flags, mig_profiles
from hami_plugin.vendors.nvidia.config import read_settings
from hami_plugin.vendors.nvidia.dynamic_mig import DynamicMig
from hami_plugin.vendors.nvidia.exposure import Exposure
from hami_plugin.vendors.nvidia.gpus import Gpu, Gpus
from hami_plugin.vendors.nvidia.limits import Limits
from hami_plugin.vendors.nvidia.mig_devices import MigDevice, MigDevices

WORD = "NVIDIA"


def link_score(name: str, same_numa_node: bool) -> int:
    """Upstream's weights. `topo -m` hides the PCIe path behind an NVLink, so the NUMA nodes stand in for it."""
    if nvlinks := re.fullmatch(r"NV([0-9]{1,2})", name):
        return 100 * int(nvlinks[1]) + PCIE_SCORES["NODE" if same_numa_node else "SYS"]
    return PCIE_SCORES.get(name, 0)


class Nvidia(Vendor):
    name = "nvidia"
    pci = PciMatch("0x10de", "class", ("0x03",))
    options = flags.ALL

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exposure, self._limits = Exposure(self), Limits(self)
        self._strategy = self.flags[flags.MIG_STRATEGY]
        self._cards: dict[str, Device] = {}
        self._prepared = False

    def recall(self, facts: Mapping[str, Any]) -> None:
        self._gpus = Gpus(self, facts)
        self._instances = MigDevices(self.host, self._gpus.tool, facts.get("mig_devices", []))
        self._dynamic = DynamicMig(self, self._gpus, self._instances, facts.get("mig_profiles", {}))

    def facts(self) -> dict[str, Any]:
        return self._gpus.facts() | {"mig_devices": self._instances.known, "mig_profiles": self._dynamic.capabilities}

    def configure(self, config: ConfigView) -> None:
        self._settings = read_settings(config, self.context.terms)

    def forget(self, device_id: str) -> None:
        self._gpus.forget(device_id)

    async def probe(self) -> Mapping[str, str | None]:
        for uuid in self.context.state.take_requests(self.name, "clear"):
            if uuid in self._gpus.by_uuid:
                self._gpus.xids.read()
                self._gpus.xids.held.pop(self._gpus.by_uuid[uuid].address, None)
        faults = await self._gpus.probe()
        split = [gpu for gpu in self._gpus.in_order() if gpu.mig_enabled and not faults[gpu.uuid]]
        if self._settings.mode == "mig":
            for gpu in split:
                read = functools.partial(self._dynamic.read_capabilities, gpu)
                await self.read_detail(f"profiles {gpu.uuid}", f"the MIG profiles of {gpu.uuid} are unknown", read)
        elif split and self._strategy != "none":
            await self.read_detail("instances", "changes to MIG instances go unnoticed", self._read_instances)
        return faults

    async def _read_instances(self) -> None:
        await self._instances.refresh()

    def describe(self, held: Held) -> Inventory:
        problems: list[Problem] = []
        cards = [self._card(gpu, problems) for gpu in self._gpus.in_order()]
        self._cards = {card.id: card for card in cards}
        instances = self._static_instances()
        by_resource = {self._settings.resource: [card for card in cards if card.shares]}
        for instance, device in instances:
            resource = f"nvidia.com/mig-{instance.profile.replace('+', '.')}"
            by_resource.setdefault(resource if self._strategy == "mixed" else self._settings.resource, []).append(
                device
            )
        if (
            self._strategy == "single"
            and instances
            and len({d.model for d in by_resource[self._settings.resource]}) > 1
        ):
            message = "--mig-strategy single needs every card cut into instances of one profile; use mixed"
            problems.append(self.problem("MigLayoutInvalid", message, blocking=True))
            by_resource = {}
        offers = [
            offer for resource, devices in by_resource.items() if devices for offer in self._offers(resource, devices)
        ]
        devices = (*cards, *(device for _, device in instances))
        return Inventory(self.name, devices, tuple(offers), (*problems, *self._other_problems(cards)))

    def _card(self, gpu: Gpu, problems: list[Problem]) -> Device:
        settings, terms, peers = self._settings, self.context.terms, self._gpus.by_uuid
        card = Device(
            vendor=self.name,
            id=gpu.uuid,
            index=gpu.index,
            model=gpu.name,
            shares=0,
            memory_mib=gpu.memory_mib,
            cores=100,
            fault=self.health.fault(gpu.uuid),
            bus_id=gpu.bus_id,
            numa_node=gpu.numa_node,
            minor=gpu.minor,
            links={
                peer: Link(name, link_score(name, peers[peer].numa_node == gpu.numa_node))
                for peer, name in gpu.links.items()
                if peer in peers
            },
            mode=settings.mode,
            usage=self._gpus.usage.get(gpu.uuid, Usage()),
        )
        memory = gpu.memory_mib or settings.fallback_memory_mib
        if settings.hidden.hides(gpu.uuid, gpu.index):
            code, reason = "DeviceFiltered", "filterdevices hides it"
        elif not memory and (terms.scheduled or settings.split_count > 1):
            code, reason = (
                "MemoryUnknown",
                "the driver reports no memory size; set preConfiguredDeviceMemory to its MiB",
            )
        elif settings.mode == "mig":
            rows, placements = self._dynamic.capabilities.get(gpu.uuid, ([], {})) if gpu.mig_enabled else ([], {})
            allowed = settings.allowed_profiles(gpu.name)
            count, profiles = mig_profiles.offered_profiles(
                allowed, rows, placements, self._dynamic.foreign.get(gpu.uuid, ())
            )
            if count:
                fault = card.fault or (None if profiles else "instances made by someone else fill it")
                return replace(
                    card, shares=count, offered_memory_mib=memory, offered_cores=100, profiles=profiles, fault=fault
                )
            code = "MigUnavailable"
            reason = (
                "MIG is not switched on yet"
                if allowed and not gpu.mig_enabled
                else "migProfileAllowlist has no profile for it"
            )
        elif gpu.mig_enabled:
            if self._strategy != "none" and any(instance.gpu == gpu.uuid for instance in self._instances.known):
                return card  # its instances are offered in its place
            code = "MigUnavailable"
            reason = (
                "MIG is on, so it cannot be used whole; make instances and set --mig-strategy, or set operatingmode mig"
            )
        else:
            unit = settings.memory_unit_mib
            return replace(
                card,
                shares=settings.split_count,
                offered_memory_mib=memory // unit * unit if terms.tallied else int(memory * settings.memory_scaling),
                offered_cores=int(settings.core_scaling * 100),
            )
        problems.append(self.problem(code, f"{gpu.uuid} (index {gpu.index}) is not offered: {reason}", gpu.uuid))
        return card

    def _static_instances(self) -> list[tuple[MigDevice, Device]]:
        found: list[tuple[MigDevice, Device]] = []
        for instance in self._instances.known if self._strategy != "none" else ():
            card = self._cards.get(instance.gpu)
            if (
                card
                and self._gpus.by_uuid[card.id].mig_enabled
                and not self._settings.hidden.hides(card.id, card.index)
            ):
                device = replace(
                    card,
                    id=instance.uuid,
                    index=max(other.index for other in self._cards.values()) + 1 + len(found),
                    model=f"{card.model} MIG {instance.profile}",
                    shares=1,
                    memory_mib=instance.memory_mib,
                    links={},
                    offered_memory_mib=instance.memory_mib,
                    offered_cores=100,
                    usage=Usage(),
                )
                found.append((instance, device))
        return found

    def _offers(self, resource: str, devices: list[Device]) -> list[Offer]:
        settings, terms = self._settings, self.context.terms
        offer = Offer(
            self.name,
            resource,
            WORD,
            tuple(devices),
            scheduled=terms.scheduled and resource == settings.resource,
            unit_format="{id}-{number}" if devices[0].id in self._cards else "{id}",
            numa_hints=settings.numa_hints,
            memory_unit_mib=settings.memory_unit_mib if terms.tallied else 1,
            memory_resource=settings.memory_resource,
            rival_sockets=_upstream_sockets(resource),
        )
        if not (terms.tallied and offer.scheduled):
            return [offer]
        amounts = {
            (settings.memory_resource, "memory"): [d.offered_memory_mib // offer.memory_unit_mib for d in devices],
            (settings.core_resource, "core"): [device.offered_cores for device in devices],
        }
        return [offer] + [
            replace(
                offer,
                resource=name,
                grain=Grain.TALLY,
                scheduled=False,
                numa_hints=False,
                unit_format=f"{{id}}-{label}-{{number}}",
                tallies=tuple(tallies),
                rival_sockets=_upstream_sockets(name),
            )
            for (name, label), tallies in amounts.items()
        ]

    def _other_problems(self, cards: Sequence[Device]) -> list[Problem]:
        problems = [
            self.problem(
                "DeviceUnhealthy", f"the driver has lost the GPU at {address}, which was never seen working", address
            )
            for address in self._gpus.unidentified
        ]
        if self._prepared and self._gpus.xids.error and cards:
            problems.append(self.problem("XidsUnwatched", self._gpus.xids.error))
        if self._prepared and self._needs_limiter() and not self._limits.limiter.current():
            message = f"partial shares are refused, because {self._limits.limiter.why_missing()}"
            problems.append(self.problem("LimiterMissing", message, blocking=True))
        for device_class, error in self._exposure.cdi.errors.items() if self._exposure.cdi else ():
            problems.append(self.problem("CdiSpecMissing", error, device_class, blocking=device_class == "gpu"))
        return problems + (self._dynamic.problems if self._settings.mode == "mig" else [])

    def _needs_limiter(self) -> bool:
        shared = any(card.shares > (0 if self.context.terms.scheduled else 1) for card in self._cards.values())
        return shared and self._settings.mode != "mig"

    def vet(self, offer: Offer, shares: Sequence[Share], count: int) -> tuple[Share, ...]:
        if self._settings.mode == "mig" and len(shares) == count:
            return tuple(mig_profiles.vet(share, self._cards[share.device]) for share in shares)
        if any("placement" in share.details for share in shares):
            raise Refusal("it is assigned a MIG instance, but this node's operatingmode is not mig")
        if any(share.memory_mib <= 0 for share in shares):
            raise Refusal("it is assigned 0 MiB, which the limiter would take for no limit at all")
        return super().vet(offer, shares, count)

    async def grant(self, claim: Claim, tenants: Tenants) -> Grant:
        if claim.pod and self._settings.mode == "mig":
            made = [await self._dynamic.provide(share, claim.pod.uid, tenants) for share in claim.shares]
            await self._refresh_cdi()
            latest = {instance.uuid: instance for instance in self._instances.known}
            grant = self._exposure.grant(claim.devices, [latest.get(each.uuid, each) for each in made])
            grant.made = [
                {"migUUID": each.uuid, "gpuInstanceID": each.gpu_instance, "computeInstanceID": each.compute_instance}
                for each in made
            ]
            return grant
        known = {instance.uuid: instance for instance in self._instances.known}
        instances = [known.get(device.id) for device in claim.devices]
        cards = [self._cards[mig.gpu] if mig else device for mig, device in zip(instances, claim.devices, strict=True)]
        grant = self._exposure.grant(cards, instances)
        if not any(instances) and self._needs_limiter():
            self._limits.add_to(grant, claim, self._settings)
        return grant

    async def _refresh_cdi(self) -> None:
        if self._exposure.cdi and self._cards:
            cards = [(card.id, card.index, card.healthy) for card in self._cards.values()]
            await self._exposure.cdi.refresh((cards, self._instances.known))

    async def prepare(self) -> None:
        self._prepared = True
        await self._refresh_cdi()
        if self._needs_limiter():
            self._limits.prepare()

    def prerequisites(self) -> list[Problem]:
        problems = [self.problem("XidsUnwatched", self._gpus.xids.error)] if self._gpus.xids.error else []
        if self._needs_limiter() and not self._limits.limiter.source():
            problems.append(self.problem("LimiterMissing", self._limits.limiter.why_missing(), blocking=True))
        return problems

    async def tidy(self, tenants: Tenants) -> None:
        await self._limits.caches.tidy(tenants)
        if self._settings.mode == "mig":
            ours = [
                gpu
                for gpu in self._gpus.in_order()
                if not self.health.fault(gpu.uuid)
                and not self._settings.hidden.hides(gpu.uuid, gpu.index)
                and self._settings.allowed_profiles(gpu.name)
            ]
            await self._dynamic.tidy(ours, tenants)


def _upstream_sockets(resource: str) -> tuple[str, ...]:
    return (f"nvidia-{resource.partition('/')[2]}.sock",)
