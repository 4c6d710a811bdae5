"""XID errors from the kernel log."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.host import Host, pci_address
from hami_plugin.text import integer

APPLICATION_XIDS = frozenset((13, 31, 43, 45, 68, 109))
# Priorities 0 to 7 are the kernel's own; what a process writes to the log gets a higher one.
_RECORD = re.compile(r"[0-7],([0-9]{1,18}),[^;]{0,200};(NVRM: .*)")
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2})[^)]{0,40}\): ([0-9]{1,5})")


def is_fatal(xid: int, ignored: str, fatal: str) -> bool:
    """`ignored` and `fatal` are upstream's DP_DISABLE_HEALTHCHECKS and DP_ENABLE_HEALTHCHECKS."""
    off, on = ({word.strip() for word in value.lower().split(",")} for value in (ignored, fatal))
    if on & {"all", "xids"}:
        return True
    if off & {"all", "xids"}:
        return False
    return xid in map(integer, on) or not (xid in APPLICATION_XIDS or xid in map(integer, off))


@dataclass(frozen=True)
class XidMemory:
    """How far the log of one boot was read, and what it held."""

    boot: str | None = None
    sequence: int = -1
    held: dict[str, int] = field(default_factory=dict)


class XidLog:
    """Fatal XIDs by PCI address. The log is read from its start, so a restart hides nothing."""

    def __init__(self, host: Host, ignored: str, fatal: str, remembered: XidMemory) -> None:
        self._host = host
        self._lists = ignored, fatal
        self._boot = host.boot_id()
        remembered = remembered if remembered.boot == self._boot else XidMemory()
        self._sequence = remembered.sequence
        self.held = {address: xid for address, xid in remembered.held.items() if self._fatal(xid)}
        self._descriptor: int | None = None
        self.error: str | None = None

    def _fatal(self, xid: int) -> bool:
        return is_fatal(xid, *self._lists)

    def facts(self) -> dict[str, Any]:
        return {"boot": self._boot, "sequence": self._sequence, "held": self.held}

    def read(self) -> None:
        chunks = []
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._host.hardware_path("/dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
            self.error = None
            for _ in range(100_000):
                try:
                    if not (chunk := os.read(self._descriptor, 1 << 16)):
                        break
                    if b"NVRM" in chunk:
                        chunks.append(chunk)
                except BrokenPipeError:
                    continue  # the ring overtook us; the next read starts at its oldest record
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = f"/dev/kmsg cannot be read ({error.strerror}), so XID errors go unnoticed; run privileged"
        for line in b"".join(chunks).decode(errors="replace").splitlines():
            self.take(line)

    def take(self, line: str) -> None:
        record = _RECORD.match(line)
        if not record or int(record[1]) <= self._sequence:
            return
        self._sequence = int(record[1])
        if record[2].startswith("NVRM: loading NVIDIA"):
            self.held.clear()  # loading the driver resets every card
        elif (xid := _XID.match(record[2])) and self._fatal(int(xid[2])):
            self.held.setdefault(pci_address(xid[1] + ".0"), int(xid[2]))
