"""Gives memory back after a burst of work. Left alone, Python and glibc keep the high-water mark for good."""

import contextlib
import ctypes
import gc
import time

_M_ARENA_MAX = -8
_PAUSE_SECONDS = 10


class Heap:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._trimmed: float | None = None
        with contextlib.suppress(AttributeError):  # not glibc
            self._libc.mallopt(_M_ARENA_MAX, 1)  # or each new thread would start a high-water mark of its own

    def trim(self) -> None:
        if self._trimmed is not None and time.monotonic() - self._trimmed < _PAUSE_SECONDS:
            return
        gc.collect()
        if self._trimmed is None:
            gc.freeze()  # what is left now is modules, which later collections need not walk
        with contextlib.suppress(AttributeError):
            self._libc.malloc_trim(0)
        self._trimmed = time.monotonic()
