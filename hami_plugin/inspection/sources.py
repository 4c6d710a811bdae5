"""Nodes, pods, quotas and claims from the API server or from `kubectl get` output."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hami_plugin import description
from hami_plugin.claims import ResourceClaim, ResourceSlice
from hami_plugin.cluster.api import RESOURCES, SLICES, Api, node_path
from hami_plugin.config import documents
from hami_plugin.errors import ApiError, ConfigError, ParseError
from hami_plugin.pods import Json, Node, Pod, quantity
from hami_plugin.text import excerpt

_REMEDY = "make it with `kubectl get nodes,pods -A -o json`"
_UNPREPARED = "FailedPrepareDynamicResources"


class Story(NamedTuple):
    """What the spec and the status say of a pod that does not run."""

    pod: Pod
    labels: Mapping[str, str]
    scheduler: str
    node_selector: Mapping[str, str]
    reason: str
    said: str  # by the scheduler, or else by the kubelet

    @classmethod
    def parse(cls, pod: Pod, raw: Json) -> "Story":
        spec = raw.get("spec") or {}
        status = raw.get("status") or {}
        unmet = [each for each in status.get("conditions") or () if each.get("type") == "PodScheduled"]
        waits = [(each.get("state") or {}).get("waiting") or {} for each in status.get("containerStatuses") or ()]
        said = next((each["message"] for each in (status, *unmet, *waits) if each.get("message")), "")
        return cls(
            pod,
            dict(raw["metadata"].get("labels") or {}),
            str(spec.get("schedulerName") or "default-scheduler"),
            dict(spec.get("nodeSelector") or {}),
            str(status.get("reason") or ""),
            str(said),
        )


@dataclass
class Objects:
    """All that was read."""

    nodes: list[Node] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    stories: list[Story] = field(default_factory=list)  # of the pending and the failed pods
    quotas: dict[tuple[str, str], int] = field(default_factory=dict)  # the lowest limit, by namespace and resource
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    slices: list[ResourceSlice] | None = None  # None where they were not read
    unprepared: dict[str, tuple[str, str]] = field(default_factory=dict)  # by pod uid: time and message

    def add(self, kind: str, raw: Json) -> None:
        if kind == "Node":
            self.nodes.append(_checked(Node.parse(raw)))
        elif kind == "Pod":
            self.pods.append(pod := _checked(Pod.parse(raw)))
            if pod.phase in ("Pending", "Failed"):
                self.stories.append(Story.parse(pod, raw))
        elif kind == "ResourceClaim":
            claim = ResourceClaim.parse(raw)
            self.claims[claim.key] = claim
        elif kind == "ResourceSlice":
            self.slices = self.slices or []
            self.slices.append(ResourceSlice.parse(raw))
        elif kind == "Event" and raw.get("reason") == _UNPREPARED:
            uid = raw["involvedObject"]["uid"]
            said = str(raw.get("lastTimestamp") or ""), str(raw["message"])
            self.unprepared[uid] = max(said, self.unprepared.get(uid, said))
        elif kind == "ResourceQuota":
            for name, amount in ((raw.get("spec") or {}).get("hard") or {}).items():
                if name.startswith("limits."):
                    key = raw["metadata"].get("namespace") or "default", name.removeprefix("limits.")
                    self.quotas[key] = min(quantity(amount), self.quotas.get(key, quantity(amount)))


def from_cluster(api: Api, names: Sequence[str], with_causes: bool = False) -> Objects:
    """`with_causes` adds what only explains a waiting pod: quotas and Events."""
    found = Objects()
    for raw in [api.request("GET", node_path(name)) for name in names] or api.pages("/api/v1/nodes"):
        found.add("Node", raw)
    for query in [{"fieldSelector": f"spec.nodeName={name}"} for name in names] or [{}]:
        for raw in api.pages("/api/v1/pods", **query):
            found.add("Pod", raw)
    with contextlib.suppress(ApiError):  # the other causes can be told without the right to list them
        for raw in api.pages("/api/v1/resourcequotas") if with_causes else ():
            found.add("ResourceQuota", raw)
    if any(pod.claims for pod in found.pods) or any(map(description.tells_of_claims, found.nodes)):
        _add_claims(api, found, with_events=with_causes)
    return found


def _add_claims(api: Api, found: Objects, with_events: bool) -> None:
    """Each may be forbidden, and the findings then say what is missing."""
    with contextlib.suppress(ApiError):
        for raw in api.pages(f"{RESOURCES}/resourceclaims"):
            found.add("ResourceClaim", raw)
    with contextlib.suppress(ApiError):
        found.slices = list(map(ResourceSlice.parse, api.pages(SLICES)))
    with contextlib.suppress(ApiError):
        for raw in api.pages("/api/v1/events", fieldSelector=f"reason={_UNPREPARED}") if with_events else ():
            found.add("Event", raw)


def from_files(paths: Iterable[str]) -> Objects:
    found = Objects()
    for path in paths:
        for kind, item in _items(read_documents(path), ""):
            try:
                found.add(kind, item)
            except (TypeError, KeyError, AttributeError, ValueError):
                raise ParseError(f"{path} has a malformed {kind}: {excerpt(item)}") from None
    if not found.nodes:
        raise ParseError(f"the input has no Node; {_REMEDY}")
    return found


def _checked(item: Any) -> Any:
    """An empty YAML value is read as None, and anything else that is not text never came from an API server."""
    for key, value in item.annotations.items():
        if not isinstance(value, str):
            item.annotations[key] = "".join(() if value is None else [value])
    if not isinstance(item.name, str) or not isinstance(getattr(item, "node", ""), str):
        raise TypeError
    return item


def read_documents(path: str) -> list[Any]:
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
