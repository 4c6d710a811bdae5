"""Reports use outside a share once it has lasted. The daemon only reports, and never ends a process."""

import logging
from collections.abc import Iterable

from hami_plugin import clock
from hami_plugin.model import usage
from hami_plugin.model.devices import MIB
from hami_plugin.model.usage import OutsideUse
from hami_plugin.node.attribution import Excess
from hami_plugin.node.core import NodeCore

log = logging.getLogger(__name__)
SAMPLES_TO_REPORT = 3
_REPEAT_SECONDS = 3600  # the API server keeps an Event this long
_MOST_PIDS = 8


def message(excess: Excess) -> str:
    """Describes an excess for its Event. It names processes by their PIDs alone."""
    who = f"container {excess.container}" if excess.container else "one of its containers"
    device = f"{excess.device.id} (index {excess.device.index})"
    used = device if excess.used_bytes is None else f"{excess.used_bytes // MIB} MiB of {device}"
    if excess.kind == "HostProcess":
        pids = ", ".join(map(str, excess.pids[:_MOST_PIDS]))
        return (
            f"processes outside any pod (PID {pids}) use {used}, which the scheduler does not know; "
            "stop them, or cordon or hide the device"
        )
    if excess.kind == "UnallocatedUse":
        return f"{who} uses {used}, which it was not given; request the device in the container's resources"
    if excess.cores:
        cores = ", ".join(map(str, excess.cores))
        return f"{who} uses cores of {device} that it was not given ({cores}); request more cores"
    return (
        f"{who} uses {used}, but its share is {(excess.allowed_bytes or 0) // MIB} MiB, so other pods may run out of "
        "memory; request a larger share, or use less"
    )


class OutsideUseReporter:
    """Counts the listings in a row that show each excess, and reports the lasting ones as Events and on the Node."""

    def __init__(self, core: NodeCore) -> None:
        self._core = core
        self._streaks: dict[str, dict[tuple[str, ...], tuple[int, Excess]]] = {}  # by vendor
        self._told_at: dict[tuple[str, ...], float] = {}

    def update(self, vendor: str, excesses: Iterable[Excess] | None) -> None:
        """Takes what a vendor's new listing shows, or None if its devices are not this daemon's to judge."""
        before = self._streaks.pop(vendor, {})
        if excesses is not None:
            self._streaks[vendor] = {
                excess.key: (before[excess.key][0] + 1 if excess.key in before else 1, excess) for excess in excesses
            }
        now = clock.now()
        self._told_at = {key: at for key, at in self._told_at.items() if now - at < _REPEAT_SECONDS}
        for excess in self._lasting():
            if excess.key not in self._told_at:
                self._told_at[excess.key] = now
                self._tell(excess)
        # A daemon that judges nothing leaves the annotation to the one that does.
        self._core.writer.add_optional({usage.OUTSIDE_USE: usage.encode(self.current())} if self._streaks else {})

    def _lasting(self) -> list[Excess]:
        return [
            excess
            for streaks in self._streaks.values()
            for count, excess in streaks.values()
            if count >= SAMPLES_TO_REPORT
        ]

    def _tell(self, excess: Excess) -> None:
        if excess.pod:
            log.warning("%s: %s: %s", excess.kind, excess.pod.key, message(excess))
            self._core.cluster.events.on_pod(excess.pod, excess.kind, message(excess))
        else:
            self._core.reporter.tell(excess.kind, f"{excess.device.vendor}: {message(excess)}", warning=True)

    def current(self) -> list[OutsideUse]:
        """Returns the use outside a share that has lasted, with the figures of the latest listing."""
        return [
            OutsideUse(
                kind=excess.kind,
                vendor=excess.device.vendor,
                device=excess.device.id,
                namespace=excess.pod.namespace if excess.pod else "",
                pod=excess.pod.name if excess.pod else "",
                container=excess.container,
                pids=list(excess.pids),
                memory_used_bytes=excess.used_bytes,
                memory_bytes=excess.allowed_bytes,
            )
            for excess in self._lasting()
        ]
