"""Puts into words why a pod's devices do not fit on the node that comes nearest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import fitting
from hami_plugin.diagnostics.fitting import Obstacle, Request, Verdict
from hami_plugin.diagnostics.pools import Pool
from hami_plugin.diagnostics.reasons import Reason, names
from hami_plugin.diagnostics.report import NodeReport, Register, Use
from hami_plugin.model.policy import Mode
from hami_plugin.text import printable

_WAIT = "wait for one of those pods to end"


class Trial(NamedTuple):
    """The verdict on one of a pod's device resources, on one node."""

    verdict: Verdict
    requests: Sequence[Request]
    report: NodeReport
    register: Register | None
    counted: str = ""  # the resource, where the scheduler only counts it
    free: int = 0  # of that resource

    @property
    def room(self) -> int:
        """The free memory of the device that the pod would need, or else a number of devices."""
        if self.counted or not self.register:
            return self.free
        use = self.verdict.use
        if not use:
            return len(self.register.uses)
        return fitting.largest_piece(use, self.verdict.obstacle is Obstacle.TOO_LARGE)

    @property
    def distance(self) -> tuple[int, int]:
        return self.verdict.obstacle, -self.room


def _holders(uses: Sequence[Use]) -> str:
    largest = sorted((holder for use in uses for holder in use.holders), key=lambda holder: -holder.memory)
    return names(holder.pod for holder in largest)


def _mode(report: NodeReport, use: Use) -> str:
    described = report.described.get(use.device.id)
    return described.mode if described else ""


def _out_of_service(trial: Trial, use: Use) -> Reason:
    """Explains a device that is faulty or cordoned."""
    node = trial.report.node.name
    where = f"it would need device {use.device.index} of {node}, which"
    if trial.verdict.obstacle is Obstacle.FAULTY:
        message = ": ".join(filter(None, [f"{where} is unhealthy", use.fault]))
        return Reason("DeviceFaulty", message, f"repair the device; see `kubectl hami inspect {node}`")
    described = trial.report.described.get(use.device.id)
    if described and described.becomes:
        message = f"{where} takes no new pod until it is empty and has become {printable(described.becomes, 120)}"
        awaited = printable(names(described.waits_for), 200) or "its pods"
        return Reason("DeviceDraining", message, f"wait for {awaited} to end, or undo the rule's change")
    return Reason("DeviceCordoned", f"{where} is cordoned", f"kubectl hami uncordon {node} {use.device.id}")


def _counted(trial: Trial) -> Reason:
    """Explains a shortage of a resource that the scheduler only counts."""
    node = trial.report.node
    obstacle, request, use, *_ = trial.verdict
    asks = f"it asks for {request.devices} of {trial.counted}"
    if use:
        return _out_of_service(trial, use)
    if obstacle is Obstacle.FAULTY:
        unhealthy = node.capacity[trial.counted] - node.allocatable[trial.counted]
        message = f"{asks}, and {node.name} has {trial.free} free, because its plugin reports {unhealthy} as unhealthy"
        return Reason("DeviceFaulty", message, "see the log of the node's device plugin")
    if obstacle is Obstacle.TOO_FEW_DEVICES:
        message = f"{asks}, and the largest node that it may use, {node.name}, has {trial.free}"
        return Reason("TooManyDevices", message, "ask for fewer, or spread the work over several pods")
    holders = _holders(list(trial.register.uses.values()) if trial.register else []) or "other pods"
    message = f"{asks}, and the most that is free is {trial.free} on {node.name}, where the rest is held by {holders}"
    return Reason("SharesFull", message, _WAIT)


