"""The config keys. The vendors read a sample of each file while the keys and defaults are noted.

config.toml holds the samples, which must reach every block, and explains each key.
"""

import re
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from hami_plugin.cli import machine
from hami_plugin.cli.output import shown
from hami_plugin.config.flags import Flags, Option, Reader
from hami_plugin.config.view import ConfigView, Section
from reference.markdown import OutOfStep, code, require_same, section, table


def _path(block: Section, key: str) -> str:
    return re.sub(r"\[\d+\]", "[]", f"{block.path}.{key}").lstrip(".")


@dataclass
class _Keys:
    """What the vendors did with the samples, by each key's path."""

    used: set[str] = field(default_factory=set)  # in lower case, as are the keys of `defaults`
    of_others: dict[str, None] = field(default_factory=dict)
    defaults: dict[str, object] = field(default_factory=dict)

    def read(self, sample: str, scheduler: str) -> None:
        check_keys, pick = Section.check_keys, ConfigView.pick

        def checking(block: Section, ours: Sequence[str], theirs: Sequence[str] = (), closed: bool = False) -> None:
            if block.path:
                self.used |= {_path(block, key).lower() for key in ours}
                self.of_others |= dict.fromkeys(_path(block, key) for key in theirs)
            check_keys(block, ours, theirs, closed)

        def picking(view: ConfigView, name: str, read: Reader[Any], default: object, *layers: Any) -> object:
            places = [(layer, name) if isinstance(layer, Section) else layer for layer in layers]
            for block, key in (place for place in places if not isinstance(place, Option)):
                self.defaults.setdefault(_path(block, key).lower(), default)
            return pick(view, name, read, default, *layers)

        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(Section, "check_keys", checking),
            mock.patch.object(ConfigView, "pick", picking),
        ):
            (file := Path(folder, "sample.yaml")).write_text(sample)
            given = {"config-file": [str(file)], "node-name": ["node"], "simulate": ["t4"], "scheduler": [scheduler]}
            flags = Flags(machine.OPTIONS, given)
            with machine.open_host(flags) as host:
                for vendor in machine.configured(flags, host, remembering=False):
                    if vendor.error:
                        raise OutOfStep(f"a sample in reference/config.toml is refused: {vendor.error}")

    def leaves(self) -> set[str]:
        """Returns the paths that hold a value, not a block of further keys."""
        blocks = {path.rpartition(".")[0].removesuffix("[]") for path in self.used}
        return self.used - blocks

    def default(self, path: str) -> str:
        default = self.defaults.get(path.lower())
        return "" if default in (None, "", ()) else code(shown(default))


def render() -> str:
    described = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    keys = _Keys()
    for scheduler, sample in described.pop("samples").items():
        keys.read(sample, scheduler)
    paths = (prefix + key for block in described.values() for prefix in block["prefixes"] for key in block["keys"])
    require_same(keys.leaves(), map(str.lower, paths), "config.toml")
    sections = []
    for title, block in described.items():
        prefixes = tuple(block["prefixes"])
        rows = ((code(key), keys.default(prefixes[0] + key), meaning) for key, meaning in block["keys"].items())
        others = [path for path in keys.of_others if len(prefixes) == 1 and prefixes[0] and path.startswith(prefixes)]
        others = [path for path in others if path.lower() not in keys.used]  # two vendors can read one list
        accepted = code(*(path.removeprefix(prefixes[0]) for path in others))
        note = f"These keys are also accepted, because the scheduler or another plugin reads them: {accepted}."
        sections.append(
            section(title, block["about"], table(("Key", "Default", "Meaning"), rows), note if others else "")
        )
    return "\n".join(sections)
