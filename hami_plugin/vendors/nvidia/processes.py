"""Lists the processes on the GPUs with one call of `nvidia-smi`.

A process chooses its own name, line breaks included. The plain `nvidia-smi` and `-q` print that name among the figures,
where it could pass for another process's row, so neither is used.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence

from hami_plugin import clock
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host.system import Host
from hami_plugin.model.devices import MIB
from hami_plugin.model.processes import DeviceProcess, ProcessListing
from hami_plugin.text import excerpt
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import Gpus
from hami_plugin.vendors.nvidia.mig_devices import MigDevice
from hami_plugin.vendors.nvidia.nvidia_smi import amount, parse_xml

log = logging.getLogger(__name__)
_RETRY_SECONDS = 3600  # until a fuller listing that failed is tried again
_PMON_CELL = re.compile(r"[0-9]{1,9}|-")
InstanceKey = tuple[str, int | None, int | None]  # a card's UUID, a GPU instance and a compute instance


def _bytes(cell: str | None) -> int | None:
    mib = amount(cell)
    return None if mib is None else mib * MIB


def parse_pmon(text: str) -> dict[int, list[DeviceProcess]]:
    """Parses `nvidia-smi pmon`, by card index. Its columns vary by release, and an idle card has a row of dashes."""
    header = next((line.split()[1:] for line in text.splitlines() if line.startswith("# gpu")), [])
    if header[:3] != ["gpu", "pid", "type"] or header[-1] != "command":
        raise ParseError("`nvidia-smi pmon` printed no table of processes")
    columns = header[:-1]
    found: dict[int, list[DeviceProcess]] = {}
    for cells in map(str.split, text.splitlines()):
        row = dict(zip(columns, cells, strict=False))
        kind = row.pop("type", "")
        index = amount(row.get("gpu"))
        if index is None or len(cells) < len(columns) or not all(map(_PMON_CELL.fullmatch, row.values())):
            continue  # a heading, or the rest of a process's name
        processes = found.setdefault(index, [])
        if (pid := amount(row["pid"])) is not None:
            processes.append(DeviceProcess(pid, _bytes(row.get("fb")), amount(row.get("sm")), only_draws=kind == "G"))
    return found


def parse_compute_apps(text: str) -> dict[str, list[DeviceProcess] | None]:
    """Parses `--query-compute-apps` with its header, by UUID. A card that withholds a PID has None."""
    header, *lines = [line for line in text.splitlines() if line.strip() and not line.startswith("WARNING")] or [""]
    columns = [name.strip().partition(" ")[0] for name in header.split(",")]
    if not {"gpu_uuid", "pid", "used_gpu_memory"}.issubset(columns):
        raise ParseError(f"`nvidia-smi --query-compute-apps` printed no table: {excerpt(header)}")
    found: dict[str, list[DeviceProcess] | None] = {}
    for line in lines:
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) != len(columns):
            raise ParseError(f"`nvidia-smi --query-compute-apps` printed {excerpt(line)} in place of a process")
        row = dict(zip(columns, cells, strict=True))
        processes = found.setdefault(row["gpu_uuid"], [])
        if (pid := amount(row["pid"])) is None:
            found[row["gpu_uuid"]] = None
        elif processes is not None:
            processes.append(DeviceProcess(pid, _bytes(row["used_gpu_memory"])))
    return found


def parse_xml_processes(text: str, instances: Mapping[InstanceKey, str]) -> dict[str, list[DeviceProcess]]:
    """Parses the processes of `nvidia-smi -q -x`, by UUID. A card that withholds any of them is left out."""
    found = {}
    for gpu in parse_xml(text).iterfind("gpu"):
        uuid = (gpu.findtext("uuid") or "").strip()
        entries = gpu.findall("processes/process_info")
        processes = [
            DeviceProcess(
                pid=pid,
                memory_bytes=_bytes(entry.findtext("used_memory")),
                only_draws=entry.findtext("type") == "G",
                partition=instances.get(
                    (uuid, amount(entry.findtext("gpu_instance_id")), amount(entry.findtext("compute_instance_id"))), ""
                ),
            )
            for entry in entries
            if (pid := amount(entry.findtext("pid"))) is not None
        ]
        if len(processes) == len(entries) and gpu.findtext("processes", "N/A").strip() in ("", "None"):
            found[uuid] = processes
    return found


def with_idle_as_zero(processes: list[DeviceProcess], card_busy_percent: int | None) -> list[DeviceProcess]:
    """Reads pmon's dash as 0, unless the card is busy and no process has a figure: then the card cannot tell."""
    if card_busy_percent != 0 and all(process.busy_percent is None for process in processes):
        return processes
    return [process._replace(busy_percent=process.busy_percent or 0) for process in processes]


