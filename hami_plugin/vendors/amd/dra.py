"""AMD GPUs under DRA, with the class and the attributes of ROCm's driver."""

import re
from collections.abc import Mapping

from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device
from hami_plugin.vendors.dra import Attributes, Capacity, DraProfile, NodeFacts, Version, for_selectors, pci_attributes

_DRIVER = "gpu.amd.com"


class WholeGpus(DraProfile):
    """Publishes cards and partitions, each of which one claim takes whole."""

    def device_name(self, device: Device, number: int) -> str | None:
        """Names a device by its card. ROCm's driver uses the numbers of its device files, which a reboot can change."""
        return f"gpu-{number}-partition-{device.traits['partition']}" if device.parent else f"gpu-{number}"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        traits = device.traits
        return {
            "type": "amdgpu-partition" if device.parent else "amdgpu",
            "uuid": device.id,
            "productName": re.sub(r"[()]", "", traits["product_name"] or device.model).replace(" ", "_"),
            "deviceID": traits["device_id"],
            "partitionProfile": traits["mode"],
            "numaNode": -1 if device.numa_node is None else device.numa_node,
            "driverVersion": Version.of(around.driver_version),
            "driverVersionFull": around.driver_version,
            **pci_attributes(device),
        }

    def capacities(self, device: Device) -> dict[str, Capacity]:
        units = {"computeUnits": device.offered_cores, "simdUnits": int(device.traits["simds"])}
        return super().capacities(device) | {name: for_selectors(total) for name, total in units.items()}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        return Share(device.id, memory_mib=device.offered_memory_mib, cores=device.offered_cores)


PROFILES = (WholeGpus("amd", _DRIVER, _DRIVER, plugin_resources=("amd.com/gpu", "amd.com/?px_nps*")),)
