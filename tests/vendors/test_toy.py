"""A vendor needs its folder, its registry entry and its row, and nothing else."""

import json
from dataclasses import replace

import pytest

from hami_plugin.model.devices import Use
from hami_plugin.schedulers import hami, registry
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.registry import VENDORS
from tests.support import toy
from tests.support.pods import LOCK, pod
from tests.support.stage import patched

RESOURCE, REGISTER = "example.com/toy", "hami.io/node-register-Toy"


class MeteredToy(toy.Toy):
    """With the optional methods that came later."""

    async def usage(self, allocations):
        return [Use(allocation, 0, memory_bytes=allocation.shares[0].memory_mib << 19) for allocation in allocations]

    async def release(self, allocation):
        self.report("ToyWiped", f"wiped {allocation.shares[0].device} after {allocation.pod.name}")


def plug_in(vendor, set_item=dict.__setitem__):
    def scheduler(flags):
        usual = hami.scheduler(flags)
        return replace(usual, rows={**usual.rows, "toy": toy.ROW})

    set_item(VENDORS, "toy", vendor)
    set_item(registry.SCHEDULERS, "hami", scheduler)


@pytest.fixture
def node(scene, monkeypatch):
    made = scene("t4")
    made.write("devices", "0 A1 4096 ok\n1 B2 4096 ok\n")
    made.write("toy-smi", f'#!/bin/sh\n[ "$1" = list ] && exec cat {made.folder}/devices\necho T-800\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{made.folder}:/usr/bin:/bin")
    made.arguments += ["--simulate=", "--host-root=/", "--vendors=toy"]
    plug_in(toy.Toy, monkeypatch.setitem)
    return made


def start(node, vendor="toy.Toy"):
    return node.start(launcher=patched(f"from {__name__} import *", f"plug_in({vendor})"))


def toy_pod(name):
    return pod(name, {RESOURCE: 1}, annotations={"hami.io/Toy-devices-allocated": "B2,Toy,1024,0:;"})


def test_it_is_discovered(node, cli):
    found = cli("discover", "-o", "json", *node.arguments).json
    assert [(each["vendor"], each["id"], each["model"]) for each in found["devices"]] == [
        ("toy", "A1", "T-800"),
        ("toy", "B2", "T-800"),
    ]
    assert found["resources"] == {RESOURCE: 4}


def test_it_is_served_watched_inspected_and_cleaned_up(node, cli):
    daemon = start(node)
    node.lock("p")
    assert (node.env(toy_pod("p")), LOCK in node.annotations) == ({"TOY": "B2:1024"}, False)
    assert 'device_shares_allocated{device="B2",vendor="toy"} 1.0' in daemon.get("/metrics")[1]
    node.write("devices", "0 A1 4096 melted\n1 B2 4096 ok\n")
    node.wait_healthy(RESOURCE, 2)

    items = [node.api.node | {"kind": "Node"}, node.api.objects["pods"]["p"]]
    (described,) = cli("inspect", "-o", "json", "-f", node.write("saved", json.dumps(items))).json["nodes"]
    assert [(d["vendor"], d["healthy"], d["memory_used"]) for d in described["devices"]] == [
        ("toy", False, 0),
        ("toy", True, 1024),
    ]

    daemon.stop()
    node.wait_healthy(RESOURCE, 0)
    node.annotate(theirs := {"hami.io/node-register-DCU": "[]"})
    (node.folder / "toy-smi").unlink()
    assert f"Removed {REGISTER}" in cli("cleanup", *node.arguments, f"--state-dir={node.folder}/none").out
    assert node.annotations == theirs


def test_its_use_is_exported_and_its_grants_are_released_once(node):
    daemon = start(node, "MeteredToy")
    for name in ("stays", "goes"):
        node.run(toy_pod(name))
    labels = 'container="main",device="B2",namespace="default",pod="goes",vendor="toy"'
    wait_for(lambda: f"container_memory_used_bytes{{{labels}}} {float(512 << 20):.8e}" in daemon.get("/metrics")[1])
    node.delete("goes")
    assert wait_for(lambda: node.events("ToyWiped")) == ["wiped B2 after goes"]
