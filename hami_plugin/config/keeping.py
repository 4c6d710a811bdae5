"""Decides which vanished config files stay in force. Pure functions."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hami_plugin.config.sources import EVERY_NODE, SELECTING_KEYS, Source, fold
from hami_plugin.errors import ConfigError

Settings = dict[tuple[str, str], object]  # by whom they are for, and by key


@dataclass(frozen=True, kw_only=True)
class Keeper:
    """Keeps a vanished file for one vendor on one node, until it has a successor or is dropped with `{}`."""

    node_name: str
    blocks: Collection[str]  # the vendor's top-level keys in a device config
    lists: Collection[str]  # and in a node config
    watched: Collection[Path]  # the files and folders that are read

    def merge(self, earlier: Sequence[Source], found: Sequence[Source]) -> list[Source]:
        """Returns the files that were found, with each kept one in its old place, since order decides precedence."""
        present = [source for source in found if not source.fault]
        known = {source.path for source in earlier}
        # A path that cannot be read is an error, unless it is known what it held.
        merged = [source for source in found if not (source.fault and source.expected and _has_gone(source, earlier))]
        position = 0
        for old in earlier:
            places = [index for index, source in enumerate(merged) if source.path == old.path and not source.fault]
            if any(source.path == old.path for source in present):
                position = places[-1] + 1
            elif self._settings(old) and not any(self._replaces(new, old, new.path not in known) for new in present):
                merged.insert(position, old._replace(kept=True))
                position += 1
            elif any(source.fault and source.expected and old.is_within(source.path) for source in found):
                merged.append(old._replace(text="{}"))  # so that its path stays known
        return merged

    def _is_watched(self, source: Source) -> bool:
        return any(source.is_within(str(path)) for path in self.watched)

    def warning(self, kept: Source) -> str:
        flag = "--node-config-file" if kept.per_node else "--config-file"
        remedy = "write {} in that file"
        if not self._is_watched(kept):
            remedy = f"write {{}} in a new file or ConfigMap key and give that to {flag}"
        return (
            f"{kept.path} has gone, so its last good content stays in force. Restore the file to keep those settings. "
            f"To drop them, {remedy}; once the daemon has read that, you can remove it"
        )

    def _replaces(self, new: Source, old: Source, has_appeared: bool) -> bool:
        """Tells whether a file that is present succeeds one that has gone."""
        if old.is_within(new.path):
            return True  # a saved ConfigMap has been overwritten
        try:
            document = new.document()
        except ConfigError:
            return False
        before, after = self._settings(old), self._settings(new)
        if new.per_node == old.per_node and before.items() <= after.items():
            return True
        if not has_appeared or document is None:
            return False
        is_renamed_key = new.is_key and Path(new.path).parent == Path(old.path).parent
        if not document:
            return is_renamed_key or (new.per_node == old.per_node and not self._is_watched(old))
        if new.per_node != old.per_node:
            return False
        if is_renamed_key and old.per_node:
            return any(fold(key) in self.lists for key in document)
        # Any other file, such as the sample that the chart falls back on, must set all that the old one did.
        return before.keys() <= after.keys()

    def _settings(self, source: Source) -> Settings:
        """Returns what the file says that concerns this vendor and may concern this node."""
        document = _folded(source.document())
        if not source.per_node:
            return {(block, ""): document for block in self.blocks if document.get(block)}
        settings: Settings = {}
        selecting = [fold(key) for key in SELECTING_KEYS]
        for entries in (document.get(key) for key in self.lists):
            for entry in map(_folded, entries if isinstance(entries, list) else ()):
                if str(entry.get("name") or "").strip() in ("", EVERY_NODE, self.node_name):
                    whom = json.dumps([entry.get(key) for key in selecting], sort_keys=True)
                    for key, value in entry.items():
                        if key not in selecting and (any(value.values()) if isinstance(value, dict) else value):
                            settings[whom, key] = [settings[whom, key], value] if (whom, key) in settings else value
        return settings


def _has_gone(unreadable: Source, earlier: Sequence[Source]) -> bool:
    return unreadable.missing and any(old.is_within(unreadable.path) for old in earlier)


def _folded(value: object) -> dict[str, Any]:
    return {fold(key): below for key, below in value.items()} if isinstance(value, dict) else {}
