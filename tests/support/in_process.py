"""The node core and the device plugin in the test's own process, on the jumping clock and without sockets."""

import asyncio
from unittest import mock

from hami_plugin.frontends.device_plugin import front_end
from hami_plugin.frontends.device_plugin.endpoints import Endpoints
from hami_plugin.node.core import NodeCore
from hami_plugin.schedulers import handshake, registry
from hami_plugin.tasks import Tasks
from tests.support.clocked import Cluster


class InProcessNode:
    """A test sets `rivals` and `listing`, and makes the kubelet's calls on `handler`."""

    def __init__(self, bench):
        self.bench = bench.restart(kubelet_dir=bench.folder / "kubelet")
        self.cluster = Cluster()
        self.rivals = []
        self.listing = {}  # what the kubelet's pod resources API says
        self.tasks = Tasks()
        self.core = NodeCore(
            flags=bench.vendor.flags,
            host=bench.host,
            state=bench.state,
            cluster=self.cluster,
            capabilities=bench.scheduler.capabilities,
            cordon_keys=registry.CORDON_KEYS,
            handshake=handshake,
        )
        self.core.write_trouble = None
        self.core.ownership.finders.append(lambda: asyncio.sleep(0, self.rivals))
        self.vendor = self.core.runners[bench.vendor.name].vendor
        self.endpoints = mock.create_autospec(Endpoints, instance=True)
        self.endpoints.configure_mock(folder=bench.folder / "kubelet/device-plugins", instance=1)
        self.endpoints.shared_with_peer.return_value = []
        kubelet = mock.Mock(pods=lambda: asyncio.sleep(0, self.listing))
        with mock.patch.multiple(front_end, Endpoints=lambda *_: self.endpoints, PodResources=lambda _: kubelet):
            self.plugin = front_end.DevicePlugin(
                bench.vendor.flags, bench.state, self.core, bench.scheduler, self.tasks
            )

    async def start(self, connected=True):
        if connected:
            await self.cluster.connect()
        self.core.start(self.tasks)
        self.plugin.start()
        self.tasks.start("sending events", self.cluster.events.run)
        await asyncio.sleep(3)
        return self

    @property
    def handler(self):
        return self.endpoints.keep_open.call_args.args[1]

    def ids(self, resource):
        return list(self.core.state.resources[resource].units_by_id)

    def bind(self, pod):
        """Binds a pod, and has the kubelet begin to admit it."""
        bound = self.cluster.bind(pod)
        self.cluster.deliver()
        self.listing = {bound.key: set()}
        return bound

    def requests(self, method, part):
        return [path for _, used, path in self.cluster.calls if used == method and part in path]

    def events(self, reason):
        return [event["message"] for event in self.cluster.store.events if event["reason"] == reason]
