"""The refusals that hold for every vendor and both front ends. Pure functions."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hami_plugin.errors import Conflict, Refusal, TemporaryConflict
from hami_plugin.model import topology
from hami_plugin.model.allocation import Allocation, AllocationRequest, Share
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Container, Pod, Role
from hami_plugin.model.policy import Mode


class FaultyDevice(Refusal):
    """A container was sent to a device that is unhealthy."""

    def __init__(self, device: Device) -> None:
        super().__init__(f"its device {device.id} is unhealthy ({device.fault}); create the pod again")
        self.device = device.id


class _Holder(NamedTuple):
    """One share of a device, and who has it or asks for it."""

    share: Share
    pod: Pod | None = None
    container: Container | None = None
    name: str = "another request"

    @property
    def reruns(self) -> bool:
        return bool(self.container and self.container.rerun)


def check_devices(request: AllocationRequest) -> None:
    """Raises Refusal unless the devices are healthy, large enough, and can run one job together."""
    for share, device in zip(request.shares, request.devices, strict=True):
        if device.fault:
            raise FaultyDevice(device)
        if share.memory_mib > device.offered_memory_mib:
            size = device.offered_memory_mib
            raise Refusal(f"it is assigned {share.memory_mib} MiB of {device.id}, which holds {size}")
        if not share.slots and share.cores > max(100, device.offered_cores):
            raise Refusal(f"it is assigned {share.cores}% of the cores of {device.id}")
    resource = request.resource
    if not resource.scheduled and not topology.allows(resource.shape, resource.devices, request.devices):
        raise Refusal(
            f"this hardware can run a job only on {resource.shape.value}, and no such set of {len(request.devices)} "
            "is free; ask for another number, or create the pod again when more are free"
        )


def runs_beside(allocation: Allocation, pod: Pod | None, container: Container | None) -> bool:
    """Tells whether an allocation's container can run at the same time as this one."""
    theirs = allocation.container
    is_own_pod = pod is not None and allocation.pod_uid == pod.uid
    if theirs and theirs.role is Role.INIT and (is_own_pod or theirs.done):
        return False
    if not (is_own_pod and container):
        return True
    starts_later = theirs is not None and theirs.role is Role.REGULAR and container.role is Role.INIT
    return allocation.container_name != container.name and not starts_later


def check_capacity(requests: Sequence[AllocationRequest], allocations: Sequence[Allocation]) -> None:
    """Raises Conflict if these requests would overbook a device.

    A booked share, which is one of a claim or of a kubelet id, counts once whoever uses it, and until the kubelet gives
    it back. A share from a pod's annotations counts as the scheduler counts it, while its container can run.
    """
    wanted = [(request, share) for request in requests for share in request.shares]
    bookings = {share.booking for allocation in allocations for share in allocation.shares}
    # A lowered share count must not stop the pods that come again after a reboot.
    counts_shares = not bookings.issuperset(share.booking for _, share in wanted)
    for request in requests:
        for device in request.devices:
            asking = [_Holder(share, of.pod, of.container) for of, share in wanted if share.device == device.id]
            holders = _once([*_holders(device, allocations, request), *asking])
            _check_slots(request, device, holders)
            if request.shares[0].booking:
                _check_bookings(request, device, [holder.share for holder in holders], counts_shares)
            elif request.resource.scheduled:
                _check_whole(request, device, holders)
                if any(holder.share.memory_mib for holder in asking):
                    _check_memory(request, device, holders)


def _check_whole(request: AllocationRequest, device: Device, holders: Sequence[_Holder]) -> None:
    """Raises Conflict if a device that takes one pod at a time has another."""
    for holder in holders:
        is_other = holder.pod and request.pod and holder.pod.uid != request.pod.uid and not holder.pod.terminating
        if is_other and device.policy.mode is Mode.WHOLE:
            raise Conflict(f"{device.id} takes one pod at a time, and {holder.name} has it; create the pod again")


def _holders(device: Device, allocations: Sequence[Allocation], request: AllocationRequest) -> list[_Holder]:
    names = (device.id, *device.aliases)
    return [
        _Holder(share, held.pod, held.container, held.pod.key if held.pod else f"the pod with uid {held.pod_uid}")
        for held in allocations
        for share in held.shares
        if share.device in names and (share.booking or runs_beside(held, request.pod, request.container))
    ]


def _once(holders: Iterable[_Holder]) -> list[_Holder]:
    """Keeps only the last holder of each booking."""
    return list({holder.share.booking or position: holder for position, holder in enumerate(holders)}.values())


