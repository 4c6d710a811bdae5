"""The kernel log, followed from its oldest record."""

import asyncio
import os
import re
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.host.system import Host

# Priorities 0 to 7 are the kernel's own; what a process writes to the log gets a higher one.
_RECORD = re.compile(r"[0-7],([0-9]{1,18}),[^;]{0,200};(.*)")
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10
_MOST_READS = 100_000  # a storm must not hold the event loop for ever


class Record(NamedTuple):
    """One line of the log."""

    sequence: int
    message: str


def parse(text: str) -> list[Record]:
    return [Record(int(match[1]), match[2]) for match in map(_RECORD.match, text.splitlines()) if match]


class KernelLog:
    """Hands out each record once. Only those that hold one of the `marks` are decoded."""

    def __init__(self, host: Host, *marks: bytes) -> None:
        self._host = host
        self._marks = marks
        self._descriptor: int | None = None
        self._news = asyncio.Event()
        self.error: str | None = None

    async def grown(self) -> None:
        """Returns when there may be new records, or when another caller has read some."""
        if self._descriptor is None or self.error:
            await clock.wait(self._news, _RETRY_SECONDS)
            return
        loop = asyncio.get_running_loop()
        try:
            loop.add_reader(self._descriptor, self._news.set)
        except PermissionError:  # a simulated log is a plain file, which cannot be waited on
            await clock.wait(self._news, _POLL_SECONDS)
            return
        try:
            await clock.wait(self._news, None)
        finally:
            loop.remove_reader(self._descriptor)

    def read(self) -> list[Record]:
        chunks = []
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._host.hardware_path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
            self.error = None
            for _ in range(_MOST_READS):
                try:
                    if not (chunk := os.read(self._descriptor, 1 << 16)):
                        break
                    if any(mark in chunk for mark in self._marks):
                        chunks.append(chunk)
                except BrokenPipeError:
                    continue  # the ring overtook us; the next read starts at its oldest record
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = f"/dev/kmsg cannot be read ({error.strerror})"
        if chunks:
            self._news.set()
        return parse(b"".join(chunks).decode(errors="replace"))
