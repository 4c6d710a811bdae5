"""Keeps the Node equal to what it should show.

Invariant: each pass compares the desired state with the live object, never with a memory of what was sent. Annotations,
taints and status are separate writes, and an optional annotation is dropped sooner than let it block a register.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Protocol

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import JSON_PATCH, STRATEGIC_PATCH
from hami_plugin.kube.client import NodeClient
from hami_plugin.model import conditions, description
from hami_plugin.model.description import DEVICES, DesiredNode
from hami_plugin.model.pods import Json, Node
from hami_plugin.model.problems import Problem

log = logging.getLogger(__name__)
# The scheduler asks again after each answer, so answering at once would never end. It waits for 60 s.
ANSWER_SECONDS = (22.0, 28.0)
_RECHECK_SECONDS = 30  # a watch that has silently died must not make us miss a request
_PAUSE = 0.5
_ANNOTATIONS_LIMIT = 256 << 10  # the API server's, for all keys and values of one object
_HEADROOM = 16 << 10  # for the lock, the handshakes and other people's keys
_RETRY_DENIED_SECONDS = 600


def fits(annotations: Mapping[str, str]) -> bool:
    size = sum(len(key) + len(value.encode()) for key, value in annotations.items())
    return size <= _ANNOTATIONS_LIMIT - _HEADROOM


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class Handshake(Protocol):
    """The annotation in which a scheduler asks whether the plugin lives, and the plugin answers."""

    def is_request(self, value: str) -> bool: ...

    def is_answer(self, value: str) -> bool: ...

    def answer(self, now: datetime) -> str: ...


class NodeWriter:
    """The only writer of the Node's labels, registers, handshakes, taints and status."""

    def __init__(self, cluster: NodeClient, handshake: Handshake, on_problems: Callable[[list[Problem]], None]) -> None:
        self._cluster = cluster
        self._handshake = handshake
        self._on_problems = on_problems
        self._desired = DesiredNode()
        self._added: dict[str, str | None] = {}
        self._health: Mapping[str, conditions.Condition] = {}
        self._health_denied: tuple[str, float] | None = None  # why, and until when
        self._answer_at: float | None = 0  # a request found at start may be old already
        self._syncing = asyncio.Lock()
        self._wake = asyncio.Event()
        self._optional_denied: tuple[str, float] | None = None  # why, and until when
        self.trouble: str | None = None
        self.problems: list[Problem] = []
        cluster.nodes.listeners.append(self._wake.set)

    def want(self, desired: DesiredNode) -> bool:
        """Sets what the Node should show, and returns whether that has changed."""
        changed = desired != self._desired
        self._desired = desired
        if changed:
            self._wake.set()
        return changed

    def add_optional(self, annotations: Mapping[str, str | None]) -> None:
        """Sets the annotations that the core adds to the front end's description. None is one that must be absent."""
        if annotations != self._added:
            self._added = dict(annotations)
            self._wake.set()

    def want_health(self, wanted: Mapping[str, conditions.Condition]) -> None:
        """Sets the conditions that tell of faults. They are written while the front end describes the node."""
        if wanted != self._health:
            self._health = wanted
            self._wake.set()

    def shows(self, registers: set[str]) -> bool:
        """Tells whether these registers are desired, and every annotation that must be on the Node is there."""
        node = self._cluster.node
        needed = {key: value for key, value in self._desired.annotations.items() if key not in self._desired.optional}
        return node is not None and registers <= needed.keys() and needed.items() <= node.annotations.items()

    async def until_tried(self) -> None:
        """Waits for one pass, which goes on even if the caller is cancelled."""
        await asyncio.shield(self.sync())

    async def run(self) -> None:
        retries = clock.Backoff(2 * _PAUSE, 3)
        while True:
            due = _RECHECK_SECONDS + self._cluster.nodes.heard if self._desired.handshakes else float("inf")
            wait = retries.next() if self.trouble else min(self._answer_at or due, due) - clock.now()
            await clock.wait(self._wake, min(60, max(wait, _PAUSE)))
            if await self.sync() or self.trouble:
                await asyncio.sleep(_PAUSE)  # so that a fight with another writer stays slow
            if not self.trouble:
                retries.reset()

    async def sync(self) -> bool:
        """Writes whatever differs, and returns whether it wrote anything."""
        async with self._syncing:
            wrote = False
            errors = []
            for write in (self._write_taints, self._write_annotations, self._write_status, self._write_health):
                try:
                    if node := self._cluster.node:
                        wrote |= await write(node)
                except ApiError as error:
                    errors.append(error)
            if errors and not self.trouble:
                log.warning("the Node cannot be updated, and will be tried again: %s", errors[0])
            self.trouble = str(errors[0]) if errors else None
            self._update_problems([error for error in errors if error.denied])
            return wrote

    def _update_problems(self, denials: list[ApiError]) -> None:
        remedy = "check the daemon's ClusterRole, admission policies on Nodes, and the size of the Node's annotations"
        problems = [Problem("NodeUpdateDenied", f"{error}; {remedy}", blocking=True) for error in denials[:1]]
        if (node := self._cluster.node) and (reason := self._why_leave_out_optional(node)):
            keys = sorted([*self._desired.optional, *([DEVICES] if self._denial() else [])])
            message = f"{', '.join(keys)} is left out, because {reason}; the devices are offered"
            problems.append(Problem("AnnotationLeftOut", message))
        if self._health_denied:
            message = f"the condition {conditions.HEALTHY} is left out: {self._health_denied[0]}; {remedy}"
            problems.append(Problem("ConditionLeftOut", message))
        if problems != self.problems:
            self.problems = problems
            self._on_problems(problems)

    def _denial(self) -> str | None:
        return self._optional_denied[0] if self._optional_denied and clock.now() < self._optional_denied[1] else None

    def _why_leave_out_optional(self, node: Node) -> str | None:
        if self._desired.optional and not fits({**node.annotations, **self._desired.annotations}):
            return f"a Node's annotations hold {_ANNOTATIONS_LIMIT >> 10} KiB at most"
        return self._denial()

    async def _write_annotations(self, node: Node) -> bool:
        if self._desired.handshakes and clock.now() - self._cluster.nodes.heard >= _RECHECK_SECONDS:
            node = await self._cluster.read_node()
        changes = self._annotation_changes(node, with_optional=not self._why_leave_out_optional(node))
        own = self._description_changes(node)
        try:
            return await self._annotate(changes, own)
        except ApiError as error:
            if not error.denied or not (own or any(changes.get(key) for key in self._desired.optional)):
                raise
            await self._annotate(self._annotation_changes(node, with_optional=False), {})
            self._optional_denied = f"it was denied ({error})", clock.now() + _RETRY_DENIED_SECONDS
            return True

    def _description_changes(self, node: Node) -> Json:
        annotations = {**node.annotations, **self._desired.annotations}
        needed = {key: value for key, value in annotations.items() if key not in self._desired.optional}
        wanted = self._desired.description | {
            "annotations": self._desired.description.get("annotations", {}) | self._added
        }
        return {} if self._denial() or not fits(needed) else description.changes(node, wanted)

    async def _annotate(self, changes: Mapping[str, str | None], own: Json) -> bool:
        if changes or own:
            annotations = {**changes, **own.get("annotations", {})}
            await self._cluster.patch_node({"metadata": {**own, "annotations": annotations}})
        if self._desired.handshakes & changes.keys():
            self._answer_at = None
        return bool(changes or own)

    def _annotation_changes(self, node: Node, with_optional: bool) -> dict[str, str | None]:
        desired = self._desired
        handshake = self._handshake
        wanted = desired.annotations | ({} if with_optional else dict.fromkeys(desired.optional))
        changes = {key: value for key, value in wanted.items() if node.annotations.get(key) != value}
        values = [node.annotations.get(key, "") for key in desired.handshakes]
        if not any(map(handshake.is_request, values)):
            self._answer_at = None if values else self._answer_at
        elif self._answer_at is None:
            self._answer_at = clock.now() + random.uniform(*ANSWER_SECONDS)
        due = self._answer_at is not None and clock.now() >= self._answer_at
        if changes or due or not all(handshake.is_answer(value) or handshake.is_request(value) for value in values):
            changes |= dict.fromkeys(desired.handshakes, handshake.answer(datetime.now(UTC)))
        return changes

    async def _write_taints(self, node: Node) -> bool:
        desired = self._desired.taints
        present = {taint.get("key") for taint in node.taints}
        if all((key in present) == wanted for key, wanted in desired.items()):
            return False
        taints = [taint for taint in node.taints if taint.get("key") not in desired]
        taints += [{"key": key, "effect": "NoSchedule"} for key, wanted in desired.items() if wanted]
        # The list is replaced whole, so the write must not cross someone else's.
        unchanged = {"op": "test", "path": "/spec/taints", "value": list(node.taints) or None}
        replacement = {"op": "add", "path": "/spec/taints", "value": taints}
        try:
            await self._cluster.patch_node([unchanged, replacement], kind=JSON_PATCH)
        except ApiError as error:
            if error.status != 422 or (await self._cluster.read_node()).taints == node.taints:
                raise
        return True

    async def _write_status(self, node: Node) -> bool:
        now = _timestamp()
        raised = {"status": "True", "reason": "DeviceUnhealthy", "lastHeartbeatTime": now, "lastTransitionTime": now}
        alarms = [
            {"type": name, **({**raised, "message": message} if message else {"$patch": "delete"})}
            for name, message in self._desired.conditions.items()
            if node.conditions.get(name) != message
        ]
        amounts = {name: amount for name, amount in self._desired.capacity.items() if node.capacity.get(name) != amount}
        capacity = {name: None if amount is None else str(amount) for name, amount in amounts.items()}
        removed = {name: None for name, amount in amounts.items() if amount is None}
        parts = ("conditions", alarms), ("capacity", capacity), ("allocatable", removed)
        status = {key: value for key, value in parts if value}
        if status:
            await self._cluster.patch_node({"status": status}, "/status", STRATEGIC_PATCH)
        return bool(status)

    async def _write_health(self, node: Node) -> bool:
        """Writes the conditions that tell of faults. No pod depends on them, so a denial only leaves them out."""
        if "labels" not in self._desired.description or (self._health_denied and clock.now() < self._health_denied[1]):
            return False
        self._health_denied = None
        if not (entries := conditions.patch(node.conditions, self._health, _timestamp())):
            return False
        try:
            await self._cluster.patch_node({"status": {"conditions": entries}}, "/status", STRATEGIC_PATCH)
        except ApiError as error:
            if not error.denied:
                raise
            self._health_denied = str(error), clock.now() + _RETRY_DENIED_SECONDS
        return True
