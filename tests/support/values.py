"""Small values for the tables of pure rules."""

from dataclasses import replace

from hami_plugin.model.allocation import Allocation, AllocationRequest, Share
from hami_plugin.model.devices import Device, Resource
from hami_plugin.model.pods import Container, Pod, Role

R = "example.com/device"
INIT, SIDECAR, REGULAR = Role.INIT, Role.SIDECAR, Role.REGULAR


def box(name="main", role=REGULAR, count=1, **more):
    return Container(name, role, {R: count}, **more)


def made(name, *containers, **fields):
    """A bound pod that the kubelet has not dealt with. Its uid is its name unless given."""
    pod = Pod("ns", name, name, 1, "node-1", "Pending", False, False, {}, containers or (box(),))
    return replace(pod, **fields)


def device(index=0, shares=4, **fields):
    return replace(Device("any", f"d{index}", index, "model", shares, offered_memory_mib=100), **fields)


def resource(*devices, scheduled=True, **fields):
    return Resource("any", R, "W", devices or (device(),), scheduled, **fields)


def claim(pod, memory=0, position=0, slots=(), cores=0, of=None):
    of = of or resource()
    return AllocationRequest(
        resource=of,
        shares=(Share("d0", memory, cores, frozenset(slots)),),
        devices=of.devices[:1],
        folder="",
        pod=pod,
        container=pod.containers[position],
    )


def allocation(pod, memory=0, position=0, slots=(), on="d0"):
    container = pod.containers[position]
    return Allocation(
        vendor="any",
        resource=R,
        pod_uid=pod.uid,
        container_name=container.name,
        shares=(Share(on, memory, 0, frozenset(slots)),),
        pod=pod,
        container=container,
    )
