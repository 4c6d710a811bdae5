"""The canaries in the cluster: made, watched until they have spoken or cannot, and removed."""

import contextlib
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from hami_plugin.diagnostics.sources import Story
from hami_plugin.diagnostics.verify import plan, script
from hami_plugin.diagnostics.verify.plan import Plan, Setting
from hami_plugin.diagnostics.why import refusal_in
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import RESOURCES, Api, claim_path, pod_path
from hami_plugin.model.pods import Json, Pod
from hami_plugin.vendors.canary import CheckResult, Inside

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
    inside: Inside | None = None
    trouble: CheckResult | None = None  # why it has not spoken, while `inside` is None
    hopeless: bool = False


class CanaryPods:
    """Every canary of one run."""

    def __init__(self, api: Api, node: str, setting: Setting) -> None:
        self._api = api
        self._node = node
        self._setting = setting
        self._namespace = f"namespaces/{quote(setting.namespace, safe='')}"
        self._prefix = f"hami-verify-{secrets.token_hex(3)}"
        self.all: list[CanaryPod] = []

    def create(self, planned: Plan) -> None:
        for limits in planned.limits:
            name = f"{self._prefix}-{len(self.all)}"
            self.all.append(
                CanaryPod(f"{self._setting.namespace}/{name}", planned)
            )  # first, since an answer can be lost
            manifest = plan.pod_manifest(name, self._node, planned, limits, self._setting)
            pod = self._api.request("POST", f"/api/v1/{self._namespace}/pods", manifest)
            if planned.register.uses_dra:
                claim = plan.claim_manifest(pod, planned, limits)
                self._api.request("POST", f"{RESOURCES}/{self._namespace}/resourceclaims", claim)

    def watch(self, deadline: float) -> None:
        while waiting := [canary for canary in self.all if not canary.inside and not canary.hopeless]:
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
            canary.inside = script.read_log(canary.log)
            canary.trouble = _failed("its CLI does not answer", "check the driver on the node")
            return
        about_it = f"involvedObject.uid={canary.raw['metadata']['uid']}"
        canary.events = list(self._api.pages(f"/api/v1/{self._namespace}/events", fieldSelector=about_it))
        story = Story.parse(Pod.parse(canary.raw), canary.raw)
        said = _most_telling(canary, story)
        final = _why_it_cannot_start(canary, story, said)
        canary.hopeless = final is not None
        canary.trouble = final or _why_it_is_late(story, said, self._node)

    def remove(self) -> list[str]:
        """Returns the pods that may be left."""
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
        """One whose removal was lost is asked to go again."""
        try:
            if not self._api.request("GET", pod_path(key))["metadata"].get("deletionTimestamp"):
                self._api.request("DELETE", pod_path(key), timeout=10)
        except ApiError as error:
            return error.status not in (403, 404)
        return True


def _failed(message: str, remedy: str) -> CheckResult:
    return CheckResult("start", "failed", message, remedy)


def _states(canary: CanaryPod, kind: str) -> list[Json]:
    states = (each.get("state") or {} for each in canary.raw["status"].get("containerStatuses") or ())
    return [each[kind] for each in states if kind in each]


def _most_telling(canary: CanaryPod, story: Story) -> str:
    warnings = [each.get("message") or "" for each in canary.events if each.get("type") == "Warning"]
    refusals = filter(refusal_in, warnings)
    endings = [each.get("message") or "" for each in _states(canary, "terminated")]
    return next(filter(None, [*refusals, story.said, *endings, *reversed(warnings)]), "")


def _why_it_cannot_start(canary: CanaryPod, story: Story, said: str) -> CheckResult | None:
    hint = canary.plan.register.scheme.bypass_hint
    if reason := refusal_in(said):
        return _failed(reason, "mend that; `hami-plugin doctor` on the node may say more")
    if any(each.get("reason") in _NO_IMAGE for each in _states(canary, "waiting")):
        return _failed(said, "pass --image with one that the node can pull, and that has glibc and sh")
    if story.pod.finished:
        return _failed(f"it ended early: {said}", "check the container runtime's log on the node")
    if story.scheduler == "default-scheduler" and hint and not story.pod.node:
        remedy = f"{hint} Or pass --scheduler-name."
        return _failed("it waits for the default scheduler, which cannot share devices", remedy)
    return None


def _why_it_is_late(story: Story, said: str, node: str) -> CheckResult:
    if story.pod.node:
        return _failed(f"it did not start in time: {said}", "raise --timeout, or see the kubelet's log")
    remedy = f"check that {story.scheduler} runs, and see `kubectl hami inspect {node}`"
    return _failed(f"it was not scheduled in time: {said or 'no scheduler looked at it'}", remedy)
