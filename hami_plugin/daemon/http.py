"""/metrics, /usage, /healthz and /readyz. The pages are made on the main loop, so an answer proves that it turns."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from aiohttp import web

from hami_plugin import clock
from hami_plugin.daemon import connections
from hami_plugin.text import printable

log = logging.getLogger(__name__)
Check = Callable[[], list[str]]  # what is wrong
Report = Callable[[], Awaitable[bytes]]
_BACKLOG = 4096  # a connection that does not fit the kernel's queue waits a second or more for its next try


class SharedReport:
    """Makes one report for all the requests that overlap, and then rests for as long as that took.

    So no number of clients can keep the loop from probes and pods.
    """

    def __init__(self, make: Report) -> None:
        self._make = make
        self._making: asyncio.Task[bytes] | None = None
        self._rested_at = clock.now()

    async def get(self) -> bytes:
        if self._making is None or self._making.done():
            self._making = asyncio.create_task(self._rest_and_make())
        return await asyncio.shield(self._making)

    async def _rest_and_make(self) -> bytes:
        await asyncio.sleep(self._rested_at - clock.now())
        began = clock.now()
        report = await self._make()
        self._rested_at = clock.now() + (clock.now() - began)
        return report


class Routes:
    """Answers a request from the check or the report that has its path."""

    def __init__(self, checks: Mapping[str, Check], reports: Mapping[str, Report]) -> None:
        self._checks = checks
        self._reports = {path: SharedReport(make) for path, make in reports.items()}

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD", "POST"):
            return _page(501, b"use GET, HEAD or POST\n")
        if request.path in self._reports:
            return _page(200, await self._reports[request.path].get())
        if request.path not in self._checks:
            return _page(404, b"try /metrics, /usage, /healthz or /readyz\n")
        reasons = self._checks[request.path]()
        lines = "".join(printable(reason) + "\n" for reason in reasons or ["ok"])
        return _page(503 if reasons else 200, lines.encode())


def _page(status: int, body: bytes) -> web.Response:
    return web.Response(status=status, body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def serve_port(address: str, routes: Routes) -> None:
    with await _listen(address) as listener:
        await connections.serve(listener, routes.answer)


async def serve_socket(path: str, routes: Routes) -> None:
    """Serves on a Unix socket, in place of the one that a killed daemon may have left."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).unlink(missing_ok=True)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        await connections.serve(listener, routes.answer)


async def _listen(address: str) -> socket.socket:
    """Binds the port, and keeps trying, since on the host's network an earlier daemon holds it during an upgrade."""
    host, _, port = address.rpartition(":")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    place = host.strip("[]"), int(port)
    warned = False
    while True:
        try:
            return socket.create_server(place, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
        except OSError as error:
            if not warned:
                log.warning("cannot listen on %s yet (%s); if this lasts, change --listen", address, error.strerror)
            warned = True
            await asyncio.sleep(0.25)
