"""A vendor needs its folder and its line in the registry, and nothing else."""

import json

import pytest

from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.registry import VENDORS
from tests.support.dra_scene import booked
from tests.support.pods import LOCK, pod
from tests.support.stage import patched
from tests.vendors.toy.vendor import Toy

RESOURCE, REGISTER = "example.com/toy", "hami.io/node-register-Toy"
WITH_TOY = patched(f"from {__name__} import VENDORS, Toy", "VENDORS['toy'] = Toy")


def with_toys(made, monkeypatch):
    made.write("devices", "0 A1 4096 ok\n1 B2 4096 ok\n")
    made.write("toy-smi", f'#!/bin/sh\n[ "$1" = list ] && exec cat {made.folder}/devices\necho T-800\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{made.folder}:/usr/bin:/bin")
    monkeypatch.setitem(VENDORS, "toy", Toy)
    made.arguments += ["--simulate=", "--host-root=/", "--vendors=toy"]
    return made


@pytest.fixture
def node(scene, monkeypatch):
    return with_toys(scene("t4"), monkeypatch)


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
    daemon = node.start(launcher=WITH_TOY)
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


def test_its_use_is_exported(node):
    daemon = node.start(launcher=WITH_TOY)
    node.run(toy_pod("p"))
    labels = 'container="main",device="B2",namespace="default",pod="p",vendor="toy"'
    wait_for(lambda: f"container_memory_used_bytes{{{labels}}} {float(512 << 20):.8e}" in daemon.get("/metrics")[1])


def test_it_is_served_without_a_scheduler_and_its_filter_hides_a_device(node):
    config = node.write("config.json", {"nodeconfig": [{"name": "node-1", "filterdevices": {"index": [0]}}]})
    node.start("--scheduler=none", f"--node-config-file={config}", launcher=WITH_TOY)
    assert node.kubelet.healthy(RESOURCE) == ["B2-0", "B2-1"]
    assert node.env(pod("p", {RESOURCE: 1})) == {"TOY": "B2:2048"}


def test_it_is_served_under_dra(dra, monkeypatch):
    node = with_toys(dra("t4", "toy.hami-plugin.io"), monkeypatch)
    elsewhere = f"import hami_plugin.daemon.wiring as wiring; wiring.CDI_FOLDER = '{node.specs}'"
    node.serve(launcher=("-c", f"{elsewhere}\n{WITH_TOY[1]}"))
    assert sorted(name for name in node.published() if "padding" not in name) == ["device-0", "device-1"]
    assert node.served("p", booked("device-1", memory="1Gi"))["TOY"] == "B2:1024"
