"""What a pod asks for through DRA, and which of the objects that it names do not exist."""

import fnmatch
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import claimed
from hami_plugin.diagnostics.dra.devices import Inventory
from hami_plugin.diagnostics.dra.selection import Selection
from hami_plugin.diagnostics.dra.specs import ClaimSpec, Request
from hami_plugin.diagnostics.reasons import NOT_CHECKED, Reason, names
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.sources import Objects, PodDetails
from hami_plugin.model.pods import Pod
from hami_plugin.text import printable

INSTALL_CLASSES = "upgrade the chart's release, or apply examples/dra/classes.yaml"
_NO_CLASS = re.compile(r"device class (\S+) does not exist")  # in the scheduler's message


class Demand(NamedTuple):
    """All that the scheduler must allocate for one pod. Pods that ask for the same have equal values."""

    claims: tuple[ClaimSpec, ...] = ()  # those that are not allocated yet
    limits: tuple[tuple[str, Request], ...] = ()  # for each container's limit on a DeviceClass's extended resource
    nodes: frozenset[str] | None = None  # where its allocated claims are; None if it has none
    complete: bool = True  # every claim that the pod names was read

    @property
    def requests(self) -> list[Request]:
        named = (request for claim in self.claims for alternatives in claim.requests for request in alternatives)
        return [*named, *(request for _, request in self.limits)]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(request.device_class for request in self.requests))

    def without_amounts(self) -> "Demand":
        return self._replace(claims=tuple(claim.without_amounts() for claim in self.claims))


