"""Which container an Allocate call is for. Pure functions over what the kubelet and the API server say.

The kubelet admits one pod at a time, lists it in pod resources just before, and sets `startTime` just after,
on admitted and rejected pods alike. Within a pod it goes through the containers in order.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hami_plugin.pods import Container, Pod, Role


class Candidate(NamedTuple):
    pod: Pod
    container: Container


class Evidence(NamedTuple):
    resource: str
    size: int
    listing: Mapping[str, set[str]] | None  # served containers by pod; None without the pod resources API
    recorded: Callable[[Pod, Container], bool]
    authoritative: bool  # `recorded` is the kubelet's checkpoint, not our own memory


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
    """With `started`: pods that lost their record with the checkpoint, and come again after a reboot."""
    found = []
    for pod in pods:
        if pod.started != started or pod.finished or (evidence.listing is not None and pod.key not in evidence.listing):
            continue
        if container := next_container(pod, evidence):
            found.append(Candidate(pod, container))
    fitting = [each for each in found if each.container.limits[evidence.resource] == evidence.size]
    return fitting if len(found) > 1 or started else found
