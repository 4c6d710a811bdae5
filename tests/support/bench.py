"""One vendor on simulated hardware, driven by hand so that every step is deterministic."""

import asyncio
import json

from hami_plugin.cli.machine import OPTIONS
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError
from hami_plugin.frontends.device_plugin import assignments
from hami_plugin.host.state import StateDirectory
from hami_plugin.model.allocation import Allocation, AllocationRequest, IdsInUse, PodSnapshot
from hami_plugin.model.pods import Pod
from hami_plugin.node import checks
from hami_plugin.node.configured import wanted_vendors
from hami_plugin.simulation.machine import Machine, SimulatedHost
from hami_plugin.vendors.api import PreparesHost
from hami_plugin.vendors.registry import chosen_scheduler

UID = "00000000-0000-0000-0000-000000000001"


class CountingHost(SimulatedHost):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls, self.running, self.most_at_once = [], 0, 0

    async def execute(self, tool, arguments, stdin):
        self.calls.append(" ".join(arguments))
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        try:
            return await super().execute(tool, arguments, stdin)
        finally:
            self.running -= 1


class Bench:
    def __init__(self, folder, profile, config=None, node=None, **flags):
        self.folder, self.machine = folder, Machine.create(folder / "machine", profile)
        self.root = folder / "host"
        self.root.mkdir(exist_ok=True)
        self.given = {"limiter_source": self.machine.folder / "limiters", **flags}
        for flag, name, content in (("config_file", "config.yaml", config), ("node_config_file", "node.yaml", node)):
            if content is not None:
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
                self.given[flag] = folder / name
        self.allocations, self.lingering, self.api_down, self.notices = [], set(), False, []
        self.unwatched = []  # holds that only a fresh read shows
        self.restart()

    def restart(self, **flags):
        self.given |= flags
        given = {name.replace("_", "-"): [str(value)] for name, value in self.given.items() if value is not None}
        flags, self.host = Flags(OPTIONS, given), CountingHost(self.machine, self.root)
        self.scheduler, self.state = (
            chosen_scheduler(flags),
            StateDirectory(self.folder / "state", self.host.identity()),
        )
        every = wanted_vendors(flags, self.host, self.state, self.scheduler.capabilities, "node-1", self.notices.append)
        (self.configured,) = [each for each in every if each.name in self.machine.read()]
        self.vendor = self.configured.vendor
        self.configured.reconfigure({})
        return self

    def scan(self, times=1, held=(), complete=True):
        async def poll():
            self.host._slots.clear()  # each call here has an event loop of its own
            await self.configured.tracker.probe()
            self.configured.inventory(IdsInUse(frozenset(held), complete))
            if isinstance(self.vendor, PreparesHost):
                await self.vendor.prepare()

        for _ in range(times):
            asyncio.run(poll())
            self.inventory = self.configured.inventory(IdsInUse(frozenset(held), complete))
        return self.inventory

    @property
    def problems(self):
        return {problem.code: problem.message for problem in self.inventory.problems}

    def desired_node(self):
        return self.scheduler.desired_node(self.inventory.resources).annotations

    def claim(self, raw, position=0, uid=UID):
        resources = {resource.name: resource for resource in self.scan().resources}
        pod = Pod.parse(raw | {"metadata": raw["metadata"] | {"uid": uid}})
        container = pod.containers[position]
        resource = resources[next(name for name in container.limits if name in resources)]
        segment = assignments.segment_of(self.scheduler, resources.values(), resource, pod, container)
        shares = assignments.assigned(self.vendor, resource, segment, container.limits[resource.name])
        claim = AllocationRequest(
            resource=resource,
            shares=shares,
            devices=tuple(resource.find(share.device) for share in shares),
            folder=f"{uid}_main",
            pod=pod,
            container=container,
            users=(container,),
        )
        checks.check_devices(claim)
        return claim

    def grant(self, raw, position=0, uid=UID):
        claim = self.claim(raw, position, uid)
        grant = asyncio.run(self.vendor.container_edits(claim, self))
        response = json.dumps(grant.env).encode()
        self.allocations.append(
            Allocation(
                vendor=self.vendor.name,
                resource=claim.resource.name,
                pod_uid=uid,
                container_name="main",
                shares=claim.shares,
                response=response,
            )
        )
        return grant

    def tidy(self, times=1):
        for _ in range(times):
            self.scan()
            asyncio.run(self.vendor.clean_up(self))
        self.scan()

    def snapshot(self, allocations):
        return PodSnapshot(
            frozenset(allocation.pod_uid for allocation in allocations), frozenset(self.lingering), tuple(allocations)
        )

    def cached(self):
        return None if self.api_down else self.snapshot(self.allocations)

    async def fresh(self):
        if self.api_down:
            raise ApiError("the API server is down")
        return self.snapshot(self.allocations + self.unwatched)
