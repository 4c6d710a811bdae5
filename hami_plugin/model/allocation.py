"""What a container asks for, what it is given, and what it uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hami_plugin.model.devices import Device, Resource
from hami_plugin.model.pods import Container, Pod


@dataclass(frozen=True)
class Share:
    """The part of one device that one container gets."""

    device: str
    memory_mib: int = 0
    cores: int = 0  # a percentage, or a bit mask where cores are handed out one by one
    slots: frozenset[int] = frozenset()  # cores that nobody else may hold
    details: Mapping[str, Any] = field(default_factory=dict)  # vendor-specific, and untrusted
    booking: str = ""  # where several containers can use one share: equal for all that do


@dataclass(frozen=True, kw_only=True)
class AllocationRequest:
    """A checked request for one container."""

    resource: Resource
    shares: tuple[Share, ...]
    devices: tuple[Device, ...]  # one per share
    folder: str  # a file name that is this container's alone
    pod: Pod | None = None  # unknown at times when no scheduler is involved
    container: Container | None = None
    users: tuple[Container, ...] = ()  # every container that gets these edits, as far as they are known
    reusable: bool = False  # containers that start later get the same edits, and must share one limit

    @property
    def is_partial(self) -> bool:
        """Whether the request leaves part of a device's memory or compute time to others."""
        return any(
            share.memory_mib < device.offered_memory_mib or 0 < share.cores < 100
            for share, device in zip(self.shares, self.devices, strict=True)
            if not share.slots
        )


class Mount(NamedTuple):
    """A file or folder of the host that a container gets."""

    container_path: str
    host_path: str
    read_only: bool = True


@dataclass
class ContainerEdits:
    """What a container needs in order to use its shares."""

    env: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    device_files: dict[str, str] = field(default_factory=dict)  # host path by container path
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)
    forced_env: dict[str, str] = field(default_factory=dict)  # must reach the runtime through CDI, to beat the pod's
    made: list[Mapping[str, Any]] = field(default_factory=list)  # per share: the partition made for it
    refusal_without_cdi: str = ""  # set where CDI stands in for the usual way, so the runtime may lack it


class ProtectedVariable(NamedTuple):
    """An environment variable by which a container could leave its share."""

    name: str
    safe_value: str | None  # what to force it to; None where only leaving it out is safe
    is_harmless: Callable[[str], bool] = lambda value: False  # for other values than the assigned one
    hiding_value: str | None = None  # what a scheduler's webhook sets to keep devices from a container that it skips


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """Shares that a live container has been given."""

    vendor: str
    resource: str
    pod_uid: str
    container_name: str
    shares: tuple[Share, ...]  # empty when its assignment cannot be read
    pod: Pod | None = None
    container: Container | None = None
    response: bytes = b""  # what the kubelet stored, which a pod's owner cannot edit
    folder: str = ""  # as in its AllocationRequest

    @property
    def key(self) -> tuple[str, str, str]:
        return self.pod_uid, self.container_name, self.resource


@dataclass(frozen=True)
class Use:
    """What a container uses of one of its shares. A figure that was not measured is None."""

    allocation: Allocation
    position: int  # of the share
    memory_bytes: int | None = None
    busy_percent: int | None = None
    active_at: float | None = None  # Unix time of its last kernel; where it has run none, of its allocation
    memory_parts: Mapping[str, int] = field(default_factory=dict)  # context, module, buffer and offset
    partition: Mapping[str, str] = field(default_factory=dict)  # what identifies the one that was made for it


class IdsInUse(NamedTuple):
    """Device and kubelet ids in use on this node."""

    ids: frozenset[str] = frozenset()
    complete: bool = False  # the API server has been heard from


@dataclass(frozen=True)
class PodSnapshot:
    """The pods on this node at one moment, for deciding what may be cleaned up."""

    live: frozenset[str]  # uids of unfinished pods
    lingering: frozenset[str]  # deleted from the API, but the kubelet is not done with them
    allocations: tuple[Allocation, ...]

    def ended(self, pod_uid: str) -> bool:
        return pod_uid not in self.live and pod_uid not in self.lingering
