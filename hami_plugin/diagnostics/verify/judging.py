"""Compares what each canary printed with what the node's records say that it was booked."""

from collections.abc import Iterator, Sequence

from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.verify.plan import Plan
from hami_plugin.diagnostics.verify.pods import CanaryPod
from hami_plugin.model.pods import Json
from hami_plugin.vendors.canary import Assigned, CheckResult
from hami_plugin.vendors.registry import VENDORS


def assignment(report: NodeReport, key: str) -> Assigned | None:
    for register in report.registers:
        for name, use in register.uses.items():
            for holder in (each for each in use.holders if each.pod == key):
                device = use.device
                memory = holder.memory * register.memory_unit if holder.memory < device.memory else 0
                cores = holder.cores.bit_count() if register.by_core else 0
                bus = report.described[name].bus if name in report.described else ""
                return Assigned(name, device.index, bus, memory, cores if cores < device.count else 0)
    return None


def _of_one(canary: CanaryPod, assigned: Assigned | None) -> Iterator[CheckResult]:
    judge = VENDORS[canary.plan.register.scheme.vendor].canary
    if not canary.inside:
        yield canary.trouble or CheckResult("start", "failed", "it was never looked at", "raise --timeout")
    elif not assigned:
        remedy = "see `kubectl hami inspect`, and look for a second plugin on the node"
        yield CheckResult("start", "failed", "it runs, but no device is booked for it", remedy)
    elif judge:
        yield from judge.judge(assigned, canary.inside)
    else:
        yield CheckResult("start", "ok", "it runs; this vendor has no check from inside")


def _sharing(canaries: Sequence[CanaryPod], assigned: Sequence[Assigned | None]) -> Iterator[CheckResult]:
    running = [(each.inside, booked) for each, booked in zip(canaries, assigned, strict=True) if each.inside and booked]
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
    rows = []
    for plan in plans:
        own = [each for each in canaries if each.plan is plan]
        assigned = [assignment(report, each.key) for each in own]
        proofs: list[tuple[str | None, CheckResult]] = [
            (each.key, proof) for each, booked in zip(own, assigned, strict=True) for proof in _of_one(each, booked)
        ]
        if own:
            proofs += [(None, proof) for proof in _sharing(own, assigned)]
        else:
            remedy = "run it again when `kubectl hami capacity` shows room"
            proofs.append((None, CheckResult("start", "skipped", "no open device has room for a canary", remedy)))
        about = {"vendor": plan.register.scheme.vendor, "resource": plan.register.family.resource}
        rows += [{**about, "pod": key, **proof._asdict()} for key, proof in proofs]
    return rows
