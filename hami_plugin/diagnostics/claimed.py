"""Shows a node under DRA as a register: its devices, with the claims that use them."""

import functools
from collections.abc import Iterable, Sequence

from hami_plugin.diagnostics import report, schemes
from hami_plugin.diagnostics.report import Holder, NodeReport, Register, Use
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.model.claims import ResourceClaim, ResourceSlice, Result
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.devices import MIB, Slice
from hami_plugin.model.pods import Json, Pod
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers.registers import Registered
from hami_plugin.vendors.dra import CORES, MEMORY, DraProfile
from hami_plugin.vendors.registry import VENDORS, dra_profiles

_READ_ALL = "allow listing them, or save `kubectl get nodes,pods,resourceclaims,resourceslices -A -o json`"


def by_class() -> dict[str, DraProfile]:
    return {driver.device_class: driver for vendor in VENDORS for driver in dra_profiles(vendor)}


def _limit_name(device_class: str, capacity: str) -> str:
    return f"{device_class}/{capacity}"


@functools.cache
def _family(driver: DraProfile, memory: int, sizes: tuple[int, ...], has_cores: bool) -> Family:
    """Returns a DeviceClass as a family, whose requests are limits on resources named after the class."""
    name = driver.device_class
    if driver.by_core:
        return Family(name, name, whole_resource=_limit_name(name, "devices"))
    return Family(
        name,
        name,
        _limit_name(name, MEMORY),
        _limit_name(name, CORES) if has_cores else None,
        memory_mib=memory if sizes else None,
        slices=tuple(Slice(size, "") for size in sizes),
    )


class Bookings:
    """The claims and the slices of a whole cluster, by node."""

    def __init__(self, objects: Objects) -> None:
        self._claims = objects.claims
        self._drivers = by_class()
        self._results: dict[tuple[str, str, str], list[tuple[ResourceClaim, Result]]] = {}
        for claim in objects.claims.values():
            for result in (result for result in claim.results if not result.admin_access):
                self._results.setdefault((result.pool, result.driver, result.device), []).append((claim, result))
        self._slices_read = objects.slices is not None
        self._slices: dict[tuple[str, str], list[ResourceSlice]] = {}
        for listing in objects.slices or ():
            if listing.spec.get("devices"):
                self._slices.setdefault((listing.node, listing.driver), []).append(listing)

    def add_to(self, built: NodeReport, pods: Iterable[Pod]) -> None:
        classes: dict[str, list[DeviceSummary]] = {}
        for summary in built.described.values():
            if summary.published_as and summary.resource in self._drivers:
                classes.setdefault(summary.resource, []).append(summary)
        for name, devices in classes.items():
            driver = self._drivers[name]
            any_open = any(not (summary.fault or summary.cordoned) for summary in devices)
            if self._slices_read and any_open and (built.node.name, driver.name) not in self._slices:
                message = f"no ResourceSlice of {driver.name} lists its devices, so no claim can get them"
                built.fault("SlicesMissing", message, "check that the node's daemon runs and is ready")
            else:
                built.registers.append(self._register(built.node.name, driver, devices))
        named = (pod.claim_key(use) for pod in pods if not pod.finished for use in pod.claims)
        if classes and (missing := [key for key in named if key not in self._claims]):
            built.warn("ClaimsUnread", f"claims such as {missing[0]} were not read, so they are not counted", _READ_ALL)

    def _register(self, node: str, driver: DraProfile, devices: Sequence[DeviceSummary]) -> Register:
        first = max(devices, key=lambda summary: bool(summary.sizes))  # a chip that is offered whole has no templates
        family = _family(driver, first.memory, first.sizes, bool(first.cores))
        register = Register(driver.name, schemes.claimed(driver.vendor), family, {})
        attributes: dict[str, Json] = {}
        for listing in self._slices.get((node, driver.name), ()):
            attributes |= listing.attributes_by_device()
        for summary in devices:
            custom = attributes.get(summary.published_as, {})
            count = summary.cores if driver.by_core else summary.count
            device = Registered(
                summary.id,
                count,
                summary.memory,
                summary.cores,
                summary.model,
                not summary.fault,
                summary.index,
                custom=custom,
            )
            use = register.uses[summary.id] = Use(
                device,
                fault=summary.fault,
                cordoned=summary.cordoned,
                exclusive=summary.count == 1,
                withdrawn=self._slices_read and summary.published_as not in attributes,
            )
            for claim, result in self._results.get((node, driver.name, summary.published_as), ()):
                use.holders.append(_holder(driver, use, claim, result))
                report.count(register, use, use.holders[-1:], [])
        return register


def _holder(driver: DraProfile, use: Use, claim: ResourceClaim, result: Result) -> Holder:
    """Returns what a claim takes of a device. It counts once, however many pods use it."""
    device = use.device
    name = f"{claim.namespace}/{min(claim.pods.values(), default=claim.name)}"
    if driver.by_core:
        cores = min(result.consumed.get(CORES, device.cores), device.cores)
        return Holder(name, None, 0, (1 << cores) - 1 << use.cores.bit_count())
    memory = result.consumed.get(MEMORY, device.memory * MIB) // MIB
    return Holder(name, None, memory, result.consumed.get(CORES, min(100, device.cores)))
