"""Creates the canary pods, watches them until they have printed their output or cannot, and removes them."""

import contextlib
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from hami_plugin.diagnostics.sources import PodDetails
from hami_plugin.diagnostics.verify import plan, script
from hami_plugin.diagnostics.verify.plan import CanarySettings, Plan
from hami_plugin.diagnostics.why import refusal_in
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import RESOURCES, Api, claim_path, pod_path
from hami_plugin.model.pods import Json, Pod
from hami_plugin.vendors.canary import CanaryOutput, CheckResult

_POLL_SECONDS = 0.5
_REMOVAL_SECONDS = 30
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


@dataclass
class CanaryPod:
    """One canary, and what is known of it so far."""

    key: str
    plan: Plan
    raw: Json = field(default_factory=dict)
    events: list[Json] = field(default_factory=list)
    log: str = ""
    output: CanaryOutput | None = None
    trouble: CheckResult | None = None  # why it has printed nothing, while `output` is None
    hopeless: bool = False


class CanaryPods:
    """Every canary of one run."""

    def __init__(self, api: Api, node: str, setting: CanarySettings) -> None:
        self._api = api
        self._node = node
        self._setting = setting
        self._namespace = f"namespaces/{quote(setting.namespace, safe='')}"
        self._prefix = f"hami-verify-{secrets.token_hex(3)}"
        self.all: list[CanaryPod] = []

    def create(self, planned: Plan) -> None:
        for limits in planned.limits:
            name = f"{self._prefix}-{len(self.all)}"
            # It is listed before it is created, since the API server's answer can be lost.
            self.all.append(CanaryPod(f"{self._setting.namespace}/{name}", planned))
            manifest = plan.pod_manifest(name, self._node, planned, limits, self._setting)
            pod = self._api.request("POST", f"/api/v1/{self._namespace}/pods", manifest)
            if planned.register.uses_dra:
                claim = plan.claim_manifest(pod, planned, limits)
                self._api.request("POST", f"{RESOURCES}/{self._namespace}/resourceclaims", claim)

    def watch(self, deadline: float) -> None:
        """Polls the canaries until each has printed its output or cannot start, or the deadline passes."""
        while waiting := [canary for canary in self.all if not canary.output and not canary.hopeless]:
            time.sleep(_POLL_SECONDS)
            for canary in waiting:
                try:
                    self._look(canary)
                except ApiError as error:
                    remedy = "check your rights to pods, their logs and Events, and that `kubectl logs` works there"
                    canary.trouble = _failed(str(error), remedy)
                    canary.hopeless = error.status in (403, 404)
            if time.monotonic() > deadline:
                return

    def _look(self, canary: CanaryPod) -> None:
        canary.raw = self._api.request("GET", pod_path(canary.key))
        if canary.raw["status"].get("phase") == "Running":
            canary.log = self._api.text(f"{pod_path(canary.key)}/log?limitBytes=200000")
            canary.output = script.read_log(canary.log)
            canary.trouble = _failed("its CLI does not answer", "check the driver on the node")
            return
        about_it = f"involvedObject.uid={canary.raw['metadata']['uid']}"
        canary.events = list(self._api.pages(f"/api/v1/{self._namespace}/events", fieldSelector=about_it))
        details = PodDetails.parse(Pod.parse(canary.raw), canary.raw)
        said = _most_telling(canary, details)
        final = _why_it_cannot_start(canary, details, said)
        canary.hopeless = final is not None
        canary.trouble = final or _why_it_is_late(details, said, self._node)

    def remove(self) -> list[str]:
        """Deletes the canaries and their claims, and returns the pods that may be left."""
        for canary in self.all:
            for path in (pod_path(canary.key), *([claim_path(canary.key)] if canary.plan.register.uses_dra else [])):
                with contextlib.suppress(ApiError):
                    self._api.request("DELETE", path, timeout=10)
        deadline = time.monotonic() + _REMOVAL_SECONDS
        left = [canary.key for canary in self.all]
        while (left := list(filter(self._may_exist, left))) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return left

    def _may_exist(self, key: str) -> bool:
        """Tells whether the pod may still exist, and deletes it again if the first request was lost."""
        try:
            if not self._api.request("GET", pod_path(key))["metadata"].get("deletionTimestamp"):
                self._api.request("DELETE", pod_path(key), timeout=10)
        except ApiError as error:
            return error.status not in (403, 404)
        return True


def _failed(message: str, remedy: str) -> CheckResult:
    return CheckResult("start", "failed", message, remedy)


def _states(canary: CanaryPod, kind: str) -> list[Json]:
    states = (container.get("state") or {} for container in canary.raw["status"].get("containerStatuses") or ())
    return [state[kind] for state in states if kind in state]


def _most_telling(canary: CanaryPod, details: PodDetails) -> str:
    """Returns the message that best explains why the canary does not run."""
    warnings = [event.get("message") or "" for event in canary.events if event.get("type") == "Warning"]
    refusals = filter(refusal_in, warnings)
    endings = [state.get("message") or "" for state in _states(canary, "terminated")]
    return next(filter(None, [*refusals, details.message, *endings, *reversed(warnings)]), "")


def _why_it_cannot_start(canary: CanaryPod, details: PodDetails, said: str) -> CheckResult | None:
    hint = canary.plan.register.scheme.bypass_hint
    if reason := refusal_in(said):
        return _failed(reason, "mend that; `hami-plugin doctor` on the node may say more")
    if any(state.get("reason") in _NO_IMAGE for state in _states(canary, "waiting")):
        return _failed(said, "pass --image with one that the node can pull, and that has glibc and sh")
    if details.pod.finished:
        return _failed(f"it ended early: {said}", "check the container runtime's log on the node")
    if details.scheduler == "default-scheduler" and hint and not details.pod.node:
        remedy = f"{hint} Or pass --scheduler-name."
        return _failed("it waits for the default scheduler, which cannot share devices", remedy)
    return None


def _why_it_is_late(details: PodDetails, said: str, node: str) -> CheckResult:
    if details.pod.node:
        return _failed(f"it did not start in time: {said}", "raise --timeout, or see the kubelet's log")
    remedy = f"check that {details.scheduler} runs, and see `kubectl hami inspect {node}`"
    return _failed(f"it was not scheduled in time: {said or 'no scheduler looked at it'}", remedy)
