"""Writes an allocation's outcome on the pod, and frees the node for the next one.

Invariant: an outcome is on its pod, or in the state directory, before Allocate returns. It leaves there only when it is
written or its pod is gone. Each pod has a writer of its own, so one that is denied holds up no other.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.locks import Locks
from hami_plugin.frontends.device_plugin.rivals import PluginRivals
from hami_plugin.host.state import StateFile
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Pod
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.schedulers.segments import Segment

log = logging.getLogger(__name__)
_WAIT_SECONDS = 2.0  # the kubelet admits no other pod meanwhile
_LONGEST_BACK_OFF = 60.0


@dataclass(eq=False)
class Outcomes:
    """Records outcomes. A failure here never fails a pod: its edits are right, and the write is made up later."""

    scheduler: Scheduler
    rivals: PluginRivals
    cluster: NodeClient
    allocations: CheckpointAllocations
    locks: Locks
    overdue: StateFile  # annotations by pod uid

    def __post_init__(self) -> None:
        self._unwritten: dict[str, dict[str, str]] = {}
        self._writers: dict[str, asyncio.Task[None]] = {}

    async def served(self, resource: Resource, pod: Pod, segment: Segment, edits: ContainerEdits) -> None:
        scheduler = self.scheduler
        ours = [asked for asked in self.rivals.uncontested() if pod.requesting(asked.name)]
        done = not scheduler.others_pending(pod, ours) and all(
            self.allocations.is_served(pod, container, asked.name)
            for asked in ours
            for container in pod.requesting(asked.name)
        )
        ending = scheduler.ending(ours, success=True) if done else {}
        await self._record(pod, scheduler.served(resource, pod, segment, edits) | ending, release=done)

    async def refused(self, resource: Resource, pod: Pod) -> None:
        await self._record(pod, self.scheduler.ending([resource], success=False), release=True)

    def resume(self) -> None:
        """Takes up what an earlier or a departing daemon could not write."""
        if self.cluster.trouble:
            return
        pods = {pod.uid: pod for pod in self.cluster.pods.items.values()}
        for uid, annotations in self._stored().items():
            if uid in pods and uid not in self._writers:
                self._start_writer(pods[uid], annotations)
            elif uid not in pods:
                self._store(uid, None)

    async def _record(self, pod: Pod, annotations: Mapping[str, str], release: bool) -> None:
        earlier = self._unwritten.get(pod.uid) or self._stored().get(pod.uid, {})
        writer = self._start_writer(pod, {**earlier, **annotations})
        await asyncio.wait([writer, *([self.locks.release_for(pod)] if release else [])], timeout=_WAIT_SECONDS)
        if pod.uid in self._unwritten:
            log.warning("the outcome for %s is not on the pod yet, and is kept until it is", pod.key)
            self._store(pod.uid, self._unwritten[pod.uid])

    def _start_writer(self, pod: Pod, annotations: dict[str, str]) -> asyncio.Task[None]:
        self._unwritten[pod.uid] = annotations
        if pod.uid not in self._writers:
            self._writers[pod.uid] = asyncio.create_task(self._write(pod))
        return self._writers[pod.uid]

    async def _write(self, pod: Pod) -> None:
        retries = clock.Backoff(0.25, _LONGEST_BACK_OFF)
        warned = False
        try:
            while not (self._unwritten[pod.uid].items() <= pod.annotations.items() or self._is_gone(pod)):
                annotations = self._unwritten[pod.uid]
                try:
                    await self.cluster.annotate_pod(pod, annotations)
                    pod = replace(pod, annotations={**pod.annotations, **annotations})
                except ApiError as error:
                    if error.status == 404:
                        break
                    if error.denied and not warned and not self._is_gone(pod):
                        warned = True
                        message = (
                            "the result of its allocation cannot be written to its annotations yet, and the "
                            f"daemon keeps trying: {error}"
                        )
                        log.warning("%s: %s", pod.key, message)
                        self.cluster.events.on_pod(pod, "OutcomeNotRecorded", message)
                    await asyncio.sleep(min(retries.next(), _LONGEST_BACK_OFF if error.denied else 4))
            self._store(pod.uid, None)
        finally:
            del self._unwritten[pod.uid], self._writers[pod.uid]

    def _is_gone(self, pod: Pod) -> bool:
        """Tells from the cache whether a pod is gone, since a namesake and an admission policy both answer 422."""
        current = self.cluster.pods.items.get(pod.key)
        return current is None or current.uid != pod.uid

    def _stored(self) -> dict[str, dict[str, str]]:
        return self.overdue.load_as(dict[str, dict[str, str]], {})

    def _store(self, uid: str, annotations: Mapping[str, str] | None) -> None:
        stored = self._stored()
        if annotations is not None or uid in stored:
            stored.pop(uid, None)
            self.overdue.save(stored if annotations is None else stored | {uid: dict(annotations)})