class ProcessLister:
    """Asks for the fullest listing that the node's cards allow, and for compute processes alone where that fails."""

    def __init__(self, host: Host, driver: Driver) -> None:
        self._host = host
        self._driver = driver
        self._failed_at = -math.inf

    async def list_all(self, gpus: Gpus, instances: Sequence[MigDevice], has_fault: bool) -> ProcessListing:
        """Lists the processes of the cards that the last probe found. Raises CommandError or ParseError."""
        if not self._host.sees_all_processes():
            raise CommandError("the driver hides processes from this PID namespace; run the daemon with hostPID")
        began = clock.now()
        uuids = list(gpus.rows)
        if not uuids:
            return ProcessListing(taken_at=began, by_device={})
        if began - self._failed_at >= _RETRY_SECONDS:
            # pmon names no MIG instance, and goes by indexes, which a faulty card may shift.
            needs_xml = has_fault or any(gpus.by_uuid[uuid].mig_enabled for uuid in uuids)
            try:
                found = await (self._from_xml(uuids, instances) if needs_xml else self._from_pmon(gpus))
                return ProcessListing(taken_at=began, by_device=found)
            except (CommandError, ParseError) as error:
                log.info("only compute processes are listed for the next hour, with no utilisation: %s", error)
                self._failed_at = began
        return ProcessListing(taken_at=began, by_device=await self._from_compute_apps(uuids))

    async def _ask(self, *arguments: str) -> str:
        """Returns a listing's text. A failure quotes none of it, since it holds the names of processes."""
        answer = await self._host.run(self._driver.tool, *arguments)
        if answer.status != 0:
            raise CommandError(f"`nvidia-smi {arguments[0]}` failed with exit status {answer.status}")
        return answer.stdout

    async def _from_pmon(self, gpus: Gpus) -> dict[str, list[DeviceProcess]]:
        by_index = parse_pmon(await self._ask("pmon", "-c", "1", "-s", "um"))
        found = {}
        for uuid in gpus.rows:
            processes = by_index.get(gpus.by_uuid[uuid].index)
            if processes is None:
                raise ParseError(f"`nvidia-smi pmon` leaves out {uuid}")
            if processes and all(process.memory_bytes is None for process in processes):
                raise ParseError(f"`nvidia-smi pmon` gives no memory for {uuid}")
            found[uuid] = with_idle_as_zero(processes, gpus.usage(uuid).busy_percent)
        return found

    async def _from_xml(self, uuids: Sequence[str], instances: Sequence[MigDevice]) -> dict[str, list[DeviceProcess]]:
        ids: dict[InstanceKey, str] = {(mig.gpu, mig.gpu_instance, mig.compute_instance): mig.uuid for mig in instances}
        return parse_xml_processes(await self._ask("-q", "-x", "-i", ",".join(uuids)), ids)

    async def _from_compute_apps(self, uuids: Sequence[str]) -> dict[str, list[DeviceProcess]]:
        query = "--query-compute-apps=gpu_uuid,pid,used_gpu_memory"
        found = parse_compute_apps(await self._ask(query, "--format=csv", "-i", ",".join(uuids)))
        return {uuid: processes for uuid in uuids if (processes := found.get(uuid, [])) is not None}
