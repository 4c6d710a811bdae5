"""The reasons of Events. They are found in the daemon's source, and events.toml explains each."""

import ast
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import hami_plugin
from hami_plugin.model.usage import OutsideKind
from reference.markdown import code, require_same, section, table

_PACKAGES = ("daemon", "frontends", "model", "node", "vendors")
_REPORTING_CALL = re.compile(r"_?(Problem|Notice|problem|report|tell|on_pod|on_node)")
_REASON = re.compile(r"([A-Z][a-z]+)+")


def _reasons(tree: ast.AST) -> Iterator[str]:
    """Yields the reasons that are passed to a reporting call, or assigned to `code` on their way to one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and _REPORTING_CALL.fullmatch(ast.unparse(node.func).rpartition(".")[2]):
            values = node.args[:2]
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "code":
            values = [node.value]
        else:
            continue
        for value in values:
            for choice in (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,):
                if isinstance(choice, ast.Constant) and _REASON.fullmatch(str(choice.value)):
                    yield str(choice.value)


def render() -> str:
    root = Path(hami_plugin.__file__).parent
    sources = (path for package in _PACKAGES for path in (root / package).rglob("*.py"))
    in_code = {reason for path in sources for reason in _reasons(ast.parse(path.read_text()))}
    groups = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    described = (reason for group in groups.values() for reason in group)
    require_same([*in_code, *get_args(OutsideKind)], described, "events.toml")
    headers = ("Reason", "What it means, and what to do")
    return "\n".join(
        section(title, table(headers, ((code(reason), text) for reason, text in group.items())))
        for title, group in groups.items()
    )
