"""The filters by which every Kubernetes scheduler rules nodes out before it looks at devices. No I/O."""

import enum
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hami_plugin.diagnostics.constraints import (
    REQUIRED,
    Constraints,
    HostPort,
    Taint,
    add_to,
    amounts,
    host_ports_of,
    requests_of,
)
from hami_plugin.diagnostics.reasons import Reason, names
from hami_plugin.model.pods import Json
from hami_plugin.text import printable, size

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_PODS = "pods"
_ONE = 1000  # amounts are kept in thousandths
_MOST_RULES = 4
CHECK_PLUGIN = "check that the device plugin runs and is ready on the nodes that have the devices"


class Rule(enum.IntEnum):
    """A filter, from the nearest miss to the farthest."""

    RESOURCES = 1
    PORTS = 2
    NOT_SERVED = 3  # this and the next are for callers that know the node's devices
    UNREGISTERED = 4
    TAINT = 5
    CORDON = 6
    AFFINITY = 7
    SELECTOR = 8


class Rejection(NamedTuple):
    """Why a filter rules a node out. It does not name the node, so that nodes can be grouped by it."""

    rule: Rule
    subject: str = ""  # the resource, port or taint

    @property
    def phrase(self) -> str:
        subject = printable(self.subject, 120)
        return {
            Rule.RESOURCES: "no room for another pod" if subject == _PODS else f"too little free {subject}",
            Rule.PORTS: f"host port {subject} in use",
            Rule.NOT_SERVED: f"allocatable {subject} is 0",
            Rule.UNREGISTERED: f"devices not registered with {subject}",
            Rule.TAINT: f"the untolerated taint {subject}",
            Rule.CORDON: "cordoned",
            Rule.AFFINITY: "not matched by its node affinity",
            Rule.SELECTOR: "not matched by its nodeSelector",
        }[self.rule]


Rejected = Mapping[Rejection, list[str]]  # the names of the nodes


class Screening(NamedTuple):
    """The nodes that pass the filters for one pod, and those that do not."""

    passed: list[str]
    rejected: Rejected


@dataclass(slots=True)
class _NodeState:
    labels: Mapping[str, str] = field(default_factory=dict)
    cordoned: bool = False
    taints: tuple[Taint, ...] = ()
    allocatable: Mapping[str, int] = field(default_factory=dict)
    requested: dict[str, int] = field(default_factory=dict)
    host_ports: list[HostPort] = field(default_factory=list)

    def reports(self, resource: str) -> bool:
        """Tells whether the amount is known. An excerpt of a Node may lack the status, or all but its devices."""
        return _PODS in self.allocatable or resource in self.allocatable or bool(self.allocatable and "/" in resource)

    def free(self, resource: str) -> int:
        return self.allocatable.get(resource, 0) - self.requested.get(resource, 0)


