"""The environment variables that carry a GPU share: which values are safe, and how to read a share back."""

import functools
import re
from collections.abc import Iterator, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import AllocationRequest, ContainerEdits, ProtectedVariable, Share
from hami_plugin.model.devices import MIB, Device, Unit
from hami_plugin.text import integer

VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
CORE_POLICY = "GPU_CORE_UTILIZATION_POLICY"
SHARED_CACHE = "CUDA_DEVICE_MEMORY_SHARED_CACHE"
_SCALES = {"": 1, "k": 1 << 10, "m": MIB, "g": 1 << 30}


def memory_limit(position: int) -> str:
    return f"CUDA_DEVICE_MEMORY_LIMIT_{position}"


def core_limit(position: int) -> str:
    return f"CUDA_DEVICE_SM_LIMIT_{position}"


def amount(value: str) -> int:
    """Reads a limit. Anything but a plain amount is 0, which the limiter takes for no limit."""
    match = re.fullmatch(r"([1-9][0-9]{0,14})([kmg]?)", value.lower())
    return int(match[1]) * _SCALES[match[2]] if match else 0


def _is_within(limit: int, value: str) -> bool:
    return 0 < amount(value) <= limit


def protected(
    request: AllocationRequest, edits: ContainerEdits, is_limited: bool, core_policy: str, skipped_by_webhook: bool
) -> Iterator[ProtectedVariable]:
    """Lists the variables that NVIDIA's runtime and the limiter obey.

    The limiter prefers a card's own limit to the general one, so the general ones cannot widen a share.
    """
    assigned = edits.env.get(VISIBLE_DEVICES, "void")
    own = {"", "none", "void", *assigned.split(","), *(device.id for device in request.devices)}
    hiding_value = "none" if skipped_by_webhook and not edits.cdi_devices and not edits.annotations else None
    yield ProtectedVariable(VISIBLE_DEVICES, assigned, lambda value: own.issuperset(value.split(",")), hiding_value)
    if not is_limited:
        return
    for position, share in enumerate(request.shares):
        limits = [(memory_limit(position), share.memory_mib * MIB), (core_limit(position), share.cores)]
        for name, limit in limits if 0 < share.cores < 100 else limits[:1]:
            yield ProtectedVariable(name, edits.env.get(name), functools.partial(_is_within, limit))
    if any(0 < share.cores < 100 for share in request.shares) and core_policy != "disable":
        yield ProtectedVariable(CORE_POLICY, core_policy, lambda value: value.lower() != "disable")
    yield ProtectedVariable(SHARED_CACHE, edits.env.get(SHARED_CACHE))
    yield ProtectedVariable("RECORD_KERNEL_INTERVAL", "1", lambda value: value == "1")
    yield ProtectedVariable("CUDA_REDIRECT", None)
    if len(request.shares) > 1:
        # In any other order the limiter books memory on one card and checks it on another.
        in_order = {",".join(map(str, range(count))) for count in range(len(request.shares) + 1)}
        yield ProtectedVariable("CUDA_VISIBLE_DEVICES", None, in_order.__contains__)


def share_in(unit: Unit, position: int, edits: ContainerEdits) -> Share:
    """Reads the size of a share back from its edits. A time-sliced id has no size, and any other is a whole card."""
    if memory := amount(edits.env.get(memory_limit(position), "")):
        return Share(unit.device.id, memory // MIB, integer(edits.env.get("CUDA_DEVICE_SM_LIMIT")) or 0)
    return Share(unit.device.id) if "::" in unit.id else Share(unit.device.id, unit.device.offered_memory_mib, 100)


def check_replay(edits: ContainerEdits, cards: Sequence[Device]) -> None:
    """Raises Refusal if the edits name a device file or an index that no longer belongs to one of these cards."""
    if all(card.minor is not None for card in cards):
        files = {path for path in edits.device_files if re.fullmatch(r"/dev/nvidia[0-9]+", path)}
        if foreign := files - {f"/dev/nvidia{card.minor}" for card in cards}:
            raise Refusal(f"it was given {min(foreign)}, which no longer belongs to its card")
    names = [*edits.env.get(VISIBLE_DEVICES, "").split(","), *(name for name in edits.cdi_devices if "/gpu=" in name)]
    markers = [mount.container_path for mount in edits.mounts if mount.host_path == "/dev/null"]
    names += [path for path in markers if "/imex/" not in path]
    indexes = {match[1] for name in names if (match := re.fullmatch(r"(?:.*[/=])?([0-9]{1,3})(?::[0-9]+)?", name))}
    if foreign := indexes - {str(card.index) for card in cards}:
        raise Refusal(f"it was given the GPU with index {min(foreign)}, which is no longer the index of its card")
