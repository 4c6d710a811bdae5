"""Why a pod that has a node failed there, cannot start, or runs on a faulty device."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import claimed
from hami_plugin.diagnostics.reasons import Reason, names
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.model.faults import Remedy
from hami_plugin.model.pods import Pod
from hami_plugin.text import printable

_REFUSAL = "hami-plugin refuses"
_CREATE_AGAIN = "delete the pod and create it again, because the kubelet never retries a pod that it has rejected"
_CHECK_PLUGIN = "check that the node's device plugin runs and is ready"
_NO_DEVICES = re.compile(r"cannot allocate (?:unhealthy devices|unregistered device) ([\w./-]+)")
_TOO_FEW = re.compile(r"devices unavailable for ([\w./-]+)\. Requested: (\d+), Available: (\d+)")
_NO_ANSWER = re.compile(r"code = (?:Unavailable|Canceled|DeadlineExceeded)|has been stopped|unknown Device Plugin")
_PLUGIN_ERROR = re.compile(r"rpc error: code = \w+ desc = (.*?)(?:, which is unexpected)?$", re.DOTALL)
_RUNTIME_ERROR = re.compile(r"CDI device|error running (?:prestart |createRuntime |createContainer )?hook")


class _Cause(NamedTuple):
    """What lies behind a rejection by the kubelet, and what prevents the next one."""

    message: str
    remedy: str
    not_checked: tuple[str, ...] = ()


class _Fault(NamedTuple):
    """One of a pod's devices that is out of service."""

    description: str
    clears_itself: bool = False  # as when the daemon cannot read its health, which need not disturb a running pod


def refusal_in(said: str) -> str:
    """Returns the daemon's refusal within the kubelet's message, or empty text if it has none."""
    return "".join(said.partition(_REFUSAL)[1:]).removesuffix(", which is unexpected")


class PlacedPods:
    """Explains pods that have a node."""

    def __init__(self, reports: Sequence[NodeReport], objects: Objects) -> None:
        self._reports = {report.node.name: report for report in reports}
        self._objects = objects
        self._drivers = {name: profile.name for name, profile in claimed.by_class().items()}

    def explain(self, details: PodDetails, asks_for_devices: bool) -> Reason | None:
        """Returns what is wrong with the pod's devices, or None if nothing is known to be."""
        pod = details.pod
        if refusal := refusal_in(details.message):
            return Reason("Refused", refusal, f"correct that, then {_CREATE_AGAIN}")
        is_out_of_devices = details.reason.startswith("OutOf") and "/" in details.reason
        if details.reason == "UnexpectedAdmissionError" or is_out_of_devices:
            return self._rejected(details, self._behind(details))
        if not asks_for_devices:
            return None
        if details.reason == "TopologyAffinityError":
            message = "its Topology Manager found no NUMA node with all of the pod's CPUs and devices"
            return self._rejected(details, _Cause(message, "ask for less, or relax the kubelet's topology policy"))
        if pod.awaits_claims and not pod.finished and pod.uid in self._objects.unprepared:
            return _not_prepared(pod, self._objects.unprepared[pod.uid][1])
        if faults := list(self._faults_of(pod)):
            return _on_faulty_device(pod, faults)
        if _RUNTIME_ERROR.search(details.start_error):
            message = f"the runtime of {pod.node} cannot give it its devices: {printable(details.start_error, 600)}"
            return Reason("RuntimeFailed", message, "run `hami-plugin doctor` in the daemon's pod on that node")
        return None

    @staticmethod
    def _rejected(details: PodDetails, cause: _Cause) -> Reason:
        said = f'the kubelet says: "{printable(details.message, 600)}"'
        message = f"the kubelet of {details.pod.node} rejected it, because {cause.message}; {said}"
        return Reason(
            "KubeletRejected", message, f"{cause.remedy}; then {_CREATE_AGAIN}", not_checked=cause.not_checked
        )

    def _behind(self, details: PodDetails) -> _Cause:
        """Reads the kubelet's message together with the node's present state."""
        report = self._reports.get(details.pod.node)
        if _NO_ANSWER.search(details.message):
            message = "the device plugin did not answer, as while it is stopped or restarts"
            return _Cause(message, _CHECK_PLUGIN)
        if report and (bypassed := _bypassed_scheduler(report, details)):
            return bypassed
        if match := _PLUGIN_ERROR.search(details.message):
            message = f"the device plugin returned the error: {printable(match[1], 300)}"
            return _Cause(message, "read the log of the node's device plugin")
        if match := _NO_DEVICES.search(details.message):
            return _none_usable(report, match[1])
        if match := _TOO_FEW.search(details.message):
            return _too_few(report, match[1], f"it asked for {match[2]} of {match[1]}, and {match[3]} were free")
        if details.reason.startswith("OutOf"):
            resource = details.reason.removeprefix("OutOf")
            if report and not report.node.allocatable.get(resource):
                return _none_usable(report, resource)
            return _too_few(report, resource, f"too little of {printable(resource, 120)} was free")
        return _Cause("it could not allocate its resources", _CHECK_PLUGIN, ("the cause behind the kubelet's message",))

    def _faults_of(self, pod: Pod) -> Iterator[_Fault]:
        """Describes each of the pod's devices that is faulty or gone."""
        report = self._reports.get(pod.node)
        if not report or pod.phase == "Succeeded":
            return
        claims = (self._objects.claims.get(pod.claim_key(use)) for use in pod.claims)
        results = [result for claim in claims if claim for result in claim.results if not result.admin_access]
        allocated = {(result.driver, result.device) for result in results}
        for summary in report.described.values():
            if summary.fault and (self._drivers.get(summary.resource), summary.published_as) in allocated:
                yield _fault(report, summary.id, summary.index)
        for register in (register for register in report.registers if not register.uses_dra):
            # A pod that has ended is charged to no device, but its annotation still names them.
            assigned = pod.annotations.get(register.annotation(register.scheme.keys.allocated), "")
            ids = re.split(r"[,:;\[]", assigned) if pod.finished else ()
            for use in (use for use in register.uses.values() if not use.device.healthy):
                if use.device.id in ids or any(holder.pod == pod.key for holder in use.holders):
                    yield _fault(report, use.device.id, use.device.index)
        for finding in report.findings:
            if finding.code == "DeviceGone" and finding.message.startswith(f"{pod.key} "):
                yield _Fault(f"device is gone: {finding.message}")


