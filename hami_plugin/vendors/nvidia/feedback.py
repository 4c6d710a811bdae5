"""Steers running containers through their regions.

Invariant: a container is throttled and not paused, unless priorities are on and this pass decides otherwise. A region
that someone else writes is left alone for a time. That is decided region by region, since the writer may be its tenant.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.model.allocation import Allocation
from hami_plugin.text import integer
from hami_plugin.vendors.nvidia import region
from hami_plugin.vendors.nvidia.region import Controls
from hami_plugin.vendors.tenant_files import TenantFile

_USUAL_PRIORITY = 1
_STEERING_SECONDS = 5
_REPAIR_SECONDS = 30
_ACTIVE_SECONDS = _STEERING_SECONDS + 1  # the stamp is in whole seconds
_STAND_BACK_SECONDS = 60
_OTHERS_PERIOD = 15  # upstream's monitor writes every 5 s


class Treatment(NamedTuple):
    """What a container's library is told."""

    throttled: bool = True
    paused: bool = False


class Tenant(NamedTuple):
    """One container, as the rule sees it."""

    cards: frozenset[str]
    priority: int  # lower is more urgent
    active: bool


def treatment(tenant: Tenant, active_neighbours: Iterable[Tenant]) -> Treatment:
    """Decides whether to throttle or pause a container, given the active ones on its cards.

    An idle container stays throttled, because some builds read the switch only as a process starts.
    """
    priorities = [other.priority for other in active_neighbours if other.cards & tenant.cards]
    competing = [priority for priority in priorities if priority <= tenant.priority]
    return Treatment(bool(competing) or not tenant.active, any(priority < tenant.priority for priority in competing))


def priority_of(allocation: Allocation, resource: str) -> int:
    """Reads the priority from the pod, and never from the region, which the tenant can write."""
    if allocation.container is None:
        return _USUAL_PRIORITY
    given = allocation.container.limits.get(resource, integer(allocation.container.env.get("CUDA_TASK_PRIORITY")))
    return _USUAL_PRIORITY if given is None else max(0, given)


def _is_active(controls: Controls) -> bool:
    if controls.last_kernel_time is None:
        return controls.recent_kernel > 1
    return abs(time.time() - controls.last_kernel_time) <= _ACTIVE_SECONDS


def _by_priority(
    containers: Sequence[tuple[Allocation, str]], read: Mapping[str, Controls], resource: str
) -> dict[str, Treatment]:
    tenants = {
        folder: Tenant(
            frozenset(share.device for share in allocation.shares),
            priority_of(allocation, resource),
            _is_active(read[folder]),
        )
        for allocation, folder in containers
        if folder in read
    }
    active = {folder: tenant for folder, tenant in tenants.items() if tenant.active}
    return {
        folder: treatment(tenant, (other for key, other in active.items() if key != folder))
        for folder, tenant in tenants.items()
    }


def _found(controls: Controls) -> Treatment:
    return Treatment(controls.switch != 0, controls.recent_kernel < 0)


def _apply(file: TenantFile, found: Treatment, wanted: Treatment) -> None:
    if found.throttled != wanted.throttled:
        region.set_switch(file, int(wanted.throttled))
    if found.paused != wanted.paused:
        region.set_recent_kernel(file, -1 if wanted.paused else 0)


class Feedback:
    """Remembers what each region was left with, which shows another writer."""

    def __init__(self, priorities: bool) -> None:
        self._priorities = priorities
        self._lock = threading.Lock()  # a pass goes on in its thread when its task is cancelled
        self._left: dict[str, Treatment] = {}  # all by folder
        self._overwritten_at: dict[str, float] = {}

    @property
    def contested(self) -> bool:
        return bool(self._overwritten_at)

    def period(self, poll_interval: float) -> float:
        """Returns the seconds between passes. Without priorities a pass only looks for another writer."""
        return min(_STEERING_SECONDS, poll_interval) if self._priorities else min(_REPAIR_SECONDS, 3 * poll_interval)

    def stop(self, folders: Iterable[str]) -> None:
        """Leaves every container throttled and not paused, except those whose regions someone else writes."""
        with self._lock:
            self._left = {}
            for folder in set(folders).difference(self._overwritten_at):
                with contextlib.suppress(OSError), region.opened(folder, writable=True) as file:
                    _apply(file, _found(region.controls(file)), Treatment())

    def run(self, containers: Sequence[tuple[Allocation, str]], priority_resource: str, now: float) -> None:
        with self._lock:
            self._run(containers, priority_resource, now)

    def _run(self, containers: Sequence[tuple[Allocation, str]], priority_resource: str, now: float) -> None:
        read: dict[str, Controls] = {}
        for _, folder in containers:
            with contextlib.suppress(OSError), region.opened(folder) as file:
                read[folder] = region.controls(file)
        wanted = _by_priority(containers, read, priority_resource) if self._priorities else {}
        window = _STAND_BACK_SECONDS + _OTHERS_PERIOD
        recent = {key: at for key, at in self._overwritten_at.items() if now - at < window}
        left = {}
        for folder, controls in read.items():
            found = _found(controls)
            before = self._left.get(folder, found)
            # A pause that has gone is no sign: a launch that was under way overwrites it.
            if found.throttled != before.throttled or found.paused > before.paused:
                recent[folder] = now
            if folder in recent and now - recent[folder] < _STAND_BACK_SECONDS:
                continue
            left[folder] = wanted.get(folder, Treatment())
            self._write(folder, controls, left[folder])
        self._left = left
        self._overwritten_at = recent

    def _write(self, folder: str, controls: Controls, wanted: Treatment) -> None:
        # The oldest layout has no stamp. Its launches set `recent_kernel` to 2, so 1 marks it as seen.
        marks = self._priorities and controls.last_kernel_time is None and controls.recent_kernel > 1
        if marks or _found(controls) != wanted:
            with contextlib.suppress(OSError), region.opened(folder, writable=True) as file:
                if marks:
                    region.set_recent_kernel(file, 1)
                _apply(file, _found(controls), wanted)
