"""Ascend chips under DRA, with the names and attributes of HAMi's and Huawei's drivers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.pods import Container, Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import (
    MEMORY,
    Attributes,
    Capacity,
    DraProfile,
    NodeFacts,
    memory_and_percent,
    with_percent,
)

_MOST_CHOICES = 10  # the API server's limit
_RUNTIME_VARIABLES = ("ASCEND_VISIBLE_DEVICES", "ASCEND_VNPU_SPECS", "ASCEND_RUNTIME_OPTIONS")
_NPUS = "ascend.project-hami.io"
_HUAWEI = "npu.huawei.com"


class NpuSlices(DraProfile):
    """Publishes chips that claims share by template size, or by memory and cores where a limiter slices them."""

    def device_number(self, device: Device) -> int | None:
        return int(device.traits["logic_id"]) if "logic_id" in device.traits else None

    def device_name(self, device: Device, number: int) -> str | None:
        return f"npu-{number}-0"

    def attributes(self, device: Device, around: NodeFacts) -> Attributes:
        return {
            "type": "HAMivNPUCore" if device.mode else "NPU",
            "index": int(device.traits.get("logic_id", device.index)),
            "physicalID": device.minor or 0,
            "uuid": device.id,
            "model": device.model,
            "productName": device.model,
            "brand": "Huawei",
            f"{_HUAWEI}/physicId": device.minor or 0,
        }

    def is_shareable(self, device: Device) -> bool:
        return device.shares > 1 and bool(device.mode or device.slices)

    def capacities(self, device: Device) -> dict[str, Capacity]:
        if device.mode:
            return memory_and_percent(device)
        # Each capacity is rounded on its own, so a second one could ask for a template that does not exist.
        whole = device.offered_memory_mib
        sizes = sorted({whole, *(each.memory_mib for each in device.slices if each.memory_mib < whole)})
        return {MEMORY: Capacity(whole * MIB, [size * MIB for size in sizes[-_MOST_CHOICES:]])}

    def share(self, device: Device, consumed: Mapping[str, int], taken: frozenset[int]) -> Share:
        share = super().share(device, consumed, taken)
        if not device.mode:
            return share
        share = with_percent(share, device, consumed)
        return replace(share, details={"soft": share.memory_mib < device.offered_memory_mib or 0 < share.cores < 100})

    def check_users(self, shares: Sequence[Share], users: Sequence[Container], overlap: bool) -> None:
        if not any(share.details.get("template") for share in shares):
            return
        if overlap:
            raise Refusal(
                f"{len(users)} containers name one vNPU, and the runtime would make one for each; "
                "give every container a claim of its own"
            )
        for name in (name for user in users for name in _RUNTIME_VARIABLES if name in user.env):
            raise Refusal(f"its container sets {name}, by which it would pick its own vNPU; remove that variable")

    def honours(self, parameters: Json, devices: Sequence[Device]) -> bool:
        spec = parameters.get("vnpuSpec")
        if isinstance(spec, dict) and (template := spec.get("templateName")):
            raise Refusal(
                f"its parameters or its class name the template {excerpt(template)}, which the scheduler has not "
                f"booked; use the class {_NPUS}, and ask for the template's memory as a capacity"
            )
        return parameters.get("kind") == "NpuConfig" and not parameters.get("sharing")


PROFILES = (
    NpuSlices(
        "ascend",
        _NPUS,
        _NPUS,
        aliases=(_HUAWEI,),
        rivals=(_HUAWEI,),
        plugin_resources=("huawei.com/Ascend*", "huawei.com/npu"),
    ),
)
