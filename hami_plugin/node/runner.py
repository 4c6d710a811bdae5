"""The loops that keep one vendor current. Each vendor has its own, so a hung CLI delays no other."""

import asyncio
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import ApiError, Refusal
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import Inventory
from hami_plugin.model.problems import Problem
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.node.ledger import Ledger
from hami_plugin.node.ownership import Owner
from hami_plugin.tasks import Tasks
from hami_plugin.vendors.api import CleansUp, PreparesHost, RegulatesContainers, WatchesKernelLog

log = logging.getLogger(__name__)

_CONFIRM_SECONDS = 1.0  # between the probes that confirm a recovery
_STORM_SECONDS = 0.1  # a flood of kernel messages is read in batches
_SEARCH_SECONDS = 3.0  # while a driver that should be there is not up yet


class VendorRunner:
    """Probes, prepares the host and cleans up for one vendor. It calls `on_change` whenever `inventory` may differ."""

    def __init__(
        self,
        configured: ConfiguredVendor,
        ledger: Ledger,
        owner: Callable[[], Awaitable[Owner]],
        on_change: Callable[[], None],
    ) -> None:
        self.configured = configured
        self.vendor = configured.vendor
        self._tracker = configured.tracker
        self._ledger = ledger
        self._owner = owner
        self._on_change = on_change
        self._interval = self.vendor.flags[options.POLL_INTERVAL]
        self._patience = 3 * self._interval + 20 * self.vendor.flags[options.COMMAND_TIMEOUT]
        self._polled_at = clock.now()
        self._poll_now = asyncio.Event()
        self._preparing: asyncio.Task[None] | None = None
        self._prepared_for: frozenset[str] | None = None  # device ids
        self._refusal: str | None = None  # of the last preparation
        self._device_ids: frozenset[str] = frozenset()
        self._absent = False
        self._regulating = False
        self.probed = False
        self.polled = asyncio.Event()  # set after each probe, and cleared by whoever waits for the next
        # Pods fail while a slow CLI is awaited, so remembered devices are offered at once.
        self.offering = bool(self.vendor.devices())

    def start(self, tasks: Tasks) -> None:
        vendor = self.vendor
        tasks.start(f"polling {vendor.name}", self.poll)
        tasks.start(f"cleaning up for {vendor.name}", self.clean_up)
        if isinstance(vendor, WatchesKernelLog):
            tasks.start(f"following the kernel log for {vendor.name}", functools.partial(self._follow_log, vendor))
        if isinstance(vendor, RegulatesContainers):
            tasks.start(f"regulating {vendor.name}", functools.partial(self.regulate, vendor))

    async def stop(self) -> None:
        if self._regulating and isinstance(self.vendor, RegulatesContainers):
            await self.vendor.stop_regulating()

    @property
    def stalled(self) -> bool:
        """Whether a poll is long overdue. Every command has a deadline, so only a fault of our own can cause that."""
        return clock.now() - self._polled_at > self._patience

    @property
    def prepared(self) -> bool:
        return self._prepared_for == self._device_ids

    def inventory(self, in_use: IdsInUse) -> Inventory:
        found = self.configured.inventory(in_use)
        self._device_ids = frozenset(device.id for device in found.devices)
        self._absent = found.absence is not None
        if not self._refusal:
            return found
        problem = Problem("NodeNotPrepared", f"pods are refused, because {self._refusal}", found.vendor, blocking=True)
        return replace(found, problems=(*found.problems, problem))

    def reconfigured(self) -> None:
        """Brings the next poll forward, since new settings may need other files in place."""
        self._prepared_for = None
        self._poll_now.set()

    def poll_soon(self) -> None:
        self._poll_now.set()

    async def poll(self) -> None:
        while True:
            began = self._polled_at = clock.now()
            await self._tracker.probe()
            self.probed = True
            self.polled.set()
            self._on_change()
            if self._device_ids and self.configured.sources is not None:
                await self._prepare_unless_theirs()
            remaining = began + self._pause() - clock.now()
            await clock.wait(self._poll_now, max(0.02, self.vendor.min_probe_pause, remaining))

    def _pause(self) -> float:
        if self._tracker.health.recovering:
            return min(self._interval, _CONFIRM_SECONDS)
        if not self._device_ids and not self._absent:
            return min(self._interval, _SEARCH_SECONDS)
        return self._interval

    async def _follow_log(self, vendor: WatchesKernelLog) -> None:
        """Takes in faults as the kernel logs them. They must not wait for a CLI that the fault has hung."""
        while True:
            if self._tracker.health.add_faults(vendor.logged_faults()):
                self._on_change()
            await asyncio.sleep(_STORM_SECONDS)
            await vendor.kernel_log.grown()

    async def _prepare_unless_theirs(self) -> None:
        if await self._owner() is Owner.THEIRS:
            self._prepared_for = None
        elif self.offering:
            self.prepare()  # not awaited, since a slow tool must not hide a fault
        else:
            await asyncio.shield(self.prepare())
        if not self.offering:
            self.offering = True
            self._on_change()

    def prepare(self) -> asyncio.Task[None]:
        """Starts preparing the host, unless that is under way, and returns the task."""
        if self._preparing is None or self._preparing.done():
            self._preparing = asyncio.create_task(self._prepare())
        return self._preparing

    async def _prepare(self) -> None:
        device_ids = self._device_ids
        earlier_refusal = self._refusal
        has_news = False
        try:
            has_news = isinstance(self.vendor, PreparesHost) and await self.vendor.prepare()
            self._refusal = None
        except Refusal as refusal:
            self._refusal = str(refusal)
        except Exception as error:
            log.exception("preparing %s failed", self.vendor.name)
            self._refusal = f"the daemon failed ({error!r}); please report this"
        self._prepared_for = device_ids
        if has_news or self._refusal or earlier_refusal:
            self._on_change()

    async def until_ready(self, deadline: float) -> None:
        """Waits until the device numbers are current and the host is prepared. Raises Refusal."""
        asked_at = -math.inf
        while self._device_ids and not self._tracker.numbers_are_current():
            if clock.now() >= deadline:
                raise Refusal(
                    "the node or its driver was restarted, and the devices' new numbers have not been read yet; "
                    "create the pod again when the node is ready"
                )
            if clock.now() - asked_at >= _CONFIRM_SECONDS:
                asked_at = clock.now()
                self._poll_now.set()
            await asyncio.sleep(0.02)
        while self._device_ids and not self.prepared:
            await asyncio.shield(self.prepare())

    async def regulate(self, vendor: RegulatesContainers) -> None:
        """Lets the vendor adjust running containers at its own pace, while their devices are ours."""
        due = clock.now()
        while True:
            await asyncio.sleep(min(vendor.regulating_seconds, self._interval))
            was_regulating = self._regulating
            self._regulating = bool(self._device_ids) and await self._owner() is Owner.OURS
            if self._regulating and not was_regulating:
                await vendor.stop_regulating()  # a daemon that was killed could not, and this needs no API server
            if self._regulating and clock.now() >= due:
                due = clock.now() + vendor.regulating_seconds
                await vendor.regulate(self._ledger.allocations(self.vendor.name))

    async def clean_up(self) -> None:
        """Asks a failed query again and removes leftovers, apart from the probes so that it delays none of them."""
        while True:
            await asyncio.sleep(self._interval)
            if not self.probed:
                continue
            await self._tracker.retry_optional_query()
            if not (isinstance(self.vendor, CleansUp) and self._device_ids and self.prepared):
                continue
            if await self._owner() is Owner.OURS:
                try:
                    await self.vendor.clean_up(self._ledger)
                except ApiError as error:
                    log.info("%s is cleaned up later, since the pods cannot be read: %s", self.vendor.name, error)