def _check_slots(request: AllocationRequest, device: Device, holders: Sequence[_Holder]) -> None:
    """Raises Conflict if a core that the request asks for has another holder."""
    for share in request.shares:
        for other in holders:
            is_itself = other.share is share or (share.booking and share.booking == other.share.booking)
            if share.device != device.id or is_itself or not (taken := share.slots & other.share.slots):
                continue
            core = f"core {min(taken)} of {device.id}"
            if share.booking:
                raise TemporaryConflict(f"{core} is held by {other.name}")
            if request.resource.scheduled and other.reruns:
                raise _rerun_conflict(other, core)
            scheduled = request.resource.scheduled
            cause = "the scheduler assigned it to both" if scheduled else "both resources count the same cores"
            error = TemporaryConflict if other.pod and other.pod.terminating else Conflict
            raise error(f"{core} is held by {other.name}: {cause}; create the pod again")


def _excess(device: Device, shares: Sequence[Share], counts_shares: bool = True) -> str | None:
    """Says what a device lacks for all of these shares, if anything."""
    # A time-sliced share has no size and may use the whole card, so it fits only beside its own kind.
    if len({bool(share.memory_mib or share.cores) for share in shares}) > 1:
        return "time-sliced shares beside others"
    cores = sum(share.cores for share in shares if not share.slots)
    for what, used, limit in (
        ("MiB", sum(share.memory_mib for share in shares), device.offered_memory_mib),
        ("shares", len(shares) if counts_shares else 0, device.shares),
        ("percent of its cores", cores, max(100, device.offered_cores, device.shares)),
    ):
        if used > limit:
            return f"{used} {what} where it has {limit}"
    return None


def _check_bookings(request: AllocationRequest, device: Device, shares: Sequence[Share], counts_shares: bool) -> None:
    if not (excess := _excess(device, shares, counts_shares)):
        return
    if request.resource.scheduled:  # a scheduler frees a claim before the kubelet gives it back
        raise TemporaryConflict(f"{device.id} would hold {excess}")
    raise Conflict(
        f"{device.id} would hold {excess}, because its pods were given their shares under earlier settings; "
        "create the pod again when they have ended"
    )


def room(device: Device, wanted: Share, allocations: Sequence[Allocation]) -> int:
    """Counts how many more shares like `wanted` fit on a device."""
    holders = [_Holder(share) for held in allocations for share in held.shares if share.device == device.id]
    held = [holder.share for holder in _once(holders)]
    counts = range(1, device.shares + 1)
    return bisect.bisect_left(counts, True, key=lambda count: bool(_excess(device, held + [wanted] * count)))


def _check_memory(request: AllocationRequest, device: Device, holders: Sequence[_Holder]) -> None:
    used = _memory_by_pod(request, holders)
    if used.total() <= device.offered_memory_mib:
        return
    reruns = [holder for holder in holders if holder.reruns and holder.container is not request.container]
    without_reruns = [holder for holder in holders if holder not in reruns]
    if _memory_by_pod(request, without_reruns).total() <= device.offered_memory_mib:
        raise _rerun_conflict(reruns[0], f"its memory on {device.id}")
    own = sum(share.memory_mib for share in request.shares if share.device == device.id)
    raise Conflict(
        f"with its {own} MiB, {device.id} would hold {used.total()} of {device.offered_memory_mib} MiB "
        f"(pods {', '.join(list(used)[:5])}); the assignment did not come from the scheduler or was booked "
        "twice, so delete the pod and let the scheduler place it again"
    )


def _memory_by_pod(request: AllocationRequest, holders: Iterable[_Holder]) -> Counter[str]:
    """Adds up memory as schedulers do: a pod's largest init container or its regular ones, whichever is more."""
    peak: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for share, pod, container, _ in holders:
        if not pod or not container or (pod.terminating and not (request.pod and pod.uid == request.pod.uid)):
            continue
        if container.role is Role.REGULAR:
            total[pod.key] += share.memory_mib
        else:
            peak[pod.key] = max(peak[pod.key], share.memory_mib)
    return peak | total


def _rerun_conflict(holder: _Holder, what: str) -> TemporaryConflict:
    name = holder.container.name if holder.container else ""
    return TemporaryConflict(
        f"{what} is held by the init container {name} of {holder.name}, which runs again although the "
        "scheduler stopped counting it when it first completed; create the pod again when that has finished"
    )
