"""What can be wrong on a node for a time."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from hami_plugin.model.faults import Fault


@dataclass(frozen=True)
class Problem:
    """Something that is wrong for as long as it is reported."""

    code: str  # stable, and used as an Event's reason
    message: str
    vendor: str | None = None
    device: str | None = None
    blocking: bool = False  # the node does not do its job, so the daemon is not ready
    fault: Fault | None = None  # set when `device` is faulty hardware

    def __str__(self) -> str:
        return f"{self.vendor}: {self.message}" if self.vendor else self.message


def unhealthy(vendor: str, device: str, fault: Fault, name: str) -> Problem:
    """Returns the problem that reports faulty hardware. `device` is its id, or its PCI address if it has none."""
    return Problem("DeviceUnhealthy", f"{name}: {fault}", vendor, device, fault=fault)


class RivalKind(enum.Enum):
    """The kinds of program that can serve the same devices as this daemon."""

    OTHER_PLUGIN = enum.auto()  # or pods that hold the devices through the other front end
    NEWER_DAEMON = enum.auto()
    EARLIER_DAEMON = enum.auto()


class Rival(NamedTuple):
    """Another plugin or daemon that serves a vendor's devices on this node."""

    vendor: str
    kind: RivalKind
    resource: str = ""  # empty for all of the vendor's resources
    problem: Problem | None = None
