"""Which resources this daemon serves: it yields to a rival, and takes over from an earlier daemon only when it can."""

import asyncio
from collections.abc import Callable

from hami_plugin import clock
from hami_plugin.cluster.link import ClusterLink
from hami_plugin.device_plugin.endpoints import Endpoints
from hami_plugin.errors import ApiError
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.kubelet.rivals import Kin, Rivals
from hami_plugin.model import Offer, Problem
from hami_plugin.node.owner import NodeCore
from hami_plugin.node.runner import Standing

_PREPARE_SECONDS = 0.1  # enough for files; a slow CLI must not keep a restarted daemon from registering
_TAKEOVER_SECONDS = 5  # a shorter wait for the first probe and the first answers is no news


class Ownership:
    """Keeps the list of other parties current, and calls `on_change` when it differs."""

    def __init__(
        self,
        core: NodeCore,
        cluster: ClusterLink,
        kubelet: PodResources,
        endpoints: Endpoints,
        on_change: Callable[[], None],
    ) -> None:
        self._core = core
        self._cluster = cluster
        self._endpoints = endpoints
        self._on_change = on_change
        self._rivals = Rivals(endpoints.folder, endpoints.instance, kubelet)
        self._began = clock.now()
        self._write_trouble: str | None = "it has not tried to write to the API server yet"

    def _with(self, *kinds: Kin) -> set[str]:
        return {resource for resource, rival in self._rivals.current.items() if rival.kin in kinds}

    def _vendors(self, resources: set[str]) -> set[str]:
        return {self._core.state.offers[resource].vendor for resource in resources}

    @property
    def yielded(self) -> set[str]:
        return set(self._rivals.current)

    def yields(self, vendor: str) -> bool:
        return vendor in self._vendors(self.yielded)

    def scheduled(self) -> list[Offer]:
        """The offers whose annotations are ours to write."""
        return [offer for offer in self.uncontested() if offer.resource not in self._rivals.current]

    def uncontested(self) -> list[Offer]:
        """Also those of another instance of this daemon, since a call may be under way as it takes over."""
        contested = self._with(Kin.STRANGER)
        return [each for each in self._core.state.offers.values() if each.scheduled and each.resource not in contested]

    async def survey(self) -> None:
        offers = self._core.state.offers.values()
        unfit = {o.resource for o in offers if not self._endpoints.has_served(o.resource) and self._why_unfit(o.vendor)}
        before = self._rivals.current
        await self._rivals.survey(offers, self._endpoints.has_listed, unfit)
        self._endpoints.yield_only(self.yielded)
        if self._rivals.current != before:
            self._on_change()

    async def watch(self) -> None:
        quiet = False
        while True:
            await asyncio.sleep(0.2 if self.yielded else 2 if quiet else 0.5)
            if not (quiet := self._rivals.settled()):
                await self.survey()
                self._rivals.remove_our_dead()
                self._endpoints.check_sockets()

    async def standing(self, vendor: str) -> Standing:
        if not self._core.runners[vendor].prepared:
            await self.survey()  # from then on it is kept current
        if vendor in self._vendors(self._with(Kin.STRANGER, Kin.SUCCESSOR)):
            return Standing.THEIRS
        return Standing.NEXT if self.yields(vendor) else Standing.OURS

    async def may_register(self, resource: str) -> bool:
        await self.survey()
        runner = self._core.runners[self._core.state.offers[resource].vendor]
        if resource not in self.yielded and not runner.prepared:
            await asyncio.wait([runner.prepare()], timeout=_PREPARE_SECONDS)
        return resource not in self.yielded

    async def check_access(self) -> None:
        """Only beside an earlier daemon is there a choice to make, so only then are the rights tried out."""
        while self._write_trouble and self._endpoints.peers():
            try:
                await self._cluster.check_may_write()
                self._write_trouble = None
            except ApiError as error:
                self._write_trouble = str(error)
                await asyncio.sleep(2)

    def _why_unfit(self, vendor: str) -> str | None:
        needs_api = any(offer.vendor == vendor for offer in self.uncontested())
        return self._core.why_unfit(vendor) or (self._cluster.trouble or self._write_trouble if needs_api else None)

    def waiting(self) -> list[Problem]:
        """Where an earlier daemon keeps serving, and why."""
        return [
            Problem("TakeoverDelayed", f"the earlier daemon keeps serving, because this one cannot yet: {why}", vendor)
            for vendor in sorted(self._vendors(self._with(Kin.PREDECESSOR)))
            for why in [self._why_unfit(vendor) or "it is about to register"]
        ]

    def problems(self) -> list[Problem]:
        rivals = [
            Problem(
                "RivalPlugin",
                f"another device plugin ({self._rivals.current[resource].sockets}) serves {resource}, so this daemon "
                "stands back; remove that plugin from the node and it takes over",
                self._core.state.offers[resource].vendor,
                blocking=True,
            )
            for resource in sorted(self._with(Kin.STRANGER))
        ]
        return rivals + (self.waiting() if clock.now() - self._began > _TAKEOVER_SECONDS else [])
