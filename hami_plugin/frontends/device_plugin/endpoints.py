"""The kubelet's view: one endpoint per resource."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path

from hami_plugin import clock
from hami_plugin.errors import KubeletError
from hami_plugin.kube.kubelet import device_list, sockets
from hami_plugin.kube.kubelet.endpoint import Endpoint
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.kube.kubelet.service import Handler
from hami_plugin.model.devices import Device, Resource, UnitKind
from hami_plugin.tasks import Tasks

_RETURN_SECONDS = 3.0


class Endpoints:
    """Opens and closes endpoints as resources come and go, and keeps their lists current."""

    def __init__(self, folder: Path, tasks: Tasks) -> None:
        self.folder = folder
        self.instance = time.time_ns() // 1000
        self._tasks = tasks
        self._open: dict[str, Endpoint] = {}
        self._listed: dict[str, object] = {}  # what each list was built from
        self._yielded: Collection[str] = ()

    def keep_open(
        self, resources: Sequence[Resource], handler: Handler, may_register: Callable[[str], Awaitable[bool]]
    ) -> None:
        for resource_name in self._open.keys() - {resource.name for resource in resources}:
            self._close(resource_name)
        for resource in resources:
            if resource.name not in self._open:
                steers = resource.unit_kind is not UnitKind.TALLY  # a preference would carry every free id of an amount
                gate = functools.partial(may_register, resource.name)
                self._open[resource.name] = Endpoint(resource.name, steers, self.folder, self.instance, handler, gate)
                self._tasks.start(f"serving {resource.name}", self._open[resource.name].run)

    def _close(self, resource: str) -> None:
        self._tasks.cancel(f"serving {resource}")
        del self._open[resource]
        del self._listed[resource]

    def show(
        self,
        resources: Sequence[Resource],
        held: Mapping[str, frozenset[str]],
        all_devices: Sequence[Device],
        without_room: Mapping[str, frozenset[str]],
    ) -> None:
        for resource in resources:
            in_use = held.get(resource.name, frozenset())
            is_cordoned = any(device.cordoned for device in resource.devices)
            follows_pods = is_cordoned or device_list.orphaned_ids(resource, in_use)
            closed = without_room.get(resource.name, frozenset())
            basis = (resource, closed, in_use, all_devices) if follows_pods else (resource, closed)
            if self._listed.get(resource.name) != basis:  # building a list of 60,000 ids is slow
                self._listed[resource.name] = basis
                self._open[resource.name].update(device_list.entries(resource, in_use, all_devices, closed))

    def yield_only(self, resources: Collection[str]) -> None:
        self._yielded = resources
        for resource, endpoint in self._open.items():
            endpoint.set_yielding(resource in resources)

    def check_sockets(self) -> None:
        for endpoint in self._open.values():
            endpoint.check_sockets()

    async def register_dropped(self, kubelet: PodResources) -> None:
        """Registers again each resource of which the kubelet has no healthy id, although we list some."""
        asked_at = clock.now()
        with contextlib.suppress(KubeletError):
            allocatable = await kubelet.allocatable()
            for name in self._open.keys() - allocatable.keys():
                self._open[name].register_again_if_dropped(asked_at)

    def has_served(self, resource: str) -> bool:
        return resource in self._open and self._open[resource].ever_registered.is_set()

    def has_listed(self, resource: str, ids: Sequence[str]) -> bool:
        return resource in self._open and self._open[resource].has_listed(ids)

    def registered(self) -> dict[str, bool]:
        return {name: not endpoint.trouble and name not in self._yielded for name, endpoint in self._open.items()}

    def troubles(self, expected: Sequence[Resource]) -> list[str]:
        unopened = [resource.name for resource in expected if resource.name not in self._open]
        troubles = dict.fromkeys(unopened, "it has not registered yet")
        troubles |= {name: endpoint.trouble for name, endpoint in self._open.items() if endpoint.trouble}
        return [f"{name} is not registered: {why}" for name, why in troubles.items() if name not in self._yielded]

    def peers(self) -> set[sockets.PluginSocket]:
        """Returns the live sockets of other instances of this daemon."""
        return {socket for socket in sockets.others(self.folder, self.instance) if socket.tag and socket.live}

    def shared_with_peer(self) -> list[str]:
        peers = self.peers()
        return [name for name in self._open if self.has_served(name) and any(peer.is_ours_for(name) for peer in peers)]

    async def leave_to_peer(self, kubelet: PodResources) -> None:
        """Closes our endpoints, and waits for the other daemon, which the kubelet drops with us, to be back."""
        before = self.peers()
        resources = self.shared_with_peer()
        healthy = set()
        with contextlib.suppress(KubeletError):  # then only its sockets are waited for
            healthy = (await kubelet.allocatable()).keys() & resources
        for resource in list(self._open):
            self._close(resource)
        with contextlib.suppress(TimeoutError, KubeletError):  # newer kubelets do not drop it
            async with asyncio.timeout(_RETURN_SECONDS):
                while not all(any(peer.is_ours_for(name) for peer in self.peers() - before) for name in resources):
                    await asyncio.sleep(0.02)
                while healthy - (await kubelet.allocatable()).keys():
                    await asyncio.sleep(0.05)
