"""One DRA driver's socket in the kubelet's registry, and who else has one there."""

import contextlib
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

import grpc

from hami_plugin.host.files import Signature, signature
from hami_plugin.kube.kubelet import serving, sockets
from hami_plugin.kube.kubelet.dra_service import PLUGIN_TYPE, ClaimHandler, DraService
from hami_plugin.kube.kubelet.pod_resources import channel_to
from hami_plugin.kube.kubelet.sockets import PluginSocket
from hami_plugin.kube.kubelet.stubs import (
    dra_pb2_grpc,
    drahealth_pb2_grpc,
    pluginregistration_pb2,
    pluginregistration_pb2_grpc,
)
from hami_plugin.telemetry import metrics

log = logging.getLogger(__name__)
_GRACE_SECONDS = 5


class DraSocket:
    """Serves one driver on a socket that the kubelet finds by itself, also after a restart of its own."""

    def __init__(
        self, driver: str, pool: str, folder: Path, instance: int, handler: ClaimHandler, on_status: Callable[[], None]
    ) -> None:
        self._driver = driver
        self._folder = folder
        self._instance = instance
        self._on_status = on_status
        self._serials = itertools.count()
        self._server: grpc.aio.Server | None = None
        self._path = folder
        self.service = DraService(driver, pool, handler, self._take_status)
        self.trouble: str | None = "it does not listen yet"

    @property
    def is_open(self) -> bool:
        return self._server is not None

    def _take_status(self, trouble: str | None) -> None:
        self.trouble = trouble
        if trouble:
            log.warning("%s is not registered: %s", self._driver, trouble)
        else:
            metrics.REGISTRATIONS.labels(self._driver).inc()
            log.info("registered the driver %s with the kubelet", self._driver)
        self._on_status()

    async def keep_open(self) -> None:
        if self._server and self._path.exists():
            return
        await self.close()
        server = grpc.aio.server()
        pluginregistration_pb2_grpc.add_RegistrationServicer_to_server(self.service, server)
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self.service, server)
        drahealth_pb2_grpc.add_DRAResourceHealthServicer_to_server(self.service, server)
        self._path = self._folder / sockets.name_for(self._driver, self._instance, next(self._serials))
        try:
            server.add_insecure_port(f"unix:{self._path}")
        except RuntimeError:
            self.trouble = (
                f"cannot listen in {self._folder}; it must be writable and its path short, so check --kubelet-dir"
            )
            return
        self.trouble = f"no kubelet has connected to {self._path}; check that it runs, and --kubelet-dir"
        await serving.start(server)
        self._server = server

    async def close(self) -> None:
        server, self._server = self._server, None
        if server:
            self.trouble = "it does not listen"
            self.service.end_streams()
            await server.stop(_GRACE_SECONDS)


class Registry:
    """The other sockets in the kubelet's registry."""

    def __init__(self, folder: Path, instance: int) -> None:
        self.folder = folder
        self._instance = instance
        self._drivers: dict[tuple[str, Signature | None], str] = {}

    def others(self) -> list[PluginSocket]:
        return sockets.others(self.folder, self._instance)

    async def strangers(self, found: list[PluginSocket]) -> dict[str, str]:
        """Returns each other program's DRA socket by driver. File names need not tell, so each is asked once."""
        known = self._drivers
        self._drivers = {}
        for socket in (socket for socket in found if socket.live and socket.tag is None):
            key = socket.name, signature(self.folder / socket.name)
            with contextlib.suppress(grpc.aio.AioRpcError):
                self._drivers[key] = known[key] if key in known else await self._ask(socket.name)
        return {driver: name for (name, _), driver in self._drivers.items() if driver}

    async def _ask(self, name: str) -> str:
        async with channel_to(self.folder / name) as channel:
            stub = pluginregistration_pb2_grpc.RegistrationStub(channel)
            info = await stub.GetInfo(pluginregistration_pb2.InfoRequest(), timeout=2)
        return str(info.name) if info.type == PLUGIN_TYPE else ""

    def remove(self, dead: list[PluginSocket]) -> None:
        """Removes the sockets of daemons that were killed, which the kubelet would go on calling."""
        for socket in dead:
            with contextlib.suppress(OSError):
                (self.folder / socket.name).unlink()
