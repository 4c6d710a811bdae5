"""Finds who else serves a resource through the kubelet's device plugin API, and keeps our endpoints silent then."""

import asyncio
import math
from collections.abc import Callable, Collection

from hami_plugin import clock
from hami_plugin.errors import ApiError
from hami_plugin.frontends.device_plugin.endpoints import Endpoints
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.kube.kubelet.rivals import Rivals
from hami_plugin.kube.kubelet.sockets import PluginSocket
from hami_plugin.model.devices import Resource
from hami_plugin.model.problems import Rival, RivalKind
from hami_plugin.node.core import NodeCore

_HANDOVER_SECONDS = 10  # for this long after another daemon has left, the kubelet's count is checked
_PREPARE_SECONDS = 0.1  # enough for files; a slow CLI must not keep a restarted daemon from registering


class PluginRivals:
    """Reports other plugins' sockets to the node core, and says which resources are left to this daemon."""

    def __init__(
        self, core: NodeCore, kubelet: PodResources, endpoints: Endpoints, held: Callable[[], Collection[str]]
    ) -> None:
        """`held` returns the names of the resources that pods hold."""
        self._held = held
        self._core = core
        self._kubelet = kubelet
        self._ownership = core.ownership
        self._endpoints = endpoints
        self._sockets = Rivals(endpoints.folder, endpoints.instance, kubelet)
        core.ownership.finders.append(self._find)
        core.ownership.listeners.append(lambda: endpoints.yield_only(self.yielded))

    async def _find(self) -> list[Rival]:
        resources = self._core.state.resources.values()
        not_ready = {
            resource.name
            for resource in resources
            if not self._endpoints.has_served(resource.name) and self._ownership.why_cannot_serve(resource.vendor)
        }
        await self._sockets.survey(resources, self._endpoints.has_listed, not_ready)
        return list(self._sockets.current.values())

    @property
    def yielded(self) -> set[str]:
        """Returns the names of the resources that someone else serves."""
        resources = self._core.state.resources
        contested = {name for name, resource in resources.items() if self._ownership.kinds(resource.vendor, name)}
        return contested - self.closed

    @property
    def left_to_dra(self) -> set[str]:
        """Returns the names of the resources whose devices DRA has, and that no other device plugin serves."""
        rivals = self._ownership.rivals
        vendors = {rival.vendor for rival in rivals if not rival.resource}
        names = {name for name, resource in self._core.state.resources.items() if resource.vendor in vendors}
        return names.difference(rival.resource for rival in rivals)

    @property
    def closed(self) -> set[str]:
        """Returns the names of the resources that are left to DRA but stay registered, with no free id.

        Falling silent would leave the last list in force, and pods that hold ids fail at a reboot without a plugin.
        """
        return {name for name in self.left_to_dra if self._endpoints.has_served(name) or name in self._held()}

    def scheduled(self) -> list[Resource]:
        """Returns the resources whose annotations are ours to write."""
        yielded = self.yielded
        return [resource for resource in self.uncontested() if resource.name not in yielded]

    def uncontested(self) -> list[Resource]:
        """Returns the scheduled resources that no other plugin serves.

        Those of another daemon of ours are among them, since a call may be under way as that one takes over.
        """
        closed = self.closed
        return [
            resource
            for name, resource in self._core.state.resources.items()
            if resource.scheduled
            and (name in closed or RivalKind.OTHER_PLUGIN not in self._ownership.kinds(resource.vendor, name))
        ]

    async def watch(self) -> None:
        """Looks at the kubelet's sockets while they change, and only at their folder once they have settled.

        The pause is short, because the kubelet drops a resource when a newer daemon leaves that we never saw.
        """
        peers: set[PluginSocket] = set()
        check_until = -math.inf
        while True:
            await asyncio.sleep(0.2 if self._ownership.rivals else 0.5)
            quiet = self._sockets.settled() and not self._ownership.rivals
            if not quiet:
                await self._ownership.survey()
                self._sockets.remove_our_dead()
                self._endpoints.check_sockets()
            if peers - self._sockets.peers():
                check_until = clock.now() + _HANDOVER_SECONDS
            peers = self._sockets.peers()
            if clock.now() < check_until:
                await self._endpoints.register_dropped(self._kubelet)

    async def may_register(self, resource_name: str) -> bool:
        """Whether a resource is ours to register now. If so, the host first gets a moment to be prepared."""
        await self._ownership.survey()
        runner = self._core.runners[self._core.state.resources[resource_name].vendor]
        if resource_name not in self.yielded and not runner.prepared:
            await asyncio.wait([runner.prepare()], timeout=_PREPARE_SECONDS)
        return resource_name not in self.yielded

    async def check_access(self) -> None:
        """Tries out the daemon's rights while an earlier daemon serves, because only then is there a choice to make."""
        while self._core.write_trouble and self._endpoints.peers():
            try:
                await self._core.cluster.check_may_write()
                self._core.write_trouble = None
            except ApiError as error:
                self._core.write_trouble = str(error)
                await asyncio.sleep(2)
