"""Picks a share's cores where the scheduler has only counted them. Pure functions."""

from collections.abc import Sequence
from dataclasses import replace

from hami_plugin.model.allocation import Allocation, AllocationRequest, Share
from hami_plugin.model.devices import Device
from hami_plugin.node.checks import runs_beside
from hami_plugin.vendors.api import ChoosesCores


def with_cores(
    vendor: ChoosesCores, request: AllocationRequest, allocations: Sequence[Allocation]
) -> AllocationRequest:
    """Has the vendor pick the cores of each of a request's shares."""
    shares = (
        vendor.choose_cores(share, device, *_taken(request, share, device, allocations))
        for share, device in zip(request.shares, request.devices, strict=True)
    )
    return replace(request, shares=tuple(shares))


def _taken(
    request: AllocationRequest, share: Share, device: Device, allocations: Sequence[Allocation]
) -> tuple[frozenset[int], frozenset[int]]:
    """Returns the device's cores that others hold, and those of pods that are ending.

    Holders count as they do in `checks`. A booking that has cores already keeps them.
    """
    held: set[int] = set()
    ending: set[int] = set()
    for allocation in allocations:
        for other in (other for other in allocation.shares if other.device == device.id):
            if share.booking and other.booking == share.booking and other.slots:
                return frozenset(range(device.offered_cores)) - other.slots, frozenset()
            if other.booking or runs_beside(allocation, request.pod, request.container):
                (ending if allocation.pod and allocation.pod.terminating else held).update(other.slots)
    return frozenset(held), frozenset(ending)
