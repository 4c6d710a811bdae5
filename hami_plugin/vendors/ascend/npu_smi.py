"""Parsers for the output of `npu-smi`."""

import re
from typing import NamedTuple

from hami_plugin.errors import CommandError, NotFound, ParseError
from hami_plugin.host.system import Tool
from hami_plugin.text import excerpt, integer
from hami_plugin.vendors.matrix import parse_matrix

_DRIVER = "/usr/local/Ascend/driver"
TOOL = Tool(
    "npu-smi",
    homes=(f"{_DRIVER}/tools", "/usr/local/sbin", "/usr/local/bin"),
    libraries=(f"{_DRIVER}/lib64", f"{_DRIVER}/lib64/driver", f"{_DRIVER}/lib64/common"),
)
_BUS_ID = re.compile(r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9A-Fa-f]")
_USED_OF_TOTAL = re.compile(r"([0-9]{1,9}) ?/ ?([0-9]{1,9})")
_DIE_ID = re.compile(r"[0-9A-F]{8}(?:-[0-9A-F]{8}){4}")


class Row(NamedTuple):
    """One chip of the main listing."""

    card: int
    chip: int | None
    logic: int | None
    physical: int | None
    name: str
    health: str
    bus_id: str | None
    memory_mib: int | None
    used_mib: int | None
    busy_percent: int | None


class Mapped(NamedTuple):
    """The four ids of one chip."""

    card: int
    chip: int
    logic: int | None
    physical: int | None
    name: str


class Board(NamedTuple):
    """What identifies a chip for good."""

    name: str | None
    die_id: str | None
    bus_id: str | None


class Vnpu(NamedTuple):
    """One slice that the driver has made."""

    id: int
    container: str
    in_use: bool
    template: str


class Unsupported(CommandError):
    """This chip, or its present mode, does not have what was asked about."""


class RefusedHere(CommandError):
    """npu-smi takes itself to be in a VM or a container."""


class ChipIdRefused(CommandError):
    """This chip is addressed by its card alone."""


def _raise_refusal(text: str) -> None:
    """Raises if the query was refused. It then exits with 0, and prints one sentence in place of its answer."""
    if "does not support input parameter of -c" in text:
        raise ChipIdRefused("npu-smi takes no chip id for this device")
    if sentence := re.search(r"This command cannot be executed on a (VM or container|container|VM)", text):
        remedy = "; run the daemon in the host's PID namespace (hostPID)" if "container" in sentence[1] else ""
        raise RefusedHere(f"npu-smi refuses this command on a {sentence[1]}{remedy}")
    if sentence := re.search(r"(This device|NPU is working in SMP mode,) does not support[^\n]{0,80}", text):
        raise Unsupported(f"npu-smi says {excerpt(sentence[0])}")


def raise_known_failure(text: str) -> None:
    """Raises if npu-smi printed one of its known complaints."""
    text = text.partition("Process id")[0]  # a tenant can give a process a name that reads as a complaint
    _raise_refusal(text)
    if "no NPU card" in text:
        raise NotFound("npu-smi finds no NPU card")
    if "Invalid card id" in text:
        raise CommandError("npu-smi says that the card id is invalid")
    if match := re.search(r"dcmi mod\w{1,9} initialized? failed([^\n]{0,80}?)ret is (-?[0-9]{1,9})", text):
        cause = "another container holds the device" if "is used" in match[1] else "the driver did not answer"
        raise CommandError(f"npu-smi could not start DCMI (code {match[2]}): {cause}")


def _cells(line: str) -> list[str]:
    line = line.strip()
    return [" ".join(cell.split()) for cell in line[1:].removesuffix("|").split("|")] if line.startswith("|") else []


def parse_info(text: str) -> list[Row]:
    """Parses `npu-smi info`: two lines a chip, then a process table whose rows look much the same."""
    raise_known_failure(text)
    lines = [cells for cells in map(_cells, text.splitlines()) if len(cells) >= 3]
    start = next((i for i, cells in enumerate(lines) if "Bus-Id" in cells), None)
    if start is None:
        raise ParseError(f"`npu-smi info` printed no device table: {excerpt(text)}")
    extra = lines[start][0].removeprefix("Chip").strip()
    has_hbm = "HBM" in lines[start][-1]
    end = next((i for i, cells in enumerate(lines) if i > start and "Process id" in cells), len(lines))
    body = lines[start + 1 : end]
    if not body or len(body) % 2:
        raise ParseError(f"the table of `npu-smi info` is empty or cut short, with {len(body)} lines")
    rows = [_row(first, second, extra, has_hbm) for first, second in zip(body[::2], body[1::2], strict=True)]
    if len({(row.card, row.chip) for row in rows}) < len(rows):
        raise ParseError("`npu-smi info` lists one chip twice")
    return rows


