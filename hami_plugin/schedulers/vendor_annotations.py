"""Pod annotations that go with an assignment and belong to one vendor."""

import contextlib
from dataclasses import replace
from typing import Any

from hami_plugin.errors import ParseError
from hami_plugin.model.devices import ContainerEdits, Resource, Share, UnitKind
from hami_plugin.model.pods import Pod
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import compact_json, excerpt, integer, load_json

MIG_ALLOCATIONS = "hami.io/vgpu-mig-allocations"


def _objects(pod: Pod, key: str) -> list[dict[str, Any]]:
    items = load_json(pod.annotations[key], key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ParseError(f"{key} is not a JSON array of objects")
    return items


def ascend(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """Templates are matched by position: two containers on one chip have the same UUID."""
    key = f"huawei.com/{resource.word}"
    mode = pod.annotations.get("huawei.com/vnpu-mode", "")
    asked = {"soft": mode == "hami-core", "mode": mode}
    ids = [share.device for segment in found for share in segment.shares]
    details: list[dict[str, Any]] = [dict(asked) for _ in ids]
    if found and key in pod.annotations:
        entries = [entry for entry in _objects(pod, key) if entry.get("UUID")]
        if [entry["UUID"] for entry in entries] != ids:
            raise ParseError(f"{key} names other chips than the assignment does")
        details = [{**asked, "temp": str(entry.get("temp") or "")} for entry in entries]
    each = iter(details)
    return [s._replace(shares=tuple(replace(share, details=next(each)) for share in s.shares)) for s in found]


def _mig_place(entry: dict[str, Any]) -> tuple[str, str]:
    return str(entry.get("containerIndex", 0)), str(entry.get("deviceIndex", 0))


def mig(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """`containerIndex` is a segment's position, not a container's."""
    if not pod.annotations.get(MIG_ALLOCATIONS):
        return found
    entries = {_mig_place(entry): entry for entry in _objects(pod, MIG_ALLOCATIONS)}

    def detailed(segment: Segment, number: int, share: Share) -> Share:
        entry = entries.get((str(segment.position), str(number)), {})
        return replace(share, details=entry) if entry.get("gpuUUID") == share.device else share

    return [s._replace(shares=tuple(detailed(s, n, share) for n, share in enumerate(s.shares))) for s in found]


def mig_placements(pod: Pod) -> list[tuple[str, range]]:
    found = []
    with contextlib.suppress(ParseError):  # such a pod is refused
        for entry in _objects(pod, MIG_ALLOCATIONS) if MIG_ALLOCATIONS in pod.annotations else ():
            found.append((str(entry.get("gpuUUID")), span(entry.get("placement"))))
    return found


def span(placement: object) -> range:
    """The slices of a card that a placement covers."""
    given = placement if isinstance(placement, dict) else {}
    start, size = (min(integer(str(given.get(key))) or 0, 64) for key in ("start", "size"))
    return range(max(0, start), start + size)


def write_mig(pod: Pod, segment: Segment, edits: ContainerEdits) -> dict[str, str]:
    if not edits.made:
        return {}
    made = {(str(segment.position), str(number)): fields for number, fields in enumerate(edits.made)}
    entries = [{**entry, **made.get(_mig_place(entry), {})} for entry in _objects(pod, MIG_ALLOCATIONS)]
    return {MIG_ALLOCATIONS: compact_json(entries)}


def neuron(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """Ids lose their node's name. AWS's own extension writes only a flat list, which is cut by the requests."""
    if found:
        return [
            s._replace(shares=tuple(replace(x, device="-".join(x.device.split("-")[-2:])) for x in s.shares))
            for s in found
        ]
    listed = pod.annotations.get("AWS_NEURON_IDS")
    if not listed:
        return []
    counts = [container.limits[resource.name] for container in pod.requesting(resource.name)]
    entries = listed.split(",")
    numbers = [number for number in map(integer, entries[: sum(counts)]) if number is not None and number >= 0]
    if not len(numbers) == len(entries) == sum(counts):
        raise ParseError(f"AWS_NEURON_IDS is {excerpt(listed)}, but the pod asks for {sum(counts)}")
    stride = max(1, resource.devices[0].shares) if resource.unit_kind is UnitKind.CORE else 1
    for position, count in enumerate(counts):
        masks: dict[int, int] = {}
        for number in numbers[:count]:
            masks[number // stride] = masks.get(number // stride, 0) | 1 << number % stride
        found.append(Segment(position, tuple(Share(f"{resource.word}-{i}", 0, mask) for i, mask in masks.items())))
        numbers = numbers[count:]
    return found
