"""YAML and JSON files as plain dicts, lists and strings, within stated limits.

Scalars stay text until a reader knows their type, so `"4"` equals `4` and a chip named `310` keeps its name.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any

from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt, printable

MAX_BYTES = 1 << 20  # what a ConfigMap can hold
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


def decode(data: bytes, name: str) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def parse(text: str, name: str) -> dict[str, Any]:
    """The one mapping that a config file holds."""
    if text.lstrip().startswith("{"):
        try:
            json.loads(text)
            text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not
        except (ValueError, RecursionError):
            pass
    documents = [document for document in read_yaml(text, name, MAX_DEPTH, MAX_VALUES) if document is not None]
    if len(documents) > 1:
        raise ConfigError(f"{name} holds {len(documents)} YAML documents; keep one")
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{name} must hold keys with values, but starts with {excerpt(text)}")
    return documents[0] if documents else {}


def read_yaml(text: str, name: str, max_depth: int, max_values: int) -> Iterator[Any]:
    """Builds from the parser's events, since PyYAML's loaders recurse and expand aliases without limit."""
    import yaml  # a daemon with no config files never needs it

    top: list[Any] = []
    items, opened, values = top, [], 0
    anchors: dict[str, tuple[Any, int]] = {}
    stack: list[list[Any]] = []
    try:
        next_event = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text).get_event
        while (event := next_event()) is not None:
            kind = type(event)
            if kind is yaml.ScalarEvent:
                items.append(None if event.value in _NULLS and not event.style else event.value)
                values += 1
                if event.anchor:
                    anchors[event.anchor] = items[-1], 1
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                stack.append(items)
                opened.append((event, values))
                items, values = [], values + 1
                if len(stack) > max_depth:
                    raise ConfigError(f"{name} is nested more than {max_depth} levels deep; flatten it")
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                start, before = opened.pop()
                built = _mapping(items, name, start) if kind is yaml.MappingEndEvent else items
                items = stack.pop()
                items.append(built)
                if start.anchor:
                    anchors[start.anchor] = built, values - before
            elif kind is yaml.AliasEvent:
                if event.anchor not in anchors:
                    raise ConfigError(f"{name}, line {event.start_mark.line + 1}: unknown alias; define it first")
                items.append(anchors[event.anchor][0])
                values += anchors[event.anchor][1]
            elif kind is yaml.DocumentEndEvent:
                yield top.pop()
            if values > max_values:
                raise ConfigError(f"{name} holds more than {max_values} values once aliases are expanded; shorten it")
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{name} is not valid YAML or JSON: {_explain(error, text)}") from None


def _explain(error: Exception, text: str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return printable(" ".join(str(error).split()), 300)
    lines = text.split("\n", mark.line + 1)[max(0, mark.line - 1) : mark.line + 1]
    unseen = [what for char, what in (("\t", "tabs"), ("\xa0", "no-break spaces")) if char in "".join(lines)]
    hint = f"; replace the {' and '.join(unseen)} there with plain spaces" if unseen else ""
    return f"line {mark.line + 1}, {excerpt(''.join(lines[-1:]))}: {getattr(error, 'problem', '')}{hint}"


def _mapping(items: list[Any], name: str, start: Any) -> dict[str, Any]:
    keys = items[::2]
    try:
        result = dict(zip(keys, items[1::2], strict=True))
    except TypeError:
        result = {None: None}
    if None in result or len(result) < len(keys):
        repeated = next((key for key in result if keys.count(key) > 1), None) if len(keys) < 1000 else None
        fault = f"repeats the key {excerpt(repeated)}" if repeated else "has a key that is repeated or is not text"
        raise ConfigError(f"{name}: the block at line {start.start_mark.line + 1} {fault}; keep one plain key of each")
    if "<<" in result:
        merged = result.pop("<<")
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise ConfigError(f"{name}, line {start.start_mark.line + 1}: `<<` must merge keys with values")
            result = base | result
    return result
