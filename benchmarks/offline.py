"""The measures that need no cluster."""

import asyncio
import copy
import dataclasses
import json
import os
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


def _node(number):
    """Returns a node of eight cards and its 20 pods, whose sizes differ from node to node."""
    chance = random.Random(number)
    cards = [
        {"id": f"GPU-{number}-{i}", "index": i, "count": 10, "devmem": 40960, "devcore": 100, "health": True}
        for i in range(8)
    ]
    metadata = {
        "name": f"node-{number}",
        "labels": {"pool": f"pool-{number % 4}"},
        "annotations": {"hami.io/node-nvidia-register": json.dumps(cards)},
    }
    spec = {"taints": [{"key": "team", "effect": "NoSchedule"}] if number % 5 == 4 else []}
    allocatable = {GPU: "80", "cpu": "64", "memory": "512Gi", "pods": "110"}
    items = [{"kind": "Node", "metadata": metadata, "spec": spec, "status": {"allocatable": allocatable}}]
    conditions = [{"type": kind, "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"} for kind in "abcde"]
    for i in range(20):
        share = (cards[i % 8]["id"], chance.randrange(5000, 13000), 10)
        pod = gpu_pod(f"pod-{number}-{i}", share, nodeName=f"node-{number}")
        pod["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "2", "memory": "8Gi"}
        status = {"phase": "Running", "startTime": "2026-01-01T00:00:00Z", "conditions": copy.deepcopy(conditions)}
        items.append(pod | {"status": status})
    return items


def _waiting(number):
    """Returns a waiting pod. Nine in ten have a size of their own, and the rest need a device that no node has free."""
    limits = {GPU: 1, "nvidia.com/gpumem": 1000 + number * 37 % 49000}
    if number % 10 == 0:
        limits = {GPU: 1, "nvidia.com/gpumem": 1000 * (1 + number // 10 % 10), "nvidia.com/gpucores": 100}
    selector = {"pool": f"pool-{number % 4}"} if number % 3 else {}
    return pods.pod(f"waiting-{number}", limits, schedulerName="hami-scheduler", nodeSelector=selector)


def _cluster(nodes, waiting):
    items = [item for number in range(nodes) for item in _node(number)]
    return {"kind": "List", "items": [*items, *map(_waiting, range(waiting))]}


def _cpu_seconds(path, *command):
    """Runs a command, and returns its CPU time, which other work on the machine disturbs less than the clock's."""
    before = os.times()
    done = subprocess.run([sys.executable, "-m", "hami_plugin", *command, "-f", path], capture_output=True)
    assert done.returncode in (0, 1) and b"Traceback" not in done.stderr, done.stderr.decode()
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def inspection():
    commands = ("inspect", "why -A", "capacity --memory 20Gi")
    few, many = size((1000, 10000), (5, 50))
    seconds = {}
    with tempfile.NamedTemporaryFile("w") as file:
        for shape in ((few, few), (many, many), (few, many)):
            Path(file.name).write_text(json.dumps(_cluster(*shape)))
            seconds[shape] = {command: _cpu_seconds(file.name, *command.split()) for command in commands}
        for command in commands:
            base = seconds[few, few][command]
            for shape, what in (((many, many), "nodes and waiting pods"), ((few, many), "waiting pods")):
                large = seconds[shape][command]
                measure = f"`{command}`, JSON: {few:,} nodes of 20 pods and {few:,} waiting, then ten times the {what}"
                row(measure, f"{base:.1f} / {large:.1f} CPU s, {large / base:.1f}x", "linear", large <= 12.5 * base)
        Path(file.name).write_text(yaml.dump(_cluster(few, few), Dumper=yaml.CSafeDumper))
        began = time.process_time()
        yaml.load(Path(file.name).read_bytes(), Loader=yaml.CSafeLoader)
        loading = time.process_time() - began
        for command in commands:
            taken = _cpu_seconds(file.name, *command.split())
            value = f"{taken:.1f} CPU s, {taken / loading:.2f}x libyaml's loading"
            row(f"`{command}`, YAML: {few:,} nodes", value, "1.5x", taken <= 1.5 * loading)


SECTIONS = {"choice": choice, "discovery": discovery, "inspect": inspection}
