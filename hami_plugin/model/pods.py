"""The few facts about pods and nodes that the daemon keeps, read from the API's JSON."""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kubernetes.utils import parse_quantity

from hami_plugin.text import integer

Json = dict[str, Any]

UNKNOWN_VALUE = "(from valueFrom)"  # of a variable that the kubelet fills in
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def quantity(value: object) -> int:
    """Parses a Kubernetes quantity as a whole number, or else returns 0. The API rewrites 3000 as `3k`."""
    return _thousandths(str(value)) // 1000


def thousandths(value: object) -> int:
    """Parses a Kubernetes quantity in thousandths of its unit, such as millicores, or else returns 0."""
    return _thousandths(str(value))


@functools.lru_cache(1024)  # a cluster's pods ask for few distinct amounts
def _thousandths(text: str) -> int:
    try:
        amount = parse_quantity(text)
        return int(amount * 1000) if 0 <= amount < 2**63 else 0
    except (ValueError, ArithmeticError):
        return 0


def _extended(resources: Json | None) -> dict[str, int]:
    return {name: quantity(amount) for name, amount in (resources or {}).items() if "/" in name}


def _exit_code(state: Json | None) -> int | None:
    return integer(str(((state or {}).get("terminated") or {}).get("exitCode")))


class Role(enum.Enum):
    """When a container runs."""

    INIT = "init container"
    SIDECAR = "sidecar"
    REGULAR = "container"


@dataclass(frozen=True, slots=True)
class Container:
    """A container that asks for an extended resource, or names a claim."""

    name: str
    role: Role
    limits: Mapping[str, int]
    env: Mapping[str, str] = field(default_factory=dict)
    done: bool = False  # a plain init container that has completed
    rerun: bool = False  # one that had completed and runs again, as after a reboot
    stopped: bool = False  # its status says that it waits or has ended
    privileged: bool = False
    has_env_from: bool = False  # it takes variables from a ConfigMap or a Secret, which the daemon cannot read


class ClaimUse(NamedTuple):
    """One container's mention of a ResourceClaim."""

    claim: str  # its name in the pod's namespace; empty until it has been made from its template
    request: str  # empty for all of them
    container: Container


def _claim_names(spec: Json, status: Json) -> dict[str, str]:
    """Maps the pod's own name for each claim to the name of the ResourceClaim."""
    entries = (*(spec.get("resourceClaims") or ()), *(status.get("resourceClaimStatuses") or ()))
    return {entry["name"]: entry.get("resourceClaimName") or "" for entry in entries}


def _claims_of(entry: Json, spec: Json, status: Json) -> list[tuple[str, str]]:
    """Returns a container's (claim, request) pairs, with the claim that the scheduler makes for a plain limit."""
    mentions = (entry.get("resources") or {}).get("claims") or ()
    found = [(_claim_names(spec, status).get(use["name"], ""), use.get("request") or "") for use in mentions]
    if implied := status.get("extendedResourceClaimStatus"):
        mine = [mapping for mapping in implied["requestMappings"] if mapping["containerName"] == entry["name"]]
        found += [(implied["resourceClaimName"], mapping["requestName"]) for mapping in mine]
    return found


def _container(entry: Json, limits: dict[str, int], role: Role, status: Json) -> Container:
    env = {
        item["name"]: UNKNOWN_VALUE if item.get("valueFrom") else item.get("value") or ""
        for item in entry.get("env") or ()
    }
    privileged = (entry.get("securityContext") or {}).get("privileged") in (True, "true")
    statuses = status.get("containerStatuses" if role is Role.REGULAR else "initContainerStatuses")
    current: Json = next((item for item in statuses or () if item.get("name") == entry["name"]), {})
    stopped = bool(current) and "running" not in (current.get("state") or {})
    progress = current if role is Role.INIT else {}
    done = _exit_code(progress.get("state")) == 0
    # The record of the earlier run may have been collected; that of a failed one is always kept.
    rerun = bool(integer(str(progress.get("restartCount")))) and not _exit_code(progress.get("lastState"))
    return Container(
        name=entry["name"],
        role=role,
        limits=limits,
        env=env,
        done=done,
        rerun=rerun and not done,
        stopped=stopped,
        privileged=privileged,
        has_env_from=bool(entry.get("envFrom")),
    )


def _container_ids(status: Json) -> dict[str, str]:
    return {
        entry["containerID"].rpartition("/")[2]: entry.get("name") or ""
        for section in ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
        for entry in status.get(section) or ()
        if entry.get("containerID")
    }


