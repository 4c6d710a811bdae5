"""Replays seeded job streams through our chooser and three other rules, written from their descriptions.

python -m benchmarks.placement [--small] [--plot FILE]    (the plot needs matplotlib)
"""

import functools
import itertools
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from hami_plugin.model import topology
from tests.support.bench import Bench

LAYOUTS = {
    "DGX-1": ("dgx1", (1, 1, 1, 2, 2, 3, 4)),
    "PCIe": ("pcie", (1, 1, 1, 2, 2, 3, 4)),
    "Box16": ("910b-box16", (1, 1, 2, 2, 4, 4, 8)),
    "trn1": ("trn1.32xlarge", (1, 1, 1, 4, 4, 8)),
}
SEEDS, JOBS, LOAD = report.size(20, 1), report.size(500, 20), 0.8


def resource_of(profile):
    with tempfile.TemporaryDirectory() as folder:
        return Bench(Path(folder), profile, scheduler="none").scan().resources[0]


def set_score(devices):
    return sum(itertools.starmap(topology.pair_score, itertools.combinations(devices, 2)))


def ours(resource):
    return lambda free, size: topology.choose(free, size, resource.shape, resource.devices)


def first_fit(resource):
    return lambda free, size: free[:size]


def best_partition(resource):
    """go-gpuallocator: of all splits of the free devices into groups of the size, the best one's best group."""

    @functools.cache
    def score(group):
        return set_score(resource.devices[i] for i in group)

    @functools.cache
    def split(left, size):
        if not left:
            return 0, ()
        # One group may be short, when the devices do not divide.
        groups = (
            (left[0], *rest)
            for n in {size, len(left) % size or size}
            for rest in itertools.combinations(left[1:], n - 1)
        )
        options = ((group, split(tuple(i for i in left if i not in group), size)) for group in groups)
        return max(
            ((score(group) + total, (group, *others)) for group, (total, others) in options),
            key=lambda option: option[0],
        )

    def choose(free, size):
        groups = split(tuple(device.index for device in free), size)[1]
        return [resource.devices[i] for i in max((group for group in groups if len(group) == size), key=score)]

    choose.forget = split.cache_clear
    return choose


def subtrees(resource):
    """gpu-manager: the tightest subtree that has room, fullest first. The tree is aligned blocks of 2, 4, 8 and 16,
    which is the PCIe tree of the two GPU layouts and flatters it on the other two."""

    def choose(free, size):
        def blocks(devices, width):
            return [list(group) for _, group in itertools.groupby(devices, lambda device: device.index // width)]

        if size == 1:
            for width in (8, 4, 2):
                free = min(blocks(free, width), key=len)
            return free[:1]
        roomy = ([block for block in blocks(free, width) if len(block) >= size] for width in (2, 4, 8, 16))
        return min(next(filter(None, roomy)), key=len)[:size]

    return choose


RULES = {"hami-plugin": ours, "first fit": first_fit, "go-gpuallocator": best_partition, "gpu-manager": subtrees}


def replay(resource, sizes, choose):
    """Link quality of the multi-device jobs placed, the share of jobs refused with enough devices free, and a few
    of the questions asked. A job that finds too few free devices goes to another node and is not counted."""
    ideal = {size: set_score(topology.choose(resource.devices, size, resource.shape)) for size in set(sizes)}
    quality, refused, asked = [], 0, []
    for seed in range(SEEDS):
        chance, now, busy_until = random.Random(seed), 0, [0] * len(resource.devices)
        for _ in range(JOBS):
            now += chance.expovariate(LOAD * len(resource.devices) / statistics.mean(sizes))
            size, duration = chance.choice(sizes), chance.expovariate(1)
            free = [device for device in resource.devices if busy_until[device.index] <= now]
            if len(free) < size:
                continue
            asked.append((free, size))
            chosen = choose(free, size)
            if not chosen or not topology.allows(resource.shape, resource.devices, chosen):
                refused += 1
                continue
            for device in chosen:
                busy_until[device.index] = now + duration
            if size > 1:
                quality.append(set_score(chosen) / ideal[size])
    return 100 * statistics.mean(quality), 100 * refused / len(asked), asked[:200]


def mean_milliseconds(choose, questions):
    began = time.perf_counter()
    for question in questions:
        getattr(choose, "forget", lambda: None)()
        choose(*question)
    return (time.perf_counter() - began) / len(questions) * 1000


def volcano():
    """Volcano's default takes the free cards from the end of the register."""
    resource = resource_of("pcie-interleaved")
    by_minor = sorted(resource.devices, key=lambda device: device.minor)
    for name, order in (("by minor number", by_minor), ("by links", topology.neighbourly_order(by_minor))):
        quality = replay(
            resource, LAYOUTS["PCIe"][1], lambda free, size, order=order: [d for d in order if d in free][-size:]
        )[0]
        print(f"Volcano on interleaved minors, register ordered {name}: link quality {quality:.1f}%")


def plot(results, file):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    titles = "Link quality, % of the best set (higher is better)", "Jobs refused with devices free, % (lower is better)"
    for column, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        for number, rule in enumerate(RULES):
            heights = [results[layout, rule][column] for layout in LAYOUTS]
            bars = panel.bar([i + (number - 1.5) * 0.21 for i in range(len(LAYOUTS))], heights, 0.2, label=rule)
            panel.bar_label(bars, fmt="%.0f", fontsize=7)
        panel.set_xticks(range(len(LAYOUTS)), LAYOUTS)
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[1].legend(frameon=False)
    figure.savefig(file, dpi=110)


def main():
    results = {}
    print("| Layout | Rule | Link quality | Refused | ms a choice |\n|---|---|---|---|---|")
    for layout, (profile, sizes) in LAYOUTS.items():
        resource = resource_of(profile)
        for rule, make in RULES.items():
            quality, refused, questions = results[layout, rule] = replay(resource, sizes, choose := make(resource))
            print(
                f"| {layout} | {rule} | {quality:.1f}% | {refused:.1f}% | {mean_milliseconds(choose, questions):.2f} |",
                flush=True,
            )
    volcano()
    if "--plot" in sys.argv:
        plot(results, sys.argv[-1])


if __name__ == "__main__":
    main()
