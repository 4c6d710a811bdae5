"""Node and pod Events, sent in the background and rationed so that no fault floods the cluster."""

import asyncio
import collections
import logging
import time
from datetime import UTC, datetime

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.api import Api
from hami_plugin.model.pods import Json, Pod
from hami_plugin.text import printable

log = logging.getLogger(__name__)
BURST = 30
REFILL_SECONDS = 10.0
_BACKLOG = 100


class Events:
    """Queues Events, merges repeats, and sends them at a bounded rate."""

    def __init__(self, api: Api, node_name: str) -> None:
        self._api = api
        self._node = node_name
        # There are two queues, so that a storm of refused pods cannot crowd out the node's own faults.
        self._queues: dict[str, collections.deque[Json]] = {
            kind: collections.deque(maxlen=_BACKLOG) for kind in ("Node", "Pod")
        }
        self._waiting = {kind: asyncio.Event() for kind in self._queues}

    def on_node(self, reason: str, message: str, warning: bool = True) -> None:
        # The kubelet, too, gives the node's name as its uid, and `kubectl describe` looks for that.
        self._add({"kind": "Node", "name": self._node, "uid": self._node}, reason, message, warning)

    def on_pod(self, pod: Pod, reason: str, message: str) -> None:
        subject = {"kind": "Pod", "apiVersion": "v1", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        self._add(subject, reason, message, True)

    def _add(self, subject: Json, reason: str, message: str, warning: bool) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"name": f"{subject['name'][:200].rstrip('.-')}.{time.time_ns():x}"},
            "involvedObject": subject,
            "reason": reason,
            "message": printable(message, 1000),
            "type": "Warning" if warning else "Normal",
            "source": {"component": "hami-plugin", "host": self._node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        queue = self._queues[subject["kind"]]
        for queued in list(queue):
            if (queued["involvedObject"], queued["message"]) == (subject, event["message"]):
                queue.remove(queued)
                event["count"] = queued["count"] + 1
                event["firstTimestamp"] = queued["firstTimestamp"]
        queue.append(event)
        self._waiting[subject["kind"]].set()

    async def run(self) -> None:
        await asyncio.gather(*map(self._send, self._queues))

    async def _send(self, kind: str) -> None:
        queue = self._queues[kind]
        earliest = 0.0
        last_status = None
        while True:
            await self._waiting[kind].wait()
            await asyncio.sleep(max(0, earliest - clock.now()))
            event = queue[0]
            try:
                namespace = event["involvedObject"].get("namespace", "default")
                await self._api.call("POST", f"/api/v1/namespaces/{namespace}/events", event)
                last_status = None
            except ApiError as error:
                if error.denied and error.status != last_status:
                    log.warning(
                        "%s Events are lost, so see this log instead; allow `create` on events: %s", kind, error
                    )
                last_status = error.status
                if not 400 <= error.status < 500 or error.status == 429:
                    await asyncio.sleep(3)
                    continue
            earliest = max(earliest, clock.now() - (BURST - 1) * REFILL_SECONDS) + REFILL_SECONDS
            if event in queue:
                queue.remove(event)
            if not queue:
                self._waiting[kind].clear()
