"""Each vendor's drivers, under the names and attributes of the upstream driver whose claims they serve."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Conflict, Refusal
from hami_plugin.host.system import pci_address
from hami_plugin.model.devices import MIB, Device, Resource, Share, UnitKind
from hami_plugin.model.pods import ClaimUse, Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import CORES, MEMORY, Attributes, Capacity, DraProfile, NodeFacts, Version, any_memory

_MOST_CHOICES = 10  # the API server's limit
_RUNTIME_VARIABLES = ("ASCEND_VISIBLE_DEVICES", "ASCEND_VNPU_SPECS", "ASCEND_RUNTIME_OPTIONS")


def _memory_and_percent(device: Device) -> dict[str, Capacity]:
    percent = Capacity(device.offered_cores, range(min(100, device.offered_cores) + 1))
    return {MEMORY: any_memory(device), CORES: percent}


def _with_percent(share: Share, device: Device, consumed: Mapping[str, int]) -> Share:
    return replace(share, cores=consumed.get(CORES, min(100, device.offered_cores)))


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
    """Cards by memory and cores."""

    def serves(self, device: Device) -> bool:
        return device.parent is None

    def device_name(self, device: Device) -> str | None:
        return None if device.minor is None else f"hami-gpu-{device.minor}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        return {"type": "hami-gpu", "minor": device.minor or 0, **_gpu_attributes(device, around)}

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return _memory_and_percent(device)

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        return _with_percent(super().share(device, consumed, taken), device, consumed)


class MigInstances(DraProfile):
    """The instances that exist, each whole."""

    def serves(self, device: Device) -> bool:
        return device.parent is not None

    def device_name(self, device: Device) -> str | None:
        traits = device.traits
        if device.minor is None or "start" not in traits:
            return None
        profile = re.sub(r"[^a-z0-9]", "-", traits["profile"].lower().replace(".", ""))
        further = "" if traits["compute_instance"] == "0" else f"-{traits['compute_instance']}"
        return f"gpu-{device.minor}-mig-{profile}-{traits['profile_id']}-{traits['start']}{further}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        own = {"type": "mig", "profile": device.traits["profile"], "parentUUID": device.parent or ""}
        return {**own, **_gpu_attributes(device, around)}


class NpuSlices(DraProfile):
    """Chips by the size of a template, or by memory and cores where a limiter slices them."""

    def device_name(self, device: Device) -> str | None:
        return f"npu-{device.traits['logic_id']}-0" if "logic_id" in device.traits else None

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        return {
            "type": "HAMivNPUCore" if device.mode else "NPU",
            "index": int(device.traits["logic_id"]),
            "physicalID": device.minor or 0,
            "uuid": device.id,
            "model": device.model,
            "productName": device.model,
            "brand": "Huawei",
        }

    def is_shareable(self, device: Device) -> bool:
        return device.shares > 1 and bool(device.mode or device.slices)

    def capacities(self, device: Device) -> dict[str, Capacity]:
        if device.mode:
            return _memory_and_percent(device)
        # Each capacity is rounded on its own, so a second one could ask for a template that does not exist.
        whole = device.offered_memory_mib
        sizes = sorted({whole, *(each.memory_mib for each in device.slices if each.memory_mib < whole)})
        return {MEMORY: Capacity(whole * MIB, [size * MIB for size in sizes[-_MOST_CHOICES:]])}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        share = super().share(device, consumed, taken)
        if not device.mode:
            return share
        share = _with_percent(share, device, consumed)
        return replace(share, details={"soft": share.memory_mib < device.offered_memory_mib or 0 < share.cores < 100})

    def check_users(self, shares: Sequence[Share], users: Sequence[ClaimUse]) -> None:
        if not any(share.details.get("template") for share in shares):
            return
        if len(users) > 1:
            raise Refusal(
                f"{len(users)} containers name one vNPU, and the runtime would make one for each; "
                "give every container a claim of its own"
            )
        for name in (name for user in users for name in _RUNTIME_VARIABLES if name in user.container.env):
            raise Refusal(f"its container sets {name}, by which it would pick its own vNPU; remove that variable")


class NeuronCores(DraProfile):
    """Devices whole or by single cores. Single cores never fragment a device."""

    def device_name(self, device: Device) -> str | None:
        return f"neurondevice{device.index}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        index = device.index
        return {
            "resourceType": "neuron_device",
            "uuid": device.id,
            "deviceId": index,
            "instanceType": around.labels.get("node.kubernetes.io/instance-type", device.model),
            "neuronDriverVersion": around.driver_version,
            "topology_x": index % 4,
            "topology_y": index // 4,
            "topology4_id": index // 4,
            "topology8_id": index // 8,
            **{f"resource.aws.com/devicegroup{size}_id": f"{size}-{index // size}" for size in (1, 4, 8, 16)},
        }

    def capacities(self, device: Device) -> dict[str, Capacity]:
        return {CORES: Capacity(device.offered_cores, sorted({1, device.offered_cores}))}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        cores = range(device.offered_cores)
        if consumed.get(CORES) != 1:
            return Share(device.id, cores=(1 << len(cores)) - 1, slots=frozenset(cores))
        for core in (core for core in cores if core not in taken):
            return Share(device.id, cores=1 << core, slots=frozenset([core]))
        raise Conflict(f"all {len(cores)} cores of {device.id} are held", passing=True)

    def vetting_terms(self, resource: Resource, shares: Sequence[Share]) -> tuple[Resource, int]:
        if all(len(share.slots) == resource.devices[0].offered_cores for share in shares):
            return replace(resource, unit_kind=UnitKind.DEVICE), len(shares)
        if len(shares) > 1:
            raise Refusal("one container gets several single cores, which may lie apart; ask for one, or for devices")
        return replace(resource, unit_kind=UnitKind.CORE), 1

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        if parameters.get("kind") != "NeuronConfig":
            return False
        actual = devices[0].traits["logical_config"]
        if (wanted := str(parameters.get("logicalNeuronCore", actual))) != actual:
            raise Refusal(
                f"it asks for logicalNeuronCore {excerpt(wanted)}, and this node has {actual}, which no claim can "
                "change; remove the parameter, or select another node"
            )
        return True


_GPU_PLUGINS = ("nvidia.com/gpu", "nvidia.com/gpu.shared", "nvidia.com/mig-*", "volcano.sh/vgpu-number")
_SHARES = "hami-core-gpu.project-hami.io"
_NPUS = "ascend.project-hami.io"
_UPSTREAM = (
    GpuShares("nvidia", _SHARES, _SHARES, plugin_resources=_GPU_PLUGINS),
    MigInstances("nvidia", "gpu.nvidia.com", "mig.nvidia.com", linked=False),
    NpuSlices(
        "ascend",
        _NPUS,
        _NPUS,
        rivals=("npu.huawei.com",),
        plugin_resources=("huawei.com/Ascend*", "huawei.com/npu"),
    ),
    NeuronCores(
        "neuron",
        "neuron.aws.com",
        "neuron.aws.com",
        kind_attribute="resourceType",
        plugin_resources=("aws.amazon.com/neuron*",),
        by_core=True,
    ),
)


def drivers_of(vendor: str) -> list[DraProfile]:
    own = f"{vendor}.hami-plugin.io"
    return [driver for driver in _UPSTREAM if driver.vendor == vendor] or [DraProfile(vendor, own, own)]
