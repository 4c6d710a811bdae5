"""Brings the kubelet's next try forward. After a failed call it waits a minute, unless the pod changes."""

import asyncio
import logging
import time

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube.client import NodeClient

log = logging.getLogger(__name__)
RETRY = "hami-plugin.io/retry"
_SETTLING_SECONDS = 1.0  # the kubelet reports a failed start a moment after it
_RETRY_SECONDS = 3.0


class Waker:
    """Annotates the pods that wait for their claims."""

    def __init__(self, cluster: NodeClient) -> None:
        self._cluster = cluster
        self._due = asyncio.Event()

    def wake(self) -> None:
        self._due.set()

    async def run(self) -> None:
        while True:
            await clock.wait(self._due, None)
            await asyncio.sleep(_SETTLING_SECONDS)
            try:
                await self._cluster.pods.refresh()
            except ApiError:
                await asyncio.sleep(_RETRY_SECONDS)
                self._due.set()
                continue
            pods = self._cluster.pods.items.values()
            for pod in [each for each in pods if each.awaits_claims and not each.finished and not each.terminating]:
                try:
                    await self._cluster.annotate_pod(pod, {RETRY: str(time.time_ns())})
                except ApiError as error:
                    log.info("%s is left to the kubelet's own retry: %s", pod.key, error)
