"""GPUs and MIG instances under DRA, with the names and attributes of HAMi's and NVIDIA's drivers."""

import re
from collections.abc import Mapping

from hami_plugin.host.system import pci_address
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device
from hami_plugin.vendors.dra import (
    Attributes,
    Capacity,
    DraProfile,
    NodeFacts,
    Version,
    memory_and_percent,
    with_percent,
)

_GPU_PLUGINS = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-*", "volcano.sh/vgpu-number")
_SHARES = "hami-core-gpu.project-hami.io"


def _gpu_attributes(device: Device, around: NodeFacts) -> Attributes:
    traits = device.traits
    root = traits.get("pcie_root")
    return {
        "uuid": device.id,
        "productName": traits.get("parent_model", device.model),
        "brand": traits.get("brand", ""),
        "architecture": traits.get("architecture", ""),
        "cudaComputeCapability": Version.of(traits.get("compute_cap", "")),
        "driverVersion": Version.of(around.driver_version),
        "cudaDriverVersion": Version.of(traits.get("cuda_version", "")),
        "pcieBusID": pci_address(device.bus_id or ""),
        # Other drivers' devices are matched by it, so a blank would pass for a common root.
        **({"resource.kubernetes.io/pcieRoot": root} if root else {}),
    }


class GpuShares(DraProfile):
    """Publishes cards, which claims share by memory and cores."""

    def serves(self, device: Device) -> bool:
        return device.parent is None

    def device_number(self, device: Device) -> int | None:
        return device.minor

    def device_name(self, device: Device, number: int) -> str | None:
        return f"hami-gpu-{number}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        return {"type": "hami-gpu", "minor": device.minor or 0, **_gpu_attributes(device, around)}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return memory_and_percent(device)

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        return with_percent(super().share(device, consumed, taken), device, consumed)


class MigInstances(DraProfile):
    """Publishes the MIG instances that exist, each whole."""

    def serves(self, device: Device) -> bool:
        return device.parent is not None

    def device_number(self, device: Device) -> int | None:
        return device.minor

    def device_name(self, device: Device, number: int) -> str | None:
        traits = device.traits
        if "start" not in traits:
            return None
        profile = re.sub(r"[^a-z0-9]", "-", traits["profile"].lower().replace(".", ""))
        further = "" if traits["compute_instance"] == "0" else f"-{traits['compute_instance']}"
        return f"gpu-{number}-mig-{profile}-{traits['profile_id']}-{traits['start']}{further}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        own = {"type": "mig", "profile": device.traits["profile"], "parentUUID": device.parent or ""}
        return {**own, **_gpu_attributes(device, around)}


PROFILES = (
    GpuShares("nvidia", _SHARES, _SHARES, plugin_resources=_GPU_PLUGINS),
    MigInstances("nvidia", "gpu.nvidia.com", "mig.nvidia.com", linked=False),
)
