"""Verifies one node: sends rounds of canaries until every device that has room has had one."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.diagnostics.verify import health, judging, plan
from hami_plugin.diagnostics.verify.manifests import CanarySettings
from hami_plugin.diagnostics.verify.plan import Plan
from hami_plugin.diagnostics.verify.pods import CanaryPod, CanaryPods, QuotaExceeded, Run
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.model.pods import Json
from hami_plugin.vendors.canary import CheckResult

_BOOKING_SECONDS = 10
_ROUND_SECONDS = 120  # after this a round gets no further canary, so that its first ones do not end unjudged
_ROUND_SIZE = 32
_MOST_TRIES = 3  # for each device, and for each resource's pair
_WHEN_FREE = "run verify again when `kubectl hami capacity` shows room"


def verdict(node: str, rows: Sequence[Json]) -> Json:
    """Returns a node's result. It passes if no check failed and one succeeded, since a skipped one proves nothing."""
    statuses = {row["status"] for row in rows}
    passed = "ok" in statuses and "failed" not in statuses
    return {"node": node, "passed": passed, "complete": "skipped" not in statuses, "checks": list(rows)}


def node_row(result: CheckResult) -> Json:
    """Returns the row of a check that concerns no single vendor."""
    return {"vendor": "", "resource": "", "device": None, "index": None, "pod": None, **result._asdict()}


