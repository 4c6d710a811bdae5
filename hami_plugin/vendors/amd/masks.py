"""Chooses the compute units of a share, and writes and reads `HSA_CU_MASK`. Pure functions."""

import re
from collections.abc import Collection, Mapping


def choose(count: int, total: int, group: int, held: Collection[int], ending: Collection[int]) -> frozenset[int]:
    """Returns the lowest free compute units, in whole groups.

    A count is rounded down to whole groups, so that the masks fit whenever the scheduler's sum does. Where too few are
    free, those of pods that are `ending` make up the rest and then those that are `held`, so the caller finds the
    conflict and can name its holder.
    """
    if count >= total:
        return frozenset(range(total))
    groups = [range(start, start + group) for start in range(0, total - group + 1, group)]
    groups.sort(key=lambda units: (any(unit in held for unit in units), any(unit in ending for unit in units)))
    return frozenset(unit for units in groups[: max(1, count // group)] for unit in units)


def _ranges(units: Collection[int]) -> str:
    starts = sorted(unit for unit in units if unit - 1 not in units)
    ends = sorted(unit for unit in units if unit + 1 not in units)
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def encode(units_by_position: Mapping[int, Collection[int]]) -> str:
    """Returns a mask such as `0:0-75;1:0-9,20-47`. A position counts the GPUs that the container sees."""
    return ";".join(f"{position}:{_ranges(units)}" for position, units in units_by_position.items())


def decode(mask: str) -> dict[int, frozenset[int]]:
    """Reads a mask that this daemon or HAMi's AMD plugin has written. A GPU that it leaves out has no mask."""
    found = {}
    for position, listed in re.findall(r"(?:^|;)([0-9]{1,2}):([0-9,-]+)", mask):
        spans = re.findall(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", listed)
        found[int(position)] = frozenset().union(*(range(int(first), int(last or first) + 1) for first, last in spans))
    return found
