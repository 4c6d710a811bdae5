"""Decides whose each listed process is, what each share uses, and what is used outside a share. Pure functions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.host.cgroups import Cgroup
from hami_plugin.model.allocation import Allocation
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.pods import Pod
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.model.usage import OutsideKind
from hami_plugin.node.fractions import HeldKey, HeldShare

# The driver also counts contexts, loaded kernels and its own rounding, which a limiter does not see.
MARGIN_PER_PROCESS = 512 * MIB
_HOST_DAEMON_BYTES = 512 * MIB  # a display server or a compositor holds tens to hundreds of MiB
_POD_DAEMON_BYTES = 64 * MIB  # an MPS server holds about 27 MiB, and a program that computes holds more than this


class Placed(NamedTuple):
    """A listed process with its owner."""

    process: DeviceProcess
    pod: Pod | None  # None for a process of the host
    container: str = ""  # empty while the pod's status does not name it


class Measured(NamedTuple):
    """What the driver shows for one share."""

    processes: int
    memory_bytes: int | None
    busy_percent: int | None


class Excess(NamedTuple):
    """Use outside a share, as one listing shows it."""

    kind: OutsideKind
    device: Device
    pod: Pod | None
    container: str
    pids: tuple[int, ...]
    used_bytes: int | None
    allowed_bytes: int | None = None
    cores: tuple[int, ...] = ()  # those in use that it was not given, where cores are handed out one by one

    @property
    def key(self) -> tuple[str, ...]:
        return self.kind, self.device.id, self.pod.uid if self.pod else "", self.container


class CardUse(NamedTuple):
    """What one card's processes come to."""

    measured: dict[HeldKey, Measured]  # a share that the listing cannot speak for has no entry
    excesses: list[Excess]


def place(process: DeviceProcess, cgroup: Cgroup | None, pods: Mapping[str, Pod]) -> Placed | None:
    """Returns a process with its owner, or None if it has ended or its pod is unknown.

    The outermost known pod counts, because a container can give the cgroups below its own any name.
    """
    if cgroup is None:
        return None
    if not cgroup.pod_uids:
        return Placed(process, None)
    if not (pod := next((pods[uid] for uid in cgroup.pod_uids if uid in pods), None)):
        return None
    names = (pod.container_ids[name] for name in cgroup.container_ids if name in pod.container_ids)
    return Placed(process, pod, next(names, ""))


def assess(
    card: Device,
    placed: Sequence[Placed | None],
    held: Sequence[HeldShare],
    memory_by_core: Mapping[int, int] | None = None,
) -> CardUse:
    """Matches a card's processes to the shares that lie on it or on its partitions."""
    held_by_pod = defaultdict(list)
    for entry in held:
        held_by_pod[entry.allocation.pod_uid].append(entry)
    matched: dict[tuple[HeldKey, ...], tuple[list[HeldShare], list[DeviceProcess]]] = {}
    unmatched: dict[tuple[str, str], list[Placed]] = {}
    complete = None not in placed
    for owner in filter(None, placed):
        shares = _shares_of(owner, held_by_pod[owner.pod.uid]) if owner.pod else []
        if not shares:
            unmatched.setdefault((owner.pod.uid if owner.pod else "", owner.container), []).append(owner)
        elif len({(entry.allocation.container_name, entry.device.id) for entry in shares}) == 1:
            matched.setdefault(tuple(entry.key for entry in shares), (shares, []))[1].append(owner.process)
        else:
            complete = False
    # A process with no certain owner could be any container's, so then none is known to use nothing.
    measured = {entry.key: Measured(0, 0, 0) for entry in held} if complete else {}
    for keys, (_, processes) in matched.items():
        measured |= dict.fromkeys(keys, _measured(processes, len(keys)))
    excesses = _above_memory(matched.values())
    if memory_by_core and complete and len(matched) == 1 and not unmatched:
        excesses += _on_other_cores(*next(iter(matched.values())), memory_by_core)
    excesses += filter(None, (_without_share(card, owners) for owners in unmatched.values()))
    return CardUse(measured, excesses)


def _shares_of(owner: Placed, pod_shares: Sequence[HeldShare]) -> list[HeldShare]:
    """Returns the shares of a pod that one of its processes could be using."""
    partition = owner.process.partition
    return [
        entry
        for entry in pod_shares
        if owner.container in ("", entry.allocation.container_name)
        and not (partition and entry.device.parent and partition != entry.device.id)
    ]


