"""Deployments, StatefulSets, Jobs and the like that have fewer pods than they should."""

from collections.abc import Mapping
from typing import NamedTuple

from hami_plugin.model.pods import Json, Pod

FAILED_CREATE = "FailedCreate"
API_GROUPS = {"Deployment": "apps", "ReplicaSet": "apps", "StatefulSet": "apps", "DaemonSet": "apps", "Job": "batch"}


class Workload(NamedTuple):
    """A controller that lacks pods."""

    kind: str
    uid: str
    template: Pod  # has the workload's namespace and name
    labels: Mapping[str, str]  # of its pods
    owner: str  # the uid of the workload that controls it
    failure: str  # from its conditions; StatefulSets, DaemonSets and Jobs report only through Events

    @classmethod
    def parse(cls, kind: str, raw: Json) -> "Workload | None":
        """Returns the workload, or None if it has all its pods or its pods ask for no extended resource or claim."""
        metadata = raw["metadata"]
        spec = raw.get("spec") or {}
        status = raw.get("status") or {}
        conditions = {entry["type"]: entry for entry in status.get("conditions") or () if entry["status"] == "True"}
        if metadata.get("deletionTimestamp") or not _lacks_pods(kind, spec, status, conditions):
            return None
        template = spec.get("template") or {}
        names = {"name": str(metadata["name"]), "namespace": metadata.get("namespace")}
        pod = Pod.parse({"metadata": names, "spec": template.get("spec")})
        if not pod.containers and not pod.claims:
            return None
        return cls(
            kind=kind,
            uid=str(metadata.get("uid") or ""),
            template=pod,
            labels=dict((template.get("metadata") or {}).get("labels") or {}),
            owner=next((str(owner["uid"]) for owner in metadata.get("ownerReferences") or ()), ""),
            failure=str(conditions.get("ReplicaFailure", {}).get("message") or ""),
        )


def _lacks_pods(kind: str, spec: Json, status: Json, conditions: Mapping[str, Json]) -> bool:
    """Tells whether the controller still has pods to create. Its Events outlive the trouble by an hour."""
    if kind == "Job":
        wanted = int(spec.get("parallelism", 1))
        succeeded = int(status.get("succeeded", 0))
        left = int(spec.get("completions") or (0 if succeeded else wanted)) - succeeded
        has_ended = spec.get("suspend") or conditions.keys() & {"Complete", "Failed", "FailureTarget"}
        return not has_ended and int(status.get("active", 0)) < min(wanted, left)
    if kind == "DaemonSet":
        return int(status.get("currentNumberScheduled", 0)) < int(status.get("desiredNumberScheduled", 0))
    if kind == "StatefulSet":
        return int(status.get("replicas", 0)) < int(spec.get("replicas", 1))
    return "ReplicaFailure" in conditions
