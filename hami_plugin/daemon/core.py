"""Wires the parts together, and derives the node's and the kubelet's view from one snapshot."""

import asyncio
import contextlib
import functools
import logging
import time

from hami_plugin import __version__, metrics
from hami_plugin.allocation.allocator import Allocator
from hami_plugin.allocation.identify import Identifier
from hami_plugin.allocation.ledger import Ledger
from hami_plugin.allocation.locks import Locks
from hami_plugin.allocation.records import Records
from hami_plugin.allocation.stock import Stock
from hami_plugin.cluster.api import Api
from hami_plugin.cluster.view import Cluster
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import read_sources
from hami_plugin.daemon.heap import Heap
from hami_plugin.daemon.oversize import Oversize
from hami_plugin.daemon.poller import Poller
from hami_plugin.daemon.probes import Probes
from hami_plugin.daemon.problems import Reporter, absences
from hami_plugin.daemon.publisher import Publisher
from hami_plugin.daemon.registrar import Registrar
from hami_plugin.daemon.snapshot import Snapshot, withdrawn
from hami_plugin.daemon.steward import Steward, stewards
from hami_plugin.daemon.tasks import Tasks
from hami_plugin.errors import ApiError
from hami_plugin.host import Host
from hami_plugin.kubelet.checkpoint import CheckpointReader
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.kubelet.rivals import Kin
from hami_plugin.model import Problem
from hami_plugin.schedulers import registry
from hami_plugin.state import StateDirectory

log = logging.getLogger(__name__)
_ANNOTATION_HEAD_START = 0.6  # the scheduler must hear of a fault first, but an API outage must not hide it
_TAKEOVER_SECONDS = 5  # a shorter wait for the first probe and the first answers is no news


