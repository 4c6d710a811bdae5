"""The refusals that hold for every vendor. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hami_plugin import topology
from hami_plugin.errors import Conflict, Refusal
from hami_plugin.model import Claim, Device, Hold
from hami_plugin.pods import Container, Pod, Role


def check_devices(claim: Claim) -> None:
    for share, device in zip(claim.shares, claim.devices, strict=True):
        if device.fault:
            raise Refusal(f"its device {device.id} is unhealthy ({device.fault}); create the pod again")
        if share.memory_mib > device.offered_memory_mib:
            raise Refusal(
                f"it is assigned {share.memory_mib} MiB of {device.id}, which holds {device.offered_memory_mib}"
            )
        if not share.slots and share.cores > max(100, device.offered_cores):
            raise Refusal(f"it is assigned {share.cores}% of the cores of {device.id}")
    if not claim.offer.scheduled and not topology.allows(claim.offer.shape, claim.offer.devices, claim.devices):
        raise Refusal(
            f"this hardware runs a job only on {claim.offer.shape.value}, and no such set of {len(claim.devices)} "
            "is free; ask for another number, or create the pod again when more are free"
        )


def concurrent(holds: Iterable[Hold], pod: Pod | None, container: Container | None) -> list[Hold]:
    """The holds of containers that can run at the same time as this one."""
    others = []
    for hold in holds:
        own = pod is not None and hold.pod_uid == pod.uid
        if hold.container and hold.container.role is Role.INIT and (own or hold.container.done):
            continue
        if own and container:
            later = hold.container is not None and hold.container.role is Role.REGULAR and container.role is Role.INIT
            if hold.container_name == container.name or later:
                continue
        others.append(hold)
    return others


def check_free(claim: Claim, holds: Sequence[Hold]) -> None:
    others = concurrent(holds, claim.pod, claim.container)
    for share, device in zip(claim.shares, claim.devices, strict=True):
        names = (device.id, *device.aliases)
        here = [(hold, theirs) for hold in others for theirs in hold.shares if theirs.device in names]
        for hold, theirs in here:
            if taken := sorted(share.slots & theirs.slots):
                holder = hold.pod.key if hold.pod else f"the pod with uid {hold.pod_uid}"
                cause = (
                    "the scheduler booked it twice" if claim.offer.scheduled else "both resources count the same cores"
                )
                raise Conflict(
                    f"core {taken[0]} of {device.id} is held by {holder}: {cause}; create the pod again",
                    passing=bool(hold.pod and hold.pod.terminating),
                )
        if claim.offer.scheduled and share.memory_mib:
            _check_memory(claim, device, [(hold, theirs.memory_mib) for hold, theirs in here])


def _check_memory(claim: Claim, device: Device, amounts: list[tuple[Hold, int]]) -> None:
    """Counts no more than schedulers do: a pod's largest init container or its regular ones, whichever is more."""
    peak: Counter[str] = Counter()
    total: Counter[str] = Counter()
    mine = sum(share.memory_mib for share in claim.shares if share.device == device.id)
    for pod, container, amount in (*((h.pod, h.container, n) for h, n in amounts), (claim.pod, claim.container, mine)):
        if pod and container and (pod is claim.pod or not pod.terminating):
            if container.role is Role.REGULAR:
                total[pod.key] += amount
            else:
                peak[pod.key] = max(peak[pod.key], amount)
    used = peak | total
    if used.total() > device.offered_memory_mib:
        raise Conflict(
            f"with its {mine} MiB, {device.id} would hold {used.total()} of {device.offered_memory_mib} MiB "
            f"(pods {', '.join(list(used)[:5])}); the assignment did not come from the scheduler or was booked twice"
        )
