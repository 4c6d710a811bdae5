"""The kernel log, followed from its oldest record."""

import asyncio
import os
import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from hami_plugin import clock
from hami_plugin.host.system import Host

# Priorities 0 to 7 are the kernel's own; what a process writes to the log gets a higher one.
_RECORD = re.compile(r"[0-7],([0-9]{1,18}),[^;]{0,200};(.*)")
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10
_MOST_READS = 100_000  # a storm must not hold the event loop for ever


@dataclass(frozen=True)
class Cursor:
    """How far the log of one boot has been read. Sequence numbers start again at each boot."""

    boot: str | None = None
    sequence: int = -1


class Record(NamedTuple):
    """One line of the log."""

    message: str
    is_new: bool  # false if it lies behind the cursor, so that an earlier daemon has read it


class KernelLog:
    """Returns each record once, and keeps a cursor. Only records that contain one of the `marks` are decoded."""

    def __init__(self, host: Host, *marks: bytes, stored: Cursor) -> None:
        self._host = host
        self._marks = marks
        self._descriptor: int | None = None
        self._news = asyncio.Event()
        self._boot = host.boot_id()
        self.same_boot = stored.boot == self._boot  # if not, whatever was stored with the cursor is void too
        self._sequence = stored.sequence if self.same_boot else -1
        self.error: str | None = None

    def cursor(self) -> dict[str, Any]:
        """Returns the present `Cursor` as JSON, to be stored."""
        return asdict(Cursor(self._boot, self._sequence))

    async def grown(self) -> None:
        """Waits until there may be new records, or until another caller has read some."""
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
        """Returns the records since the last call, without waiting. A failure to read is left in `error`."""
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
        records = []
        for line in b"".join(chunks).decode(errors="replace").splitlines():
            if match := _RECORD.match(line):
                records.append(Record(message=match[2], is_new=int(match[1]) > self._sequence))
                self._sequence = max(self._sequence, int(match[1]))
        return records
