"""The link matrix that both `npu-smi` and `nvidia-smi` print."""

import re

from hami_plugin.errors import ParseError
from hami_plugin.text import excerpt

_ESCAPES = re.compile(r"\x1b?\[[0-9]{1,2}m")
_LINK = re.compile(r"[A-Z][A-Z0-9_/]{0,15}")


def parse_matrix(text: str, label: str) -> dict[int, dict[int, str]]:
    """Returns link names by the numbers in the labels. NICs and affinities follow the devices and are left out."""
    pattern = re.compile(re.escape(label) + r"([0-9]{1,6})")
    columns: list[int] = []
    rows = {}
    for line in _ESCAPES.sub("", text).splitlines():
        cells = line.split()
        if not columns:
            columns = [int(match[1]) for match in map(pattern.fullmatch, cells) if match]
        elif cells and (row := pattern.fullmatch(cells[0])):
            links = cells[1 : len(columns) + 1]
            if len(links) < len(columns) or not all(map(_LINK.fullmatch, links)):
                raise ParseError(f"a row of the link matrix is incomplete: {excerpt(line)}")
            rows[int(row[1])] = dict(zip(columns, links, strict=True))
    if not rows or set(rows) != set(columns):
        raise ParseError(f"expected a link matrix with a row for each {label} column, got {excerpt(text)}")
    return rows
