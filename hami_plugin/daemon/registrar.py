"""The kubelet's view: one endpoint per resource, each standing back while a rival serves it."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hami_plugin.allocation.stock import Stock
from hami_plugin.daemon.poller import Poller
from hami_plugin.daemon.tasks import Tasks
from hami_plugin.errors import KubeletError
from hami_plugin.kubelet import device_list, sockets
from hami_plugin.kubelet.endpoint import Endpoint
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.kubelet.rivals import Kin, Rivals
from hami_plugin.kubelet.service import Handler
from hami_plugin.model import Device, Grain, Offer, Problem

_RETURN_SECONDS = 3.0
_PREPARE_SECONDS = 0.1  # enough for files; a slow CLI must not keep a restarted daemon from registering


class Registrar:
    def __init__(
        self,
        kubelet_dir: Path,
        kubelet: PodResources,
        stock: Stock,
        handler: Handler,
        pollers: Mapping[str, Poller],
        tasks: Tasks,
    ) -> None:
        self._folder, self._instance = kubelet_dir / "device-plugins", time.time_ns() // 1000
        self._stock, self._handler, self._pollers, self._tasks = stock, handler, pollers, tasks
        self._kubelet = kubelet
        self._rivals = Rivals(self._folder, self._instance, kubelet)
        self._endpoints: dict[str, Endpoint] = {}
        self._listed: dict[str, object] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.why_unfit: Callable[[str], str | None] = lambda vendor: None

    async def first_registered(self) -> None:
        while not self._endpoints:
            await asyncio.sleep(0.01)
        for endpoint in list(self._endpoints.values()):
            await endpoint.ever_registered.wait()

    async def survey(self) -> None:
        offers = self._stock.offers.values()
        unfit = {o.resource for o in offers if not self._has_served(o.resource) and self.why_unfit(o.vendor)}
        await self._rivals.survey(offers, self._listed_by_us, unfit)
        rivals = self._rivals.current
        self._stock.contested = frozenset(name for name, rival in rivals.items() if rival.kin is Kin.STRANGER)
        if (yielded := frozenset(rivals)) != self._stock.yielded:
            self._stock.yielded = yielded
            self.on_change()
        for resource, endpoint in self._endpoints.items():
            endpoint.set_yielding(resource in yielded)

    def _has_served(self, resource: str) -> bool:
        return resource in self._endpoints and self._endpoints[resource].ever_registered.is_set()

    def left_to(self, kin: Kin) -> set[str]:
        """The vendors that have a resource with that party."""
        return {self._stock.offers[name].vendor for name, rival in self._rivals.current.items() if rival.kin is kin}

    def peers(self) -> set[sockets.PluginSocket]:
        """The live sockets of other instances of this daemon."""
        return {each for each in sockets.others(self._folder, self._instance) if each.tag and each.live}

    def has_peer(self) -> bool:
        return bool(self.peers() and any(map(self._has_served, self._endpoints)))

    async def leave_to_peer(self) -> None:
        """When our streams end the kubelet drops the other instance as well. Returns once that is back."""
        before = self.peers()
        served = set()
        with contextlib.suppress(KubeletError):  # then only its sockets are waited for
            served = (await self._kubelet.allocatable()).keys() & self._endpoints.keys()
        resources = [resource for resource in self._endpoints if self._has_served(resource)]
        self.list([], {}, [])
        with contextlib.suppress(TimeoutError, KubeletError):  # newer kubelets do not drop it
            async with asyncio.timeout(_RETURN_SECONDS):
                while not all(any(s.is_ours_for(name) for s in self.peers() - before) for name in resources):
                    await asyncio.sleep(0.02)
                await asyncio.sleep(0.1)
                while served - (await self._kubelet.allocatable()).keys():
                    await asyncio.sleep(0.05)

    def _listed_by_us(self, resource: str, ids: Sequence[str]) -> bool:
        return resource in self._endpoints and self._endpoints[resource].has_listed(ids)

    async def watch(self) -> None:
        quiet = False
        while True:
            await asyncio.sleep(0.2 if self._stock.yielded else 2 if quiet else 0.5)
            if not (quiet := self._rivals.settled()):
                await self.survey()
                self._rivals.remove_our_dead()
                for endpoint in self._endpoints.values():
                    endpoint.check_sockets()

    async def _may_register(self, resource: str) -> bool:
        await self.survey()
        poller = self._pollers[self._stock.offers[resource].vendor]
        if resource not in self._stock.yielded and not poller.prepared:
            await asyncio.wait([poller.prepare()], timeout=_PREPARE_SECONDS)
        return resource not in self._stock.yielded

    def list(self, offers: Sequence[Offer], held: Mapping[str, frozenset[str]], everyone: Sequence[Device]) -> None:
        for resource in self._endpoints.keys() - {offer.resource for offer in offers}:
            self._tasks.cancel(f"serving {resource}")
            del self._endpoints[resource], self._listed[resource]
        for offer in offers:
            resource, in_use = offer.resource, held.get(offer.resource, frozenset())
            if resource not in self._endpoints:
                gate = functools.partial(self._may_register, resource)
                # A preference would carry every free id of an amount, for nothing.
                steers = offer.grain is not Grain.TALLY
                self._endpoints[resource] = Endpoint(
                    resource, steers, self._folder, self._instance, self._handler, gate
                )
                self._tasks.start(f"serving {resource}", self._endpoints[resource].run)
            basis = (offer, in_use, everyone) if device_list.strays(offer, in_use) else offer
            if self._listed.get(resource) != basis:  # building a list of 60,000 ids is slow
                self._listed[resource] = basis
                self._endpoints[resource].update(device_list.entries(offer, in_use, everyone))

    def registered(self) -> dict[str, bool]:
        return {name: not each.trouble and name not in self._stock.yielded for name, each in self._endpoints.items()}

    def troubles(self) -> Sequence[str]:
        return [
            f"{resource} is not registered: {endpoint.trouble}"
            for resource, endpoint in self._endpoints.items()
            if endpoint.trouble and resource not in self._stock.yielded
        ]

    def problems(self) -> Sequence[Problem]:
        return [
            Problem(
                "RivalPlugin",
                f"another device plugin ({rival.sockets}) serves {resource}, so this daemon stands back; "
                "remove that plugin from the node and it takes over",
                self._stock.offers[resource].vendor,
                blocking=True,
            )
            for resource, rival in self._rivals.current.items()
            if rival.kin is Kin.STRANGER
        ]
