"""Which resources this daemon serves: it yields to a rival, and takes over from an earlier daemon only when it can."""

import asyncio
from collections.abc import Callable

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.frontends.device_plugin.endpoints import Endpoints
from hami_plugin.kube.client import NodeClient
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.kube.kubelet.rivals import RivalKind, Rivals
from hami_plugin.model.devices import Problem, Resource
from hami_plugin.node.core import NodeCore
from hami_plugin.node.runner import Owner

_PREPARE_SECONDS = 0.1  # enough for files; a slow CLI must not keep a restarted daemon from registering
_TAKEOVER_SECONDS = 5  # a shorter wait for the first probe and the first answers is no news


class Ownership:
    """Keeps the list of other parties current, and calls `on_change` when it differs."""

    def __init__(
        self,
        core: NodeCore,
        cluster: NodeClient,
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

    def _with(self, *kinds: RivalKind) -> set[str]:
        return {resource for resource, rival in self._rivals.current.items() if rival.kin in kinds}

    def _vendors(self, resources: set[str]) -> set[str]:
        return {self._core.state.resources[resource].vendor for resource in resources}

    @property
    def yielded(self) -> set[str]:
        return set(self._rivals.current)

    def yields(self, vendor: str) -> bool:
        return vendor in self._vendors(self.yielded)

    def scheduled(self) -> list[Resource]:
        """The offers whose annotations are ours to write."""
        return [resource for resource in self.uncontested() if resource.name not in self._rivals.current]

    def uncontested(self) -> list[Resource]:
        """Also those of another instance of this daemon, since a call may be under way as it takes over."""
        contested = self._with(RivalKind.STRANGER)
        return [each for each in self._core.state.resources.values() if each.scheduled and each.name not in contested]

    async def survey(self) -> None:
        resources = self._core.state.resources.values()
        unfit = {o.name for o in resources if not self._endpoints.has_served(o.name) and self._why_unfit(o.vendor)}
        before = self._rivals.current
        await self._rivals.survey(resources, self._endpoints.has_listed, unfit)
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

    async def standing(self, vendor: str) -> Owner:
        if not self._core.runners[vendor].prepared:
            await self.survey()  # from then on it is kept current
        if vendor in self._vendors(self._with(RivalKind.STRANGER, RivalKind.SUCCESSOR)):
            return Owner.THEIRS
        return Owner.NEXT if self.yields(vendor) else Owner.OURS

    async def may_register(self, resource: str) -> bool:
        await self.survey()
        runner = self._core.runners[self._core.state.resources[resource].vendor]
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
        needs_api = any(resource.vendor == vendor for resource in self.uncontested())
        return self._core.why_unfit(vendor) or (self._cluster.trouble or self._write_trouble if needs_api else None)

    def waiting(self) -> list[Problem]:
        """Where an earlier daemon keeps serving, and why."""
        return [
            Problem("TakeoverDelayed", f"the earlier daemon keeps serving, because this one cannot yet: {why}", vendor)
            for vendor in sorted(self._vendors(self._with(RivalKind.PREDECESSOR)))
            for why in [self._why_unfit(vendor) or "it is about to register"]
        ]

    def problems(self) -> list[Problem]:
        rivals = [
            Problem(
                "RivalPlugin",
                f"another device plugin ({self._rivals.current[resource].sockets}) serves {resource}, so this daemon "
                "stands back; remove that plugin from the node and it takes over",
                self._core.state.resources[resource].vendor,
                blocking=True,
            )
            for resource in sorted(self._with(RivalKind.STRANGER))
        ]
        return rivals + (self.waiting() if clock.now() - self._began > _TAKEOVER_SECONDS else [])
