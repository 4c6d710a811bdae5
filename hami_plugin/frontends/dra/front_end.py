"""Puts DRA together, and derives the slices, the sockets and the Node's description from one state."""

import asyncio
import contextlib
import functools
import time

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, StateError
from hami_plugin.frontends.dra import slices, upkeep
from hami_plugin.frontends.dra.allocations import ClaimAllocations
from hami_plugin.frontends.dra.leftovers import Leftovers, with_description
from hami_plugin.frontends.dra.pools import Pool
from hami_plugin.frontends.dra.preparer import Preparer
from hami_plugin.frontends.dra.publisher import SlicePublisher
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.frontends.dra.rivals import DevicePlugins, Neighbours, PluginResources, obstacle
from hami_plugin.frontends.dra.waker import Waker
from hami_plugin.kube.kubelet.dra_socket import DraSocket, Registry
from hami_plugin.kube.kubelet.folders import registry_folder
from hami_plugin.model import description
from hami_plugin.model.pods import Json
from hami_plugin.model.problems import Problem, Rival, RivalKind
from hami_plugin.node.core import NodeCore
from hami_plugin.tasks import Tasks
from hami_plugin.vendors.dra import NodeFacts
from hami_plugin.vendors.registry import dra_profiles

_LOOK_SECONDS = 2.0
_BURST_SECONDS = 0.1


