"""A local copy of this node, its pods or its slices, kept current by a watch.

Invariant: the copy holds every change up to `_complete_through`, and single objects may be newer. So whatever arrives
with an older version (a slow list, a late reply, a lagging event) is dropped, and nothing deleted comes back.
"""

import asyncio
import collections
import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Generic, TypeVar
from urllib.parse import urlencode

from hami_plugin import clock
from hami_plugin.errors import ApiError, SilentWatch
from hami_plugin.kube.api import Api
from hami_plugin.model.claims import ResourceSlice
from hami_plugin.model.pods import Json, Node, Pod
from hami_plugin.text import integer

T = TypeVar("T", Pod, Node, ResourceSlice)
log = logging.getLogger(__name__)
SILENCE_SECONDS = 100  # a bookmark comes about once a minute, but only if the server's version has moved on
_LONGEST_BACK_OFF = 3.0
_PAUSE_AFTER_LIST = 0.15
_PAUSE_AFTER_FAILED_LIST = 1.0


class Informer(Generic[T]):
    """Keeps a copy of the objects that one field selector picks, by key."""

    def __init__(self, api: Api, path: str, selector: str, parse: Callable[[Json], T]) -> None:
        self._api = api
        self._path = path
        self._selector = selector
        self._parse: Callable[[Json], T] = parse
        self.items: dict[str, T] = {}
        self.error: str | None = "the API server has not been reached yet"  # of the watch
        self.list_error: str | None = None
        self.heard = 0.0  # when anything last arrived
        self.watched_at = -math.inf  # when the watch last brought a change
        self.listed_at = -math.inf  # the copy is known to hold everything that happened before this moment
        self.listeners: list[Callable[[], None]] = []
        self.deleted: collections.deque[T] = collections.deque(maxlen=128)
        self._complete_through = 0
        self._changed = asyncio.Event()
        self._listing: asyncio.Task[None] | None = None
        self._next_list = 0.0

    @property
    def synced(self) -> bool:
        """Whether a list has succeeded at least once."""
        return self.listed_at > -math.inf

    def start(self) -> None:
        threading.Thread(target=self._follow, args=(asyncio.get_running_loop(),), daemon=True).start()

    def _url(self, **query: object) -> str:
        return f"{self._path}?{urlencode({'fieldSelector': self._selector, **query})}"

    async def refresh(self) -> None:
        """Lists the objects now, without waiting for the watch, for decisions that a stale copy could make wrong."""
        asked_at = clock.now()
        known_through = self._complete_through
        self._take_list(*self._parse_list(await self._api.call("GET", self._url())), asked_at, known_through)

    async def news(self, until: float) -> None:
        """Waits for the watch or for a list, whichever comes first. Lists go one at a time, and are paced."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._paced_refresh())
        change = asyncio.create_task(self._changed.wait())
        try:
            remaining = max(0, until - clock.now())
            await asyncio.wait([change, self._listing], timeout=remaining, return_when=asyncio.FIRST_COMPLETED)
        finally:
            change.cancel()

    async def _paced_refresh(self) -> None:
        await asyncio.sleep(max(0, self._next_list - clock.now()))
        try:
            await self.refresh()
            self.list_error = None
        except ApiError as error:
            self.list_error = str(error)
        finally:
            self._next_list = clock.now() + (_PAUSE_AFTER_FAILED_LIST if self.list_error else _PAUSE_AFTER_LIST)

    def put(self, raw: Json) -> T:
        """Takes in an object that a request returned, which may be ahead of the watch."""
        item = self._parse(raw)
        if self._is_newer(item):
            self._store(item)
        self._announce()
        return item

    async def changed(self, timeout: float) -> bool:
        """Waits for the next update of the copy, and returns whether it came in time."""
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._changed.wait(), timeout)
        return False

    def _parse_list(self, answer: Json) -> tuple[list[T], int]:
        return list(map(self._parse, answer.get("items") or ())), integer(answer["metadata"]["resourceVersion"]) or 0

    def _is_newer(self, item: T) -> bool:
        known = self.items.get(item.key)
        return item.version > self._complete_through and (known is None or item.version >= known.version)

    def _store(self, item: T) -> None:
        if (known := self.items.get(item.key)) and known.uid != item.uid:
            self.deleted.append(known)
        self.items[item.key] = item

    def _take_list(self, items: list[T], version: int, asked_at: float, known_through: int) -> None:
        restored = version < known_through  # only a store that was restored from a backup goes back
        if restored or version > self._complete_through or not self.synced:
            before = self.items
            newer = {} if restored else {key: item for key, item in before.items() if item.version > version}
            self.items = {item.key: item for item in items} | newer
            uids = {item.uid for item in self.items.values()}
            self.deleted.extend(item for item in before.values() if item.uid not in uids)
            self._complete_through = version
        self.listed_at = max(self.listed_at, asked_at)
        self._announce()

    def _take_event(self, item: T, deleted: bool) -> None:
        known = self.items.get(item.key)
        # A kubelet's heartbeat, or the echo of our own write, changes nothing that we read.
        same = not deleted and known is not None and replace(item, version=known.version) == known
        if self._is_newer(item):
            if deleted:
                self.items.pop(item.key, None)
                self.deleted.append(item)
            else:
                self._store(item)
        self._complete_through = max(self._complete_through, item.version)
        self.watched_at = clock.now()
        self._announce(to_listeners=not same)

    def _set_error(self, error: str | None) -> None:
        if error and not self.error:
            log.warning("lost the watch on %s: %s", self._path, error)
        changed = bool(error) != bool(self.error)
        self.error = error
        if changed:
            self._announce()

    def _announce(self, to_listeners: bool = True) -> None:
        self.heard = clock.now()
        self._changed.set()
        self._changed = asyncio.Event()
        if to_listeners:
            for listener in self.listeners:
                listener()

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """Lists and watches for ever, in a thread of its own. After a failure it lists again, as events may be lost."""
        backoff = clock.Backoff(0.1, _LONGEST_BACK_OFF)
        while not loop.is_closed():
            began = loop.time()
            try:
                version = self._list_for_watch(loop)
                while True:
                    version = self._watch(version, loop)
            except SilentWatch:
                pass  # the list tells a quiet cluster from a dead link
            except Exception as error:
                cause = str(error) if isinstance(error, ApiError) else f"its answer could not be used ({error!r})"
                if not (isinstance(error, ApiError) and error.status == 410):
                    with contextlib.suppress(RuntimeError):  # the loop has closed
                        loop.call_soon_threadsafe(self._set_error, cause)
            if loop.time() - began > 30:
                backoff.reset()
            time.sleep(backoff.next() * random.uniform(0.5, 1))

    def _list_for_watch(self, loop: asyncio.AbstractEventLoop) -> int:
        asked_at = loop.time()
        known_through = self._complete_through
        items, version = self._parse_list(self._api.request("GET", self._url(), timeout=60))
        loop.call_soon_threadsafe(self._take_list, items, version, asked_at, known_through)
        loop.call_soon_threadsafe(self._set_error, None)
        return version

    def _watch(self, version: int, loop: asyncio.AbstractEventLoop) -> int:
        began = loop.time()
        seconds = random.randint(600, 1200)
        url = self._url(watch="true", allowWatchBookmarks="true", resourceVersion=version, timeoutSeconds=seconds)
        for event in self._api.watch(url, SILENCE_SECONDS):
            if event["type"] == "ERROR":
                raise ApiError(str(event["object"].get("message")), event["object"].get("code") or 0)
            version = integer(event["object"]["metadata"]["resourceVersion"]) or version
            if event["type"] != "BOOKMARK":
                loop.call_soon_threadsafe(self._take_event, self._parse(event["object"]), event["type"] == "DELETED")
        time.sleep(max(0, 1 - (loop.time() - began)))  # a server that ends every watch at once
        return version
