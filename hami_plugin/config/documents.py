"""YAML and JSON files as plain dicts, lists and strings, within stated limits.

Scalars stay text until a reader knows their type, so `"4"` equals `4` and a chip named `310` keeps its name.
"""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

import yaml
from yaml.constructor import ConstructorError, SafeConstructor

from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt, printable

MAX_BYTES = 1 << 20  # what a ConfigMap can hold
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with aliases expanded
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _TextLoader(yaml.CSafeLoader):
    """Gives no type but null to a scalar, and refuses a repeated key."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL, _MERGE)]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors: ClassVar = {_NULL: SafeConstructor.construct_yaml_null}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != _NULL]
        if len(set(keys)) < len(node.value):
            raise ConstructorError(problem=f"the block {_key_fault(keys)}", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


def _key_fault(keys: Iterable[str]) -> str:
    repeated = [key for key, count in Counter(keys).items() if count > 1]
    fault = f"repeats the key {excerpt(repeated[0])}" if repeated else "has a key that is not text"
    return f"{fault}; each key must be plain text and appear only once"


def parse(content: bytes | str, name: str) -> dict[str, Any] | None:
    """Returns the one mapping that a config file holds, or None if it holds nothing at all."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise ConfigError(f"{name}: a block {_key_fault(key for key, _ in pairs)}")
        return mapping

    try:
        as_json = json.loads(content, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=unique)
        documents = [_JsonLimits(name).plain(as_json)]
    except (ValueError, RecursionError):
        documents = read_yaml(content, name, MAX_DEPTH, MAX_VALUES)
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ConfigError(
            f"{name} holds {len(documents)} YAML documents; keep one, and put each other in a file of its own"
        )
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{name} must be a mapping of keys to values, but starts with {excerpt(documents[0])}")
    return documents[0] if documents else None


def _check_limits(name: str, depth: int, max_depth: int, values: int, max_values: int) -> None:
    if depth > max_depth:
        raise ConfigError(f"{name} is nested more than {max_depth} levels deep; check that it is the right file")
    if values > max_values:
        raise ConfigError(f"{name} holds more than {max_values} values once aliases are expanded; shorten it")


class _JsonLimits:
    """Checks one JSON document against the limits, and turns its booleans into text like every other scalar."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values = 0

    def plain(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        _check_limits(self._name, depth + isinstance(value, dict | list), MAX_DEPTH, self._values, MAX_VALUES)
        if isinstance(value, dict):
            return {self.plain(key): self.plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.plain(item, depth + 1) for item in value]
        return str(value).lower() if isinstance(value, bool) else value


def read_yaml(content: bytes | str, name: str, max_depth: int, max_values: int) -> list[Any]:
    """Returns the file's YAML documents. Raises ConfigError if it is malformed or past a limit."""
    try:
        _check_yaml_limits(content, name, max_depth, max_values)
        return list(yaml.load_all(content, _TextLoader))
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{name} is not UTF-8 text (byte {error.position}); save it as UTF-8") from None
    except (yaml.YAMLError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{name} is not valid YAML or JSON: {_explain(error, content)}") from None


def _check_yaml_limits(content: bytes | str, name: str, max_depth: int, max_values: int) -> None:
    """Checks the limits on the parser's events, because the loader recurses and expands aliases without any."""
    values = 0
    anchored: dict[str | None, int] = {}  # how many values an alias stands for
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _TextLoader):
        if isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        _check_limits(name, len(opened), max_depth, values, max_values)


def _explain(error: Exception, content: bytes | str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return printable(" ".join(str(error).split()), 300)
    text = content if isinstance(content, str) else content.decode(errors="replace")
    lines = text.split("\n", mark.line + 1)[max(0, mark.line - 1) : mark.line + 1]
    unseen = [what for char, what in (("\t", "tabs"), ("\xa0", "no-break spaces")) if char in "".join(lines)]
    hint = f"; replace the {' and '.join(unseen)} there with plain spaces" if unseen else ""
    return f"line {mark.line + 1}, {excerpt(''.join(lines[-1:]))}: {getattr(error, 'problem', '')}{hint}"
