"""What a container gets for its AMD GPUs, and what such edits say of its shares later on. Pure functions."""

import re
from collections.abc import Iterator, Mapping, Sequence

from hami_plugin.model.allocation import AllocationRequest, ContainerEdits, ProtectedVariable, Share
from hami_plugin.model.devices import Device
from hami_plugin.vendors.amd import masks
from hami_plugin.vendors.amd.cards import Gpu
from hami_plugin.vendors.amd.kfd import Node

DEVICES = "HAMI_PLUGIN_AMD_DEVICES"  # the ids, which outlast the numbers of the device files
VISIBLE = "ROCR_VISIBLE_DEVICES"
MASK = "HSA_CU_MASK"
MEMORY_LIMIT = "HIP_DEVICE_MEMORY_LIMIT"
AUDIT = "LD_AUDIT"
_DEFAULT_CACHE = "/tmp/hipdevshr.cache"  # where the limiter keeps count


def in_runtime_order(request: AllocationRequest, gpus: Mapping[str, Gpu]) -> list[tuple[Share, Gpu]]:
    """Returns a request's shares in the order in which ROCm's runtime numbers their GPUs."""
    return sorted(((share, gpus[share.device]) for share in request.shares), key=lambda pair: pair[1].order)


def limits(shares: Sequence[tuple[Share, Gpu]]) -> dict[str, str]:
    """Returns the variables that hold a container to its shares. Whole GPUs need none."""
    env = {}
    if masked := {i: share.slots for i, (share, gpu) in enumerate(shares) if len(share.slots) < gpu.compute_units}:
        env[MASK] = masks.encode(masked)
    if any(share.memory_mib < (gpu.memory_mib or 0) for share, gpu in shares):
        env[MEMORY_LIMIT] = f"{shares[0][0].memory_mib}m"
        env |= {f"{MEMORY_LIMIT}_{i}": f"{share.memory_mib}m" for i, (share, _) in enumerate(shares)}
    return env


def visible_devices(own: Sequence[Gpu], on_node: Sequence[Node], is_privileged: bool) -> str:
    """Names a container's GPUs for ROCm's runtime, so that the positions in its mask and limits lead to them.

    The runtime knows a GPU by its unique id, which some cards lack and which partitions can share. Those are named by
    their position among the GPUs that the container can open, which for a privileged one are all.
    """
    unique_ids = [node.unique_id for node in on_node]
    if all(gpu.unique_id and unique_ids.count(gpu.unique_id) == 1 for gpu in own):
        return ",".join(f"GPU-{gpu.unique_id:016x}" for gpu in own)
    opened = [node.number for node in on_node] if is_privileged else [gpu.order for gpu in own]
    return ",".join(str(sum(number < gpu.order for number in opened)) for gpu in own)


def protected(request: AllocationRequest, env: Mapping[str, str]) -> Iterator[ProtectedVariable]:
    """Yields the variables by which a container could lift its mask or its memory limit."""
    if MASK in env:
        yield ProtectedVariable(MASK, env[MASK])
        yield ProtectedVariable("HSA_CU_MASK_SKIP_INIT", "0", lambda value: value != "1")
    if AUDIT in env:
        yield ProtectedVariable(AUDIT, env[AUDIT], lambda value: env[AUDIT] in value.split(":"))
        yield ProtectedVariable("HIP_DEVICE_MEMORY_SHARED_CACHE", _DEFAULT_CACHE, lambda value: value == _DEFAULT_CACHE)
        for name in (MEMORY_LIMIT, *(f"{MEMORY_LIMIT}_{position}" for position in range(len(request.shares)))):
            yield ProtectedVariable(name, env.get(name, env.get(MEMORY_LIMIT)))
    sees_several = len(request.shares) > 1 or any(user.privileged for user in request.users)
    if VISIBLE in env and sees_several:
        yield ProtectedVariable(VISIBLE, env[VISIBLE])


def devices_in(edits: ContainerEdits, devices: Sequence[Device]) -> list[Device]:
    """Returns the devices of a container's earlier edits, in their order there.

    Another plugin's edits have no ids, and ids end when a card is repartitioned. The device files then tell.
    """
    by_id = {device.id: device for device in devices}
    ids = edits.env.get(DEVICES, "").split(",")
    if all(name in by_id for name in ids):
        return [by_id[name] for name in ids]
    by_file = {f"/dev/dri/renderD{device.minor}": device for device in devices if device.listed}
    return [by_file[path] for path in edits.device_files if path in by_file]


def shares_in(edits: ContainerEdits, devices: Sequence[Device]) -> tuple[Share, ...]:
    """Reads a container's shares back from its edits, whether this daemon, ROCm's plugin or HAMi's made them."""
    masked = masks.decode(edits.env.get(MASK, ""))
    shares = []
    for position, device in enumerate(devices_in(edits, devices)):
        limit = edits.env.get(f"{MEMORY_LIMIT}_{position}") or edits.env.get(MEMORY_LIMIT, "")
        memory = int(limit[:-1]) if re.fullmatch(r"[0-9]{1,9}m", limit) else device.memory_mib or 0
        units = masked.get(position) or frozenset(range(device.cores or 0))
        shares.append(Share(device.id, memory_mib=memory, cores=len(units), slots=units))
    return tuple(shares)
