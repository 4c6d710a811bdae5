"""Why a pod that has no node yet fits nowhere, or where it fits."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import filters, fitting, misses, mistakes
from hami_plugin.diagnostics.constraints import Constraints
from hami_plugin.diagnostics.filters import Rejection
from hami_plugin.diagnostics.fitting import Obstacle, Quota, Request, Verdict
from hami_plugin.diagnostics.misses import Trial
from hami_plugin.diagnostics.pools import Candidate, Pool, Pools, Supply, is_placed, sizing_names, uncounted_names
from hami_plugin.diagnostics.reasons import FITS, MOST_NODES, NOT_CHECKED, Reason, names
from hami_plugin.diagnostics.report import Finding, NodeReport, Register
from hami_plugin.diagnostics.schemes import Scheme
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.model.pods import Pod, Role
from hami_plugin.model.scheduling import Family
from hami_plugin.text import natural, printable

_QUOTAS = (Obstacle.MEMORY_QUOTA, Obstacle.CORE_QUOTA)
_LAST_VERDICT = "the scheduler's own configuration, and whether its last verdict is out of date"


class Demand(NamedTuple):
    """All that decides where a waiting pod fits. Pods with equal demands share one answer."""

    resources: tuple[str, ...]  # by the names that count shares
    containers: tuple[tuple[Role, tuple[tuple[str, int], ...]], ...]  # each with its limits
    annotations: tuple[tuple[str, str], ...]
    constraints: Constraints
    scheduler: str
    namespace: str  # empty unless it has a quota


class WaitingPods:
    """Explains the pods that wait for a node."""

    def __init__(self, reports: Sequence[NodeReport], schemes: Sequence[Scheme], objects: Objects) -> None:
        self._filters = objects.filters
        self._pools = Pools(reports, schemes, objects.filters)
        self._quotas = _Quotas(objects.quotas, self._pools)
        self._annotation_keys: dict[str, set[str]] = {}
        self._answers: dict[Demand, Reason] = {}

    def memory_in_bytes(self, pod: Pod) -> Reason | None:
        """Explains an amount such as `8Gi`. HAMi reads it as no request and binds the pod, so it may have a node."""
        return mistakes.memory_in_bytes(pod, self._pools.families.values())

    def explain(self, details: PodDetails, resources: Sequence[str]) -> Reason:
        """Explains a pod without a node. `resources` are its device resources, by the names that count shares."""
        pod = details.pod
        keys = {key for resource in resources for key in self._keys_of(resource)}
        demand = Demand(
            resources=tuple(resources),
            containers=tuple((container.role, tuple(container.limits.items())) for container in pod.containers),
            annotations=tuple((key, value) for key, value in pod.annotations.items() if key in keys),
            constraints=self._filters.constraints_of(pod.key),
            scheduler=details.scheduler,
            namespace=pod.namespace if pod.namespace in self._quotas.namespaces else "",
        )
        if demand not in self._answers:
            self._answers[demand] = _Question(demand, self._pools, self._filters, self._quotas).answer()
        answer = self.memory_in_bytes(pod) or self._answers[demand]
        said = printable(details.message, 400)
        if answer.cause == FITS:
            unmodelled = [
                rule
                for resource in resources
                for scheme in self._pools.schemes_of(resource)
                if details.scheduler == scheme.rules.usual_name
                for rule in scheme.keys.placing.unmodelled(pod.annotations)
            ]
            answer = answer._replace(not_checked=(*answer.not_checked, *unmodelled))
            answer = self.with_last_verdict(answer, details.scheduler, said)
        return answer._replace(scheduler_message=said)

    def _keys_of(self, resource: str) -> set[str]:
        """Returns the pod annotations that steer the choice of a resource's devices."""
        if resource not in self._annotation_keys:
            registers = self._pools.registers.get(resource, {}).values()
            kinds = {(register.scheme.scheduler, register.family.word): register for register in registers}
            self._annotation_keys[resource] = {
                key for register in kinds.values() for key in (*register.selector_keys, register.scheme.rules.policy)
            }
        return self._annotation_keys[resource]

    def with_last_verdict(self, answer: Reason, scheduler: str, said: str) -> Reason:
        """Completes the answer for a pod that passes every check. If it was turned down, the scheduler knows more."""
        if not said:
            remedy = f"if it keeps waiting, check that its scheduler, {printable(scheduler, 80)}, runs"
            return answer._replace(message=f"{answer.message}; no scheduler has looked at it", remedy=remedy)
        rules = self._pools.rules_of(scheduler)
        hint = next((hint for words, hint in (rules.hints if rules else {}).items() if words in said), "")
        message = f'{answer.message}; the scheduler says: "{said}"'
        if answer.not_checked:
            remedy = hint or "go by the scheduler's message, and look at what was not checked"
            return answer._replace(cause=NOT_CHECKED, message=message, remedy=remedy)
        remedy = "the scheduler can take five minutes to try again; if the pod waits longer, go by its message"
        return answer._replace(
            message=message, remedy="; ".join(filter(None, [remedy, hint])), not_checked=(_LAST_VERDICT,)
        )


