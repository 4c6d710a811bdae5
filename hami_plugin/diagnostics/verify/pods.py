"""Creates a node's canary pods, watches them until they have printed their output or cannot, and removes them."""

import contextlib
import math
import secrets
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from hami_plugin.diagnostics.verify import manifests, script, startup
from hami_plugin.diagnostics.verify.manifests import CanarySettings
from hami_plugin.diagnostics.verify.plan import Plan
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import RESOURCES, Api, claim_path, pod_path
from hami_plugin.model.pods import Json
from hami_plugin.vendors.canary import CanaryOutput

_POLL_SECONDS = 0.25
_TURN_SECONDS = 20
_REMOVAL_SECONDS = 30
_QUOTA_LAG_SECONDS = 15  # a quota counts a pod for a moment after it is gone
_REFUSED = (400, 403, 422)


class QuotaExceeded(ApiError):
    """The namespace's quota admits no further canary now."""


@dataclass
class Run:
    """What the threads of one `verify` share."""

    api: Api
    interrupted: threading.Event = field(default_factory=threading.Event)
    left_behind: list[str] = field(default_factory=list)  # the pods that could not be seen to go
    last_canary_seen: float = -math.inf

    def pause(self, polls: int = 1) -> None:
        """Waits between two polls. Raises KeyboardInterrupt once the user has interrupted the command."""
        if self.interrupted.wait(polls * _POLL_SECONDS):
            raise KeyboardInterrupt

    def may_free_quota(self) -> bool:
        """Tells whether any node has a canary, or had one a moment ago."""
        return time.monotonic() < self.last_canary_seen + _QUOTA_LAG_SECONDS


@dataclass
class CanaryPod:
    """One canary, and what is known of it so far."""

    key: str
    plan: Plan
    restricted: bool = False  # it does not run as root
    deadline: float = 0
    raw: Json = field(default_factory=dict)
    events: list[Json] = field(default_factory=list)
    log: str = ""
    output: CanaryOutput | None = None
    trouble: startup.Trouble | None = None  # why it has printed nothing, while `output` is None

    @property
    def is_settled(self) -> bool:
        return bool(self.output or (self.trouble and (self.trouble.is_final or time.monotonic() > self.deadline)))


