"""Nodes, pods, quotas and claims from the API server or from `kubectl get` output."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from hami_plugin.config import documents
from hami_plugin.errors import ApiError, ConfigError, ParseError
from hami_plugin.kube.api import RESOURCES, SLICES, Api, node_path
from hami_plugin.model import description
from hami_plugin.model.claims import ResourceClaim, ResourceSlice, selector_expressions
from hami_plugin.model.pods import Json, Node, Pod, quantity
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)

MAX_INPUT_MIB = 4096
_REMEDY = "make it with `kubectl get nodes,pods -A -o json`"
_CLAIMS = f"{RESOURCES}/resourceclaims"
_UNPREPARED = "FailedPrepareDynamicResources"


class PodDetails(NamedTuple):
    """What the spec and the status say of a pod that does not run."""

    pod: Pod
    labels: Mapping[str, str] = {}
    scheduler: str = ""
    node_selector: Mapping[str, str] = {}
    reason: str = ""
    message: str = ""  # from the scheduler, or else from the kubelet

    @classmethod
    def parse(cls, pod: Pod, raw: Json) -> "PodDetails":
        spec = raw.get("spec") or {}
        status = raw.get("status") or {}
        unmet = [condition for condition in status.get("conditions") or () if condition.get("type") == "PodScheduled"]
        waits = [
            (container.get("state") or {}).get("waiting") or {} for container in status.get("containerStatuses") or ()
        ]
        message = next((source["message"] for source in (status, *unmet, *waits) if source.get("message")), "")
        return cls(
            pod,
            labels=dict(raw["metadata"].get("labels") or {}),
            scheduler=str(spec.get("schedulerName") or "default-scheduler"),
            node_selector=dict(spec.get("nodeSelector") or {}),
            reason=str(status.get("reason") or ""),
            message=str(message),
        )


@dataclass
class Objects:
    """All that was read."""

    nodes: list[Node] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    not_running: list[PodDetails] = field(default_factory=list)  # of the pending and the failed pods
    quotas: dict[tuple[str, str], int] = field(default_factory=dict)  # the lowest limit, by namespace and resource
    claims: dict[str, ResourceClaim] = field(default_factory=dict)
    slices: list[ResourceSlice] | None = None  # None where they were not read
    classes: dict[str, tuple[str, ...]] | None = None  # the selectors of each DeviceClass; None where not read
    unprepared: dict[str, tuple[str, str]] = field(default_factory=dict)  # by pod uid: time and message

    def add(self, kind: str, raw: Json) -> None:
        if kind == "Node":
            self.nodes.append(_checked(Node.parse(raw)))
        elif kind == "Pod":
            self.pods.append(pod := _checked(Pod.parse(raw)))
            if pod.phase in ("Pending", "Failed"):
                self.not_running.append(PodDetails.parse(pod, raw))
        elif kind == "ResourceClaim":
            claim = ResourceClaim.parse(raw)
            self.claims[claim.key] = claim
        elif kind == "ResourceSlice":
            self.slices = self.slices or []
            self.slices.append(ResourceSlice.parse(raw))
        elif kind == "DeviceClass":
            self.classes = self.classes or {}
            self.classes[raw["metadata"]["name"]] = selector_expressions(raw.get("spec") or {})
        elif kind == "Event" and raw.get("reason") == _UNPREPARED:
            uid = raw["involvedObject"].get("uid") or ""
            failure = str(raw.get("lastTimestamp") or ""), str(raw.get("message") or "")
            self.unprepared[uid] = max(failure, self.unprepared.get(uid, failure))
        elif kind == "ResourceQuota":
            for name, amount in ((raw.get("spec") or {}).get("hard") or {}).items():
                if name.startswith("limits."):
                    key = raw["metadata"].get("namespace") or "default", name.removeprefix("limits.")
                    self.quotas[key] = min(quantity(amount), self.quotas.get(key, quantity(amount)))


def from_cluster(api: Api, names: Sequence[str], with_causes: bool = False) -> Objects:
    """Reads the objects from the API server. `with_causes` adds what explains a waiting pod, such as quotas."""
    found = Objects()
    for raw in [api.request("GET", node_path(name)) for name in names] or api.pages("/api/v1/nodes"):
        found.add("Node", raw)
    for query in [{"fieldSelector": f"spec.nodeName={name}"} for name in names] or [{}]:
        for raw in api.pages("/api/v1/pods", **query):
            found.add("Pod", raw)
    if with_causes:
        _add_if_allowed(api, found, "ResourceQuota", "/api/v1/resourcequotas", "quotas were not checked")
    serves_claims = any(map(description.tells_of_claims, found.nodes))
    names_claims = any(pod.claims for pod in found.pods)
    if serves_claims:
        _add_claims_and_slices(api, found)
    elif names_claims:  # they hold no device that is shown, but may be what a pod waits for
        _add_if_allowed(api, found, "ResourceClaim", _CLAIMS, "pods that wait for a claim are left out")
    if with_causes and serves_claims and names_claims:
        unchecked = "the classes that claims name were not checked"
        if _add_if_allowed(api, found, "DeviceClass", f"{RESOURCES}/deviceclasses", unchecked):
            found.classes = found.classes or {}
    if with_causes and (serves_claims or names_claims):
        unchecked = "a failure to prepare a claim cannot be seen"
        _add_if_allowed(api, found, "Event", "/api/v1/events", unchecked, fieldSelector=f"reason={_UNPREPARED}")
    return found


def _add_claims_and_slices(api: Api, found: Objects) -> None:
    """Reads both or fails, because without them a held device would show as free."""
    try:
        for raw in api.pages(_CLAIMS):
            found.add("ResourceClaim", raw)
        found.slices = list(map(ResourceSlice.parse, api.pages(SLICES)))
    except ApiError as error:
        remedy = "ask for the right to list resourceclaims and resourceslices" if error.denied else "try again"
        raise ApiError(f"cannot tell which devices are free ({error}); {remedy}", error.status) from None


def _add_if_allowed(api: Api, found: Objects, kind: str, path: str, consequence: str, **query: str) -> bool:
    """Reads a list that only explains a waiting pod, and tells whether it could. If not, logs what is unknown."""
    try:
        for raw in api.pages(path, **query):
            found.add(kind, raw)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        log.warning("%s cannot be listed, so %s (%s)", path.rpartition("/")[2], consequence, error)
        return False
    return True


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
    """Raises TypeError for values that no API server gives. An empty YAML annotation becomes empty text."""
    for key, value in item.annotations.items():
        if not isinstance(value, str):
            item.annotations[key] = "".join(() if value is None else [value])
    if not isinstance(item.name, str) or not isinstance(getattr(item, "node", ""), str):
        raise TypeError
    return item


def _read_within_limit(stream: BinaryIO, name: str) -> bytes:
    """Reads to the end. A file past the limit is refused unread, and a pipe as soon as it passes the limit."""
    limit = MAX_INPUT_MIB << 20
    too_large = ConfigError(f"{name} is larger than {MAX_INPUT_MIB} MiB; save fewer nodes and pods, or leave out -f")
    if stream.seekable():
        start = stream.tell()
        if stream.seek(0, os.SEEK_END) - start > limit:
            raise too_large
        stream.seek(start)
    content = io.BytesIO()
    while chunk := stream.read(1 << 20):
        content.write(chunk)
        if content.tell() > limit:
            raise too_large
    return content.getvalue()


def read_documents(path: str) -> list[Any]:
    """Returns the JSON or YAML documents in a file, or in standard input for `-`."""
    try:
        if path == "-":
            content = _read_within_limit(sys.stdin.buffer, "standard input")
        else:
            with open(path, "rb") as file:
                content = _read_within_limit(file, path)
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
    """Yields each object with its kind, looking into lists."""
    if depth >= 4:
        return
    for value in values:
        if isinstance(value, list):
            yield from _items(value, implied, depth + 1)
        elif isinstance(value, dict) and isinstance(value.get("items"), list):
            yield from _items(value["items"], str(value.get("kind", "")).removesuffix("List"), depth + 1)
        elif isinstance(value, dict):
            yield value.get("kind") or implied, value
