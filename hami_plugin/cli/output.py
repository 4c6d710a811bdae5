"""Tables and JSON for the terminal. Every cell is untrusted text."""

import json
import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.measure import measure_renderables
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hami_plugin.config.flags import Option, one_of
from hami_plugin.text import printable, size

OUTPUT = Option(
    "output",
    one_of("table", "wide", "json"),
    "table",
    "the format of the output; wide adds columns and never wraps",
    spellings=("-o",),
)
_UNBOUNDED = 10_000
_PATH = re.compile(r"^/|/.*/|\.(json|ya?ml)\b")  # one slash alone is a pod's or a resource's name
_GAP = 2
_SHORT_ID = 12


def _render(what: RenderableType, indent: str) -> str:
    """Renders to text. rich adds colour on a terminal only."""
    console = Console(width=_UNBOUNDED, height=_UNBOUNDED, highlight=False)
    with console.capture() as capture:
        console.print(what)
    return "\n".join(indent + line.rstrip() for line in capture.get().splitlines())


def _cell(value: object) -> RenderableType:
    """Wraps a value as Text, so that brackets in it are not taken for markup."""
    if isinstance(value, Text | ProgressBar):
        return value
    return Text("-" if value is None or value == "" else printable(value, 300))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "", wide: bool = False) -> str:
    """Draws a table that fits the terminal, or 80 columns, by wrapping its widest columns.

    It grows wider than that sooner than split a path, which in two pieces cannot be copied.
    """
    cells = [list(map(_cell, row)) for row in rows]
    columns = list(zip(map(Text, headers), *cells, strict=True)) if cells else [(Text(name),) for name in headers]
    room = _UNBOUNDED if wide else shutil.get_terminal_size().columns - len(indent)
    widths = _column_widths(columns, room - _GAP * (len(headers) - 1))
    drawn = Table(box=None, pad_edge=False)
    for header, width in zip(headers, widths, strict=True):
        drawn.add_column(Text(header), width=width, overflow="fold")
    for row in cells:
        drawn.add_row(*row)
    return _render(drawn, indent)


def _column_widths(columns: Sequence[Sequence[RenderableType]], room: int) -> list[int]:
    """Narrows the widest columns until all fit into `room`: between words if that is enough, and never in a path."""
    console = Console(width=_UNBOUNDED, height=_UNBOUNDED)
    needs = [measure_renderables(console, console.options, column) for column in columns]
    least = [need.minimum for need in needs]
    if sum(least) > room:
        least = [
            max(_longest_path(column), min(width, _SHORT_ID)) for column, width in zip(columns, least, strict=True)
        ]
    for limit in range(min(room, max(need.maximum for need in needs)), 0, -1):
        widths = [max(width, min(need.maximum, limit)) for need, width in zip(needs, least, strict=True)]
        if sum(widths) <= room:
            return widths
    return least


def _longest_path(column: Iterable[RenderableType]) -> int:
    words = (word for cell in column if isinstance(cell, Text) for word in cell.plain.split())
    return max((len(word) for word in words if _PATH.search(word)), default=0)


def paragraph(text: str, indent: str = "", style: str = "") -> str:
    """Wraps text between words on a terminal. In a pipe it stays one line, which grep can match."""
    lines = [printable(text)]
    if Console().is_terminal:
        width = max(1, shutil.get_terminal_size().columns - len(indent))
        lines = textwrap.wrap(lines[0], width, break_long_words=False, break_on_hyphens=False)
    return _render(Text("\n".join(lines), style), indent)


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
    """Shortens a random id to its start. One that counts up, or whose middle is zeros, differs most at its end."""
    if len(device_id) <= _SHORT_ID:
        return device_id
    differs_at_end = len(device_id.rpartition("-")[2]) <= 3 or "-0000-" in device_id
    return (device_id[-_SHORT_ID:] if differs_at_end else device_id[:_SHORT_ID]).strip("-")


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
    if value is None:
        return "-"
    if isinstance(value, list | tuple):
        return ", ".join(map(shown, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
