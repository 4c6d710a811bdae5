"""/metrics, /usage, /healthz and /readyz. The pages are made on the main loop, so an answer proves that it turns."""

import asyncio
import functools
import logging
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from hami_plugin.text import printable

log = logging.getLogger(__name__)
Check = Callable[[], list[str]]  # what is wrong
Page = tuple[int, bytes]  # the status and the body


class _Handler(BaseHTTPRequestHandler):
    """Answers one request, in a thread of its own."""

    timeout = 5

    def __init__(self, page: Callable[[str], Page], *arguments: Any) -> None:
        self._page = page
        super().__init__(*arguments)

    def _answer(self) -> None:
        status, body = self._page(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = _answer

    def log_message(self, format: str, *arguments: Any) -> None:
        return


class _Server(ThreadingHTTPServer):
    """Logs a failed request as one line, where the base class prints a traceback."""

    def handle_error(self, request: object, client_address: object) -> None:
        error = sys.exception()
        log.log(logging.DEBUG if isinstance(error, OSError) else logging.ERROR, "an HTTP request failed: %r", error)


async def serve(
    address: str, unhealthy: Check, unready: Check, reports: Mapping[str, Callable[[], Awaitable[bytes]]]
) -> None:
    loop = asyncio.get_running_loop()
    checks = {"/healthz": unhealthy, "/readyz": unready}

    async def make_page(path: str) -> Page:
        if path in reports:
            return 200, await reports[path]()
        if path not in checks:
            return 404, b"try /metrics, /usage, /healthz or /readyz\n"
        reasons = checks[path]()
        return 503 if reasons else 200, "".join(printable(reason) + "\n" for reason in reasons or ["ok"]).encode()

    def page(path: str) -> Page:
        return asyncio.run_coroutine_threadsafe(make_page(path), loop).result()

    with await _listen(address) as listener, _Server(("", 0), functools.partial(_Handler, page), False) as server:
        server.socket.close()
        server.socket = listener
        listener.setblocking(False)
        loop.add_reader(listener, server.handle_request)
        try:
            await asyncio.Event().wait()
        finally:
            loop.remove_reader(listener)


async def _listen(address: str) -> socket.socket:
    """On the host's network an earlier instance holds the port during an upgrade, so a failure is retried."""
    host, _, port = address.rpartition(":")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    warned = False
    while True:
        try:
            return socket.create_server((host.strip("[]"), int(port)), family=family, dualstack_ipv6=both)
        except OSError as error:
            if not warned:
                log.warning("cannot listen on %s yet (%s); if this lasts, change --listen", address, error.strerror)
            warned = True
            await asyncio.sleep(0.25)
