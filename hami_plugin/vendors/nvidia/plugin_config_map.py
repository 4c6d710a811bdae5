"""Chooses this node's key of the ConfigMap of NVIDIA's plugin, by the rules of NVIDIA's chart. Pure functions."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hami_plugin.config.flags import Flags
from hami_plugin.config.placing import PLUGIN_FILE_BLOCKS, unpack
from hami_plugin.config.sources import PER_NODE_LISTS, Choice, Source, fold
from hami_plugin.errors import ConfigError, NoConfigChosen
from hami_plugin.text import excerpt, printable
from hami_plugin.vendors.nvidia.flags import DEFAULT_CONFIG, FALLBACK_STRATEGIES

LABEL = "nvidia.com/device-plugin.config"
_OWN_KEYS = frozenset(PLUGIN_FILE_BLOCKS)


def choose(
    sources: Sequence[Source],
    earlier: Sequence[Source],
    labels: Mapping[str, str],
    flags: Flags,
    blocks: Collection[str],
) -> Choice:
    """Leaves out the keys that are meant for other nodes. Raises ConfigError if none can be chosen.

    `earlier` has the last good files, and `blocks` every vendor's top-level keys.
    """
    foreign = {*PER_NODE_LISTS, "filterdevices", *blocks} - {"version"}
    files = unpack(sources)
    used_before = [old for old in earlier if _is_plugin_file(old) and foreign.isdisjoint(_top_keys(old))]
    candidates = [file for file in files if foreign.isdisjoint(_top_keys(file))]
    folders = {Path(file.path).parent for file in candidates if file.is_key and _is_plugin_file(file)}
    keys = [file for file in candidates if file.is_key and Path(file.path).parent in folders]
    if not keys:
        return Choice(files, warnings=_unused_request(files, earlier, labels, flags))
    others = [file for file in files if file not in keys]
    if any(not file.is_key and _is_plugin_file(file) for file in others):
        chosen, reason = None, "--config-file names a file"
    else:
        chosen, reason = _chosen_key(keys, labels, flags)
    if chosen:
        others.append(chosen._replace(expected=True))
    # Without this, the key that was in force would be kept as a file that has vanished.
    present = {file.path for file in others}
    others += [old._replace(text="{}", kept=False) for old in used_before if old.path not in present]
    return Choice(others, chosen=chosen.path if chosen else "none", reason=reason)


def _top_keys(file: Source) -> set[str]:
    """Returns the keys at the top of a file, or all that look like keys if it cannot be parsed."""
    try:
        return set(map(fold, file.document() or {}))
    except ConfigError:
        return file.apparent_keys()


def _is_plugin_file(file: Source) -> bool:
    try:
        document = {fold(key): value for key, value in (file.document() or {}).items()}
    except ConfigError:
        return not _OWN_KEYS.isdisjoint(file.apparent_keys())
    return "version" in document and (document["version"] == "v1" or not _OWN_KEYS.isdisjoint(document))


def _requested_key(labels: Mapping[str, str], flags: Flags) -> tuple[str, str]:
    """Returns the name of the key that the operator asks for, if any, and what names it."""
    if labels.get(LABEL):
        return labels[LABEL], f"the node label {LABEL}"
    return flags[DEFAULT_CONFIG], flags.origin(DEFAULT_CONFIG) or ""


def _chosen_key(keys: Sequence[Source], labels: Mapping[str, str], flags: Flags) -> tuple[Source | None, str]:
    """Returns the key to use, or None for the built-in values, and the reason."""
    by_name = {Path(key.path).name: key for key in reversed(keys)}
    # A key that is empty or `{}` is a config too: it asks for whole cards.
    configs = sorted(name for name, key in by_name.items() if _is_plugin_file(key) or _is_blank(key))
    available = f"{Path(keys[0].path).parent} has {printable(', '.join(configs), 300)}"
    requested, origin = _requested_key(labels, flags)
    if requested in by_name:
        return by_name[requested], origin
    if requested:
        raise ConfigError(
            f"{origin} names the config {excerpt(requested)}, but {available}; name one of those, or add that key"
        )
    for strategy in flags[FALLBACK_STRATEGIES]:
        if strategy == "named" and "default" in by_name:
            return by_name["default"], "its name is default"
        if strategy == "single" and len(configs) == 1:
            return by_name[configs[0]], "it is the only key"
        if strategy == "empty":
            return None, "the fallback strategy empty"
    raise NoConfigChosen(
        f"{available}, and nothing says which of these configs is for this node; set the node label {LABEL} to one "
        "of those names, or give --default-config, or add empty to --fallback-strategies to use none of them"
    )


def _is_blank(key: Source) -> bool:
    return key.text in ("", "{}") and not key.fault and not Path(key.path).name.startswith(".")


def _unused_request(
    files: Sequence[Source], earlier: Sequence[Source], labels: Mapping[str, str], flags: Flags
) -> tuple[str, ...]:
    """Returns a warning if a key is asked for while NVIDIA's ConfigMap is not mounted at all."""
    requested, origin = _requested_key(labels, flags)
    if not requested or any(_is_plugin_file(file) or Path(file.path).name == requested for file in (*files, *earlier)):
        return ()
    return (
        f"{origin} names the config {excerpt(requested)}, but no --config-file holds a config of NVIDIA's plugin; "
        "mount that ConfigMap, or remove the name if it is left over",
    )
