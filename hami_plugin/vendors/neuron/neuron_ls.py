"""Reads the device list from `neuron-ls`, or from sysfs where it is not installed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hami_plugin.errors import CommandError, NotFound, ParseError
from hami_plugin.host.processes import Answer
from hami_plugin.host.system import Host, Tool
from hami_plugin.text import excerpt, integer, load_json

TOOL = Tool("neuron-ls", homes=("/opt/aws/neuron/bin",))
JSON_FLAGS = (("--json-output",), ("--output-format", "json"))
SYSFS = "/sys/devices/virtual/neuron_device"
_CORES_PER_CHIP = "/sys/class/neuron_device/platform/num_cores_per_chip"
_LOGICAL_CONFIG_FILE = "/opt/aws/neuron/logical_nc_config"
_LARGEST = 4096  # no index or core count comes near it


@dataclass
class Entry:
    """One device, as it is stored in the state directory."""

    index: int
    cores: int  # logical
    memory_mib: int | None = None
    bus_id: str | None = None
    numa_node: int | None = None
    connected_to: list[int] | None = None
    core_ids: list[int] | None = None
    logical_config: int | None = None
    model: str | None = None


def _number(value: object) -> int | None:
    number = integer(str(value)) if isinstance(value, int | str) else None
    return number if number is not None and number >= 0 else None


def _numbers(value: object) -> list[int] | None:
    return [number for number in map(_number, value) if number is not None] if isinstance(value, list) else None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and re.fullmatch(r"[\w.:-]{1,40}", value, re.ASCII) else None


def device_items(text: str) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns each device's object and the keys that they share. The JSON is a list, or an object that holds one."""
    document = load_json(text, "the output of neuron-ls")
    shared: dict[str, Any] = {}
    if isinstance(document, dict):
        info = document.get("instance_info")
        shared = document | (info if isinstance(info, dict) else {})
        document = document.get("devices", document.get("neuron_devices"))
    if not isinstance(document, list) or not all(isinstance(item, dict) for item in document):
        raise ParseError(f"neuron-ls printed no list of devices: {excerpt(text)}")
    return document, shared


def parse_listing(text: str) -> list[Entry]:
    """Parses the devices in the JSON of neuron-ls."""
    items, shared = device_items(text)
    entries = []
    for item in items:
        item.pop("neuron_processes", None)  # an error quotes the item, and must show no command line
        index = _number(item.get("neuron_device"))
        cores = _number(item.get("nc_count"))
        if index is None or cores is None or max(index, cores) > _LARGEST:
            raise ParseError(f"neuron-ls printed a device without a usable neuron_device or nc_count: {excerpt(item)}")
        entries.append(
            Entry(
                index=index,
                cores=cores,
                memory_mib=(_number(item.get("memory_size")) or 0) >> 20 or None,
                bus_id=_text(item.get("bdf")),
                numa_node=_number(item.get("numa_node")),
                connected_to=_numbers(item.get("connected_to")) or [],
                core_ids=_numbers(item.get("neuroncore_ids")),
                logical_config=_number((shared | item).get("logical_neuroncore_config")),
                model=_text((shared | item).get("instance_type")),
            )
        )
    if not entries:
        raise NotFound("neuron-ls lists no devices")
    return sorted(entries, key=lambda entry: entry.index)


def failure_of(answer: Answer) -> CommandError:
    if "failed to discover neuron devices" in answer.stderr.lower():
        return NotFound("neuron-ls could not discover any device")
    return CommandError(f"neuron-ls failed: {answer.describe()}")


def read_sysfs(host: Host) -> list[Entry]:
    """Lists the devices in sysfs. It counts physical cores, which the node's config joins on devices with eight."""
    setting = re.search(r"NEURON_LOGICAL_NC_CONFIG=([1-9])", host.read(_LOGICAL_CONFIG_FILE) or "")
    entries = []
    for name in host.list(SYSFS):
        if not (match := re.fullmatch(r"neuron([0-9]{1,3})", name)):
            continue
        physical = _number(host.read(f"{SYSFS}/{name}/core_count") or host.read(_CORES_PER_CHIP))
        if physical is None or physical > _LARGEST:
            raise ParseError(f"{SYSFS}/{name}/core_count cannot be read; only root may read it")
        config = (int(setting[1]) if setting else 2) if physical >= 8 else None
        if physical % (config or 1):
            raise ParseError(f"the {physical} cores of {name} do not divide by {config}, set in {_LOGICAL_CONFIG_FILE}")
        linked = host.read(f"{SYSFS}/{name}/info/connected_devices") or host.read(f"{SYSFS}/{name}/connected_devices")
        peers = _numbers((linked or "").split(","))
        entries.append(Entry(int(match[1]), physical // (config or 1), connected_to=peers, logical_config=config))
    return sorted(entries, key=lambda entry: entry.index)


def memory_in_use(host: Host, entry: Entry, logical_cores: Iterable[int]) -> int | None:
    """Returns the bytes that these cores use, or None if a counter cannot be read."""
    width = entry.logical_config or 1
    physical = [core * width + part for core in logical_cores for part in range(width)]
    files = (f"{SYSFS}/neuron{entry.index}/neuron_core{core}/stats/memory_usage/device_mem/total" for core in physical)
    amounts = [amount for file in files if (amount := _number(host.read(file))) is not None]
    return sum(amounts) if len(amounts) == len(physical) else None
