"""The loops that keep one vendor's view current. Each vendor has its own, so a hung CLI delays no other."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from hami_plugin.config import options
from hami_plugin.daemon.snapshot import Snapshot
from hami_plugin.daemon.steward import Steward
from hami_plugin.errors import ApiError
from hami_plugin.model import Held
from hami_plugin.vendors.base import Tenants

log = logging.getLogger(__name__)
_CONFIRM_SECONDS = 1.0  # between the probes that confirm a recovery
_SEARCH_SECONDS = 3.0  # while a driver that should be there is not up yet


class Poller:
    def __init__(
        self,
        steward: Steward,
        snapshot: Snapshot,
        tenants: Tenants,
        may_act: Callable[[], Awaitable[bool]],
        may_tidy: Callable[[], bool],
        publish: Callable[[], Awaitable[None]],
    ) -> None:
        self.steward, self._vendor, self._tenants = steward, steward.vendor, tenants
        self._snapshot, self._may_act, self._publish = snapshot, may_act, publish
        self._may_tidy = may_tidy
        self._interval = steward.vendor.flags[options.POLL_INTERVAL]
        self._patience = 3 * self._interval + 20 * steward.vendor.flags[options.COMMAND_TIMEOUT]
        self._preparing: asyncio.Task[None] | None = None
        self._polled = time.monotonic()
        self._hurried = asyncio.Event()
        self.scanned = False
        self.prepared = False

    @property
    def stalled(self) -> bool:
        """Every command has a deadline, so only a fault of our own can hold a poll this long."""
        return time.monotonic() - self._polled > self._patience

    async def poll(self) -> None:
        if self._vendor.describe(Held()).devices and not self.scanned:
            self._snapshot.update(self.steward)  # from what is remembered, since pods fail while a slow CLI is awaited
            await self._publish()
        while True:
            began = self._polled = time.monotonic()
            self._hurried.clear()
            await self._vendor.scan()
            found = self._snapshot.update(self.steward)
            if await self._may_act():
                # Specs and libraries go out before the devices that need them, but a slow tool must not hide a fault.
                await asyncio.wait([self.prepare()], timeout=0.3)
            else:
                self.prepared = False
            self.scanned = True
            await self._publish()
            pause = self._interval
            if self._vendor.health.recovering:
                pause = min(pause, _CONFIRM_SECONDS)
            elif not found.devices and not found.absence:
                pause = min(pause, _SEARCH_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0.02, began + pause - time.monotonic())):
                    await self._hurried.wait()

    def reconfigured(self) -> None:
        """New settings may need other things in place, which must not wait for the next poll."""
        self.prepared = False
        self._hurried.set()

    def prepare(self) -> asyncio.Task[None]:
        if self._preparing is None or self._preparing.done():
            self._preparing = asyncio.create_task(self._prepare())
        return self._preparing

    async def until_prepared(self) -> None:
        if not self.prepared:
            await asyncio.shield(self.prepare())

    async def _prepare(self) -> None:
        try:
            await self.steward.prepare()
        except Exception:
            log.exception("preparing %s failed; please report this", self.steward.name)
        if not self._vendor.settling:
            self._snapshot.update(self.steward)
        self.prepared = True

    async def tidy(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            if self.scanned:
                await self._vendor.retry_detail()
            if self.scanned and self.prepared and self._may_tidy():
                with contextlib.suppress(ApiError):
                    await self._vendor.tidy(self._tenants)
