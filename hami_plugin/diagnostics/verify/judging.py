"""Compares what each canary printed with the device that the node's records assign to it. Pure functions."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.verify.pods import CanaryPod
from hami_plugin.text import excerpt
from hami_plugin.vendors.canary import AssignedDevice, Canary, CanaryOutput, CheckResult
from hami_plugin.vendors.registry import VENDORS

_SPARE_MIB = 1024  # with less than this unbooked, a refusal may come from the device itself
_WHEN_FREE = "run verify again when the device has more free memory"
_ALLOCATED = re.compile(r"^result: allocated (\d{1,9}) (\d{1,9}) (-?\d{1,10})$", re.MULTILINE)
_STOPPED = re.compile(r"^result: (unloadable|unusable) (.*)$", re.MULTILINE)


class Booking(NamedTuple):
    """What the node's records say of a canary."""

    assigned: AssignedDevice
    unbooked_mib: int  # of its device


def booking(report: NodeReport, key: str) -> Booking | None:
    """Returns the device and limits that are recorded for the pod, if any."""
    for register in report.registers:
        for name, use in register.uses.items():
            if holder := next((holder for holder in use.holders if holder.pod == key), None):
                device = use.device
                memory = holder.memory * register.memory_unit if holder.memory < device.memory else 0
                cores = holder.cores.bit_count() if register.by_core else 0
                bus = report.described[name].bus if name in report.described else ""
                assigned = AssignedDevice(name, device.index, bus, memory, cores if cores < device.count else 0)
                return Booking(assigned, (device.memory - use.memory) * register.memory_unit)
    return None


def judge(pod: CanaryPod, booked: Booking | None) -> list[CheckResult]:
    """Checks that one canary ran, and got its share and no more."""
    canary = VENDORS[pod.plan.register.scheme.vendor].canary
    if not pod.output:
        assert pod.trouble  # every canary is looked at before it is judged
        return [pod.trouble.result]
    if not booked:
        remedy = "see `kubectl hami inspect`, and look for a second plugin on the node"
        return [CheckResult("start", "failed", "the canary runs, but no device is booked for it", remedy)]
    if not canary:
        unchecked = CheckResult("device", "skipped", "this vendor has no check from inside a container")
        return [CheckResult("start", "ok", "the canary runs"), unchecked]
    if canary.needs_root and pod.restricted and pod.output.failure:
        message = f"{canary.program} fails for a user other than root: {excerpt(pod.output.failure)}"
        return [CheckResult("device", "skipped", message, "pass -n with a namespace whose pods may run as root")]
    results = list(canary.judge(booked.assigned, pod.output))
    if any((result.check, result.status) == ("device", "failed") for result in results):
        return results
    return [*results, *judge_allocations(canary, booked, pod.output)]


def judge_allocations(canary: Canary, booked: Booking, output: CanaryOutput) -> Iterator[CheckResult]:
    """Checks that memory within the share could be allocated, and that memory past it could not."""
    api = canary.memory_api
    printed = output.allocations or ""
    stopped = _STOPPED.search(printed)
    remedy = ""
    if not api:
        reason = "verify cannot allocate this vendor's device memory"
    elif output.allocations is None:
        reason = "the image has no python3 to allocate memory with"
        remedy = "pass --image with an image that has python3, or leave the flag out"
    elif stopped and stopped[1] == "unloadable":
        reason = f"the container cannot load {api.library}: {excerpt(stopped[2])}"
        remedy = f"have the runtime mount {api.library}, or pass --image with an image that has it"
    elif "ModuleNotFoundError" in printed:
        reason = "the image's python3 lacks a part of the standard library"
        remedy = "pass --image with an image that has all of python3, or leave the flag out"
    elif allocated := _ALLOCATED.search(printed):
        held, tried_limit, status = map(int, allocated.groups())
        yield from _judge_amounts(booked, held, tried_limit, status, api.out_of_memory)
        return
    else:
        message = stopped[2] if stopped else f"the allocating program crashed: {printed.strip()[-200:]}"
        remedy = "check the driver on the node, and that the limiter is recent enough for it"
        yield CheckResult("allocation", "failed", message, remedy)
        return
    yield CheckResult("allocation", "skipped", reason, remedy)
    if booked.assigned.memory_mib:
        yield CheckResult("enforcement", "skipped", reason, remedy)


def _judge_amounts(booked: Booking, held: int, tried_limit: int, status: int, refusal: int) -> Iterator[CheckResult]:
    """Judges a program that held `held` MiB when its last call returned `status`."""
    share = booked.assigned.memory_mib
    if not held or status not in (0, refusal):
        message = f"an allocation failed with error {status} when the canary held {held} MiB"
        remedy = "see `kubectl hami top` for a process that fills the device, and check the driver on the node"
        yield CheckResult("allocation", "failed", message, remedy)
        return
    yield CheckResult("allocation", "ok", "memory within the share was allocated")
    if not share:
        return
    if held > share:
        remedy = "keep tenants off the node, and replace the limiter with a released build that suits the driver"
        yield CheckResult("enforcement", "failed", f"{held} MiB were allocated in a share of {share} MiB", remedy)
    elif not status:
        message = f"the container names a limit of {tried_limit} MiB" if tried_limit else "the container names no limit"
        yield CheckResult("enforcement", "skipped", f"{message}, so no allocation past its share was tried")
    elif booked.unbooked_mib < _SPARE_MIB or held < share // 4:
        message = f"an allocation was refused at {held} of {share} MiB, but the device itself may have been full"
        yield CheckResult("enforcement", "skipped", message, _WHEN_FREE)
    else:
        yield CheckResult("enforcement", "ok", f"an allocation past the share of {share} MiB was refused")


def judge_sharing(running: Sequence[tuple[CanaryOutput, AssignedDevice]]) -> tuple[str, CheckResult] | None:
    """Finds two of the canaries on one device, and returns its id with the check that they got different cores."""
    first_on: dict[str, CanaryOutput] = {}
    for output, assigned in running:
        if first := first_on.get(assigned.id):
            if assigned.cores and first.env == output.env:
                remedy = "please report this as a bug, with the folder that --record writes"
                return assigned.id, CheckResult("sharing", "failed", "two pods were given the same core", remedy)
            return assigned.id, CheckResult("sharing", "ok", "two pods ran on the device at once")
        first_on[assigned.id] = output
    return None
