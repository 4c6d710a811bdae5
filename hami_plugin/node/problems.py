"""Reports each problem once when it begins and once when it ends."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.kube.events import Events
from hami_plugin.model.allocation import Allocation
from hami_plugin.model.devices import Device, Inventory
from hami_plugin.model.faults import Fault
from hami_plugin.model.problems import Problem
from hami_plugin.telemetry import metrics
from hami_plugin.vendors.api import Notice

log = logging.getLogger(__name__)
# Their messages quote whatever a failing CLI prints, which must not count as news each time.
_KNOWN_BY_CODE = ("DriverUnreachable", "DeviceUnhealthy", "QueryFailed", "TakeoverDelayed")
OUTAGE_SECONDS = 600  # tenants hear of a fault that their device has not shown only when it has lasted this long


def _identity(problem: Problem) -> tuple[object, ...]:
    return problem.vendor, problem.code, problem.device, None if problem.code in _KNOWN_BY_CODE else problem.message


def absences(inventories: Mapping[str, Inventory], named: bool) -> list[Problem]:
    """Returns a problem for each missing vendor that was asked for by name, or for all if none is present."""
    absent = {vendor: found.absence for vendor, found in inventories.items() if found.absence}
    if not named and len(absent) < len(inventories):
        return []
    remedy = "if the node has such devices, install the driver, or point --host-root at the root that holds it"
    return [Problem("NoDevices", f"{why}; {remedy}", vendor, blocking=True) for vendor, why in absent.items()]


class Reporter:
    """Turns the problems that each part has at present into Events and log lines."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._current: dict[str, dict[tuple[object, ...], Problem]] = {}
        self._warned: set[tuple[str, str]] = set()  # pod uid and device id
        self._outage_since: dict[str, float] = {}  # by device id

    @property
    def current(self) -> list[Problem]:
        return [problem for problems in self._current.values() for problem in problems.values()]

    def update(self, part: str, problems: Iterable[Problem]) -> None:
        before = self._current.get(part, {})
        after = self._current[part] = {_identity(problem): problem for problem in problems}
        remaining = {key[:3] for key in after}
        for key, problem in before.items():
            if key[:3] not in remaining and problem.code == "DeviceUnhealthy":
                self.tell("DeviceRecovered", f"{problem.vendor}: {problem.device} is no longer faulty")
            elif key[:3] not in remaining:
                self.tell("ProblemResolved", str(replace(problem, message=f"no longer the case: {problem.message}")))
        for key, problem in after.items():
            if key not in before:
                self.tell(problem.code, str(problem), warning=True)

    def warn_holders(self, faulty: Mapping[str, Device], allocations: Iterable[Allocation]) -> None:
        """Puts an Event on each pod whose device is faulty, since a pod's owner often cannot read the Node's."""
        faults = self._worth_telling({key: device.fault for key, device in faulty.items() if device.fault})
        affected = {
            (allocation.pod_uid, share.device): allocation.pod
            for allocation in allocations
            for share in allocation.shares
            if share.device in faults
        }
        for (uid, device), pod in affected.items():
            if pod and (uid, device) not in self._warned:
                state = "faulty, so its results may be wrong" if faults[device].from_device else "out of service"
                message = f"its device {device} is {state}: {faults[device]}"
                self._events.on_pod(pod, "DeviceUnhealthy", f"{message}. Create the pod again to move it")
        self._warned = {key for key, pod in affected.items() if pod}

    def _worth_telling(self, faults: Mapping[str, Fault]) -> dict[str, Fault]:
        """Leaves out the faults that the device has not shown itself, such as a driver's outage, until they last."""
        outages = [key for key, fault in faults.items() if not fault.from_device]
        self._outage_since = {key: self._outage_since.get(key, clock.now()) for key in outages}
        brief = {key for key, since in self._outage_since.items() if clock.now() - since < OUTAGE_SECONDS}
        return {key: fault for key, fault in faults.items() if key not in brief}

    def tell(self, reason: str, message: str, warning: bool = False) -> None:
        log.log(logging.WARNING if warning else logging.INFO, "%s: %s", reason, message)
        self._events.on_node(reason, message, warning)

    def notice(self, notice: Notice) -> None:
        metrics.PARTITION_CHANGES.labels(notice.vendor, notice.action).inc()
        self.tell(notice.action, notice.message)
