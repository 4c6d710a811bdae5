"""Joins what the vendors measure to the ledger, and notes since when each holder has been idle."""

import asyncio
import time
from typing import NamedTuple

from hami_plugin.model import MIB, Device, Hold, Use
from hami_plugin.node.owner import NodeCore
from hami_plugin.pods import Json

_SAMPLE_SECONDS = 30


class Reading(NamedTuple):
    """One share of one container. Who holds it and how large it is come from the ledger."""

    namespace: str
    pod: str
    container: str
    device: Device
    memory_bytes: int | None  # None where nothing limits it
    cores: int
    use: Use
    idle_seconds: float | None


class Meter:
    """Measures when it is asked. Its own samples serve only to time idleness."""

    def __init__(self, core: NodeCore) -> None:
        self._core = core
        self._idle_since: dict[tuple[object, ...], float] = {}

    async def sample(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            await self.read()

    async def read(self) -> list[Reading]:
        uses = []
        for name, runner in self._core.runners.items():
            holds = [hold for hold in self._core.ledger.holds(name) if _is_running(hold)]
            measured = {
                (use.hold.key, use.position): use for use in (await runner.vendor.usage(holds) if holds else ())
            }
            uses += [measured.get((h.key, i)) or Use(h, i) for h in holds for i in range(len(h.shares))]
        devices = {device.id: device for device in self._core.state.devices}
        now = time.time()
        idle_since: dict[tuple[object, ...], float] = {}
        readings = []
        for use in uses:
            share = use.hold.shares[use.position]
            if not (pod := use.hold.pod) or not (device := devices.get(share.device)):
                continue
            key = use.hold.key, use.position
            if is_idle := _is_idle(use, device):
                idle_since[key] = self._idle_since.get(key, now)
            since = use.active_at or (None if is_idle is None else idle_since.get(key, now))
            mib = share.memory_mib or device.offered_memory_mib * len(share.slots) // (device.cores or 1)
            cores = len(share.slots) or share.cores
            idle = None if since is None else max(0, now - since)
            readings.append(
                Reading(pod.namespace, pod.name, use.hold.container_name, device, mib * MIB or None, cores, use, idle)
            )
        self._idle_since = idle_since
        return readings


def _is_running(hold: Hold) -> bool:
    return hold.pod is not None and not (hold.container and hold.container.done)


def _is_idle(use: Use, device: Device) -> bool | None:
    """None where nothing tells: a busy device does not say which of its holders keeps it so."""
    if use.busy_percent is not None:
        return use.busy_percent == 0
    if use.memory_bytes == 0 or device.usage.busy_percent == 0:
        return True
    return None


def as_json(node_name: str, devices: list[Device], readings: list[Reading]) -> Json:
    """What /usage serves and `top` prints. A figure that was not measured is null."""
    return {
        "name": node_name,
        "devices": [
            {
                "vendor": device.vendor,
                "id": device.id,
                "index": device.index,
                "model": device.model,
                "memory_bytes": device.memory_mib and device.memory_mib * MIB,
                "memory_used_bytes": device.usage.memory_mib and device.usage.memory_mib * MIB,
                "busy_percent": device.usage.busy_percent,
            }
            for device in devices
        ],
        "containers": [
            {
                "namespace": each.namespace,
                "pod": each.pod,
                "container": each.container,
                "device": each.device.id,
                "memory_bytes": each.memory_bytes,
                "cores": each.cores,
                "memory_used_bytes": each.use.memory_bytes,
                "busy_percent": each.use.busy_percent,
                "idle_seconds": each.idle_seconds and round(each.idle_seconds),
            }
            for each in readings
        ],
    }
