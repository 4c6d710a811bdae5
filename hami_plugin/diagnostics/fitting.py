"""Whether a request fits a node's devices, and what stands in its way. Pure functions."""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics.report import Register, Use
from hami_plugin.model.pods import Json, Node
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers.placing import any_devices, span
from hami_plugin.text import integer

_MOST_STEPS = 500  # in the search through the choices of devices for a pod with several containers
_ORDER = "the order in which the scheduler picks devices for its containers"
_QUOTA_CHARGE = "how much of the namespace's quota it is charged, which depends on the devices that it gets"


class Obstacle(enum.IntEnum):
    """Why a request does not fit a device, from the nearest miss to the farthest."""

    NONE = 0
    MEMORY_QUOTA = 1
    CORE_QUOTA = 2
    NOT_LINKED = 3
    CORDONED = 4
    FAULTY = 5
    SHARES = 6
    NOT_IDLE = 7
    CORES = 8
    MEMORY = 9
    TOO_LARGE = 10
    SELECTOR = 11
    TOO_FEW_DEVICES = 12


class Request(NamedTuple):
    """What one container asks of each of its devices, in the register's units."""

    devices: int
    memory: int = 0
    percent: int = 0  # of the device's memory, where `memory` is 0
    cores: int = 0
    lasts: bool = True  # an init container's share is free again when the next container starts

    def memory_on(self, use: Use) -> int:
        return self.memory or use.device.memory * self.percent // 100

    def cores_on(self, register: Register, use: Use) -> int:
        """Returns the cores that the scheduler books, where it may turn a percentage into a number of them."""
        if not register.family.counts_cores:
            return self.cores
        if self.cores:
            return max(1, use.device.cores * self.cores // 100)
        return use.device.cores if self.memory_on(use) >= use.device.memory else 0


class Quota(NamedTuple):
    """What a namespace may still take of device memory and cores, under a scheduler that enforces that itself."""

    memory: float = math.inf
    cores: float = math.inf
    has_init_containers: bool = False


class Verdict(NamedTuple):
    """Whether a request fits. For a miss, `use` is the best device that it would still have needed."""

    obstacle: Obstacle
    request: Request
    use: Use | None = None
    not_checked: tuple[str, ...] = ()  # what could reverse the verdict
    charge: int = 0  # what the pod needs of a quota that it exceeds


def asks_for(family: Family, limits: Mapping[str, int]) -> bool:
    names = (family.resource, family.whole_resource, family.memory_resource, family.percent_resource)
    return any(limits.get(name or "") for name in names)


def is_soft(register: Register, annotations: Mapping[str, str]) -> bool:
    asked = register.scheme.keys.placing.soft
    return bool(asked and annotations.get(asked[0]) == asked[1])


def request_of(register: Register, limits: Mapping[str, int], annotations: Mapping[str, str]) -> Request:
    """Reads a container's limits as the scheduler does, once its webhook has completed them."""
    family = register.family
    count = limits.get(family.resource, 0)
    if register.by_core:
        stride = max(1, max((use.device.count for use in register.uses.values()), default=1))
        stride = min(stride, register.scheme.keys.placing.addressable_cores or stride)
        whole = limits.get(family.whole_resource or "", 0)
        return Request(whole, cores=stride) if whole else Request(-(-count // stride), cores=min(count, stride))
    if not register.scheme.keys.capabilities.scheduled:
        return Request(count)
    memory = limits.get(family.memory_resource or "", 0) * family.memory_factor
    percent = min(100, limits.get(family.percent_resource or "", 0))
    if not memory and not percent:
        memory = family.default_memory
    if family.memory_mib and not is_soft(register, annotations):
        memory = _rounded(family, family.memory_mib, memory)
    cores = limits.get(family.core_resource or "", family.default_cores)
    if register.scheme.rules.has_webhook:
        cores = min(100, cores)
    return Request(count or 1, memory, percent or 100, cores)


def _rounded(family: Family, whole: int, memory: int) -> int:
    """Returns the size of the smallest template that is large enough, or else that of the whole device."""
    templates = (template.memory_mib for template in family.slices if template.memory_mib >= memory > 0)
    return next(templates, whole if 0 < memory <= max(whole, family.most_memory_mib) else memory)


def is_partial_on_several(register: Register, request: Request, annotations: Mapping[str, str]) -> bool:
    """Tells whether a container wants a template's part of several devices, which HAMi and Volcano do not allow."""
    is_cut = register.family.memory_mib and not register.uses_dra and not is_soft(register, annotations)
    return bool(is_cut and request.devices > 1 and 0 < request.memory < (register.family.memory_mib or 0))


def free_cores(register: Register, use: Use) -> int:
    if not register.by_core:
        return use.device.cores - use.cores
    addressable = min(use.device.count, register.scheme.keys.placing.addressable_cores or use.device.count)
    return addressable - use.cores.bit_count()


def _placements(use: Use, memory: int) -> Iterator[tuple[Json, range]]:
    """Yields each profile and free place where a partition with this much memory can be made, the smallest first."""
    profiles = [
        profile
        for profile in use.device.profiles
        if isinstance(profile, dict) and isinstance(profile.get("memoryMB"), int) and profile["memoryMB"] >= memory
    ]
    for profile in sorted(profiles, key=lambda profile: profile["memoryMB"]):
        placements = profile.get("placements")
        for slices in map(span, placements if isinstance(placements, list) else ()):
            if slices and use.slices_taken.isdisjoint(slices):
                yield profile, slices


def largest_piece(use: Use, if_empty: bool = False) -> int:
    """Returns the most memory that one request could get of a device, now or once the device is empty."""
    if if_empty:
        use = Use(use.device)
    if use.device.profiles:
        return max((profile["memoryMB"] for profile, _ in _placements(use, 0)), default=0)
    return use.device.memory - use.memory


def _lacks_cores(register: Register, use: Use, request: Request) -> bool:
    free = free_cores(register, use)
    if free < request.cores_on(register, use):
        return True
    if register.uses_dra or register.family.counts_cores:
        return False
    wants_it_alone = request.cores == use.device.cores == 100
    return bool((wants_it_alone and use.shares) or (free == 0 and use.device.cores))


def obstacle(register: Register, use: Use, request: Request, annotations: Mapping[str, str]) -> Obstacle:
    """Returns the farthest reason why the request does not fit this device, or NONE."""
    device = use.device
    memory = request.memory_on(use)
    if annotations and not register.scheme.keys.placing.selects(device, register.family.word, annotations):
        return Obstacle.SELECTOR
    if annotations and is_soft(register, annotations) and not register.soft:
        return Obstacle.SELECTOR
    if memory > device.memory:
        return Obstacle.TOO_LARGE
    if device.profiles and not any(_placements(use, memory)):
        return Obstacle.MEMORY if any(_placements(Use(device), memory)) else Obstacle.TOO_LARGE
    if memory and memory > device.memory - use.memory:
        return Obstacle.MEMORY
    if (register.scheme.keys.capabilities.scheduled or register.by_core) and _lacks_cores(register, use, request):
        return Obstacle.CORES
    if use.shares and register.scheme.rules.wants_idle_device(annotations):
        return Obstacle.NOT_IDLE
    if not device.healthy:
        return Obstacle.FAULTY
    if use.cordoned:
        return Obstacle.CORDONED
    return Obstacle.SHARES if use.shares >= device.count else Obstacle.NONE


def _charges(register: Register, use: Use, request: Request) -> list[Use]:
    """Returns the device's use with the request added: one for each place where its partition could be made."""
    memory = request.memory_on(use)
    shares = use.device.count if register.scheme.keys.placing.one_container_a_device else use.shares + 1
    if register.by_core:
        mask = (1 << use.cores.bit_count() + request.cores) - 1  # only the number of cores matters here
        return [replace(use, shares=shares, cores=mask)]
    if not use.device.profiles:
        cores = use.cores + request.cores_on(register, use)
        return [replace(use, shares=shares, memory=use.memory + memory, cores=cores)]
    places = list(_placements(use, memory))
    return [
        replace(
            use,
            shares=shares,
            memory=use.memory + profile["memoryMB"],
            cores=use.cores + (integer(str(profile.get("core"))) or 0),
            slices_taken=use.slices_taken.union(slices),
        )
        for profile, slices in places
        if profile["memoryMB"] == places[0][0]["memoryMB"]
    ]


def _times(register: Register, use: Use, request: Request) -> int:
    """Returns how many of one container's devices this one can be. A partitioned card can be several."""
    times = 1
    while use.device.profiles and times < request.devices:
        use = _charges(register, use, request)[0]
        if not any(_placements(use, request.memory_on(use))):
            break
        times += 1
    return times


class _Search:
    """Tries one pod's containers on one node's devices."""

    def __init__(self, node: Node, register: Register, annotations: Mapping[str, str]) -> None:
        self._node = node
        self._register = register
        self._annotations = annotations
        self._steps_left = _MOST_STEPS

    def one(self, uses: Mapping[str, Use], request: Request) -> tuple[Verdict, list[Use]]:
        """Judges one container. Also returns the devices that have room for it, the emptiest first."""
        register = self._register
        judged = sorted(
            ((obstacle(register, use, request, self._annotations), use) for use in uses.values()),
            key=lambda pair: (pair[0], pair[1].memory - pair[1].device.memory),
        )
        free = [use for found, use in judged if not found for _ in range(_times(register, use, request))]
        if len(free) >= request.devices:
            linked = self._can_link(free, request.devices)
            return Verdict(Obstacle.NONE if linked else Obstacle.NOT_LINKED, request, free[request.devices - 1]), free
        blocked_ones = [pair for pair in judged if pair[0]]
        if len(free) + len(blocked_ones) >= request.devices:
            found, use = blocked_ones[request.devices - len(free) - 1]
            return Verdict(found, request, use), free
        if partitioned := next((use for use in uses.values() if use.device.profiles), None):
            return Verdict(Obstacle.MEMORY, request, partitioned), free
        return Verdict(Obstacle.TOO_FEW_DEVICES, request), free

    def _can_link(self, free: Sequence[Use], count: int) -> bool:
        placing = self._register.scheme.keys.placing
        return len(placing.choose([use.device for use in free], count, self._annotations, self._node)) >= count

    def outcomes(self, uses: Mapping[str, Use], requests: Sequence[Request]) -> Iterator[Verdict | None]:
        """Yields the verdict for each way of choosing the containers' devices in turn, and None if it gives up."""
        verdict, free = self.one(uses, requests[0])
        if verdict.obstacle or len(requests) == 1:
            yield verdict
            return
        seen = set()
        for chosen in itertools.combinations(free, verdict.request.devices):
            self._steps_left -= 1
            if self._steps_left < 0:
                yield None
                return
            state = tuple(sorted(map(self._state, chosen)))
            if state not in seen and self._can_link(chosen, len(chosen)):
                seen.add(state)
                for charged in self._charged(uses, chosen, verdict.request):
                    yield from self.outcomes(charged, requests[1:])

    def _state(self, use: Use) -> tuple[object, ...]:
        """Returns a value that is equal for devices between which the choice cannot matter."""
        device = use.device
        placing = self._register.scheme.keys.placing
        is_distinct = device.profiles or placing.link is not any_devices
        numa = device.numa if placing.numa in self._annotations else 0
        sizes = (device.count, device.memory, device.cores, use.shares, use.memory, use.cores)
        return device.id if is_distinct else "", numa, *sizes

    def _charged(self, uses: Mapping[str, Use], chosen: Sequence[Use], request: Request) -> Iterator[Mapping[str, Use]]:
        if not chosen:
            yield uses
            return
        device_id = chosen[0].device.id
        for use in _charges(self._register, uses[device_id], request):
            self._steps_left -= 1
            yield from self._charged({**uses, device_id: use}, chosen[1:], request)
            if self._steps_left < 0:
                return

    def together(self, requests: Sequence[Request]) -> Verdict:
        """Judges containers that run at once. It fits if some choice does, and the verdict says if not every one does.

        A scheduler takes each container's devices in an order that its own configuration sets, and never goes back.
        """
        fitting = missing = None
        for verdict in self.outcomes(self._register.uses, requests):
            if verdict is None:
                return (fitting or missing or Verdict(Obstacle.NONE, requests[-1]))._replace(not_checked=(_ORDER,))
            if verdict.obstacle:
                missing = missing or verdict
            else:
                fitting = verdict
            if fitting and missing:
                return fitting._replace(not_checked=(_ORDER,))
        return fitting or missing or Verdict(Obstacle.NOT_LINKED, requests[0], next(iter(self._register.uses.values())))


def _within_quota(
    register: Register, judged: Sequence[tuple[Verdict, list[Use]]], quota: Quota, verdict: Verdict
) -> Verdict:
    """Compares the least and the most that the pod could be charged with what its namespace has left."""
    least_memory, most_memory, cores = [], [], []
    for (_, request, *_), free in judged:
        amounts = sorted(request.memory_on(use) for use in free)
        booked = [_charges(register, use, request)[0].memory - use.memory for use in free]
        is_last = request is judged[-1][0].request  # a partition is charged in full only once it has been chosen
        least_memory.append(sum(amounts[: request.devices]))
        if len(judged) == request.devices == 1:
            most_memory.append(amounts[0])  # the scheduler passes over a device that would exceed the quota
        else:
            most_memory.append(sum(sorted(amounts if is_last else booked)[-request.devices :]))
        cores.append(request.devices * request.cores)
    # With init containers the scheduler's sum depends on which devices the containers share.
    total = max if quota.has_init_containers else sum
    if total(least_memory) > quota.memory:
        return verdict._replace(obstacle=Obstacle.MEMORY_QUOTA, charge=total(least_memory), not_checked=())
    if total(cores) > quota.cores:
        return verdict._replace(obstacle=Obstacle.CORE_QUOTA, charge=total(cores), not_checked=())
    books_cores = len(judged) > 1 and any(use.device.profiles for _, free in judged for use in free)
    if sum(most_memory) > quota.memory or sum(cores) > quota.cores or (books_cores and quota.cores < math.inf):
        return verdict._replace(not_checked=(*verdict.not_checked, _QUOTA_CHARGE))
    return verdict


def fit(
    node: Node,
    register: Register,
    requests: Sequence[Request],
    annotations: Mapping[str, str],
    quota: Quota | None = None,
) -> Verdict:
    """Tells whether a pod's containers fit a node's devices: each one alone, then those that run at once."""
    search = _Search(node, register, annotations)
    judged = []
    for request in requests:
        verdict, free = search.one(register.uses, request)
        if verdict.obstacle:
            return verdict
        judged.append((verdict, free))
    lasting = [(verdict.request, free) for verdict, free in judged if verdict.request.lasts]
    if len(lasting) > 1 and not _each_finds_an_untouched_device(lasting):
        verdict = search.together([request for request in requests if request.lasts])
    return _within_quota(register, judged, quota, verdict) if quota and not verdict.obstacle else verdict


def _each_finds_an_untouched_device(judged: Sequence[tuple[Request, list[Use]]]) -> bool:
    """Tells whether every container has more devices with room than the earlier ones could take."""
    return all(request.devices == 1 and len(free) > earlier for earlier, (request, free) in enumerate(judged))
