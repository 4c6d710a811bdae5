"""Puts into words why a request finds no devices on any node."""

from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.dra.allocator import MOST_DEVICES, Booking, Obstacle, Verdict, judge, needed_by_all
from hami_plugin.diagnostics.dra.devices import Device
from hami_plugin.diagnostics.dra.specs import Constraint, Request
from hami_plugin.diagnostics.reasons import Reason, names
from hami_plugin.model.devices import MIB
from hami_plugin.text import excerpt, printable
from hami_plugin.vendors.dra import MEMORY

_WAIT = "wait for a pod that holds it to end"


class Miss(NamedTuple):
    """The request at which the search on one node got stuck, and the best device that it would still have needed."""

    node: str
    request: Request
    obstacle: Obstacle
    verdict: Verdict | None
    devices: Sequence[Device]  # those that the request selects
    bookings: Sequence[Booking]  # of the pod's earlier requests

    @property
    def distance(self) -> tuple[int, int, int]:
        return -len(self.bookings), self.obstacle, -self.verdict.free if self.verdict else -len(self.devices)


def miss_on(node: str, request: Request, selected: Sequence[Device], bookings: Sequence[Booking]) -> Miss:
    """Finds what keeps one request off a node."""
    devices = [device for device in selected if not device.is_padding]
    needed = [] if request.devices else needed_by_all(request, selected)
    verdicts = [judge(device, request, bookings) for device in needed or devices]
    verdicts.sort(key=lambda verdict: (verdict.obstacle, -verdict.free))
    count = request.devices or len(needed) or 1
    if not verdicts:
        return Miss(node, request, Obstacle.SELECTOR, None, devices, bookings)
    if count > min(len(verdicts), MOST_DEVICES) and verdicts[0].obstacle is not Obstacle.UNKNOWN_CAPACITY:
        return Miss(node, request, Obstacle.TOO_FEW_DEVICES, None, devices, bookings)
    verdict = verdicts[:count][-1]
    return Miss(node, request, verdict.obstacle or Obstacle.CONSTRAINT, verdict, devices, bookings)


def explain(miss: Miss, constraints: Sequence[Constraint], free_in_all: int) -> Reason:
    """Explains the nearest miss. `free_in_all` is the memory that its request could use on all nodes together."""
    request = miss.request
    if miss.obstacle is Obstacle.SELECTOR:
        selectors = " and ".join(map(excerpt, request.selectors[:3])) or "its request"
        message = f"no device of the class {request.device_class} matches {selectors}"
        return Reason("SelectorMismatch", message, "compare the selector with `kubectl get resourceslices -o yaml`")
    if not miss.verdict:
        most = min(len(miss.devices), MOST_DEVICES)
        message = f"it asks for {request.devices or 'all'} devices, and one claim can get at most {most} on {miss.node}"
        if request.selectors:
            message += f" that match {excerpt(request.selectors[0])}"
        return Reason("TooManyDevices", message, "ask for fewer devices")
    if miss.obstacle is Obstacle.CONSTRAINT:
        return _unmet_constraint(miss, constraints)
    if miss.obstacle <= Obstacle.FAULTY:
        return _out_of_service(miss, miss.verdict.device)
    if miss.obstacle >= Obstacle.TOO_LARGE:
        return _never_fits(miss, miss.verdict)
    return _taken(miss, miss.verdict, free_in_all)


def _amount(capacity: str, amount: int) -> str:
    return f"{-(-amount // MIB)} MiB" if capacity == MEMORY else f"{amount} {printable(capacity, 80)}"


def _where(miss: Miss, device: Device) -> str:
    return f"device {device.summary.index if device.summary else device.name} of {miss.node}"


def _would_need(miss: Miss, device: Device) -> str:
    verb = "it would need" if miss.request.devices else "it has allocationMode: All, so it also needs"
    return f"{verb} {_where(miss, device)}, which is"


