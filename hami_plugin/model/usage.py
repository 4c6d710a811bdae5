"""The schema of /usage, which the daemon serves and `top` reads. A figure that was not measured is null."""

from pydantic import BaseModel


class DeviceUsage(BaseModel):
    """The use of one device, as its driver reports it."""

    vendor: str
    id: str
    index: int
    model: str
    memory_bytes: int | None
    memory_used_bytes: int | None
    busy_percent: int | None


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


class NodeUsage(BaseModel):
    """One daemon's answer."""

    name: str
    devices: list[DeviceUsage]
    containers: list[ContainerUsage]
