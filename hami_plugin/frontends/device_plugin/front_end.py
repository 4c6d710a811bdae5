"""Puts the device plugin together, and derives the Node's and the kubelet's view from one state."""

import asyncio
import contextlib
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin import capacity
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.allocator import Allocator
from hami_plugin.frontends.device_plugin.endpoints import Endpoints
from hami_plugin.frontends.device_plugin.first_install import FirstInstall
from hami_plugin.frontends.device_plugin.forced_env import ForcedEnv
from hami_plugin.frontends.device_plugin.identify import Identifier
from hami_plugin.frontends.device_plugin.locks import Locks
from hami_plugin.frontends.device_plugin.outcomes import Outcomes
from hami_plugin.frontends.device_plugin.rivals import PluginRivals
from hami_plugin.frontends.device_plugin.status_resources import StatusResources
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import CDI_FOLDER
from hami_plugin.kube.kubelet.checkpoint import CheckpointReader
from hami_plugin.kube.kubelet.folders import plugin_folder
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.model import description
from hami_plugin.model.description import DesiredNode
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.model.problems import Problem
from hami_plugin.node.core import NodeCore
from hami_plugin.node.store import NodeState, withdrawn
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.tasks import Tasks

_ANNOTATION_HEAD_START = 0.6  # the scheduler must hear of a fault first, but an API outage must not hide it
_BURST_SECONDS = 0.5
_RECHECK_SECONDS = 1.0


