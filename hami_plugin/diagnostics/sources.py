"""Nodes, pods, quotas, claims and workloads from the API server or from `kubectl get` output."""

import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote

from hami_plugin.config import documents
from hami_plugin.diagnostics.dra.specs import ClaimSpec, DeviceClass, PodClaim, pod_claims
from hami_plugin.diagnostics.filters import NodeFilters
from hami_plugin.diagnostics.workloads import API_GROUPS, FAILED_CREATE, Workload
from hami_plugin.errors import ApiError, ConfigError, ParseError
from hami_plugin.kube.api import RESOURCES, Api, node_path
from hami_plugin.model import description
from hami_plugin.model.claims import ResourceClaim, ResourceSlice
from hami_plugin.model.pods import Json, Node, Pod, quantity
from hami_plugin.text import excerpt

log = logging.getLogger(__name__)

MAX_INPUT_MIB = 4096
_REMEDY = "make it with `kubectl get nodes,pods -A -o json`"
_UNPREPARED = "FailedPrepareDynamicResources"
_CLAIM_NOT_MADE = "FailedResourceClaimCreation"
_PREFIXES = {
    **dict.fromkeys(("ResourceClaim", "ResourceClaimTemplate", "ResourceSlice", "DeviceClass"), RESOURCES),
    **{kind: f"/apis/{group}/v1" for kind, group in API_GROUPS.items()},
}