class _Quotas:
    """The limits on device memory and cores that a scheduler enforces itself, and what each namespace holds."""

    def __init__(self, limits: Mapping[tuple[str, str], int], pools: Pools) -> None:
        self._limits = limits
        self.namespaces = {namespace for namespace, _ in limits}
        self._held: Counter[tuple[str, str | None]] = Counter()
        for registers in pools.registers.values():
            for register in filter(is_placed, registers.values()):
                for namespace, memory in register.memory_by_namespace.items():
                    self._held[namespace, register.family.memory_resource] += memory
                    self._held[namespace, register.family.core_resource] += register.cores_by_namespace[namespace]

    def _limit(self, namespace: str, name: str | None, factor: int) -> float:
        return self._limits.get((namespace, name or ""), math.inf) * factor

    def left(self, demand: Demand, register: Register) -> Quota | None:
        if not demand.namespace or not register.scheme.keys.placing.enforces_quota:
            return None
        family = register.family
        memory, cores = (
            self._limit(demand.namespace, name, factor) - self._held[demand.namespace, name]
            for name, factor in ((family.memory_resource, family.memory_factor), (family.core_resource, 1))
        )
        return Quota(memory, cores, demand.constraints.has_init_containers)

    def explain(self, namespace: str, family: Family, verdict: Verdict) -> Reason:
        is_memory = verdict.obstacle is Obstacle.MEMORY_QUOTA
        name, factor = (family.memory_resource, family.memory_factor) if is_memory else (family.core_resource, 1)
        holds = f"{self._held[namespace, name]} of {self._limit(namespace, name, factor)}"
        message = f"it needs {verdict.charge} of {name} over all its devices, and its namespace holds {holds}"
        return Reason("QuotaExceeded", message, "raise the ResourceQuota, or end another pod of the namespace")


