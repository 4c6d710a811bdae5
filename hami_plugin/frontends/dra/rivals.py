"""Finds who else could hand out the devices that this daemon publishes through DRA."""

import fnmatch
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.dra_socket import Registry
from hami_plugin.kube.kubelet.sockets import PluginSocket
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Node, Pod
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.dra import DraProfile


class Neighbours(NamedTuple):
    """Who else is on the node at one moment."""

    drivers: dict[str, str]  # other programs' DRA drivers: socket by name
    peers: list[PluginSocket]  # other instances of this daemon, as DRA drivers
    plugins: list[PluginSocket]  # device plugins
    dead: list[PluginSocket]  # left by an instance that was killed

    @classmethod
    async def look(cls, registry: Registry, plugin_folder: Path) -> "Neighbours":
        found = registry.others()
        peers = [each for each in found if each.tag and each.live]
        plugins = [each for each in sockets.others(plugin_folder) if each.live]
        dead = [each for each in found if each.tag and not each.live]
        return cls(await registry.strangers(found), peers, plugins, dead)

    def instances(self, drivers: Iterable[DraProfile]) -> list[int]:
        return [each.instance for each in self.peers if any(each.is_ours_for(driver.name) for driver in drivers)]


def obstacle(
    drivers: Sequence[DraProfile],
    resources: Sequence[Resource],
    around: Neighbours,
    node: Node | None,
    pods: Iterable[Pod],
) -> Problem | None:
    """Why one vendor's devices must not be published: someone else could hand them out too."""
    vendor = drivers[0].vendor
    for name in (name for driver in drivers for name in (driver.name, *driver.rivals) if name in around.drivers):
        message = (
            f"another DRA driver ({around.drivers[name]}) serves {name}, so this daemon stands back; "
            "remove that driver from the node and it takes over"
        )
        return Problem("RivalPlugin", message, vendor, blocking=True)
    patterns = [
        *(each.name for each in resources),
        *(each for driver in drivers for each in driver.plugin_resources),
    ]

    def named(amounts: Iterable[tuple[str, int]]) -> list[str]:
        return [name for name, amount in amounts if amount and any(fnmatch.fnmatchcase(name, p) for p in patterns)]

    # A plain limit that the scheduler turned into a claim is no device plugin's.
    admitted = (pod for pod in pods if pod.started and not pod.finished and not pod.claims)
    if holders := [pod.key for pod in admitted if any(named(each.limits.items()) for each in pod.containers)]:
        message = f"pods such as {min(holders)} hold its devices through a device plugin; drain the node"
        return Problem("ServedByDevicePlugin", message, vendor, blocking=True)
    counted = named(node.allocatable.items()) if node else []
    resource_names = [*counted, *(each.name for each in resources)]
    if any(each.is_ours_for(name) for each in around.plugins for name in resource_names):
        # Not blocking, since a rollout stops the earlier daemon only when this one is ready.
        return Problem("ServedByDevicePlugin", "its devices are published once the earlier daemon has left", vendor)
    listening = [
        each.name for each in around.plugins if any(each.matches(resource.rival_sockets) for resource in resources)
    ]
    if evidence := counted or listening:
        message = f"a device plugin serves its devices ({evidence[0]}); remove that plugin from the node"
        return Problem("ServedByDevicePlugin", message, vendor, blocking=True)
    return None
