"""Parses the JSON of `amd-smi`, whose layout changes between releases. Pure functions."""

import re
from typing import Any, NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.host.system import Tool, pci_address
from hami_plugin.model.devices import MIB, Usage
from hami_plugin.model.pods import Json
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.text import excerpt, load_json, printable

TOOL = Tool("amd-smi", homes=("/opt/rocm/bin",))
LIST = ("list", "--json")
STATIC = ("static", "--asic", "--bus", "--vram", "--json")
METRIC = ("metric", "--usage", "--mem-usage", "--ecc", "--json")
PROCESS = ("process", "--json")
_BYTES = {"B": 1, "KB": 1 << 10, "MB": MIB, "GB": 1 << 30}  # its units are powers of two


class Listed(NamedTuple):
    """One GPU of `amd-smi list`. Releases before 6.3 give no KFD id."""

    bus: str | None
    uuid: str | None
    kfd_id: int | None


class Static(NamedTuple):
    """One GPU of `amd-smi static`."""

    name: str | None
    bus: str | None
    compute_units: int | None
    memory_mib: int | None


class Metric(NamedTuple):
    """One GPU of `amd-smi metric`."""

    usage: Usage
    memory_busy_percent: int | None
    uncorrectable: int | None


def _by_gpu(text: str, command: str) -> dict[int, Json]:
    """Returns each GPU's object by its number. ROCm 7 wraps the array, and new releases also list network cards."""
    data = load_json(text, f"the output of `amd-smi {command}`")
    items = data.get("gpu_data") if isinstance(data, dict) else data
    if not isinstance(items, list):
        raise ParseError(f"`amd-smi {command}` printed no list of GPUs: {excerpt(text)}")
    return {item["gpu"]: item for item in items if isinstance(item, dict) and type(item.get("gpu")) is int}


def _at(value: Any, *keys: str) -> Any:
    """Returns a nested value, or None. A whole section can be the string N/A."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str | None:
    return printable(value.strip(), 80) if isinstance(value, str) and value.strip() not in ("", "N/A") else None


def _figure(value: Any) -> tuple[int | None, str]:
    """Returns a figure and its unit. From ROCm 6.1 on it is an object, and before that a number or a string."""
    written = f"{value.get('value')} {value.get('unit', '')}" if isinstance(value, dict) else str(value)
    match = re.fullmatch(r"([0-9]{1,18})(?:\.[0-9]+)? ?([A-Z%]*)", written)
    return (int(match[1]), match[2]) if match else (None, "")


def _bytes(value: Any, usual_unit: str) -> int | None:
    amount, unit = _figure(value)
    scale = _BYTES.get(unit or usual_unit)
    return None if amount is None or scale is None else amount * scale


def _mib(value: Any) -> int | None:
    amount = _bytes(value, "MB")
    return amount and amount // MIB


def _percent(value: Any) -> int | None:
    amount, _ = _figure(value)
    return amount if amount is not None and amount <= 100 else None  # 65535 stands for unknown


def _bus(value: Any) -> str | None:
    return pci_address(address) if (address := _text(value)) else None


def parse_list(text: str) -> dict[int, Listed]:
    return {
        number: Listed(bus=_bus(item.get("bdf")), uuid=_text(item.get("uuid")), kfd_id=_figure(item.get("kfd_id"))[0])
        for number, item in _by_gpu(text, "list").items()
    }


def parse_static(text: str) -> dict[int, Static]:
    found = {}
    for number, item in _by_gpu(text, "static").items():
        name = _text(_at(item, "asic", "market_name"))
        found[number] = Static(
            name=None if name and name.startswith("0x") else name,  # it prints the device id of a model it lacks
            bus=_bus(_at(item, "bus", "bdf")),
            compute_units=_figure(_at(item, "asic", "num_compute_units"))[0],
            memory_mib=_mib(_at(item, "vram", "size")),
        )
    return found


def parse_metric(text: str) -> dict[int, Metric]:
    return {
        number: Metric(
            usage=Usage(_mib(_at(item, "mem_usage", "used_vram")), _percent(_at(item, "usage", "gfx_activity"))),
            memory_busy_percent=_percent(_at(item, "usage", "umc_activity")),
            uncorrectable=_figure(_at(item, "ecc", "total_uncorrectable_count"))[0],
        )
        for number, item in _by_gpu(text, "metric").items()
    }


def parse_processes(text: str) -> dict[int, list[DeviceProcess]]:
    """Returns each GPU's processes. Where none runs, amd-smi prints a sentence in place of a process."""
    found: dict[int, list[DeviceProcess]] = {}
    for number, item in _by_gpu(text, "process").items():
        if not isinstance(entries := item.get("process_list"), list):
            continue
        found[number] = []
        for process in (_at(entry, "process_info") for entry in entries):
            if pid := _figure(_at(process, "pid"))[0]:
                memory = _at(process, "memory_usage", "vram_mem") or _at(process, "mem_usage")
                found[number].append(DeviceProcess(pid, _bytes(memory, "B")))
    return found
