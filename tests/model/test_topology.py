import itertools
import random

import pytest

from hami_plugin.model import topology
from hami_plugin.model.devices import Device, Link, Shape


def graph(count, score, groups=None):
    def links(a):
        return {str(b): Link("", score(min(a, b), max(a, b))) for b in range(count) if b != a}

    return [Device("any", str(i), i, "", 1, links=links(i), group=groups and groups[i]) for i in range(count)]


def allowed(shape, everyone, indexes):
    size = len(indexes)
    if size == 1 or shape is Shape.ANY:
        return True
    if shape is Shape.PAIRS:
        return all(index ^ 1 in indexes for index in indexes)
    if shape is Shape.GROUP:
        groups = [device.group for device in everyone]
        return len({groups[index] for index in indexes}) == 1 or size > max(map(groups.count, groups))
    consecutive = indexes == list(range(indexes[0], indexes[0] + size))
    return consecutive and (shape is Shape.RUN or (size in (4, 8, 16) and indexes[0] % size == 0))


def brute_force(free, size, shape, everyone, required, scores):
    sets = [
        list(each)
        for each in itertools.combinations(free, size)
        if allowed(shape, everyone, [device.index for device in each]) and all(device in each for device in required)
    ]
    inner = [sum(scores[a.index, b.index] for a, b in itertools.combinations(each, 2)) for each in sets]
    highest = max(inner, default=0)
    best = [each for each, score in zip(sets, inner, strict=True) if score == highest]
    worth = topology.block_score if shape is Shape.ALIGNED_RUN else topology.pair_score

    def left_behind(each):
        taken = {device.index for device in each}
        return sum(itertools.starmap(worth, itertools.combinations([d for d in free if d.index not in taken], 2)))

    return max(best, key=left_behind, default=None)


def test_on_a_torus_one_device_comes_from_a_block_that_is_broken_already():
    ring = graph(16, lambda a, b: 100 * (b - a in (1, 4)))
    free = [device for device in ring if device.index not in (4, 9)]
    assert [device.index for device in topology.choose(free, 1, Shape.ALIGNED_RUN, ring)] == [5]


@pytest.mark.parametrize("shape", Shape)
def test_the_chooser_equals_brute_force(shape):
    for seed in range(150):
        chance = random.Random(seed)
        count, weights = (
            chance.choice((16, *range(1, 13))),
            chance.choice(([10], [10, 50], [0, 10, 30, 120, 220, 1820])),
        )
        scores = {pair: chance.choice(weights) for pair in itertools.combinations(range(count), 2)}
        everyone = graph(count, lambda a, b, scores=scores: scores[a, b], [i // 5 for i in range(count)])
        free = [device for device in everyone if chance.random() < 0.85] or everyone
        size = chance.randint(1, len(free))
        required = chance.sample(free, chance.choice((0, 0, min(2, size))))
        assert topology.choose(free, size, shape, everyone, required) == brute_force(
            free, size, shape, everyone, required, scores
        ), seed


def test_a_single_device_is_the_one_whose_loss_hurts_least():
    devices = graph(3, lambda a, b: 200 if (a, b) == (0, 1) else 10)
    assert topology.choose(devices, 1) == [devices[2]]


def test_a_large_machine_still_gets_a_whole_group():
    devices = graph(64, lambda a, b: 200 if a % 8 == b % 8 else 10)
    assert [device.index for device in topology.choose(devices[1:], 8)] == [*range(1, 64, 8)]


def test_the_register_order_puts_linked_cards_side_by_side_and_is_otherwise_kept():
    devices = graph(8, lambda a, b: 50 if a % 4 == b % 4 else 30 if a % 2 == b % 2 else 10)
    assert [device.index for device in topology.neighbourly_order(devices)] == [0, 4, 2, 6, 1, 5, 3, 7]
    uniform = graph(8, lambda a, b: 1220)[::-1]
    assert topology.neighbourly_order(uniform) == uniform
