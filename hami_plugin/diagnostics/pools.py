"""Which nodes can serve a pod's device resources, given its scheduler, node selector, affinity and tolerations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from hami_plugin.diagnostics.constraints import Constraints
from hami_plugin.diagnostics.filters import NodeFilters, Rejection, Rule
from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.diagnostics.schemes import Scheme
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers.placing import Rules

KUBERNETES = Rules()


def sizing_names(family: Family) -> list[str]:
    """Returns the resources in which a pod says how much of each device it wants."""
    return [name for name in (family.memory_resource, family.percent_resource, family.core_resource) if name]


def is_placed(register: Register | None) -> bool:
    """Tells whether a scheduler picks among these devices. Otherwise it only counts the node's allocatable."""
    return register is not None and register.scheme.keys.capabilities.scheduled


def uncounted_names(register: Register) -> list[str]:
    """Returns the resources that a register's scheduler does not count against the node's allocatable."""
    keys = register.scheme.keys
    if not keys.capabilities.scheduled or keys.capabilities.tallied:
        return []
    counts = [] if register.scheme.rules.counts_allocatable else register.resources
    return [*counts, *sizing_names(register.family), *keys.placing.extra_resources]


def is_not_served(report: NodeReport, register: Register, resource: str) -> bool:
    """Tells whether the kubelet offers none of the open devices that a register lists, as when the plugin is down."""
    if register.uses_dra or not report.node.has_allocatable or report.node.allocatable.get(resource):
        return False
    open_ones = (use for use in register.uses.values() if use.device.healthy and not use.cordoned)
    return any(use.shares < (1 if register.by_core else use.device.count) for use in open_ones)


@dataclass
class Supply:
    """Where the pods of one scheduler can get one device resource."""

    nodes: dict[str, Register | None] = field(default_factory=dict)  # None where only allocatable tells of the devices
    unusable: dict[str, Rejection] = field(default_factory=dict)
    needs: Scheme | None = None  # another scheduler, without which some nodes' devices cannot be had


class Candidate(NamedTuple):
    """A node with its devices, in the order of the pod's resources."""

    report: NodeReport
    registers: tuple[Register | None, ...]
    most_free: float  # memory on one device of the first resource, in the register's units
    largest_from_here: int = 0  # the memory of the largest such device of this and all later candidates


@dataclass
class Pool:
    """The nodes that have all of a pod's device resources. The candidates are those that the pod may use."""

    candidates: list[Candidate]  # those with the most free memory first
    rejected: dict[Rejection, list[str]]

    @cached_property
    def registers(self) -> list[Register]:
        return [register for candidate in self.candidates for register in candidate.registers if register]

    @cached_property
    def kinds(self) -> list[Register]:
        """One register for each way in which the scheduler reads a request here."""
        return list({(id(register.family), register.by_core): register for register in self.registers}.values())

    @cached_property
    def types(self) -> list[str]:
        return sorted({use.device.type for register in self.registers for use in register.uses.values()})

    @cached_property
    def reserved(self) -> list[str]:
        """The resource names under which rules keep further devices, which no annotation can select."""
        summaries = (summary for candidate in self.candidates for summary in candidate.report.described.values())
        return sorted({summary.reserved_as for summary in summaries if summary.reserved_as})

    @cached_property
    def free_mib(self) -> dict[str, int]:
        """The memory that is free on open devices, by resource."""
        free: dict[str, int] = {}
        for register in self.registers:
            open_ones = (use for use in register.uses.values() if use.device.healthy and not use.cordoned)
            amount = sum(max(0, use.device.memory - use.memory) for use in open_ones) * register.memory_unit
            free[register.family.resource] = free.get(register.family.resource, 0) + amount
        return free

    @cached_property
    def without_later_containers(self) -> list[Candidate]:
        """The candidates on which some pod has several containers, as if only each pod's first held a share."""
        return [
            candidate._replace(registers=tuple(register and _first_only(register) for register in candidate.registers))
            for candidate in self.candidates
            if any(use.later_holders for register in candidate.registers if register for use in register.uses.values())
        ]


def _first_only(register: Register) -> Register:
    uses = {
        device_id: replace(
            use,
            shares=use.shares - len(use.later_holders),
            memory=use.memory - sum(holder.memory for holder in use.later_holders),
            cores=use.cores - sum(holder.cores for holder in use.later_holders),
        )
        for device_id, use in register.uses.items()
    }
    return replace(register, uses=uses)


