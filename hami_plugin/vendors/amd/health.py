"""What the driver's error counters and its lines in the kernel log say of each card."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hami_plugin.host.kernel_log import Cursor, KernelLog
from hami_plugin.host.system import Host
from hami_plugin.model.devices import MIB, Usage
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.text import excerpt, integer
from hami_plugin.vendors.amd.cards import PCI, Card

_ADDRESS = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"
_FAILED = re.compile(
    rf"amdgpu {_ADDRESS}: .*?(GPU reset\([0-9]+\) failed|GPU reset end with ret = -[0-9]+|device lost from bus)"
)
_SUCCEEDED = re.compile(rf"amdgpu {_ADDRESS}: .*?GPU reset\([0-9]+\) succeeded")
_STARTED = re.compile(rf"Initialized amdgpu .*?for {_ADDRESS}")
_MARKS = (b"GPU reset", b"device lost from bus", b"Initialized amdgpu")
_RESETTING = "Query currently inaccessible"


class Reading(NamedTuple):
    """What a card's files in sysfs show at one moment."""

    usage: Usage = Usage()
    memory_busy_percent: int | None = None
    uncorrectable: int | None = None  # since the driver was loaded; None for a card that counts no errors
    is_resetting: bool = False


def read_card(host: Host, bus: str) -> Reading:
    folder = f"{PCI}/{bus}"
    names = [name for name in host.list(f"{folder}/ras") if name.endswith("_err_count") or name.startswith("aca_")]
    counters = "\n".join(host.read(f"{folder}/ras/{name}") or "" for name in names)
    counts = [int(count) for count in re.findall(r"^ue: ([0-9]{1,18})$", counters, re.MULTILINE)]
    used = integer(host.read(f"{folder}/mem_info_vram_used"))
    return Reading(
        usage=Usage(used and used // MIB, integer(host.read(f"{folder}/gpu_busy_percent"))),
        memory_busy_percent=integer(host.read(f"{folder}/mem_busy_percent")),
        uncorrectable=sum(counts) if counts and _RESETTING not in counters else None,
        is_resetting=_RESETTING in counters,
    )


@dataclass(frozen=True)
class ErrorMemory(Cursor):
    """The stored cursor, with what is known of this boot's errors. Every mapping is by PCI address."""

    logged: dict[str, str] = field(default_factory=dict)
    counted: dict[str, int] = field(default_factory=dict)
    cleared: dict[str, int] = field(default_factory=dict)  # the count at which the operator cleared the fault


class Errors:
    """Keeps each card's errors until the driver starts anew or the operator clears them.

    The driver resets a hung card by itself, so a reset is a fault only while it lasts or when it fails.
    """

    def __init__(self, host: Host, remembered: ErrorMemory) -> None:
        self.log = KernelLog(host, *_MARKS, stored=remembered)
        self._memory = remembered if self.log.same_boot else ErrorMemory()

    def facts(self) -> dict[str, Any]:
        return vars(self._memory) | self.log.cursor()

    def read_log(self) -> None:
        for message, is_new in self.log.read():
            if not is_new:
                continue
            if failed := _FAILED.search(message):
                self._memory.logged[failed[1]] = failed[2]
            elif succeeded := _SUCCEEDED.search(message):
                self._memory.logged.pop(succeeded[1], None)
            elif started := _STARTED.search(message):
                for by_address in (self._memory.logged, self._memory.counted, self._memory.cleared):
                    by_address.pop(started[1], None)

    def observe(self, card: Card, reading: Reading) -> None:
        """Takes in a card's count of errors. A count that cannot be read leaves the last one standing."""
        if reading.uncorrectable is None:
            return
        self._memory.counted[card.bus] = reading.uncorrectable
        if reading.uncorrectable < self._memory.cleared.get(card.bus, 0):
            del self._memory.cleared[card.bus]

    def clear(self, card: Card) -> None:
        self.read_log()
        self._memory.logged.pop(card.bus, None)
        self._memory.cleared[card.bus] = self._memory.counted.get(card.bus, 0)

    def logged_fault(self, card: Card) -> Fault | None:
        if not (line := self._memory.logged.get(card.bus)):
            return None
        return Fault(f"the kernel logged {excerpt(line)}; {_advice(card)}", Remedy.REBOOT)

    def counted_fault(self, card: Card, reading: Reading) -> Fault | None:
        count = self._memory.counted.get(card.bus)
        if count and count > self._memory.cleared.get(card.bus, 0):
            return Fault(f"its count of uncorrectable errors is {count}; {_advice(card)}", Remedy.REBOOT)
        if reading.is_resetting and count is not None:  # counters that could never be read say nothing
            return Fault("the driver is resetting it", Remedy.NONE, from_device=False)
        return None


def _advice(card: Card) -> str:
    return f"reboot the node, or run `hami-plugin clear-fault {card.id}` if the card works again"
