"""Derives the node's state from its vendors, its config and its pods. Nothing else changes that state."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import read_sources
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.kube.client import NodeClient
from hami_plugin.model import conditions, description
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.description import cordoned_ids
from hami_plugin.model.devices import Device
from hami_plugin.model.policy import Policy
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.node import clearing
from hami_plugin.node.configured import remembered_node, wanted_vendors
from hami_plugin.node.ledger import Ledger
from hami_plugin.node.ownership import Owner, Ownership
from hami_plugin.node.policy_changes import Occupancy
from hami_plugin.node.problems import Reporter, absences
from hami_plugin.node.renaming import name_clashes
from hami_plugin.node.runner import VendorRunner
from hami_plugin.node.store import NodeState, Store, with_cordons
from hami_plugin.node.writer import Handshake, NodeWriter
from hami_plugin.tasks import Tasks

_CONFIG_SECONDS = 5
_CLOSING_SECONDS = 20  # HAMi reads the registers every 15 s
_BURST_SECONDS = 0.5  # gathers a burst of pod events into one pass


class NodeCore:
    """Owns what both front ends share: the node's state, the ledger, ownership and the writer of the Node."""

    def __init__(
        self,
        *,
        flags: Flags,
        host: Host,
        state: StateDirectory,
        cluster: NodeClient,
        capabilities: Callable[[str], SchedulerCapabilities],
        cordon_keys: Sequence[str],
        handshake: Handshake,
    ) -> None:
        self._flags = flags
        self.host = host
        self.cluster = cluster
        self.reporter = Reporter(cluster.events)
        self.store = Store()
        self.ledger = Ledger(self.store, cluster.pods, flags[options.KUBELET_DIR])
        self.ownership = Ownership(self._why_cannot_serve)
        self.writer = NodeWriter(cluster, handshake, functools.partial(self.reporter.update, "Node"))
        self.write_trouble: str | None = (
            "it has not yet checked that it may write to the API server"  # set by the front end
        )
        self._labels, self._cordoned = remembered_node(state)
        self._cordon_keys = cordon_keys
        self._node_file = state.file("node")
        occupancy = Occupancy(
            allocations=self.ledger.allocations,
            published=self._published_policies,
            closing_seconds=min(_CLOSING_SECONDS, 2 * flags[options.POLL_INTERVAL]),
        )
        vendors = wanted_vendors(flags, host, state, capabilities, cluster.node_name, self.reporter.notice, occupancy)
        self.runners = {
            configured.name: VendorRunner(
                configured,
                self.ledger,
                owner=functools.partial(self._owner, configured.name),
                on_change=functools.partial(self._derive, configured.name),
            )
            for configured in vendors
        }
        self._in_use = IdsInUse()
        self._announced: dict[str, object] = {}
        self._stale = asyncio.Event()
        cluster.pods.listeners.append(self._stale.set)
        cluster.nodes.listeners.append(self._node_changed)

    @property
    def state(self) -> NodeState:
        return self.store.state

    def start(self, tasks: Tasks) -> None:
        self._reconfigure()
        self._refresh()
        for runner in self.runners.values():
            runner.start(tasks)
        tasks.start("following changes", self._follow)
        tasks.start("writing the Node", self.writer.run)
        follow_requests = functools.partial(clearing.follow_requests, self.cluster, self.store, self._clear_fault)
        tasks.start("clearing faults on request", follow_requests)

    async def stop(self) -> None:
        """Lets go of running containers. It is called after the tasks have ended."""
        await asyncio.gather(*(runner.stop() for runner in self.runners.values()))

    def _published_policies(self) -> dict[str, Policy] | None:
        return description.policies(self.cluster.node.annotations) if self.cluster.node else None

    def _clear_fault(self, device: Device) -> None:
        """Has a device's logged faults dropped, and probes at once. A fixed partition's faults are its card's."""
        runner = self.runners[device.vendor]
        runner.vendor.context.state.leave_request(device.vendor, "clear", device.parent or device.id)
        runner.reconfigured()
        self.reporter.tell("FaultCleared", f"{device.vendor}: the logged faults of {device.id} are cleared on request")

    async def _owner(self, vendor: str) -> Owner:
        if not self.runners[vendor].prepared:
            await self.ownership.survey()  # from then on the front end keeps it current
        return self.ownership.owner(vendor)

    def _why_cannot_serve(self, vendor: str) -> str | None:
        """Says what would keep this daemon from serving a vendor's pods if it took them over now."""
        if vendor not in self.state.probed or not self.runners[vendor].prepared:
            return "the first probe is not done"
        if blocking := [problem for problem in self.state.inventories[vendor].problems if problem.blocking]:
            return blocking[0].message
        needs_api = any(resource.scheduled for resource in self.state.resources_of(vendor))
        return (self.cluster.trouble or self.write_trouble) if needs_api else None

    def _node_changed(self) -> None:
        if self.cluster.node and not (self.state.informed and self._is_current()):
            self._stale.set()

    def _is_current(self) -> bool:
        """Tells whether the Node's labels and cordons are the ones in force."""
        if not (node := self.cluster.node):
            return False
        return (node.labels, cordoned_ids(node.annotations, self._cordon_keys)) == (self._labels, self._cordoned)

    async def _follow(self) -> None:
        """Derives the state again when pods, labels or config files change."""
        while True:
            stale = await clock.wait(self._stale, min(_CONFIG_SECONDS, self._flags[options.POLL_INTERVAL]))
            was_current = self._is_current()
            if self._reconfigure() or stale or not was_current:
                self._refresh()
            if stale and self.state.informed:
                await asyncio.sleep(_BURST_SECONDS)

    def _reconfigure(self) -> bool:
        """Reads the Node and the config files again, and returns whether any vendor's settings have changed."""
        if node := self.cluster.node:
            self._labels = node.labels
            self._cordoned = cordoned_ids(node.annotations, self._cordon_keys)
            self._node_file.save({"labels": self._labels, "cordoned": sorted(self._cordoned)})
        files = functools.cache(functools.partial(read_sources, self._flags))
        changed = [runner for runner in self.runners.values() if runner.configured.reconfigure(self._labels, files)]
        for runner in changed:
            runner.reconfigured()
        return bool(changed)

    def _refresh(self) -> None:
        self._in_use = self.ledger.ids_in_use(self.state.resources)
        self._derive(*self.runners)

    def _derive(self, *vendors: str) -> None:
        """Swaps in a new state with the present inventories of these vendors."""
        runners = [self.runners[name] for name in vendors if self.runners[name].offering or self.runners[name].probed]
        state = self._with_inventories(self.state, runners)
        if state.resources.keys() != self.state.resources.keys():
            # What pods hold of a resource can be read only once it is on offer, and it may decide the devices' ids.
            self._in_use = self.ledger.ids_in_use(state.resources)
            state = self._with_inventories(state, runners)
        self.store.swap(
            replace(
                state,
                probed=frozenset(name for name, runner in self.runners.items() if runner.probed),
                withheld=frozenset(name for name, runner in self.runners.items() if self._is_withheld(runner)),
                informed=state.informed or (self._in_use.complete and self._is_current()),
            )
        )
        self._report()

    def _is_withheld(self, runner: VendorRunner) -> bool:
        """Tells whether a vendor's devices must not be offered yet. An entry that goes by labels may hide some."""
        knows_labels = bool(self._labels or self.cluster.node)
        return not runner.offering or (runner.configured.view.goes_by_labels and not knows_labels)

    def _with_inventories(self, state: NodeState, runners: list[VendorRunner]) -> NodeState:
        inventories = []
        for runner in runners:
            # Before a vendor has a resource, the ids that its pods hold cannot all be known.
            in_use = self._in_use if state.resources_of(runner.vendor.name) else IdsInUse(self._in_use.ids)
            inventories.append(with_cordons(runner.inventory(in_use), self._cordoned))
        return state.with_inventories(inventories)

    def _report(self) -> None:
        inventories = self.state.inventories
        problems = [problem for found in inventories.values() for problem in found.problems]
        if len(inventories) == len(self.runners):
            problems += absences(inventories, bool(self._flags[options.VENDORS]))
        problems += name_clashes(inventories.values())
        if not self._labels and not self._is_current():  # the label that is missed may be on the Node
            waiting = {name for name, runner in self.runners.items() if runner.configured.needs_label}
            problems = [problem for problem in problems if problem.vendor not in waiting]
        self.reporter.update("node", problems)
        hidden = {device.id for device in self.state.devices if device.hidden}
        health = conditions.wanted(problems, hidden, self._flags[options.REPLACE_CONDITION])
        self.writer.want_health(health if self.state.devices or any(problem.fault for problem in problems) else {})
        faulty = {device.id: device for device in self.state.devices if device.fault}
        self.reporter.warn_holders(faulty, self.ledger.allocations() if faulty else [])
        for name, found in inventories.items():
            configured = self.runners[name].configured
            if found.resources and self._announced.get(name) != configured.view.effective:
                self._announced[name] = configured.view.effective
                self.reporter.tell("Configured", f"{name}: {configured.summary()}")

    def unhealthy(self) -> list[str]:
        return [f"the poll of {name} has stalled" for name, runner in self.runners.items() if runner.stalled]

    def starting(self) -> list[str]:
        """Returns the vendors whose first probe, or the preparation after it, is under way."""
        state = self.state
        return [
            name
            for name in self.runners
            if name not in state.probed or (name in state.withheld and state.resources_of(name))
        ]

    def unready(self) -> list[str]:
        reasons = [
            f"{name}: the node's labels, on which its config depends, have not been read yet"
            if self.runners[name].offering and name in self.state.withheld
            else f"{name}: the first probe is not done"
            for name in self.starting()
        ]
        reasons += [str(problem) for problem in self.reporter.current if problem.blocking]
        if not self.state.resources:
            reasons += ["no device is offered", *map(str, self.reporter.current)]
        return reasons + self.ownership.unready()
