"""Which MIG profiles a card offers to the scheduler, and whether an assignment is one of them."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device, Profile
from hami_plugin.text import excerpt
from hami_plugin.vendors.nvidia.mig_cli import Instance, Placements, ProfileRow


def match_row(name: str, rows: Sequence[ProfileRow]) -> ProfileRow | None:
    """Finds a profile by name, or else by its slices, since allowlists spell sizes their own way (7g.79gb)."""
    slices = name.partition(".")[0]
    alike = [row for row in rows if re.fullmatch(rf"{re.escape(slices)}\.[0-9]+gb", row.name)]
    exact = next((row for row in rows if row.name == name), None)
    return exact or min(alike, key=lambda row: row.memory_gib, default=None)


def offered_profiles(
    allowed: Sequence[str],
    rows: Sequence[ProfileRow],
    placements: Mapping[int, Placements],
    foreign: Sequence[Instance],
) -> tuple[int, tuple[Profile, ...]]:
    """Returns the most instances that fit, and the profiles, less the placements under someone else's instances."""
    count = 0
    profiles = []
    for name in allowed:
        row = match_row(name, rows)
        slices = re.match(r"([0-9])g", name)
        if row is None or slices is None or row.id not in placements:
            continue
        starts, size = placements[row.id]
        free = tuple(start for start in starts if not any(other.overlaps(start, size) for other in foreign))
        count = max(count, row.total)
        # The CLI prints GiB to two places, and real sizes are multiples of 32 MiB.
        memory = round(row.memory_gib * 32) * 32
        percent = math.ceil(100 * row.multiprocessors / max(1, *(other.multiprocessors for other in rows)))
        if free:
            profiles.append(Profile(name, memory, percent, int(slices[1]), free, size))
    return count, tuple(profiles)


def validate_shares(share: Share, device: Device) -> Share:
    """Returns the share with its placement. Raises Refusal unless the card has it, at the size that was charged."""
    placement = share.details.get("placement")
    if not isinstance(placement, dict):
        raise Refusal(
            "its card is in MIG mode, but the scheduler assigned it no MIG instance; that takes HAMi 2.10 or later"
        )
    name = share.details.get("profile")
    start = placement.get("start", 0)
    size = placement.get("size")
    for profile in device.profiles:
        if (name, size) == (profile.name, profile.size) and start in profile.starts:
            if profile.memory_mib > share.memory_mib + 32:
                counted = f"the {share.memory_mib} MiB that the scheduler counted for it"
                raise Refusal(f"the MIG profile {name} is larger than {counted}")
            return replace(share, details={**share.details, "start": int(start), "size": profile.size})
    placed = excerpt(f"{start}:{size}")
    raise Refusal(f"{device.id} does not offer the MIG profile {excerpt(name)} at the placement {placed}")