class Pools:
    """Finds supplies and pools. Each is worked out once, because most waiting pods differ only in their amounts."""

    def __init__(self, reports: Sequence[NodeReport], schemes: Sequence[Scheme], filters: NodeFilters) -> None:
        self._reports = {report.node.name: report for report in reports}
        self._filters = filters
        self._schemes = [reader for scheme in schemes for reader in (scheme, *scheme.other_readers.values())]
        self._rules = {rules.usual_name: rules for rules in (KUBERNETES, *(scheme.rules for scheme in self._schemes))}
        self._supplies: dict[tuple[str, str, str], Supply] = {}
        self._pools: dict[object, Pool] = {}
        self.registers: dict[str, dict[str, Register]] = {}  # by resource and node
        self.allocatable: dict[str, dict[str, int]] = {}  # likewise
        for name, report in self._reports.items():
            for register in report.registers:
                self.registers.setdefault(register.family.resource, {}).setdefault(name, register)
            for resource, amount in report.node.allocatable.items():
                self.allocatable.setdefault(resource, {})[name] = amount
        listed = (next(iter(registers.values())).family for registers in self.registers.values())
        configured = (family for scheme in self._schemes for family in scheme.families)
        self.families = {family.resource: family for family in (*listed, *configured)}
        self._schemes_by_resource: dict[str, list[Scheme]] = {}
        for scheme in self._schemes:
            for family in scheme.families:
                self._schemes_by_resource.setdefault(family.resource, []).append(scheme)
        for resource, registers in self.registers.items():
            if placed := next(filter(is_placed, registers.values()), None):
                self._schemes_by_resource[resource] = [placed.scheme, *placed.scheme.other_readers.values()]
        self.offered = {resource for resource, amounts in self.allocatable.items() if any(amounts.values())}

    def rules_of(self, scheduler: str) -> Rules | None:
        """Returns the rules of the scheduler that usually has this name."""
        return self._rules.get(scheduler)

    def schemes_of(self, resource: str) -> list[Scheme]:
        """Returns the schemes of the schedulers that can hand out a resource."""
        return self._schemes_by_resource.get(resource, [])

    def supply(self, resource: str, asked: str, scheduler: str) -> Supply:
        """Finds the nodes that have a resource. `asked` is the pod's name for it, which may count whole devices."""
        key = resource, asked, scheduler
        if key not in self._supplies:
            self._supplies[key] = self._find_supply(*key)
        return self._supplies[key]

    def _find_supply(self, resource: str, asked: str, scheduler: str) -> Supply:
        supply = Supply()
        rules = self.rules_of(scheduler)
        needs_register = (
            rules and not rules.counts_allocatable and rules in (scheme.rules for scheme in self.schemes_of(resource))
        )
        registers = self.registers.get(resource, {})
        counted = [name for name, amount in self.allocatable.get(asked, {}).items() if amount]
        for name in dict.fromkeys((*registers, *counted)):
            register = registers.get(name)
            if register and (reader := register.scheme.other_readers.get(scheduler)):
                register = replace(register, scheme=reader)
            if register and is_placed(register) and rules not in (None, register.scheme.rules):
                if not register.inferred:
                    supply.needs = register.scheme
                    continue
                register = None  # another plugin serves the node, and any scheduler can count its devices
            if register and is_not_served(self._reports[name], register, asked):
                supply.unusable[name] = Rejection(Rule.NOT_SERVED, asked)
            elif needs_register and not is_placed(register):
                supply.unusable[name] = Rejection(Rule.UNREGISTERED, scheduler)
            else:
                supply.nodes[name] = register
        return supply

    def pool(self, supplies: Sequence[Supply], constraints: Constraints) -> Pool:
        key = tuple(map(id, supplies)), constraints.node_selector, constraints.affinity, constraints.tolerations
        if key not in self._pools:
            self._pools[key] = _find_pool(self._reports, self._filters, supplies, constraints)
        return self._pools[key]


def _find_pool(
    reports: Mapping[str, NodeReport], filters: NodeFilters, supplies: Sequence[Supply], constraints: Constraints
) -> Pool:
    pool = Pool([], {})
    for name in (*supplies[0].nodes, *supplies[0].unusable):
        if not all(name in supply.nodes or name in supply.unusable for supply in supplies):
            continue
        unusable = (supply.unusable[name] for supply in supplies if name in supply.unusable)
        if rejection := filters.exclusion(constraints, name) or next(unusable, None):
            pool.rejected.setdefault(rejection, []).append(name)
        else:
            registers = tuple(supply.nodes[name] for supply in supplies)
            pool.candidates.append(Candidate(reports[name], registers, _most_free(registers[0])))
    pool.candidates.sort(key=lambda candidate: -candidate.most_free)
    largest = 0
    for i, candidate in reversed(list(enumerate(pool.candidates))):
        uses = candidate.registers[0].uses.values() if candidate.registers[0] else ()
        largest = max([largest, *(use.device.memory for use in uses)])
        pool.candidates[i] = candidate._replace(largest_from_here=largest)
    return pool


def _most_free(register: Register | None) -> float:
    if register is None or not is_placed(register):
        return math.inf
    return max((use.device.memory - use.memory for use in register.uses.values()), default=0)
