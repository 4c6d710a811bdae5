"""Why a pod that has no node yet fits nowhere, or where it fits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.fitting import Obstacle, Request, Verdict
from hami_plugin.diagnostics.reasons import FITS, MOST_NODES, Reason
from hami_plugin.diagnostics.reasons import names as _names
from hami_plugin.diagnostics.report import Finding, NodeReport, Register, Use
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.model.pods import Pod, Role
from hami_plugin.text import printable


class _NodeFit(NamedTuple):
    """One register's verdict on a pod."""

    verdict: Verdict
    requests: Sequence[Request]
    report: NodeReport
    register: Register


class WaitingPods:
    """Explains pods without a node. Those that ask for the same share one answer."""

    def __init__(self, by_resource: Mapping[str, list[tuple[NodeReport, Register]]], objects: Objects) -> None:
        self._by_resource = by_resource
        self._quotas = objects.quotas
        self._answers: dict[str, Reason] = {}

    def explain(self, details: PodDetails, resources: list[str]) -> Reason:
        pod = details.pod
        keys = [
            key
            for name in resources
            for _, register in self._by_resource.get(name, ())[:1]
            for key in register.selector_keys
        ]
        annotations = {key: value for key, value in pod.annotations.items() if key in keys}
        limits = [(container.role, container.limits) for container in pod.containers]
        key = repr(
            (limits, annotations, details.node_selector, details.scheduler, pod.namespace if self._quotas else "")
        )
        if key not in self._answers:
            self._answers[key] = self._explain_waiting(details, resources, annotations)
        return self._answers[key]

    def _explain_waiting(self, details: PodDetails, resources: list[str], annotations: Mapping[str, str]) -> Reason:
        fitting_nodes: dict[str, NodeReport] | None = None
        for resource in resources:
            offering = self._by_resource.get(resource, [])
            if not offering:
                offered = _names(sorted(self._by_resource), 8) or "no devices"
                remedy = f"the nodes offer {offered}; correct the name, or see `inspect`"
                return Reason("NoSuchResource", f"no node offers {resource}", remedy)
            needs_extender = all(
                register.scheme.keys.capabilities.scheduled and not register.uses_dra for _, register in offering
            )
            if details.scheduler == "default-scheduler" and needs_extender:
                message = f"it waits for the default scheduler, which cannot share {resource}"
                return Reason("WebhookMissed", message, offering[0][1].scheme.bypass_hint)
            selected = [pair for pair in offering if details.node_selector.items() <= pair[0].node.labels.items()]
            if not selected:
                message = f"none of the {len(offering)} nodes that offer {resource} has the labels of its nodeSelector"
                return Reason("SelectorMismatch", message, "correct the nodeSelector")
            # With several resources, the nodes that suit all of them may be any.
            trials = _trials(details.pod, selected, annotations, MOST_NODES if len(resources) == 1 else len(selected))
            good = [trial for trial in trials if not trial.verdict.obstacle]
            if not good:
                return _miss(trials, annotations)
            if over := self._over_quota(details.pod, good[0].register, annotations):
                return over
            names = {trial.report.node.name: trial.report for trial in good}
            fitting_nodes = {name: names[name] for name in names if fitting_nodes is None or name in fitting_nodes}
        return _fits(list((fitting_nodes or {}).values()), resources)

    def _over_quota(self, pod: Pod, register: Register, annotations: Mapping[str, str]) -> Reason | None:
        family = register.family
        if not register.scheme.keys.placing.enforces_quota or not self._quotas:
            return None
        used: Counter[str | None] = Counter()
        for use in (use for _, other in self._by_resource[family.resource] for use in other.uses.values()):
            for holder in (holder for holder in use.holders if holder.pod.startswith(f"{pod.namespace}/")):
                used.update({family.memory_resource: holder.memory, family.core_resource: holder.cores})
        smallest = min(register.uses.values(), key=lambda use: use.device.memory)
        requests = [request for request in _requests(pod, register, annotations) if request.lasts]
        for name, asked, factor in (
            (
                family.memory_resource,
                sum(request.devices * request.memory_on(smallest) for request in requests),
                family.memory_factor,
            ),
            (family.core_resource, sum(request.devices * request.cores for request in requests), 1),
        ):
            limit = self._quotas.get((pod.namespace, name or ""))
            if limit is not None and used[name] + asked > limit * factor:
                message = f"it needs {asked} of {name}, and its namespace holds {used[name]} of {limit * factor}"
                return Reason("QuotaExceeded", message, "raise the ResourceQuota, or end another pod of the namespace")
        return None


def _requests(pod: Pod, register: Register, annotations: Mapping[str, str]) -> list[Request]:
    return [
        fitting.request_of(register, container.limits, annotations)._replace(lasts=container.role is not Role.INIT)
        for container in pod.containers
        if fitting.asks_for(register.family, container.limits)
    ] or [Request(1)]


def _stale_lock(report: NodeReport) -> Finding | None:
    return next((finding for finding in report.findings if finding.code == "StaleLock"), None)


def _trials(
    pod: Pod, offering: Sequence[tuple[NodeReport, Register]], annotations: Mapping[str, str], enough: int
) -> list[_NodeFit]:
    """Tries the pod on each node in turn, until `enough` of them would take it."""
    trials = []
    requests: list[Request] = []
    read_for = None
    for report, register in offering:
        if register.by_core or register.family is not read_for:  # only a request for cores depends on the node
            requests = _requests(pod, register, annotations)
            read_for = register.family
        verdict = fitting.fit(report.node, register, requests, annotations)
        trials.append(_NodeFit(verdict, requests, report, register))
        if not verdict.obstacle and not _stale_lock(report) and not (enough := enough - 1):
            break
    return trials


