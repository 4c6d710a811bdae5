"""The three encodings of the node annotation that lists a node's devices."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.errors import ParseError
from hami_plugin.text import compact_json, excerpt, integer, load_json

INT32 = 2**31 - 1


@dataclass(frozen=True)
class Registered:
    """One device as a scheduler reads it."""

    id: str
    count: int
    memory: int
    cores: int
    type: str
    healthy: bool
    index: int = 0
    numa: int = 0
    mode: str = ""
    profiles: list[dict[str, Any]] = field(default_factory=list)
    custom: Mapping[str, Any] = field(default_factory=dict)


_JSON_FIELDS: dict[str, tuple[str, type]] = {
    "id": ("id", str),
    "index": ("index", int),
    "count": ("count", int),
    "devmem": ("memory", int),
    "devcore": ("cores", int),
    "type": ("type", str),
    "numa": ("numa", int),
    "mode": ("mode", str),
    "migProfiles": ("profiles", list),
    "health": ("healthy", bool),
    "custominfo": ("custom", dict),
}


def encode_json(devices: Iterable[Registered]) -> str:
    """Encodes devices in upstream's key order, leaving out zero and empty values as it does."""
    entries = ({key: getattr(device, name) for key, (name, _) in _JSON_FIELDS.items()} for device in devices)
    return compact_json([{key: value for key, value in entry.items() if value} for entry in entries])


def decode_json(text: str) -> list[Registered]:
    """Decodes a JSON register as strictly as the scheduler, which drops the whole list for one bad value."""
    items = load_json(text, "the value")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ParseError("it is not a JSON array of objects")
    devices = []
    for item in items:
        fields: dict[str, Any] = {}
        for key, (name, kind) in _JSON_FIELDS.items():
            value = fields[name] = kind() if item.get(key) is None else item[key]
            out_of_range = isinstance(value, int) and not (0 if key == "index" else -INT32) <= value <= INT32
            if type(value) is not kind or out_of_range:
                raise ParseError(f"{key} is {excerpt(value)}, which the scheduler cannot read")
        devices.append(Registered(**fields))
    return devices


def _delimited(rows: Iterable[tuple[object, ...]]) -> str:
    """Joins rows with colons and cells with commas. There is no escaping, so separators in a name become spaces."""
    cells = ([str(c).lower() if isinstance(c, bool) else re.sub("[,:;]", " ", str(c)) for c in row] for row in rows)
    return "".join(",".join(row) + ":" for row in cells)


def _rows(text: str, widths: range | tuple[int, ...]) -> list[list[str]]:
    rows = [piece.split(",") for piece in text.split(":") if piece]
    for row in rows:
        if len(row) not in widths:
            raise ParseError(f"{excerpt(','.join(row))} has {len(row)} fields")
    return rows


def _number(cell: str) -> int:
    number = integer(cell)
    if number is None or abs(number) > INT32:
        raise ParseError(f"{excerpt(cell)} is not a 32-bit number")
    return number


def encode_legacy(devices: Iterable[Registered], short: bool = False) -> str:
    rows = ((d.id, d.count, d.memory, d.cores, d.type, d.numa, d.healthy, d.index, d.mode) for d in devices)
    return _delimited(row[:7] if short else row for row in rows)


def decode_legacy(text: str) -> list[Registered]:
    devices = []
    for row in _rows(text, (7, 9)):
        name, count, memory, cores, model, numa, health, index, mode = [*row, "0", "hami-core"][:9]
        numbers = _number(count), _number(memory), _number(cores)
        devices.append(Registered(name, *numbers, model, health == "true", _number(index), _number(numa), mode))
    return devices


def encode_volcano(devices: Iterable[Registered]) -> str:
    return _delimited((d.id, d.count, d.memory, d.type, d.healthy, d.mode) for d in devices)


def decode_volcano(text: str) -> list[Registered]:
    return [
        Registered(row[0], _number(row[1]), _number(row[2]), 100, row[3], row[4] == "true", i, 0, "".join(row[5:6]))
        for i, row in enumerate(_rows(text, range(5, 100)))
    ]


def decode_either(text: str) -> list[Registered]:
    """Decodes the JSON or the legacy encoding, which HAMi keeps under one key."""
    return decode_json(text) if text.lstrip().startswith(("[", "{")) else decode_legacy(text)
