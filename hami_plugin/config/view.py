"""Typed reading of the config files for one node, keeping track of where values came from."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from hami_plugin.config import selectors
from hami_plugin.config.flags import Flags, Option, Reader, listed, one_of, text
from hami_plugin.config.placing import place
from hami_plugin.config.sources import EVERY_NODE, PER_NODE_LISTS, SELECTING_KEYS, Source, fold
from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt, printable

T = TypeVar("T")
BUILT_IN = "built-in"
_WHY_AN_ERROR = "(This is an error because the key may be meant to hide a device.)"


def closest(word: str, choices: Iterable[str], cutoff: float = 0.85) -> str | None:
    """Returns the choice that the word may be a misspelling of, if any."""
    by_fold = {re.sub(r"[-_ ]", "", choice.lower()): choice for choice in choices}
    matches = difflib.get_close_matches(re.sub(r"[-_ ]", "", word.lower())[:100], by_fold, 1, cutoff)
    return by_fold[matches[0]] if matches else None


class Section:
    """A mapping in a file. Keys match in any case, as they do for Go's JSON reader."""

    def __init__(self, raw: object, file: str, path: str = "", warnings: list[str] | None = None) -> None:
        self.file = file
        self.path = path
        self._warnings = [] if warnings is None else warnings
        if raw is not None and not isinstance(raw, dict):
            raise ConfigError(f"{self.where()} must hold keys with values, not {_shown(raw)}")
        self.raw: dict[str, Any] = raw or {}
        self._values = {fold(key): value for key, value in self.raw.items()}
        if len(self._values) < len(self.raw):
            raise ConfigError(f"{self.where()} has the same key twice, in different upper and lower case; remove one")

    def _below(self, key: str) -> str:
        return ".".join(filter(None, [self.path, printable(key, 80)]))

    def where(self, key: str = "") -> str:
        return ": ".join(filter(None, [self.file, self._below(key)]))

    def __contains__(self, key: str) -> bool:
        return self._values.get(fold(key)) is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(fold(key)), list)

    def get(self, key: str, read: Reader[T], default: T) -> T:
        """Reads the key's value, or returns the default if it is absent or null."""
        return self.require(key, read) if key in self else default

    def require(self, key: str, read: Reader[T]) -> T:
        """Reads the key's value. Raises a ConfigError that names the file, the path and what is expected."""
        if key not in self:
            raise ConfigError(f"{self.where(key)} is missing; add it")
        try:
            return read(self._values[fold(key)])
        except ValueError as error:
            raise ConfigError(f"{self.where(key)} is {_shown(self._values[fold(key)])}, but must be {error}") from None

    def section(self, key: str) -> "Section":
        return Section(self._values.get(fold(key)), self.file, self._below(key), self._warnings)

    def sections(self, key: str) -> list["Section"]:
        if key in self and not self.is_list(key):
            raise ConfigError(f"{self.where(key)} must be a list, with `-` before each entry")
        items = self._values.get(fold(key)) or []
        return [Section(item, self.file, f"{self._below(key)}[{i}]", self._warnings) for i, item in enumerate(items)]

    def warn(self, key: str, complaint: str) -> None:
        if (warning := f"{self.where(key)} {complaint}") not in self._warnings:
            self._warnings.append(warning)

    def check_keys(self, ours: Sequence[str], theirs: Sequence[str] = (), closed: bool = False) -> None:
        """Warns of each unknown key. It is no error, since upstream's config is always newer than we are.

        It is an error where it may be meant to hide a device, which holds for every key of a `closed` section.
        """
        known = {fold(key) for key in (*ours, *theirs)}
        for key, value in self.raw.items():
            if fold(key) in known:
                continue
            meant = closest(key, (*ours, *theirs), 0.6 if closed else 0.8)
            guess = f"; did you mean {meant}?" if meant else ""
            if closed or _may_hide_devices(key, value):
                remedy = guess or f"; use one of {', '.join(ours)}"
                raise ConfigError(f"{self.where(key)} is not a known key{remedy} {_WHY_AN_ERROR}")
            self.warn(key, f"is not a known key and has no effect{guess}")

    def hides_devices(self) -> bool:
        return any(_may_hide_devices(key, value) for key, value in self.raw.items())