class DevicePlugin:
    """The front end for the kubelet's device plugin API, under one scheduler."""

    def __init__(self, flags: Flags, state: StateDirectory, core: NodeCore, scheduler: Scheduler, tasks: Tasks) -> None:
        cluster = core.cluster
        folder = plugin_folder(flags)
        vendors = {name: runner.vendor for name, runner in core.runners.items()}
        self._cluster = cluster
        self._core = core
        self._scheduler = scheduler
        self._tasks = tasks
        self._stale = asyncio.Event()
        self._publishing = asyncio.Lock()
        self._began = clock.now()
        self._leaving = False
        self._cost_a_pod: set[str] = set()  # faulty devices
        self._kubelet = PodResources(flags[options.KUBELET_DIR])
        self._checkpoint = CheckpointReader(folder)
        self._allocations = CheckpointAllocations(scheduler, vendors, cluster.pods, self._checkpoint)
        self._endpoints = Endpoints(folder, tasks)
        self._rivals = PluginRivals(core, self._kubelet, self._endpoints, self._allocations.kubelet_ids)
        self._locks = Locks(scheduler, self._rivals, cluster)
        self._outcomes = Outcomes(
            scheduler, self._rivals, cluster, self._allocations, self._locks, state.file("outcomes")
        )
        self._status_resources = StatusResources(state)
        self._first_install = FirstInstall(flags, state, cluster, core, scheduler)
        identifier = Identifier(cluster, self._kubelet, self._checkpoint, core.ledger, self._allocations)
        self._forced_env = ForcedEnv(core.host.path(CDI_FOLDER))
        self._allocator = Allocator(
            flags,
            core,
            scheduler,
            self._allocations,
            identifier,
            self._outcomes,
            self._forced_env,
            self._fault_cost_a_pod,
        )
        self.registered = self._endpoints.registered
        core.ledger.sources.append(self._allocations)
        core.ownership.listeners.append(self._stale.set)
        core.store.listeners.append(self._stale.set)

    def start(self) -> None:
        self._tasks.start("deriving the views", self._keep_publishing)
        self._tasks.start("following pods", self._follow_pods)
        self._tasks.start("watching for rivals", self._rivals.watch)
        self._tasks.start("checking access", self._rivals.check_access)
        self._tasks.start("releasing locks", self._locks.run)

    async def stop(self) -> None:
        """A pod whose call is cut off, or that arrives while the kubelet has no plugin, fails for good."""
        if not self._endpoints.shared_with_peer():
            await self._allocator.drain()
            return
        async with self._locks.holding_off_pods():
            await self._allocator.drain()
            async with self._publishing:
                self._leaving = True
            await self._endpoints.leave_to_peer(self._kubelet)

    async def _follow_pods(self) -> None:
        changed = asyncio.Event()
        self._cluster.pods.listeners.append(changed.set)
        while True:
            await clock.wait(changed, None)
            self._allocations.prune()
            self._forced_env.remove_unused(self._allocations.stored_edits())
            self._stale.set()  # held ids are part of the kubelet's lists
            if not self._cluster.trouble and self._allocations.has_unknown_pods():
                await self._cluster.pods.news(clock.now() + _BURST_SECONDS)
            await asyncio.sleep(_BURST_SECONDS)

    async def _keep_publishing(self) -> None:
        while True:
            # What stands in the way ends without any event that we could hear of.
            gathering = self._is_gathering()
            obstructed = await self._publish() or self._core.ownership.rivals or gathering
            await clock.wait(self._stale, _RECHECK_SECONDS if obstructed else None)

    def _is_gathering(self) -> bool:
        """At start the vendors get a moment to finish, so that the Node is patched once."""
        return bool(self._core.starting()) and clock.now() < self._began + _RECHECK_SECONDS

    async def _publish(self) -> list[Problem]:
        async with self._publishing:
            if self._leaving:
                return []
            ownership = self._core.ownership
            await ownership.survey()
            self._first_install.judge()
            state = self._core.state
            held_ids = self._allocations.kubelet_ids()
            listed = self._listed(state)
            amounts = [o for o in self._shown(state) if o not in listed and not ownership.kinds(o.vendor)]
            obstacles = self._status_resources.obstacles(amounts, self._checkpoint.read(), held_ids)
            may_advertise = state.informed and not self._is_gathering()
            if may_advertise and self._core.writer.want(self._desired(state, amounts, obstacles)):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._core.writer.until_tried(), _ANNOTATION_HEAD_START)
            self._endpoints.keep_open(listed, self._allocator, self._rivals.may_register)
            self._endpoints.yield_only(self._rivals.yielded)
            unavailable = self._ids_without_room(listed, held_ids) | self._ids_left_to_dra(listed, held_ids)
            self._endpoints.show(listed, held_ids, state.devices, unavailable)
            problems = [*obstacles, *self._first_install.problems.values()]
            self._core.reporter.update("device plugin", [*problems, *ownership.problems()])
            self._locks.look_again()
            if self._rivals.scheduled() and state.informed:
                self._outcomes.resume()
            return problems

    def _ids_without_room(
        self, resources: list[Resource], held_ids: dict[str, frozenset[str]]
    ) -> dict[str, frozenset[str]]:
        return {
            resource.name: frozenset(
                capacity.ids_without_room(
                    self._core.runners[resource.vendor].vendor,
                    resource,
                    self._core.ledger.allocations(resource.vendor),
                    held_ids.get(resource.name, ()),
                )
            )
            for resource in filter(capacity.applies_to, resources)
        }

    def _ids_left_to_dra(
        self, resources: list[Resource], held_ids: dict[str, frozenset[str]]
    ) -> dict[str, frozenset[str]]:
        """Returns the free ids of the resources whose devices DRA has. An amount alone gives a pod no device."""
        names = self._rivals.left_to_dra
        return {
            resource.name: frozenset(resource.units_by_id).difference(held_ids.get(resource.name, ()))
            for resource in resources
            if resource.name in names and resource.unit_kind is not UnitKind.TALLY
        }

    def _advertised(self, state: NodeState) -> list[Resource]:
        """Returns the resources to write on the Node. A register of devices that DRA has is left without a share."""
        yielded, left_to_dra = self._rivals.yielded, self._rivals.left_to_dra
        on_node = self._cluster.node.annotations if self._cluster.node else {}
        resources = []
        for resource in self._shown(state):
            if resource.name in left_to_dra and resource.scheduled:
                if resource.name not in yielded or self._scheduler.register_keys([resource]) <= on_node.keys():
                    emptied = tuple(replace(device, shares=0) for device in resource.devices)
                    resources.append(replace(resource, devices=emptied))
            elif resource.name not in yielded:
                resources.append(resource)
        return resources

    def _shown(self, state: NodeState) -> list[Resource]:
        hidden = state.withheld | self._first_install.problems.keys()
        return [resource for resource in state.resources.values() if resource.vendor not in hidden]

    def _listed(self, state: NodeState) -> list[Resource]:
        return [resource for resource in self._shown(state) if not self._status_resources.takes(resource)]

    def _desired(self, state: NodeState, amounts: list[Resource], obstacles: list[Problem]) -> DesiredNode:
        self._cost_a_pod &= {device.id for device in state.devices if device.fault}
        blocked = {problem.vendor for problem in obstacles}
        ours = self._advertised(state)
        desired_node = self._scheduler.desired_node(
            [withdrawn(o) if o.vendor in blocked else o for o in ours], self._cost_a_pod
        )
        # Never 0: at its next restart the kubelet would kill the pods that use it.
        desired_node.capacity = {resource.name: amount for resource in amounts if (amount := sum(resource.tallies))}
        desired_node.capacity |= self._status_resources.totals(
            ours, self._cluster.pods.items.values(), self._cluster.node
        )
        if not self._rivals.yielded and not self._core.starting():
            desired_node.description = self._description(state)
        return desired_node

    def _description(self, state: NodeState) -> description.Metadata:
        shown = [found for name, found in sorted(state.inventories.items()) if name not in self._first_install.problems]
        unscheduled = not all(
            resource.scheduled or resource.unit_kind is UnitKind.TALLY for resource in state.resources.values()
        )
        allocations = self._core.ledger.allocations() if unscheduled else []
        return description.metadata(shown, description.with_holders(shown, allocations))

    async def _fault_cost_a_pod(self, device: str) -> None:
        """A scheduler that cannot see the fault must be stopped before the pod's replacement gets to it."""
        if device not in self._cost_a_pod:
            self._cost_a_pod.add(device)
            await self._publish()

    def unready(self) -> list[str]:
        reasons = self._endpoints.troubles(self._listed(self._core.state))
        if resources := self._rivals.scheduled():
            lagging = (
                None
                if self._core.writer.shows(self._scheduler.register_keys(resources))
                else "the Node does not show the devices yet"
            )
            reasons += filter(None, [self._cluster.trouble or self._core.writer.trouble or lagging])
        return reasons
