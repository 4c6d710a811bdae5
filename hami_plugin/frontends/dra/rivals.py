"""Finds who else hands out or holds a vendor's devices, through the kubelet's other API or as another DRA driver."""

import fnmatch
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.frontends.dra.records import CDI_KIND, PreparedClaim
from hami_plugin.host.files import list_folder
from hami_plugin.kube.kubelet import checkpoint, sockets
from hami_plugin.kube.kubelet.device_list import device_of
from hami_plugin.kube.kubelet.dra_checkpoint import KubeletClaim
from hami_plugin.kube.kubelet.dra_socket import Registry
from hami_plugin.kube.kubelet.folders import plugin_folder
from hami_plugin.kube.kubelet.sockets import PluginSocket
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Node, Pod
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.dra import DraProfile

_CHECKPOINT_SECONDS = 1.0  # the kubelet records a plugin's last answer only after it has arrived


class Neighbours(NamedTuple):
    """Who else is on the node at one moment."""

    drivers: dict[str, str]  # other programs' DRA drivers: socket by name
    peers: list[PluginSocket]  # other instances of this daemon, as DRA drivers
    plugins: list[PluginSocket]  # device plugins
    dead: list[PluginSocket]  # left by an instance that was killed

    @classmethod
    async def look(cls, registry: Registry, plugins: Iterable[PluginSocket] = ()) -> "Neighbours":
        found = registry.others()
        peers = [socket for socket in found if socket.tag and socket.live]
        dead = [socket for socket in found if socket.tag and not socket.live]
        return cls(await registry.strangers(found), peers, list(plugins), dead)

    def instances(self, drivers: Iterable[DraProfile]) -> list[int]:
        """Returns the other instances of this daemon that listen for any of these drivers."""
        return [peer.instance for peer in self.peers if any(peer.is_ours_for(driver.name) for driver in drivers)]


class PluginResources(NamedTuple):
    """Recognises the resources under which any device plugin offers one vendor's devices."""

    drivers: Sequence[DraProfile]
    resources: Sequence[Resource]

    def has_name(self, name: str) -> bool:
        patterns = [pattern for driver in self.drivers for pattern in driver.plugin_resources]
        patterns += [resource.name for resource in self.resources]
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

    def has_entry(self, entry: checkpoint.Entry) -> bool:
        """Recognises a checkpoint's entry by its resource's name or, since a config can rename that, by its ids."""
        return self.has_name(entry.resource) or any(
            device_of(unit_id, resource.devices_by_name) for unit_id in entry.ids[:1] for resource in self.resources
        )


class DevicePlugins:
    """Reads from the kubelet's files which device plugins listen, and which pods they have served."""

    def __init__(self, flags: Flags) -> None:
        self._folder = plugin_folder(flags)
        self._kubelet_dir = flags[options.KUBELET_DIR]
        self._last_seen: dict[PluginSocket, float] = {}
        self.checkpoint = checkpoint.CheckpointReader(self._folder)

    def listening(self) -> list[PluginSocket]:
        """Returns the plugins' sockets, with those that left so lately that their last pod may not be recorded."""
        now = clock.now()
        live = [socket for socket in sockets.others(self._folder) if socket.live]
        self._last_seen = {socket: at for socket, at in self._last_seen.items() if now - at < _CHECKPOINT_SECONDS}
        self._last_seen |= dict.fromkeys(live, now)
        return list(self._last_seen)

    def holders(self, served: PluginResources, node: Node | None, pods: Collection[Pod]) -> list[str]:
        """Names the pods that hold a vendor's devices through a device plugin.

        A limit alone proves nothing, because the kubelet admits any amount of a resource that its Node lacks. It
        counts where the Node has the resource, since a checkpoint can be lost, and where the checkpoint is unreadable.
        """
        recorded = self.checkpoint.read()
        unreadable = recorded is None and os.path.lexists(self._folder / checkpoint.FILE_NAME)
        uids = {entry.pod_uid for entry in recorded.entries.values() if served.has_entry(entry)} if recorded else set()
        for pod in pods:
            limits = {name for container in pod.containers for name, amount in container.limits.items() if amount}
            names = set(filter(served.has_name, limits - pod.claimed_resources))
            if pod.started and names and (unreadable or node is None or names & node.capacity.keys()):
                uids.add(pod.uid)
        return [name for uid, name in live_pods(self._kubelet_dir, pods).items() if uid in uids]