class PodDetails(NamedTuple):
    """What the spec and the status say of a pod that does not run."""

    pod: Pod
    labels: Mapping[str, str] = {}
    scheduler: str = ""
    node_selector: Mapping[str, str] = {}
    reason: str = ""
    message: str = ""  # from the scheduler, or else from the kubelet
    claims: tuple[PodClaim, ...] = ()
    start_error: str = ""  # why the runtime could not create or start a container

    @classmethod
    def parse(cls, pod: Pod, raw: Json) -> "PodDetails":
        spec = raw.get("spec") or {}
        status = raw.get("status") or {}
        unmet = [condition for condition in status.get("conditions") or () if condition.get("type") == "PodScheduled"]
        states = [container.get("state") or {} for container in status.get("containerStatuses") or ()]
        waits = [state.get("waiting") or {} for state in states]
        ends = [end for state in states if (end := state.get("terminated") or {}).get("reason") == "StartError"]
        message = next((source["message"] for source in (status, *unmet, *waits) if source.get("message")), "")
        return cls(
            pod,
            labels=dict(raw["metadata"].get("labels") or {}),
            scheduler=str(spec.get("schedulerName") or "default-scheduler"),
            node_selector=dict(spec.get("nodeSelector") or {}),
            reason=str(status.get("reason") or ""),
            message=str(message),
            claims=pod_claims(spec, status),
            start_error=next((str(state["message"]) for state in (*ends, *waits) if state.get("message")), ""),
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
    classes: dict[str, DeviceClass] = field(default_factory=dict)
    unallocated: dict[str, ClaimSpec] = field(default_factory=dict)  # what those claims ask for, by key
    templates: dict[str, ClaimSpec] = field(default_factory=dict)  # the ResourceClaimTemplates, by key
    unprepared: dict[str, tuple[str, str]] = field(default_factory=dict)  # by pod uid: time and message
    not_created: dict[str, tuple[str, str]] = field(default_factory=dict)  # the same, of a claim or pod not made
    failing_kinds: set[str] = field(default_factory=set)  # of the objects that those Events are about
    workloads: list[Workload] = field(default_factory=list)  # those that lack device pods
    labels: dict[str, Mapping[str, str]] = field(default_factory=dict)  # of the running device pods, by key
    filters: NodeFilters = field(default_factory=NodeFilters)
    kinds_read: set[str] = field(default_factory=set)  # only of these kinds is an absent object known not to exist
    denied: list[str] = field(default_factory=list)  # the lists that the user may not read, such as `nodes`
    partial: bool = False  # one of those is needed to tell which devices are free

    def add(self, kind: str, raw: Json) -> None:
        self.kinds_read.add(kind)
        self.filters.add(kind, raw)
        if kind == "Node":
            self.nodes.append(_checked(Node.parse(raw)))
        elif kind == "Pod":
            self.pods.append(pod := _checked(Pod.parse(raw)))
            if pod.phase in ("Pending", "Failed"):
                self.not_running.append(PodDetails.parse(pod, raw))
            elif pod.containers or pod.claims:
                self.labels[pod.key] = dict(raw["metadata"].get("labels") or {})
        elif kind == "ResourceClaim":
            claim = ResourceClaim.parse(raw)
            self.claims[claim.key] = claim
            if not (raw.get("status") or {}).get("allocation"):
                self.unallocated[claim.key] = ClaimSpec.parse(raw.get("spec"))
        elif kind == "ResourceClaimTemplate":
            name = f"{raw['metadata'].get('namespace') or 'default'}/{raw['metadata']['name']}"
            self.templates[name] = ClaimSpec.parse(raw["spec"].get("spec"))
        elif kind == "ResourceSlice":
            self.slices = self.slices or []
            self.slices.append(ResourceSlice.parse(raw))
        elif kind == "DeviceClass":
            self.classes[raw["metadata"]["name"]] = DeviceClass.parse(raw)
        elif kind == "Event" and raw.get("reason") in (_UNPREPARED, _CLAIM_NOT_MADE, FAILED_CREATE):
            self._add_event(raw)
        elif kind in API_GROUPS and raw.get("apiVersion", "apps/v1") in ("apps/v1", "batch/v1"):
            if workload := Workload.parse(kind, raw):
                self.workloads.append(workload)
        elif kind == "ResourceQuota":
            for name, amount in ((raw.get("spec") or {}).get("hard") or {}).items():
                if name.startswith("limits."):
                    key = raw["metadata"].get("namespace") or "default", name.removeprefix("limits.")
                    self.quotas[key] = min(quantity(amount), self.quotas.get(key, quantity(amount)))

    def _add_event(self, raw: Json) -> None:
        """Keeps the latest failure of each object."""
        latest = self.unprepared if raw["reason"] == _UNPREPARED else self.not_created
        uid = raw["involvedObject"].get("uid") or ""
        failure = str(raw.get("lastTimestamp") or ""), str(raw.get("message") or "")
        latest[uid] = max(failure, latest.get(uid, failure))
        self.failing_kinds.add(str(raw["involvedObject"].get("kind")))


class _Lister:
    """Lists objects from the API server into `Objects`."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self.found = Objects()

    def add(self, kind: str, namespace: str = "", **query: str) -> None:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        for raw in self._api.pages(f"{_PREFIXES.get(kind, '/api/v1')}{scope}/{_plural(kind)}", **query):
            self.found.add(kind, raw)
        self.found.kinds_read.add(kind)

    def add_if_allowed(self, kind: str, consequence: str, namespace: str = "", **query: str) -> bool:
        """Reads a list that only explains a waiting pod, and tells whether it could. If not, logs what is unknown."""
        try:
            self.add(kind, namespace, **query)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            if _plural(kind) not in self.found.denied:
                self.found.denied.append(_plural(kind))
                log.warning("%s cannot be listed, so %s (%s)", _plural(kind), consequence, error)
            return False
        return True

    def add_all(self, kind: str, **query: str) -> bool:
        """Reads a list without which a held device would show as free, and tells whether it could.

        Only a question about one namespace can do without it, and then gets a partial answer.
        """
        try:
            self.add(kind, **query)
        except ApiError as error:
            if error.status == 403 and self._namespace:
                self.found.partial = True
                self.found.denied.append(f"{_plural(kind)} of the whole cluster")
                return False
            if not kind.startswith("Resource"):
                raise
            remedy = "ask for the right to list resourceclaims and resourceslices" if error.denied else "try again"
            raise ApiError(f"cannot tell which devices are free ({error}); {remedy}", error.status) from None
        return True


def _plural(kind: str) -> str:
    return kind.lower() + ("es" if kind.endswith("s") else "s")


def from_cluster(api: Api, names: Sequence[str], with_causes: bool = False, namespace: str = "") -> Objects:
    """Reads the objects from the API server.

    `with_causes` adds what explains a waiting pod, such as quotas and Events. With `namespace`, these are read only
    there, and a user who may not read the rest of the cluster gets what they can see, marked as `partial`.
    """
    lister = _Lister(api, namespace)
    found = lister.found
    for name in names:
        found.add("Node", api.request("GET", node_path(name)))
        lister.add("Pod", fieldSelector=f"spec.nodeName={name}")
    if not names:
        lister.add_all("Node")
        if not lister.add_all("Pod"):
            lister.add("Pod", namespace)
    serves_claims = any(map(description.tells_of_claims, found.nodes))
    names_claims = any(pod.claims for pod in found.pods) or any(details.claims for details in found.not_running)
    if serves_claims and not found.partial and lister.add_all("ResourceClaim") and lister.add_all("ResourceSlice"):
        found.slices = found.slices or []
    elif names_claims and "ResourceClaim" not in found.kinds_read:  # they may still be what a pod waits for
        lister.add_if_allowed("ResourceClaim", "what a pod's claims ask for was not checked", namespace)
    if with_causes:
        _add_causes(lister, namespace, with_claims=serves_claims or names_claims)
    return found


def _add_causes(lister: _Lister, namespace: str, with_claims: bool) -> None:
    found = lister.found
    lister.add_if_allowed("ResourceQuota", "quotas were not checked", namespace)
    unseen = "a failure to create a pod or a claim, or to prepare a claim, cannot be seen"
    for reason in (FAILED_CREATE, *((_UNPREPARED, _CLAIM_NOT_MADE) if with_claims else ())):
        lister.add_if_allowed("Event", unseen, namespace, fieldSelector=f"reason={reason}")
    # A Deployment keeps the failure in its status. The other kinds are worth listing only if an Event names one.
    for kind in sorted(found.failing_kinds & API_GROUPS.keys() | {"Deployment"}):
        lister.add_if_allowed(kind, "pods that they could not create are left out", namespace)
    if with_claims:
        lister.add_if_allowed("DeviceClass", "the classes that claims name were not checked")
    if any(not entry.claim for details in found.not_running for entry in details.claims):
        lister.add_if_allowed("ResourceClaimTemplate", "the templates that pods name were not checked", namespace)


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
