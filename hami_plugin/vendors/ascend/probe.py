"""The queries that find out about the chips."""

import asyncio
import math
import re
from functools import partial

from hami_plugin import clock
from hami_plugin.errors import ParseError
from hami_plugin.host.system import Host
from hami_plugin.vendors.ascend import commands, npu_smi
from hami_plugin.vendors.ascend.chips import Answers, Chip, Chips
from hami_plugin.vendors.queries import OptionalQueries


class ChipProbe:
    """Reads the listing at each poll, and the fixed facts when a chip arrives."""

    def __init__(self, host: Host, queries: OptionalQueries) -> None:
        self._host = host
        self._queries = queries
        self._answers = Answers()
        self._info = -math.inf, ""
        self._die_owners: dict[str, str] = {}  # keys of listed chips, by die id

    async def run(self, known: Chips, reloaded: bool) -> Chips:
        found = known.after_listing(npu_smi.parse_info(await self._read_info()), reloaded)
        for key in known.rows.keys() - found.rows.keys():
            self._queries.drop(f"board {key}")
        if reloaded:
            self._answers = Answers()
        settled = set() if reloaded else {key for key, _ in found.places() & known.places()}
        self._die_owners = {die: key for die, key in self._die_owners.items() if key in settled}
        if arrived := [found.by_key[key] for key in found.rows if key not in settled]:
            await self._read_fixed_facts(arrived, several=len(found.by_key) > 1)
        answers, self._answers = self._answers, Answers()
        return found.after_answers(answers, self._device_files())

    async def _read_info(self) -> str:
        began = clock.now()
        answer = await self._host.run(npu_smi.TOOL, "info")
        self._info = began, answer.stdout
        return answer.stdout or answer.stderr

    async def info_since(self, since: float) -> tuple[float, str]:
        """Returns when `npu-smi info` was asked and what it printed. It asks only if its last answer is older."""
        if self._info[0] < since:
            await self._read_info()
        return self._info

    async def _read_fixed_facts(self, arrived: list[Chip], several: bool) -> None:
        ask = self._queries.ask
        self._answers.numa_nodes = {chip.key: self._host.numa_node(chip.bus_id) for chip in arrived}
        reads = [ask("map", "logic ids are taken from the order of the listing", self._read_map)]
        for chip in arrived:
            cost = f"the die id of chip {chip.key} could not be read"
            reads.append(ask(f"board {chip.key}", cost, partial(self._read_board, chip)))
        for chip in {chip.name: chip for chip in arrived}.values():
            reads.append(ask(f"templates {chip.name}", None, partial(self._read_templates, chip)))
        for number in self._device_files():
            reads.append(ask(f"remap {number}", None, partial(self._read_remap, number)))
        if several:
            reads.append(ask("topology", "links between chips are not measured", self._read_topology))
        await asyncio.gather(*reads)

    def _device_files(self) -> list[int]:
        matches = (re.fullmatch(r"davinci([0-9]{1,4})", name) for name in self._host.list("/dev"))
        return sorted(int(match[1]) for match in matches if match)

    async def _query(self, *arguments: str) -> str:
        return await self._host.output(npu_smi.TOOL, "info", *arguments)

    async def _read_map(self) -> None:
        mapped = npu_smi.parse_map(await self._query("-m"))
        self._answers.ids += mapped

    async def _read_remap(self, number: int) -> None:
        mapped = npu_smi.parse_remap(await self._query("-t", "phyid-remap", "-p", str(number)))
        self._answers.ids.append(mapped)

    async def _read_templates(self, chip: Chip) -> None:
        templates = npu_smi.parse_templates(await self._query("-t", "template-info", "-i", str(chip.card)))
        self._answers.templates[chip.name] = templates

    async def _read_board(self, chip: Chip) -> None:
        die_id = npu_smi.parse_board(await commands.query(self._host, chip, "board")).die_id
        if die_id is None:
            raise ParseError("`npu-smi info -t board` printed no die id")
        owner = self._die_owners[die_id] = min(self._die_owners.get(die_id, chip.key), chip.key)
        if owner != chip.key:
            raise ParseError(f"it reads the same as that of chip {owner}")
        self._answers.die_ids = {key: other for key, other in self._answers.die_ids.items() if other != die_id}
        self._answers.die_ids[chip.key] = die_id

    async def _read_topology(self) -> None:
        links = npu_smi.parse_topology(await self._query("-t", "topo"))
        self._answers.links = links
