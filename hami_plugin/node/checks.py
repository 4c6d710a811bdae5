"""The refusals that hold for every vendor. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hami_plugin.errors import Conflict, Refusal
from hami_plugin.model import topology
from hami_plugin.model.devices import Allocation, AllocationRequest, Device
from hami_plugin.model.pods import Container, Pod, Role


class FaultyDevice(Refusal):
    """A container was sent to a device that is unhealthy."""

    def __init__(self, device: Device) -> None:
        super().__init__(f"its device {device.id} is unhealthy ({device.fault}); create the pod again")
        self.device = device.id


def check_devices(request: AllocationRequest) -> None:
    for share, device in zip(request.shares, request.devices, strict=True):
        if device.fault:
            raise FaultyDevice(device)
        if share.memory_mib > device.offered_memory_mib:
            raise Refusal(
                f"it is assigned {share.memory_mib} MiB of {device.id}, which holds {device.offered_memory_mib}"
            )
        if not share.slots and share.cores > max(100, device.offered_cores):
            raise Refusal(f"it is assigned {share.cores}% of the cores of {device.id}")
    if not request.resource.scheduled and not topology.allows(
        request.resource.shape, request.resource.devices, request.devices
    ):
        raise Refusal(
            f"this hardware runs a job only on {request.resource.shape.value}, and no such set of "
            f"{len(request.devices)} "
            "is free; ask for another number, or create the pod again when more are free"
        )


def concurrent(allocations: Iterable[Allocation], pod: Pod | None, container: Container | None) -> list[Allocation]:
    """The holds of containers that can run at the same time as this one."""
    others = []
    for allocation in allocations:
        own = pod is not None and allocation.pod_uid == pod.uid
        if allocation.container and allocation.container.role is Role.INIT and (own or allocation.container.done):
            continue
        if own and container:
            later = (
                allocation.container is not None
                and allocation.container.role is Role.REGULAR
                and container.role is Role.INIT
            )
            if allocation.container_name == container.name or later:
                continue
        others.append(allocation)
    return others


def check_bookings(requests: Sequence[AllocationRequest], allocations: Sequence[Allocation]) -> None:
    """A booking counts once, whoever uses it, and until the kubelet gives it back. Schedulers free it sooner."""
    held = {share.booking: share for allocation in allocations for share in allocation.shares}
    wanted = {share.booking: share for request in requests for share in request.shares}
    is_new = not wanted.keys() <= held.keys()  # a lowered share count must not stop old pods after a reboot
    booked = (held | wanted).values()
    for device in (device for request in requests for device in request.devices):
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


def check_free(request: AllocationRequest, allocations: Sequence[Allocation]) -> None:
    others = concurrent(allocations, request.pod, request.container)
    for share, device in zip(request.shares, request.devices, strict=True):
        names = (device.id, *device.aliases)
        here = [(allocation, theirs) for allocation in others for theirs in allocation.shares if theirs.device in names]
        for allocation, theirs in here:
            if taken := sorted(share.slots & theirs.slots):
                holder = allocation.pod.key if allocation.pod else f"the pod with uid {allocation.pod_uid}"
                cause = (
                    "the scheduler booked it twice"
                    if request.resource.scheduled
                    else "both resources count the same cores"
                )
                if request.resource.scheduled and allocation.container and allocation.container.rerun:
                    raise _rerun_conflict(allocation, f"core {taken[0]} of {device.id}")
                raise Conflict(
                    f"core {taken[0]} of {device.id} is held by {holder}: {cause}; create the pod again",
                    passing=bool(allocation.pod and allocation.pod.terminating),
                )
        if request.resource.scheduled and share.memory_mib:
            _check_memory(request, device, [(allocation, theirs.memory_mib) for allocation, theirs in here])


def _rerun_conflict(allocation: Allocation, what: str) -> Conflict:
    holder = allocation.pod.key if allocation.pod else allocation.pod_uid
    return Conflict(
        f"{what} is held by the init container {allocation.container_name} of {holder}, which runs again although the "
        "scheduler stopped counting it when it first completed; create the pod again when that has finished",
        passing=True,
    )


def _check_memory(request: AllocationRequest, device: Device, amounts: list[tuple[Allocation, int]]) -> None:
    mine = sum(share.memory_mib for share in request.shares if share.device == device.id)
    used = _memory_by_pod(request, mine, amounts)
    if used.total() <= device.offered_memory_mib:
        return
    reruns = [allocation for allocation, _ in amounts if allocation.container and allocation.container.rerun]
    counted = [(allocation, amount) for allocation, amount in amounts if allocation not in reruns]
    if _memory_by_pod(request, mine, counted).total() <= device.offered_memory_mib:
        raise _rerun_conflict(reruns[0], f"its memory on {device.id}")
    raise Conflict(
        f"with its {mine} MiB, {device.id} would hold {used.total()} of {device.offered_memory_mib} MiB "
        f"(pods {', '.join(list(used)[:5])}); the assignment did not come from the scheduler or was booked twice"
    )


def _memory_by_pod(request: AllocationRequest, mine: int, amounts: list[tuple[Allocation, int]]) -> Counter[str]:
    """Counts no more than schedulers do: a pod's largest init container or its regular ones, whichever is more."""
    peak: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for pod, container, amount in (
        *((h.pod, h.container, n) for h, n in amounts),
        (request.pod, request.container, mine),
    ):
        if pod and container and (not pod.terminating or (request.pod and pod.uid == request.pod.uid)):
            if container.role is Role.REGULAR:
                total[pod.key] += amount
            else:
                peak[pod.key] = max(peak[pod.key], amount)
    return peak | total
