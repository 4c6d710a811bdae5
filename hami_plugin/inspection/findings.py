"""What can be wrong with a node's report. Each finding names its remedy."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from hami_plugin.errors import ParseError
from hami_plugin.inspection.report import LOCK_KEYS, NodeReport, Register
from hami_plugin.pods import Pod
from hami_plugin.schedulers import handshake
from hami_plugin.schedulers.hami import SCORES
from hami_plugin.schedulers.volcano import CORES, MEMORY
from hami_plugin.text import excerpt, load_json
from hami_plugin.vendors.ascend.config import ChipSpec

_LOCK_SECONDS = 300  # when the schedulers themselves give up on a lock
_HANDSHAKE_SECONDS = 60
_CHECK_PLUGIN = "check that the node's plugin runs and is ready; `hami-plugin doctor` on the node says what it lacks"


def examine(report: NodeReport, pods: Mapping[str, Pod] | None, chips: Sequence[ChipSpec], now: datetime) -> None:
    """`pods` is None when the input holds none, so that a pod's absence means nothing."""
    for register in report.registers:
        if register.vendor == "ascend":
            _check_count(report, register, chips)
        if register.vendor == "neuron":
            _check_geometry(report, register)
        _check_allocatable(report, register)
        _check_handshake(report, register, now)
        _check_devices(report, register)
    for key in LOCK_KEYS:
        if key in report.node.annotations:
            _check_lock(report, key, pods, now)
    if SCORES in report.node.annotations:
        try:
            load_json(report.node.annotations[SCORES], SCORES)
        except ParseError as error:
            report.fault("Unparsable", f"{error}, so HAMi ignores the node's GPUs", "delete that annotation")


def _check_count(report: NodeReport, register: Register, chips: Sequence[ChipSpec]) -> None:
    """Words differ between releases, so a chip is also known by its memory and cores."""
    low: dict[tuple[int, int, str], int] = {}
    for device in (use.device for use in register.uses.values() if use.device.count):
        sized = [chip for chip in chips if chip.memory_mib == device.memory]
        matches = [chip for chip in sized if chip.word == register.word] or [
            c for c in sized if c.ai_cores == device.cores
        ]
        chip = min(matches, key=lambda match: match.shares, default=None)
        if chip and device.count < chip.shares:
            key = device.count, chip.shares, f"{chip.templates[0].name} ({chip.templates[0].memory_mib} MiB)"
            low[key] = low.get(key, 0) + 1
    for (count, right, template), number in low.items():
        effect = "cannot be shared" if count == 1 else "cannot be shared fully"
        (report.fault if count == 1 else report.warn)(
            "CountTooLow",
            f"{number} {register.word} chips have count {count} and {effect}: the count should be {right}, "
            f"since the smallest template, {template}, fits {right} times",
            "run hami-plugin on the node, or remove its vDeviceCount if that is not meant",
        )


def _check_geometry(report: NodeReport, register: Register) -> None:
    cores, devices = (report.node.capacity.get(name, 0) for name in register.resources)
    if devices and (not cores or cores % devices):
        message = f"{cores} Neuron cores do not divide by {devices} devices, so HAMi misplaces cores or skips the node"
        report.fault(
            "NeuronGeometry", message, "one plugin must serve both resources, listing faulty devices as unhealthy"
        )


def _check_allocatable(report: NodeReport, register: Register) -> None:
    allocatable, resource = report.node.allocatable, register.resources[0]
    if not report.node.has_allocatable:
        return
    shares = sum(use.device.count for use in register.uses.values() if use.device.healthy)
    if register.inferred:
        if (missing := report.node.capacity.get(resource, 0) - allocatable.get(resource, 0)) > 0:
            report.warn(
                "DeviceUnhealthy", f"{missing} Neuron cores are unhealthy, which HAMi cannot see", _CHECK_PLUGIN
            )
    elif allocatable.get(resource, 0) != shares:
        actual = allocatable.get(resource, 0)
        message = f"{register.key} offers {shares} healthy shares, but allocatable {resource} is {actual}"
        report.fault(
            "AllocatableDiffers", message, f"if it lasts a minute, look for a second plugin, and {_CHECK_PLUGIN}"
        )
    if register.scheduler == "volcano" and shares:
        for name in (name for name in (MEMORY, CORES) if not allocatable.get(name)):
            remedy = (
                "run hami-plugin, which publishes large amounts through the node's status, or raise gpuMemoryFactor"
            )
            report.fault("AllocatableDiffers", f"allocatable {name} is 0, so Volcano places no vGPU pod here", remedy)


def _check_handshake(report: NodeReport, register: Register, now: datetime) -> None:
    key = (register.row.handshake or "").format(word=register.word)
    value = report.node.annotations.get(key, "")
    stamped = handshake.stamp(value)
    if "Deleted" in value:
        report.fault(
            "HandshakeDead", f"{key} is {excerpt(value)}: the scheduler has dropped these devices", _CHECK_PLUGIN
        )
    elif handshake.is_request(value) and stamped and (age := (now - stamped).total_seconds()) > _HANDSHAKE_SECONDS:
        message = (
            f"{key} looks unanswered for {age:.0f} s (its stamp has no time zone), so the scheduler's view may be old"
        )
        report.warn("HandshakeOld", message, _CHECK_PLUGIN)


def _check_devices(report: NodeReport, register: Register) -> None:
    for use in register.uses.values():
        device = use.device
        if not device.healthy:
            report.warn(
                "DeviceUnhealthy", f"{device.id} is unhealthy", "`kubectl describe node` has the cause in its Events"
            )
        excess = ["a core is booked twice"] if use.booked_twice else []
        if register.vendor != "neuron":
            # Ascend's hard mode has AI cores in the register and charges none; a withdrawn device has count 0.
            limits = (
                ("shares", use.shares, device.count),
                ("MiB", use.memory, device.memory),
                ("cores", use.cores, device.cores),
            )
            excess = [f"{used} of {limit} {what}" for what, used, limit in limits if 0 < limit < used]
        if excess:
            holders = ", ".join(dict.fromkeys(holder.pod for holder in use.holders))
            remedy = "delete one of these pods, and check whether one bypassed the scheduler"
            report.fault("Overbooked", f"{device.id} is overbooked ({', '.join(excess)}) by {holders}", remedy)


def _check_lock(report: NodeReport, key: str, pods: Mapping[str, Pod] | None, now: datetime) -> None:
    remedy = f"kubectl annotate node {report.node.name} {key}-"
    try:
        lock = handshake.parse_lock(report.node.annotations[key])
    except ParseError as error:
        report.fault("StaleLock", f"{key} is malformed and never expires: {error}", remedy)
        return
    age, holder = (now - lock.since).total_seconds(), (pods or {}).get(lock.holder or "")
    if holder and holder.finished:
        why = f"its pod {holder.key} has finished"
    elif holder and holder.started and age > 15:
        why = f"its pod {holder.key} has already started"
    elif lock.holder and pods is not None and holder is None and age > 15:
        why = f"its pod {lock.holder} is not on this node"
    elif age > _LOCK_SECONDS:
        why = f"it is {age:.0f} s old"
    else:
        return
    report.fault(
        "StaleLock", f"the node lock {key} is stale, because {why}; it can keep device pods off the node", remedy
    )
