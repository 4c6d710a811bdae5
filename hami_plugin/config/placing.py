"""Tells a node config from a device config by its content, whatever its name or flag. Pure functions."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hami_plugin.config.sources import PER_NODE_LISTS, SHARED_NAMES, Source, fold, keys_of
from hami_plugin.errors import ConfigError

PLUGIN_FILE_BLOCKS = ("sharing", "flags", "imex")  # of the config file of NVIDIA's plugin
_PROSE_SUFFIXES = (".md", ".rst", ".txt")


def place(sources: Iterable[Source], blocks: Collection[str], earlier: Sequence[Source] = ()) -> list[Source]:
    """Gives each file the kind that its content shows, or a `fault` that says why it is not used.

    A file of both kinds comes out twice, and a saved ConfigMap once for each key. `blocks` has the top-level keys of a
    device config, and `earlier` the last good files. Placing the result again changes nothing.
    """
    files = unpack(sources)
    expected = {file.path for file in files if file.expected}
    placed: dict[tuple[str, bool], Source] = {}
    for file in files:
        if file.expected or file.path not in expected:  # one folder may be given to both flags
            for source in [file] if file.fault else _by_content(file, blocks, earlier):
                placed.setdefault((source.path, source.per_node), source)
    return _without_profiles(list(placed.values()), blocks)


def unpack(sources: Iterable[Source]) -> list[Source]:
    """Returns each file that can be parsed as JSON text, with the keys of a saved ConfigMap in place of that file."""
    return [file for source in sources for file in _unpacked(source)]


def _unpacked(source: Source) -> Iterator[Source]:
    """Yields the file as JSON text, or the keys in it if it was saved with `kubectl get configmap -o yaml`."""
    try:
        source = source.storable()
    except ConfigError:
        yield source
        return
    document = source.document() or {}
    if document.get("kind") == "ConfigMap":
        yield from _saved_keys(source, document)
    elif document.get("kind") in ("List", "ConfigMapList") and isinstance(items := document.get("items"), list):
        for position, item in enumerate(items or [None]):
            name = _mapping(item, "metadata").get("name", position)
            yield from _saved_keys(source._replace(path=f"{source.path}/{name}"), item)
    elif _lacks_version(document):
        yield source._replace(text=json.dumps(document | {"version": "v1"}, ensure_ascii=False))
    else:
        yield source


def _lacks_version(document: dict[str, Any]) -> bool:
    """Tells whether it is a config of NVIDIA's plugin without a `version`, which that plugin takes for v1."""
    values = {fold(key): value for key, value in document.items()}
    return not values.get("version") and any(isinstance(values.get(key), dict) for key in PLUGIN_FILE_BLOCKS)


def _mapping(parent: object, key: str) -> dict[str, Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _saved_keys(holder: Source, config_map: object) -> Iterator[Source]:
    data = {f"{holder.path}/{name}": text for name, text in _mapping(config_map, "data").items()}
    if not data:
        yield holder.unused("it is a saved Kubernetes object that has no keys under `data`")
    for key in keys_of(holder, _mapping(config_map, "data")):
        text = data[key.path] or ""
        if key.fault:
            yield key
        elif isinstance(text, str):
            yield from _unpacked(key._replace(text=text))
        else:
            yield key._replace(expected=True, fault=f"{key.path} must be text in a ConfigMap; put `|` after the key")


def _blocks_in(document: dict[str, Any], blocks: Collection[str]) -> set[str]:
    """Returns the vendors' blocks in a file. Many files have a `version`, so a plain value counts only as `v1`."""
    shaped = {fold(key) for key, value in document.items() if isinstance(value, dict | list) or value == "v1"}
    return shaped.intersection(blocks) if blocks else shaped.difference(PER_NODE_LISTS)


def _by_content(file: Source, blocks: Collection[str], earlier: Sequence[Source]) -> list[Source]:
    """Returns the file as a node config, a device config or both, or with the reason why it is not used."""
    before = {source.per_node for source in earlier if source.is_within(file.path)}
    try:
        document = file.document()
    except ConfigError as error:
        kinds = before or _apparent_kinds(file, blocks)
        if not kinds and not file.expected:
            return [file.unused(str(error).replace(file.path, "it", 1))]
    else:
        kinds = {False} if _blocks_in(document or {}, blocks) else set()
        if any(fold(key) in PER_NODE_LISTS for key in document or {}):
            kinds.add(True)
        if not kinds and document and (True in before or "filterdevices" in file.apparent_keys()):
            kinds = {True}  # so that the misspelt list is an error
        if not kinds and document and not (file.expected and (file.per_node or Path(file.path).name in SHARED_NAMES)):
            unused = file.unused(f"it has none of the keys {', '.join((*PER_NODE_LISTS, *blocks))} at its top")
            # A file that is named is still searched for a misspelt or malformed block.
            return [file, unused._replace(per_node=True)] if file.expected else [unused]
        kinds = kinds or before
        if not kinds and document is None and not file.expected:
            return [] if Path(file.path).name.startswith(".") else [file.unused("it is empty")]
    return [file._replace(per_node=kind) for kind in sorted(kinds or {file.per_node})]


def _apparent_kinds(file: Source, blocks: Collection[str]) -> set[bool]:
    """Guesses the kinds of a file that cannot be parsed. True stands for a node config."""
    if not file.expected and file.path.lower().endswith(_PROSE_SUFFIXES):
        return set()
    keys = file.apparent_keys()
    signs = {True: (*PER_NODE_LISTS, "filterdevices"), False: (*blocks, "sharing")}
    kinds = {kind for kind, names in signs.items() if not keys.isdisjoint(names)}
    return kinds | {file.per_node} if kinds and file.expected else kinds


def _without_profiles(sources: list[Source], blocks: Collection[str]) -> list[Source]:
    """Sets aside keys of one ConfigMap that have the same block, since each is meant for different nodes.

    The keys of NVIDIA's plugin, which have a `version`, are left for that vendor to choose from.
    """
    holders: dict[tuple[Path, str], list[Source]] = {}
    for source in sources:
        if source.expected or source.per_node:
            continue
        try:
            found = _blocks_in(source.document() or {}, blocks)
        except ConfigError:
            continue
        for block in found - {"version"}:
            holders.setdefault((Path(source.path).parent, block), []).append(source)
    reasons = {
        source: f"{len(files)} files in {folder} have a `{block}` block; name the one to use in --config-file"
        for (folder, block), files in sorted(holders.items())
        if len(files) > 1
        for source in files
    }
    return [source.unused(reasons[source]) if source in reasons else source for source in sources]
