"""The commands and their flags, from the command line's own parser."""

import argparse
import importlib
from collections.abc import Iterable
from typing import Any

from hami_plugin import cli
from hami_plugin.config.flags import Option
from hami_plugin.vendors.registry import VENDORS
from reference.markdown import code, section, sentence, table

_HEADERS = ("Flag", "Default", "Meaning")


def _rows(options: Iterable[Option[Any]]) -> list[tuple[str, str, str]]:
    rows = []
    for option in options:
        meaning = sentence(option.help)
        if option.variables:
            meaning += f" It is also read from {code(*(f'${name}' for name in option.variables))}."
        rows.append((code(f"--{option.name} {option.metavar}", *option.spellings), code(option.shown_default), meaning))
    return rows


def _argument_rows(module: Any) -> list[tuple[str, str, str]]:
    """Returns the rows of the arguments that have no variable, such as a node's name."""
    parser = argparse.ArgumentParser(add_help=False)
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return [
        (
            code(*action.option_strings or [str(action.metavar or "|".join(action.choices or ()))]),
            "",
            sentence(action.help or ""),
        )
        for action in parser._actions
    ]


def _command(name: str, summary: str) -> str:
    module = importlib.import_module(f"{cli.__name__}.{name.replace('-', '_')}")
    shared = getattr(module, "SHARED", ())
    of_vendors = {option: vendor.name for vendor in VENDORS.values() for option in vendor.options}
    own = [option for option in module.OPTIONS if option not in shared]
    rows = _argument_rows(module) + _rows(option for option in own if option not in of_vendors)
    about = f"{sentence(summary)} Example: `hami-plugin {module.EXAMPLE}`."
    if shared:
        about += " It also takes the flags of [`run`](#run), and must be given those that the daemon has."
    blocks = [about, table(_HEADERS, rows) if rows else ""]
    for vendor in VENDORS:
        if vendor_rows := _rows(option for option in own if of_vendors.get(option) == vendor):
            blocks += [f"### Flags for the vendor `{vendor}`", table(_HEADERS, vendor_rows)]
    return section(name, *blocks)


def render() -> str:
    return "\n".join(_command(name, summary) for name, summary in cli.COMMANDS.items())