def _sum(figures: Iterable[int | None]) -> int | None:
    """Adds up figures. One that is unknown makes the sum unknown."""
    total = 0
    for figure in figures:
        if figure is None:
            return None
        total += figure
    return total


def _measured(processes: Sequence[DeviceProcess], share_count: int) -> Measured:
    """Sums a container's processes. The driver cannot tell its several shares of one device apart, so they split it."""
    memory = _sum(process.memory_bytes for process in processes)
    busy = _sum(process.busy_percent for process in processes)
    return Measured(len(processes), memory and memory // share_count, busy and min(100, busy))


def _above_memory(containers: Iterable[tuple[list[HeldShare], list[DeviceProcess]]]) -> list[Excess]:
    """Finds the containers above their memory. Those that use the same bookings have one limit between them."""
    by_limit = defaultdict(list)
    for shares, processes in containers:
        if all(entry.share.memory_mib for entry in shares):
            by_limit[frozenset(entry.share.booking or entry.key for entry in shares)].append((shares, processes))
    excesses = []
    for members in by_limit.values():
        distinct = {entry.share.booking or entry.key: entry.share for entry in members[0][0]}
        allowed = sum(share.memory_mib for share in distinct.values()) * MIB
        together = [process.memory_bytes for _, processes in members for process in processes]
        used = sum(filter(None, together))
        if used > allowed + MARGIN_PER_PROCESS * len(together):
            excesses += [_exceeded(shares[0], processes, used, allowed) for shares, processes in members]
    return excesses


def _on_other_cores(shares: list[HeldShare], processes: list[DeviceProcess], memory: Mapping[int, int]) -> list[Excess]:
    """Judges the only container that runs on a device, whose driver counts memory by core and not by process."""
    own = {core for entry in shares for core in entry.share.slots}
    cores = tuple(core for core, used in memory.items() if core not in own and used > MARGIN_PER_PROCESS)
    if not own or not cores:
        return []
    return [_exceeded(shares[0], processes, sum(memory.values()), None)._replace(cores=cores)]


def _exceeded(entry: HeldShare, processes: Sequence[DeviceProcess], used: int, allowed: int | None) -> Excess:
    return Excess(
        kind="ShareExceeded",
        device=entry.device,
        pod=entry.allocation.pod,
        container=entry.allocation.container_name,
        pids=tuple(process.pid for process in processes),
        used_bytes=used,
        allowed_bytes=allowed,
    )


def _without_share(card: Device, owners: Sequence[Placed]) -> Excess | None:
    """Judges the processes of the host, or of one container, that have no share of a card.

    A system daemon is known by holding little, since any process can take a daemon's name. A hidden card is exempt,
    because the operator keeps it for other uses.
    """
    _, pod, container = owners[0]
    harmless = _POD_DAEMON_BYTES if pod else _HOST_DAEMON_BYTES
    processes = [
        process
        for process, _, _ in owners
        if (pod or not process.only_draws) and (process.memory_bytes is None or process.memory_bytes > harmless)
    ]
    if card.hidden or not processes:
        return None
    return Excess(
        kind="UnallocatedUse" if pod else "HostProcess",
        device=card,
        pod=pod,
        container=container,
        pids=tuple(process.pid for process in processes),
        used_bytes=_sum(process.memory_bytes for process in processes),
    )


def can_be_judged(excess: Excess, allocations: Sequence[Allocation], resource_prefixes: tuple[str, ...]) -> bool:
    """Tells whether the ledger is sure enough of a pod to blame it. `allocations` are those of the device's vendor.

    It is not while the pod ends, nor while what the pod asked for is missing from the ledger or unreadable.
    """
    if not (pod := excess.pod):
        return True
    if pod.terminating or pod.finished:
        return False
    own = [allocation for allocation in allocations if allocation.pod_uid == pod.uid]
    asking = {
        container.name
        for container in pod.containers
        if any(count and name.startswith(resource_prefixes) for name, count in container.limits.items())
    }
    if pod.phase == "Pending":
        asking |= {use.container.name for use in pod.claims}
    given = {allocation.container_name for allocation in own}
    unknown = (asking - given) | {allocation.container_name for allocation in own if not allocation.shares}
    return excess.container not in unknown if excess.container else not unknown
