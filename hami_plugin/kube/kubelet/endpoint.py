"""Keeps one resource registered. First start, kubelet restart and recovery all take the same path."""

import asyncio
import itertools
import logging
import math
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import grpc

from hami_plugin import clock
from hami_plugin.errors import KubeletError
from hami_plugin.host.files import Signature, signature
from hami_plugin.kube.kubelet import serving, sockets
from hami_plugin.kube.kubelet.device_list import Listed
from hami_plugin.kube.kubelet.pod_resources import channel_to
from hami_plugin.kube.kubelet.service import Handler, Service, list_message
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2 as messages
from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2_grpc as services
from hami_plugin.telemetry import metrics

log = logging.getLogger(__name__)
_QUICK_TRIES = 3
_LONGEST_BACK_OFF = 5.0
_DELIVERY_SECONDS = 0.4  # for a list to reach the kubelet


@dataclass(eq=False)
class Endpoint:
    """One resource's socket, and the loop that registers it."""

    resource: str
    steers: bool
    folder: Path
    instance: int
    handler: Handler
    may_register: Callable[[], Awaitable[bool]]

    def __post_init__(self) -> None:
        self._kubelet = self.folder / sockets.KUBELET
        self._serials = itertools.count()
        self._devices = self._earlier = messages.ListAndWatchResponse()
        self._service: Service | None = None
        self._serving: tuple[str, Signature] | None = None
        self._yielding = False
        self._sent_at = math.inf  # of the present registration's last list
        self.ever_registered = asyncio.Event()
        self.trouble: str | None = "it has not registered yet"

    def update(self, entries: Iterable[Listed]) -> None:
        """Sets the device list, and sends it to the kubelet if it has changed."""
        if (devices := list_message(entries)) != self._devices:
            self._earlier = self._devices
            self._devices = devices
            if self._service and not self._yielding:
                self._service.send(devices)
                self._sent_at = max(self._sent_at, clock.now())

    def has_listed(self, ids: Iterable[str]) -> bool:
        """Returns whether this endpoint has registered, and all the ids are in its present or its previous list."""
        ours = {device.ID for message in (self._devices, self._earlier) for device in message.devices}
        return self.ever_registered.is_set() and ours.issuperset(ids)

    def set_yielding(self, yielding: bool) -> None:
        """Stops sending lists while another plugin serves the resource, and registers again when that ends.

        An open stream stays open, because closing it would make the kubelet drop the other plugin as well.
        """
        if self._yielding and not yielding and self._service:
            self._service.ended.set()
        self._yielding = yielding

    def check_sockets(self) -> None:
        """Starts a new registration if our socket is gone or the kubelet's is new, as after a lost stream."""
        if self._service and self._serving:
            path, kubelet = self._serving
            if not os.path.exists(path) or signature(self._kubelet) != kubelet:
                self._service.ended.set()

    def register_again_if_dropped(self, missing_at: float) -> None:
        """Starts a new registration, given that the kubelet had none of the resource at the time `missing_at`.

        When an earlier daemon's stream ends, the kubelet disconnects the resource from two threads. One that is late
        can undo our next registration and leave its stream open, or close it before it has opened.
        """
        has_healthy = any(device.health == "Healthy" for device in self._devices.devices)
        if self._service and has_healthy and not self._yielding and missing_at - self._sent_at > _DELIVERY_SECONDS:
            log.info("the kubelet has dropped %s, so it is registered again", self.resource)
            self._service.ended.set()

    async def run(self) -> None:
        """Registers, serves, and starts over. It backs off from repeated failures, until the kubelet restarts."""
        failures = 0
        backoff = clock.Backoff(0.08, _LONGEST_BACK_OFF)
        while True:
            kubelet = await self._wait_for_kubelet()
            if not await self.may_register():
                await asyncio.sleep(0.2)
                continue
            began = clock.now()
            try:
                await self._serve(kubelet)
                self.trouble = "the kubelet ended its stream"
            except KubeletError as error:
                if str(error) != self.trouble:
                    log.warning("%s is not registered: %s", self.resource, error)
                self.trouble = str(error)
            failures = failures + 1 if clock.now() - began < 2 and signature(self._kubelet) == kubelet else 0
            if failures <= _QUICK_TRIES:
                backoff.reset()
                continue
            until = clock.now() + backoff.next()
            while clock.now() < until and signature(self._kubelet) == kubelet:
                await asyncio.sleep(0.02)

    async def _wait_for_kubelet(self) -> Signature:
        while not ((kubelet := signature(self._kubelet)) and sockets.accepts(self._kubelet)):
            self.trouble = f"no kubelet listens on {self._kubelet}; check that it runs, and --kubelet-dir"
            await asyncio.sleep(0.02)
        return kubelet

    async def _serve(self, kubelet: Signature) -> None:
        name = sockets.name_for(self.resource, self.instance, next(self._serials))
        path = f"{self.folder}/{name}"
        service = self._service = Service(self.resource, self.steers, self.handler, self._devices)
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", 64 << 20)])
        services.add_DevicePluginServicer_to_server(service, server)
        try:
            try:
                server.add_insecure_port(f"unix:{path}")
            except RuntimeError:
                raise KubeletError(f"cannot listen in {self.folder}; it must be writable, and its path short") from None
            await serving.start(server)
            await self._register(name, service)
            self._serving = path, kubelet
            self.check_sockets()
            await service.ended.wait()
        finally:
            self._service = self._serving = None
            self._sent_at = math.inf
            await server.stop(None)

    async def _register(self, endpoint: str, service: Service) -> None:
        request = messages.RegisterRequest(
            version="v1beta1", endpoint=endpoint, resource_name=self.resource, options=service.options
        )
        waits = []
        try:
            async with channel_to(self._kubelet) as channel:
                await services.RegistrationStub(channel).Register(request, timeout=3)
            self._sent_at = clock.now()
            waits = [asyncio.create_task(event.wait()) for event in (service.opened, service.ended)]
            await asyncio.wait(waits, timeout=3, return_when=asyncio.FIRST_COMPLETED)
        except grpc.aio.AioRpcError as error:
            raise KubeletError(f"the kubelet refused or missed the registration: {error.details()}") from None
        finally:
            for wait in waits:
                wait.cancel()
        if not service.opened.is_set():
            raise KubeletError("the kubelet took the registration but never read the devices")
        self.trouble = None
        self.ever_registered.set()
        metrics.REGISTRATIONS.labels(self.resource).inc()
        log.info("registered %s with the kubelet, %d ids", self.resource, len(self._devices.devices))