class NodeFilters:
    """Collects Nodes and pods in any order, and then tells which nodes a pod may use."""

    def __init__(self) -> None:
        self._nodes: dict[str, _NodeState] = {}
        self._constraints: dict[str, Constraints] = {}  # of the pods that have no node
        self._labels: dict[str, Mapping[str, str]] = {}  # of the same pods
        self._repelled: set[tuple[str | None, tuple[str, str] | None]] = set()  # namespace and label; None is any
        self._nominated: dict[str, int] = {}  # the priority of each pod for which preemption keeps room
        self._lowest_priority: int | None = None  # of the pods that have a node

    def add(self, kind: str, raw: Json) -> None:
        """Takes in one object. Kinds other than Node and Pod are ignored."""
        if kind == "Node":
            self._add_node(raw)
        elif kind == "Pod" and (raw.get("status") or {}).get("phase") not in ("Succeeded", "Failed"):
            self._add_pod(raw)

    def _state(self, name: str) -> _NodeState:
        if name not in self._nodes:
            self._nodes[name] = _NodeState()
        return self._nodes[name]

    def _add_node(self, raw: Json) -> None:
        spec = raw.get("spec") or {}
        node = self._state(raw["metadata"]["name"])
        node.labels = {key: str(value) for key, value in (raw["metadata"].get("labels") or {}).items()}
        node.cordoned = spec.get("unschedulable") is True
        taints = (Taint(*(str(taint.get(key) or "") for key in Taint._fields)) for taint in spec.get("taints") or ())
        node.taints = tuple(taint for taint in taints if taint.effect in ("NoSchedule", "NoExecute"))
        node.allocatable = amounts((raw.get("status") or {}).get("allocatable"))

    def _add_pod(self, raw: Json) -> None:
        metadata = raw["metadata"]
        spec = raw.get("spec") or {}
        namespace = metadata.get("namespace") or "default"
        priority = int(spec.get("priority") or 0)
        if not spec.get("nodeName"):
            key = f"{namespace}/{metadata['name']}"
            self._constraints[key] = Constraints.parse(spec)
            self._labels[key] = {name: str(value) for name, value in (metadata.get("labels") or {}).items()}
            if (raw.get("status") or {}).get("nominatedNodeName"):
                self._nominated[key] = priority
            return
        node = self._state(spec["nodeName"])
        add_to(node.requested, requests_of(spec) | {_PODS: _ONE})
        node.host_ports += host_ports_of(spec)
        if self._lowest_priority is None or priority < self._lowest_priority:
            self._lowest_priority = priority
        for term in ((spec.get("affinity") or {}).get("podAntiAffinity") or {}).get(REQUIRED) or ():
            namespaces = [None] if "namespaceSelector" in term else term.get("namespaces") or [namespace]
            self._repelled.update((name, label) for name in namespaces for label in _needed_labels(term))

    def constraints_of(self, pod_key: str) -> Constraints:
        """Returns what a waiting pod demands. Its `not_checked` also has the rules that other pods impose on it."""
        constraints = self._constraints.get(pod_key, Constraints())
        namespaces = (None, pod_key.partition("/")[0])
        labels = (None, *self._labels.get(pod_key, {}).items())
        imposed = []
        if any((namespace, label) in self._repelled for namespace in namespaces for label in labels):
            imposed.append("the anti-affinity of running pods")
        if len(self._nominated) > (pod_key in self._nominated):
            imposed.append("the room that is kept for pods that have preempted others")
        return constraints._replace(not_checked=(*constraints.not_checked, *imposed))

    def may_preempt(self, constraints: Constraints) -> bool:
        """Tells whether some running pod has a lower priority, so that a scheduler might evict it to make room."""
        return self._lowest_priority is not None and self._lowest_priority < constraints.priority

    def free(self, node: str, resource: str) -> int | None:
        """Returns how many whole units of a resource no pod has requested, or None where the Node does not say."""
        state = self._state(node)
        return state.free(resource) // _ONE if state.reports(resource) else None

    def is_out_of_service(self, node: str) -> bool:
        """Tells whether a node is cordoned, or Kubernetes has tainted it, as it does with one that is not ready."""
        state = self._state(node)
        return state.cordoned or any(taint.key.startswith("node.kubernetes.io/") for taint in state.taints)

    def exclusion(self, constraints: Constraints, node: str) -> Rejection | None:
        """Applies the filters that do not depend on other pods: labels, the cordon and taints."""
        state = self._state(node)
        if not all(requirement.matches(node, state.labels) for requirement in constraints.node_selector):
            return Rejection(Rule.SELECTOR)
        if constraints.affinity is not None and not any(
            term and all(requirement.matches(node, state.labels) for requirement in term)
            for term in constraints.affinity
        ):
            return Rejection(Rule.AFFINITY)
        for taint in (_CORDON, *state.taints) if state.cordoned else state.taints:
            if not any(toleration.tolerates(taint) for toleration in constraints.tolerations):
                return Rejection(Rule.CORDON) if taint == _CORDON else Rejection(Rule.TAINT, str(taint))
        return None

    def shortage(self, constraints: Constraints, node: str, ignored: Collection[str] = ()) -> Rejection | None:
        """Applies the filters for what other pods use up: host ports, the pod count and every request."""
        state = self._state(node)
        for port in constraints.host_ports:
            if any(map(port.conflicts, state.host_ports)):
                return Rejection(Rule.PORTS, f"{port.port}/{port.protocol}")
        for resource, amount in ((_PODS, _ONE), *constraints.requests):
            if amount and amount > state.free(resource) and resource not in ignored and state.reports(resource):
                return Rejection(Rule.RESOURCES, resource)
        return None

    def screen(self, constraints: Constraints, nodes: Iterable[str], ignored: Collection[str] = ()) -> Screening:
        """Applies every filter. `ignored` names the resources that are not counted against a node's allocatable."""
        passed = []
        rejected: dict[Rejection, list[str]] = {}
        for node in nodes:
            if rejection := self.exclusion(constraints, node) or self.shortage(constraints, node, ignored):
                rejected.setdefault(rejection, []).append(node)
            else:
                passed.append(node)
        return Screening(passed, rejected)

    def explain(self, constraints: Constraints, rejected: Rejected, offering: str) -> Reason:
        """Explains why all the nodes that offer a resource or a class are ruled out. The nearest miss is the cause."""
        nearest = min(rejected, key=lambda rejection: (rejection.rule, -len(rejected[rejection])))
        node = rejected[nearest][0]
        message = f"every node that offers {offering} is ruled out: {summary(rejected)}"
        match nearest.rule:
            case Rule.SELECTOR:
                return Reason("SelectorMismatch", message, "correct the pod's nodeSelector, or label a node")
            case Rule.AFFINITY:
                return Reason("SelectorMismatch", message, "correct the pod's node affinity, or label a node")
            case Rule.CORDON:
                return Reason("NodeCordoned", message, f"once the node is fit for use, run `kubectl uncordon {node}`")
            case Rule.TAINT:
                remedy = f"add a toleration to the pod, or look into the taint with `kubectl describe node {node}`"
                return Reason("NodeTainted", message, remedy)
            case Rule.NOT_SERVED:
                return Reason("NoSuchResource", message, f"{CHECK_PLUGIN}; see `kubectl hami inspect {node}`")
            case Rule.UNREGISTERED:
                remedy = "run hami-plugin there with that scheduler's --scheduler, or give the pod to another scheduler"
                return Reason("NodeUnregistered", message, remedy)
            case Rule.PORTS:
                return Reason("HostPortInUse", message, "use another host port, or end the pod that has it")
        resource = nearest.subject
        if resource == _PODS:
            return Reason("NodeFull", message, "wait for a pod to end, or raise the kubelet's maxPods")
        most = max(self._state(name).free(resource) for name in rejected[nearest])
        asked = _amount(resource, dict(constraints.requests)[resource])
        message += f"; it requests {asked} of {resource}, and at most {_amount(resource, max(0, most))} is free there"
        return Reason("NodeFull", message, f"request less {resource}, or wait for a pod to end")


def summary(rejected: Rejected) -> str:
    """Describes groups of ruled-out nodes in one line, the nearest misses first."""
    nearest = sorted(rejected, key=lambda rejection: (rejection.rule, -len(rejected[rejection])))
    groups = [f"{names(rejected[rejection], 2)} ({rejection.phrase})" for rejection in nearest[:_MOST_RULES]]
    others = sum(len(rejected[rejection]) for rejection in nearest[_MOST_RULES:])
    return "; ".join(groups) + (f"; {others} more for other reasons" if others else "")


def _amount(resource: str, thousandths: int) -> str:
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        return size(thousandths / _ONE / (1 << 20))
    return f"{thousandths}m" if thousandths % _ONE else str(thousandths // _ONE)


def _needed_labels(term: Json) -> list[tuple[str, str] | None]:
    """Returns labels of which a pod must have one to match an affinity term, or [None] if any pod may match."""
    selector = term.get("labelSelector")
    if selector is None:
        return []
    if labels := selector.get("matchLabels"):
        return [(min(labels), str(labels[min(labels)]))]
    for expression in selector.get("matchExpressions") or ():
        if expression["operator"] == "In":
            return [(expression["key"], str(value)) for value in expression["values"]]
    return [None]
