"""A node that repairs its devices in the test's own process."""

import asyncio

from hami_plugin.node.repair.repairer import Repairer
from tests.support.in_process import InProcessNode
from tests.support.pods import (
    cards,
    gpu_pod,
)

LEASE = "hami-plugin-repair-0"


class RepairingNode(InProcessNode):
    """A node whose watch keeps up, and whose kubelet ends an evicted pod within a second unless it is `stubborn`."""

    stubborn = ()

    async def start(self):
        self.machine = self.bench.machine
        self.store = self.cluster.store
        await super().start()
        self.tasks.start("repairing", Repairer(self.core, self.vendor.name).run)
        self.tasks.start("playing the cluster", self._play)
        return self

    async def _play(self):
        while True:
            self.cluster.deliver()
            await asyncio.sleep(0.5)
            for name, raw in self.store.objects["pods"].items():
                if "deletionTimestamp" in raw["metadata"] and name not in self.stubborn:
                    self.cluster.delete(name)

    async def restart(self):
        """Ends the daemon wherever it is, and starts another on the same machine, state directory and cluster."""
        await self.tasks.stop()
        successor = RepairingNode(self.bench)
        successor.cluster.store = self.store
        return await successor.start()

    def run(self, made, **status):
        self.cluster.bind(made, phase="Running", **status)

    def run_on(self, name, *indexes):
        self.run(gpu_pod(name, *((cards(self.machine)[index], 1000, 0) for index in indexes)))

    def edit(self, index, **fields):
        with self.machine.edit() as state:
            state[self.vendor.name]["devices"][index] |= fields

    def hardware(self, key):
        devices = self.machine.read()[self.vendor.name]["devices"]
        return {index: device[key] for index, device in enumerate(devices) if device.get(key)}

    def hold_lease(self, holder):
        self.store.put("leases", {"metadata": {"name": LEASE}, "spec": {"holderIdentity": holder}})

    @property
    def lease_holders(self):
        return [
            holder for lease in self.store.objects["leases"].values() if (holder := lease["spec"].get("holderIdentity"))
        ]

    @property
    def pods(self):
        return sorted(self.store.objects["pods"])

    @property
    def faulty(self):
        return [device.index for device in self.core.state.devices if device.fault]

    def problem(self, code):
        return " ".join(problem.message for problem in self.core.reporter.current if problem.code == code)