class Daemon:
    def __init__(self, flags: Flags, host: Host) -> None:
        self._flags, node_name, kubelet_dir = flags, flags[options.NODE_NAME], flags[options.KUBELET_DIR]
        host.observe = metrics.observe_command
        state, dialect = StateDirectory(flags[options.STATE_DIR], host.identity()), registry.chosen(flags)
        self._tasks, self._heap = Tasks(), Heap()
        self._cluster = cluster = Cluster(Api(flags[options.KUBECONFIG]), node_name)
        self._reporter = Reporter(cluster.events)
        every = stewards(flags, host, state, dialect, node_name, self._reporter.notice)
        self._stock = stock = Stock(dialect, {steward.name: steward.vendor for steward in every})
        self._checkpoint, kubelet = CheckpointReader(kubelet_dir), PodResources(kubelet_dir)
        self._ledger = ledger = Ledger(stock, cluster, self._checkpoint, kubelet_dir)
        self._locks = Locks(stock, cluster)
        self._records = Records(stock, cluster, ledger, self._locks, state.file("outcomes"))
        identifier = Identifier(cluster, kubelet, self._checkpoint, ledger)
        self._allocator = Allocator(stock, cluster, ledger, identifier, self._records, flags)
        self._snapshot = Snapshot(stock, ledger)
        self._pollers = {
            each.name: Poller(
                each,
                self._snapshot,
                ledger,
                functools.partial(self._may_act, each),
                functools.partial(self._may_tidy, each),
                self._publish,
            )
            for each in every
        }
        self._registrar = Registrar(kubelet_dir, kubelet, stock, self._allocator, self._pollers, self._tasks)
        self._publisher, self._oversize = (
            Publisher(cluster, lambda: self._stale.set()),
            Oversize(state.file("status-resources")),
        )
        self._remembered_node = state.file("node")
        self._labels: dict[str, str] = self._remembered_node.load().get("labels", {})
        self._announced: dict[str, object] = {}
        self._publishing, self._stale = asyncio.Lock(), asyncio.Event()
        cluster.pods.listeners.append(self._stale.set)
        cluster.nodes.listeners.append(self._node_changed)
        self._registrar.on_change = self._stale.set
        self._registrar.why_unfit = self._why_unfit
        self._allocator.until_prepared = lambda vendor: self._pollers[vendor].until_prepared()
        self._allocator.on_faulty_device = self._fault_cost_a_pod
        self._began = time.monotonic()
        self._leaving = False
        self._cost_a_pod: set[str] = set()
        self._write_trouble: str | None = "it has not tried to write to the API server yet"

    async def run(self, stop: asyncio.Event) -> None:
        log.info("hami-plugin %s on %s, scheduler %s", __version__, self._cluster.node_name, self._stock.dialect.name)
        self._reconfigure()
        for name, poller in self._pollers.items():
            self._tasks.start(f"polling {name}", poller.poll)
            self._tasks.start(f"tidying {name}", poller.tidy)
        self._tasks.start("the cluster side", self._join_cluster)
        self._tasks.start("following changes", self._follow)
        self._tasks.start("watching for rivals", self._registrar.watch)
        if self._flags[options.LISTEN] != "off":
            probes = Probes(self._unhealthy, self._unready, self._scrape)
            self._tasks.start("the probes", functools.partial(probes.serve, self._flags[options.LISTEN]))
        await stop.wait()
        if self._registrar.has_peer():
            async with self._locks.holding_off_pods():
                await self._drain()
                async with self._publishing:
                    self._leaving = True
                await self._registrar.leave_to_peer()
        else:
            await self._drain()
        await self._tasks.stop()
        log.info("stopped")

    async def _drain(self) -> None:
        """A pod whose Allocate is cut off fails for good, so one in flight is seen through."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._allocator.idle(), self._flags[options.ALLOCATE_TIMEOUT])

    def _why_unfit(self, vendor: str) -> str | None:
        """What would keep this daemon from serving a vendor's pods."""
        poller = self._pollers[vendor]
        if not poller.scanned or not poller.prepared:
            return "the first probe is not done"
        if blocking := [p.message for p in self._snapshot.inventories[vendor].problems if p.blocking]:
            return blocking[0]
        if any(offer.vendor == vendor for offer in self._stock.uncontested()):
            return self._cluster.trouble or self._write_trouble
        return None

    async def _check_access(self) -> None:
        """Only beside an earlier instance is there a choice to make."""
        while self._write_trouble and self._registrar.peers():
            try:
                await self._cluster.check_may_write()
                self._write_trouble = None
            except ApiError as error:
                self._write_trouble = str(error)
                self._stale.set()
                await asyncio.sleep(2)

    async def _fault_cost_a_pod(self, device: str) -> None:
        """A scheduler that cannot see the fault must be stopped before the pod's replacement gets to it."""
        if device not in self._cost_a_pod:
            self._cost_a_pod.add(device)
            self._snapshot.has_news = True
            await self._publish()

    async def _join_cluster(self) -> None:
        """Loading the API client takes longer than all else, so the kubelet comes first."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._registrar.first_registered(), 0.5)
        metrics.registry()
        self._cluster.start()
        self._tasks.start("checking access", self._check_access)
        self._tasks.start("publishing", self._publisher.run)
        self._tasks.start("releasing locks", self._locks.run)
        self._tasks.start("sending events", self._cluster.events.run)

    def _node_changed(self) -> None:
        if (node := self._cluster.node) and (node.labels != self._labels or not self._publisher.wants_anything):
            self._stale.set()

    def _reconfigure(self) -> bool:
        if (node := self._cluster.node) and node.labels != self._labels:
            self._labels = dict(node.labels)
        files = functools.cache(functools.partial(read_sources, self._flags))
        changed = [poller for poller in self._pollers.values() if poller.steward.reconfigure(self._labels, files)]
        for poller in changed:
            poller.reconfigured()
        return bool(changed)

    async def _follow(self) -> None:
        """Pods, labels, rivals and config files change what is published, too."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(5, self._flags[options.POLL_INTERVAL])):
                    await self._stale.wait()
            stale = self._stale.is_set()
            self._stale.clear()
            if self._reconfigure() or stale:
                self._ledger.prune()
                self._snapshot.refresh()
                await self._publish()
            if self._stock.scheduled():
                self._records.resume()
            if not self._cluster.trouble:
                with contextlib.suppress(ApiError):
                    if stale and self._ledger.has_strangers():
                        await self._ledger.refresh()
            if stale:
                starting = not self._snapshot.informed
                await asyncio.sleep(0.02 if starting else 0.5)  # gathers a burst of pod events into one pass
                if not starting:
                    self._heap.trim()

    async def _may_act(self, steward: Steward) -> bool:
        """Whether the host and the devices are ours to change."""
        if not self._pollers[steward.name].prepared:
            await self._registrar.survey()  # from then on it is kept current
        present = bool(self._snapshot.inventories[steward.name].devices)
        waiting = steward.name in self._registrar.left_to(Kin.PREDECESSOR)  # preparing shows whether it can serve
        return present and steward.sources is not None and (waiting or not self._stock.yields(steward.name))

    def _may_tidy(self, steward: Steward) -> bool:
        return not self._stock.yields(steward.name)

    async def _publish(self) -> None:
        """Both views, from one snapshot."""
        async with self._publishing:
            if self._leaving or not self._snapshot.take_news():
                return
            await self._registrar.survey()
            offers, everyone = list(self._stock.offers.values()), self._snapshot.devices
            held_ids = self._ledger.kubelet_ids()
            in_status = [offer for offer in offers if self._oversize.goes_to_status(offer)]
            ours = [offer for offer in in_status if not self._stock.yields(offer.vendor)]
            obstacles = self._oversize.obstacles(ours, self._checkpoint.read(), held_ids)
            blocked = {problem.vendor for problem in obstacles}
            self._cost_a_pod &= {device.id for device in everyone if device.fault}
            shown = [withdrawn(offer) if offer.vendor in blocked else offer for offer in self._stock.scheduled()]
            advert = self._stock.dialect.advert(shown, self._cost_a_pod)
            # Never 0: at its next restart the kubelet would kill the pods that use it.
            advert.capacity = {offer.resource: amount for offer in ours if (amount := sum(offer.tallies))}
            # Ids in use and the node's labels decide what is advertised, so both must have been seen.
            node = self._cluster.node
            if self._snapshot.informed and node and node.labels == self._labels and self._publisher.want(advert):
                await asyncio.wait([asyncio.ensure_future(self._publisher.sync())], timeout=_ANNOTATION_HEAD_START)
            self._registrar.list([offer for offer in offers if offer not in in_status], held_ids, everyone)
            self._remembered_node.save({"labels": self._labels})
            self._report(obstacles)
            self._locks.look_again()
            if obstacles or self._registrar.left_to(Kin.PREDECESSOR):
                self._snapshot.has_news = True  # they end without any event that we could hear of

    def _report(self, obstacles: list[Problem]) -> None:
        complete = len(self._snapshot.inventories) == len(self._pollers)
        absent = absences(self._snapshot.inventories, bool(self._flags[options.VENDORS])) if complete else []
        problems = [problem for found in self._snapshot.inventories.values() for problem in found.problems]
        problems += [
            Problem("TakeoverDelayed", f"the earlier daemon keeps serving, because this one cannot: {why}", vendor)
            for vendor in self._registrar.left_to(Kin.PREDECESSOR)
            if (why := self._why_unfit(vendor)) and time.monotonic() - self._began > _TAKEOVER_SECONDS
        ]
        self._reporter.update([*problems, *absent, *obstacles, *self._registrar.problems(), *self._publisher.problems])
        for name, found in self._snapshot.inventories.items():
            steward = self._pollers[name].steward
            if found.offers and self._announced.get(name) != (settings := steward.view.effective):
                self._announced[name] = settings
                self._reporter.tell("Configured", f"{name}: {steward.summary()}")

    def _unhealthy(self) -> list[str]:
        return [f"the poll of {name} has stalled" for name, poller in self._pollers.items() if poller.stalled]

    def _unready(self) -> list[str]:
        reasons = [f"{name}: the first probe is not done" for name, p in self._pollers.items() if not p.scanned]
        reasons += [str(p) for p in self._reporter.current if p.blocking]
        reasons += [
            f"{vendor}: the earlier daemon keeps serving: {self._why_unfit(vendor) or 'this one is taking over'}"
            for vendor in self._registrar.left_to(Kin.PREDECESSOR)
        ]
        reasons += self._registrar.troubles()
        if not self._stock.offers:
            reasons += ["no device is offered", *map(str, self._reporter.current)]
        elif self._stock.scheduled():
            lagging = None if self._publisher.in_step else "the Node does not show the devices yet"
            reasons += filter(None, [self._cluster.trouble or self._publisher.trouble or lagging])
        return list(dict.fromkeys(reasons))

    def _scrape(self) -> bytes:
        from hami_plugin.daemon import gauges  # loads prometheus_client

        own = gauges.daemon_gauges(not self._unready(), self._registrar.registered(), self._reporter.current)
        return bytes(gauges.Page(*own, *gauges.device_gauges(self._snapshot.devices, self._ledger.holds())))
