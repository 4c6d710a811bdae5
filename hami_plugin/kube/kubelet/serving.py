"""Starts the gRPC servers that the kubelet calls."""

import asyncio

import grpc


async def start(server: grpc.aio.Server) -> None:
    """Starts a server. If cancelled, it lets the start finish and then stops it, as gRPC cannot stop one halfway."""
    starting = asyncio.create_task(server.start())
    try:
        await asyncio.shield(starting)
    except asyncio.CancelledError:
        await starting
        await server.stop(None)
        raise
