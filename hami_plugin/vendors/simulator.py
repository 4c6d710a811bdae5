"""The contract for a vendor's simulator, and helpers for writing one.

A vendor's folder has a module `simulator`, which defines `SIMULATOR`. That module is loaded for every call of a
simulated CLI, so it must not import the rest of the vendor.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hami_plugin.host.processes import Answer

State = dict[str, Any]  # plain JSON, so that it can be stored and edited
Links = Callable[[int, int], str]  # names the link between two devices, the lower index first
Program = Callable[[State, Sequence[str], str], Answer]  # takes the vendor's state, the arguments and stdin


@dataclass(frozen=True, kw_only=True)
class Simulator:
    """One vendor's simulated machines, programs, files and faults."""

    profiles: Mapping[str, Callable[[], State]]  # a state has a list `devices`, and each device has a `fault`
    usual_profile: str  # the vendor's part of the profile `mixed`
    programs: Mapping[str, Program]
    files: Callable[[State], dict[str, str]]  # the text of each file under /dev, /proc, /sys and /etc
    faults: tuple[str, ...]
    libraries: tuple[str, ...] = ()  # limiters, which get placeholders
    logged_faults: tuple[str, ...] = ()  # spelt as `log_line` wants them
    log_line: Callable[[State, str], str | None] = lambda device, fault: None


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def uuid_of(*parts: object) -> str:
    """Returns a UUID that depends only on the arguments, so a profile has the same ids on every run."""
    raw = digest(*parts)
    return f"{raw[:8]}-{raw[8:12]}-{raw[12:16]}-{raw[16:20]}-{raw[20:32]}"


def link_matrix(count: int, link: Links) -> list[list[str]]:
    """Returns the table of links that a CLI's topology command prints."""
    return [["X" if a == b else link(min(a, b), max(a, b)) for b in range(count)] for a in range(count)]
