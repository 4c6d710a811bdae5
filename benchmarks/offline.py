"""The measures that need no cluster."""

import asyncio
import dataclasses
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.report import row, size
from hami_plugin.model import topology
from hami_plugin.model.devices import Link, Shape
from tests.support import pods
from tests.support.bench import Bench
from tests.support.pods import GPU, gpu_pod


def _randomly_linked():
    """Returns 16 devices whose links follow no pattern, which leaves the chooser no short cut."""

    def link(first, second):
        return Link("", random.Random(str(sorted((first.index, second.index)))).choice((10, 30, 120, 220, 1820)))

    with tempfile.TemporaryDirectory() as folder:
        devices = Bench(Path(folder), "910b-box16").scan().devices
    return [
        dataclasses.replace(device, links={other.id: link(device, other) for other in devices if other is not device})
        for device in devices
    ]


def choice():
    chance, slowest, devices = random.Random(1), 0, _randomly_linked()
    for count in range(1, 17):
        for shape in (Shape.ANY, Shape.PAIRS, Shape.RUN):
            required = chance.sample(devices, 1) if shape is Shape.PAIRS else []
            began = time.perf_counter()
            topology.choose(devices, count, shape, devices, required)
            slowest = max(slowest, time.perf_counter() - began)
    row("Topology choice on 16 devices", f"{slowest * 1000:.1f} ms at most")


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
            with bench.machine.edit() as state:
                state["delay"] = 0
                for number, device in enumerate(state[bench.vendor.name]["devices"]):
                    device["processes"] = [{"pid": 1000 + 7 * number + i, "mib": 100} for i in range(7)]
            bench.host.calls.clear()
            since = time.monotonic()
            bench.scan()
            listing = asyncio.run(bench.vendor.processes(since))
            assert {len(found) for found in listing.by_device.values()} == {7}, "the listing was not read"
            asyncio.run(bench.configured.tracker.retry_optional_query())
            calls.append(len(bench.host.calls))
    row("Discovery of 16 chips, 0.5 s a call", f"{seconds:.1f} s")
    measure = "CLI calls a poll, with 7 processes listed on each device: Ascend, Neuron, NVIDIA"
    row(measure, ", ".join(map(str, calls)), "3 each", max(calls) <= 3)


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
    done = subprocess.run([sys.executable, "-m", "hami_plugin", *command, "-f", path], capture_output=True)
    assert done.returncode in (0, 1) and b"Traceback" not in done.stderr, done.stderr.decode()
    return time.perf_counter() - began


def inspection():
    commands = {"inspect": [], "why -A": [], "capacity --memory 20Gi": []}
    few, many = size((1000, 10000), (5, 50))
    with tempfile.NamedTemporaryFile("w") as file:
        for nodes in (few, many):
            Path(file.name).write_text(json.dumps(_cluster(nodes)))
            for command, seconds in commands.items():
                seconds.append(_seconds(file.name, *command.split()))
        for command, (small, large) in commands.items():
            measure = f"`{command}`, JSON: {few:,} / {many:,} nodes of 20 pods"
            row(measure, f"{small:.1f} / {large:.1f} s", "linear", large <= 12.5 * small)
        Path(file.name).write_text(yaml.dump(_cluster(few), Dumper=yaml.CSafeDumper))
        began = time.perf_counter()
        yaml.load(Path(file.name).read_bytes(), Loader=yaml.CSafeLoader)
        loading = time.perf_counter() - began
        for command in commands:
            seconds = _seconds(file.name, *command.split())
            value = f"{seconds:.1f} s, {seconds / loading:.2f}x libyaml's loading"
            row(f"`{command}`, YAML: {few:,} nodes", value, "1.5x", seconds <= 1.5 * loading)


SECTIONS = {"choice": choice, "discovery": discovery, "inspect": inspection}