def live_pods(kubelet_dir: Path, pods: Collection[Pod]) -> dict[str, str]:
    """Names by uid the pods that may have containers. One that was deleted by force keeps its folder until they end."""
    lingering = set(list_folder(kubelet_dir / "pods")).difference(pod.uid for pod in pods)
    return {uid: f"the one with the uid {uid}" for uid in lingering} | {p.uid: p.key for p in pods if not p.finished}


def driver_names(drivers: Sequence[DraProfile]) -> list[str]:
    """Returns the names of all DRA drivers that hand out one vendor's hardware."""
    return [name for driver in drivers for name in (driver.name, *driver.rivals)]


def other_driver(drivers: Sequence[DraProfile], listening: Mapping[str, str]) -> Problem | None:
    """Reports another program's DRA driver that serves one vendor's hardware."""
    if name := next((name for name in driver_names(drivers) if name in listening), None):
        message = (
            f"another DRA driver ({listening[name]}) serves {name}, so this daemon does not; "
            "remove that driver from the node, and this daemon takes over"
        )
        return Problem("RivalPlugin", message, drivers[0].vendor, blocking=True)
    return None


def is_foreign(claim: KubeletClaim) -> bool:
    """Tells whether another program prepared the claim. A driver's name does not, since we use upstream's."""
    return claim.prepared and not any(cdi_id.startswith(f"{CDI_KIND}=") for cdi_id in claim.cdi_ids)


def claims_in_use(
    drivers: Sequence[DraProfile], claims: Iterable[PreparedClaim | KubeletClaim], live_uids: Collection[str]
) -> Problem | None:
    """Reports the first of these prepared claims through which a pod still holds one vendor's devices."""
    names = driver_names(drivers)
    held = [claim.key for claim in claims if claim.driver in names and any(uid in live_uids for uid in claim.pod_uids)]
    if not held:
        return None
    message = f"its devices are not offered while pods hold them through DRA claims such as {min(held)}; drain the node"
    return Problem("ServedByClaims", message, drivers[0].vendor, blocking=True)


def obstacle(
    served: PluginResources, around: Neighbours, plugins: DevicePlugins, node: Node | None, pods: Collection[Pod]
) -> Problem | None:
    """Says why one vendor's devices must not be published as slices: someone else has them or could hand them out."""
    vendor = served.drivers[0].vendor
    if problem := other_driver(served.drivers, around.drivers):
        return problem
    if holders := plugins.holders(served, node, pods):
        message = f"pods such as {min(holders)} hold its devices through a device plugin; drain the node"
        return Problem("ServedByDevicePlugin", message, vendor, blocking=True)
    counted = [name for name, amount in node.allocatable.items() if amount and served.has_name(name)] if node else []
    recorded = plugins.checkpoint.read()  # it has a new plugin's name sooner than the Node
    # A kubelet that has lost its checkpoint can leave a departed plugin's count on the Node for good.
    counted = [name for name in counted if (name in recorded.resources if recorded else around.plugins)]
    registered = filter(served.has_name, recorded.resources if recorded else ())
    resource_names = [*counted, *registered, *(resource.name for resource in served.resources)]
    if any(socket.is_ours_for(name) for socket in around.plugins for name in resource_names):
        # Not blocking, since a rollout stops the earlier daemon only when this one is ready.
        return Problem("ServedByDevicePlugin", "its devices are published once the earlier daemon has left", vendor)
    patterns = [pattern for resource in served.resources for pattern in resource.rival_sockets]
    if evidence := counted or [socket.name for socket in around.plugins if socket.matches(patterns)]:
        message = f"a device plugin serves its devices ({evidence[0]}); remove that plugin from the node"
        return Problem("ServedByDevicePlugin", message, vendor, blocking=True)
    return None
