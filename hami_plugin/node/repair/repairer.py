"""The loop that repairs one vendor's devices: report, evict, reset, and return to service."""

import asyncio
import math
import time
from dataclasses import asdict, replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import ApiError, CommandError, ParseError, Refusal, StateError
from hami_plugin.kube import eviction
from hami_plugin.kube.leases import LeaseSemaphore
from hami_plugin.model.allocation import Allocation
from hami_plugin.model.faults import Fault
from hami_plugin.model.problems import Problem
from hami_plugin.node.core import NodeCore
from hami_plugin.node.ownership import Owner
from hami_plugin.node.repair import plan
from hami_plugin.node.repair.evictor import Evictor
from hami_plugin.node.repair.plan import Card, Progress, Stored
from hami_plugin.telemetry import metrics
from hami_plugin.vendors.api import ResetsDevices, WatchesKernelLog

LEASE_PREFIX = "hami-plugin-repair"
_SETTLE_POLLS = 6  # a device gets this long to come back from a reset, and a pod to leave without remark


class _Waiting(Exception):
    """A repair cannot go on for now, for the reason given."""


class Repairer:
    """Repairs the devices of one vendor, while they are this daemon's.

    Invariant: a pod is evicted or a device reset only under one of the cluster's repair Leases. The Lease is kept until
    the device is healthy or a person has cordoned it, so a fault that no repair cures empties only so many nodes.
    """

    def __init__(self, core: NodeCore, vendor: str) -> None:
        self._core = core
        self._runner = core.runners[vendor]
        self._vendor = self._runner.vendor
        self._tracker = self._runner.configured.tracker
        flags = self._vendor.flags
        self._level = flags[options.REPAIR]
        self._interval = flags[options.POLL_INTERVAL]
        self._settle_seconds = _SETTLE_POLLS * self._interval
        self._pause = min(eviction.RETRY_SECONDS, self._interval)
        self._file = self._vendor.context.state.file(f"{vendor}-repair")
        self._stored = Stored()
        self._evictor = Evictor(core.cluster.api, self._pause)
        self._leases = LeaseSemaphore(
            core.cluster.api,
            namespace=flags[options.REPAIR_NAMESPACE],
            prefix=LEASE_PREFIX,
            count=flags[options.REPAIR_LIMIT],
            identity=f"{core.cluster.node_name}/{vendor}",
        )
        self._lease_backoff = clock.Backoff(self._pause, self._settle_seconds)
        self._lease_refusal = -math.inf, ""  # until when it stands, and its reason
        self._wants_lease = False
        self._evicted_at: dict[str, float] = {}  # by card
        self._not_before: dict[str, tuple[float, str]] = {}  # by card: its next reset, and what is awaited if anything
        self._changed = asyncio.Event()
        core.store.listeners.append(self._changed.set)
        core.cluster.pods.listeners.append(self._pods_changed)

    def _pods_changed(self) -> None:
        if any(device.fault for device in self._core.state.devices):
            self._changed.set()

    async def run(self) -> None:
        while True:
            await clock.wait(self._changed, self._pause if self._wants_lease else self._interval)
            problems = await self._advance() if self._is_in_charge() else []
            self._core.reporter.update(f"repair of {self._vendor.name}", problems)

    def _is_in_charge(self) -> bool:
        """Tells whether the devices are this daemon's to repair, and their state is more than remembered."""
        core = self._core
        name = self._vendor.name
        is_known = name in core.state.probed and core.state.informed
        return is_known and core.ownership.owner(name) is Owner.OURS and not self._tracker.upgrade.under_way

    def _cards(self) -> list[Card]:
        found = self._core.state.inventories.get(self._vendor.name)
        return plan.cards(self._vendor.devices(), found.devices if found else ())

    def _fault_to_repair(self, card_id: str) -> Fault | None:
        """Returns a card's fault as it is now. One from before a reboot or a driver reload may have gone with that."""
        fault = next((plan.fault_to_repair(card.device) for card in self._cards() if card.id == card_id), None)
        return fault if fault and self._is_in_charge() and self._tracker.numbers_are_current() else None

    async def _advance(self) -> list[Problem]:
        """Takes every repair one step further, and returns what each waits for."""
        self._stored = self._file.load_as(Stored, Stored())  # another daemon of this node may have written it
        self._wants_lease = False
        await self._close_repairs()
        problems = []
        for card in (card for card in self._cards() if card.device.fault):
            if fault := self._fault_to_repair(card.id):
                try:
                    problem = await self._repair(card, fault)
                except _Waiting as reason:
                    problem = self._problem("RepairWaiting", card, f"its repair waits, because {reason}")
                problems += [problem] if problem else []
        await self._keep_or_release_lease()
        return problems

    def _progress(self, card_id: str) -> Progress:
        return self._stored.devices.get(card_id, Progress())

    def _store(self, card_id: str, progress: Progress, must: bool = False) -> None:
        if progress != self._progress(card_id):
            devices = self._stored.devices | {card_id: progress}
            stored = replace(self._stored, devices={key: kept for key, kept in devices.items() if kept != Progress()})
            self._file.save(asdict(stored), must)
            self._stored = stored

    async def _close_repairs(self) -> None:
        """Ends the repairs of devices that are healthy again, have been retired, or that a person has taken over."""
        self._evictor.keep_only({pod.uid for pod in self._core.cluster.pods.items.values()})
        cards = {card.id: card for card in self._cards()}
        for card_id in list(self._stored.devices):
            card = cards.get(card_id)
            if card and self._progress(card_id).resetting:
                await self._finish_reset(card)
            progress = self._progress(card_id)
            if card is None:
                self._store(card_id, Progress())
            elif card.device.cordoned or card.device.hidden:
                self._store(card_id, Progress(resetting=progress.resetting))
            elif not card.device.fault:
                self._store(card_id, plan.after_recovery(progress, time.time()))
                self._not_before.pop(card_id, None)
                if progress.begun:
                    self._tell("DeviceRepaired", card, "it is back in service")

    async def _repair(self, card: Card, fault: Fault) -> Problem | None:
        held = plan.allocations_on(card, self._core.ledger.allocations(self._vendor.name))
        if self._level == "report":
            return self._problem("RepairNeeded", card, self._instructions(card, fault, is_held=bool(held)))
        if held:
            await self._evict(card, fault, held)
            return None
        if self._is_settling(card):
            return None
        resetter = self._vendor if isinstance(self._vendor, ResetsDevices) else None
        if self._level == "reset" and resetter and not self._why_no_reset(card, fault):
            await self._reset(card, resetter)
            return None
        message = self._instructions(card, fault, is_held=False)
        if self._progress(card.id).begun:
            cordon = f"kubectl hami cordon {self._core.cluster.node_name} {card.device.id}"
            message += f". Until it is healthy or you run `{cordon}`, this node counts against --repair-limit"
        return self._problem("RepairStopped", card, f"no pod holds it; {message}")

    def _why_no_reset(self, card: Card, fault: Fault) -> str | None:
        progress = self._progress(card.id)
        try:
            self._reset_command(card)
        except Refusal as refusal:
            progress = replace(progress, refusal=str(refusal))
        return plan.why_no_reset(fault, progress)

    def _reset_command(self, card: Card) -> str:
        if not isinstance(self._vendor, ResetsDevices):
            raise Refusal(f"{self._vendor.name} has no safe way to reset one device")
        return self._vendor.reset_command(card.id)

    def _instructions(self, card: Card, fault: Fault, is_held: bool) -> str:
        """Returns the commands by which a person would repair the card from here."""
        subject = f"{self._core.cluster.node_name} {card.device.id}"
        remedy = self._why_no_reset(card, fault)
        if not remedy:
            remedy = f"run `{self._reset_command(card)}` on the node"
            if isinstance(self._vendor, WatchesKernelLog):
                remedy += f", then `kubectl hami clear-fault {subject}`"
        if not is_held:
            return remedy
        return f"run `kubectl hami drain {subject}`; then {remedy}; then run `kubectl hami uncordon {subject}`"

    async def _evict(self, card: Card, fault: Fault, held: list[Allocation]) -> None:
        await self._require_lease()
        self._store(card.id, replace(self._progress(card.id), begun=True))
        pods = plan.pods_of(held)
        for pod in pods:
            if self._fault_to_repair(card.id) and await self._evictor.evict(pod):
                self._evicted_at[card.id] = clock.now()
                self._tell("PodEvicted", card, f"its pod {pod.key} was evicted")
                message = f"it was evicted, because its device {card.device.id} is faulty: {fault}"
                self._core.cluster.events.on_pod(pod, "PodEvicted", message)
        refusals = self._evictor.refusals
        if refused := [f"{pod.key} cannot be evicted: {refusals[pod.uid]}" for pod in pods if pod.uid in refusals]:
            raise _Waiting("; ".join(refused))
        if clock.now() - self._evicted_at.setdefault(card.id, clock.now()) > self._settle_seconds:
            raise _Waiting(f"{plan.holder_name(held[0])} has not ended yet")

    def _is_settling(self, card: Card) -> bool:
        """Tells whether the probes have yet to judge the card. Raises _Waiting while its reset is put off."""
        not_before, awaited = self._not_before.get(card.id, (-math.inf, ""))
        if clock.now() < not_before and awaited:
            self._wants_lease = True
            raise _Waiting(awaited)
        return clock.now() < not_before or (self._level == "reset" and self._tracker.health.recovering)

    async def _reset(self, card: Card, vendor: ResetsDevices) -> None:
        """Resets a card if it is idle. The daemon's other calls of the CLI wait, since they would hold the card.

        That also stops the probes, so the card cannot turn healthy and be given to a pod between check and reset.
        """
        await self._require_lease()
        async with self._core.host.exclusively(vendor.program):
            if reason := await self._why_in_use(card, vendor):
                raise self._put_off(card, reason)
            if not self._fault_to_repair(card.id):
                return
            before = self._progress(card.id)
            resets = (*before.resets, time.time())
            try:
                self._store(card.id, Progress(begun=True, resets=resets, resetting=True), must=True)
            except StateError as error:
                raise self._put_off(card, f"the daemon {error}") from None
            self._tell("ResetStarted", card, f"attempt {len(resets)} of {plan.MOST_RESETS}")
            try:
                await vendor.reset(card.id)
            except Refusal as refusal:
                self._store(card.id, replace(before, refusal=str(refusal), resetting=True))
                self._tell("ResetRefused", card, str(refusal), warning=True)
            except (CommandError, ParseError, StateError) as error:
                self._tell("ResetFailed", card, str(error), warning=True)
            else:
                if isinstance(self._vendor, WatchesKernelLog):
                    self._vendor.clear_fault(card.id)
                self._tell("ResetFinished", card, "it returns to service if the next probes find it healthy")
            await self._finish_reset(card)
        self._not_before[card.id] = clock.now() + self._settle_seconds, ""
        self._runner.poll_soon()

    def _put_off(self, card: Card, reason: str) -> _Waiting:
        self._not_before[card.id] = clock.now() + self._interval, reason
        return _Waiting(reason)

    async def _why_in_use(self, card: Card, vendor: ResetsDevices) -> str | None:
        """Asks the API server and the driver anew whether anything uses the card."""
        if not self._core.host.sees_all_processes():
            return "the daemon cannot see the host's processes; run it with hostPID"
        try:
            await self._core.ledger.fresh()
            listing = await vendor.processes(clock.now())
        except (ApiError, CommandError, ParseError) as error:
            return f"it is not known whether anything uses it: {error}"
        return plan.why_in_use(card, self._core.ledger.allocations(self._vendor.name), listing)

    async def _finish_reset(self, card: Card) -> None:
        """Has the vendor put back what a reset changed, also after a daemon that was killed in the middle of one."""
        if not isinstance(self._vendor, ResetsDevices) or await self._vendor.finish_reset(card.id):
            self._store(card.id, replace(self._progress(card.id), resetting=False))

    async def _require_lease(self) -> None:
        """Takes or renews a Lease, or raises _Waiting. A refusal stands for a while, since a whole fleet may ask."""
        self._wants_lease = True
        until, reason = self._lease_refusal
        if clock.now() < until:
            raise _Waiting(reason)
        self._note_lease(True)
        try:
            if await self._leases.acquire():
                self._lease_backoff.reset()
                return
            holders = ", ".join(self._leases.holders) or "other nodes"
            reason = f"--repair-limit allows no further repair until one ends on {holders}"
        except ApiError as error:
            reason = f"no repair Lease can be taken: {error}"
        self._lease_refusal = clock.now() + self._lease_backoff.next(), reason
        raise _Waiting(reason)

    def _note_lease(self, may_hold: bool) -> None:
        self._stored.may_hold_lease = may_hold
        self._file.save(asdict(self._stored))

    async def _keep_or_release_lease(self) -> None:
        if self._level == "report":
            return  # it has no right to Leases, so one from an earlier run is left to expire
        try:
            if any(progress.begun for progress in self._stored.devices.values()):
                await self._require_lease()
            elif self._stored.may_hold_lease and not self._wants_lease and await self._leases.release():
                self._note_lease(False)
        except (_Waiting, ApiError):
            return  # the next pass tries again

    def _problem(self, code: str, card: Card, message: str) -> Problem:
        device = card.device
        return Problem(code, f"{device.id} (index {device.index}): {message}", self._vendor.name, device.id)

    def _tell(self, step: str, card: Card, message: str, warning: bool = False) -> None:
        metrics.REPAIR_STEPS.labels(self._vendor.name, step).inc()
        self._core.reporter.tell(step, str(self._problem(step, card, message)), warning)