class NodeVerification:
    """One node's canaries and results. A round holds as many canaries as the namespace's quota admits."""

    def __init__(self, run: Run, read: Callable[[], NodeReport], settings: CanarySettings) -> None:
        self._run = run
        self._report = read()
        self._read = read
        self._namespace = settings.namespace
        self._pods = CanaryPods(run, self._report.node.name, settings)
        self._rows: list[Json] = []
        self._reached: set[str] = set()
        self._reasons: dict[str, CheckResult] = {}  # why a device that has room was not reached
        self._tries: Counter[str] = Counter()  # by device; for pairs, by resource
        self._shared: set[str] = set()  # the resources whose sharing has been judged
        self._given_up: set[str] = set()  # the resources for which no canary starts
        self.canaries: list[CanaryPod] = []

    def verify(self, daemon: Json | None) -> Json:
        """Runs every check, and returns the node's result. Raises ConfigError or ApiError if it cannot even start."""
        name = self._report.node.name
        if unready := health.unready(daemon):
            self._rows.append(node_row(unready))
        self._add_faults()
        if not self._rows and not (self._report.described and self._report.registers):
            raise ConfigError(f"no hami-plugin offers devices on {name}; see `kubectl hami inspect {name}`")
        try:
            while plans := self._next_round():
                self._run_round(plans)
        except ApiError as error:
            message = f"{error}; verify needs to create pods in {self._namespace}, or pass -n for another namespace"
            if not any(row["status"] == "failed" for row in self._rows):
                raise ConfigError(message) from None
            return verdict(name, [*self._rows, node_row(health.not_verified(message))])
        finally:
            self._pods.remove()
        for device, result in health.unreached(self._report, self._reached, self._reasons):
            self._add(result, device)
        for register in self._report.registers:
            self._add_unshared(register)
        return verdict(name, self._rows)

    def _next_round(self) -> list[Plan]:
        """Plans the canaries that are still needed. Pairs come first, so that a quota does not part them."""
        pairs: list[Plan] = []
        singles: list[Plan] = []
        for register in self._report.registers:
            resource = register.family.resource
            if resource in self._given_up:
                continue
            needs_pair = resource not in self._shared and self._tries[resource] < _MOST_TRIES
            pair = plan.pair(self._report, register) if needs_pair else []
            missing = {device for device in register.uses if self._tries[device] < _MOST_TRIES} - self._reached
            pairs += pair
            singles += plan.singles(self._report, register, missing - {planned.device for planned in pair})
        return (pairs + singles)[:_ROUND_SIZE]

    def _run_round(self, plans: Sequence[Plan]) -> None:
        """Creates as many of the canaries as are admitted, judges them, and removes them."""
        deadline = time.monotonic() + _ROUND_SECONDS
        try:
            for planned in plans:
                self._pods.create(planned)
                if time.monotonic() > deadline:
                    break
        except QuotaExceeded as error:
            if not self._pods.live:
                self._give_up_for_quota(plans[0].register, error)
                return
        created = self._pods.live
        self.canaries += created
        self._count_tries(plans, len(created))
        self._pods.watch()
        self._read_until(lambda: all(judging.booking(self._report, canary.key) for canary in created if canary.output))
        for register in {canary.plan.register.family.resource: canary.plan.register for canary in created}.values():
            self._judge(register, [canary for canary in created if canary.plan.register is register])
        self._pods.remove()
        self._read_until(lambda: not any(judging.booking(self._report, canary.key) for canary in created))

    def _give_up_for_quota(self, register: Register, error: QuotaExceeded) -> None:
        """Goes on without this resource, since a quota may concern it alone. Raises if nothing can be verified."""
        remedy = "pass -n with another namespace, or raise the quota"
        self._give_up(register, health.not_verified(f"no canary is admitted: {error}", remedy))
        if not self.canaries and not self._next_round():
            raise error

    def _count_tries(self, plans: Sequence[Plan], created: int) -> None:
        planned_on = Counter(planned.device for planned in plans)
        for device, register in {planned.device: planned.register for planned in plans[:created]}.items():
            self._tries.update([device, register.family.resource] if planned_on[device] > 1 else [device])
            remedy = "upgrade the scheduler or the daemon, one of which ignores a pod's choice of device"
            self._reasons[device] = health.not_verified("its canaries were placed on other devices", remedy)

    def _read_until(self, is_current: Callable[[], bool]) -> None:
        """Reads the node again. Without a scheduler, its records follow the pods a moment later."""
        deadline = time.monotonic() + _BOOKING_SECONDS
        self._report = self._read()
        while not is_current() and time.monotonic() < deadline:
            self._run.pause(2)
            self._report = self._read()
        self._add_faults()

    def _judge(self, register: Register, canaries: Sequence[CanaryPod]) -> None:
        """Adds the results of one resource's canaries. Each counts for the device that it was really given."""
        resource = register.family.resource
        running = []
        has_start_failed = False
        for canary in canaries:
            booked = judging.booking(self._report, canary.key)
            if canary.output and booked:
                running.append((canary.output, booked.assigned))
            elif not canary.output and not booked and self._is_taken(canary.plan.device):
                self._reasons.pop(canary.plan.device, None)
                continue
            else:
                has_start_failed = True
            device = booked.assigned.id if booked else canary.plan.device
            self._reached.add(device)
            for result in judging.judge(canary, booked):
                self._add(result, device, register, canary.key)
        if resource not in self._shared and (found := judging.judge_sharing(running)):
            self._shared.add(resource)
            self._add(found[1], found[0], register)
        if has_start_failed:
            self._tries[resource] = _MOST_TRIES  # another pair would only wait as long
            if not running:
                self._give_up(register, health.not_verified("no canary of this resource could be started"))

    def _is_taken(self, device: str) -> bool:
        """Tells whether the device has lost its room, as to a tenant, since its canary was planned."""
        return not any(plan.singles(self._report, register, [device]) for register in self._report.registers)

    def _give_up(self, register: Register, reason: CheckResult) -> None:
        self._given_up.add(register.family.resource)
        self._reasons |= {planned.device: reason for planned in plan.singles(self._report, register, register.uses)}

    def _add_unshared(self, register: Register) -> None:
        """Reports that sharing was not verified, if the resource has a device that can be shared and was reached."""
        resource = register.family.resource
        can_share = any(use.device.count > 1 and name in self._reached for name, use in register.uses.items())
        if can_share and resource not in self._shared:
            if self._tries[resource]:
                result = CheckResult("sharing", "skipped", "two canaries never ran on one device at once")
            else:
                result = CheckResult("sharing", "skipped", "no device has two free shares", _WHEN_FREE)
            self._add(result, None, register)

    def _add_faults(self) -> None:
        """Adds the faults that are new. One that ends while the canaries run still counts."""
        known = {row["device"] or row["message"] for row in self._rows if row["check"] == "health"}
        for device, result in health.faults(self._report):
            if (device or result.message) not in known:
                self._add(result, device)

    def _add(
        self, result: CheckResult, device: str | None, register: Register | None = None, pod: str | None = None
    ) -> None:
        row = node_row(result) | {"device": device, "pod": pod}
        if register := register or next((listed for listed in self._report.registers if device in listed.uses), None):
            row |= {"vendor": register.scheme.vendor, "resource": register.family.resource}
            row["index"] = register.uses[device].device.index if device in register.uses else None
        if described := self._report.described.get(device or ""):
            row |= {"vendor": described.vendor, "index": described.index}
        self._rows.append(row)