def _row(first: list[str], second: list[str], extra: str, has_hbm: bool) -> Row:
    card, _, name = " ".join(first[:-2]).partition(" ")
    ids = [*map(integer, " ".join(second[:-2]).split()), None, None]
    number = integer(card)
    if number is None or not name or not (_BUS_ID.fullmatch(second[-2]) or second[-2] in ("NA", "-")):
        raise ParseError(f"`npu-smi info` has a row that is not a chip: {excerpt(' | '.join(first + second))}")
    pairs = _USED_OF_TOTAL.findall(second[-1])
    # With an HBM column the first pair is DDR, which says nothing of the chip's own memory.
    used, total = map(int, pairs[-1]) if len(pairs) >= (2 if has_hbm else 1) else (0, 0)
    return Row(
        card=number,
        chip=ids[0],
        logic=ids[1] if extra == "Device" else None,
        physical=ids[1] if extra == "Phy-ID" else None,
        name=name,
        health=first[-2],
        bus_id=second[-2] if _BUS_ID.fullmatch(second[-2]) else None,
        memory_mib=total or None,
        used_mib=used if total else None,
        busy_percent=integer(second[-1].partition(" ")[0]),
    )


def parse_map(text: str) -> list[Mapped]:
    """Parses `npu-smi info -m`, whose columns differ by chip. Rows with neither id are management chips."""
    raise_known_failure(text)
    header = next((line for line in text.splitlines() if "NPU ID" in line), "")
    columns = re.findall(r"(\w+)[ -]ID\b", header)
    if not {"Logic", "Phy"}.intersection(columns):
        raise ParseError(f"`npu-smi info -m` printed no logic ids: {excerpt(text)}")
    chips = []
    for cells in map(str.split, text.splitlines()):
        if len(cells) <= len(columns):
            continue
        ids = dict(zip(columns, map(integer, cells), strict=False))
        card, chip, logic, physical = map(ids.get, ("NPU", "Chip", "Logic", "Phy"))
        if card is not None and chip is not None and (logic, physical) != (None, None):
            chips.append(Mapped(card, chip, logic, physical, " ".join(cells[len(columns) :])))
    return chips


def parse_fields(text: str) -> dict[str, str]:
    """Parses the `key : value` lines of the `-t` queries."""
    raise_known_failure(text)
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, colon, value in pairs if colon and key.strip()}


def parse_board(text: str) -> Board:
    fields = parse_fields(text)
    if "NPU ID" not in fields:
        raise ParseError(f"`npu-smi info -t board` printed no board: {excerpt(text)}")
    die_id = "-".join((fields.get("VDie ID") or fields.get("Die ID", "")).upper().split())
    usable = _DIE_ID.fullmatch(die_id) and die_id.strip("0-")
    return Board(fields.get("Chip Name"), die_id if usable else None, fields.get("PCIe Bus Info"))


def parse_remap(text: str) -> Mapped:
    fields = parse_fields(text)
    card, chip, physical = (integer(fields.get(key)) for key in ("NPU ID", "Chip ID", "Chip Physical ID"))
    if card is None or chip is None or physical is None:
        raise ParseError(f"`npu-smi info -t phyid-remap` printed no ids: {excerpt(text)}")
    return Mapped(card, chip, integer(fields.get("Chip Logic ID")), physical, "")


def parse_topology(text: str) -> tuple[bool, dict[int, dict[int, str]]]:
    """Returns whether the labels are physical ids rather than card ids, and the links between them."""
    raise_known_failure(text)
    by_physical = "Phy-ID" in text
    return by_physical, parse_matrix(text, "Phy-ID" if by_physical else "NPU")


def parse_templates(text: str) -> dict[str, tuple[int, ...]]:
    """Returns AI cores, GB and AI CPUs by template name."""
    raise_known_failure(text)
    found = re.findall(r"^\| *(vir\w{1,40}) +([0-9]{1,4}) +([0-9]{1,4}) +([0-9]{1,4}) ", text, re.MULTILINE)
    if not found:
        raise ParseError(f"`npu-smi info -t template-info` printed no templates: {excerpt(text)}")
    return {name: tuple(map(int, sizes)) for name, *sizes in found}


def parse_vnpus(text: str) -> list[Vnpu]:
    raise_known_failure(text)
    total = re.search(r"Total number of vnpu: *([0-9]{1,4})", text)
    vnpus = [
        Vnpu(number, cells[2], cells[3] != "0", cells[4])
        for cells in map(_cells, text.splitlines())
        if len(cells) == 5 and (number := integer(cells[0])) is not None
    ]
    if not total or int(total[1]) != len(vnpus):
        raise ParseError(f"`npu-smi info -t info-vnpu` printed no complete list: {excerpt(text)}")
    return vnpus
