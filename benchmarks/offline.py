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
from hami_plugin import topology
from hami_plugin.model import Shape
from tests.support.bench import Bench
from tests.support.pods import GPU, gpu_pod
from tests.test_topology import brute_force, graph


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
    return {"kind": "List", "items": items}


def inspection():
    def as_yaml(value):
        return yaml.dump(value, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper))

    for form, dump in (("JSON", lambda value: json.dumps(value, indent=4)), ("YAML", as_yaml)):
        seconds = []
        for nodes in (500, 1000, 2000):
            with tempfile.NamedTemporaryFile("w") as file:
                file.write(dump(_cluster(nodes)))
                file.flush()
                began = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "hami_plugin", "inspect", "-f", file.name],
                    stdout=subprocess.DEVNULL,
                    check=True,
                )
                seconds.append(time.perf_counter() - began)
        value = " / ".join(f"{each:.1f}" for each in seconds) + " s"
        holds = seconds[1] <= 10 and seconds[1] < 2.5 * seconds[0] and seconds[2] < 2.5 * seconds[1]
        row(f"`inspect -f`, {form}: 500 / 1,000 / 2,000 nodes of 20 pods", value, "10 s at 1,000; linear", holds)


SECTIONS = {"choice": choice, "discovery": discovery, "inspect": inspection}
