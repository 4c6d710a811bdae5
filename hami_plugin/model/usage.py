"""The schema of /usage, which the daemon serves and `top` reads. A figure that was not measured is null."""

from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from hami_plugin.errors import ParseError
from hami_plugin.text import compact_json

OUTSIDE_USE = "hami-plugin.io/outside-use"  # the Node's annotation from which `inspect` reads it
OutsideKind = Literal["ShareExceeded", "UnallocatedUse", "HostProcess"]  # each is also the reason of an Event
_MOST_ANNOTATED = 40  # a Node's annotations have little room


class DeviceUsage(BaseModel):
    """The use of one device, as its driver reports it."""

    vendor: str
    id: str
    index: int
    model: str
    memory_bytes: int | None
    memory_used_bytes: int | None
    busy_percent: int | None
    processes_listed: bool | None = None


class ContainerUsage(BaseModel):
    """One share of one container, and how much of it is used."""

    namespace: str
    pod: str
    container: str
    device: str
    memory_bytes: int | None
    cores: int
    memory_used_bytes: int | None
    busy_percent: int | None
    idle_seconds: int | None
    cores_percent: int | None = None  # `cores` is in the vendor's unit, and this is the same for every vendor
    device_fraction: float | None = None


class OutsideUse(BaseModel):
    """Lasting use of a device above a share or without one. A process of the host has no pod."""

    kind: OutsideKind
    vendor: str
    device: str
    namespace: str = ""
    pod: str = ""
    container: str = ""
    pids: list[int] = []
    memory_used_bytes: int | None = None
    memory_bytes: int | None = None


class NodeUsage(BaseModel):
    """One daemon's answer."""

    name: str
    devices: list[DeviceUsage]
    containers: list[ContainerUsage]
    outside_use: list[OutsideUse] = []


_OUTSIDE_USES = TypeAdapter(list[OutsideUse])


def encode(uses: Sequence[OutsideUse]) -> str | None:
    """Returns the Node's annotation. It has no figures, so that it changes only when a use begins or ends."""
    ordered = sorted(uses, key=lambda use: (use.kind, use.device, use.namespace, use.pod, use.container))
    figures = {"pids", "memory_used_bytes", "memory_bytes"}
    entries = [use.model_dump(exclude=figures, exclude_defaults=True) for use in ordered[:_MOST_ANNOTATED]]
    return compact_json(entries) if entries else None


def decode(annotations: Mapping[str, str]) -> list[OutsideUse]:
    """Reads a Node's annotation. Raises ParseError."""
    try:
        return _OUTSIDE_USES.validate_json(annotations.get(OUTSIDE_USE, "[]"))
    except ValueError:
        raise ParseError(f"{OUTSIDE_USE} cannot be read") from None
