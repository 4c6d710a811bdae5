"""Which container an Allocate call is for. Pure functions over what the kubelet and the API server say.

The kubelet admits one pod at a time, lists it in pod resources just before, and sets `startTime` just after,
on admitted and rejected pods alike. Within a pod it goes through the containers in order.

That listing has names only, and a name can pass from one pod to the next. What the node knows by uid (the checkpoint,
our own answers, the folders that the kubelet makes after admission) shows whether a copy of a pod is the listed one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from hami_plugin.model.pods import Container, Pod, Role


class Candidate(NamedTuple):
    """A container that a call may be for."""

    pod: Pod
    container: Container


class Evidence(NamedTuple):
    """What the node itself knows at the moment of a call."""

    resource: str
    size: int
    listing: Mapping[str, set[str]] | None  # served containers by pod; None without the pod resources API
    recorded: Callable[[Pod, Container], bool]
    authoritative: bool  # `recorded` is the kubelet's checkpoint, not our own memory
    admitted: Collection[str] = ()  # uids that have a folder of the kubelet's
    held: Mapping[str, set[tuple[str, str]]] = {}  # the listing for all resources, as (container, resource)


def is_queued_behind_a_namesake(pod: Pod, evidence: Evidence) -> bool:
    """Tells whether the kubelet shows devices under this name that this pod does not ask for."""
    asked = {(container.name, resource) for container in pod.containers for resource in container.limits}
    return not asked.issuperset(evidence.held.get(pod.key, ()))


def next_container(pod: Pod, evidence: Evidence) -> Container | None:
    shown = (evidence.listing or {}).get(pod.key, set())
    asking = pod.requesting(evidence.resource)
    done = max((i + 1 for i, container in enumerate(asking) if container.name in shown), default=0)
    for position, container in enumerate(asking):
        # Plain init containers are never listed, so for them only a record can tell.
        listed = evidence.listing is not None and container.role is not Role.INIT
        recorded = (evidence.authoritative or not listed) and evidence.recorded(pod, container)
        if not recorded and (container.name not in shown if listed else position >= done):
            return container
    return None


def candidates(pods: Iterable[Pod], evidence: Evidence, started: bool = False) -> list[Candidate]:
    """Returns the containers that the call may be for.

    With `started`, it looks at pods that lost their record with the checkpoint and come again after a reboot.
    """
    found = []
    for pod in pods:
        unlisted = evidence.listing is not None and pod.key not in evidence.listing
        if (pod.started or pod.uid in evidence.admitted) != started or pod.finished or unlisted:
            continue
        if is_queued_behind_a_namesake(pod, evidence):
            continue
        if container := next_container(pod, evidence):
            found.append(Candidate(pod, container))
    fitting = [candidate for candidate in found if candidate.container.limits[evidence.resource] == evidence.size]
    return fitting if len(found) > 1 or started else found


def _listable(pod: Pod, evidence: Evidence) -> list[Container]:
    return [container for container in pod.requesting(evidence.resource) if container.role is not Role.INIT]


def is_the_listed_one(pod: Pod, evidence: Evidence) -> bool:
    """Tells whether the kubelet shows devices under this name that it has recorded for this uid."""
    shown = (evidence.listing or {}).get(pod.key, set())
    return any(container.name in shown and evidence.recorded(pod, container) for container in _listable(pod, evidence))


def open_names(copy: Mapping[str, Pod], evidence: Evidence) -> list[str]:
    """Returns the listed names that the call may be for, however stale the copy is."""

    def is_past_admission(pod: Pod) -> bool:
        if _listable(pod, evidence):
            return is_the_listed_one(pod, evidence) and next_container(pod, evidence) is None
        return pod.uid in evidence.admitted and not pod.finished and not pod.terminating

    return [name for name in evidence.listing or () if name not in copy or not is_past_admission(copy[name])]


def looks_replaced(candidate: Candidate, evidence: Evidence, answered: Callable[[Pod, Container], bool]) -> bool:
    """Tells whether the node has dealt with this uid, and the kubelet now shows the name without those devices."""
    pod = candidate.pod
    if answered(*candidate):
        return True
    if evidence.listing is None:
        return False
    unlisted = [container for container in _listable(pod, evidence) if container.name not in evidence.listing[pod.key]]
    return any(answered(pod, container) or evidence.recorded(pod, container) for container in unlisted)
