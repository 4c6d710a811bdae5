"""Holds back a device's new mode or resource name until the device is empty.

Invariant: every pod on a device got it under the mode and the name that are in force. A scheduler and the kubelet each
count only their own pods, so a device that moved between them while it was held would be given out twice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from hami_plugin import clock
from hami_plugin.host.state import StateFile
from hami_plugin.model.allocation import Allocation, IdsInUse
from hami_plugin.model.devices import Device
from hami_plugin.model.policy import PendingChange, Policy

_UNKNOWN_PODS = "the list of this node's pods"
_PLACED_POD = "a pod that is about to start"
_ON_THEIR_WAY = "pods that the scheduler may already have placed on it"


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    """What a running daemon knows of the use of its devices."""

    allocations: Callable[[str], Sequence[Allocation]]  # of a vendor
    published: Callable[[], Mapping[str, Policy] | None]  # as the Node shows them by id; None until it has been read
    closing_seconds: float  # until a scheduler has seen that a device is closed


class PolicyChanges:
    """Keeps the policy in force for each of a vendor's devices, across restarts."""

    def __init__(self, file: StateFile, occupancy: Occupancy | None) -> None:
        """Without `occupancy`, as in a command that checks a config, every policy takes effect at once."""
        self._file = file
        self._occupancy = occupancy
        self._closed_at: dict[str, float] = {}

    def apply(
        self, devices: Sequence[Device], wanted: Mapping[str, Policy], usual: Policy, in_use: IdsInUse
    ) -> list[Device]:
        """Gives each device the policy in force, and the change that waits. A fixed partition has its card's."""
        if not (occupancy := self._occupancy) or not devices:
            return [replace(device, policy=wanted[device.parent or device.id]) for device in devices]
        stored = self._file.load_as(dict[str, Policy], dict[str, Policy]())
        # Where nothing is stored, running pods got their devices as the Node shows, or else without any rule.
        published = occupancy.published() if in_use.ids and wanted.keys() - stored.keys() else wanted
        in_force: dict[str, Policy] = {}
        pending: dict[str, PendingChange] = {}
        for card_id, policy in wanted.items():
            earlier = stored.get(card_id) or (published or {}).get(card_id, usual)
            parts = [device for device in devices if card_id in (device.id, device.parent)]
            if parts[0].hidden:  # no resource may list it, and then its pods cannot be seen
                in_force[card_id] = earlier
                continue
            obstacles = () if policy.can_replace(earlier) else self._obstacles(occupancy, card_id, parts, in_use)
            in_force[card_id] = earlier if obstacles else policy
            if obstacles:
                pending[card_id] = PendingChange(policy=policy, waits_for=obstacles)
        self._closed_at = {card_id: since for card_id, since in self._closed_at.items() if card_id in pending}
        if published is not None:
            self._file.save({card_id: asdict(policy) for card_id, policy in in_force.items()})
        return [
            replace(device, policy=in_force[card_id], pending=pending.get(card_id))
            for device in devices
            for card_id in [device.parent or device.id]
        ]

    def _obstacles(
        self, occupancy: Occupancy, card_id: str, parts: Sequence[Device], in_use: IdsInUse
    ) -> tuple[str, ...]:
        """Returns what a card's change waits for. `parts` are the card and its fixed partitions."""
        if not in_use.complete:
            return (_UNKNOWN_PODS,)
        closed_at = self._closed_at.setdefault(card_id, clock.now())
        names = {name for device in parts for name in (device.id, *device.aliases)}
        holders = {
            allocation.pod.key if allocation.pod else f"the pod or claim with uid {allocation.pod_uid}"
            for allocation in occupancy.allocations(parts[0].vendor)
            if _may_hold(allocation, card_id, names)
        }
        if holders:
            return tuple(sorted(holders))
        if not names.isdisjoint(in_use.ids):
            return (_PLACED_POD,)
        return (_ON_THEIR_WAY,) if clock.now() < closed_at + occupancy.closing_seconds else ()


def _may_hold(allocation: Allocation, card_id: str, names: set[str]) -> bool:
    """Tells whether a container may be on the card. Its owner can edit its assignment, but not the kubelet's record."""
    is_assigned = any(share.device in names for share in allocation.shares)
    return is_assigned or not allocation.shares or card_id.encode() in allocation.response
