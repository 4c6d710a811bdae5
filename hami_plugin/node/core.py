"""What the front ends stand on: the state, the ledger, and the one way from a claim to a grant."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import read_sources
from hami_plugin.errors import Conflict
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import Host
from hami_plugin.kube.client import NodeClient
from hami_plugin.model.description import CORDON, cordoned_ids
from hami_plugin.model.devices import Allocation, AllocationRequest, ContainerEdits, IdsInUse, SchedulerCapabilities
from hami_plugin.node import checks, environment
from hami_plugin.node.configured import remembered_cordons, remembered_labels, wanted_vendors
from hami_plugin.node.ledger import Ledger
from hami_plugin.node.problems import Reporter, absences
from hami_plugin.node.runner import AskStanding, VendorRunner
from hami_plugin.node.store import NodeState, Store, with_cordons
from hami_plugin.tasks import Tasks

_CONFIG_SECONDS = 5
_BURST_SECONDS = 0.5  # gathers a burst of pod events into one pass
_STATUS_LAG = 1.0  # the kubelet frees a finished pod's ids a moment before the API shows it finished


class NodeCore:
    """Derives the node's state from its vendors, its config and its pods. Nothing else writes to the store."""

    def __init__(
        self,
        flags: Flags,
        host: Host,
        state: StateDirectory,
        cluster: NodeClient,
        capabilities: Callable[[str], SchedulerCapabilities],
        cordon_keys: Sequence[str] = (CORDON,),
    ) -> None:
        self._flags = flags
        self.host = host
        self._cluster = cluster
        self.reporter = Reporter(cluster.events)
        self.store = Store()
        self.ledger = Ledger(self.store, cluster.pods, flags[options.KUBELET_DIR])
        self._labels = remembered_labels(state)
        self._cordon_keys = cordon_keys
        self._cordoned = remembered_cordons(state)
        self._node_file = state.file("node")
        vendors = wanted_vendors(flags, host, state, capabilities, cluster.node_name, self.reporter.notice)
        self.runners = {
            each.name: VendorRunner(each, self.ledger, functools.partial(self._derive, each.name)) for each in vendors
        }
        self._held = IdsInUse()
        self._announced: dict[str, object] = {}
        self._stale = asyncio.Event()
        cluster.pods.listeners.append(self._stale.set)
        cluster.nodes.listeners.append(self._node_changed)

    @property
    def state(self) -> NodeState:
        return self.store.state

    def start(self, tasks: Tasks, standing: AskStanding) -> None:
        self._reconfigure()
        self._refresh()
        for name, runner in self.runners.items():
            tasks.start(f"polling {name}", functools.partial(runner.poll, standing))
            if kernel_log := runner.vendor.kernel_log:
                tasks.start(f"following the kernel log for {name}", functools.partial(runner.listen, kernel_log))
            tasks.start(f"tidying {name}", functools.partial(runner.tidy, standing))
            if period := runner.vendor.regulating_seconds:
                tasks.start(f"regulating {name}", functools.partial(runner.regulate, standing, period))
        tasks.start("following changes", self._follow)

    async def stop(self) -> None:
        """After the tasks have ended."""
        await asyncio.gather(*(runner.stop() for runner in self.runners.values()))

    def _node_changed(self) -> None:
        if self._cluster.node and not (self.state.informed and self._is_current()):
            self._stale.set()

    def _is_current(self) -> bool:
        """Whether the Node's labels and cordons are the ones in force."""
        node = self._cluster.node
        return bool(
            node and (node.labels, cordoned_ids(node.annotations, self._cordon_keys)) == (self._labels, self._cordoned)
        )

    async def _follow(self) -> None:
        """Pods, labels and config files change what is offered, too."""
        while True:
            stale = await clock.wait(self._stale, min(_CONFIG_SECONDS, self._flags[options.POLL_INTERVAL]))
            was_current = self._is_current()
            if self._reconfigure() or stale or not was_current:
                self._refresh()
            if stale and self.state.informed:
                await asyncio.sleep(_BURST_SECONDS)

    def _reconfigure(self) -> bool:
        if node := self._cluster.node:
            self._labels = node.labels
            self._cordoned = cordoned_ids(node.annotations, self._cordon_keys)
            self._node_file.save({"labels": self._labels, "cordoned": sorted(self._cordoned)})
        files = functools.cache(functools.partial(read_sources, self._flags))
        changed = [runner for runner in self.runners.values() if runner.configured.reconfigure(self._labels, files)]
        for runner in changed:
            runner.reconfigured()
        return bool(changed)

    def _refresh(self) -> None:
        self._held = self.ledger.held(self.state.resources)
        self._derive(*self.runners)

    def _derive(self, *vendors: str) -> None:
        runners = [self.runners[name] for name in vendors if self.runners[name].describable]
        state = self._described(self.state, runners)
        if state.resources.keys() != self.state.resources.keys():
            # What pods hold of a resource can be read only once it is on offer, and it may decide the devices' ids.
            self._held = self.ledger.held(state.resources)
            state = self._described(state, runners)
        self.store.swap(
            replace(
                state,
                probed=frozenset(name for name, runner in self.runners.items() if runner.probed),
                withheld=frozenset(name for name, runner in self.runners.items() if self._is_withheld(runner)),
                informed=state.informed or (self._held.complete and self._is_current()),
            )
        )
        self._report()

    def _is_withheld(self, runner: VendorRunner) -> bool:
        """Whether a vendor's devices must not be offered yet. An entry that goes by labels may hide some of them."""
        knows_labels = bool(self._labels or self._cluster.node)
        return not runner.offering or (runner.configured.view.goes_by_labels and not knows_labels)

    def _described(self, state: NodeState, runners: list[VendorRunner]) -> NodeState:
        offered = {resource.vendor for resource in state.resources.values()}
        partial = IdsInUse(self._held.ids)
        return state.with_inventories(
            with_cordons(runner.inventory(self._held if runner.vendor.name in offered else partial), self._cordoned)
            for runner in runners
        )

    def _report(self) -> None:
        inventories = self.state.inventories
        problems = [problem for found in inventories.values() for problem in found.problems]
        if len(inventories) == len(self.runners):
            problems += absences(inventories, bool(self._flags[options.VENDORS]))
        self.reporter.update("node", problems)
        faulty = {device.id: device for device in self.state.devices if device.fault}
        self.reporter.warn_holders(faulty, self.ledger.allocations() if faulty else [])
        for name, found in inventories.items():
            configured = self.runners[name].configured
            if found.resources and self._announced.get(name) != configured.view.effective:
                self._announced[name] = configured.view.effective
                self.reporter.tell("Configured", f"{name}: {configured.summary()}")

    async def grant(
        self, vendor: str, make_request: Callable[[], AllocationRequest], deadline: float
    ) -> tuple[AllocationRequest, ContainerEdits]:
        """Raises Refusal. The claim is made anew for each try, since the state may change during a conflict.

        A conflict counts only once a list of the pods that is younger than the conflict still shows it.
        """
        runner = self.runners[vendor]
        await runner.until_numbers_are_current(deadline)
        await runner.until_prepared()
        fresh_from = None
        while True:
            request = None
            try:
                request = make_request()
                checks.check_devices(request)
                checks.check_free(request, self.ledger.allocations(vendor))
                edits = await runner.vendor.grant(request, self.ledger)
            except Conflict as conflict:
                fresh_from = fresh_from or clock.now() + (0 if request and request.resource.scheduled else _STATUS_LAG)
                confirmed = self._cluster.pods.listed_at >= fresh_from
                if clock.now() >= deadline or (confirmed and not conflict.passing):
                    raise
                await self._cluster.pods.news(deadline)
                continue
            if request.pod and request.container:
                uid = request.pod.uid
                name = request.container.name
                runner.note_grant(
                    Allocation(
                        vendor,
                        request.resource.name,
                        uid,
                        name,
                        request.shares,
                        request.pod,
                        request.container,
                        folder=request.folder,
                    )
                )
            return request, edits

    async def grant_together(self, vendor: str, requests: Sequence[AllocationRequest]) -> list[ContainerEdits]:
        """For bookings, which may lie on one device and are none of them in the ledger yet. Raises Refusal."""
        runner = self.runners[vendor]
        await runner.until_prepared()
        for request in requests:
            checks.check_devices(request)
        checks.check_bookings(requests, self.ledger.allocations(vendor))
        all_edits = [await runner.vendor.grant(request, self.ledger) for request in requests]
        for request, edits in zip(requests, all_edits, strict=True):
            variables = runner.vendor.protected_variables(request, edits)
            edits.env |= environment.values_to_force(variables, edits, request.users, can_force=True)
        return all_edits

    def why_unfit(self, vendor: str) -> str | None:
        """What would keep this daemon from serving a vendor's pods, as far as the node goes."""
        if vendor not in self.state.probed or not self.runners[vendor].prepared:
            return "the first probe is not done"
        return next((each.message for each in self.state.inventories[vendor].problems if each.blocking), None)

    def unhealthy(self) -> list[str]:
        return [f"the poll of {name} has stalled" for name, runner in self.runners.items() if runner.stalled]

    def starting(self) -> list[str]:
        """The vendors whose first probe, or the preparation after it, is under way."""
        preparing = self.state.withheld & {resource.vendor for resource in self.state.resources.values()}
        return [name for name in self.runners if name not in self.state.probed or name in preparing]

    def unready(self) -> list[str]:
        reasons = [
            f"{name}: the node's labels, which its config goes by, have not been read yet"
            if self.runners[name].offering and name in self.state.withheld
            else f"{name}: the first probe is not done"
            for name in self.starting()
        ]
        reasons += [str(problem) for problem in self.reporter.current if problem.blocking]
        if not self.state.resources:
            reasons += ["no device is offered", *map(str, self.reporter.current)]
        return reasons
