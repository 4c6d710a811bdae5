"""Joins what the vendors measure to the ledger, and notes since when each container has been idle."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.model.allocation import Allocation, Use
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.usage import ContainerUsage, DeviceUsage, NodeUsage
from hami_plugin.node.attribution import Measured
from hami_plugin.node.core import NodeCore
from hami_plugin.node.fractions import HeldKey, core_fraction, held_fractions, held_key, held_shares, is_running
from hami_plugin.node.listings import Listings
from hami_plugin.vendors.api import MeasuresUsage

log = logging.getLogger(__name__)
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

    def __init__(self, core: NodeCore, listings: Listings, poll_interval: float) -> None:
        self._core = core
        self._listings = listings
        self._period = min(poll_interval, _LONGEST_PERIOD)
        self._samples: dict[HeldKey, _Sample] = {}
        self._driver_active_at: dict[HeldKey, float] = {}  # Unix time; 0 where it has shown no activity
        self._sampled_at = clock.now()
        self._failing: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._period)
            await self.sample()

    async def sample(self) -> None:
        """Joins the vendors' files to the drivers' latest listings, and replaces the previous sample."""
        allocations = list(filter(is_running, self._core.ledger.allocations()))
        uses: dict[HeldKey, Use] = {}
        for vendor in self._core.runners:
            its_allocations = [allocation for allocation in allocations if allocation.vendor == vendor]
            uses |= {held_key(use.allocation, use.position): use for use in await self._ask(vendor, its_allocations)}
        devices = {device.id: device for device in self._core.state.devices}
        measured = self._listings.measured()
        now = time.time()
        samples = {}
        active_at = {}
        for entry in held_shares(allocations, devices):
            key = entry.key
            use = uses.get(key) or Use(entry.allocation, entry.position)
            driver = measured.get(key)
            active_at[key] = now if driver and shows_activity(use, driver) else self._driver_active_at.get(key, 0)
            if driver:
                use = with_driver_figures(use, driver, active_at[key])
            samples[key] = _timed(use, entry.device, self._samples.get(key), now)
        self._samples = samples
        self._driver_active_at = active_at
        self._sampled_at = clock.now()

    async def _ask(self, name: str, allocations: Sequence[Allocation]) -> Sequence[Use]:
        """Returns what a vendor reads from files. Its failure costs no other vendor's figures."""
        vendor = self._core.runners[name].vendor
        if not allocations or not isinstance(vendor, MeasuresUsage):
            return []
        try:
            uses = await vendor.usage(allocations)
        except Exception:
            if name not in self._failing:
                log.exception("measuring the use of %s failed", name)
            self._failing.add(name)
            return []
        self._failing.discard(name)
        return uses

    def readings(self, allocations: Iterable[Allocation]) -> list[Reading]:
        """Returns a reading for each share of the running containers. One that is newer than the sample has no use."""
        samples = self._samples if clock.now() - self._sampled_at < _OLDEST_SECONDS else {}
        held = held_shares(allocations, {device.id: device for device in self._core.state.devices})
        readings = []
        for entry, fraction in zip(held, held_fractions(held), strict=True):
            allocation, position, device = entry
            share = entry.share
            use, _, idle = samples.get(entry.key) or (Use(allocation, position), None, None)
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


def shows_activity(use: Use, driver: Measured) -> bool:
    """Tells whether the driver shows work that the limiter's clock may have missed.

    Processes that bypass the limiter leave that clock standing, so they count as active unless shown to be idle.
    """
    if driver.busy_percent is None:
        return bool(driver.processes) and not use.memory_bytes
    return driver.busy_percent > 0


def with_driver_figures(use: Use, driver: Measured, driver_active_at: float) -> Use:
    """Returns a use with the driver's figures in place of the limiter's, which only fill in what the driver lacks."""
    use = replace(use, active_at=use.active_at and max(use.active_at, driver_active_at))
    if not driver.processes:  # the limiter's file still shows a process that was killed
        parts = dict.fromkeys(use.memory_parts, 0)
        return replace(use, memory_bytes=0, busy_percent=use.busy_percent and 0, memory_parts=parts)
    return replace(
        use,
        memory_bytes=use.memory_bytes if driver.memory_bytes is None else driver.memory_bytes,
        busy_percent=use.busy_percent if driver.busy_percent is None else driver.busy_percent,
    )


def _timed(use: Use, device: Device, before: _Sample | None, now: float) -> _Sample:
    """Adds the idle time to a measurement: since the last activity if that is known, else since first seen idle."""
    is_idle = _is_idle(use, device)
    idle_since = ((before and before.idle_since) or now) if is_idle else None
    since = use.active_at or (None if is_idle is None else idle_since or now)
    return _Sample(use, idle_since, None if since is None else max(0, now - since))


def _is_idle(use: Use, device: Device) -> bool | None:
    """Returns whether a container is idle, or None if unknown: a busy device does not say which container uses it."""
    if use.busy_percent is not None:
        return use.busy_percent == 0
    if use.memory_bytes == 0 or device.usage.busy_percent == 0:
        return True
    return None


def node_usage(node_name: str, devices: list[Device], readings: list[Reading], listings: Listings) -> NodeUsage:
    """Builds the answer to /usage."""
    listed = listings.listed()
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
                processes_listed=listed.get(device.id),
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
                cores_percent=round(100 * reading.core_fraction),
                device_fraction=reading.fraction,
            )
            for reading in readings
        ],
        outside_use=listings.outside_use.current(),
    )
