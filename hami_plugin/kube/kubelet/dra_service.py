"""The gRPC services that the kubelet calls on one DRA driver's socket."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hami_plugin import clock
from hami_plugin.errors import PluginError
from hami_plugin.kube.kubelet.stubs import dra_pb2, drahealth_pb2, pluginregistration_pb2
from hami_plugin.model.faults import Fault
from hami_plugin.text import printable

PLUGIN_TYPE = "DRAPlugin"
_VERSIONS = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth")
_PREPARE_SECONDS = 40  # the kubelet hangs up after 45
_HEALTH_SECONDS = 10  # the kubelet calls a device unknown after 30 s of silence


class ClaimRef(NamedTuple):
    """A claim as the kubelet names it."""

    key: str
    uid: str


class PreparedDevice(NamedTuple):
    """The CDI devices that the containers which name one of these requests get."""

    requests: Sequence[str]
    name: str
    cdi_ids: Sequence[str]
    share_id: str = ""


class ClaimHandler(Protocol):
    """Prepares and unprepares claims. Both calls may raise PluginError, and the kubelet then asks again."""

    async def prepare(self, driver: str, claim: ClaimRef, deadline: float) -> Sequence[PreparedDevice]: ...

    async def unprepare(self, driver: str, claim: ClaimRef) -> None: ...


class DraService:
    """Serves the registration, DRA and health APIs for one driver. The CamelCase methods are the APIs'."""

    def __init__(self, driver: str, pool: str, handler: ClaimHandler, on_status: Callable[[str | None], None]) -> None:
        """`on_status` hears why the kubelet refused the registration, or None when it took it."""
        self._driver = driver
        self._pool = pool
        self._handler = handler
        self._on_status = on_status
        self._faults: Mapping[str, Fault | None] = {}
        self._streams: set[asyncio.Event] = set()

    def show_health(self, faults: Mapping[str, Fault | None]) -> None:
        """Sends each device's fault, or None for a healthy device, to the kubelet's health streams."""
        if faults != self._faults:
            self._faults = faults
            for changed in self._streams:
                changed.set()

    def end_streams(self) -> None:
        """Ends the health streams, so that a stopping server waits only for the calls in progress."""
        while self._streams:
            self._streams.pop().set()

    async def GetInfo(self, request: object, context: Any) -> pluginregistration_pb2.PluginInfo:
        return pluginregistration_pb2.PluginInfo(type=PLUGIN_TYPE, name=self._driver, supported_versions=_VERSIONS)

    async def NotifyRegistrationStatus(
        self, status: pluginregistration_pb2.RegistrationStatus, context: Any
    ) -> pluginregistration_pb2.RegistrationStatusResponse:
        self._on_status(None if status.plugin_registered else f"the kubelet refused it: {printable(status.error, 300)}")
        return pluginregistration_pb2.RegistrationStatusResponse()

    async def NodePrepareResources(
        self, request: dra_pb2.NodePrepareResourcesRequest, context: Any
    ) -> dra_pb2.NodePrepareResourcesResponse:
        response = dra_pb2.NodePrepareResourcesResponse()
        deadline = clock.now() + _PREPARE_SECONDS
        for claim in request.claims:
            answer = response.claims[claim.uid]
            try:
                devices = await self._handler.prepare(self._driver, _ref(claim), deadline)
            except PluginError as error:
                answer.error = printable(error, 900)
                continue
            for device in devices:
                answer.devices.add(
                    request_names=device.requests,
                    pool_name=self._pool,
                    device_name=device.name,
                    cdi_device_ids=device.cdi_ids,
                    share_id=device.share_id or None,
                )
        return response

    async def NodeUnprepareResources(
        self, request: dra_pb2.NodeUnprepareResourcesRequest, context: Any
    ) -> dra_pb2.NodeUnprepareResourcesResponse:
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim in request.claims:
            answer = response.claims[claim.uid]
            try:
                await self._handler.unprepare(self._driver, _ref(claim))
            except PluginError as error:
                answer.error = printable(error, 900)
        return response

    async def NodeWatchResources(
        self, request: object, context: Any
    ) -> AsyncIterator[drahealth_pb2.NodeWatchResourcesResponse]:
        changed = asyncio.Event()
        self._streams.add(changed)
        context.add_done_callback(lambda _: self._streams.discard(changed))
        while changed in self._streams:
            response = drahealth_pb2.NodeWatchResourcesResponse()
            for name, fault in self._faults.items():
                response.devices.add(
                    device=drahealth_pb2.DeviceIdentifier(pool_name=self._pool, device_name=name),
                    health=drahealth_pb2.UNHEALTHY if fault else drahealth_pb2.HEALTHY,
                    last_updated_time=int(time.time()),
                    message=printable(fault or "", 900),
                )
            yield response
            await clock.wait(changed, _HEALTH_SECONDS)


def _ref(claim: dra_pb2.Claim) -> ClaimRef:
    return ClaimRef(f"{claim.namespace}/{claim.name}", claim.uid)
