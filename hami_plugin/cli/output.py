"""Tables and JSON for the terminal. Every cell is untrusted text."""

import json
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from hami_plugin.config.flags import Option, one_of
from hami_plugin.text import printable

OUTPUT = Option("output", one_of("table", "json"), "table", "table or json", spellings=("-o",))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> str:
    cells = [["-" if cell is None or cell == "" else printable(cell, 300) for cell in row] for row in rows]
    lines = tabulate(cells, headers, "plain", disable_numparse=True).splitlines()
    return "\n".join(indent + line.rstrip() for line in lines)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(map(str, run)) for run in runs)
