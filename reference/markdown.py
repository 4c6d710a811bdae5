"""What the generators share: Markdown tables, and the check that descriptions and code name the same things."""

from collections.abc import Iterable, Sequence


class OutOfStep(Exception):
    """A file of descriptions lacks something that the code has, or has something that the code lacks."""


def require_same(in_code: Iterable[str], described: Iterable[str], file: str) -> None:
    """Raises OutOfStep unless `file` describes exactly what the code has."""
    in_code, described = set(in_code), set(described)
    steps = [f"add {name}" for name in sorted(in_code - described)]
    steps += [f"remove {name}" for name in sorted(described - in_code)]
    if steps:
        raise OutOfStep(f"reference/{file} does not match the code: {', '.join(steps)}")


def code(*words: str) -> str:
    return ", ".join(f"`{word}`" for word in words if word)


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def section(title: str, *blocks: str) -> str:
    return "\n".join(block.rstrip("\n") + "\n" for block in (f"## {title}", *blocks) if block)
