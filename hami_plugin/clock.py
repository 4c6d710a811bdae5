"""Time and waiting. The clock is the event loop's, so a test that moves it moves every timer."""

import asyncio
import contextlib


def now() -> float:
    return asyncio.get_running_loop().time()


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Waits until the event is set or the time is up. Returns whether it was set, and clears it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    happened = event.is_set()
    event.clear()
    return happened


class Backoff:
    """The pause before a retry, which doubles from `first` up to `longest` until it is reset."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._next = first

    def next(self) -> float:
        pause = self._next
        self._next = min(2 * pause, self._longest)
        return pause

    def reset(self) -> None:
        self._next = self._first
