"""Why a pod that needs ResourceClaims has no node, or where it fits."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import filters
from hami_plugin.diagnostics.constraints import Constraints
from hami_plugin.diagnostics.dra import misses
from hami_plugin.diagnostics.dra.allocator import Booking, Obstacle, Search, TooHard, judge
from hami_plugin.diagnostics.dra.demands import INSTALL_CLASSES, Demand, Demands
from hami_plugin.diagnostics.dra.devices import Device
from hami_plugin.diagnostics.dra.room import Room
from hami_plugin.diagnostics.dra.selection import Failure
from hami_plugin.diagnostics.dra.specs import ClaimSpec, Request
from hami_plugin.diagnostics.reasons import FITS, MOST_NODES, NOT_CHECKED, Reason, names
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.text import excerpt, natural
from hami_plugin.vendors.dra import MEMORY

_READ_THE_MESSAGE = "read the scheduler's message"


class _Pool(NamedTuple):
    """The nodes that have a pod's classes and pass the scheduler's filters."""

    nodes: list[str]
    others: str  # a clause on the nodes that do not pass
    failing: Reason | None  # a selector's error, with the doubt that applies if some node has room
    room: Callable[[Request], Room]


class _Trials(NamedTuple):
    """The results of the search on each node that was tried."""

    fitting: list[str]
    misses: list[misses.Miss]
    unknown: set[str]  # what was not checked, so that the pod may fit nowhere after all
    given_up: list[str]


class WaitingClaims:
    """Explains pods that wait for claims. Those that ask for the same share one answer."""

    def __init__(self, demands: Demands, objects: Objects) -> None:
        self._demands = demands
        self._selection = demands.selection
        self._objects = objects
        self._filters = objects.filters
        self._allocatable = {node.name: node.allocatable for node in objects.nodes}
        self._nodes = sorted(demands.inventory.nodes() & self._allocatable.keys(), key=natural)
        self._pool = functools.cache(self._find_pool)
        self._answer = functools.cache(self._explain)

    def explain(self, demand: Demand, constraints: Constraints) -> Reason:
        """Explains a demand whose claims and classes are not known to be missing."""
        if unread := self._demands.unread(demand):
            remedy = "allow listing them, or with -f also save resourceclaims, resourceslices and deviceclasses"
            return _undecided(*unread)._replace(remedy=remedy)
        answer = self._answer(demand, constraints)
        unknown = constraints.not_checked if answer.nodes else ()
        if answer.cause in ("NodeFull", "HostPortInUse") and self._filters.may_preempt(constraints):
            unknown = ("whether it can preempt pods of lower priority",)  # which the scheduler never does for a device
        return answer._replace(not_checked=(*answer.not_checked, *unknown))

    def _find_pool(self, shape: Demand, constraints: Constraints) -> _Pool | Reason:
        """Does the work that is the same whatever amounts a pod asks for. Returns a Reason if no node is left."""
        if reason := self._served_elsewhere(shape) or self._unknown_resource(shape, constraints):
            return reason
        nodes = self._nodes if shape.nodes is None else sorted(shape.nodes & self._allocatable.keys())
        offering = [node for node in nodes if self._offers(node, shape)]
        if not offering:
            failing = self._failing_selector(shape, nodes)
            return failing._replace(not_checked=()) if failing else self._not_offered(shape)
        passed, rejected = self._screen(shape, constraints, offering)
        if not passed:
            return self._filters.explain(constraints, rejected, names(shape.classes) or "its allocated claims' devices")

        @functools.cache
        def room(request: Request) -> Room:
            return Room(request, {node: self._selection.of_request(node, request).devices for node in passed})

        return _Pool(
            nodes=passed,
            others=f"; other nodes are ruled out: {filters.summary(rejected)}" if rejected else "",
            failing=self._failing_selector(shape, self._screen(shape, constraints, nodes).passed),
            room=lambda request: room(request._replace(capacity=())),
        )

    def _explain(self, demand: Demand, constraints: Constraints) -> Reason:
        pool = self._pool(demand.without_amounts(), constraints)
        if isinstance(pool, Reason):
            return pool
        nodes = pool.nodes
        first = [alternatives for claim in demand.claims for alternatives in claim.requests][:1]
        if first and len(first[0]) == 1 and (memory := dict(first[0][0].capacity).get(MEMORY)):
            nodes = pool.room(first[0][0]).worth_trying(memory)
        trials = self._try(demand, nodes)
        if pool.failing:
            return pool.failing if trials.fitting or trials.given_up else pool.failing._replace(not_checked=())
        if trials.fitting:
            return self._fits(demand, trials)
        if trials.given_up or (trials.unknown and not all(request.devices for request in demand.requests)):
            hard = [f"every way to allocate its claims on {names(trials.given_up)}"] if trials.given_up else []
            return _undecided(*hard, *sorted(trials.unknown))
        nearest = min(trials.misses, key=lambda miss: miss.distance)
        rules = [rule for claim in demand.claims for rule in claim.constraints]
        reason = misses.explain(nearest, rules, pool.room(nearest.request).free_in_all)
        unknown = (*self._assumed_classes(demand), *self._lenient_rules(demand))
        return reason._replace(message=reason.message + pool.others, not_checked=unknown)

    def _claims_on(self, node: str, demand: Demand) -> tuple[ClaimSpec, ...]:
        """Returns the pod's claims, with the one that the scheduler makes for limits which the node does not list."""
        implied = tuple((request,) for name, request in demand.limits if name not in self._allocatable[node])
        return (*demand.claims, ClaimSpec(implied)) if implied else demand.claims

    def _screen(self, demand: Demand, constraints: Constraints, nodes: Sequence[str]) -> filters.Screening:
        passed: list[str] = []
        rejected: dict[filters.Rejection, list[str]] = {}
        for node in nodes:
            by_claim = [name for name, _ in demand.limits if name not in self._allocatable[node]]
            rejection = self._filters.exclusion(constraints, node) or self._filters.shortage(
                constraints, node, by_claim
            )
            (rejected.setdefault(rejection, []) if rejection else passed).append(node)
        return filters.Screening(passed, rejected)

    def _offers(self, node: str, demand: Demand) -> bool:
        """Tells whether each request, by one of its alternatives, has a class that selects a device of the node."""
        wanted = [alternatives for claim in demand.claims for alternatives in claim.requests]
        wanted += [(request,) for _, request in demand.limits if not demand.claims]
        return all(
            any(self._selection.of_class(node, request.device_class).devices for request in alternatives)
            for alternatives in wanted
        )

    def _try(self, demand: Demand, nodes: Sequence[str]) -> _Trials:
        """Searches each node in turn, until enough of them would take the pod."""
        trials = _Trials(fitting=[], misses=[], unknown=set(), given_up=[])
        for node in nodes:

            def selected(request: Request, node: str = node) -> Sequence[Device]:
                found = self._selection.of_request(node, request)
                trials.unknown.update(found.not_checked)
                return found.devices

            try:
                bookings, stuck = Search(self._claims_on(node, demand), selected).run()
            except TooHard:
                trials.given_up.append(node)
                continue
            if stuck:
                trials.misses.append(misses.miss_on(node, stuck, selected(stuck), bookings))
                continue
            trials.fitting.append(node)
            trials.unknown.update(self._unmodelled(node, bookings))
            if len(trials.fitting) == MOST_NODES:
                break
        return trials

    def _fits(self, demand: Demand, trials: _Trials) -> Reason:
        fitting = sorted(trials.fitting, key=natural)
        where = names(fitting) if len(fitting) < MOST_NODES else f"{', '.join(fitting[:3])} and many more"
        unknown = (*self._assumed_classes(demand), *sorted(trials.unknown))
        if trials.unknown:
            return Reason(NOT_CHECKED, f"it may fit on {where}", _READ_THE_MESSAGE, tuple(fitting), unknown)
        return Reason(FITS, f"by the rules that were checked, it would fit on {where}", "", tuple(fitting), unknown)

    def _unmodelled(self, node: str, bookings: Sequence[Booking]) -> Iterator[str]:
        for _, request, device in bookings:
            if device.has_other_rules:
                yield f"the shared counters and binding conditions of {device.driver}"
            peers = (other for other in self._demands.inventory.on(node) if other.driver == device.driver)
            if not device.shareable and any(judge(peer, request, ()).obstacle >= Obstacle.TOO_LARGE for peer in peers):
                yield "a defect of the scheduler of Kubernetes 1.34, which also compares a capacity with other devices"

    def _assumed_classes(self, demand: Demand) -> tuple[str, ...]:
        if "DeviceClass" in self._objects.kinds_read:
            return ()
        return tuple(f"the DeviceClass {name}, which was taken to be the chart's" for name in demand.classes)

    @staticmethod
    def _lenient_rules(demand: Demand) -> tuple[str, ...]:
        if any(rule.distinct for claim in demand.claims for rule in claim.constraints):
            return ("whether the scheduler enforces distinctAttribute, which that of Kubernetes 1.34 does not",)
        return ()

    def _served_elsewhere(self, demand: Demand) -> Reason | None:
        """Declines a request that could take devices which belong to no single node, such as those on a network."""
        for request in demand.requests:
            if self._selection.of_request("", request).devices:
                return _undecided(f"the devices of the class {request.device_class} that several nodes can reach")
        return None

    def _unknown_resource(self, demand: Demand, constraints: Constraints) -> Reason | None:
        """Explains a limit, such as one on device memory, that neither a node nor a DeviceClass serves."""
        served = {name for name, _ in demand.limits}
        for name, amount in constraints.requests:
            if amount and "/" in name and name not in served and not _any_has(self._allocatable.values(), name):
                message = f"no node offers {name}, and no DeviceClass serves it"
                remedy = "remove that limit; under DRA, a pod asks for part of a device with a ResourceClaim"
                return Reason("NoSuchResource", message, remedy)
        return None

    def _not_offered(self, demand: Demand) -> Reason:
        """Explains a pod whose classes select nothing, or nothing on one and the same node."""
        for name in demand.classes:
            if any(self._selection.of_class(node, name).devices for node in self._nodes):
                continue
            profile = self._demands.profiles.get(name)
            if profile and profile.name not in self._demands.drivers:
                message = f"no node offers devices of the class {name}"
                return Reason("NoSuchResource", message, "correct the class, or see `kubectl hami inspect`")
            if profile:
                message = f"the DeviceClass {name} does not select {profile.name}, nor any other device"
                return Reason("SelectorMismatch", message, f"if its driver has left, delete it, and {INSTALL_CLASSES}")
            selectors = " and ".join(map(excerpt, self._objects.classes[name].selectors[:3]))
            message = f"the DeviceClass {name} selects no device that a node publishes: {selectors}"
            return Reason("SelectorMismatch", message, "compare it with `kubectl get resourceslices -o yaml`")
        if demand.nodes is not None:
            message = (
                f"its claims that are already allocated tie it to {names(sorted(demand.nodes)) or 'several nodes'}"
            )
            remedy = "give the pod claims of its own, or end the pods that use those claims"
            return Reason("NoSuchResource", f"{message}, where the rest of what it asks for cannot be had", remedy)
        message = f"no node offers {' and '.join(demand.classes)} together"
        return Reason("NoSuchResource", message, "ask for one kind of device in a pod")

    def _failing_selector(self, demand: Demand, nodes: Sequence[str]) -> Reason | None:
        """Explains a selector that raises an error. The scheduler then gives up on the pod, whatever else would fit."""
        for position, request in enumerate(demand.requests):
            failures = [
                (node, failure) for node in nodes for failure in self._selection.of_request(node, request).failures
            ]
            if failures:
                node, failure = max(failures, key=lambda pair: pair[1].is_first)
                reason = _selector_fails(node, failure, request)
                doubt = "whether the scheduler finds an allocation before it meets that device"
                return reason if position == 0 and failure.is_first else reason._replace(not_checked=(doubt,))
        return None


def _undecided(*not_checked: str) -> Reason:
    return Reason(NOT_CHECKED, "it is not known whether its claims fit", _READ_THE_MESSAGE, not_checked=not_checked)


def _any_has(amounts: Collection[Mapping[str, int]], name: str) -> bool:
    return any(name in entry for entry in amounts)


def _selector_fails(node: str, failure: Failure, request: Request) -> Reason:
    owner = "its selector" if failure.selector in request.selectors else f"the DeviceClass {request.device_class}"
    message = (
        f"{owner} reads {excerpt(failure.key)}, which the device {failure.device.name} of {failure.device.driver} on "
        f"{node} does not have, and the scheduler treats that as an error: {excerpt(failure.selector)}"
    )
    remedy = "correct the name, or test for it first, as in `'NAME' in device.attributes['DOMAIN'] && ...`"
    return Reason("SelectorFails", message, remedy)
