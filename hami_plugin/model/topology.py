"""The link graph, and the choice of devices on it. Everything here is a pure function."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from hami_plugin.model.devices import FABRIC_SCORE, Device, Shape

PCIE_SCORES = {"SYS": 10, "SOC": 10, "NODE": 20, "PHB": 30, "PXB": 40, "PIX": 50}
EXACT_LIMIT = 18  # free devices; the exact search doubles with each one


def pair_score(first: Device, second: Device) -> int:
    """Scores the link between two devices, by the lower of what its two ends report."""
    there = first.links.get(second.id)
    back = second.links.get(first.id)
    return min(there.score, back.score) if there and back else 0


def block_score(first: Device, second: Device) -> int:
    """Scores two devices by the aligned blocks that they share, for jobs that cannot use a link out of a block."""
    return 8 * (first.index // 4 == second.index // 4) + (first.index // 8 == second.index // 8)


def link_groups(devices: Sequence[Device]) -> list[list[Device]]:
    """Groups the devices that reach each other without PCIe, in the order of each group's first member."""
    groups = []
    left = list(devices)
    while left:
        group = [left.pop(0)]
        for member in group:
            near = {other.id for other in left if pair_score(member, other) >= FABRIC_SCORE}
            group += [other for other in left if other.id in near]
            left = [other for other in left if other.id not in near]
        groups.append(sorted(group, key=lambda device: device.index))
    return groups


def neighbourly_order(devices: Sequence[Device]) -> list[Device]:
    """Orders devices so that well-linked ones are side by side. Where links do not differ, the order is kept."""
    runs = [[device] for device in devices]

    def closeness(pair: tuple[int, int]) -> float:
        first = runs[pair[0]]
        second = runs[pair[1]]
        return sum(pair_score(one, other) for one in first for other in second) / (len(first) * len(second))

    while len(runs) > 1:
        first, second = max(itertools.combinations(range(len(runs)), 2), key=closeness)
        runs[first] += runs.pop(second)
    return runs[0] if runs else []


