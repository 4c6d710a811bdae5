"""GPUs and MIG instances under DRA, with the names and attributes of HAMi's and NVIDIA's drivers."""

import re
from collections.abc import Mapping, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.host.system import pci_address
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.pods import Json
from hami_plugin.vendors.dra import (
    MEMORY,
    Attributes,
    Capacity,
    DraProfile,
    NodeFacts,
    Version,
    for_selectors,
    memory_and_percent,
    pci_attributes,
    with_percent,
)

_GPU_PLUGINS = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-*", "volcano.sh/vgpu-number")
_SHARES = "hami-core-gpu.project-hami.io"
_NVIDIA = "gpu.nvidia.com"
_SLICING = "TimeSlicing"


def _gpu_attributes(device: Device, around: NodeFacts) -> Attributes:
    traits = device.traits
    return {
        "uuid": device.id,
        "productName": traits.get("parent_model", device.model),
        "brand": traits.get("brand", ""),
        "architecture": traits.get("architecture", ""),
        "cudaComputeCapability": Version.of(traits.get("compute_cap", "")),
        "driverVersion": Version.of(around.driver_version),
        "cudaDriverVersion": Version.of(traits.get("cuda_version", "")),
        "pcieBusID": pci_address(device.bus_id or ""),
    }


class _NvidiaProfile(DraProfile):
    """Reads the parameters of NVIDIA's driver."""

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        """Accepts plain time slicing, which is what a GPU does by itself. Refuses what would give another device."""
        if parameters.get("kind") == "VfioDeviceConfig":
            raise Refusal(
                "it asks for VFIO passthrough, which this driver does not do; run it on a node with NVIDIA's DRA driver"
            )
        if parameters.get("kind") not in ("GpuConfig", "MigDeviceConfig"):
            return False
        sharing = parameters.get("sharing") or {}
        if not isinstance(sharing, dict) or sharing.get("strategy", _SLICING) != _SLICING or sharing.get("mpsConfig"):
            raise Refusal(
                f"it asks for a sharing strategy other than {_SLICING}, but this driver runs no MPS and could not "
                "enforce those limits; remove the parameters, and give each container a claim with memory and cores"
            )
        return sharing.get("timeSlicingConfig") in (None, {}, {"interval": "Default"})


class GpuShares(_NvidiaProfile):
    """Publishes cards, which claims share by memory and cores."""

    def serves(self, device: Device) -> bool:
        return device.parent is None

    def device_number(self, device: Device) -> int | None:
        return device.minor

    def device_name(self, device: Device, number: int) -> str | None:
        return f"hami-gpu-{number}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        """Returns the attributes in HAMi's domain, and again in NVIDIA's. One entry lets a card be booked only once."""
        common = _gpu_attributes(device, around)
        in_nvidias_words = {"type": "gpu", "index": device.index, **common}
        nvidias = {f"{_NVIDIA}/{name}": value for name, value in in_nvidias_words.items()}
        return {"type": "hami-gpu", "minor": device.minor or 0, **common, **nvidias, **pci_attributes(device)}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        if not device.offered_memory_mib:
            return {}  # unified memory has no size of its own, and NVIDIA's driver publishes none either
        return memory_and_percent(device) | {f"{_NVIDIA}/{MEMORY}": for_selectors(device.offered_memory_mib * MIB)}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        return with_percent(super().share(device, consumed, taken), device, consumed)


class MigInstances(_NvidiaProfile):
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
        return {**own, **_gpu_attributes(device, around), **pci_attributes(device)}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        multiprocessors = for_selectors(int(device.traits.get("multiprocessors", 0)))
        return super().capacities(device) | {"multiprocessors": multiprocessors}


PROFILES = (
    GpuShares("nvidia", _SHARES, _SHARES, aliases=(_NVIDIA,), plugin_resources=_GPU_PLUGINS),
    MigInstances("nvidia", _NVIDIA, "mig.nvidia.com", linked=False),
)