class Demands:
    """Reads pods' demands against the cluster's claims, classes and slices."""

    def __init__(self, reports: Sequence[NodeReport], objects: Objects) -> None:
        self._objects = objects
        own = claimed.by_class()
        described = {
            report.node.name: {
                (own[summary.resource].name, summary.published_as): summary
                for summary in report.described.values()
                if summary.published_as and summary.resource in own
            }
            for report in reports
        }
        described = {node: devices for node, devices in described.items() if devices}
        self.drivers = {driver for devices in described.values() for driver, _ in devices}  # those that we serve here
        # Where no node offers ours, a class that is named after another driver is that driver's.
        served = [profile for profile in own.values() if profile.name in self.drivers]
        self.profiles = own | {alias: profile for profile in served for alias in profile.aliases}
        self._ours = {profile.name for profile in own.values()}
        self.inventory = Inventory(objects.slices or (), objects.claims, described)
        self._has_classes = "DeviceClass" in objects.kinds_read
        self.selection = Selection(self.inventory, objects.classes if self._has_classes else None, self.profiles)
        self._extended = {entry.extended_resource: name for name, entry in sorted(objects.classes.items())}
        self._is_another_drivers = functools.cache(self._selects_only_others)

    def of(self, details: PodDetails) -> Demand | None:
        """Returns what a waiting pod asks for, or None if it uses no claim, or only those of other drivers."""
        pod = details.pod
        keys = list(dict.fromkeys(f"{pod.namespace}/{entry.claim}" for entry in details.claims))
        known = [self._objects.claims[key] for key in keys if key in self._objects.claims]
        pools = [{result.pool for result in claim.results if result.driver in self._ours} for claim in known]
        tied = [frozenset(pool) for pool in pools if pool]  # each of our pools is named after its node
        demand = Demand(
            claims=tuple(self._objects.unallocated[key] for key in keys if key in self._objects.unallocated),
            limits=tuple(
                (name, Request(name=name, device_class=self._extended[name], devices=amount))
                for container in pod.containers
                for name, amount in container.limits.items()
                if amount and name in self._extended
            ),
            nodes=frozenset.intersection(*tied) if tied else None,
            complete=len(known) == len(keys),
        )
        is_unknown = not demand.complete or (self._objects.partial and keys)
        is_ours = tied or is_unknown or not all(map(self._is_another_drivers, demand.classes))
        return demand if is_ours else None

    def _selects_only_others(self, name: str) -> bool:
        """Tells whether a class is for devices that are none of our business, such as network cards."""
        if name in self.profiles or (self._has_classes and name not in self._objects.classes):
            return False
        if not self._has_classes or not self.drivers:
            return True
        found = [self.selection.of_class(node, name) for node in ("", *self.inventory.nodes())]
        drivers = {device.driver for selected in found for device in selected.devices}
        return bool(drivers) and drivers.isdisjoint(self.drivers)

    def may_hold_our_devices(self, pod: Pod) -> bool:
        """Tells whether a placed pod has a claim on a device of ours, or one that was not read."""
        claims = (self._objects.claims.get(pod.claim_key(use)) for use in pod.claims)
        return any(not claim or any(result.driver in self._ours for result in claim.results) for claim in claims)

    def missing(self, details: PodDetails, demand: Demand) -> Reason | None:
        """Explains a claim, a template or a class that the pod needs and that does not exist."""
        objects = self._objects
        namespace = details.pod.namespace
        for claim, template in details.claims:
            if claim and "ResourceClaim" in objects.kinds_read and f"{namespace}/{claim}" not in objects.claims:
                remedy = "delete the pod, to have a new claim made" if template else "create it, or correct the name"
                return Reason("NoSuchClaim", f"the namespace {namespace} has no ResourceClaim {claim}", remedy)
            if not claim:
                return self._not_made(details.pod, template)
        absent = [name for name in demand.classes if self._has_classes and name not in objects.classes]
        if not self._has_classes:
            absent = _NO_CLASS.findall(details.message)
        if not absent:
            return None
        known = f"; the cluster has {names(objects.classes, 8)}" if objects.classes else ""
        remedy = INSTALL_CLASSES if absent[0] in self.profiles else f"create it, or correct the claim{known}"
        return Reason("NoSuchResource", f"the DeviceClass {printable(absent[0], 253)} does not exist", remedy)

    def _not_made(self, pod: Pod, template: str) -> Reason:
        """Explains a claim that has not been made from its template."""
        objects = self._objects
        has_templates = "ResourceClaimTemplate" in objects.kinds_read
        said = objects.not_created.get(pod.uid, ("", ""))[1]
        if f"{pod.namespace}/{template}" not in objects.templates and (has_templates or "not found" in said):
            message = f"the namespace {pod.namespace} has no ResourceClaimTemplate {template}"
            return Reason("NoSuchClaim", message, "create it, or correct the name; the pod then starts by itself")
        message = f"no ResourceClaim has been made from its template {template}"
        if "exceeded quota" in said:
            remedy = "raise the ResourceQuota, or end another pod of the namespace"
            return Reason("QuotaExceeded", f"{message}: {printable(said, 400)}", remedy)
        remedy = f"see the pod's Events in `kubectl describe pod -n {pod.namespace} {pod.name}`"
        if said:
            return Reason("NoSuchClaim", f"{message}: {printable(said, 400)}", remedy)
        unknown = () if has_templates else ("whether that template exists",)
        return Reason("NoSuchClaim", message, f"{remedy}, and check that kube-controller-manager runs", (), unknown)

    def unread(self, demand: Demand) -> tuple[str, ...]:
        """Names the objects that were not read, and without which the demand cannot be judged."""
        unknown = [name for name in demand.classes if not self._has_classes and name not in self.profiles]
        lacks_slices = self._objects.slices is None and (
            self.drivers or not set(demand.classes) <= self.profiles.keys()
        )
        return (
            *(() if demand.complete else ["its ResourceClaims, which were not read"]),
            *(["the ResourceSlices, which were not read"] if lacks_slices and demand.requests else ()),
            *(f"the DeviceClass {name}, which was not read" for name in unknown),
        )

    def served_by_claims(self, pod: Pod) -> Reason | None:
        """Corrects the answer that no node offers a resource, where nodes publish those devices through DRA."""
        asked = [name for container in pod.containers for name in container.limits]
        for profile in self.profiles.values():
            matching = [name for pattern in profile.plugin_resources for name in fnmatch.filter(asked, pattern)]
            if not matching or profile.name not in self.drivers or matching[0] in self._extended:
                continue
            message = f"no device plugin offers {matching[0]}, and nodes publish such devices through DRA"
            remedy = f"ask with a ResourceClaim for the class {profile.device_class}"
            if not self._has_classes:
                unknown = ("the DeviceClasses, which were not read, and of which one may serve that resource",)
                return Reason(NOT_CHECKED, message, f"{remedy}, or read the scheduler's message", not_checked=unknown)
            remedy += ", or turn on the feature gate DRAExtendedResource and set a class's extendedResourceName"
            return Reason("NoSuchResource", f"{message}, but no DeviceClass serves that resource", remedy)
        return None
