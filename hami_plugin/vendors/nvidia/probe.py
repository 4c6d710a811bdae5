"""The queries that find out about the GPUs."""

import asyncio
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host.system import Host
from hami_plugin.model.faults import Fault
from hami_plugin.vendors.matrix import parse_matrix
from hami_plugin.vendors.nvidia import nvidia_smi
from hami_plugin.vendors.nvidia.bus import PROC, Bus
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import (
    ESSENTIAL_FIELDS,
    OPTIONAL_FIELDS,
    REMAP,
    REMAP_PENDING,
    Gpu,
    Gpus,
    remapping_fault,
)
from hami_plugin.vendors.nvidia.nvidia_smi import Table
from hami_plugin.vendors.queries import OptionalQueries

_CSV = "--format=csv,noheader,nounits"


class GpuProbe:
    """Probes the GPUs, and learns which queries the driver supports. Optional answers are merged in at the end."""

    def __init__(self, host: Host, driver: Driver, queries: OptionalQueries) -> None:
        self._host = host
        self._driver = driver
        self._queries = queries
        self._fields = [*ESSENTIAL_FIELDS, *OPTIONAL_FIELDS]
        self._has_remap_query = True
        self._bus = Bus(host)
        self._selection: tuple[str, ...] = ()  # names the sound cards while a lost one fails any query of all
        self._numa_nodes: dict[str, int | None] = {}
        self._minors: dict[str, int] = {}
        self._links: dict[str, dict[str, str]] = {}

    async def run(self, known: Gpus, contained: Collection[str], reloaded: bool) -> Gpus:
        """Reads the cards' state, and their minor numbers and links whenever those may have changed."""
        table = await self._read_table(known)
        found = known.after(table, contained)
        if reloaded:
            self._minors = {}
            found = found.without_minors()
        reads = [self._read_fixed_facts(found)] if reloaded or found.places() - known.places() else []
        remapping, *_ = await asyncio.gather(self._read_remapping(table), *reads)
        named = {*found.unidentified, *(gpu.address for gpu in found.by_uuid.values())}
        return replace(
            found,
            by_uuid={uuid: self._completed(gpu) for uuid, gpu in found.by_uuid.items()},
            remapping=known.remapping if remapping is None else remapping,
            unlisted=self._bus.unlisted(named),
        )

    def _completed(self, gpu: Gpu) -> Gpu:
        return replace(
            gpu,
            numa_node=self._numa_nodes.get(gpu.uuid, gpu.numa_node),
            minor=self._minors.get(gpu.uuid, gpu.minor),
            links=gpu.links | self._links.get(gpu.uuid, {}),
        )

    async def _read_table(self, known: Gpus) -> Table:
        table = await self._query()
        if table.rows:
            self._selection = ()
            return table
        # Some drivers give up at the first lost card, so the others are asked for by name.
        names = {address: address for address in self._host.list(PROC)}
        names |= {gpu.address: gpu.uuid for gpu in known.by_uuid.values()}
        while not table.rows and (others := [names[address] for address in sorted(names.keys() - set(table.lost))]):
            rest = await self._query("-i", ",".join(others))
            if not rest.rows and set(rest.lost) <= set(table.lost):
                break
            table = rest._replace(lost=table.lost + rest.lost)
        if not table.rows:
            table = await self._read_listed(table)
        self._selection = ("-i", ",".join(str(row["uuid"] or row["index"]) for row in table.rows)) if table.rows else ()
        return table

    async def _read_listed(self, failed: Table) -> Table:
        """Asks for the cards that `-L` names, which goes on past a lost card although it exits with an error."""
        try:
            listed = nvidia_smi.parse_list((await self._host.run(self._driver.tool, "-L")).stdout)
        except ParseError:
            return failed
        rest = await self._query("-i", ",".join(gpu.uuid for gpu in listed))
        return rest._replace(lost=failed.lost + rest.lost)

    async def _query(self, *selection: str) -> Table:
        """Runs `--query-gpu`. One unknown field fails the whole query, so a rejected one is dropped for good."""
        while True:
            answer = await self._host.run(self._driver.tool, f"--query-gpu={','.join(self._fields)}", _CSV, *selection)
            rejected = nvidia_smi.rejected_field(answer.stdout + answer.stderr)
            if rejected not in OPTIONAL_FIELDS or rejected not in self._fields:
                lost = [line for line in answer.stderr.splitlines() if "device handle" in line]
                return nvidia_smi.parse_table("\n".join([answer.stdout or answer.stderr, *lost]), self._fields)
            self._fields.remove(rejected)

    async def _read_remapping(self, table: Table) -> dict[str | None, Fault | None] | None:
        """Returns each card's fault from row remapping, or None if the driver does not say."""
        if REMAP in self._fields:
            return {row["uuid"]: remapping_fault(row) for row in table.rows}
        if not self._has_remap_query:
            return None
        fields = "gpu_uuid", REMAP, REMAP_PENDING
        try:
            query = f"--query-remapped-rows={','.join(fields)}"
            answer = await self._host.run(self._driver.tool, query, _CSV, *self._selection)
            self._has_remap_query = answer.status != 2  # the status of an option that this driver lacks
            return {row["gpu_uuid"]: remapping_fault(row) for row in nvidia_smi.parse_table(answer.stdout, fields).rows}
        except (CommandError, ParseError):
            return None

    async def _read_fixed_facts(self, found: Gpus) -> None:
        listed = [found.by_uuid[uuid] for uuid in found.rows]
        self._numa_nodes = {gpu.uuid: self._host.numa_node(gpu.bus_id) for gpu in listed}
        minors = functools.partial(self._read_minors, listed)
        reads = [self._queries.ask("minors", "the GPUs' minor numbers are unknown", minors)]
        if len(found.by_uuid) > 1:
            links = functools.partial(self._read_links, listed)
            reads.append(self._queries.ask("topology", "the links between the GPUs are unknown", links))
        await asyncio.gather(*reads)

    async def _read_minors(self, listed: Sequence[Gpu]) -> None:
        """Reads minor numbers, from /proc where it can, since the XML takes seconds on a large machine."""
        texts = {gpu.uuid: self._host.read(f"{PROC}/{gpu.address}/information") or "" for gpu in listed}
        found = {uuid: re.search(r"Device Minor:\s+([0-9]{1,4})", text) for uuid, text in texts.items()}
        self._minors |= {uuid: int(match[1]) for uuid, match in found.items() if match}
        if not all(found.values()):
            details = nvidia_smi.parse_details(await self._host.output(self._driver.tool, "-q", "-x", *self._selection))
            self._minors |= {uuid: detail.minor for uuid, detail in details.items() if detail.minor is not None}

    async def _read_links(self, listed: Sequence[Gpu]) -> None:
        matrix = parse_matrix(await self._host.output(self._driver.tool, "topo", "-m"), "GPU")
        for gpu in listed:
            row = matrix.get(gpu.index, {})
            peers = [peer for peer in listed if peer.index in row and peer is not gpu]
            self._links[gpu.uuid] = {peer.uuid: row[peer.index] for peer in peers}