class _Question:
    """Works out the answer for one demand."""

    def __init__(self, demand: Demand, pools: Pools, node_filters: filters.NodeFilters, quotas: _Quotas) -> None:
        self._demand = demand
        self._pools = pools
        self._filters = node_filters
        self._quotas = quotas
        self._annotations = dict(demand.annotations)
        self._rules = pools.rules_of(demand.scheduler)
        self._families = [pools.families.get(resource) or Family("", resource) for resource in demand.resources]
        self._requested = {name: amount // 1000 for name, amount in demand.constraints.requests if amount}
        self._asked = [
            family.whole_resource if family.whole_resource in self._requested else family.resource
            for family in self._families
        ]
        self._requests: dict[tuple[int, int], list[Request]] = {}
        self._device_names = {
            *(name for family in self._families for name in (family.resource, family.whole_resource) if name),
            *(name for family in self._families for name in sizing_names(family)),
        }

    def answer(self) -> Reason:
        demand = self._demand
        if demand.constraints.gates:
            return mistakes.gated(demand.constraints)
        supplies = [
            self._pools.supply(resource, asked or resource, demand.scheduler)
            for resource, asked in zip(demand.resources, self._asked, strict=True)
        ]
        if mistake := self._mistake(supplies):
            return mistake
        pool = self._pools.pool(supplies, demand.constraints)
        if not pool.candidates and not pool.rejected:
            return Reason("NoSuchResource", f"no node has both {self._offering}", "ask for one kind of device")
        answer = self._search(pool)
        not_checked = [*answer.not_checked]
        if self._rules is None:
            not_checked.append(f"any further rules of its scheduler, {printable(demand.scheduler, 80)}")
        if answer.cause == FITS:
            not_checked += (*demand.constraints.not_checked, *(self._rules.not_checked if self._rules else ()))
            return answer._replace(not_checked=tuple(not_checked))
        if any(supply.needs for supply in supplies):
            not_checked.append("the nodes whose devices only another scheduler can hand out")
        if pool.candidates and self._filters.may_preempt(demand.constraints):
            not_checked.append("whether it can preempt pods of lower priority")
        if self._rules and self._rules.overlooks_later_containers:
            outcomes = map(self._try, pool.without_later_containers)
            if any(not isinstance(outcome, Rejection | Trial) for outcome in outcomes):
                not_checked.append("whether the scheduler overlooks the share of another pod's second container")
        return answer._replace(not_checked=tuple(not_checked))

    @property
    def _offering(self) -> str:
        return " and ".join(filter(None, self._asked))

    def _mistake(self, supplies: Sequence[Supply]) -> Reason | None:
        """Finds what keeps the pod off every node: the wrong scheduler, or a resource that no node offers."""
        demand = self._demand
        read_names: set[str] = set()
        for family, asked, supply in zip(self._families, self._asked, supplies, strict=True):
            sizes = [name for name in sizing_names(family) if name in self._requested]
            if supply.needs and (sizes or not supply.nodes):
                return mistakes.wrong_scheduler(demand.scheduler, demand.constraints, asked or "", supply.needs)
            if not supply.nodes and not supply.unusable:
                return mistakes.not_offered(asked or "", self._pools)
            for scheme in self._pools.schemes_of(family.resource):
                if self._rules in (None, scheme.rules) and not scheme.keys.capabilities.tallied:
                    read_names.update(sizing_names(family), scheme.keys.placing.extra_resources)
        self._device_names |= read_names
        known = {*read_names, *self._pools.offered, *demand.resources, *self._asked}
        if self._pools.allocatable and (
            unknown := [name for name in self._requested if "/" in name and name not in known]
        ):
            answer = mistakes.not_offered(unknown[0], self._pools, read_names)
            if self._rules and self._rules.counts_allocatable:
                return answer
            return answer._replace(not_checked=(f"whether its scheduler is configured to read {unknown[0]} itself",))
        return None

    def _search(self, pool: Pool) -> Reason:
        """Tries the pod on the candidates, until enough would take it or no further one can come nearer."""
        for register in filter(is_placed, pool.kinds):
            # A webhook rejects such a pod, and what it lets through it may have rewritten to look like one.
            is_unchecked = not register.scheme.rules.has_webhook
            if is_unchecked and (
                invalid := mistakes.partial_on_several(register, self._requests_for(register), self._annotations)
            ):
                return invalid
        rejected = {rejection: nodes.copy() for rejection, nodes in pool.rejected.items()}
        least_memory = self._least_memory(pool)
        fits: list[tuple[Candidate, tuple[str, ...]]] = []
        sure = 0
        nearest: Trial | None = None
        doubts: dict[str, None] = {}
        for candidate in pool.candidates:
            if sure >= MOST_NODES or (candidate.most_free < least_memory and (fits or _is_final(nearest, candidate))):
                break
            outcome = self._try(candidate)
            if isinstance(outcome, Rejection):
                rejected.setdefault(outcome, []).append(candidate.report.node.name)
            elif isinstance(outcome, Trial):
                nearest = outcome if nearest is None or outcome.distance < nearest.distance else nearest
                doubts |= dict.fromkeys(outcome.verdict.not_checked)
            else:
                fits.append((candidate, outcome))
                sure += not outcome and not _stale_lock(candidate)
        if fits:
            return _fits(fits)
        if nearest is None:
            return self._filters.explain(self._demand.constraints, rejected, self._offering)
        if nearest.register and nearest.verdict.obstacle in _QUOTAS:
            return self._quotas.explain(self._demand.namespace, nearest.register.family, nearest.verdict)
        answer = misses.explain(nearest, pool, self._annotations)
        others = f"; other nodes are ruled out: {filters.summary(rejected)}" if rejected else ""
        return answer._replace(message=answer.message + others, not_checked=tuple(doubts))

    def _least_memory(self, pool: Pool) -> int:
        """Returns an amount of memory that must be free on one device of the first resource."""
        kinds = [register for register in pool.kinds if register.family.resource == self._demand.resources[0]]
        amounts = (max((request.memory for request in self._requests_for(kind)), default=0) for kind in kinds)
        return min(amounts, default=0) or -1 << 62  # an overbooked device has less than none

    def _requests_for(self, register: Register) -> list[Request]:
        """Returns the requests that the register's scheduler places. Only one for single cores depends on the node."""
        key = id(register.family), id(register) if register.by_core else 0
        if key not in self._requests:
            rules = register.scheme.rules
            self._requests[key] = [
                fitting.request_of(register, dict(limits), self._annotations)._replace(
                    lasts=role is Role.REGULAR or (role is Role.SIDECAR and rules.sidecars_last)
                )
                for role, limits in self._demand.containers
                if fitting.asks_for(register.family, dict(limits))
                and (role is Role.REGULAR or rules.places_init_containers)
            ]
        return self._requests[key]

    def _try(self, candidate: Candidate) -> Rejection | Trial | tuple[str, ...]:
        """Returns the filter or the device that keeps the pod off a node, or else what was not checked there."""
        node = candidate.report.node.name
        if rejection := self._filters.shortage(self._demand.constraints, node, self._device_names):
            return rejection
        not_checked: tuple[str, ...] = ()
        for trial in self._trials(candidate):
            if trial.verdict.obstacle:
                return trial
            not_checked += trial.verdict.not_checked
        uncounted = {name for register in candidate.registers if register for name in uncounted_names(register)}
        return self._filters.shortage(self._demand.constraints, node, uncounted) or not_checked

    def _trials(self, candidate: Candidate) -> Iterator[Trial]:
        report = candidate.report
        for asked, register in zip(self._asked, candidate.registers, strict=True):
            if register is None or not is_placed(register):
                yield self._count(report, register, asked or "")
            elif requests := self._requests_for(register):
                quota = self._quotas.left(self._demand, register)
                verdict = fitting.fit(report.node, register, requests, self._annotations, quota)
                yield Trial(verdict, requests, report, register)

    def _count(self, report: NodeReport, register: Register | None, resource: str) -> Trial:
        """Judges a resource as Kubernetes' own scheduler does, which knows no devices and only counts."""
        request = Request(self._requested.get(resource, 0))
        uses = list(register.uses.values()) if register else []
        capacity = report.node.capacity.get(resource, 0)
        free = self._filters.free(report.node.name, resource)
        if free is None:
            capacity = sum(use.device.count for use in uses)
            free = sum(use.device.count - use.shares for use in uses if use.device.healthy and not use.cordoned)
        withheld = capacity - report.node.allocatable.get(resource, capacity)
        closed = next((use for use in uses if use.cordoned or not use.device.healthy), None)
        if request.devices <= free:
            verdict = Verdict(Obstacle.NONE, request)
        elif request.devices > max(capacity, report.node.allocatable.get(resource, 0)):
            verdict, free = Verdict(Obstacle.TOO_FEW_DEVICES, request), capacity
        elif request.devices <= free + withheld and (closed or not register):
            is_cordoned = closed and closed.device.healthy
            verdict = Verdict(Obstacle.CORDONED if is_cordoned else Obstacle.FAULTY, request, closed)
        else:
            verdict = Verdict(Obstacle.SHARES, request)
        return Trial(verdict, [request], report, register, resource, max(0, free))


def _is_final(nearest: Trial | None, candidate: Candidate) -> bool:
    """Tells whether a miss is at least as near as any on a node that has too little free memory."""
    if nearest is None:
        return False
    if nearest.verdict.obstacle is Obstacle.TOO_LARGE:
        return nearest.room >= candidate.largest_from_here
    return nearest.distance <= (Obstacle.MEMORY, -candidate.most_free)


def _stale_lock(candidate: Candidate) -> Finding | None:
    if not any(register and register.scheme.keys.lock for register in candidate.registers):
        return None
    return next((finding for finding in candidate.report.findings if finding.code == "StaleLock"), None)


def _fits(fits: Sequence[tuple[Candidate, tuple[str, ...]]]) -> Reason:
    """Names the nodes that would take the pod. Those with a doubt or a stale lock count only if there is no other."""
    unlocked = [(candidate, doubts) for candidate, doubts in fits if not _stale_lock(candidate)]
    best = [(candidate, doubts) for candidate, doubts in unlocked if not doubts] or unlocked or fits
    nodes = tuple(sorted((candidate.report.node.name for candidate, _ in best[:MOST_NODES]), key=natural))
    where = names(nodes) if len(nodes) < MOST_NODES else f"{', '.join(nodes[:3])} and many more"
    if lock := _stale_lock(best[0][0]):
        return Reason("StuckLock", f"it fits on {where}, but {lock.message}", lock.remedy, nodes)
    not_checked = tuple(dict.fromkeys(doubt for _, doubts in best for doubt in doubts))
    return Reason(FITS, f"by the rules that were checked, it would fit on {where}", "", nodes, not_checked)
