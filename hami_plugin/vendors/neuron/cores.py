"""From a scheduler's core masks to the cores that a container gets."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Share

SCHEDULER_FAULT = (
    "HAMi up to 2.10 applies the cores per device of the first Neuron node it sees to every node, and miscounts "
    "devices with more than two; upgrade the scheduler to a release with per-node Neuron geometry"
)


def bits(mask: int) -> frozenset[int]:
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def as_mask(cores: frozenset[int]) -> int:
    return sum(1 << core for core in cores)


def require_run(indexes: Sequence[int]) -> None:
    """Refuses devices that are not consecutive, as the driver shifts a container's core numbers by one constant."""
    if list(indexes) != list(range(indexes[0], indexes[0] + len(indexes))):
        raise Refusal(f"its devices {list(indexes)} are not consecutive, so the Neuron runtime would not start")


def whole_device(share: Share, stride: int) -> Share:
    """Returns the share with every core, which a device request takes whatever its mask says."""
    return replace(share, cores=(1 << stride) - 1, slots=frozenset(range(stride)))


def take_cores(shares: Sequence[Share], stride: int, count: int) -> tuple[Share, ...]:
    """Takes `count` cores without a gap, from shares on consecutive devices in index order.

    In the result `cores` is the mask of what the container sees, and `slots` what it keeps others from.
    """
    masks = [share.cores & ((1 << stride) - 1) for share in shares]
    if not all(masks) or sum(mask.bit_count() for mask in masks) < count:
        raise Refusal(
            f"the scheduler's core masks {[share.cores for share in shares]} do not cover {count} of the cores on "
            f"this node's devices, which have {stride} each. {SCHEDULER_FAULT}"
        )
    first = min(bits(masks[0]))
    taken = []
    for position, (share, mask) in enumerate(zip(shares, masks, strict=True)):
        cores = frozenset(core for core in range(stride) if first <= position * stride + core < first + count)
        if cores <= bits(mask):
            slots = cores
        elif len(shares) > 1 and mask > 1 and mask & (mask + 1) == 0:
            # A full mask from a scheduler that addresses only a device's first cores: the device is ours alone.
            slots = frozenset(range(stride))
        else:
            raise Refusal(f"its core masks {masks} leave a gap, and the Neuron runtime needs consecutive cores")
        if cores:
            taken.append(replace(share, cores=as_mask(cores), slots=slots))
    return tuple(taken)


def visible_cores(masks: dict[int, int], stride: int, relative: bool) -> str:
    """Returns the value of NEURON_RT_VISIBLE_CORES, from masks by device index."""
    cores = sorted(index * stride + core for index, mask in masks.items() for core in bits(mask))
    shift = min(masks) * stride if relative else 0
    return str(cores[0] - shift) if len(cores) == 1 else f"{cores[0] - shift}-{cores[-1] - shift}"


def lies_within(allocated: str, value: str) -> bool:
    """Tells whether a value of NEURON_RT_VISIBLE_CORES names only cores of the allocated range."""
    if not re.fullmatch(r"[0-9]{1,4}([,-][0-9]{1,4})*", value):
        return False
    first, _, last = allocated.partition("-")
    return all(int(first) <= int(core) <= int(last or first) for core in re.split("[,-]", value))