def _has_sandbox(status: Json) -> bool:
    conditions = status.get("conditions") or ()
    by_type = {condition.get("type"): condition.get("status") for condition in conditions}
    return by_type.get("PodReadyToStartContainers") == "True"


@dataclass(frozen=True, slots=True)
class Pod:
    """One version of a pod. Its uid is its identity; its key can pass to another pod."""

    namespace: str
    name: str
    uid: str
    version: int
    node: str
    phase: str
    started: bool  # the kubelet has admitted or rejected it
    terminating: bool
    annotations: Mapping[str, str]
    containers: tuple[Container, ...]  # those with extended resources, in the kubelet's call order
    claims: tuple[ClaimUse, ...] = ()
    claimed_resources: frozenset[str] = frozenset()  # the limits that the scheduler has turned into a claim
    awaits_claims: bool = False  # it has some, and the kubelet has not got as far as its sandbox
    container_ids: Mapping[str, str] = field(default_factory=dict)  # every container's name, by the runtime's id
    init_done: bool = False  # it has init containers, and all have succeeded, which a running sidecar has not
    runtime_class: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def claim_key(self, use: ClaimUse) -> str:
        return f"{self.namespace}/{use.claim}"

    def requesting(self, resource: str) -> list[Container]:
        """Returns the containers that have a limit on the resource, in the kubelet's call order."""
        return [container for container in self.containers if container.limits.get(resource, 0) > 0]

    @classmethod
    def parse(cls, raw: Json) -> "Pod":
        metadata = raw["metadata"]
        spec = raw.get("spec") or {}
        status = raw.get("status") or {}
        annotations = dict(metadata.get("annotations") or {})
        annotations.pop(_LAST_APPLIED, None)
        mappings = (status.get("extendedResourceClaimStatus") or {}).get("requestMappings") or ()
        init_statuses = status.get("initContainerStatuses") or ()
        containers = []
        claims = []
        for section in ("initContainers", "containers"):
            for entry in spec.get(section) or ():
                limits = _extended((entry.get("resources") or {}).get("limits"))
                mentions = _claims_of(entry, spec, status)
                if not limits and not mentions:
                    continue
                role = Role.REGULAR
                if section == "initContainers":
                    role = Role.SIDECAR if entry.get("restartPolicy") == "Always" else Role.INIT
                container = _container(entry, limits, role, status)
                if limits:
                    containers.append(container)
                claims += [ClaimUse(name, request, container) for name, request in mentions]
        return cls(
            namespace=metadata.get("namespace") or "default",
            name=metadata["name"],
            # The kubelet knows a static pod by the uid in its mirror's annotation.
            uid=annotations.get("kubernetes.io/config.mirror") or metadata.get("uid") or "",
            version=integer(metadata.get("resourceVersion")) or 0,
            node=spec.get("nodeName") or "",
            phase=status.get("phase") or "Pending",
            started=bool(status.get("startTime")),
            terminating=bool(metadata.get("deletionTimestamp")),
            annotations=annotations,
            containers=tuple(containers),
            claims=tuple(claims),
            claimed_resources=frozenset(mapping.get("resourceName") or "" for mapping in mappings),
            awaits_claims=bool(claims) and not _has_sandbox(status),
            container_ids=_container_ids(status),
            runtime_class=spec.get("runtimeClassName") or "",
            init_done=bool(init_statuses) and all(_exit_code(entry.get("state")) == 0 for entry in init_statuses),
        )


@dataclass(frozen=True, slots=True)
class Node:
    """One version of a Node, with its extended resources only."""

    name: str
    version: int
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    conditions: Mapping[str, str]  # message by type
    taints: tuple[Json, ...]
    has_allocatable: bool  # false for an excerpt of a Node, or one whose kubelet has never reported
    uid: str = ""
    container_runtime: str = ""  # such as containerd://2.1.4

    @property
    def key(self) -> str:
        return self.name

    @classmethod
    def parse(cls, raw: Json) -> "Node":
        metadata = raw["metadata"]
        status = raw.get("status") or {}
        return cls(
            name=metadata["name"],
            version=integer(metadata.get("resourceVersion")) or 0,
            labels=dict(metadata.get("labels") or {}),
            annotations=dict(metadata.get("annotations") or {}),
            capacity=_extended(status.get("capacity")),
            allocatable=_extended(status.get("allocatable")),
            conditions={entry["type"]: entry.get("message") or "" for entry in status.get("conditions") or ()},
            taints=tuple((raw.get("spec") or {}).get("taints") or ()),
            has_allocatable=bool(status.get("allocatable")),
            uid=metadata.get("uid") or "",
            container_runtime=(status.get("nodeInfo") or {}).get("containerRuntimeVersion") or "",
        )
