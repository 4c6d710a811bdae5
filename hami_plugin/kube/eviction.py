"""Requests to the Eviction API, which deletes a pod only if its PodDisruptionBudget allows that."""

from hami_plugin.errors import ApiError
from hami_plugin.kube.api import pod_path
from hami_plugin.model.pods import Json, Pod

RETRY_SECONDS = 5.0  # as in `kubectl drain`
STATIC_POD = "it is a static pod, which cannot be evicted; remove its manifest from the node"


def is_static(pod: Pod) -> bool:
    return "kubernetes.io/config.mirror" in pod.annotations


def request(pod: Pod) -> tuple[str, Json]:
    """Returns the path and the body to POST. The uid in the body spares a new pod that has taken the name."""
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    return f"{pod_path(pod.key)}/eviction", body


def why_refused(error: ApiError) -> str | None:
    """Says what keeps a pod from being evicted, or returns None if the error means that it has gone already."""
    if error.status in (404, 409):
        return None
    return f"{error}; allow `create` on pods/eviction" if error.status == 403 else str(error)
