"""Finds and reads the config files."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from hami_plugin.config import documents, options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ConfigError

SHARED_NAMES = ("device-config.yaml",)
PER_NODE_NAMES = ("config.json", "node-config.yaml")
UPSTREAM_PER_NODE_FILE = Path("/config/config.json")


class Source(NamedTuple):
    """One config file as it was read."""

    path: str
    per_node: bool
    text: bytes | str

    def document(self) -> dict[str, Any] | None:
        return documents.parse(self.text, self.path)

    def apparent_keys(self) -> set[str]:
        """What looks like a key, in lower case, also where the file cannot be parsed."""
        content = self.text if isinstance(self.text, str) else self.text.decode(errors="replace")
        return set(re.findall(r"""\b(\w{2,40})["']? ?:""", content.lower()))

    def storable(self) -> "Source":
        """The same values as JSON text, which is what the state directory holds."""
        document = self.document()
        return self._replace(text="" if document is None else json.dumps(document, ensure_ascii=False))


def read_sources(flags: Flags) -> tuple[Source, ...]:
    """A folder is an optional ConfigMap and may be empty. A file that is named must exist."""
    per_node = flags[options.NODE_CONFIG_FILE]
    if not per_node and UPSTREAM_PER_NODE_FILE.is_file():
        per_node = (UPSTREAM_PER_NODE_FILE,)
    sources = []
    for is_per_node, paths, names in (
        (False, flags[options.CONFIG_FILE], SHARED_NAMES),
        (True, per_node, PER_NODE_NAMES),
    ):
        for path in paths:
            try:
                inside = [path / name for name in names]
                files = [file for file in inside if file.exists()] if path.is_dir() else [path]
                sources += [Source(str(file), is_per_node, _read(file)) for file in files]
            except OSError as error:
                raise ConfigError(f"cannot read {path}: {error.strerror}; check the path and its mount") from None
    return tuple(sources)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(documents.MAX_BYTES + 1)
    if len(data) > documents.MAX_BYTES:
        raise ConfigError(f"{path} is larger than {documents.MAX_BYTES >> 20} MiB, the most a ConfigMap holds")
    return data
