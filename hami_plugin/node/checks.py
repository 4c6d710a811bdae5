"""The refusals that hold for every vendor. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hami_plugin import topology
from hami_plugin.errors import Conflict, Refusal
from hami_plugin.model import Claim, Device, Hold
from hami_plugin.pods import Container, Pod, Role


class FaultyDevice(Refusal):
    """A container was sent to a device that is unhealthy."""

    def __init__(self, device: Device) -> None:
        super().__init__(f"its device {device.id} is unhealthy ({device.fault}); create the pod again")
        self.device = device.id


def check_devices(claim: Claim) -> None:
    for share, device in zip(claim.shares, claim.devices, strict=True):
        if device.fault:
            raise FaultyDevice(device)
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


def check_bookings(claims: Sequence[Claim], holds: Sequence[Hold]) -> None:
    """A booking counts once, whoever uses it, and until the kubelet gives it back. Schedulers free it sooner."""
    held = {share.booking: share for hold in holds for share in hold.shares}
    wanted = {share.booking: share for claim in claims for share in claim.shares}
    is_new = not wanted.keys() <= held.keys()  # a lowered share count must not stop old pods after a reboot
    booked = (held | wanted).values()
    for device in (device for claim in claims for device in claim.devices):
        here = [share for share in booked if share.device in (device.id, *device.aliases)]
        slots = [slot for share in here for slot in share.slots]
        cores = sum(share.cores for share in here if not share.slots)
        for what, used, limit in (
            ("MiB", sum(share.memory_mib for share in here), device.offered_memory_mib),
            ("shares", len(here) if is_new else 0, device.shares),
            ("percent of its cores", cores, max(100, device.offered_cores)),
            ("cores", len(slots), len(set(slots))),
        ):
            if used > limit:
                raise Conflict(f"{device.id} would hold {used} {what} where it has {limit}", passing=True)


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
                if claim.offer.scheduled and hold.container and hold.container.rerun:
                    raise _rerun_conflict(hold, f"core {taken[0]} of {device.id}")
                raise Conflict(
                    f"core {taken[0]} of {device.id} is held by {holder}: {cause}; create the pod again",
                    passing=bool(hold.pod and hold.pod.terminating),
                )
        if claim.offer.scheduled and share.memory_mib:
            _check_memory(claim, device, [(hold, theirs.memory_mib) for hold, theirs in here])


def _rerun_conflict(hold: Hold, what: str) -> Conflict:
    holder = hold.pod.key if hold.pod else hold.pod_uid
    return Conflict(
        f"{what} is held by the init container {hold.container_name} of {holder}, which runs again although the "
        "scheduler stopped counting it when it first completed; create the pod again when that has finished",
        passing=True,
    )


def _check_memory(claim: Claim, device: Device, amounts: list[tuple[Hold, int]]) -> None:
    mine = sum(share.memory_mib for share in claim.shares if share.device == device.id)
    used = _memory_by_pod(claim, mine, amounts)
    if used.total() <= device.offered_memory_mib:
        return
    reruns = [hold for hold, _ in amounts if hold.container and hold.container.rerun]
    counted = [(hold, amount) for hold, amount in amounts if hold not in reruns]
    if _memory_by_pod(claim, mine, counted).total() <= device.offered_memory_mib:
        raise _rerun_conflict(reruns[0], f"its memory on {device.id}")
    raise Conflict(
        f"with its {mine} MiB, {device.id} would hold {used.total()} of {device.offered_memory_mib} MiB "
        f"(pods {', '.join(list(used)[:5])}); the assignment did not come from the scheduler or was booked twice"
    )


def _memory_by_pod(claim: Claim, mine: int, amounts: list[tuple[Hold, int]]) -> Counter[str]:
    """Counts no more than schedulers do: a pod's largest init container or its regular ones, whichever is more."""
    peak: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for pod, container, amount in (*((h.pod, h.container, n) for h, n in amounts), (claim.pod, claim.container, mine)):
        if pod and container and (not pod.terminating or (claim.pod and pod.uid == claim.pod.uid)):
            if container.role is Role.REGULAR:
                total[pod.key] += amount
            else:
                peak[pod.key] = max(peak[pod.key], amount)
    return peak | total
