"""What can be wrong with a node's report. Each finding names its remedy."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.diagnostics.schemes import Scheme, lock_keys
from hami_plugin.errors import ParseError
from hami_plugin.model import conditions, usage
from hami_plugin.model.faults import Remedy
from hami_plugin.model.pods import Pod
from hami_plugin.model.policy import Mode
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers import handshake
from hami_plugin.text import excerpt, load_json

_LOCK_SECONDS = 300  # when the schedulers themselves give up on a lock
_HANDSHAKE_SECONDS = 60
_CHECK_PLUGIN = "check that the node's plugin runs and is ready; `hami-plugin doctor` on the node says what it lacks"


def examine(report: NodeReport, pods: Mapping[str, Pod] | None, schemes: Sequence[Scheme], now: datetime) -> None:
    """Adds what is wrong to the report. `pods` is None when the input has none, so that an absence means nothing."""
    annotations = report.node.annotations
    for register in report.registers:
        _check_count(report, register)
        _check_geometry(report, register)
        _check_allocatable(report, register)
        _check_handshake(report, register, now)
        _check_devices(report, register)
    _check_policy_changes(report)
    _check_outside_use(report)
    _check_other_hardware(report)
    for key in lock_keys(schemes):
        if key in annotations:
            _check_lock(report, key, pods, now)
    for scheme in schemes:
        if (links := scheme.keys.links) and links in annotations:
            try:
                load_json(annotations[links], links)
            except ParseError as error:
                message = f"{error}, so the scheduler ignores the node's {scheme.vendor} devices"
                report.fault("Unparsable", message, "delete that annotation")


def _check_policy_changes(report: NodeReport) -> None:
    """Reports each device whose new mode or resource name waits for it to be empty."""
    for device in report.described.values():
        if device.becomes:
            report.warn(
                "PolicyChangePending",
                f"{device.id} takes no new pod, because it is to become {device.becomes} once it is empty; "
                f"it waits for {', '.join(device.waits_for)}",
                "let its pods finish or delete them, or restore the device's earlier rule",
            )


def _check_outside_use(report: NodeReport) -> None:
    """Repeats what the node's daemon has seen in the driver's list of processes."""
    try:
        uses = usage.decode(report.node.annotations)
    except ParseError as error:
        report.warn("Unparsable", str(error), "delete that annotation; the daemon writes it again")
        return
    for use in uses:
        who = f"{use.namespace}/{use.pod}" + (f" (container {use.container})" if use.container else "")
        message, remedy = {
            "ShareExceeded": (
                f"{who} stays above its share of {use.device}",
                "give the container a larger share, or delete the pod",
            ),
            "UnallocatedUse": (
                f"{who} uses {use.device} without a share",
                "add the device to the container's resources, or delete the pod",
            ),
            "HostProcess": (f"a process outside any pod uses {use.device}", "stop it, or cordon or hide the device"),
        }[use.kind]
        report.warn(use.kind, message, f"{remedy}; `kubectl hami top {report.node.name}` has the figures")


def _check_count(report: NodeReport, register: Register) -> None:
    """Reports chips with too few shares. Words differ between releases, so memory and cores also identify a family."""
    word = register.family.word
    low: Counter[tuple[int, Family]] = Counter()
    whole = {device.id for device in report.described.values() if device.mode == Mode.WHOLE}
    for device in (use.device for use in register.uses.values() if use.device.count and use.device.id not in whole):
        sized = [family for family in register.scheme.families if family.memory_mib == device.memory]
        matches = [family for family in sized if family.word == word] or [
            other for other in sized if other.cores == device.cores
        ]
        family = min(matches, key=lambda match: match.shares or 0, default=None)
        if family and family.slices and not register.soft and device.count < (family.shares or 0):
            low[device.count, family] += 1
    for (count, family), number in low.items():
        effect = "cannot be shared" if count == 1 else "cannot be shared fully"
        smallest = family.slices[0]
        (report.fault if count == 1 else report.warn)(
            "CountTooLow",
            f"{number} {word} chips have count {count} and {effect}: the count should be {family.shares}, "
            f"since the smallest template, {smallest.name} ({smallest.memory_mib} MiB), fits {family.shares} times",
            f"run hami-plugin on the node, or remove an unintended {family.shares_setting} or devicesplitcount",
        )


def _check_geometry(report: NodeReport, register: Register) -> None:
    cores = report.node.capacity.get(register.family.resource, 0)
    devices = report.node.capacity.get(register.family.whole_resource or "", 0)
    if devices and (not cores or cores % devices):
        title = register.scheme.vendor.title()
        report.fault(
            f"{title}Geometry",
            f"{cores} {title} cores do not divide by {devices} devices, "
            "so the scheduler misplaces cores or skips the node",
            "one plugin must serve both resources, listing faulty devices as unhealthy",
        )


def _check_allocatable(report: NodeReport, register: Register) -> None:
    family = register.family
    if not report.node.has_allocatable or not family.resource or register.uses_dra:
        return
    actual = report.node.allocatable.get(family.resource, 0)
    shares = sum(use.device.count for use in register.uses.values() if use.device.healthy)
    if register.inferred:
        if (missing := report.node.capacity.get(family.resource, 0) - actual) > 0:
            message = f"{missing} {register.scheme.vendor.title()} cores are unhealthy, which the scheduler cannot see"
            report.fault("DeviceUnhealthy", message, _CHECK_PLUGIN)
    elif actual != shares and (
        register.scheme.keys.capabilities.scheduled or not any(listed.cordoned for listed in register.uses.values())
    ):
        message = f"{register.key} offers {shares} healthy shares, but allocatable {family.resource} is {actual}"
        report.fault(
            "AllocatableDiffers", message, f"if it lasts a minute, look for a second plugin, and {_CHECK_PLUGIN}"
        )
    if not register.scheme.keys.capabilities.tallied or not shares:
        return
    for name in (family.memory_resource, family.core_resource):
        if name and not report.node.allocatable.get(name):
            report.fault(
                "AllocatableDiffers",
                f"allocatable {name} is 0, so the scheduler places no pod here that asks for it",
                f"run hami-plugin, which publishes large amounts through the node's status, "
                f"or raise {family.unit_setting}",
            )


def _check_handshake(report: NodeReport, register: Register, now: datetime) -> None:
    key = register.annotation(register.scheme.keys.handshake)
    value = report.node.annotations.get(key, "")
    stamped = handshake.stamp(value)
    if "Deleted" in value:
        report.fault(
            "HandshakeDead", f"{key} is {excerpt(value)}: the scheduler has dropped these devices", _CHECK_PLUGIN
        )
    elif handshake.is_request(value) and stamped and (age := (now - stamped).total_seconds()) > _HANDSHAKE_SECONDS:
        message = (
            f"{key} looks unanswered for {age:.0f} s (its stamp has no time zone), so the scheduler's list "
            "of devices may be out of date"
        )
        report.warn("HandshakeOld", message, _CHECK_PLUGIN)


def _check_devices(report: NodeReport, register: Register) -> None:
    for use in register.uses.values():
        device = use.device
        if not device.healthy:
            message = ": ".join(filter(None, [f"{device.id} is unhealthy", use.fault]))
            report.fault("DeviceUnhealthy", message, _advice(report, device.id))
        if not register.by_core and 0 < device.count < use.shares:
            message = f"{device.id} has {use.shares} holders and now offers {device.count} shares"
            report.warn(
                "DeviceDraining",
                message,
                "nothing needs to be done; it takes new pods once enough of its pods have ended",
            )
        excess = ["a core is booked twice"] if use.booked_twice else []
        if not register.by_core:
            limits = (("MiB", use.memory, device.memory), ("cores", use.cores, device.cores))
            excess = [f"{used} of {limit} {what}" for what, used, limit in limits if 0 < limit < used]
        if excess and register.scheme.keys.capabilities.scheduled:  # without a scheduler nothing is booked by size
            holders = ", ".join(dict.fromkeys(holder.pod for holder in use.holders))
            remedy = "delete one of these pods, and check whether one bypassed the scheduler"
            report.fault("Overbooked", f"{device.id} is overbooked ({', '.join(excess)}) by {holders}", remedy)


def _advice(report: NodeReport, device_id: str) -> str:
    """Returns the remedy that the node's daemon gives for a device, or where to look if it gives none."""
    described = report.described.get(device_id)
    known = {remedy.value: remedy.advice for remedy in Remedy}
    return known.get(described.remedy if described else "", "`kubectl describe node` has the cause in its Events")


def _check_other_hardware(report: NodeReport) -> None:
    """Reports the faults of hardware that is no device, such as a switch or a card that the driver does not list."""
    for name, entry in conditions.faults_in(report.node.conditions).items():
        if name not in report.described:
            report.fault("DeviceUnhealthy", entry, "`kubectl describe node` has more in its Events")


def _check_lock(report: NodeReport, key: str, pods: Mapping[str, Pod] | None, now: datetime) -> None:
    remedy = f"kubectl annotate node {report.node.name} {key}-"
    try:
        lock = handshake.parse_lock(report.node.annotations[key])
    except ParseError as error:
        report.fault("StaleLock", f"{key} is malformed and never expires: {error}", remedy)
        return
    age = (now - lock.since).total_seconds()
    holder = (pods or {}).get(lock.holder or "")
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
