"""Starts the gRPC servers that the kubelet calls."""

import asyncio

import grpc


async def start(server: grpc.aio.Server) -> None:
    """gRPC cannot stop a server whose start was cut off, so a cancelled start is seen through and then undone."""
    starting = asyncio.create_task(server.start())
    try:
        await asyncio.shield(starting)
    except asyncio.CancelledError:
        await starting
        await server.stop(None)
        raise
