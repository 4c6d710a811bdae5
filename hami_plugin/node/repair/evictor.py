"""Evicts the pods of faulty devices, and tries again while a PodDisruptionBudget forbids it."""

import math
from collections.abc import Collection

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.kube import eviction
from hami_plugin.kube.api import Api
from hami_plugin.model.pods import Pod


class Evictor:
    """Sends each pod's eviction at most once in `pause` seconds, and remembers the answers by uid."""

    def __init__(self, api: Api, pause: float) -> None:
        self._api = api
        self._pause = pause
        self._asked_at: dict[str, float] = {}
        self.refusals: dict[str, str] = {}

    async def evict(self, pod: Pod) -> bool:
        """Asks for a pod's eviction if that is due, and returns whether this call has evicted it."""
        if pod.terminating:
            self.refusals.pop(pod.uid, None)
            return False
        if eviction.is_static(pod):
            self.refusals[pod.uid] = eviction.STATIC_POD
            return False
        if clock.now() - self._asked_at.get(pod.uid, -math.inf) < self._pause:
            return False
        self._asked_at[pod.uid] = clock.now()
        self.refusals.pop(pod.uid, None)
        try:
            await self._api.call("POST", *eviction.request(pod))
        except ApiError as error:
            if refusal := eviction.why_refused(error):
                self.refusals[pod.uid] = refusal
            return False
        return True

    def keep_only(self, uids: Collection[str]) -> None:
        self._asked_at = {uid: when for uid, when in self._asked_at.items() if uid in uids}
        self.refusals = {uid: refusal for uid, refusal in self.refusals.items() if uid in uids}
