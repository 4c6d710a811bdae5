"""How the operator wants one device to be offered."""

import enum
from dataclasses import dataclass


class Mode(enum.StrEnum):
    """The ways in which pods can use a device."""

    WHOLE = "whole"  # one container at a time
    SHARED = "shared"
    MIG = "mig"  # only as hardware partitions


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the config's rules say of one device."""

    mode: Mode = Mode.SHARED
    split_count: int = 0  # 0 leaves it to the node's setting
    resource_name: str = ""  # empty for the vendor's usual resource

    def shares(self, usual: int) -> int:
        """Returns the device's number of shares, given the number that the node's other devices get."""
        return 1 if self.mode is Mode.WHOLE else self.split_count or usual

    def can_replace(self, other: "Policy") -> bool:
        """Tells whether pods that got the device under the other policy can stay on it under this one."""
        return (self.mode, self.resource_name) == (other.mode, other.resource_name)

    def __str__(self) -> str:
        return f"{self.mode} as {self.resource_name}" if self.resource_name else self.mode.value


@dataclass(frozen=True, kw_only=True)
class PendingChange:
    """A new policy that takes effect once the device is empty."""

    policy: Policy
    waits_for: tuple[str, ...]  # pods as NAMESPACE/NAME, or a few words for anything else
