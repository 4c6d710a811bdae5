"""Why a device pod is Pending or has failed."""

from collections.abc import Sequence

from hami_plugin.diagnostics import claimed, fitting
from hami_plugin.diagnostics.reasons import FITS, OTHER, Reason
from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.diagnostics.schemes import Scheme
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.diagnostics.waiting import WaitingPods
from hami_plugin.model.claims import DeviceRequest
from hami_plugin.model.pods import Pod
from hami_plugin.text import printable
from hami_plugin.vendors.registry import VENDORS

__all__ = ["OTHER", "Explainer", "Reason", "refusal_in"]

_REFUSAL = "hami-plugin refuses"


def refusal_in(said: str) -> str:
    """Returns the daemon's refusal within the kubelet's message, or empty text if it has none."""
    return "".join(said.partition(_REFUSAL)[1:]).removesuffix(", which is unexpected")


class Explainer:
    """Explains one pod at a time, by passing it to the part that knows its state."""

    def __init__(self, reports: Sequence[NodeReport], schemes: Sequence[Scheme], objects: Objects) -> None:
        self._claims = objects.claims
        self._unprepared = objects.unprepared
        self._class_selectors = objects.classes
        self._classes = claimed.by_class()
        self._by_resource: dict[str, list[tuple[NodeReport, Register]]] = {}
        for report in reports:
            for register in report.registers:
                self._by_resource.setdefault(register.family.resource, []).append((report, register))
        # Where no node offers ours, a class such as gpu.nvidia.com is served by the driver that it is named after.
        served = [driver for driver in self._classes.values() if driver.device_class in self._by_resource]
        self._classes |= {alias: driver for driver in served for alias in driver.aliases}
        offered = [pairs[0][1].family for pairs in self._by_resource.values()]
        self._families = {
            family.resource: family
            for family in (*(known for scheme in schemes for known in scheme.families), *offered)
        }
        self._prefixes = tuple(prefix for vendor in VENDORS.values() for prefix in vendor.resource_prefixes)
        self._waiting = WaitingPods(reports, schemes, objects)

    def resources_of(self, pod: Pod) -> list[str]:
        """Returns the device resources that a pod asks for, by the names that count shares, or by class."""
        if pod.claims and (requests := claimed.requests_of(pod, self._claims, self._classes)):
            return sorted({self._classes[request.device_class].device_class for request in requests})
        known = {
            name
            for name, family in self._families.items()
            if any(fitting.asks_for(family, entry.limits) for entry in pod.containers)
        }
        asked = (name for container in pod.containers for name, limit in container.limits.items() if limit)
        return sorted(known) or sorted({name for name in asked if name.startswith(self._prefixes)})[:1]

    def explain(self, details: PodDetails) -> Reason:
        pod = details.pod
        if reason_in_spec := self._waiting.memory_in_bytes(pod):
            return reason_in_spec
        if reason := refusal_in(details.message):
            return Reason("Refused", reason, "mend that, then delete the pod: the kubelet never tries it again")
        if details.reason == "UnexpectedAdmissionError":
            remedy = "delete the pod; if it happens again, check that the node's plugin runs and is ready"
            return Reason("KubeletRejected", f"the kubelet of {pod.node} rejected it: {details.message}", remedy)
        resources = self.resources_of(pod)
        if resources and pod.awaits_claims and pod.uid in self._unprepared:
            return _not_prepared(pod, self._unprepared[pod.uid][1])
        if pod.node or not resources:
            where = f"it is {pod.phase} on {pod.node}" if pod.node else "it asks for no device"
            return Reason(
                OTHER,
                ": ".join(filter(None, [where, details.message])),
                f"kubectl describe pod -n {pod.namespace} {pod.name}",
            )
        if requests := claimed.requests_of(pod, self._claims, self._classes):
            if unusable := self._unusable_class(requests):
                return unusable
            pod = claimed.as_limits(pod, requests, self._classes)
            details = details._replace(pod=pod)
        answer = self._waiting.explain(details, resources)
        selectors = [selector for request in requests for selector in request.selectors]
        if answer.cause == FITS and selectors:
            remedy = f"check its selector, which is not evaluated here: {printable(selectors[0], 200)}"
            if any(request.all_devices for request in requests):
                remedy += "; under allocationMode: All, one selected device that is out of service rules out a node"
            return answer._replace(remedy=remedy)
        return answer

    def _unusable_class(self, requests: Sequence[DeviceRequest]) -> Reason | None:
        """Explains a DeviceClass that is missing, or that selects only another driver's devices."""
        if self._class_selectors is None:
            return None
        install = "upgrade the chart's release, or apply examples/dra/classes.yaml"
        for name in (request.device_class for request in requests):
            if name not in self._class_selectors:
                return Reason("NoSuchResource", f"the cluster has no DeviceClass {name}", install)
            driver = self._classes[name].name
            selectors = " ".join(self._class_selectors[name])
            if "device.driver ==" in selectors and driver not in selectors:
                message = f"the DeviceClass {name} does not select {driver}; other drivers' devices were not checked"
                return Reason("SelectorMismatch", message, f"if its driver has left, delete the class, and {install}")
        return None


def _not_prepared(pod: Pod, said: str) -> Reason:
    if reason := refusal_in(said):
        return Reason("Refused", reason, "mend that; the kubelet asks again every minute or two")
    remedy = "check that the node's daemon runs and is ready; the pod then starts by itself"
    return Reason("NotPrepared", f"the kubelet of {pod.node} cannot prepare its claims: {said}", remedy)
