"""Finds and reads the config files."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from hami_plugin.config import documents, options
from hami_plugin.config.flags import Flags

SHARED_NAMES = ("device-config.yaml",)
PER_NODE_NAMES = ("config.json", "node-config.yaml")
PER_NODE_LISTS = ("nodes", "nodeconfig")
SELECTING_KEYS = ("name", "matchLabels", "nodelabelselector")
EVERY_NODE = "*"
UPSTREAM_PER_NODE_FOLDER = Path("/config")
MAX_FILES = 100  # in one folder
_BACKUP = re.compile(
    r"(?:\.?#|\._?)?(.+?)(?:~|#|\.(?:sw[n-p]|bak|backup|old|orig|rej|save|tmp|rpm(?:new|save)|dpkg-\w+))", re.IGNORECASE
)


class Source(NamedTuple):
    """One config file as it was read."""

    path: str
    per_node: bool
    text: bytes | str
    expected: bool = True  # a flag names it, or it has a usual name, so it is meant as a config whatever it holds
    is_key: bool = False  # it was found in a folder or a saved ConfigMap
    fault: str = ""  # why it is not used; an error if it is expected, and otherwise a warning
    missing: bool = False  # the fault is that nothing is at this path
    kept: bool = False  # the file has gone, and this is its last good copy

    def is_within(self, path: str) -> bool:
        """Tells whether it is this file, or a key of this folder or saved ConfigMap."""
        return Path(self.path).is_relative_to(path)

    def unused(self, reason: str) -> "Source":
        return self._replace(text="", expected=False, fault=f"{self.path} is not used: {reason}")

    def document(self) -> dict[str, Any] | None:
        return documents.parse(self.text, self.path)

    def apparent_keys(self) -> set[str]:
        """Returns what looks like a key, in lower case, also where the file cannot be parsed."""
        content = self.text if isinstance(self.text, str) else self.text.decode(errors="replace")
        return set(re.findall(r"""\b(\w{2,40})["']? ?:""", content.lower()))

    def storable(self) -> "Source":
        """Returns the same values as JSON text, which is what the state directory holds."""
        document = self.document()
        return self._replace(text="" if document is None else json.dumps(document, ensure_ascii=False))


class Choice(NamedTuple):
    """The files that are left for this node, where a ConfigMap has keys for several kinds of node."""

    sources: Sequence[Source]
    chosen: str = ""  # the path of the key in force, or "none"; empty where there was nothing to choose from
    reason: str = ""
    warnings: tuple[str, ...] = ()


@runtime_checkable
class ChoosesConfig(Protocol):
    def choose_config(
        self, sources: Sequence[Source], earlier: Sequence[Source], labels: Mapping[str, str], blocks: Sequence[str]
    ) -> Choice:
        """Leaves out the config files that are meant for other nodes. Raises ConfigError."""


def fold(key: str) -> str:
    return key.strip().lower()


def usual_names(per_node: bool) -> tuple[str, ...]:
    return PER_NODE_NAMES if per_node else SHARED_NAMES


def given_paths(flags: Flags) -> list[tuple[Path, bool]]:
    """Returns the files and folders to read, each with whether it was given as per-node config."""
    per_node = flags[options.NODE_CONFIG_FILE]
    if not per_node and UPSTREAM_PER_NODE_FOLDER.is_dir():
        per_node = (UPSTREAM_PER_NODE_FOLDER,)
    return [*((path, False) for path in flags[options.CONFIG_FILE]), *((path, True) for path in per_node)]


def read_sources(flags: Flags) -> tuple[Source, ...]:
    """Reads the given files, and the files in the given folders. One that cannot be read comes with its `fault`.

    A folder is an optional ConfigMap and may be empty.
    """
    sources: list[Source] = []
    for path, per_node in given_paths(flags):
        given = Source(str(path), per_node, "")
        try:
            sources += _read_folder(given) if path.is_dir() else [_read(given)]
        except OSError as error:
            sources.append(_unreadable(given, error))
    return tuple(sources)


def keys_of(holder: Source, names: Collection[str]) -> Iterator[Source]:
    """Yields a source without text for each key of a folder or a saved ConfigMap, the usual names first."""
    usual = usual_names(holder.per_node)
    for name in [*(name for name in usual if name in names), *sorted(set(names) - set(usual))]:
        key = Source(f"{holder.path}/{name}", holder.per_node, "", expected=name in usual, is_key=True)
        backup = _BACKUP.fullmatch(name)
        if not backup:
            yield key
        elif backup[1] not in names:
            yield key.unused("its name looks like that of a backup file; rename it if it is meant as a config")


def _read_folder(folder: Source) -> Iterator[Source]:
    # The kubelet keeps a ConfigMap's versions under `..data` and `..DATE`, and links each key to the current one.
    names = {entry.name for entry in Path(folder.path).iterdir() if not entry.name.startswith("..")}
    if len(names) > MAX_FILES:
        usual = usual_names(folder.per_node)
        names.intersection_update(usual)
        fault = f"{folder.path} has more than {MAX_FILES} files, so only {' and '.join(usual)} can be used from it"
        yield folder._replace(expected=False, fault=fault)
    for key in keys_of(folder, names):
        path = Path(key.path)
        if key.fault:
            yield key
        elif path.is_file() or (key.expected and path.exists()):
            yield _read(key)
        elif path.is_dir():
            yield key.unused("it is a folder; give it to --config-file or --node-config-file if it holds a config")


def _read(source: Source) -> Source:
    try:
        with Path(source.path).open("rb") as file:
            data = file.read(documents.MAX_BYTES + 1)
    except OSError as error:
        return _unreadable(source, error)
    if len(data) > documents.MAX_BYTES:
        limit = f"larger than {documents.MAX_BYTES >> 20} MiB, the most a ConfigMap holds"
        fault = f"{source.path} is {limit}"
        return source._replace(fault=fault) if source.expected else source.unused(f"it is {limit}")
    return source._replace(text=data)


def _unreadable(source: Source, error: OSError) -> Source:
    if not source.expected:
        return source.unused(f"it cannot be read ({error.strerror})")
    fault = f"cannot read {source.path}: {error.strerror}; check the path and its mount"
    return source._replace(fault=fault, missing=isinstance(error, FileNotFoundError))
