"""The client for the kubelet's pod resources API."""

import asyncio
from pathlib import Path
from typing import Any

import grpc

from hami_plugin.errors import KubeletError
from hami_plugin.host.files import Signature, signature
from hami_plugin.kube.kubelet.stubs import podresources_pb2 as messages
from hami_plugin.kube.kubelet.stubs import podresources_pb2_grpc as services

_TIMEOUT = 2.0


def channel_to(path: Path) -> grpc.aio.Channel:
    options = (
        ("grpc.default_authority", "localhost"),  # strict peers reject the socket's path, which is the default
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the back-off of a dead one
        ("grpc.max_receive_message_length", 64 << 20),
        ("grpc.enable_http_proxy", 0),
    )
    return grpc.aio.insecure_channel(f"unix:{path}", options)


class PodResources:
    """Calls the pod resources API over one channel, and opens another when the kubelet has restarted."""

    def __init__(self, kubelet_dir: Path) -> None:
        self.path = kubelet_dir / "pod-resources" / "kubelet.sock"
        self._channel: grpc.aio.Channel | None = None
        self._stub: Any = None
        self._connected_to: Signature | None = None

    async def _call(self, method: str, request: object) -> Any:
        if (current := signature(self.path)) is None:
            raise KubeletError(f"{self.path} does not exist")
        if current != self._connected_to:
            old = self._channel
            self._channel = channel_to(self.path)
            self._connected_to = current
            self._stub = services.PodResourcesListerStub(self._channel)
            if old:
                await old.close(_TIMEOUT)
        attempts = 0
        while True:
            try:
                return await getattr(self._stub, method)(request, timeout=_TIMEOUT)
            except grpc.aio.AioRpcError as error:
                # The kubelet allows 100 calls a second, shared among all clients.
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED or (attempts := attempts + 1) > 150:
                    self._connected_to = None
                    raise KubeletError(f"{self.path}: {error.details()}") from None
            await asyncio.sleep(0.012)

    async def pods(self) -> dict[str, set[tuple[str, str]]]:
        """Returns, for each pod that the kubelet knows, the (container, resource) pairs that already have devices."""
        listing: dict[str, set[tuple[str, str]]] = {}
        for pod in (await self._call("List", messages.ListPodResourcesRequest())).pod_resources:
            served = {
                (container.name, devices.resource_name) for container in pod.containers for devices in container.devices
            }
            # A name is listed twice while a force-deleted pod and its namesake overlap.
            key = f"{pod.namespace}/{pod.name}"
            listing[key] = served & listing.get(key, served)
        return listing

    async def allocatable(self) -> dict[str, list[str]]:
        """Returns the healthy ids of each resource that has a plugin connected right now."""
        ids: dict[str, list[str]] = {}
        for devices in (await self._call("GetAllocatableResources", messages.AllocatableResourcesRequest())).devices:
            ids.setdefault(devices.resource_name, []).extend(devices.device_ids)
        return ids

    async def aclose(self) -> None:
        if self._channel:
            await self._channel.close()
