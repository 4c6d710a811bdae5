"""/metrics, /healthz and /readyz. They are served from the main loop, so an answer proves that it turns."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from hami_plugin.text import printable

log = logging.getLogger(__name__)


class Probes:
    def __init__(
        self,
        unhealthy: Callable[[], list[str]],
        unready: Callable[[], list[str]],
        scrape: Callable[[], bytes],
    ) -> None:
        self._checks, self._scrape = {"/healthz": unhealthy, "/readyz": unready}, scrape

    async def serve(self, address: str) -> None:
        """On the host's network an earlier instance holds the port during an upgrade, so a failure is retried."""
        host, _, port = address.rpartition(":")
        warned = False
        while True:
            try:
                server = await asyncio.start_server(self._answer, host.strip("[]") or None, int(port), limit=8192)
                await server.serve_forever()
            except OSError as error:
                if not warned:
                    log.warning("cannot listen on %s yet (%s); if this lasts, change --listen", address, error.strerror)
                warned = True
                await asyncio.sleep(0.25)

    def _page(self, path: str) -> tuple[str, bytes]:
        if path == "/metrics":
            return "200 OK", self._scrape()
        if path not in self._checks:
            return "404 Not Found", b"try /metrics, /healthz or /readyz\n"
        reasons = self._checks[path]()
        body = "".join(printable(reason) + "\n" for reason in reasons or ["ok"])
        return "503 Service Unavailable" if reasons else "200 OK", body.encode()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            async with asyncio.timeout(5):
                method, target, _ = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split(" ", 2)
                status, body = self._page(target.partition("?")[0])
                head = f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {len(body)}"
                writer.write(f"HTTP/1.1 {status}\r\n{head}\r\nConnection: close\r\n\r\n".encode())
                writer.write(b"" if method == "HEAD" else body)
                await writer.drain()
