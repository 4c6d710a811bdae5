"""The loops that keep one vendor current. Each vendor has its own, so a hung CLI delays no other."""

import asyncio
import enum
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import ApiError, Refusal
from hami_plugin.host.kernel_log import KernelLog
from hami_plugin.model.devices import Allocation, IdsInUse, Inventory
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.node.ledger import Ledger
from hami_plugin.vendors.api import Vendor

log = logging.getLogger(__name__)
_CONFIRM_SECONDS = 1.0  # between the probes that confirm a recovery
_STORM_SECONDS = 0.1  # a flood of kernel messages is read in batches
_SEARCH_SECONDS = 3.0  # while a driver that should be there is not up yet


class Owner(enum.Enum):
    """Whose a vendor's devices are, as the front end sees it."""

    OURS = enum.auto()
    NEXT = enum.auto()  # an earlier daemon's until this one can serve, which preparing shows
    THEIRS = enum.auto()


AskStanding = Callable[[str], Awaitable[Owner]]


class VendorRunner:
    """Probes, prepares and tidies for one vendor. It calls `on_change` whenever `inventory` may differ."""

    def __init__(self, configured: ConfiguredVendor, ledger: Ledger, on_change: Callable[[], None]) -> None:
        self.configured = configured
        self.vendor = configured.vendor
        self._ledger = ledger
        self._on_change = on_change
        self._interval = self.vendor.flags[options.POLL_INTERVAL]
        self._patience = 3 * self._interval + 20 * self.vendor.flags[options.COMMAND_TIMEOUT]
        self._polled = clock.now()
        self._hurried = asyncio.Event()
        self._preparing: asyncio.Task[None] | None = None
        self._prepared_for: frozenset[str] | None = None  # device ids
        self._refusal: str | None = None  # of the last preparation
        self._allocations: dict[tuple[str, str, str], Allocation] = {}
        self._releases = type(self.vendor).release is not Vendor.release  # else no census need be taken for it
        self._device_ids: frozenset[str] = frozenset()
        self._absent = False
        self._regulating = False
        self.probed = False
        # Pods fail while a slow CLI is awaited, so remembered devices are offered at once.
        self.offering = bool(self.vendor.describe(IdsInUse()).devices)

    @property
    def stalled(self) -> bool:
        """Every command has a deadline, so only a fault of our own can hold a poll this long."""
        return clock.now() - self._polled > self._patience

    @property
    def prepared(self) -> bool:
        return self._prepared_for == self._device_ids

    @property
    def describable(self) -> bool:
        return (self.offering or self.probed) and not self.vendor.settling

    def inventory(self, held: IdsInUse) -> Inventory:
        found = self.configured.inventory(held)
        self._device_ids = frozenset(device.id for device in found.devices)
        self._absent = found.absence is not None
        if self._refusal:
            problem = self.vendor.problem(
                "NodeNotPrepared", f"pods are refused, because {self._refusal}", blocking=True
            )
            return replace(found, problems=(*found.problems, problem))
        return found

    def reconfigured(self) -> None:
        """New settings may need other things in place, which must not wait for the next poll."""
        self._prepared_for = None
        self._hurried.set()

    async def poll(self, standing: AskStanding) -> None:
        while True:
            began = self._polled = clock.now()
            await self.vendor.scan()
            self.probed = True
            self._on_change()
            if self._device_ids and self.configured.sources is not None:
                await self._prepare_unless_theirs(standing)
            await clock.wait(self._hurried, max(0.02, self.vendor.least_pause, began + self._pause() - clock.now()))

    async def listen(self, kernel_log: KernelLog) -> None:
        """A fault that the kernel logs must not wait for the next probe, or for a CLI that the fault has hung."""
        while True:
            if self.vendor.health.strike(self.vendor.logged_faults()):
                self._on_change()
            await asyncio.sleep(_STORM_SECONDS)
            await kernel_log.grown()

    def _pause(self) -> float:
        if self.vendor.health.recovering:
            return min(self._interval, _CONFIRM_SECONDS)
        if not self._device_ids and not self._absent:
            return min(self._interval, _SEARCH_SECONDS)
        return self._interval

    async def _prepare_unless_theirs(self, standing: AskStanding) -> None:
        if await standing(self.vendor.name) is Owner.THEIRS:
            self._prepared_for = None
        elif self.offering:
            self.prepare()  # not awaited, since a slow tool must not hide a fault
        else:
            await asyncio.shield(self.prepare())
        if not self.offering:
            self.offering = True
            self._on_change()

    def prepare(self) -> asyncio.Task[None]:
        if self._preparing is None or self._preparing.done():
            self._preparing = asyncio.create_task(self._prepare())
        return self._preparing

    async def until_numbers_are_current(self, deadline: float) -> None:
        """Waits for a probe that is younger than the driver's last load, since a reload can renumber the devices."""
        asked_at = -math.inf
        while not self.vendor.numbers_are_current():
            if clock.now() >= deadline:
                raise Refusal(
                    "the node or its driver was restarted, and the devices' new numbers have not been read yet; "
                    "create the pod again when the node is ready"
                )
            if clock.now() - asked_at >= _CONFIRM_SECONDS:
                asked_at = clock.now()
                self._hurried.set()
            await asyncio.sleep(0.02)

    async def until_prepared(self) -> None:
        while not self.prepared:
            await asyncio.shield(self.prepare())

    async def _prepare(self) -> None:
        device_ids = self._device_ids
        has_news = True
        try:
            has_news = await self.vendor.prepare() is not False or self._refusal is not None
            self._refusal = None
        except Refusal as refusal:
            self._refusal = str(refusal)
        except Exception as error:
            log.exception("preparing %s failed", self.vendor.name)
            self._refusal = f"the daemon failed ({error!r}); please report this"
        self._prepared_for = device_ids
        if has_news:
            self._on_change()

    async def regulate(self, standing: AskStanding, period: float) -> None:
        due = clock.now()
        while True:
            await asyncio.sleep(min(period, self._interval))
            was_regulating = self._regulating
            self._regulating = bool(self._device_ids) and await standing(self.vendor.name) is Owner.OURS
            if self._regulating and not was_regulating:
                await self.vendor.stop_regulating()  # a daemon that was killed could not, and this needs no API server
            if self._regulating and clock.now() >= due:
                due = clock.now() + period
                await self.vendor.regulate(self._ledger.allocations(self.vendor.name))

    async def stop(self) -> None:
        if self._regulating:
            await self.vendor.stop_regulating()

    def note_grant(self, allocation: Allocation) -> None:
        """So that a container that comes and goes between two passes is released too."""
        if self._releases:
            self._allocations[allocation.key] = allocation

    async def tidy(self, standing: AskStanding) -> None:
        while True:
            await asyncio.sleep(self._interval)
            if not self.probed:
                continue
            await self.vendor.retry_detail()
            if self._device_ids and self.prepared and await standing(self.vendor.name) is Owner.OURS:
                try:
                    await self._release_ended()
                    await self.vendor.tidy(self._ledger)
                except ApiError as error:
                    log.info("%s is tidied later, since the pods cannot be read: %s", self.vendor.name, error)

    async def _release_ended(self) -> None:
        if not self._releases or (snapshot := self._ledger.cached()) is None:
            return
        self._allocations |= {
            allocation.key: allocation for allocation in snapshot.allocations if allocation.vendor == self.vendor.name
        }
        current = {allocation.key for allocation in snapshot.allocations}
        for allocation in [
            each for each in self._allocations.values() if each.key not in current and snapshot.ended(each.pod_uid)
        ]:
            del self._allocations[allocation.key]
            await self.vendor.release(allocation)
