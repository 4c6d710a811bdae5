"""A local copy of this node, or of its pods, kept current by a watch."""

import asyncio
import collections
import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar
from urllib.parse import urlencode

from hami_plugin.cluster.api import Api
from hami_plugin.errors import ApiError
from hami_plugin.pods import Json, Node, Pod
from hami_plugin.text import integer

T = TypeVar("T", Pod, Node)
log = logging.getLogger(__name__)
SILENCE_SECONDS = 100  # the API server sends a bookmark about once a minute
_LONGEST_BACK_OFF = 3.0


class Mirror(Generic[T]):
    def __init__(self, api: Api, path: str, selector: str, parse: Callable[[Json], T]) -> None:
        self._api, self._path, self._selector = api, path, selector
        self._parse: Callable[[Json], T] = parse
        self.items: dict[str, T] = {}
        self.synced = False  # has been complete at some time
        self.error: str | None = "the API server has not been reached yet"
        self.heard = 0.0
        self.listeners: list[Callable[[], None]] = []
        self.deleted: collections.deque[T] = collections.deque(maxlen=32)
        self._listed_version = 0
        self._changed = asyncio.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._follow, args=(asyncio.get_running_loop(),), daemon=True)
            self._thread.start()

    def _url(self, **query: object) -> str:
        return f"{self._path}?{urlencode({'fieldSelector': self._selector, **query})}"

    async def refresh(self) -> None:
        """Reads past the watch, for decisions that a stale copy could make wrong."""
        self._replace(*self._listing(await self._api.call("GET", self._url())), authoritative=False)

    def put(self, raw: Json) -> T:
        """Takes in an object that a request returned, which may be ahead of the watch."""
        item = self._parse(raw)
        self._apply(item, False)
        return item

    async def changed(self, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self._changed.wait(), timeout)
        return False

    def _listing(self, answer: Json) -> tuple[list[T], int]:
        return list(map(self._parse, answer.get("items") or ())), integer(answer["metadata"]["resourceVersion"]) or 0

    def _replace(self, items: list[T], version: int, authoritative: bool) -> None:
        if authoritative or version >= self._listed_version:
            newer = {} if authoritative else {key: item for key, item in self.items.items() if item.version > version}
            self.items = {item.key: item for item in items} | newer
            self._listed_version, self.synced = version, True
            self._announce()

    def _apply(self, item: T, deleted: bool) -> None:
        known = self.items.get(item.key)
        if item.version > self._listed_version and (known is None or item.version >= known.version):
            if deleted:
                self.items.pop(item.key, None)
                self.deleted.append(item)
            elif not any(gone.key == item.key and gone.version >= item.version for gone in self.deleted):
                self.items[item.key] = item
        self._announce()

    def _set_error(self, error: str | None) -> None:
        if error and not self.error:
            log.warning("lost the watch on %s: %s", self._path, error)
        changed, self.error = bool(error) != bool(self.error), error
        if changed:
            self._announce()

    def _announce(self) -> None:
        self.heard = time.monotonic()
        self._changed.set()
        self._changed = asyncio.Event()
        for listener in self.listeners:
            listener()

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """Runs in a thread of its own. After any failure it lists again, since events may have been missed."""
        tell, delay = loop.call_soon_threadsafe, 0.1
        while not loop.is_closed():
            began = time.monotonic()
            try:
                items, version = self._listing(self._api.request("GET", self._url(), timeout=20))
                tell(self._replace, items, version, version < self._listed_version and bool(self.error))
                tell(self._set_error, None)
                del items
                while True:
                    version = self._watch(version, tell)
            except ApiError as error:
                if error.status != 410:
                    tell(self._set_error, str(error))
            except (KeyError, TypeError, AttributeError) as error:
                tell(self._set_error, f"the API server's answer has an unknown form ({error!r})")
            except RuntimeError:
                return  # the loop has closed
            delay = 0.1 if time.monotonic() - began > 30 else min(_LONGEST_BACK_OFF, delay * 2)
            time.sleep(delay * random.uniform(0.5, 1))

    def _watch(self, version: int, tell: Callable[..., object]) -> int:
        began, seconds = time.monotonic(), random.randint(600, 1200)
        url = self._url(watch="true", allowWatchBookmarks="true", resourceVersion=version, timeoutSeconds=seconds)
        for event in self._api.watch(url, SILENCE_SECONDS):
            if event["type"] == "ERROR":
                raise ApiError(str(event["object"].get("message")), event["object"].get("code") or 0)
            version = integer(event["object"]["metadata"]["resourceVersion"]) or version
            if event["type"] != "BOOKMARK":
                tell(self._apply, self._parse(event["object"]), event["type"] == "DELETED")
        time.sleep(max(0, 1 - (time.monotonic() - began)))  # a server that ends every watch at once
        return version