def _may_hide_devices(key: str, value: object) -> bool:
    """Tells whether a key looks like a device filter, by its name, its value's shape or anything below it."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return any(_may_hide_devices(key, item) for item in value)
    named_so = bool(re.search("filter|hid[ed]|exclud", key.lower()) or closest(key, ["filterDevices"], 0.75))
    if not isinstance(value, dict):
        return named_so and bool(value) and value not in ("true", "false")
    if any(value.values()) and (named_so or {"uuid", "index"} & set(map(fold, value))):
        return True
    return any(_may_hide_devices(below, nested) for below, nested in value.items())


def _shown(value: object) -> str:
    return "a list" if isinstance(value, list) else "a block of keys" if isinstance(value, dict) else excerpt(value)


class Effective(NamedTuple):
    """One setting as it is in force."""

    key: str
    value: object
    origin: str


class _Unreadable(NamedTuple):
    """A file that cannot be parsed, with the keys that it seems to have or had when it last could be."""

    error: ConfigError
    per_node: bool
    keys: frozenset[str]
    has_an_owner: bool  # one of the keys is some vendor's

    def may_hold(self, key: str) -> bool:
        return fold(key) in self.keys or not self.has_an_owner


class ConfigView:
    """What one vendor reads its settings from. A broken file stops only the vendors whose settings it may hold."""

    def __init__(
        self,
        sources: Iterable[Source],
        flags: Flags,
        node_name: str,
        labels: Mapping[str, str],
        earlier: Sequence[Source] = (),
        blocks: Sequence[str] = (),
    ) -> None:
        """Parses the files. `earlier` has their last good version, and `blocks` every vendor's top-level keys."""
        self.flags = flags
        self._node_name = node_name
        self._labels = labels
        self.effective: list[Effective] = []
        self.warnings: list[str] = []
        self.readable: list[Source] = []
        self._unreadable: list[_Unreadable] = []
        self._shared: list[Section] = []
        self._per_node: list[Section] = []
        self._blocks = blocks
        self.goes_by_labels = False  # an entry may or may not apply, depending on the node's labels
        self.lists_read: set[str] = set()  # the keys that `entries` was asked for
        for source in place(sources, blocks, earlier):
            if source.fault and source.expected:
                raise ConfigError(source.fault)
            if source.fault:
                self.warnings.append(printable(source.fault))
                continue
            try:
                root = Section(source.document(), source.path, "", self.warnings)
            except ConfigError as error:
                versions = [source, *(old for old in earlier if old.is_within(source.path))]
                keys = frozenset(key for version in versions for key in version.apparent_keys())
                owned = not keys.isdisjoint(PER_NODE_LISTS if source.per_node else blocks)
                self._unreadable.append(_Unreadable(error, source.per_node, keys, owned))
                continue
            self.readable.append(source)
            (self._per_node if source.per_node else self._shared).append(root)

    def _require_readable(self, key: str, per_node: bool) -> None:
        for file in self._unreadable:
            if file.per_node == per_node and file.may_hold(key):
                raise file.error

    def find_shared(self, key: str) -> Section | None:
        """Returns the top of the first scheduler config that has this key."""
        self._require_readable(key, per_node=False)
        roots = [root for root in self._shared if key in root]
        for root in roots[1:]:
            if root.require(key, str) != roots[0].require(key, str):
                root.warn(key, f"has no effect, because {roots[0].where(key)} takes precedence")
        return next(iter(roots), None)

    def shared(self, key: str) -> Section:
        """Returns the top of the first scheduler config that has a vendor's block, or an empty section."""
        if found := self.find_shared(key):
            return found
        for root in self._shared:
            for near in (other for other in root.raw if fold(other) != fold(key) and closest(other, [key], 0.8)):
                root.warn(near, f"is not a known key and has no effect; did you mean {key}?")
        self.note(key, "no config file has this block", BUILT_IN)
        return Section(None, BUILT_IN)

    def entries(self, key: str, keys: Sequence[str], ignored: Sequence[str] = ()) -> list[Section]:
        """Returns this node's entries in file order: first those that name it, then those with its `matchLabels`.

        As upstream has it, a `nodelabelselector` counts only where there is none of these, and `*` only after that.
        """
        self._require_readable(key, per_node=True)
        self.lists_read.add(fold(key))
        every = []
        for root in self._per_node:
            has_list = any(name in root for name in PER_NODE_LISTS)
            root.check_keys(PER_NODE_LISTS, self._blocks if has_list else (), closed=not has_list)
            every += root.sections(key)
        fitting = [entry for entry in every if self._applies(entry)]
        matched = self._foremost(fitting)
        # What a vanished file hid stays hidden, even where a newer file has an entry that takes precedence.
        kept_files = {source.path for source in self.readable if source.kept}
        kept = self._foremost([entry for entry in fitting if entry.file in kept_files])
        matched = matched + [entry for entry in kept if entry not in matched and entry.hides_devices()]
        in_force = {fold(name) for entry in matched for name in entry.raw} | set(map(fold, SELECTING_KEYS))
        for entry in fitting:
            if entry in matched:
                entry.check_keys((*SELECTING_KEYS, *keys), ignored)
                continue
            for name in (name for name in entry.raw if fold(name) not in in_force):
                winner = matched[0].where()
                entry.warn(name, f"has no effect on this node, because {winner} takes precedence; repeat it there")
        self.note(key, ", ".join(entry.where() for entry in matched) or "no entry matches this node", "per-node files")
        names = [entry.get("name", text, "") for entry in every]
        near = next((name for name in names if _resembles(name, self._node_name)), None)
        if near and self._node_name not in names:
            self.warnings.append(f"no `{key}` entry is named {self._node_name}; was {excerpt(near)} meant for it?")
        return matched

    def _foremost(self, fitting: list[Section]) -> list[Section]:
        """Returns those of the matching entries that take precedence."""
        named = [entry for entry in fitting if entry.get("name", text, "") == self._node_name]
        labelled = [entry for entry in fitting if entry.section("matchLabels").raw and entry not in named]
        selected = [entry for entry in fitting if entry.section("nodelabelselector").raw]
        return named + labelled or selected or fitting

    def _applies(self, entry: Section) -> bool:
        """Tells whether the entry's name and selectors match this node."""
        name = entry.get("name", text, "")
        if name not in ("", EVERY_NODE, self._node_name):
            if _garbles(name, self._node_name):
                complaint = f"is {excerpt(name)}, which is not a valid node name; write just {self._node_name}"
                if entry.hides_devices():
                    raise ConfigError(f"{entry.where('name')} {complaint}")
                entry.warn("name", complaint)
            return False
        selector = entry.section("nodelabelselector")
        selector.check_keys(("matchLabels", "matchExpressions"), closed=entry.hides_devices())
        terms = [
            *selectors.equalities(entry.section("matchLabels").raw),
            *selectors.equalities(selector.section("matchLabels").raw),
            *map(_expression, selector.sections("matchExpressions")),
        ]
        self.goes_by_labels |= bool(terms)
        if name or terms:
            return selectors.match_all(terms, self._labels)
        complaint = "applies to no node; give it a name or matchLabels, or a nodelabelselector"
        if entry.hides_devices():
            raise ConfigError(f"{entry.where()} {complaint}")
        entry.warn("", complaint)
        return False

    def pick(self, name: str, read: Reader[T], default: T, *layers: Section | tuple[Section, str] | Option[Any]) -> T:
        """Returns the value from the first layer that sets it. A bare section holds it under `name`."""
        found: list[tuple[T, str]] = []
        for layer in layers:
            if not isinstance(layer, Option):
                section, key = layer if isinstance(layer, tuple) else (layer, name)
                if key in section:
                    found.append((section.require(key, read), section.where(key)))
            elif origin := self.flags.origin(layer):
                if found and found[0][0] != self.flags[layer]:
                    self.warnings.append(f"{origin} has no effect, because {found[0][1]} takes precedence")
                found.append((self.flags[layer], origin))
        value, origin = found[0] if found else (default, BUILT_IN)
        self.note(name, value, origin)
        return value

    def note(self, key: str, value: object, origin: str) -> None:
        """Records a setting and its origin for `hami-plugin config`."""
        self.effective.append(Effective(key, value, origin))


def _expression(section: Section) -> selectors.Term:
    return selectors.Term(
        section.require("key", text),
        section.require("operator", one_of(*selectors.OPERATORS)),
        section.get("values", listed(text), ()),
    )


def _garbles(name: str, node_name: str) -> bool:
    """Tells whether it is the node's name plus what no name can hold: markup, unseen characters, a second name."""
    words = re.findall(r"[A-Za-z0-9.-]+", re.sub(r"\x1b\[[0-9;]*m", "", name))
    return node_name in (*words, "".join(words))


def _resembles(name: str, node_name: str) -> bool:
    """Tells whether the names differ only in case or domain. A differing digit is how nodes are told apart."""
    return bool(name) and name != node_name and name.lower().split(".")[0] == node_name.lower().split(".")[0]
