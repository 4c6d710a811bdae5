"""DRA's part in a daemon that serves as a device plugin: it yields to claims and drivers, and ends our old claims.

A pod with a claim cannot end until a driver of that name has unprepared it. So the daemon listens as that driver for as
long as the kubelet has such a claim, but it publishes no slice and prepares nothing.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import ApiError, PluginError, Refusal
from hami_plugin.frontends.dra import rivals, upkeep
from hami_plugin.frontends.dra.preparer import Preparer
from hami_plugin.frontends.dra.publisher import PREFIX
from hami_plugin.frontends.dra.records import PreparedClaim, PreparedClaims
from hami_plugin.kube.api import SLICES
from hami_plugin.kube.kubelet.dra_checkpoint import KubeletClaim, read_claims
from hami_plugin.kube.kubelet.dra_service import ClaimRef, PreparedDevice
from hami_plugin.kube.kubelet.dra_socket import DraSocket, Registry
from hami_plugin.kube.kubelet.folders import registry_folder
from hami_plugin.model.claims import ResourceSlice
from hami_plugin.model.problems import Rival, RivalKind
from hami_plugin.node.core import NodeCore
from hami_plugin.tasks import Tasks
from hami_plugin.vendors.registry import dra_profiles

log = logging.getLogger(__name__)
_LOOK_SECONDS = 2.0
_FIRST_LOOK_SECONDS = 0.5  # a socket that never answers must not keep the device plugin from registering


class ClaimReleaser:
    """Reports DRA drivers and prepared claims as rivals of the device plugin, and releases this program's claims."""

    def __init__(self, flags: Flags, records: PreparedClaims, core: NodeCore, tasks: Tasks) -> None:
        self._core = core
        self._cluster = core.cluster
        self._tasks = tasks
        self._records = records
        self._kubelet_dir = flags[options.KUBELET_DIR]
        self._instance = time.time_ns() // 1000
        self._registry = Registry(registry_folder(flags), self._instance)
        self._by_vendor = {vendor: dra_profiles(vendor) for vendor in core.runners}
        self._drivers = {driver.name: driver for drivers in self._by_vendor.values() for driver in drivers}
        self._preparer = Preparer(core, self._drivers, records)
        place = self._cluster.node_name, self._registry.folder, self._instance
        self._sockets = {name: DraSocket(name, *place, self, lambda: None) for name in self._drivers}
        self._around = rivals.Neighbours({}, [], [], [])
        self._looked = asyncio.Event()
        self._may_report = asyncio.Event()  # the first look is done, or has taken too long
        self._reported: list[Rival] = []
        self._may_have_slices = set(self._drivers)
        core.ownership.finders.append(self._find_rivals)

    def start(self) -> None:
        self._tasks.start("watching for DRA drivers", self._keep_looking)
        self._tasks.start("removing what DRA left", self._keep_cleaning)

    async def stop(self) -> None:
        self._tasks.cancel("watching for DRA drivers")
        await asyncio.gather(*(socket.close() for socket in self._sockets.values()))

    async def prepare(self, driver: str, claim: ClaimRef, deadline: float) -> Sequence[PreparedDevice]:
        raise Refusal(
            f"hami-plugin refuses the claim {claim.key}: this node has moved from DRA to the device plugin, and only "
            "releases claims; delete the pod, or move the node back to --scheduler dra"
        )

    async def unprepare(self, driver: str, claim: ClaimRef) -> None:
        for known in filter(rivals.is_foreign, read_claims(self._kubelet_dir)):
            if (known.uid, known.driver) == (claim.uid, driver):
                raise Refusal(f"another program prepared {claim.key}; run its driver {driver} until the pod has ended")
        await self._preparer.unprepare(driver, claim)

    async def _find_rivals(self) -> list[Rival]:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._may_report.wait(), _FIRST_LOOK_SECONDS)
        self._may_report.set()
        self._reported = self._rivals()
        return self._reported

    def _rivals(self) -> list[Rival]:
        """Finds the vendors that DRA has. The kubelet's claims count too, since a driver may only be restarting."""
        claims: list[PreparedClaim | KubeletClaim] = [*self._records.all()]
        claims += [claim for claim in read_claims(self._kubelet_dir) if claim.prepared]
        live = rivals.live_pods(self._kubelet_dir, self._cluster.pods.items.values()) if claims else {}
        problems = (
            rivals.other_driver(drivers, self._around.drivers) or rivals.claims_in_use(drivers, claims, live)
            for vendor, drivers in self._by_vendor.items()
            if self._core.state.resources_of(vendor)
        )
        return [Rival(str(problem.vendor), RivalKind.OTHER_PLUGIN, problem=problem) for problem in problems if problem]

    async def _keep_looking(self) -> None:
        while True:
            self._around = await rivals.Neighbours.look(self._registry)
            self._looked.set()
            self._may_report.set()
            if self._rivals() != self._reported:
                await self._core.ownership.survey()
            self._registry.remove(self._around.dead)
            await self._open_or_close_sockets()
            await asyncio.sleep(_LOOK_SECONDS)

    def _drivers_with_claims(self) -> set[str]:
        """Returns the drivers that the kubelet will call. It also unprepares a refused claim, which has no record."""
        ours = {claim.driver for claim in read_claims(self._kubelet_dir) if not rivals.is_foreign(claim)}
        return ours.union(record.driver for record in self._records.all()) & self._drivers.keys()

    async def _open_or_close_sockets(self) -> None:
        """Listens for the drivers that have claims and nobody else, since the kubelet calls only the newest socket."""
        needed = self._drivers_with_claims()
        for name, socket in self._sockets.items():
            peers = self._around.instances([self._drivers[name]])
            if peers:
                self._may_have_slices.add(name)
            if name not in needed or name in self._around.drivers or any(peer > self._instance for peer in peers):
                await socket.close()
            elif socket.is_open or not peers:
                await socket.keep_open()

    async def _keep_cleaning(self) -> None:
        """Deletes old slices, and keeps the stored claims true to their pods."""
        changed = asyncio.Event()
        self._core.store.listeners.append(changed.set)
        while not self._core.state.informed:
            await clock.wait(changed, None)
        await self._looked.wait()  # until then, a running daemon's slices would seem to be left behind
        retries = clock.Backoff(_LOOK_SECONDS, 60)
        while True:
            try:
                if not self._cluster.trouble:
                    await self._delete_slices()
                for vendor in {record.vendor for record in self._records.all()}:
                    await upkeep.tidy(self._core, self._records, vendor)
                retries.reset()
            except PluginError as error:
                log.warning("what DRA left on this node is removed later: %s", error)
            await asyncio.sleep(retries.next())

    async def _delete_slices(self) -> None:
        """Deletes the slices of a daemon that has left. The kubelet keeps them while we listen under their name."""
        orphaned = {name for name in self._may_have_slices if not self._around.instances([self._drivers[name]])}
        if not orphaned:
            return
        api = self._cluster.api
        try:
            listed = await api.call("GET", f"{SLICES}?fieldSelector=spec.nodeName%3D{self._cluster.node_name}")
            for left in map(ResourceSlice.parse, listed["items"]):
                if left.driver in orphaned and left.name.startswith(PREFIX):
                    await api.call_unless_absent("DELETE", f"{SLICES}/{left.name}")
        except ApiError as error:
            if not error.denied and error.status != 404:
                raise
            log.debug("any ResourceSlices are left to the kubelet: %s", error)
        self._may_have_slices -= orphaned
