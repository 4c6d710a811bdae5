"""NVIDIA GPUs as shareable devices."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hami_plugin.config.view import ConfigView
from hami_plugin.errors import Refusal
from hami_plugin.model import Claim, Device, Grant, Held, Inventory, Offer, Problem, Share
from hami_plugin.vendors.base import Context, PciMatch, Tenants, Vendor
from hami_plugin.vendors.nvidia import flags, mig_profiles
from hami_plugin.vendors.nvidia.catalog import Catalog
from hami_plugin.vendors.nvidia.config import read_settings
from hami_plugin.vendors.nvidia.dynamic_mig import DynamicMig
from hami_plugin.vendors.nvidia.exposure import Exposure
from hami_plugin.vendors.nvidia.gpus import Gpus
from hami_plugin.vendors.nvidia.limits import Limits
from hami_plugin.vendors.nvidia.mig_devices import MigDevices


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

    def clear_fault(self, device_id: str) -> None:
        if device_id in self._gpus.by_uuid:
            self._gpus.xids.read()
            self._gpus.xids.held.pop(self._gpus.by_uuid[device_id].address, None)

    async def probe(self) -> Mapping[str, str | None]:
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
        found = Catalog(self, self._settings, self._gpus, self._instances, self._dynamic).inventory()
        self._cards = {device.id: device for device in found.devices if device.id in self._gpus.by_uuid}
        return replace(found, problems=(*found.problems, *self._other_problems()))

    def _other_problems(self) -> list[Problem]:
        problems = [
            self.problem(
                "DeviceUnhealthy", f"the driver has lost the GPU at {address}, which was never seen working", address
            )
            for address in self._gpus.unidentified
        ]
        if self._prepared and self._gpus.xids.error and self._cards:
            problems.append(self.problem("XidsUnwatched", self._gpus.xids.error))
        if self._prepared and self._needs_limiter() and not self._limits.limiter.current():
            message = f"partial shares are refused, because {self._limits.limiter.why_missing()}"
            problems.append(self.problem("LimiterMissing", message, blocking=True))
        if self._prepared and self._needs_limiter():
            problems += self._limits.folder_problems()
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
        try:
            if self._needs_limiter():
                self._limits.prepare()  # first, since a reboot's containers wait for it and the toolkit may be slow
        finally:
            await self._refresh_cdi()

    def prerequisites(self) -> list[Problem]:
        problems = [self.problem("XidsUnwatched", self._gpus.xids.error)] if self._gpus.xids.error else []
        if self._needs_limiter() and not self._limits.limiter.source():
            problems.append(self.problem("LimiterMissing", self._limits.limiter.why_missing(), blocking=True))
        return problems + (self._limits.folder_problems() if self._needs_limiter() else [])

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
