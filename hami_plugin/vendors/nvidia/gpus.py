"""What is known about each GPU, and the queries that find it out."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host import Tool, pci_address
from hami_plugin.model import Usage
from hami_plugin.text import excerpt
from hami_plugin.vendors.base import Vendor
from hami_plugin.vendors.matrix import parse_matrix
from hami_plugin.vendors.nvidia import flags, nvidia_smi
from hami_plugin.vendors.nvidia.nvidia_smi import Table, amount
from hami_plugin.vendors.nvidia.xids import XidLog

ESSENTIAL_FIELDS = ("index", "uuid", "name", "memory.total", "pci.bus_id")
_ECC, _REMAP = "ecc.errors.uncorrected.volatile.total", "remapped_rows.failure"
_RESET, _RECOVERY, _MIG = "reset_status.reset_required", "gpu_recovery_action", "mig.mode.current"
_OPTIONAL = ("memory.used", "utilization.gpu", _ECC, _MIG, _RESET, _RECOVERY, _REMAP)
_CSV = "--format=csv,noheader,nounits"
_PROC = "/proc/driver/nvidia/gpus"
_DRIVER_CONTAINER = "/run/nvidia/driver"


@dataclass
class Gpu:
    uuid: str
    index: int
    name: str = "NVIDIA GPU"
    memory_mib: int | None = None
    bus_id: str | None = None
    numa_node: int | None = None
    minor: int | None = None
    mig_enabled: bool = False
    links: dict[str, str] = field(default_factory=dict)  # by the peer's UUID
    reset_due: bool = False  # it showed a state that only a reset ends

    @property
    def address(self) -> str:
        return pci_address(self.bus_id or "")


def reset_fault(row: Mapping[str, str | None]) -> str | None:
    """Faults that last until the card is reset."""
    if amount(row.get(_ECC)):
        return "it has uncorrected ECC errors; reset it"
    if row.get(_RESET) == "Yes":
        return "the driver asks for a reset"
    if re.search("reset|reboot", row.get(_RECOVERY) or "", re.IGNORECASE):
        return f"the driver asks for the recovery action {excerpt(row[_RECOVERY])}"
    return None


class Gpus:
    def __init__(self, vendor: Vendor, facts: Mapping[str, Any]) -> None:
        self._vendor, self._host = vendor, vendor.host
        root = vendor.flags[flags.DRIVER_ROOT]
        self.tool = Tool("nvidia-smi", homes=("/usr/local/nvidia/bin",), roots=(root, _DRIVER_CONTAINER))
        self.by_uuid = {fields["uuid"]: Gpu(**fields) for fields in facts.get("gpus", [])}
        lists = vendor.flags[flags.IGNORED_XIDS], vendor.flags[flags.FATAL_XIDS]
        self.xids = XidLog(self._host, *lists, facts.get("xids", {}))
        self.usage: dict[str, Usage] = {}
        self.unidentified: list[str] = []  # lost before we ever saw them
        self._fields = [*ESSENTIAL_FIELDS, *_OPTIONAL]
        self._remap_query = True
        self._remap_failed: set[str | None] = set()
        self._listed: set[str] = set()

    def facts(self) -> dict[str, Any]:
        return {"gpus": [vars(gpu) for gpu in self.in_order()], "xids": self.xids.facts()}

    def in_order(self) -> list[Gpu]:
        return sorted(self.by_uuid.values(), key=lambda gpu: (gpu.index, gpu.uuid))

    def forget(self, uuid: str) -> None:
        self.by_uuid.pop(uuid, None)
        self._listed.discard(uuid)

    async def probe(self) -> Mapping[str, str | None]:
        table = await self._query()
        if not table.rows:
            # Some drivers give up at the first lost card, so the others are asked for by name.
            known = {address: address for address in self._host.list(_PROC)}
            known |= {gpu.address: gpu.uuid for gpu in self.by_uuid.values()}
            while not table.rows and (others := [known[each] for each in sorted(known.keys() - set(table.lost))]):
                rest = await self._query("-i", ",".join(others))
                if not rest.rows and set(rest.lost) <= set(table.lost):
                    break
                table = rest._replace(lost=table.lost + rest.lost)
        faults: dict[str, str | None] = {}
        for position, row in enumerate(table.rows):
            if gpu := self._update(row):
                faults[gpu.uuid] = table.flagged.get(position) or reset_fault(row)
        if table.rows and not faults:
            raise ParseError(f"nvidia-smi printed no GPU with an index and a UUID: {excerpt(table.rows[0])}")
        arrived, self._listed = set(faults) - self._listed, set(faults)
        self.unidentified = sorted(set(table.lost) - {gpu.address for gpu in self.by_uuid.values()})
        self._vendor.settling, remapping = bool(arrived), self._read_remapping(table)
        await (asyncio.gather(remapping, self._read_fixed_facts(arrived)) if arrived else remapping)
        self.xids.read()
        return {uuid: self._fault(gpu, faults.get(uuid, nvidia_smi.LOST)) for uuid, gpu in self.by_uuid.items()}

    def _fault(self, gpu: Gpu, fault: str | None) -> str | None:
        if gpu.reset_due and not fault:
            self.xids.held.pop(gpu.address, None)
        gpu.reset_due = bool(fault)
        if gpu.uuid in self._remap_failed:
            return fault or "row remapping has failed; replace the card"
        if not fault and (xid := self.xids.held.get(gpu.address)):
            return f"the kernel logged XID {xid}; reset the card, then run `hami-plugin clear-fault {gpu.uuid}`"
        return fault

    async def _query(self, *selection: str) -> Table:
        """One unknown field fails the whole query, so each that is rejected is dropped for good."""
        while True:
            answer = await self._host.run(self.tool, f"--query-gpu={','.join(self._fields)}", _CSV, *selection)
            rejected = nvidia_smi.rejected_field(answer.stdout + answer.stderr)
            if rejected not in _OPTIONAL or rejected not in self._fields:
                lost = [line for line in answer.stderr.splitlines() if "device handle" in line]
                return nvidia_smi.parse_table("\n".join([answer.stdout or answer.stderr, *lost]), self._fields)
            self._fields.remove(rejected)

    def _update(self, row: Mapping[str, str | None]) -> Gpu | None:
        uuid, index, bus_id = row["uuid"] or "", amount(row["index"]), row["pci.bus_id"]
        neighbours = [gpu for gpu in self.by_uuid.values() if bus_id and gpu.bus_id == bus_id]
        if not uuid and neighbours:
            uuid = neighbours[0].uuid  # a faulty card may withhold even this
        if index is None or not nvidia_smi.UUID.fullmatch(uuid):
            return None
        for replaced in neighbours:
            if replaced.uuid != uuid:
                self.forget(replaced.uuid)
        gpu = self.by_uuid.setdefault(uuid, Gpu(uuid, index))
        gpu.index, gpu.name, gpu.bus_id = index, row["name"] or gpu.name, bus_id or gpu.bus_id
        gpu.memory_mib = amount(row["memory.total"]) or gpu.memory_mib
        gpu.mig_enabled = row[_MIG] == "Enabled" if row.get(_MIG) else gpu.mig_enabled
        self.usage[uuid] = Usage(amount(row.get("memory.used")), amount(row.get("utilization.gpu")))
        return gpu

    async def _read_remapping(self, table: Table) -> None:
        rows, key = table.rows, "uuid"
        if _REMAP not in self._fields:
            if not self._remap_query:
                return
            try:
                answer = await self._host.run(self.tool, f"--query-remapped-rows=gpu_uuid,{_REMAP}", _CSV)
                self._remap_query = answer.status != 2  # the status of an option that this driver lacks
                rows, key = nvidia_smi.parse_table(answer.stdout, ("gpu_uuid", _REMAP)).rows, "gpu_uuid"
            except (CommandError, ParseError):
                return
        self._remap_failed = {row[key] for row in rows if row[_REMAP] == "Yes" or amount(row[_REMAP])}

    async def _read_fixed_facts(self, arrived: set[str]) -> None:
        for uuid in arrived:
            self.by_uuid[uuid].numa_node = self._host.numa_node(self.by_uuid[uuid].bus_id)
        queries = [self._vendor.read_detail("minors", "the GPUs' minor numbers are unknown", self._read_minors)]
        if len(self.by_uuid) > 1:
            queries.append(self._vendor.read_detail("topology", "links are not measured", self._read_topology))
        await asyncio.gather(*queries)

    async def _read_minors(self) -> None:
        """The driver's own files are instant, where the XML takes seconds on a large machine."""
        texts = {uuid: self._host.read(f"{_PROC}/{self.by_uuid[uuid].address}/information") for uuid in self._listed}
        found = {uuid: re.search(r"Device Minor:\s+([0-9]{1,4})", text or "") for uuid, text in texts.items()}
        for uuid, match in found.items():
            self.by_uuid[uuid].minor = int(match[1]) if match else self.by_uuid[uuid].minor
        if all(found.values()):
            return
        for uuid, detail in nvidia_smi.parse_details(await self._host.output(self.tool, "-q", "-x")).items():
            if uuid in self.by_uuid and detail.minor is not None:
                self.by_uuid[uuid].minor = detail.minor

    async def _read_topology(self) -> None:
        matrix = parse_matrix(await self._host.output(self.tool, "topo", "-m"), "GPU")
        by_index = {gpu.index: gpu for gpu in self.by_uuid.values() if gpu.uuid in self._listed}
        for index, gpu in by_index.items():
            row = matrix.get(index, {})
            gpu.links |= {peer.uuid: row[i] for i, peer in by_index.items() if i in row and peer is not gpu}
