"""The processes that a driver lists on its devices. Their names and command lines are never kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class DeviceProcess(NamedTuple):
    """One process on one device. A figure that the driver did not give is None."""

    pid: int  # in the host's PID namespace
    memory_bytes: int | None = None
    busy_percent: int | None = None
    only_draws: bool = False  # it has a graphics context and no compute context
    partition: str = ""  # the id of the partition that it runs in, where the driver says so


@dataclass(frozen=True, kw_only=True)
class ProcessListing:
    """What one vendor's driver listed at one moment.

    Invariant: a device with an empty list has no process. A device whose processes could not be read has no entry.
    """

    taken_at: float  # by `clock.now`, before the driver was asked
    by_device: Mapping[str, Sequence[DeviceProcess]]  # a partition's processes are under its card
    # Only a driver that counts memory by core, and not by process, has this: bytes by device and core.
    memory_by_core: Mapping[str, Mapping[int, int]] | None = None
