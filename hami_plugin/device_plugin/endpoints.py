"""The kubelet's view: one endpoint for each resource."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path

from hami_plugin.errors import KubeletError
from hami_plugin.kubelet import device_list, sockets
from hami_plugin.kubelet.endpoint import Endpoint
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.kubelet.service import Handler
from hami_plugin.model import Device, Grain, Offer
from hami_plugin.tasks import Tasks

_RETURN_SECONDS = 3.0


class Endpoints:
    """Opens and closes endpoints as offers come and go, and keeps their lists current."""

    def __init__(self, folder: Path, tasks: Tasks) -> None:
        self.folder = folder
        self.instance = time.time_ns() // 1000
        self._tasks = tasks
        self._open: dict[str, Endpoint] = {}
        self._listed: dict[str, object] = {}  # what each list was built from
        self._yielded: Collection[str] = ()

    def keep_open(
        self, offers: Sequence[Offer], handler: Handler, may_register: Callable[[str], Awaitable[bool]]
    ) -> None:
        for resource in self._open.keys() - {offer.resource for offer in offers}:
            self._close(resource)
        for offer in offers:
            if offer.resource not in self._open:
                steers = offer.grain is not Grain.TALLY  # a preference would carry every free id of an amount
                gate = functools.partial(may_register, offer.resource)
                self._open[offer.resource] = Endpoint(offer.resource, steers, self.folder, self.instance, handler, gate)
                self._tasks.start(f"serving {offer.resource}", self._open[offer.resource].run)

    def _close(self, resource: str) -> None:
        self._tasks.cancel(f"serving {resource}")
        del self._open[resource]
        del self._listed[resource]

    def show(
        self,
        offers: Sequence[Offer],
        held: Mapping[str, frozenset[str]],
        everyone: Sequence[Device],
        without_room: Mapping[str, frozenset[str]],
    ) -> None:
        for offer in offers:
            in_use = held.get(offer.resource, frozenset())
            follows_pods = any(device.cordoned for device in offer.devices) or device_list.strays(offer, in_use)
            closed = without_room.get(offer.resource, frozenset())
            basis = (offer, closed, in_use, everyone) if follows_pods else (offer, closed)
            if self._listed.get(offer.resource) != basis:  # building a list of 60,000 ids is slow
                self._listed[offer.resource] = basis
                self._open[offer.resource].update(device_list.entries(offer, in_use, everyone, closed))

    def yield_only(self, resources: Collection[str]) -> None:
        self._yielded = resources
        for resource, endpoint in self._open.items():
            endpoint.set_yielding(resource in resources)

    def check_sockets(self) -> None:
        for endpoint in self._open.values():
            endpoint.check_sockets()

    def has_served(self, resource: str) -> bool:
        return resource in self._open and self._open[resource].ever_registered.is_set()

    def has_listed(self, resource: str, ids: Sequence[str]) -> bool:
        return resource in self._open and self._open[resource].has_listed(ids)

    def registered(self) -> dict[str, bool]:
        return {name: not each.trouble and name not in self._yielded for name, each in self._open.items()}

    def troubles(self, expected: Sequence[Offer]) -> list[str]:
        troubles = {
            offer.resource: "it has not registered yet" for offer in expected if offer.resource not in self._open
        }
        troubles |= {resource: each.trouble for resource, each in self._open.items() if each.trouble}
        return [f"{name} is not registered: {why}" for name, why in troubles.items() if name not in self._yielded]

    def peers(self) -> set[sockets.PluginSocket]:
        """The live sockets of other instances of this daemon."""
        return {each for each in sockets.others(self.folder, self.instance) if each.tag and each.live}

    def shared_with_peer(self) -> list[str]:
        peers = self.peers()
        return [name for name in self._open if self.has_served(name) and any(s.is_ours_for(name) for s in peers)]

    async def leave_to_peer(self, kubelet: PodResources) -> None:
        """When our streams end the kubelet drops the other instance as well. Returns once that is back."""
        before = self.peers()
        resources = self.shared_with_peer()
        healthy = set()
        with contextlib.suppress(KubeletError):  # then only its sockets are waited for
            healthy = (await kubelet.allocatable()).keys() & resources
        for resource in list(self._open):
            self._close(resource)
        with contextlib.suppress(TimeoutError, KubeletError):  # newer kubelets do not drop it
            async with asyncio.timeout(_RETURN_SECONDS):
                while not all(any(s.is_ours_for(name) for s in self.peers() - before) for name in resources):
                    await asyncio.sleep(0.02)
                while healthy - (await kubelet.allocatable()).keys():
                    await asyncio.sleep(0.05)