def _memory(trial: Trial, register: Register, use: Use, pool: Pool, asked: str) -> Reason:
    request = trial.verdict.request
    unit = register.memory_unit
    free = pool.free_mib[register.family.resource]
    piece = max(0, trial.room) * unit
    message = (
        f"it asks for {asked}; {free} MiB are free in all, but the largest piece that it could use is {piece} MiB on "
        f"device {use.device.index} of {trial.report.node.name}, "
        f"where the rest is held by {_holders([use]) or 'its own containers'}"
    )
    if use.device.profiles and request.memory_on(use) * unit <= piece:
        message = f"it asks for {asked}, and {trial.report.node.name} has no room for that many partitions"
        return Reason("TooManyDevices", message, "ask for fewer or smaller devices, or wait for a pod to end")
    needed = sum(part.memory_on(use) * part.devices for part in trial.requests if part.lasts or part is request)
    remedy = f"ask for {piece} MiB or less, or {_WAIT}" if piece else _WAIT
    return Reason("MemoryFragmented" if free >= needed * unit else "MemoryFull", message, remedy)


def explain(trial: Trial, pool: Pool, annotations: Mapping[str, str]) -> Reason:
    """Explains a miss other than a quota's."""
    register = trial.register
    if trial.counted or not register:
        return _counted(trial)
    obstacle, request, use, *_ = trial.verdict
    node = trial.report.node.name
    if use is None:
        message = f"it asks for {request.devices} devices, and the largest node, {node}, has {len(register.uses)}"
        return Reason("TooManyDevices", message, "ask for fewer: each share of a container lies on a device of its own")
    each = f" on each of {request.devices} devices" if request.devices > 1 else ""
    asked = f"{request.memory_on(use) * register.memory_unit} MiB{each}"
    where = f"device {use.device.index} of {node}"
    holders = _holders([use]) or "its own containers"
    match obstacle:
        case Obstacle.FAULTY | Obstacle.CORDONED:
            return _out_of_service(trial, use)
        case Obstacle.SELECTOR:
            keys = register.selector_keys
            given = ", ".join(f"{key}: {printable(value, 80)}" for key, value in annotations.items() if key in keys)
            message = f"no node that it may use has {request.devices} of {register.family.resource} that match {given}"
            remedy = f"correct that annotation; the nodes have {names(pool.types)}"
            if pool.reserved:
                remedy += f", and devices that are offered only as {printable(names(pool.reserved), 200)}"
            return Reason("SelectorMismatch", message, remedy)
        case Obstacle.TOO_LARGE:
            largest = f"the largest {'partition' if use.device.profiles else 'device'}"
            if request.devices > 1:
                largest = f"no node has that many with more than {trial.room * register.memory_unit} MiB"
            else:
                largest += f" has {trial.room * register.memory_unit} MiB, of those that it may use"
            remedy = "ask for less, or for several devices; the amount is in MiB"
            return Reason("LargerThanAnyDevice", f"it asks for {asked}, and {largest}", remedy)
        case Obstacle.MEMORY:
            return _memory(trial, register, use, pool, asked)
        case Obstacle.CORES:
            left = max(0, fitting.free_cores(register, use))
            cores = request.cores_on(register, use)
            message = f"it asks for {cores} cores, and {where} has {left} free; it is held by {holders}"
            if cores > use.device.cores:
                return Reason(
                    "CoresFull", f"it asks for {cores} cores, and {where} has {use.device.cores}", "ask for fewer"
                )
            alone = " (100 needs a device to itself)" if cores == 100 and not register.uses_dra else ""
            return Reason("CoresFull", message, f"ask for fewer{alone}, or {_WAIT}" if left else _WAIT)
        case Obstacle.NOT_IDLE:
            policy = register.scheme.rules.policy
            message = f"its mutex policy wants a device to itself, and {where}, which has room, is used by {holders}"
            return Reason("MutexPolicy", message, f"remove mutex from its annotation {policy}, or {_WAIT}")
        case Obstacle.SHARES if _mode(trial.report, use) == Mode.WHOLE:
            return Reason("SharesFull", f"{where} takes one pod at a time, and is held by {holders}", _WAIT)
        case Obstacle.SHARES:
            message = f"{where} has room, but all its {use.device.count} shares are held by {holders}"
            return Reason("SharesFull", message, f"raise the node's {register.family.shares_setting}, or {_WAIT}")
    message = f"{node} has {request.devices} free devices, but not as a set that one container can use together"
    return Reason("NoLinkedSet", message, "ask for another number, or wait for a neighbouring device to become free")
