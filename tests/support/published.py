"""Nodes and ResourceSlices as the daemon publishes them, made from simulated hardware without a daemon."""

import functools
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import yaml

from hami_plugin.frontends.dra import slices
from hami_plugin.frontends.dra.pools import Pool
from hami_plugin.model import description
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.vendors.dra import NodeFacts
from hami_plugin.vendors.registry import dra_profiles
from tests.support.bench import Bench

EVERY_FEATURE = slices.ClusterFeatures(sharing=True, taints=True, needs_padding=True)
CLASSES = list(filter(None, yaml.safe_load_all((Path(__file__).parents[2] / "examples/dra/classes.yaml").read_text())))


@functools.cache
def _inventory(profile, config):
    with tempfile.TemporaryDirectory() as folder:
        return Bench(Path(folder), profile, config, scheduler="dra").scan(2)


def published(name, profile, faulty=(), cordoned=(), features=EVERY_FEATURE, cpu="8", labels=None, rules=(), **spec):
    """Returns a Node and then its slices. `faulty` and `cordoned` are device indexes, and `spec` is the Node's."""

    def changed(device):
        fault = Fault("it fell off the bus", Remedy.RESET) if device.index in faulty else None
        return replace(device, fault=fault, cordoned=device.index in cordoned)

    inventory = _inventory(
        profile, json.dumps({"nodeconfig": [{"name": "node-1", "devices": rules}]}) if rules else None
    )
    resources = [replace(found, devices=tuple(map(changed, found.devices))) for found in inventory.resources]
    pools, listings = [], []
    for driver in dra_profiles(inventory.vendor):
        served = [device for resource in resources for device in resource.devices if driver.serves(device)]
        if served:
            names = {device.id: driver.device_name(device, device.index) for device in served}
            pools.append(Pool(driver, driver.resource(resources, names), names))
            parts = slices.devices_by_slice(pools[-1], NodeFacts({}, inventory.driver), features)
            pool = {"name": name, "generation": 1, "resourceSliceCount": len(parts)}
            listings += [{"driver": driver.name, "nodeName": name, "pool": pool, "devices": part} for part in parts]
    described = slices.summaries(map(changed, inventory.devices), pools, features.sharing)
    amounts = {"cpu": cpu, "memory": "64Gi", "pods": "110"}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": labels or {},
            "annotations": {description.DEVICES: description.encode(described)},
        },
        "spec": spec,
        "status": {
            "capacity": amounts,
            "allocatable": dict(amounts),
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
    about = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
    return [node, *(about | {"metadata": {"name": f"{name}-{i}"}, "spec": entry} for i, entry in enumerate(listings))]


def device_class(name, *expressions, **spec):
    spec |= {"selectors": [{"cel": {"expression": text}} for text in expressions]} if expressions else {}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}
