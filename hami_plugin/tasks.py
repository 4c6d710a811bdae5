"""Long-running tasks that a bug in one of them cannot bring down."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


class Tasks:
    """Runs named jobs, starts a job again when it fails, and stops them all at the end."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}

    def start(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        self._running[name] = asyncio.create_task(self._supervise(name, job), name=name)

    async def _supervise(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except Exception:
                log.exception("%s failed and starts again; please report this", name)
                await asyncio.sleep(5)

    def cancel(self, name: str) -> None:
        self._running.pop(name).cancel()

    async def stop(self) -> None:
        """Cancels every job, and waits up to two seconds for them to end."""
        for task in self._running.values():
            task.cancel()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._running.values(), return_exceptions=True), 2)
