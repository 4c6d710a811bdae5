"""The measures that need no cluster."""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.report import row
from hami_plugin.model import topology
from hami_plugin.model.devices import Shape
from tests.model.test_topology import brute_force, graph
from tests.support import pods
from tests.support.bench import Bench
from tests.support.pods import GPU, gpu_pod


def choice():
    chance, slowest, equal = random.Random(1), 0, True
    devices = graph(16, lambda a, b: random.Random(a * 16 + b).choice((10, 30, 120, 220, 1820)))
    for size in range(1, 17):
        for shape in (Shape.ANY, Shape.PAIRS, Shape.RUN):
            required = chance.sample(devices, 1) if shape is Shape.PAIRS else []
            began = time.perf_counter()
            chosen = topology.choose(devices, size, shape, devices, required)
            slowest = max(slowest, time.perf_counter() - began)
            equal = equal and chosen == brute_force(devices, size, shape, devices, required)
    value = f"{slowest * 1000:.1f} ms at most, {'equal' if equal else 'UNEQUAL'} to brute force"
    row("Topology choice on 16 devices", value, "25 ms, and equal", slowest < 0.025 and equal)


def discovery():
    calls = []
    for profile in ("910b-box16", "trn2.48xlarge", "a100"):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(Path(folder), profile)
            with bench.machine.edit() as state:
                state["delay"] = 0.5
            began = time.perf_counter()
            bench.scan()
            if profile == "910b-box16":
                seconds = time.perf_counter() - began
            bench.host.calls.clear()
            bench.scan()
            asyncio.run(bench.vendor.retry_detail())
            calls.append(len(bench.host.calls))
    row("Discovery of 16 chips, 0.5 s a call", f"{seconds:.1f} s", "4 s", seconds <= 4)
    row("CLI calls a poll: Ascend, Neuron, NVIDIA", ", ".join(map(str, calls)), "2 each", max(calls) <= 2)


def _cluster(nodes):
    items = []
    for n in range(nodes):
        cards = [
            {"id": f"GPU-{n}-{i}", "index": i, "count": 10, "devmem": 40960, "devcore": 100, "health": True}
            for i in range(8)
        ]
        metadata = {"name": f"node-{n}", "annotations": {"hami.io/node-nvidia-register": json.dumps(cards)}}
        items.append({"kind": "Node", "metadata": metadata, "status": {"allocatable": {GPU: "80"}}})
        for p in range(20):
            pod = gpu_pod(f"pod-{n}-{p}", (cards[p % 8]["id"], 1000, 10), nodeName=f"node-{n}")
            conditions = [
                {"type": kind, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"} for kind in "abcde"
            ]
            items.append(
                pod | {"status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z", "conditions": conditions}}
            )
        # One pod a node waits, in 50 shapes, of which the larger fit nowhere.
        limits = {GPU: 1, "nvidia.com/gpumem": 1000 * (1 + n % 50)}
        items.append(pods.pod(f"waiting-{n}", limits, schedulerName="hami-scheduler"))
    return {"kind": "List", "items": items}


def _seconds(path, *command):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "hami_plugin", *command, "-f", path], stdout=subprocess.DEVNULL)
    assert done.returncode in (0, 1)
    return time.perf_counter() - began


def inspection():
    commands = {"inspect": [], "why -A": [], "capacity --memory 20Gi": []}
    with tempfile.NamedTemporaryFile("w") as file:
        for nodes in (1000, 10000):
            Path(file.name).write_text(json.dumps(_cluster(nodes)))
            for command, seconds in commands.items():
                seconds.append(_seconds(file.name, *command.split()))
        for command, (small, large) in commands.items():
            measure = f"`{command}`, JSON: 1,000 / 10,000 nodes of 20 pods"
            row(measure, f"{small:.1f} / {large:.1f} s", "5 s; linear", small <= 5 and large <= 12.5 * small)
        Path(file.name).write_text(yaml.dump(_cluster(1000), Dumper=yaml.CSafeDumper))
        row("`inspect`, YAML: 1,000 nodes", f"{_seconds(file.name, 'inspect'):.1f} s")


SECTIONS = {"choice": choice, "discovery": discovery, "inspect": inspection}
