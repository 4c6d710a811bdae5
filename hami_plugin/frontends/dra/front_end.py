"""Puts DRA together, and derives the slices, the sockets and the Node's description from one state."""

import asyncio
import contextlib
import time

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, StateError
from hami_plugin.frontends.dra import slices
from hami_plugin.frontends.dra.allocations import ClaimAllocations
from hami_plugin.frontends.dra.preparer import Preparer
from hami_plugin.frontends.dra.publisher import SlicePublisher
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.frontends.dra.rivals import Neighbours, obstacle
from hami_plugin.frontends.dra.waker import Waker
from hami_plugin.kube.kubelet.dra_socket import DraSocket, Registry
from hami_plugin.kube.kubelet.folders import plugin_folder, registry_folder
from hami_plugin.model import description
from hami_plugin.model.description import DesiredNode
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Json
from hami_plugin.model.problems import Problem, Rival, RivalKind
from hami_plugin.node.core import NodeCore
from hami_plugin.tasks import Tasks
from hami_plugin.vendors.dra import DraProfile, NodeFacts
from hami_plugin.vendors.registry import dra_profiles

_LOOK_SECONDS = 2.0


class DraDriver:
    """The front end for the kubelet's DRA API."""

    def __init__(self, flags: Flags, records: PreparedClaims, core: NodeCore, tasks: Tasks) -> None:
        cluster = core.cluster
        self._cluster = cluster
        self._core = core
        self._tasks = tasks
        self._records = records
        self._instance = time.time_ns() // 1000
        self._plugin_folder = plugin_folder(flags)
        self._registry = Registry(registry_folder(flags), self._instance)
        self._by_vendor = {vendor: dra_profiles(vendor) for vendor in core.runners}
        self._drivers = {driver.name: driver for each in self._by_vendor.values() for driver in each}
        self._stale = asyncio.Event()
        self._tidy_seconds = flags[options.POLL_INTERVAL]
        self._waker = Waker(cluster)
        self._around = Neighbours({}, [], [], [])
        self._derived_from: object = None
        self._publisher = SlicePublisher(cluster, self._stale.set)
        self._preparer = Preparer(core, self._drivers, records)
        place = cluster.node_name, self._registry.folder, self._instance
        self._sockets = {name: DraSocket(name, *place, self._preparer, self._waker.wake) for name in self._drivers}
        core.ledger.sources.append(ClaimAllocations(records, cluster.pods))
        core.ownership.finders.append(self._find_rivals)
        core.store.listeners.append(self._stale.set)
        cluster.nodes.listeners.append(self._stale.set)

    def start(self) -> None:
        self._publisher.start_watching()
        self._tasks.start("deriving the slices", self._keep_deriving)
        self._tasks.start("writing the slices", self._publisher.run)
        self._tasks.start("waking waiting pods", self._waker.run)
        self._tasks.start("tidying claims", self._keep_tidying)

    async def stop(self) -> None:
        """The slices stay, for a successor. Without one the kubelet removes them."""
        self._tasks.cancel("deriving the slices")
        await asyncio.gather(*(each.close() for each in self._sockets.values()))

    def _resources(self, vendor: str) -> list[Resource]:
        state = self._core.state
        return [each for each in state.resources.values() if each.vendor == vendor and vendor not in state.withheld]

    def _serving(self) -> list[tuple[DraProfile, Resource]]:
        pairs = ((driver, driver.resource(self._resources(driver.vendor))) for driver in self._drivers.values())
        return [(driver, resource) for driver, resource in pairs if resource]

    async def _find_rivals(self) -> list[Rival]:
        self._around = await Neighbours.look(self._registry, self._plugin_folder)
        self._core.write_trouble = self._publisher.trouble
        found = []
        for vendor, drivers in self._by_vendor.items():
            resources = self._core.state.resources_of(vendor)
            pods = self._cluster.pods.items.values()
            if resources and (problem := obstacle(drivers, resources, self._around, self._cluster.node, pods)):
                found.append(Rival(vendor, RivalKind.OTHER_PLUGIN, problem=problem))
            instances = self._around.instances(drivers)
            listens = any(self._sockets[driver.name].is_open for driver in drivers)
            if any(instance > self._instance for instance in instances):
                found.append(Rival(vendor, RivalKind.NEWER_DAEMON))
            elif instances and not listens and self._core.ownership.why_cannot_serve(vendor):
                # The kubelet sends every call to the newest socket, so only a daemon that can serve may listen.
                found.append(Rival(vendor, RivalKind.EARLIER_DAEMON))
        return found

    def _has_rival(self, vendor: str, *kinds: RivalKind) -> bool:
        return not self._core.ownership.kinds(vendor).isdisjoint(kinds)

    async def _keep_deriving(self) -> None:
        while True:
            await self._core.ownership.survey()
            self._registry.remove(self._around.dead)
            serving = self._serving()
            await self._tend_sockets(serving)
            self._derive_slices(serving)
            self._core.reporter.update("dra", self._problems(serving))
            await clock.wait(self._stale, _LOOK_SECONDS)

    async def _tend_sockets(self, serving: list[tuple[DraProfile, Resource]]) -> None:
        """A driver without devices still listens for its claims' ends."""
        needed = {driver.name for driver, _ in serving if not self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN)}
        if not all(self._sockets[name].is_open for name in self._drivers):
            needed |= {record.driver for record in self._records.all()}
        for name, socket in self._sockets.items():
            if name in self._around.drivers:
                await socket.close()
            elif socket.is_open or (
                name in needed and not self._has_rival(self._drivers[name].vendor, RivalKind.EARLIER_DAEMON)
            ):
                await socket.keep_open()
        for driver, resource in serving:
            faults = {str(driver.device_name(device)): device.fault for device in resource.devices}
            self._sockets[driver.name].service.show_health(faults)

    def _derive_slices(self, serving: list[tuple[DraProfile, Resource]]) -> None:
        state = self._core.state
        node = self._cluster.node
        if not (features := self._publisher.features) or not node or not state.informed:
            return
        rivals = self._core.ownership.rivals
        daemons = RivalKind.NEWER_DAEMON, RivalKind.EARLIER_DAEMON
        ours = [
            name
            for name in self._by_vendor
            if not self._has_rival(name, *daemons) and name not in self._core.starting()
        ]
        basis = serving, ours, rivals, features, node.labels, state.inventories
        if basis == self._derived_from:
            return
        self._derived_from = basis
        wish: dict[str, list[list[Json]]] = {driver.name: [] for name in ours for driver in self._by_vendor[name]}
        for driver, resource in serving:
            if driver.vendor in ours and not self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN):
                around = NodeFacts(node.labels, state.inventories[driver.vendor].driver)
                wish[driver.name] = slices.devices_by_slice(driver, resource, around, features)
        self._publisher.want(wish)
        if self._preparer.has_refused:
            self._preparer.has_refused = False
            self._waker.wake()
        devices = slices.summaries(state.devices, serving, features.sharing)
        uncontested = len(ours) == len(self._by_vendor) and not rivals
        metadata = description.metadata(state.inventories.values(), devices) if uncontested else {}
        self._core.writer.want(DesiredNode(description=metadata))

    def _problems(self, serving: list[tuple[DraProfile, Resource]]) -> list[Problem]:
        problems = self._core.ownership.problems()
        features = self._publisher.features
        if features and not features.sharing and any(d.is_shareable(each) for d, o in serving for each in o.devices):
            problems.append(Problem("SharingUnavailable", slices.NO_SHARING))
        for driver in self._drivers.values():
            devices = {each.id: each for resource in self._resources(driver.vendor) for each in resource.devices}
            for device in (each for each in devices.values() if driver.serves(each) and not driver.device_name(each)):
                message = f"{device.id} is not published, because a query that its name comes from has failed"
                problems.append(Problem("DeviceUnnamed", message, driver.vendor, device.id))
        return problems

    async def _keep_tidying(self) -> None:
        while True:
            problems = []
            try:
                with contextlib.suppress(ApiError):
                    await self._preparer.tidy()
            except StateError as error:
                problems.append(Problem("NodeNotPrepared", f"claims are refused: {error}", blocking=True))
            problems += [
                Problem("ClaimMisused", f"{record.key} was prepared earlier, and now {reason}", record.vendor)
                for record, reason in self._preparer.overused()
            ]
            self._core.reporter.update("claims", problems)
            await asyncio.sleep(self._tidy_seconds)

    def registered(self) -> dict[str, bool]:
        return {name: not socket.trouble for name, socket in self._sockets.items() if socket.is_open}

    def unready(self) -> list[str]:
        reasons = list(filter(None, [self._cluster.trouble or self._publisher.trouble]))
        for driver, _ in self._serving():
            if self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN, RivalKind.EARLIER_DAEMON):
                continue  # the node core reports those
            if trouble := self._sockets[driver.name].trouble:
                reasons.append(f"{driver.name} is not registered: {trouble}")
            elif not self._has_rival(driver.vendor, RivalKind.NEWER_DAEMON) and not self._publisher.shows(driver.name):
                reasons.append(f"the slices of {driver.name} are not written yet")
        return reasons
