"""Nodes and pods from the API server or from `kubectl get` output."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hami_plugin.cluster.api import Api, node_path
from hami_plugin.config import documents
from hami_plugin.errors import ConfigError, ParseError
from hami_plugin.pods import Node, Pod
from hami_plugin.text import excerpt

Objects = tuple[list[Node], list[Pod]]
_REMEDY = "make it with `kubectl get nodes,pods -A -o json`"


def from_cluster(api: Api, names: Sequence[str]) -> Objects:
    if not names:
        nodes = list(map(Node.parse, api.pages("/api/v1/nodes")))
        return nodes, list(map(Pod.parse, api.pages("/api/v1/pods")))
    nodes = [Node.parse(api.request("GET", node_path(name))) for name in names]
    return nodes, [
        Pod.parse(raw) for n in nodes for raw in api.pages("/api/v1/pods", fieldSelector=f"spec.nodeName={n.name}")
    ]


def from_files(paths: Iterable[str]) -> Objects:
    nodes = []
    pods = []
    for path in paths:
        for kind, item in _items(_documents(path), ""):
            try:
                if kind == "Node":
                    nodes.append(_checked(Node.parse(item)))
                elif kind == "Pod":
                    pods.append(_checked(Pod.parse(item)))
            except (TypeError, KeyError, AttributeError, ValueError):
                raise ParseError(f"{path} has a malformed {kind}: {excerpt(item)}") from None
    if not nodes:
        raise ParseError(f"the input has no Node; {_REMEDY}")
    return nodes, pods


def _checked(item: Any) -> Any:
    """An empty YAML value is read as None, and anything else that is not text never came from an API server."""
    for key, value in item.annotations.items():
        if not isinstance(value, str):
            item.annotations[key] = "".join(() if value is None else [value])
    if not isinstance(item.name, str) or not isinstance(getattr(item, "node", ""), str):
        raise TypeError
    return item


def _documents(path: str) -> list[Any]:
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    try:
        return [json.loads(content)]
    except (ValueError, RecursionError):
        if content.lstrip().startswith(b"Name:"):
            raise ParseError(f"{path} is the output of `kubectl describe`; {_REMEDY}") from None
    try:
        return documents.read_yaml(content, path, max_depth=200, max_values=len(content) + 100)
    except ConfigError as error:
        raise ConfigError(f"{error}; {_REMEDY}") from None


def _items(values: list[Any], implied: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for value in values if depth < 4 else ():
        if isinstance(value, list):
            yield from _items(value, implied, depth + 1)
        elif isinstance(value, dict) and isinstance(value.get("items"), list):
            yield from _items(value["items"], str(value.get("kind", "")).removesuffix("List"), depth + 1)
        elif isinstance(value, dict):
            yield value.get("kind") or implied, value