def _pools(shape: Shape, everyone: Sequence[Device], free: Sequence[Device], size: int) -> Iterator[Sequence[Device]]:
    """Yields the sets of free devices within which any `size` devices may work together."""
    by_index = {device.index: device for device in free}
    if size == 1 or shape is Shape.ANY:
        yield free
    elif shape is Shape.GROUP:
        groups = [device.group for device in everyone]
        if size > max(map(groups.count, groups)):
            yield free
        else:
            yield from ([device for device in free if device.group == group] for group in dict.fromkeys(groups))
    elif shape is Shape.PAIRS:
        pairs = [(by_index[i], by_index[i + 1]) for i in by_index if i % 2 == 0 and i + 1 in by_index]
        if size % 2 == 0:
            yield from (sum(chosen, ()) for chosen in itertools.combinations(pairs, size // 2))
    elif shape is Shape.RUN or size in (4, 8, 16):
        for start in by_index:
            if shape is Shape.RUN or start % size == 0:
                yield [by_index[i] for i in range(start, start + size) if i in by_index]


def allows(shape: Shape, everyone: Sequence[Device], chosen: Sequence[Device]) -> bool:
    """Returns whether the chosen devices form a set that the shape permits."""
    return any(len(pool) == len(chosen) for pool in _pools(shape, everyone, chosen, len(chosen)))


def choose(
    free: Sequence[Device],
    size: int,
    shape: Shape = Shape.ANY,
    everyone: Sequence[Device] = (),
    required: Sequence[Device] = (),
) -> list[Device] | None:
    """Returns the best permitted set of `size` free devices, or None if there is none.

    The links inside the set count first, then the links among the devices left free, then the lowest indexes.
    """
    free = sorted(free, key=lambda device: (device.index, device.id))  # the partitions of a card have its index
    count = len(free)
    position = {device.id: i for i, device in enumerate(free)}
    if not len(required) <= size <= count or size < 1 or any(device.id not in position for device in required):
        return None
    scores = [[pair_score(one, other) if one is not other else 0 for other in free] for one in free]
    worth = scores  # of keeping two devices free together
    if shape is Shape.ALIGNED_RUN:
        worth = [[block_score(one, other) if one is not other else 0 for other in free] for one in free]
    # All three criteria fold into one integer. Among sets with equal links inside, the links left
    # behind are best where the members' links to everyone free add up to least.
    index_weight = 1 << count
    inner_weight = (sum(map(sum, worth)) + 1) * index_weight * 2
    pairs = [[score * inner_weight for score in row] for row in scores]
    singles = [(1 << (count - 1 - i)) - sum(row) * index_weight for i, row in enumerate(worth)]
    fixed = [position[device.id] for device in required]
    singles = [value + sum(pairs[i][j] for j in fixed) for i, value in enumerate(singles)]

    found = []
    for pool in _pools(shape, everyone or free, free, size):
        members = [position[device.id] for device in pool]
        if len(members) >= size and set(fixed) <= set(members):
            found.append(_best([i for i in members if i not in fixed], size - len(fixed), singles, pairs))
    if not found:
        return None
    return [free[i] for i in sorted(fixed + max(found)[1])]


def _best(members: list[int], size: int, singles: list[int], pairs: list[list[int]]) -> tuple[int, list[int]]:
    """Returns the highest value of `size` members, and those members. Past EXACT_LIMIT the search is greedy."""

    def value(chosen: list[int]) -> int:
        return sum(singles[i] for i in chosen) + sum(pairs[i][j] for i, j in itertools.combinations(chosen, 2))

    if size == len(members):
        return value(members), members
    if len(members) > EXACT_LIMIT:
        grown = [_grow(seed, members, size, singles, pairs) for seed in members] if size else [[]]
        return max((value(chosen), chosen) for chosen in grown)

    # Meet in the middle: tabulate each half's subsets, and join them a row at a time.
    low = members[: len(members) // 2]
    high = members[len(members) // 2 :]
    low_values = _subset_values(low, singles, pairs)
    high_values = _subset_values(high, singles, pairs)
    rows = [high_values]
    for member in low:
        across = _subset_sums([pairs[member][other] for other in high])
        rows += [list(map(operator.add, row, across)) for row in rows]
    masks_of_size: dict[int, list[int]] = {}
    for mask in range(len(high_values)):
        masks_of_size.setdefault(mask.bit_count(), []).append(mask)
    joined = []
    for low_mask, row in enumerate(rows):
        if masks := masks_of_size.get(size - low_mask.bit_count()):
            high_mask = max(masks, key=row.__getitem__)
            joined.append((low_values[low_mask] + row[high_mask], low_mask | high_mask << len(low)))
    best, mask = max(joined)
    return best, [member for bit, member in enumerate(members) if mask >> bit & 1]


def _grow(seed: int, members: list[int], size: int, singles: list[int], pairs: list[list[int]]) -> list[int]:
    """Builds a set from one member, by always adding the member that gains most."""
    chosen = [seed]
    gains = {i: singles[i] + pairs[seed][i] for i in members if i != seed}
    while len(chosen) < size:
        chosen.append(added := max(gains, key=gains.__getitem__))
        gains = {i: gain + pairs[added][i] for i, gain in gains.items() if i != added}
    return chosen


def _subset_sums(values: list[int]) -> list[int]:
    sums = [0]
    for value in values:
        sums += [total + value for total in sums]
    return sums


def _subset_values(members: list[int], singles: list[int], pairs: list[list[int]]) -> list[int]:
    values = [0]
    for count, member in enumerate(members):
        links = _subset_sums([pairs[member][earlier] for earlier in members[:count]])
        values += [value + link + singles[member] for value, link in zip(values, links, strict=True)]
    return values
