"""Parsers for the output of `nvidia-smi`, MIG commands aside."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from hami_plugin.errors import CommandError, NotFound, ParseError
from hami_plugin.host.system import pci_address
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.text import excerpt, integer

UUID = re.compile(r"GPU-[0-9A-Za-z-]{1,50}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # a Jetson has no prefix
LOST = Fault("the driver has lost it; reseat or reset the card, or reboot", Remedy.REBOOT)
NEEDS_RESET = Fault("the driver asks for a reset", Remedy.RESET)
_PLACEHOLDER_FAULTS = {"[GPU is lost]": LOST, "[GPU requires reset]": NEEDS_RESET}
_LOST_LINE = re.compile(
    r"Unable to determine the device handle for GPU ?(?:[0-9]{1,3}: )?"
    r"([0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-9A-F])",
    re.IGNORECASE,
)
_LISTED_GPU = re.compile(rf"GPU ([0-9]{{1,4}}): (.{{1,100}}) \(UUID: ({UUID.pattern})\)")
_LISTED_MIG = re.compile(r"MIG ([\w.+-]{1,30}) +Device +([0-9]{1,3}): \(UUID: (MIG-[0-9A-Za-z/-]{1,59})\)", re.ASCII)


class Table(NamedTuple):
    """The answer to a CSV query."""

    rows: list[dict[str, str | None]]  # None where the driver has no value
    lost: list[str]  # PCI addresses
    flagged: dict[int, Fault]  # by row position: a fault that shows only as a placeholder in some cells


class MigDevice(NamedTuple):
    """An instance as `-L` lists it."""

    position: int
    profile: str
    uuid: str


class ListedGpu(NamedTuple):
    """A card as `-L` lists it."""

    number: int
    name: str
    uuid: str
    mig_devices: list[MigDevice]


class MigDetail(NamedTuple):
    """What only the XML says of an instance."""

    gpu_instance: int | None
    compute_instance: int | None
    memory_mib: int | None


class Detail(NamedTuple):
    """What only the XML says of a card."""

    minor: int | None
    mig_devices: dict[int | None, MigDetail]  # by position
    traits: Mapping[str, str] = {}


def raise_known_failure(text: str) -> None:
    if "No devices were found" in text:
        raise NotFound("nvidia-smi finds no devices")
    if "Driver/library version mismatch" in text:
        raise CommandError("nvidia-smi's library does not match the loaded driver; reload the driver or reboot")
    if "couldn't communicate with the NVIDIA driver" in text:
        raise CommandError("nvidia-smi cannot reach the NVIDIA driver, which is not loaded")


def rejected_field(text: str) -> str | None:
    match = re.search(r'Field "([\w.]{1,80})" is not a valid field', text)
    return match[1] if match else None


def amount(cell: str | None) -> int | None:
    """Parses a whole number, with or without its unit."""
    number = integer((cell or "").strip().partition(" ")[0])
    return number if number is not None and number >= 0 else None


def parse_table(text: str, fields: Sequence[str]) -> Table:
    """Parses CSV with or without a header and units. The driver reports a lost GPU on a line among the rows."""
    raise_known_failure(text)
    table = Table([], [], {})
    for line in filter(str.strip, text.splitlines()):
        cells = [cell.strip() for cell in line.split(",")]
        if lost := _LOST_LINE.search(line):
            table.lost.append(pci_address(lost[1]))
        elif cells[0].partition(" [")[0] == fields[0] or line.startswith("WARNING"):
            continue
        elif len(cells) != len(fields):
            raise ParseError(f"nvidia-smi printed {excerpt(line)} where {len(fields)} values were expected")
        else:
            for placeholder in _PLACEHOLDER_FAULTS.keys() & cells:
                table.flagged[len(table.rows)] = _PLACEHOLDER_FAULTS[placeholder]
            values = (None if cell in ("", "N/A") or cell.startswith("[") else cell for cell in cells)
            table.rows.append(dict(zip(fields, values, strict=True)))
    if not table.rows and not table.lost:
        raise ParseError("nvidia-smi printed no GPUs")
    return table


def parse_list(text: str) -> list[ListedGpu]:
    """Parses `nvidia-smi -L`."""
    gpus: list[ListedGpu] = []
    for line in map(str.strip, text.splitlines()):
        if gpu := _LISTED_GPU.fullmatch(line):
            gpus.append(ListedGpu(int(gpu[1]), gpu[2], gpu[3], []))
        elif gpus and (mig := _LISTED_MIG.fullmatch(line)):
            gpus[-1].mig_devices.append(MigDevice(int(mig[2]), mig[1], mig[3]))
    if not gpus:
        raise ParseError(f"`nvidia-smi -L` listed no GPUs: {excerpt(text)}")
    return gpus


def parse_xml(text: str) -> ElementTree.Element:
    """Returns the root of `nvidia-smi -q -x`. Raises ParseError."""
    try:
        if "<!ENTITY" in text:
            raise ValueError("it declares entities")
        return ElementTree.fromstring(text.strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ParseError(f"`nvidia-smi -q -x` printed no usable XML ({error}): {excerpt(text)}") from None


def parse_details(text: str) -> dict[str, Detail]:
    """Parses `nvidia-smi -q -x`, by GPU UUID. No other query has minor numbers."""
    root = parse_xml(text)
    return {
        (gpu.findtext("uuid") or "").strip(): Detail(
            amount(gpu.findtext("minor_number")),
            {
                amount(mig.findtext("index")): MigDetail(
                    amount(mig.findtext("gpu_instance_id")),
                    amount(mig.findtext("compute_instance_id")),
                    amount(mig.findtext("fb_memory_usage/total")),
                )
                for mig in gpu.iterfind("mig_devices/mig_device")
            },
            {
                "brand": (gpu.findtext("product_brand") or "").strip(),
                "architecture": (gpu.findtext("product_architecture") or "").strip(),
                "cuda_version": (root.findtext("cuda_version") or "").strip(),
            },
        )
        for gpu in root.iterfind("gpu")
    }
