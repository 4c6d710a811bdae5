"""What is known about each chip, and the queries that find it out."""

import asyncio
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.errors import ParseError
from hami_plugin.model import Usage
from hami_plugin.text import excerpt
from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.base import Vendor


@dataclass
class Chip:
    card: int
    chip: int
    name: str
    bus_id: str | None = None
    memory_mib: int | None = None
    numa_node: int | None = None
    logic: int | None = None
    physical: int | None = None
    assumed: bool = False  # the physical id was taken to equal the logic id
    die_id: str | None = None
    early: bool = False  # last published under an id of the early form
    improvised: bool = False  # and that only because its die id could not be read
    links: dict[str, str] = field(default_factory=dict)  # by the peer's key

    @property
    def key(self) -> str:
        return f"{self.card}/{self.chip}"

    @property
    def address(self) -> tuple[str, ...]:
        return "-i", str(self.card), "-c", str(self.chip)


class Chips:
    def __init__(self, vendor: Vendor, remembered: list[dict[str, Any]]) -> None:
        self._vendor, self._host = vendor, vendor.host
        self.by_key = {chip.key: chip for chip in (Chip(**fields) for fields in remembered)}
        self.usage: dict[str, Usage] = {}
        self.templates: dict[str, list[str]] = {}  # what the driver supports, by chip name
        self._listed: set[str] = set()

    def facts(self) -> list[dict[str, Any]]:
        return [vars(chip) for chip in self.in_order()]

    def in_order(self) -> list[Chip]:
        by_logic = all(chip.logic is not None for chip in self.by_key.values())
        # A lost chip may leave its logic id to another, and then only the cards' order is stable.
        by_logic = by_logic and len({chip.logic for chip in self.by_key.values()}) == len(self.by_key)
        return sorted(self.by_key.values(), key=lambda c: (c.logic if by_logic else 0, c.card, c.chip))

    def forget(self, key: str) -> None:
        del self.by_key[key]
        self._listed.discard(key)
        self._vendor.drop_detail(f"board {key}")

    async def probe(self) -> Mapping[str, str | None]:
        answer = await self._host.run(npu_smi.TOOL, "info")
        rows = {f"{row.card}/{row.chip or 0}": row for row in npu_smi.parse_info(answer.stdout or answer.stderr)}
        for key, row in rows.items():
            self._update(key, row)
        self.usage = {key: Usage(row.used_mib, row.busy_percent) for key, row in rows.items()}
        arrived, self._listed = set(rows) - self._listed, set(rows)
        if arrived:
            self._vendor.settling = True
            await self._read_fixed_facts([self.by_key[key] for key in rows if key in arrived])
        self._assume_physical_ids()
        faults: dict[str, str | None] = dict.fromkeys(self.by_key, "npu-smi no longer lists it")
        for key, row in rows.items():
            ask = f"see `npu-smi info -t health {' '.join(self.by_key[key].address)}`"
            faults[key] = None if row.health == "OK" else f"npu-smi reports its health as {excerpt(row.health)}; {ask}"
        return faults

    def _update(self, key: str, row: npu_smi.Row) -> None:
        chip = self.by_key.setdefault(key, Chip(row.card, row.chip or 0, row.name))
        if row.name not in ("NA", "-"):
            chip.name = row.name
        chip.bus_id, chip.memory_mib = row.bus_id or chip.bus_id, row.memory_mib or chip.memory_mib
        self._take_ids(npu_smi.Mapped(chip.card, chip.chip, row.logic, row.physical, chip.name))

    def _take_ids(self, mapped: npu_smi.Mapped) -> None:
        if chip := self.by_key.get(f"{mapped.card}/{mapped.chip}"):
            chip.logic = chip.logic if mapped.logic is None else mapped.logic
            if mapped.physical is not None:
                chip.physical, chip.assumed = mapped.physical, False

    async def _read_fixed_facts(self, arrived: list[Chip]) -> None:
        detail, partial = self._vendor.read_detail, functools.partial
        queries = [detail("map", "logic ids are taken from the order of the listing", self._read_map)]
        for chip in arrived:
            chip.numa_node = self._host.numa_node(chip.bus_id)
            cost = f"the die id of chip {chip.key} could not be read"
            queries.append(detail(f"board {chip.key}", cost, partial(self._read_board, chip)))
        for chip in {chip.name: chip for chip in arrived}.values():
            queries.append(detail(f"templates {chip.name}", None, partial(self._read_templates, chip)))
        for number in self._device_files():
            queries.append(detail(f"remap {number}", None, partial(self._read_remap, number)))
        await asyncio.gather(*queries)
        if len(self.by_key) > 1:
            await detail("topology", "links between chips are not measured", self._read_topology)

    def _device_files(self) -> list[int]:
        matches = (re.fullmatch(r"davinci([0-9]{1,4})", name) for name in self._host.list("/dev"))
        return sorted(int(match[1]) for match in matches if match)

    async def _query(self, *arguments: str) -> str:
        return await self._host.output(npu_smi.TOOL, "info", *arguments)

    async def _read_map(self) -> None:
        for mapped in npu_smi.parse_map(await self._query("-m")):
            self._take_ids(mapped)

    async def _read_remap(self, number: int) -> None:
        self._take_ids(npu_smi.parse_remap(await self._query("-t", "phyid-remap", "-p", str(number))))

    async def _read_templates(self, chip: Chip) -> None:
        text = await self._query("-t", "template-info", "-i", str(chip.card))
        self.templates[chip.name] = list(npu_smi.parse_templates(text))

    async def _read_board(self, chip: Chip) -> None:
        die_id = npu_smi.parse_board(await self._query("-t", "board", *chip.address)).die_id
        if die_id is None:
            raise ParseError("`npu-smi info -t board` printed no die id")
        for twin in [other for other in self.by_key.values() if other is not chip and other.die_id == die_id]:
            if twin.key in self._listed and twin.key < chip.key:
                raise ParseError(f"it reads the same as that of chip {twin.key}")
            twin.die_id = None
            if twin.key not in self._listed:
                self.forget(twin.key)  # the same chip, under the card id it had before
        chip.die_id = die_id

    async def _read_topology(self) -> None:
        by_physical, matrix = npu_smi.parse_topology(await self._query("-t", "topo"))
        labels = {key: chip.physical if by_physical else chip.card for key, chip in self.by_key.items()}
        for key, label in labels.items():
            if label is not None and (row := matrix.get(label)):
                links = {peer: row[other] for peer, other in labels.items() if other in row and other != label}
                self.by_key[key].links |= links

    def _assume_physical_ids(self) -> None:
        listed = [chip for chip in self.in_order() if chip.key in self._listed]
        if all(chip.physical is not None for chip in listed):
            return
        logic_ids = [position if chip.logic is None else chip.logic for position, chip in enumerate(listed)]
        pairs = list(zip(listed, logic_ids, strict=True))
        if sorted(logic_ids) == self._device_files() and all(chip.physical in (None, n) for chip, n in pairs):
            for chip, logic in pairs:
                if chip.physical is None:
                    chip.physical, chip.assumed = logic, True
