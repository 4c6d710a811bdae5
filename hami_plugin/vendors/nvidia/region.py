"""The file that `libvgpu.so` shares among a container's processes. Everything in it is the tenant's own word."""

import os
import struct
from contextlib import AbstractContextManager
from typing import NamedTuple

from hami_plugin.vendors import tenant_files
from hami_plugin.vendors.tenant_files import TenantFile

MAGIC = struct.pack("<i", 19920718)
MOST_DEVICES = 16
_MOST_SLOTS = 1024
_UUID_SIZE = 96
_INT = struct.Struct("<i")
_MEMORY = struct.Struct("<5Q")
_PERCENT = struct.Struct("<16xQ")  # after the decoder's and the encoder's
MEMORY_PARTS = ("context", "module", "buffer", "offset")  # then comes their total


class Layout(NamedTuple):
    """The byte offsets in one build's region. Those from `memory` on are within a process's slot."""

    uuids: int
    slots: int
    slot_size: int
    has_kernel_time: bool
    memory: int
    memory_stride: int
    utilisation: int
    utilisation_stride: int
    status: int

    @property
    def tail(self) -> int:
        """Returns the offset of the slot count. The switch, `recent_kernel`, priority and last kernel time follow."""
        return self.slots + _MOST_SLOTS * self.slot_size


# By file size, since two layouts carry the same version number.
LAYOUTS = {
    1197897: Layout(56, 1848, 1168, False, 8, 40, 776, 24, 1160),  # HAMi 2.4.0
    2008953: Layout(64, 1856, 1960, True, 8, 64, 1160, 48, 1928),
    2008985: Layout(96, 1888, 1960, True, 16, 64, 1168, 48, 1936),  # HAMi 2.8.1
}


class Controls(NamedTuple):
    """The fields through which a monitor steers the library."""

    slot_count: int
    switch: int  # the library throttles only while this is not 0
    recent_kernel: int  # it holds every launch while this is negative
    last_kernel_time: int | None


class CardUse(NamedTuple):
    """The sum over a container's live processes on one card."""

    total: int
    parts: dict[str, int]
    busy_percent: int | None


def opened(folder: str, writable: bool = False) -> AbstractContextManager[TenantFile]:
    return tenant_files.open_in(folder, ".cache", LAYOUTS, os.O_RDWR if writable else os.O_RDONLY)


def controls(file: TenantFile) -> Controls:
    """Reads the control fields. Raises OSError, also for a file that the library has not finished making."""
    layout = LAYOUTS[file.size]
    if file.read(0, len(MAGIC)) != MAGIC:
        raise OSError("the region is not made yet")
    count, switch, recent = struct.unpack("<3i", file.read(layout.tail, 12))
    last = int.from_bytes(file.read(layout.tail + 16, 8), "little") if layout.has_kernel_time else None
    return Controls(min(max(count, 0), _MOST_SLOTS), switch, recent, last)


def set_switch(file: TenantFile, value: int) -> None:
    file.write(LAYOUTS[file.size].tail + 4, _INT.pack(value))


def set_recent_kernel(file: TenantFile, value: int) -> None:
    file.write(LAYOUTS[file.size].tail + 8, _INT.pack(value))


def card_uses(file: TenantFile, slot_count: int, wanted: set[str]) -> dict[str, CardUse]:
    """Returns the use by UUID, for those of the `wanted` cards that the region names."""
    layout = LAYOUTS[file.size]
    names = file.read(layout.uuids, MOST_DEVICES * _UUID_SIZE)
    slots = file.read(layout.slots, slot_count * layout.slot_size)
    live = [at for at in range(0, len(slots), layout.slot_size) if _INT.unpack_from(slots, at + layout.status)[0]]
    # The library measures no utilisation for a process whose PID on the host it could not find.
    measures = not live or any(_INT.unpack_from(slots, at + 4)[0] for at in live)
    uses = {}
    for uuid in wanted:
        position, misaligned = divmod(names.find(uuid.encode() + b"\0"), _UUID_SIZE)
        if misaligned:
            continue
        memory = [_MEMORY.unpack_from(slots, at + layout.memory + position * layout.memory_stride) for at in live]
        *parts, total = map(sum, zip((0,) * 5, *memory, strict=True))
        first = layout.utilisation + position * layout.utilisation_stride
        busy = min(100, sum(_PERCENT.unpack_from(slots, at + first)[0] for at in live))
        uses[uuid] = CardUse(total, dict(zip(MEMORY_PARTS, parts, strict=True)), busy if measures else None)
    return uses