def _fault(report: NodeReport, device_id: str, index: int) -> _Fault:
    unhealthy = f"device {index} of {report.node.name} ({device_id}) is unhealthy"
    if not (summary := report.described.get(device_id)) or not summary.fault:
        return _Fault(unhealthy)
    return _Fault(f"{unhealthy}: {summary.fault}", clears_itself=summary.remedy == Remedy.NONE.value)


def _on_faulty_device(pod: Pod, faults: Sequence[_Fault]) -> Reason:
    state = {"Running": "runs", "Failed": "has failed"}.get(pod.phase, "has not started")
    remedy = f"delete the pod so that its replacement gets a sound device; `kubectl describe node {pod.node}` has more"
    unknown = ("whether the fault began before the pod failed",) if pod.finished else ()
    if not pod.finished and all(fault.clears_itself for fault in faults):
        remedy = f"the device returns by itself once the cause has gone; `kubectl describe node {pod.node}` has more"
        unknown = ("whether the fault disturbs the pod",)
    message = f"it {state}, and its {names((fault.description for fault in faults), 2)}"
    return Reason("DeviceFaulty", message, remedy, not_checked=unknown)


def _not_prepared(pod: Pod, said: str) -> Reason:
    if refusal := refusal_in(said):
        return Reason("Refused", refusal, "correct that; the kubelet asks again every minute or two")
    remedy = "check that the node's daemon runs and is ready; the pod then starts by itself"
    return Reason("NotPrepared", f"the kubelet of {pod.node} cannot prepare its claims: {said}", remedy)


def _bypassed_scheduler(report: NodeReport, details: PodDetails) -> _Cause | None:
    """Explains a pod that came to a node of shared devices without a scheduler's assignment."""
    pod = details.pod
    asked = [register for register in report.registers if any(map(pod.requesting, register.resources))]
    keys = [register.annotation(register.scheme.keys.allocated) for register in asked]
    if not asked or not all(keys) or any(key in pod.annotations for key in keys):
        return None
    message = "no scheduler assigned it a device, as when a pod sets nodeName or is placed by the default scheduler"
    scheduler = asked[0].scheme.scheduler
    return _Cause(message, f"remove spec.nodeName, and check that such pods are given to the {scheduler} scheduler")


def _faults(report: NodeReport | None, resource: str) -> tuple[list[str], int]:
    """Returns the faults of the node's devices of one resource, and the number of those devices."""
    registers = [register for register in (report.registers if report else ()) if resource in register.resources]
    uses = [use for register in registers for use in register.uses.values()]
    faulty = [use for use in uses if not use.device.healthy]
    return [f"device {use.device.index}: {use.fault or 'unhealthy'}" for use in faulty], len(uses)


def _none_usable(report: NodeReport | None, resource: str) -> _Cause:
    lacked = f"it had no healthy {printable(resource, 120)}"
    if not report:
        return _Cause(lacked, _CHECK_PLUGIN, ("the node, whose plugin may have been down or whose devices faulty",))
    faults, total = _faults(report, resource)
    if faults and len(faults) == total:
        remedy = f"repair the devices; `kubectl describe node {report.node.name}` says how"
        return _Cause(f"{lacked}, and all those devices are still unhealthy ({names(faults, 2)})", remedy)
    if not report.node.allocatable.get(resource):
        return _Cause(f"{lacked}, and no device plugin offers it there now either", _CHECK_PLUGIN)
    message = (
        f"{lacked}. It has some now, so most likely the kubelet admitted the pod before the device plugin had "
        "registered, as after a reboot"
    )
    return _Cause(message, "drain a node before you reboot it", ("the state of the node at that time",))


def _too_few(report: NodeReport | None, resource: str, shortage: str) -> _Cause:
    unknown = ("which pods held those devices at that time",)
    if faults := _faults(report, resource)[0]:
        message = f"{shortage}; some of the node's devices are unhealthy ({names(faults, 2)})"
        return _Cause(message, "repair those devices", unknown)
    message = f"{shortage}, as when a pod sets nodeName, or another scheduler has placed a pod there at the same time"
    return _Cause(message, "let one scheduler place all the device pods of a node", unknown)
