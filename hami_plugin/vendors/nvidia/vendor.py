"""NVIDIA GPUs as shareable devices."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hami_plugin.config.view import ConfigView
from hami_plugin.errors import Refusal
from hami_plugin.host import Tool
from hami_plugin.model import Claim, Device, Family, Grant, Held, Inventory, Offer, Problem, Share, Terms
from hami_plugin.state import conform
from hami_plugin.vendors.base import Context, PciMatch, Tenants, Vendor
from hami_plugin.vendors.nvidia import flags, mig_profiles
from hami_plugin.vendors.nvidia.config import UNIT_SETTING, read_settings
from hami_plugin.vendors.nvidia.dynamic_mig import Capabilities, DynamicMig
from hami_plugin.vendors.nvidia.exposure import Exposure
from hami_plugin.vendors.nvidia.gpus import Gpu, Gpus
from hami_plugin.vendors.nvidia.limits import Limits
from hami_plugin.vendors.nvidia.mig_devices import MigDevice, MigDevices
from hami_plugin.vendors.nvidia.offers import WORD, OfferMaker
from hami_plugin.vendors.nvidia.probe import GpuProbe
from hami_plugin.vendors.nvidia.xids import XidLog, XidMemory

_DRIVER_CONTAINER = "/run/nvidia/driver"


@dataclass(frozen=True)
class _Facts:
    """The schema of what is remembered."""

    gpus: tuple[Gpu, ...] = ()
    xids: XidMemory = field(default_factory=XidMemory)
    mig_devices: tuple[MigDevice, ...] = ()
    mig_profiles: dict[str, Capabilities] = field(default_factory=dict)


class Nvidia(Vendor):
    """Cards shared through a limiter, and MIG instances made beforehand or on demand."""

    name = "nvidia"
    pci = PciMatch("0x10de", "class", ("0x03",))
    options = flags.ALL
    resource_prefixes = ("nvidia.com/",)

    def __init__(self, context: Context) -> None:
        driver_root = context.flags[flags.DRIVER_ROOT]
        self._tool = Tool("nvidia-smi", homes=("/usr/local/nvidia/bin",), roots=(driver_root, _DRIVER_CONTAINER))
        super().__init__(context)
        self._probe = GpuProbe(self.host, self._tool, self.queries)
        self._exposure = Exposure(context)
        self._limits = Limits(self.name, context)
        self._strategy = self.flags[flags.MIG_STRATEGY]
        self._cards: dict[str, Device] = {}
        self._lacking: list[Problem] = []  # as of the last preparation

    @classmethod
    def families(cls, config: ConfigView, terms: Terms) -> Sequence[Family]:
        settings = read_settings(config, terms)
        return [
            Family(WORD, settings.resource, settings.memory_resource, settings.core_resource, unit_setting=UNIT_SETTING)
        ]

    def recall(self, facts: Mapping[str, Any]) -> None:
        stored = conform(_Facts, facts)
        self._gpus = Gpus({gpu.uuid: gpu for gpu in stored.gpus})
        self._xids = XidLog(self.host, self.flags[flags.IGNORED_XIDS], self.flags[flags.FATAL_XIDS], stored.xids)
        self._instances = MigDevices(self.host, self._tool, stored.mig_devices)
        self._dynamic = DynamicMig(self.name, self.context, self._tool, self._instances, stored.mig_profiles)

    def facts(self) -> dict[str, Any]:
        return {
            "gpus": [vars(gpu) for gpu in self._gpus.in_order()],
            "xids": self._xids.facts(),
            "mig_devices": self._instances.known,
            "mig_profiles": self._dynamic.capabilities,
        }

    def configure(self, config: ConfigView) -> None:
        self._settings = read_settings(config, self.context.terms)

    def forget(self, device_id: str) -> None:
        self._gpus = self._gpus.without(device_id)

    def clear_fault(self, device_id: str) -> None:
        if device_id in self._gpus.by_uuid:
            self._xids.read()
            self._xids.held.pop(self._gpus.by_uuid[device_id].address, None)

    async def probe(self) -> Mapping[str, str | None]:
        found = await self._probe.run(self._gpus)
        await self._read_mig([gpu for gpu in found.in_order() if gpu.mig_enabled and not found.fault(gpu.uuid)])
        self._xids.read()
        for uuid, before in self._gpus.by_uuid.items():
            if before.reset_due and uuid in found.by_uuid and not found.by_uuid[uuid].reset_due:
                self._xids.held.pop(before.address, None)  # it has been reset
        self._gpus = found
        return {uuid: found.fault(uuid) or self._xid_fault(gpu) for uuid, gpu in found.by_uuid.items()}

    def _xid_fault(self, gpu: Gpu) -> str | None:
        if xid := self._xids.held.get(gpu.address):
            return f"the kernel logged XID {xid}; reset the card, then run `hami-plugin clear-fault {gpu.uuid}`"
        return None

    async def _read_mig(self, split: Sequence[Gpu]) -> None:
        if self._settings.mode == "mig":
            for gpu in split:
                read = functools.partial(self._dynamic.read_capabilities, gpu)
                await self.read_detail(f"profiles {gpu.uuid}", f"the MIG profiles of {gpu.uuid} are unknown", read)
        elif split and self._strategy != "none":
            await self.read_detail("instances", "changes to MIG instances go unnoticed", self._read_instances)

    async def _read_instances(self) -> None:
        await self._instances.refresh()

    def describe(self, held: Held) -> Inventory:
        found = OfferMaker(
            self.name,
            self.context.terms,
            self._settings,
            self._strategy,
            self._gpus,
            self.health.fault,
            self._instances.known,
            self._dynamic.capabilities,
            self._dynamic.foreign,
        ).inventory()
        self._cards = {device.id: device for device in found.devices if device.id in self._gpus.by_uuid}
        return replace(found, problems=(*found.problems, *self._other_problems()))

    def _other_problems(self) -> list[Problem]:
        problems = [
            self.problem(
                "DeviceUnhealthy", f"the driver has lost the GPU at {address}, which was never seen working", address
            )
            for address in self._gpus.unidentified
        ]
        for device_class, error in self._exposure.cdi.errors.items() if self._exposure.cdi else ():
            problems.append(self.problem("CdiSpecMissing", error, device_class, blocking=device_class == "gpu"))
        return problems + self._lacking + (self._dynamic.problems if self._settings.mode == "mig" else [])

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
        try:
            if self._needs_limiter():
                self._limits.prepare()  # first, since a reboot's containers wait for it and the toolkit may be slow
        finally:
            self._lacking = self._shortcomings(has_limiter=bool(self._limits.limiter.current()))
            await self._refresh_cdi()

    def prerequisites(self) -> list[Problem]:
        return self._shortcomings(has_limiter=bool(self._limits.limiter.source()))

    def _shortcomings(self, has_limiter: bool) -> list[Problem]:
        problems = [self.problem("XidsUnwatched", self._xids.error)] if self._xids.error else []
        if self._needs_limiter():
            problems += self._limits.folder_problems()
        if self._needs_limiter() and not has_limiter:
            message = f"partial shares are refused, because {self._limits.limiter.why_missing()}"
            problems.append(self.problem("LimiterMissing", message, blocking=True))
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
