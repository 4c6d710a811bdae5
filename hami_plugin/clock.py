"""The time that every timer goes by. It is the event loop's, so a test that moves that clock moves them all."""

import asyncio
import contextlib


def now() -> float:
    return asyncio.get_running_loop().time()


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Until the event is set or the time is up. Says which, and clears the event."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    happened = event.is_set()
    event.clear()
    return happened