class CanaryPods:
    """The canaries of one node."""

    def __init__(self, run: Run, node: str, settings: CanarySettings) -> None:
        self._run = run
        self._api = run.api
        self._node = node
        self._settings = settings
        self._namespace = f"namespaces/{quote(settings.namespace, safe='')}"
        self._prefix = f"hami-verify-{secrets.token_hex(4)}"
        self._restricted = False
        self._takes_turns = True
        self._made = 0
        self.live: list[CanaryPod] = []

    def create(self, plan: Plan) -> None:
        """Creates a canary. Raises QuotaExceeded if the quota is full of this node's canaries, or of other pods."""
        self._await_turn()
        retried = False
        while True:
            try:
                self._submit(plan)
                return
            except ApiError as error:
                if error.status in (*_REFUSED, 409) and "quota" in str(error).lower():
                    if self.live or (retried and not self._run.may_free_quota()):
                        raise QuotaExceeded(str(error), error.status) from None
                    retried = True
                    self._run.pause(4)
                elif error.status in _REFUSED and not self._restricted:
                    # Root is tried first, because some drivers close their device files to other users.
                    self._restricted = True
                else:
                    raise

    def _await_turn(self) -> None:
        """Waits until the kubelet has taken the last canary. After one that it does not take, none waits.

        HAMi's node lock sends a pod that arrives meanwhile into a long back-off. The scheduler of Kubernetes 1.34 can
        count a claim twice while it binds it, and does not try again for minutes a pod that this has turned down.
        """
        deadline = time.monotonic() + _TURN_SECONDS
        while self._takes_turns and self.live and not (last := self.live[-1]).raw["status"].get("startTime"):
            self._run.pause()
            self._look(last)
            if not last.raw["status"].get("startTime"):
                self._takes_turns = not last.is_settled and time.monotonic() < deadline

    def _submit(self, plan: Plan) -> None:
        name = f"{self._prefix}-{self._made}"
        deadline = time.monotonic() + self._settings.seconds
        canary = CanaryPod(f"{self._settings.namespace}/{name}", plan, self._restricted, deadline)
        self.live.append(canary)  # before it is created, since the API server's answer can be lost
        try:
            manifest = manifests.pod(name, self._node, plan, self._settings, self._restricted)
            canary.raw = self._api.request("POST", f"/api/v1/{self._namespace}/pods", manifest)
            self._made += 1
            if plan.register.uses_dra:
                claim = manifests.claim(canary.raw, plan)
                self._api.request("POST", f"{RESOURCES}/{self._namespace}/resourceclaims", claim)
        except ApiError as error:
            if 400 <= error.status < 500:
                self.live.pop()
                self._remove([canary] if canary.raw else [])
            raise
        self._run.last_canary_seen = time.monotonic()

    def watch(self) -> None:
        """Polls the canaries until each has printed its output, cannot start, or is past its deadline."""
        waiting = [canary for canary in self.live if not canary.output]
        while waiting:
            self._run.pause(2)
            for canary in waiting:
                self._look(canary)
            waiting = [canary for canary in waiting if not canary.is_settled]

    def _look(self, canary: CanaryPod) -> None:
        self._run.last_canary_seen = time.monotonic()
        try:
            canary.raw = self._api.request("GET", pod_path(canary.key))
            if canary.raw["status"].get("phase") == "Running":
                canary.log = self._api.text(f"{pod_path(canary.key)}/log?limitBytes=200000")
                canary.output = script.read_log(canary.log)
                message = "the canary runs, but a call to the driver does not return"
                canary.trouble = startup.failure(message, "check the driver on the node, or raise --timeout")
                return
            about_it = f"involvedObject.uid={canary.raw['metadata']['uid']}"
            canary.events = list(self._api.pages(f"/api/v1/{self._namespace}/events", fieldSelector=about_it))
            hint = canary.plan.register.scheme.bypass_hint
            canary.trouble = startup.explain(canary.raw, canary.events, self._node, hint)
        except ApiError as error:
            remedy = "check your rights to pods, their logs and Events, and that `kubectl logs` works on the node"
            canary.trouble = startup.failure(str(error), remedy, is_final=error.status in (403, 404))

    def remove(self) -> None:
        """Deletes every canary with its claim, and waits until they are gone."""
        canaries, self.live = self.live, []
        self._takes_turns = True
        if canaries:
            # Until they are gone, the other nodes must go on waiting for their part of the quota.
            self._run.last_canary_seen = time.monotonic() + _REMOVAL_SECONDS
            self._remove(canaries)
            self._run.last_canary_seen = time.monotonic()

    def _remove(self, canaries: list[CanaryPod]) -> None:
        for canary in canaries:
            for path in (pod_path(canary.key), *([claim_path(canary.key)] if canary.plan.register.uses_dra else [])):
                with contextlib.suppress(ApiError):
                    self._api.request("DELETE", path, timeout=10)
        deadline = time.monotonic() + _REMOVAL_SECONDS + len(canaries)
        left = [canary.key for canary in canaries]
        while (left := list(filter(self._may_exist, left))) and time.monotonic() < deadline:
            time.sleep(2 * _POLL_SECONDS)
        self._run.left_behind.extend(left)

    def _may_exist(self, key: str) -> bool:
        """Tells whether the pod may still exist, and deletes it again if the first request was lost."""
        try:
            if not self._api.request("GET", pod_path(key))["metadata"].get("deletionTimestamp"):
                self._api.request("DELETE", pod_path(key), timeout=10)
        except ApiError as error:
            return error.status not in (403, 404)
        return True
