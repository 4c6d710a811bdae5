"""Explains why a canary does not run, from its Pod and its Events. Pure functions."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.diagnostics.sources import PodDetails
from hami_plugin.diagnostics.why import refusal_in
from hami_plugin.model.pods import Json, Pod
from hami_plugin.vendors.canary import CheckResult

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_NODE_FULL = re.compile(r"Insufficient (cpu|memory)\b|Too many pods")


class Trouble(NamedTuple):
    """Why a canary has printed no result, and whether waiting longer is pointless."""

    result: CheckResult
    is_final: bool = False


def failure(message: str, remedy: str, is_final: bool = False) -> Trouble:
    return Trouble(CheckResult("start", "failed", message, remedy), is_final)


def _states(raw: Json, kind: str) -> list[Json]:
    states = (container.get("state") or {} for container in raw["status"].get("containerStatuses") or ())
    return [state[kind] for state in states if kind in state]


def _most_telling(raw: Json, details: PodDetails, events: Sequence[Json]) -> str:
    """Returns the message that best explains why the canary does not run."""
    warnings = [event.get("message") or "" for event in events if event.get("type") == "Warning"]
    refusals = filter(refusal_in, warnings)
    endings = [state.get("message") or state.get("reason") or "" for state in _states(raw, "terminated")]
    return next(filter(None, [*refusals, details.message, *endings, *reversed(warnings)]), "")


def explain(raw: Json, events: Sequence[Json], node: str, bypass_hint: str) -> Trouble:
    """Returns why a pod is not running. `bypass_hint` is set where the default scheduler cannot place it."""
    details = PodDetails.parse(Pod.parse(raw), raw)
    said = _most_telling(raw, details, events)
    if reason := refusal_in(said):
        return failure(reason, "correct what the message names; `hami-plugin doctor` on the node may say more", True)
    if any(state.get("reason") in _NO_IMAGE for state in _states(raw, "waiting")):
        return failure(said, "pass --image with an image that the node can pull, and that has glibc and sh", True)
    if details.pod.finished:
        return failure(f"the canary ended early: {said}", "check the container runtime's log on the node", True)
    if details.pod.node:
        return failure(f"the canary did not start in time: {said}", "raise --timeout, or see the kubelet's log")
    if details.scheduler == "default-scheduler" and bypass_hint:
        message = "the canary waits for the default scheduler, which cannot share devices"
        return failure(message, f"{bypass_hint} Or pass --scheduler-name.", True)
    if lack := _NODE_FULL.search(said):
        message = f"the node has no room for another pod ({lack[0]})"
        return Trouble(CheckResult("start", "skipped", message, "run verify again when the node is less busy"), True)
    remedy = f"check that {details.scheduler} runs, and see `kubectl hami inspect {node}`"
    return failure(f"the canary was not scheduled in time: {said or 'no scheduler looked at it'}", remedy)
