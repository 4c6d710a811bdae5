"""Typed reading of the config files for one node, keeping track of where values came from."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hami_plugin.config import documents
from hami_plugin.config.flags import Flags, Option, Reader, text
from hami_plugin.config.sources import PER_NODE_NAMES, SHARED_NAMES, Source
from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt, printable

T = TypeVar("T")
BUILT_IN = "built-in"
_PER_NODE_LISTS = ("nodes", "nodeconfig")


def _fold(key: str) -> str:
    return key.strip().lower()


def closest(word: str, choices: Iterable[str], cutoff: float = 0.85) -> str | None:
    by_fold = {re.sub(r"[-_ ]", "", choice.lower()): choice for choice in choices}
    matches = difflib.get_close_matches(re.sub(r"[-_ ]", "", word.lower())[:100], by_fold, 1, cutoff)
    return by_fold[matches[0]] if matches else None


class Section:
    """A mapping in a file. Keys match in any case, as they do for Go's JSON reader."""

    def __init__(self, raw: object, file: str, path: str = "") -> None:
        self.file = file
        self.path = path
        if raw is not None and not isinstance(raw, dict):
            raise ConfigError(f"{self.where()} must hold keys with values, not {_shown(raw)}")
        self.raw: dict[str, Any] = raw or {}
        self._values = {_fold(key): value for key, value in self.raw.items()}
        if len(self._values) < len(self.raw):
            raise ConfigError(f"{self.where()} has a key twice, in different case; keep one")

    def _below(self, key: str) -> str:
        return ".".join(filter(None, [self.path, printable(key, 80)]))

    def where(self, key: str = "") -> str:
        return ": ".join(filter(None, [self.file, self._below(key)]))

    def __contains__(self, key: str) -> bool:
        return self._values.get(_fold(key)) is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(_fold(key)), list)

    def get(self, key: str, read: Reader[T], default: T) -> T:
        return self.require(key, read) if key in self else default

    def require(self, key: str, read: Reader[T]) -> T:
        if key not in self:
            raise ConfigError(f"{self.where(key)} is missing; add it")
        try:
            return read(self._values[_fold(key)])
        except ValueError as error:
            raise ConfigError(f"{self.where(key)} is {_shown(self._values[_fold(key)])}, but must be {error}") from None

    def section(self, key: str) -> "Section":
        return Section(self._values.get(_fold(key)), self.file, self._below(key))

    def sections(self, key: str) -> list["Section"]:
        if key in self and not self.is_list(key):
            raise ConfigError(f"{self.where(key)} must be a list, with `-` before each entry")
        items = self._values.get(_fold(key)) or []
        return [Section(item, self.file, f"{self._below(key)}[{i}]") for i, item in enumerate(items)]

    def check_keys(self, ours: Sequence[str], theirs: Sequence[str] = (), closed: bool = False) -> None:
        """A key close to one of ours is a slip. Others belong to someone else, unless the section is `closed`."""
        known = {_fold(key) for key in (*ours, *theirs)}
        for key in self.raw:
            if _fold(key) in known:
                continue
            meant = closest(key, (*ours, *theirs), 0.6 if closed else 0.8)
            if meant in ours:
                raise ConfigError(f"{self.where(key)} is not a known key; did you mean {meant}?")
            if closed and not meant:
                raise ConfigError(f"{self.where(key)} is not a known key; use one of {', '.join(ours)}")


def _shown(value: object) -> str:
    return "a list" if isinstance(value, list) else "a block of keys" if isinstance(value, dict) else excerpt(value)


class Effective(NamedTuple):
    """One setting as it is in force."""

    key: str
    value: object
    origin: str


class ConfigView:
    """What one vendor reads its settings from."""

    def __init__(self, sources: Iterable[Source], flags: Flags, node_name: str, labels: Mapping[str, str]) -> None:
        self.flags = flags
        self._node_name = node_name
        self._labels = labels
        self.effective: list[Effective] = []
        self.warnings: list[str] = []
        self._shared: list[Section] = []
        self._per_node: list[Section] = []
        for source in sources:
            for root in _roots(source):
                (self._per_node if source.per_node else self._shared).append(root)

    def shared(self, key: str) -> Section:
        """The top of the first scheduler config that has a vendor's block; empty if none has."""
        for root in self._shared:
            if key in root:
                return root
            root.check_keys([key])
        self.note(key, "no config file has this block", BUILT_IN)
        return Section(None, BUILT_IN)

    def entries(self, key: str, keys: Sequence[str], ignored: Sequence[str] = ()) -> list[Section]:
        """This node's entries in file order: first those that name it, then those that match its labels."""
        named: list[Section] = []
        labelled: list[Section] = []
        names = []
        for root in self._per_node:
            root.check_keys(_PER_NODE_LISTS, closed=not any(name in root for name in _PER_NODE_LISTS))
            for entry in root.sections(key):
                name = entry.get("name", text, "")
                selector = entry.section("matchLabels")
                wanted = {label: selector.require(label, text) if label in selector else "" for label in selector.raw}
                if not name and not wanted:
                    entry.check_keys(("name", "matchLabels"), (*keys, *ignored))
                    raise ConfigError(f"{entry.where()} applies to no node; give it a name or matchLabels")
                names.append(name)
                if name in ("", self._node_name) and wanted.items() <= self._labels.items():
                    entry.check_keys(("name", "matchLabels", *keys), ignored, closed=True)
                    (named if name else labelled).append(entry)
        matched = named + labelled
        self.note(key, ", ".join(entry.where() for entry in matched) or "no entry matches this node", "per-node files")
        near = next((name for name in names if _resembles(name, self._node_name)), None)
        if near and not named:
            self.warnings.append(f"no `{key}` entry is named {self._node_name}; was {excerpt(near)} meant for it?")
        return matched

    def pick(self, name: str, read: Reader[T], default: T, *layers: Section | tuple[Section, str] | Option[Any]) -> T:
        """The value from the first layer that sets it. A bare section holds it under `name`."""
        found: list[tuple[T, str]] = []
        for layer in layers:
            if not isinstance(layer, Option):
                section, key = layer if isinstance(layer, tuple) else (layer, name)
                if key in section:
                    found.append((section.require(key, read), section.where(key)))
            elif origin := self.flags.origin(layer):
                if found and found[0][0] != self.flags[layer]:
                    self.warnings.append(f"{origin} has no effect, because {found[0][1]} comes first")
                found.append((self.flags[layer], origin))
        value, origin = found[0] if found else (default, BUILT_IN)
        self.note(name, value, origin)
        return value

    def note(self, key: str, value: object, origin: str) -> None:
        self.effective.append(Effective(key, value, origin))


def _resembles(name: str, node_name: str) -> bool:
    """Another case or domain. A differing digit is no slip, since that is how nodes are told apart."""
    return bool(name) and name != node_name and name.lower().split(".")[0] == node_name.lower().split(".")[0]


def _roots(source: Source) -> Iterator[Section]:
    document = source.document() or {}
    root = Section(document, source.path)
    if document.get("kind") != "ConfigMap":
        yield root
        return
    data = root.section("data")  # saved with `kubectl get configmap -o yaml`
    names = [name for name in (PER_NODE_NAMES if source.per_node else SHARED_NAMES) if name in data]
    if not names:
        raise ConfigError(f"{source.path} is a ConfigMap without the expected key; pass the file that it holds")
    for name in names:
        yield Section(documents.parse(data.require(name, text), source.path), source.path)
