"""The pod annotation that assigns devices, one segment to a container."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from hami_plugin.errors import ParseError, Refusal
from hami_plugin.model.allocation import Share
from hami_plugin.model.pods import Container, Pod, Role
from hami_plugin.schedulers.registers import INT32
from hami_plugin.text import excerpt, integer, load_json


class Segment(NamedTuple):
    """What one container is assigned."""

    position: int  # among all segments, the empty ones too
    shares: tuple[Share, ...]


def decode(text: str) -> list[Segment]:
    """Returns the segments that have devices. Schedulers pad differently, so positions say nothing of containers."""
    segments = []
    for position, part in enumerate(text.split(";")):
        shares = []
        for piece in part.split(":"):
            fields = piece.split(",")
            if len(fields) == 1:
                continue
            memory, cores = [*map(integer, fields[2:4]), None, None][:2]
            if memory is None or cores is None or not (0 <= memory <= INT32 and 0 <= cores <= INT32):
                raise ParseError(f"{excerpt(piece)} is not of the form ID,TYPE,MEMORY,CORES")
            if fields[0]:
                shares.append(Share(fields[0], memory, cores))
        if shares:
            segments.append(Segment(position, tuple(shares)))
    return segments


def consume(text: str, through: int) -> str:
    """Returns the annotation with the segments up to position `through` emptied."""
    return ";".join("" if position <= through else part for position, part in enumerate(text.split(";")))


def pair(
    segments: Sequence[Segment], containers: Sequence[Container], resources: Collection[str], also: str | None = None
) -> dict[str, Segment]:
    """Returns the segments by container name. Volcano also gives one to a container that asks for `also` alone."""

    def asks(container: Container, names: Collection[str | None]) -> bool:
        return any(limit > 0 and name in names for name, limit in container.limits.items())

    asking = [container for container in containers if asks(container, resources)]
    regular = [container for container in containers if container.role is Role.REGULAR]
    regular_asking = [container for container in regular if asks(container, resources)]
    asking_either = [container for container in regular if asks(container, (*resources, also))]
    for owners in (asking, regular_asking, asking_either):
        if len(owners) == len(segments):
            return {container.name: segment for container, segment in zip(owners, segments, strict=True)}
    raise Refusal(
        f"{len(asking)} of the pod's containers ask for devices, but its annotation assigns to {len(segments)}"
    )


def borrow(container: Container, resource: str, paired: dict[str, Segment], containers: Sequence[Container]) -> Segment:
    """Returns, for a plain init container, the segment of the first container that asks for as much.

    Older schedulers reserve nothing for init containers, and a plain one ends before the regular ones start.
    """
    for other in containers:
        same = other.name in paired and other.limits.get(resource) == container.limits[resource]
        if container.role is Role.INIT and same:
            return paired[other.name]
    raise Refusal(
        f"the scheduler reserved nothing for this {container.role.value}; only HAMi 2.9 and later schedule init "
        "containers, so move the request to a regular container"
    )


def json_objects(pod: Pod, key: str) -> list[dict[str, Any]]:
    """Reads an annotation that holds a JSON array of objects. Raises ParseError."""
    items = load_json(pod.annotations[key], key)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ParseError(f"{key} is not a JSON array of objects")
    return items
