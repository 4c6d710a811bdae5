"""Handling of untrusted text."""

import json
import re
from typing import Any

from hami_plugin.errors import ParseError

_INTEGER = re.compile(r"-?[0-9]{1,18}")


def printable(text: object, limit: int = 2000) -> str:
    """Returns one bounded line with control characters escaped, which is safe for a terminal or a log."""
    line = str(text)
    if len(line) > limit:
        line = line[:limit] + "..."
    if line.isprintable():
        return line
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def excerpt(text: object) -> str:
    """Returns the start of some input, quoted for an error message."""
    return "'" + printable(" ".join(str(text)[:1000].split()), 200) + "'"


def integer(text: str | None) -> int | None:
    """Parses a plain decimal number, or returns None. `int` alone would accept `1_0` and other scripts' digits."""
    text = (text or "").strip()
    return int(text) if _INTEGER.fullmatch(text) else None


def load_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ParseError(f"{what} is not valid JSON ({printable(error, 120)})") from None


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def natural(name: str) -> list[tuple[str, int]]:
    """Returns a sort key by which node-2 comes before node-10."""
    return [(words, int(digits or -1)) for words, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", name)]


def size(mib: float) -> str:
    """Formats an amount of memory in the largest unit that fits, such as `1.5 GiB`."""
    for unit, scale in (("TiB", 1 << 20), ("GiB", 1 << 10)):
        if mib >= scale:
            return f"{mib / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{mib:.0f} MiB"
