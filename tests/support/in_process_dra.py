"""The node core and DRA in the test's own process, on the jumping clock and without sockets."""

import asyncio
import contextlib
from unittest import mock

from hami_plugin import clock
from hami_plugin.frontends.dra import front_end, releaser, upkeep
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.kube.informer import Informer
from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.dra_service import ClaimRef
from hami_plugin.node.core import NodeCore
from hami_plugin.schedulers import handshake, registry
from hami_plugin.tasks import Tasks
from tests.support.claims import GPUS, claim, claiming_pod
from tests.support.clocked import Cluster
from tests.support.dra_scene import booked


def share(memory="1000Mi", minor=0, request="it"):
    return booked(f"hami-gpu-{minor}", request, memory=memory, cores=10)


class _Cluster(Cluster):
    """It also delivers slices, once something watches them."""

    slices = None

    def deliver(self):
        informers = {"pods": self.pods, "nodes": self.nodes, "resourceslices": self.slices}
        for kind, change, item in self.store.changes[self._delivered :]:
            if (informer := informers.get(kind)) and informer.synced:
                informer._take_event(informer._parse(item), change == "DELETED")
        self._delivered = len(self.store.changes)


class _Socket:
    def __init__(self, handler):
        self.handler, self.service, self.is_open = handler, mock.Mock(), False

    @property
    def trouble(self):
        return None if self.is_open else "it does not listen"

    async def keep_open(self):
        self.is_open = True

    async def close(self):
        self.is_open = False


class InProcessDra:
    """An NVIDIA node. A test sets `peers` and `other_drivers`, and plays the scheduler and the kubelet.

    With another scheduler than dra, the front end is the releaser. The front end's own loops run only after `serve`.
    """

    def __init__(self, bench, scheduler="dra", cluster=None):
        self.bench = bench.restart(kubelet_dir=bench.folder / "kubelet", scheduler=scheduler)
        self.cluster = _Cluster()
        self.cluster.store = self.store = cluster.store if cluster else self.cluster.store
        self.peers, self.other_drivers, self.sockets = [], {}, {}
        self.tasks = Tasks()
        self.specs = bench.folder / "cdi"
        self.records = PreparedClaims(bench.state, self.specs)
        self.core = NodeCore(
            flags=bench.vendor.flags,
            host=bench.host,
            state=bench.state,
            cluster=self.cluster,
            capabilities=bench.scheduler.capabilities,
            cordon_keys=registry.CORDON_KEYS,
            handshake=handshake,
        )
        self.registry = mock.Mock(others=lambda: self.peers)
        self.registry.strangers = lambda _: asyncio.sleep(0, dict(self.other_drivers))
        module, kind = (front_end, front_end.DraDriver) if scheduler == "dra" else (releaser, releaser.ClaimReleaser)
        with mock.patch.multiple(module, Registry=lambda *_: self.registry, DraSocket=self._socket):
            self.front_end = kind(bench.vendor.flags, self.records, self.core, self.tasks)
        self.preparer = self.sockets[GPUS].handler

    def _socket(self, driver, pool, folder, instance, handler, on_status):
        return self.sockets.setdefault(driver, _Socket(handler))

    async def start(self, connected=True):
        if connected:
            await self.cluster.connect()
        self.core.start(self.tasks)
        self.tasks.start("sending events", self.cluster.events.run)
        await asyncio.sleep(3)
        return self

    async def serve(self, slices_listed=True):
        with mock.patch.object(Informer, "start", lambda informer: setattr(self.cluster, "slices", informer)):
            self.front_end.start()
        if self.cluster.slices and slices_listed:
            await self.list_slices()
        await self.settle()
        return self

    async def list_slices(self):
        await self.cluster.slices.refresh()
        self.cluster.slices.error = None

    async def successor(self, scheduler="dra"):
        """Stops this daemon, and returns a new one on the same node that has not started."""
        await self.tasks.stop()
        return InProcessDra(self.bench, scheduler, self.cluster)

    async def settle(self, seconds=5):
        """Lets time pass while the watches keep up."""
        for _ in range(seconds * 10):
            self.cluster.deliver()
            await asyncio.sleep(0.1)

    def add_earlier_daemon(self):
        self.peers.append(sockets.PluginSocket(sockets.name_for(GPUS, 1, 0), sockets._tag(GPUS), 1, True))

    def admit(self, pod, **status):
        """Binds a pod and gives it the kubelet's folder. The watch does not show it yet."""
        bound = self.cluster.bind(pod, **status)
        (self.bench.folder / "kubelet/pods" / bound.uid).mkdir(parents=True, exist_ok=True)
        return bound

    def end(self, pod):
        self.cluster.delete(pod.name)
        (self.bench.folder / "kubelet/pods" / pod.uid).rmdir()

    def book(self, name, *results, pods=None, config=()):
        """Writes an allocated claim with a new uid, by default for a share and a new pod of the same name."""
        pods = [self.admit(claiming_pod(name))] if pods is None else pods
        allocated = [{"driver": GPUS, "pool": "node-1", **result} for result in results or [share()]]
        status = {
            "allocation": {"devices": {"results": allocated, "config": list(config)}},
            "reservedFor": [{"resource": "pods", "name": pod.name, "uid": pod.uid} for pod in pods],
        }
        written = self.store.put("resourceclaims", claim(name) | {"status": status})
        return ClaimRef(f"default/{name}", written["metadata"]["uid"])

    def delete(self, kind, name):
        self.store.put(kind, self.store.objects[kind][name], "DELETED")

    async def prepare(self, ref):
        """Prepares a claim with ten seconds to do it in, and returns its record."""
        await asyncio.wait_for(self.preparer.prepare(GPUS, ref, clock.now() + 10), 20)
        return self.record(ref)

    def record(self, ref):
        return next((record for record in self.records.all() if record.uid == ref.uid), None)

    async def tidy(self):
        self.cluster.deliver()
        await upkeep.tidy(self.core, self.records, "nvidia")

    @contextlib.asynccontextmanager
    async def locked_out(self, call):
        """Starts a call while another daemon has the vendor's lock, and waits for its end after the block."""
        async with PreparedClaims(self.bench.state, self.specs).lock("nvidia"):
            task = asyncio.create_task(call)
            await asyncio.sleep(1)
            yield
        await task

    def put_slice(self, name, driver):
        pool = {"name": "node-1", "generation": 7, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": "node-1", "pool": pool, "devices": []}
        self.store.put("resourceslices", {"metadata": {"name": name}, "spec": spec})

    @property
    def slices(self):
        return self.store.objects["resourceslices"]

    def published(self):
        return {device["name"]: device for found in self.slices.values() for device in found["spec"]["devices"]}

    def requests(self, part):
        return [(method, path) for _, method, path in self.cluster.calls if part in path]
