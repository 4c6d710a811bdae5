"""Why a device pod is Pending, has failed, or runs on a faulty device."""

from collections.abc import Sequence

from hami_plugin.diagnostics import fitting, mistakes
from hami_plugin.diagnostics.dra.demands import Demand, Demands
from hami_plugin.diagnostics.dra.waiting import WaitingClaims
from hami_plugin.diagnostics.placed import PlacedPods, refusal_in
from hami_plugin.diagnostics.pools import KUBERNETES
from hami_plugin.diagnostics.reasons import FITS, NOT_CHECKED, OTHER, Reason
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.schemes import Scheme
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.diagnostics.waiting import WaitingPods
from hami_plugin.model.pods import Pod
from hami_plugin.text import printable
from hami_plugin.vendors.registry import VENDORS

__all__ = ["Explainer", "refusal_in"]

_NOT_OFFERED = "NoSuchResource"


class Explainer:
    """Explains one pod at a time, by passing it to the part that knows its state."""

    def __init__(self, reports: Sequence[NodeReport], schemes: Sequence[Scheme], objects: Objects) -> None:
        self._objects = objects
        offered = [register.family for report in reports for register in report.registers if not register.uses_dra]
        self._families = {
            family.resource: family
            for family in (*(known for scheme in schemes for known in scheme.families), *reversed(offered))
        }
        self._prefixes = tuple(prefix for vendor in VENDORS.values() for prefix in vendor.resource_prefixes)
        self._resources: dict[frozenset[str], list[str]] = {}
        self._sharing_schedulers = {
            reader.rules.usual_name for scheme in schemes for reader in (scheme, *scheme.other_readers.values())
        } - {KUBERNETES.usual_name}
        self._demands = Demands(reports, objects)
        self._claims = WaitingClaims(self._demands, objects)
        self._waiting = WaitingPods(reports, schemes, objects)
        self._placed = PlacedPods(reports, objects)

    def resources_of(self, pod: Pod) -> list[str]:
        """Returns the device resources among a pod's limits, by the names that count shares."""
        asked = frozenset(name for container in pod.containers for name, limit in container.limits.items() if limit)
        if asked not in self._resources:  # a fleet's many pods ask for few sets of names
            limits = dict.fromkeys(asked, 1)
            known = sorted(name for name, family in self._families.items() if fitting.asks_for(family, limits))
            self._resources[asked] = known or sorted(name for name in asked if name.startswith(self._prefixes))[:1]
        return list(self._resources[asked])

    def uses_devices(self, details: PodDetails) -> bool:
        """Tells whether a pod asks for devices of the vendors that are known here, through limits or claims."""
        pod = details.pod
        if pod.containers and self.resources_of(pod):
            return True
        return self._demands.may_hold_our_devices(pod) if pod.node else self._demands.of(details) is not None

    def explain(self, details: PodDetails) -> Reason:
        pod = details.pod
        uses_devices = self.uses_devices(details)
        if reason := self._waiting.memory_in_bytes(pod) or self._placed.explain(details, uses_devices):
            return reason
        if uses_devices and not pod.node and not pod.finished:
            return self._explain_waiting(details)._replace(scheduler_message=printable(details.message, 400))
        where = f"it is {pod.phase} on {pod.node or 'no node'}" if uses_devices or pod.node else "it asks for no device"
        unknown = ("the health of its devices",) if uses_devices and self._objects.partial else ()
        remedy = f"kubectl describe pod -n {pod.namespace} {pod.name}"
        return Reason(OTHER, ": ".join(filter(None, [where, details.message])), remedy, not_checked=unknown)

    def _explain_waiting(self, details: PodDetails) -> Reason:
        demand = self._demands.of(details)
        constraints = self._objects.filters.constraints_of(details.pod.key)
        if demand and (missing := self._demands.missing(details, demand)):
            return missing
        if constraints.gates:
            return mistakes.gated(constraints)
        if self._objects.partial:
            return self._partial_answer(details)
        resources = self.resources_of(details.pod)
        if demand and details.claims:
            return self._by_claims(details, demand, resources)
        by_plugins = self._waiting.explain(details, resources) if resources else None
        # HAMi and Volcano place a limit only on a node that has their register, and so never through a class.
        if by_plugins and (by_plugins.nodes or details.scheduler in self._sharing_schedulers):
            return by_plugins
        if not demand:
            assert by_plugins
            is_denied = by_plugins.cause == _NOT_OFFERED
            return (self._demands.served_by_claims(details.pod) if is_denied else None) or by_plugins
        by_class = self._by_claims(details, demand, [])
        if not by_plugins or by_plugins.cause == _NOT_OFFERED or by_class.nodes:
            return by_class
        if by_class.cause == _NOT_OFFERED:
            return by_plugins
        message = f"on the nodes under DRA, {by_class.message}; on those with a device plugin, {by_plugins.message}"
        return by_class._replace(message=message, not_checked=(*by_class.not_checked, *by_plugins.not_checked))

    def _by_claims(self, details: PodDetails, demand: Demand, resources: Sequence[str]) -> Reason:
        """Explains a pod's claims, and then any of `resources` that it asks a device plugin for besides."""
        answer = self._claims.explain(demand, self._objects.filters.constraints_of(details.pod.key))
        others = [name for name in resources if name not in dict(demand.limits)]
        if answer.nodes and others:
            if not (by_plugins := self._waiting.explain(details, others)).nodes:
                return by_plugins
            answer = answer._replace(not_checked=(*answer.not_checked, "whether one node has both kinds of device"))
        said = printable(details.message, 400)
        if answer.cause == FITS:
            return self._waiting.with_last_verdict(answer, details.scheduler, said)
        return _quoting(answer, said) if answer.cause == NOT_CHECKED else answer

    def _partial_answer(self, details: PodDetails) -> Reason:
        """Answers a user who may not read the nodes, or the other pods and claims that hold devices."""
        unknown = (f"where it fits, because you may not list {' or '.join(self._objects.denied)}",)
        remedy = "ask an operator to run `kubectl hami why` for it, or to give you the chart's viewer role"
        answer = Reason(NOT_CHECKED, "it waits for a node", remedy, not_checked=unknown)
        return _quoting(answer, printable(details.message, 400))


def _quoting(answer: Reason, said: str) -> Reason:
    verdict = f'the scheduler says: "{said}"' if said else "no scheduler has looked at it"
    return answer._replace(message=f"{answer.message}; {verdict}")
