"""Joins what the vendors measure to the ledger, and notes since when each container has been idle."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.model.allocation import Allocation, Use
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.usage import ContainerUsage, DeviceUsage, NodeUsage
from hami_plugin.node.core import NodeCore
from hami_plugin.node.fractions import HeldShare, core_fraction, held_fractions
from hami_plugin.vendors.api import MeasuresUsage

_LONGEST_PERIOD = 10
_OLDEST_SECONDS = 60  # should sampling fail, its last figures must not pass for current ones


class Reading(NamedTuple):
    """One share of one container, with its measured use. The container and the size come from the ledger."""

    namespace: str
    pod: str
    container: str
    device: Device
    memory_bytes: int | None  # None where nothing limits it
    cores: int  # in the vendor's unit
    core_fraction: float
    fraction: float  # of the device, for a bill
    use: Use
    idle_seconds: float | None


class _Sample(NamedTuple):
    """What was last measured of one share."""

    use: Use
    idle_since: float | None  # None unless it was idle
    idle_seconds: float | None


class Meter:
    """Samples use on a timer, as the devices are polled, so that a scrape never waits for a tenant's files."""

    def __init__(self, core: NodeCore, poll_interval: float) -> None:
        self._core = core
        self._period = min(poll_interval, _LONGEST_PERIOD)
        self._samples: dict[tuple[object, ...], _Sample] = {}
        self._sampled_at = clock.now()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._period)
            await self.sample()

    async def sample(self) -> None:
        """Asks each vendor what its running containers use, and replaces the previous sample."""
        allocations = list(filter(_is_running, self._core.ledger.allocations()))
        uses = {
            _key(allocation, position): Use(allocation, position)
            for allocation in allocations
            for position in range(len(allocation.shares))
        }
        for name, runner in self._core.runners.items():
            its_allocations = [allocation for allocation in allocations if allocation.vendor == name]
            if its_allocations and isinstance(runner.vendor, MeasuresUsage):
                uses |= {_key(use.allocation, use.position): use for use in await runner.vendor.usage(its_allocations)}
        devices = {device.id: device for device in self._core.state.devices}
        now = time.time()
        self._sampled_at = clock.now()
        self._samples = {
            key: _timed(use, device, self._samples.get(key), now)
            for key, use in uses.items()
            if (device := devices.get(use.allocation.shares[use.position].device))
        }

    def readings(self, allocations: Iterable[Allocation]) -> list[Reading]:
        """Returns a reading for each share of the running containers. One that is newer than the sample has no use."""
        devices = {device.id: device for device in self._core.state.devices}
        samples = self._samples if clock.now() - self._sampled_at < _OLDEST_SECONDS else {}
        held = [
            HeldShare(allocation, position, devices[share.device])
            for allocation in filter(_is_running, allocations)
            for position, share in enumerate(allocation.shares)
            if share.device in devices
        ]
        readings = []
        for (allocation, position, device), fraction in zip(held, held_fractions(held), strict=True):
            share = allocation.shares[position]
            use, _, idle = samples.get(_key(allocation, position)) or (Use(allocation, position), None, None)
            mib = share.memory_mib or device.offered_memory_mib * len(share.slots) // (device.cores or 1)
            if pod := allocation.pod:
                reading = Reading(
                    namespace=pod.namespace,
                    pod=pod.name,
                    container=allocation.container_name,
                    device=device,
                    memory_bytes=mib * MIB or None,
                    cores=len(share.slots) or share.cores,
                    core_fraction=core_fraction(share, device),
                    fraction=fraction,
                    use=use,
                    idle_seconds=idle,
                )
                readings.append(reading)
        return readings


def _key(allocation: Allocation, position: int) -> tuple[object, ...]:
    """Identifies one share. A container with two claims of one resource has two allocations, in different folders."""
    return allocation.key, allocation.folder, position


def _timed(use: Use, device: Device, before: _Sample | None, now: float) -> _Sample:
    """Adds the idle time to a measurement: since the last activity if that is known, else since first seen idle."""
    is_idle = _is_idle(use, device)
    idle_since = ((before and before.idle_since) or now) if is_idle else None
    since = use.active_at or (None if is_idle is None else idle_since or now)
    return _Sample(use, idle_since, None if since is None else max(0, now - since))


def _is_running(allocation: Allocation) -> bool:
    return allocation.pod is not None and not (allocation.container and allocation.container.done)


def _is_idle(use: Use, device: Device) -> bool | None:
    """Returns whether a container is idle, or None if unknown: a busy device does not say which container uses it."""
    if use.busy_percent is not None:
        return use.busy_percent == 0
    if use.memory_bytes == 0 or device.usage.busy_percent == 0:
        return True
    return None


def node_usage(node_name: str, devices: list[Device], readings: list[Reading]) -> NodeUsage:
    """Builds the answer to /usage."""
    return NodeUsage(
        name=node_name,
        devices=[
            DeviceUsage(
                vendor=device.vendor,
                id=device.id,
                index=device.index,
                model=device.model,
                memory_bytes=device.memory_mib and device.memory_mib * MIB,
                memory_used_bytes=device.usage.memory_mib and device.usage.memory_mib * MIB,
                busy_percent=device.usage.busy_percent,
            )
            for device in devices
        ],
        containers=[
            ContainerUsage(
                namespace=reading.namespace,
                pod=reading.pod,
                container=reading.container,
                device=reading.device.id,
                memory_bytes=reading.memory_bytes,
                cores=reading.cores,
                memory_used_bytes=reading.use.memory_bytes,
                busy_percent=reading.use.busy_percent,
                idle_seconds=None if reading.idle_seconds is None else round(reading.idle_seconds),
            )
            for reading in readings
        ],
    )
