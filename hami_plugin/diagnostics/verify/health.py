"""The checks that need no canary, and why a device got none. Pure functions."""

from collections.abc import Collection, Iterator, Mapping

from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.model import conditions
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.faults import Remedy
from hami_plugin.model.pods import Json
from hami_plugin.vendors.canary import CheckResult

_SEE_EVENTS = "`kubectl describe node` has the cause in its Events"
_HIDING_DEVICES = ("Unparsable", "DeviceGone", "SlicesMissing")  # findings after which no canary could show the fault


def faults(report: NodeReport) -> Iterator[tuple[str | None, CheckResult]]:
    """Yields a failure for each device that is faulty or missing, with the device's id where it has one."""
    advice = {remedy.value: remedy.advice for remedy in Remedy}
    for device in report.described.values():
        if device.fault:
            yield device.id, CheckResult("health", "failed", device.fault, advice.get(device.remedy, _SEE_EVENTS))
    for name, entry in conditions.faults_in(report.node.conditions).items():
        if name not in report.described:  # a switch, or a card that only the PCI bus shows
            yield name, CheckResult("health", "failed", entry, _SEE_EVENTS)
    for finding in report.findings:
        if finding.code in _HIDING_DEVICES:
            yield None, CheckResult("health", "failed", finding.message, finding.remedy)


def unready(daemon: Json | None) -> CheckResult | None:
    """Returns a failure if the daemon's pod is not ready. Nothing else shows a driver that has never answered."""
    if not daemon:
        return None
    states = {condition["type"]: condition["status"] for condition in daemon["status"].get("conditions") or ()}
    if states.get("Ready") == "True":
        return None
    name, namespace = daemon["metadata"]["name"], daemon["metadata"]["namespace"]
    message = f"the daemon's pod {name} is not ready, so a driver may be down and its devices missing"
    return CheckResult(
        "daemon", "failed", message, f"`kubectl exec -n {namespace} {name} -- hami-plugin doctor` says why"
    )


def unreached(
    report: NodeReport, reached: Collection[str], reasons: Mapping[str, CheckResult]
) -> Iterator[tuple[str, CheckResult]]:
    """Yields each sound device that no canary reached, with the reason. `reasons` has those that are known already."""
    uses = {name: use for register in report.registers for name, use in register.uses.items()}
    for name in dict.fromkeys([*report.described, *uses]):
        device = report.described.get(name)
        if name in reached or (device and (device.fault or _is_partitioned(report, device))):
            continue
        if not device:
            yield name, not_verified("another plugin serves the device")
        elif device.becomes:
            yield name, not_verified(f"the device waits for its pods to end before it becomes {device.becomes}")
        elif device.published_as and device.reserved_as:
            yield (
                name,
                not_verified(f"the device is reserved as {device.reserved_as}, which only your own claims select"),
            )
        elif device.cordoned or (name in uses and uses[name].cordoned):
            yield name, not_verified("the device is cordoned", "run `kubectl hami uncordon`, and then verify again")
        elif not device.count or name not in uses:
            yield name, not_verified("the device is not offered to pods", f"if it should be, {_SEE_EVENTS}")
        else:
            remedy = "run verify again when `kubectl hami capacity` shows room"
            yield name, reasons.get(name) or not_verified("the device has no room for a canary", remedy)


def not_verified(message: str, remedy: str = "") -> CheckResult:
    return CheckResult("start", "skipped", message, remedy)


def _is_partitioned(report: NodeReport, card: DeviceSummary) -> bool:
    """Tells whether partitions of the card are offered in its place."""
    return not card.count and any(other.count and other.bus == card.bus != "" for other in report.described.values())