def _unmet_constraint(miss: Miss, constraints: Sequence[Constraint]) -> Reason:
    rules = [rule for rule in constraints if rule.binds(miss.request)]
    if not rules:
        message = f"its requests together ask for more than the {MOST_DEVICES} devices that one claim can get"
        return Reason("TooManyDevices", message, "ask for fewer devices")
    for rule in rules:
        if not any(device.attribute(rule.attribute) for device in miss.devices):
            message = f"its constraint names {excerpt(rule.attribute)}, which no device of {miss.node} has"
            return Reason("SelectorMismatch", message, "name an attribute with its domain, as DOMAIN/NAME")
    wanted = names(f"{'differ' if rule.distinct else 'agree'} in {printable(rule.attribute, 120)}" for rule in rules)
    message = f"{miss.node} has enough free devices, but not enough that {wanted}"
    return Reason("NoLinkedSet", message, "ask for another number, or wait for a neighbouring device to become free")


def _out_of_service(miss: Miss, device: Device) -> Reason:
    needs = _would_need(miss, device)
    if device.summary and miss.obstacle is Obstacle.FAULTY:
        remedy = f"repair the device; `kubectl describe node {miss.node}` says how"
        return Reason("DeviceFaulty", f"{needs} unhealthy: {device.summary.fault}", remedy)
    if device.summary and device.summary.becomes:
        message = f"{needs} closed until it is empty, because it is to become {device.summary.becomes}"
        return Reason("DeviceCordoned", message, "let its pods finish, or restore the device's earlier rule")
    if device.summary and miss.obstacle is Obstacle.CORDONED:
        return Reason("DeviceCordoned", f"{needs} cordoned", f"kubectl hami uncordon {miss.node} {device.summary.id}")
    if taint := device.untolerated_taint(miss.request):
        message = f"{needs} tainted with {printable(taint.get('key'), 120)}"
        return Reason("DeviceCordoned", message, "remove the device's taint, or tolerate it in the claim's request")
    return Reason("NoSuchResource", f"{needs} in no ResourceSlice", "check that the node's daemon runs and is ready")


def _never_fits(miss: Miss, verdict: Verdict) -> Reason:
    if miss.obstacle is Obstacle.UNKNOWN_CAPACITY:
        known = names((name for device in miss.devices for name in device.capacity if "/" not in name), 8) or "none"
        message = f"it asks for the capacity {excerpt(verdict.capacity)}, which the devices that it selects do not have"
        return Reason("UnknownCapacity", message, f"correct the name in the claim; their capacities are: {known}")
    asked, largest = (_amount(verdict.capacity, amount) for amount in (verdict.needed, verdict.free))
    each = f" on each of {miss.request.devices} devices" if miss.request.devices > 1 else ""
    message = f"it asks for {asked}{each}, and the largest device that it could use has {largest}"
    return Reason("LargerThanAnyDevice", message, "ask for less, or for several devices")


def _taken(miss: Miss, verdict: Verdict, free_in_all: int) -> Reason:
    """Explains a device that would do if other claims, or the pod's other requests, did not hold it."""
    device = verdict.device
    holders = names(device.holders) or "its own other requests"
    if not miss.request.devices and device.held_whole:
        return Reason("SharesFull", f"{_would_need(miss, device)} held by {holders}", f"{_WAIT}, or ask for a count")
    if miss.obstacle is Obstacle.OTHER_CAPACITY:
        return Reason("SharesFull", f"{_where(miss, device)} takes no further claim; it is held by {holders}", _WAIT)
    asked, free = (_amount(verdict.capacity, amount) for amount in (verdict.needed, verdict.free))
    each = f" on each of {miss.request.devices} devices" if miss.request.devices > 1 else ""
    message = f"it needs {asked}{each}, and {_where(miss, device)} has {free} free; the rest is held by {holders}"
    remedy = f"ask for less, or {_WAIT}" if verdict.free else _WAIT
    if miss.obstacle is Obstacle.CORES:
        return Reason("CoresFull", message, remedy)
    own = (booking for booking in miss.bookings if booking.device in miss.devices)
    free_in_all -= sum(booking.device.needs(booking.request).get(MEMORY, 0) for booking in own)
    if miss.request.devices and free_in_all >= verdict.needed * miss.request.devices:
        message += f"; {_amount(MEMORY, free_in_all)} are free in all, but not in pieces that it can use"
        return Reason("MemoryFragmented", message, remedy)
    return Reason("MemoryFull", message, remedy)
