"""Accepts HTTP connections within fixed limits, so that no client can use up the daemon's descriptors or memory."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

_MOST_CONNECTIONS = 128
_MOST_HEADERS = 64
_MOST_HEADER_BYTES = 16 * 1024
_MOST_REQUEST_BYTES = 64 * 1024
_LIFETIME_SECONDS = 30

log = logging.getLogger(__name__)
# A malformed request is answered with 400. Logging it as well would let any client fill the log.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class _Connection(asyncio.Protocol):
    """Passes one connection to aiohttp, and cuts it off when it has lasted too long or sent too much."""

    def __init__(self, http: asyncio.Protocol, table: dict[asyncio.BaseTransport, "_Connection"]) -> None:
        self.has_asked = False
        self._http = http
        self._table = table
        self._received = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(_LIFETIME_SECONDS, self.cut_off)
        self._table[transport] = self
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > _MOST_REQUEST_BYTES:
            self.cut_off()
        else:
            self._http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        del self._table[self._transport]
        self._http.connection_lost(error)

    def cut_off(self) -> None:
        self._transport.abort()


def _to_displace(oldest_first: list[_Connection]) -> _Connection:
    """Chooses the oldest of the larger group: the connections that have sent a whole request, or those that have not.

    So slow clients cannot displace a scrape, and requests for a slow report cannot displace a probe that has just come.
    """
    asked = [connection for connection in oldest_first if connection.has_asked]
    silent = [connection for connection in oldest_first if not connection.has_asked]
    return max(silent, asked, key=len)[0]


async def serve(listener: socket.socket, handler: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> None:
    """Answers one request on each connection. When the table is full, a new connection displaces an old one.

    The loop is ours because aiohttp's sites accept without limit.
    """
    loop = asyncio.get_running_loop()
    table: dict[asyncio.BaseTransport, _Connection] = {}

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.transport in table:
            table[request.transport].has_asked = True
        response = await handler(request)
        response.force_close()
        return response

    server = web.Server(
        answer,
        handler_cancellation=True,
        logger=log,
        access_log=None,
        auto_decompress=False,
        max_headers=_MOST_HEADERS,
        max_field_size=_MOST_HEADER_BYTES,
    )
    listener.setblocking(False)
    try:
        while True:
            client, _ = await loop.sock_accept(listener)
            if len(table) >= _MOST_CONNECTIONS:
                _to_displace(list(table.values())).cut_off()
            await loop.connect_accepted_socket(lambda: _Connection(server(), table), client)
    finally:
        for connection in table.values():
            connection.cut_off()
