"""Lists the processes on the chips, from the last table of `npu-smi info`."""

import asyncio
import contextlib
import re
from collections.abc import Mapping

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host.system import Host
from hami_plugin.model.devices import MIB
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.text import integer
from hami_plugin.vendors.ascend import commands
from hami_plugin.vendors.ascend.chips import Chip

_TABLE_LIMIT = 8  # the table stops at this many processes a chip, and does not say so
_PROC_MEM_LIMIT = 64
_PROC_MEM_ROW = re.compile(
    r"Process id: ?([0-9]{1,9})\s+Process name:.{0,300}?Process memory\(MB\): ?([0-9]{1,9})", re.S
)


def parse_table(text: str) -> dict[int, dict[int, list[DeviceProcess]]]:
    """Parses the process table of `npu-smi info`, by card and chip. A card that it does not mention is left out."""
    header = re.search(r"^(\|[^|\n]*\|) *Process id .*$", text, re.MULTILINE)
    if not header:
        raise ParseError("`npu-smi info` printed no table of processes")
    memory_from_right = 2 if "in container" in header[0] else 1  # a process's name can hold a `|`
    found: dict[int, dict[int, list[DeviceProcess]]] = {}
    for line in text[header.end() :].split("\n"):
        if idle := re.match(r"\| *No running processes found in NPU ([0-9]{1,9})", line):
            found.setdefault(int(idle[1]), {})
        row = re.match(r"(\| *([0-9]{1,9}) +(?:([0-9]{1,9}) +)?\|) *([0-9]{1,9}) +\|(.*)", line)
        # A name with a line break can start a row too, but is too short to fill the first column.
        if row and len(row[1]) == len(header[1]):
            cells = row[5].split("|")[1:-1]
            mib = integer(cells[-memory_from_right].strip()) if len(cells) >= memory_from_right else None
            process = DeviceProcess(int(row[4]), None if mib is None else mib * MIB)
            found.setdefault(int(row[2]), {}).setdefault(int(row[3] or 0), []).append(process)
    return found


def parse_proc_mem(text: str) -> list[DeviceProcess]:
    """Parses `npu-smi info -t proc-mem` for one chip."""
    processes = [DeviceProcess(int(pid), int(mib) * MIB) for pid, mib in _PROC_MEM_ROW.findall(text)]
    if not processes and "No process in device" not in text:
        raise ParseError("`npu-smi info -t proc-mem` printed no processes")
    return processes


async def list_all(host: Host, info: str, chips: Mapping[str, Chip]) -> dict[str, list[DeviceProcess]]:
    """Returns the processes of these chips, by their ids. Only a chip that fills the table costs a call."""
    table = parse_table(info)
    found = {device_id: table[chip.card].get(chip.chip, []) for device_id, chip in chips.items() if chip.card in table}

    async def list_in_full(device_id: str) -> None:
        del found[device_id]
        with contextlib.suppress(CommandError, ParseError):
            processes = parse_proc_mem(await commands.query(host, chips[device_id], "proc-mem"))
            if len(processes) < _PROC_MEM_LIMIT:
                found[device_id] = processes

    await asyncio.gather(*(list_in_full(name) for name, listed in found.items() if len(listed) >= _TABLE_LIMIT))
    return found
