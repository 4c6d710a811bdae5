"""The gRPC service that the kubelet calls for one resource."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

import grpc
from google.protobuf.message import DecodeError

from hami_plugin.errors import Refusal
from hami_plugin.kube.kubelet.device_list import Listed
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2 as messages
from hami_plugin.model.allocation import ContainerEdits, Mount


class Handler(Protocol):
    """Answers the kubelet's calls that need a decision."""

    async def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """Returns the ids that the kubelet should allocate. It never raises, since an error would fail the pod."""

    async def allocate(self, resource: str, ids: Sequence[str]) -> ContainerEdits:
        """Returns what the container needs to use the ids, or raises Refusal."""

    async def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        """Raises Refusal to keep a container from starting. The kubelet asks again."""


def list_message(entries: Iterable[Listed]) -> messages.ListAndWatchResponse:
    message = messages.ListAndWatchResponse()
    for entry in entries:
        device = message.devices.add(ID=entry.id, health="Healthy" if entry.healthy else "Unhealthy")
        if entry.numa_node is not None:
            device.topology.nodes.add(ID=entry.numa_node)
    return message


def _response(edits: ContainerEdits) -> messages.ContainerAllocateResponse:
    return messages.ContainerAllocateResponse(
        envs=edits.env,
        mounts=[mount._asdict() for mount in edits.mounts],
        devices=[
            messages.DeviceSpec(container_path=inside, host_path=outside, permissions="rw")
            for inside, outside in edits.device_files.items()
        ],
        annotations=edits.annotations,
        cdi_devices=[messages.CDIDevice(name=name) for name in edits.cdi_devices],
    )


def stored_edits(stored: bytes) -> ContainerEdits | None:
    """Decodes the response that the kubelet's checkpoint keeps for a container. None if it is damaged or empty."""
    try:
        response = messages.ContainerAllocateResponse.FromString(stored)
    except DecodeError:
        return None
    edits = ContainerEdits(
        env=dict(response.envs),
        mounts=[Mount(mount.container_path, mount.host_path, mount.read_only) for mount in response.mounts],
        device_files={device.container_path: device.host_path for device in response.devices},
        annotations=dict(response.annotations),
        cdi_devices=[device.name for device in response.cdi_devices],
    )
    return edits if stored else None


class Service:
    """Serves the device plugin API for the length of one registration. The CamelCase methods are the API's."""

    def __init__(self, resource: str, steers: bool, handler: Handler, devices: messages.ListAndWatchResponse) -> None:
        self._resource = resource
        self._handler = handler
        self._devices = devices
        self.options = messages.DevicePluginOptions(
            get_preferred_allocation_available=steers, pre_start_required=steers
        )
        self._streams: set[asyncio.Event] = set()
        self.opened = asyncio.Event()
        self.ended = asyncio.Event()

    def send(self, devices: messages.ListAndWatchResponse) -> None:
        self._devices = devices
        for changed in self._streams:
            changed.set()

    async def GetDevicePluginOptions(self, request: object, context: Any) -> messages.DevicePluginOptions:
        return self.options

    async def ListAndWatch(self, request: object, context: Any) -> AsyncIterator[messages.ListAndWatchResponse]:
        changed = asyncio.Event()

        def closed(_: object) -> None:
            self._streams.discard(changed)
            if not self._streams:
                self.ended.set()

        self._streams.add(changed)
        context.add_done_callback(closed)
        while True:
            changed.clear()
            yield self._devices
            self.opened.set()
            await changed.wait()

    async def GetPreferredAllocation(
        self, request: messages.PreferredAllocationRequest, context: Any
    ) -> messages.PreferredAllocationResponse:
        response = messages.PreferredAllocationResponse()
        for container in request.container_requests:
            available = list(container.available_deviceIDs)
            required = list(container.must_include_deviceIDs)
            ids = await self._handler.prefer(self._resource, available, required, container.allocation_size)
            response.container_responses.add(deviceIDs=ids)
        return response

    async def Allocate(self, request: messages.AllocateRequest, context: Any) -> messages.AllocateResponse:
        response = messages.AllocateResponse()
        try:
            for container in request.container_requests:
                edits = await self._handler.allocate(self._resource, list(container.devices_ids))
                response.container_responses.append(_response(edits))
        except Refusal as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        return response

    async def PreStartContainer(
        self, request: messages.PreStartContainerRequest, context: Any
    ) -> messages.PreStartContainerResponse:
        try:
            await self._handler.pre_start(self._resource, list(request.devices_ids))
        except Refusal as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        return messages.PreStartContainerResponse()
