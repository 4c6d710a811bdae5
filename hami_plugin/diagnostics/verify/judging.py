"""Compares what each canary printed with the device that the node's records assign to it."""

from collections.abc import Iterator, Sequence

from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.verify.plan import Plan
from hami_plugin.diagnostics.verify.pods import CanaryPod
from hami_plugin.model.pods import Json
from hami_plugin.vendors.canary import AssignedDevice, CheckResult
from hami_plugin.vendors.registry import VENDORS


def assignment(report: NodeReport, key: str) -> AssignedDevice | None:
    """Returns the device and limits that are recorded for the pod, if any."""
    for register in report.registers:
        for name, use in register.uses.items():
            for holder in (holder for holder in use.holders if holder.pod == key):
                device = use.device
                memory = holder.memory * register.memory_unit if holder.memory < device.memory else 0
                cores = holder.cores.bit_count() if register.by_core else 0
                bus = report.described[name].bus if name in report.described else ""
                return AssignedDevice(name, device.index, bus, memory, cores if cores < device.count else 0)
    return None


def _of_one(canary: CanaryPod, assigned: AssignedDevice | None) -> Iterator[CheckResult]:
    """Checks that one canary ran, and got its share and no more."""
    judge = VENDORS[canary.plan.register.scheme.vendor].canary
    if not canary.output:
        yield canary.trouble or CheckResult("start", "failed", "it was never looked at", "raise --timeout")
    elif not assigned:
        remedy = "see `kubectl hami inspect`, and look for a second plugin on the node"
        yield CheckResult("start", "failed", "it runs, but no device is booked for it", remedy)
    elif judge:
        yield from judge.judge(assigned, canary.output)
    else:
        yield CheckResult("start", "ok", "it runs; this vendor has no check from inside")


def _sharing(canaries: Sequence[CanaryPod], assigned: Sequence[AssignedDevice | None]) -> Iterator[CheckResult]:
    """Checks that two canaries ran on one device at once, on different cores."""
    running = [
        (canary.output, booked) for canary, booked in zip(canaries, assigned, strict=True) if canary.output and booked
    ]
    if len(canaries) == 1:
        yield CheckResult("sharing", "skipped", "no device has two free shares")
    elif len(running) == len(canaries):
        (first, here), (second, there) = running
        if here.id != there.id:
            yield CheckResult("sharing", "skipped", "the two were placed on different devices")
        elif here.cores and first.env == second.env:
            yield CheckResult("sharing", "failed", "both were given the same core", "please report this, with --record")
        else:
            yield CheckResult("sharing", "ok", f"two pods ran on device {here.number} at once")


def results(report: NodeReport, plans: Sequence[Plan], canaries: Sequence[CanaryPod]) -> list[Json]:
    """Returns every check of every plan, as the rows of the JSON output."""
    rows = []
    for plan in plans:
        own = [canary for canary in canaries if canary.plan is plan]
        assigned = [assignment(report, canary.key) for canary in own]
        checks: list[tuple[str | None, CheckResult]] = []
        for canary, booked in zip(own, assigned, strict=True):
            checks += [(canary.key, check) for check in _of_one(canary, booked)]
        if own:
            checks += [(None, check) for check in _sharing(own, assigned)]
        else:
            remedy = "run it again when `kubectl hami capacity` shows room"
            checks.append((None, CheckResult("start", "skipped", "no open device has room for a canary", remedy)))
        about = {"vendor": plan.register.scheme.vendor, "resource": plan.register.family.resource}
        rows += [{**about, "pod": key, **check._asdict()} for key, check in checks]
    return rows


def passed(rows: Sequence[Json]) -> bool:
    """Tells whether no check failed and at least one succeeded, since skipped checks prove nothing."""
    statuses = {row["status"] for row in rows}
    return "ok" in statuses and "failed" not in statuses
