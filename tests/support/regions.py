"""Regions as the limiters lay them out, with offsets that are written down apart from the reader's."""

import struct
import time

# size, UUIDs, slots, slot size, tail; in a slot: memory, its stride, utilisation, its stride, status
OFFSETS = {
    "A": (1197897, 56, 1848, 1168, 1197880, 8, 40, 776, 24, 1160),
    "B": (2008953, 64, 1856, 1960, 2008896, 8, 64, 1160, 48, 1928),
    "C": (2008985, 96, 1888, 1960, 2008928, 16, 64, 1168, 48, 1936),
}
MIB = 1 << 20


class Region:
    """Each process is (status, MiB on each card, SM percent)."""

    def __init__(self, folder, cards, processes=((1, [100], 0),), layout="B", idle=0):
        self.path, self.layout = folder / "x.cache", layout
        size, uuids, slots, slot_size, self.tail, memory, stride, busy, busy_stride, status = OFFSETS[layout]
        with self.path.open("wb") as file:
            file.truncate(size)
        self.put(0, "<i", 19920718)
        self.put(uuids - 8, "<Q", len(cards))
        for position, card in enumerate(cards):
            self.put(uuids + 96 * position, "96s", card.encode())
        for number, (state, amounts, percent) in enumerate(processes):
            slot = slots + number * slot_size
            self.put(slot, "<2i", number + 1, number + 40001)
            self.put(slot + status, "<i", state)
            for position, mib in enumerate(amounts):
                self.put(slot + memory + position * stride, "<5Q", MIB, 0, (mib - 1) * MIB, 0, mib * MIB)
                self.put(slot + busy + position * busy_stride + 16, "<Q", percent)
        self.put(self.tail, "<4i", len(processes), 1, 0, 1)
        self.launch(idle)

    def put(self, offset, form, *values):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(struct.pack(form, *values))

    def launch(self, seconds_ago=0):
        if self.layout != "A":
            self.put(self.tail + 16, "<Q", int(time.time()) - seconds_ago)
        elif not seconds_ago:
            self.put(self.tail + 8, "<i", 2)

    def steer(self, switch, recent_kernel):
        self.put(self.tail + 4, "<2i", switch, recent_kernel)

    @property
    def state(self):
        with self.path.open("rb") as file:
            file.seek(self.tail + 4)
            switch, recent_kernel = struct.unpack("<2i", file.read(8))
        return "paused" if recent_kernel < 0 else "throttled" if switch else "free"
