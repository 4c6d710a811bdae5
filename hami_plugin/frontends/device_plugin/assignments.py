"""From a pod's annotations, or from the kubelet's ids, to shares that a vendor has checked. Pure functions."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin import capacity
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Container, Pod
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import excerpt
from hami_plugin.vendors.api import Vendor


def segment_of(
    scheduler: Scheduler, resources: Iterable[Resource], resource: Resource, pod: Pod, container: Container
) -> Segment:
    siblings = [other.name for other in resources if other.scheduled and other.word == resource.word]
    return scheduler.assignment(resource, siblings, pod, container)


def assigned(vendor: Vendor, resource: Resource, segment: Segment, count: int) -> tuple[Share, ...]:
    """Returns the scheduler's choice, checked, since anyone who may edit a pod can write its annotations."""
    shares = []
    for share in segment.shares:
        device = resource.find(share.device)
        if device is None or not device.shares:
            name = excerpt(share.device)
            raise Refusal(f"it is assigned {name}, which this node does not offer; create the pod again")
        shares.append(replace(share, device=device.id))
    return vendor.validate_shares(resource, shares, count)


def chosen(vendor: Vendor, resource: Resource, ids: Sequence[str]) -> tuple[Share, ...]:
    """Returns the shares that the kubelet's ids stand for."""
    units = resource.units_by_id
    if unknown := [unit_id for unit_id in ids if unit_id not in units]:
        raise Refusal(f"the kubelet chose {excerpt(unknown[0])}, which is no longer offered; create the pod again")
    ordered = sorted((units[unit_id] for unit_id in ids), key=lambda unit: (unit.device.index, unit.number))
    shares = vendor.shares_of(resource, ordered)
    if not capacity.applies_to(resource):
        return shares
    ids_by_device = {unit.device.id: unit.id for unit in ordered}
    return tuple(capacity.booked(share, resource.name, ids_by_device[share.device]) for share in shares)


def named_folder(pod_uid: str, container_name: str) -> str:
    return re.sub(r"[^\w-]", "_", f"{pod_uid}_{container_name}", flags=re.ASCII)


def nameless_folder(ids: Iterable[str]) -> str:
    """Names the folder of an unidentified container after an id, which belongs to one container at a time."""
    return f"unit_{hashlib.sha256(min(ids, default='').encode()).hexdigest()[:16]}"