class DraDriver:
    """The front end for the kubelet's DRA API."""

    def __init__(self, flags: Flags, records: PreparedClaims, core: NodeCore, tasks: Tasks) -> None:
        cluster = core.cluster
        self._cluster = cluster
        self._core = core
        self._tasks = tasks
        self._records = records
        self._instance = time.time_ns() // 1000
        self._plugins = DevicePlugins(flags)
        self._leftovers = Leftovers(flags, records.state, self._plugins)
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
        for vendor in {*self._by_vendor, *(record.vendor for record in self._records.all())}:
            self._tasks.start(f"tidying the claims of {vendor}", functools.partial(self._keep_tidying, vendor))

    async def stop(self) -> None:
        """Closes the sockets. The slices stay for a successor, and without one the kubelet removes them."""
        self._tasks.cancel("deriving the slices")
        await asyncio.gather(*(each.close() for each in self._sockets.values()))

    def _serving(self) -> list[Pool]:
        drivers = (driver for driver in self._drivers.values() if driver.vendor not in self._core.state.withheld)
        return list(filter(None, map(self._preparer.pools.of, drivers)))

    async def _find_rivals(self) -> list[Rival]:
        self._around = await Neighbours.look(self._registry, self._plugins.listening())
        self._core.write_trouble = self._publisher.trouble
        found = []
        for vendor, drivers in self._by_vendor.items():
            served = PluginResources(drivers, self._core.state.resources_of(vendor))
            pods = self._cluster.pods.items.values()
            if served.resources and (
                problem := obstacle(served, self._around, self._plugins, self._cluster.node, pods)
            ):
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

    async def _tend_sockets(self, serving: list[Pool]) -> None:
        """Opens and closes the drivers' sockets. A driver without devices still listens for its claims' ends."""
        needed = {driver.name for driver, *_ in serving if not self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN)}
        if not all(self._sockets[name].is_open for name in self._drivers):
            needed |= {record.driver for record in self._records.all()}
        for name, socket in self._sockets.items():
            if name in self._around.drivers:
                await socket.close()
            elif socket.is_open or (
                name in needed and not self._has_rival(self._drivers[name].vendor, RivalKind.EARLIER_DAEMON)
            ):
                await socket.keep_open()
        for driver, resource, names in serving:
            faults = {names[device.id]: device.fault for device in resource.devices}
            self._sockets[driver.name].service.show_health(faults)

    def _derive_slices(self, serving: list[Pool]) -> None:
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
        uncontested = len(ours) == len(self._by_vendor) and not rivals
        free = {
            name: PluginResources(self._by_vendor[name], state.resources_of(name))
            for name in ours
            if state.resources_of(name) and not self._core.ownership.kinds(name)
        }
        removal = self._leftovers.removal(node, free, uncontested)
        basis = serving, ours, rivals, features, node.labels, state.inventories, removal
        if basis == self._derived_from:
            return
        self._derived_from = basis
        wish: dict[str, list[list[Json]]] = {driver.name: [] for name in ours for driver in self._by_vendor[name]}
        for pool in serving:
            driver = pool.driver
            if driver.vendor in ours and not self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN):
                around = NodeFacts(node.labels, state.inventories[driver.vendor].driver)
                wish[driver.name] = slices.devices_by_slice(pool, around, features)
        self._publisher.want(wish)
        if self._preparer.has_refused:
            self._preparer.has_refused = False
            self._waker.wake()
        devices = slices.summaries(state.devices, serving, features.sharing)
        metadata = description.metadata(state.inventories.values(), devices) if uncontested else {}
        self._core.writer.want(with_description(removal, metadata))

    def _problems(self, serving: list[Pool]) -> list[Problem]:
        problems = self._core.ownership.problems()
        features = self._publisher.features
        shareable = (pool.driver.is_shareable(device) for pool in serving for device in pool.resource.devices)
        if features and not features.sharing and any(shareable):
            problems.append(Problem("SharingUnavailable", slices.NO_SHARING))
        state = self._core.state
        named = {device_id for pool in serving for device_id in pool.names}
        offered = (each for each in state.resources.values() if state.informed and each.vendor not in state.withheld)
        for device in {each.id: each for resource in offered for each in resource.devices}.values():
            if device.id not in named and any(driver.serves(device) for driver in self._by_vendor[device.vendor]):
                message = (
                    f"{device.id} is not published, because a query that its name depends on has failed; the "
                    "daemon tries it again at each poll"
                )
                problems.append(Problem("DeviceUnnamed", message, device.vendor, device.id))
        if trouble := self._records.spec_trouble:
            problems.append(Problem("NodeNotPrepared", f"claims are refused: {trouble}", blocking=True))
        if trouble := self._records.state_trouble:
            problems.append(Problem("StateNotSaved", f"claims are served from their CDI specs alone: {trouble}"))
        return problems

    async def _keep_tidying(self, vendor: str) -> None:
        """Follows the pods that use a vendor's claims, and reports the claims that they cannot share."""
        changed = asyncio.Event()
        self._cluster.pods.listeners.append(changed.set)
        self._core.store.listeners.append(changed.set)
        while True:
            with contextlib.suppress(ApiError, StateError):  # `_problems` and the client report those
                await upkeep.tidy(self._core, self._records, vendor)
                problems = [
                    Problem("ClaimMisused", f"{record.key} was prepared earlier, and now {reason}", vendor)
                    for record, reason in await self._preparer.misused(vendor)
                ]
                self._core.reporter.update(f"claims of {vendor}", problems)
            await clock.wait(changed, self._tidy_seconds)
            await asyncio.sleep(_BURST_SECONDS)

    def registered(self) -> dict[str, bool]:
        return {name: not socket.trouble for name, socket in self._sockets.items() if socket.is_open}

    def unready(self) -> list[str]:
        reasons = list(filter(None, [self._cluster.trouble or self._publisher.trouble]))
        for driver, *_ in self._serving():
            if self._has_rival(driver.vendor, RivalKind.OTHER_PLUGIN, RivalKind.EARLIER_DAEMON):
                continue  # the node core reports those
            if trouble := self._sockets[driver.name].trouble:
                reasons.append(f"{driver.name} is not registered: {trouble}")
            elif not self._has_rival(driver.vendor, RivalKind.NEWER_DAEMON) and not self._publisher.shows(driver.name):
                reasons.append(f"the slices of {driver.name} are not written yet")
        return reasons