def _fits(reports: Sequence[NodeReport], resources: Sequence[str]) -> Reason:
    if not reports:
        return Reason("NoSuchResource", f"no node has room for {' and '.join(resources)} together", "ask for one kind")
    names = [report.node.name for report in reports]
    locks = list(map(_stale_lock, reports))
    if locks[0] and all(locks):
        return Reason(
            "StuckLock",
            f"it fits on {_names(names)}, but {locks[0].message}",
            locks[0].remedy,
            tuple(names[:MOST_NODES]),
        )
    remedy = "look at its CPU, memory, taints and affinity, and check that its scheduler runs"
    where = _names(names) if len(names) < MOST_NODES else f"{', '.join(names[:3])} and many more"
    return Reason(FITS, f"its devices would fit on {where}", remedy, tuple(names[:MOST_NODES]))


def _all_devices_miss(obstacle: Obstacle, use: Use, node: str, holders: str) -> Reason:
    """Explains the one device that keeps a request with `allocationMode: All` off a node."""
    needs = f"it has allocationMode: All, so it also needs device {use.device.index} of {node}, which is"
    otherwise = "or ask for a count"
    if obstacle is Obstacle.FAULTY:
        message = ": ".join(filter(None, [f"{needs} unhealthy", use.fault]))
        return Reason("DeviceFaulty", message, f"mend the device, {otherwise}")
    if obstacle is Obstacle.CORDONED:
        remedy = f"kubectl hami uncordon {node} {use.device.id}, {otherwise}"
        return Reason("DeviceCordoned", f"{needs} cordoned", remedy)
    return Reason("SharesFull", f"{needs} held by {holders}", f"wait for that pod to end, {otherwise}")


def _miss(trials: Sequence[_NodeFit], annotations: Mapping[str, str]) -> Reason:
    """Explains the nearest miss among the nodes."""

    def distance(trial: _NodeFit) -> tuple[int, int]:
        use = trial.verdict.use
        return trial.verdict.obstacle, use.memory - use.device.memory if use else -len(trial.register.uses)

    (obstacle, request, use), requests, report, register = min(trials, key=distance)
    node = report.node.name
    if use is None:
        message = f"it asks for {request.devices} devices, and the largest node, {node}, has {len(register.uses)}"
        return Reason("TooManyDevices", message, "ask for fewer: each share of a container lies on a device of its own")
    device = use.device
    unit = register.memory_unit
    asked = f"{request.memory_on(use) * unit} MiB" + (
        f" on each of {request.devices} devices" if request.devices > 1 else ""
    )
    where = f"device {device.index} of {node}"
    holders = (
        _names(holder.pod for holder in sorted(use.holders, key=lambda holder: -holder.memory)) or "its own containers"
    )
    wait = "or wait for one of those pods to end"
    if request.all_devices:
        return _all_devices_miss(obstacle, use, node, holders)
    match obstacle:
        case Obstacle.SELECTOR:
            given = ", ".join(f"{key}: {printable(value, 80)}" for key, value in annotations.items())
            types = _names(other.device.type for trial in trials for other in trial.register.uses.values())
            message = f"no node has {request.devices} of {register.family.resource} that match {given}"
            return Reason("SelectorMismatch", message, f"correct that annotation; the nodes have {types}")
        case Obstacle.TOO_LARGE:
            largest = max(
                other.device.memory * tried.register.memory_unit
                for tried in trials
                for other in tried.register.uses.values()
            )
            message = f"it asks for {asked}, and the largest device has {largest} MiB"
            return Reason("LargerThanAnyDevice", message, "ask for less, or for several devices; the amount is in MiB")
        case Obstacle.MEMORY:
            free = sum(
                max(0, other.device.memory - other.memory) * tried.register.memory_unit
                for tried in trials
                for other in tried.register.uses.values()
                if other.device.healthy and not other.cordoned
            )
            piece = max(0, device.memory - use.memory) * unit
            message = (
                f"it asks for {asked}; {free} MiB are free in all, but the largest piece that it could use is "
                f"{piece} MiB on {where}, where the rest is held by {holders}"
            )
            needed = sum(part.memory_on(use) * part.devices for part in requests if part.lasts or part is request)
            is_enough = free >= needed * unit and not any(part.all_devices for part in requests)
            cause = "MemoryFragmented" if is_enough else "MemoryFull"
            return Reason(cause, message, f"ask for {piece} MiB or less, {wait}" if piece else wait.removeprefix("or "))
        case Obstacle.CORES:
            left = max(0, fitting.free_cores(register, use))
            message = f"it asks for {request.cores} cores, and {where} has {left} free; it is held by {holders}"
            note = "" if register.uses_dra else " (100 needs a device to itself)"
            return Reason("CoresFull", message, f"ask for fewer{note}, {wait}")
        case Obstacle.SHARES:
            message = f"{where} has room, but all its {device.count} shares are held by {holders}"
            return Reason("SharesFull", message, f"raise the node's {register.family.shares_setting}, {wait}")
        case Obstacle.FAULTY:
            message = ": ".join(filter(None, [f"it would need {where}, which is unhealthy", use.fault]))
            return Reason("DeviceFaulty", message, f"mend the device; see `kubectl describe node {node}`")
        case Obstacle.CORDONED:
            remedy = f"kubectl hami uncordon {node} {device.id}"
            return Reason("DeviceCordoned", f"it would need {where}, which is cordoned", remedy)
    message = f"{node} has {request.devices} free devices, but not as a set that one container can use together"
    return Reason("NoLinkedSet", message, "ask for another number, or wait for a neighbouring device to become free")
