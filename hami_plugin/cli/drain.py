"""`hami-plugin drain` cordons one device and evicts only its pods."""

import argparse
import math
import sys
import time

from hami_plugin.cli import cordon, fleet
from hami_plugin.cli.output import OUTPUT, print_json
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, boolean, duration
from hami_plugin.diagnostics import holders
from hami_plugin.diagnostics.holders import Holders
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.kube import eviction
from hami_plugin.kube.api import Api, node_path, pod_path
from hami_plugin.model.pods import Node, Pod
from hami_plugin.text import printable

DRY_RUN = Option("dry-run", boolean, False, "only show which pods would be evicted")
FORCE = Option("force", boolean, False, "also evict pods that no controller would create again")
TIMEOUT = Option("timeout", duration, 0, "give up after this long, such as 10m; by default, wait for ever")
OPTIONS = (DRY_RUN, FORCE, TIMEOUT, OUTPUT, options.KUBECONFIG, fleet.CONTEXT, options.CONFIG_FILE)
EXAMPLE = "drain gpu-7 3 --timeout 10m"
add_arguments = cordon.add_arguments
_FIRST_PAUSE = 0.5
_UNMANAGED = "no controller would create it again; pass --force to evict it anyway"


class _Drain:
    """One run of the command. It prints each pod's state when that changes."""

    def __init__(self, flags: Flags, api: Api, node: str, device: str) -> None:
        self._flags = flags
        self._api = api
        self._node = node
        self._device = device
        self._said: dict[str, str] = {}
        self.evicted: dict[str, str] = {}  # keys by uid
        self.left_alone: dict[str, str] = {}  # reasons by uid

    def say(self, subject: str, state: str) -> None:
        if self._said.get(subject) != state:
            self._said[subject] = state
            stream = sys.stderr if self._flags[OUTPUT] == "json" else sys.stdout
            print(printable(f"{subject}: {state}"), file=stream, flush=True)

    def read(self) -> tuple[Holders, bool]:
        """Returns the device's pods, and whether the node's daemon has closed it to new ones."""
        found = fleet.read(self._flags, [self._node])
        report = found.reports[0]
        if not (device := report.described.get(self._device)):
            raise ConfigError(f"{self._node} no longer describes {self._device}; check its daemon, and run this again")
        return holders.of_device(found.objects, report, device), device.cordoned

    def may_evict(self, pod: Pod) -> bool:
        if pod.uid not in self.left_alone and (reason := self._why_left_alone(pod)):
            self.left_alone[pod.uid] = reason
            self.say(pod.key, f"left alone, because {reason}")
        return pod.uid not in self.left_alone

    def _why_left_alone(self, pod: Pod) -> str | None:
        if eviction.is_static(pod):
            return eviction.STATIC_POD
        if self._flags[FORCE] or pod.terminating:
            return None
        try:
            owners = self._api.request("GET", pod_path(pod.key))["metadata"].get("ownerReferences") or ()
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        return None if any(owner.get("controller") for owner in owners) else _UNMANAGED

    def _evict(self, pod: Pod) -> None:
        if pod.terminating:
            self.say(pod.key, self._said[pod.key] if pod.uid in self.evicted else "waiting for it to end")
            return
        try:
            self._api.request("POST", *eviction.request(pod))
        except ApiError as error:
            refusal = eviction.why_refused(error)
            if refusal and error.status != 429:  # such as a missing right, or several budgets for one pod
                raise ApiError(f"{pod.key} cannot be evicted: {refusal}", error.status) from None
            self.say(pod.key, f"waiting: {refusal}" if refusal else "gone")
            return
        self.evicted[pod.uid] = pod.key
        self.say(pod.key, "evicted; waiting for it to end")

    def run(self) -> tuple[Holders, bool]:
        """Evicts until only pods that must be left alone remain, or the time is up. Returns the last reading."""
        deadline = time.monotonic() + (self._flags[TIMEOUT] or math.inf)
        pause = _FIRST_PAUSE
        while True:
            found, is_closed = self.read()
            if is_closed:
                pods = list(filter(self.may_evict, found.pods))
                if not pods:
                    return found, is_closed
                for pod in pods:
                    self._evict(pod)
            else:  # until then, the pods that replace the evicted ones could be given this very device
                self.say(self._device, f"waiting for the daemon on {self._node} to close it to new pods")
            if time.monotonic() >= deadline:
                return found, is_closed
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(2 * pause, eviction.RETRY_SECONDS)


def main(flags: Flags, given: argparse.Namespace) -> int:
    api = fleet.connect(flags)
    device, _ = cordon.find_device(Node.parse(api.request("GET", node_path(given.node))), given.device)
    drain = _Drain(flags, api, given.node, device)
    if flags[DRY_RUN]:
        found, is_closed = drain.read()
        drain.say(device, "would be cordoned (dry run)")
        for pod in filter(drain.may_evict, found.pods):
            drain.say(pod.key, "would be evicted (dry run)")
        succeeded = not drain.left_alone and not found.unchecked
    else:
        cordon.set_cordon(api, given.node, device, close=True)
        drain.say(device, "cordoned")
        found, is_closed = drain.run()
        succeeded = is_closed and not found.pods and not found.unchecked
        reopen = f"`{given.program} uncordon {given.node} {device}` opens it again"
        remaining = f"; still held by {', '.join(pod.key for pod in found.pods)}" if found.pods else ""
        drain.say(device, f"{'drained' if succeeded else 'not drained'}{remaining}; {reopen}")
    for doubt in found.unchecked:
        drain.say("not checked", doubt)
    if flags[OUTPUT] == "json":
        pods = {"evicted": sorted(drain.evicted.values()), "remaining": sorted(pod.key for pod in found.pods)}
        print_json({"node": given.node, "device": device, "cordoned": is_closed, **pods, "unchecked": found.unchecked})
    return 0 if succeeded else 1
