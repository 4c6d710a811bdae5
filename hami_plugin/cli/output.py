"""Tables and JSON for the terminal. Every cell is untrusted text."""

import json
import shutil
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hami_plugin.config.flags import Option, one_of
from hami_plugin.text import printable, size

OUTPUT = Option("output", one_of("table", "wide", "json"), "table", "table, wide or json", spellings=("-o",))
_UNBOUNDED = 10_000
_SHORT_ID = 12


def _render(what: RenderableType, width: int, indent: str) -> str:
    """Renders to text. rich adds colour on a terminal only."""
    console = Console(width=width - len(indent), highlight=False)
    with console.capture() as capture:
        console.print(what)
    return "\n".join(indent + line.rstrip() for line in capture.get().splitlines())


def _cell(value: object) -> RenderableType:
    """Wraps a value as Text, so that brackets in it are not taken for markup."""
    if isinstance(value, Text | ProgressBar):
        return value
    return Text("-" if value is None or value == "" else printable(value, 300))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "", wide: bool = False) -> str:
    """Draws a table that fits the terminal, or 80 columns, by folding the widest columns."""
    drawn = Table(box=None, pad_edge=False)
    for header in headers:
        drawn.add_column(Text(header), overflow="fold")
    for row in rows:
        drawn.add_row(*map(_cell, row))
    return _render(drawn, _UNBOUNDED if wide else shutil.get_terminal_size().columns, indent)


def paragraph(text: str, indent: str = "", style: str = "") -> str:
    """Wraps text on a terminal. In a pipe it stays one line, which grep can match."""
    width = shutil.get_terminal_size().columns if Console().is_terminal else _UNBOUNDED
    return _render(Text(printable(text), style), width, indent)


def alarming(word: str, colour: str = "red") -> Text:
    return Text(word, colour)


def bar(used: float | None, total: float | None) -> ProgressBar | Text:
    if used is None or not total:
        return Text("")
    colour = "red" if used > 0.9 * total else "green"
    return ProgressBar(total, used, width=5, complete_style=colour, finished_style="red")


def of_total(used_mib: float | None, total_mib: float | None) -> str:
    """Formats an amount as `3/40 GiB`, in the total's unit."""
    if not total_mib:
        return "-" if used_mib is None else size(used_mib)
    scale = {"MiB": 1, "GiB": 1 << 10, "TiB": 1 << 20}[size(total_mib)[-3:]]
    used = "-" if used_mib is None else f"{used_mib / scale:.1f}".removesuffix(".0")
    return f"{used}/{size(total_mib)}"


def short_id(device_id: str) -> str:
    """Shortens a random id to its start, and one that counts up to its end."""
    if len(device_id) <= _SHORT_ID:
        return device_id
    return device_id[-_SHORT_ID:] if len(device_id.rpartition("-")[2]) <= 3 else device_id[:_SHORT_ID].rstrip("-")


def short_model(model: str) -> str:
    return model.removeprefix("NVIDIA").lstrip("- ").removeprefix("NVIDIA ") or model


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def ranges(numbers: Iterable[int]) -> str:
    """Formats numbers as `0-3,6`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(map(str, run)) for run in runs)


def shown(value: object) -> str:
    """Formats a setting's value as a user would write it."""
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
