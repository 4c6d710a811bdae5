"""Finds out whether someone else serves a resource.

A rival is never sent a request: opening a stream on upstream's plugins would steal their health events.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from hami_plugin import clock
from hami_plugin.errors import KubeletError
from hami_plugin.host.files import Signature, signature
from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.kube.kubelet.sockets import PluginSocket
from hami_plugin.model.devices import Resource
from hami_plugin.model.problems import Problem, Rival, RivalKind

DORMANT_SECONDS = 30
_SETTLING_SECONDS = 3
_REGISTERING_SECONDS = 0.5  # a daemon has no socket for a moment between two registrations


def _other_plugin(resource: Resource, socket_names: str) -> Rival:
    message = (
        f"another device plugin ({socket_names}) serves {resource.name}, so this daemon does not offer it; "
        "remove that plugin from the node, and this daemon takes over"
    )
    problem = Problem("RivalPlugin", message, resource.vendor, blocking=True)
    return Rival(resource.vendor, RivalKind.OTHER_PLUGIN, resource.name, problem)


class Rivals:
    """Finds, from the sockets in the kubelet's folder, who else serves each resource."""

    def __init__(self, folder: Path, instance: int, kubelet: PodResources) -> None:
        self._folder = folder
        self._instance = instance
        self._kubelet = kubelet
        self._lock = asyncio.Lock()
        self._seen: tuple[list[PluginSocket], Signature | None, int] = [], None, 0
        self._folder_seen: Signature | None = None
        self._changed = self._folder_changed = -float("inf")
        self._idle_since: dict[str, float] = {}
        self._dormant: set[tuple[str, Signature | None]] = set()
        self.current: dict[str, Rival] = {}

    def settled(self) -> bool:
        """Tells whether nobody else serves anything and no socket has come or gone lately. It costs one `stat`."""
        folder = signature(self._folder)
        if folder != self._folder_seen:
            self._folder_seen = folder
            self._folder_changed = clock.now()
        return not self.current and clock.now() - max(self._changed, self._folder_changed) > _SETTLING_SECONDS

    async def survey(
        self, resources: Iterable[Resource], listed_by_us: Callable[[str, list[str]], bool], unfit: Collection[str] = ()
    ) -> None:
        """Updates `current`. `unfit` are the resources that this daemon must not take from an earlier one yet."""
        async with self._lock:
            resources = list(resources)
            now = clock.now()
            found = sockets.others(self._folder, self._instance)
            kubelet = self._signature(sockets.KUBELET)
            if (seen := (found, kubelet, len(resources))) != self._seen:
                self._seen = seen
                self._changed = now
            live = [socket for socket in found if socket.live]
            live = [socket for socket in live if (socket.name, self._signature(socket.name)) not in self._dormant]
            served = None
            unsettled = self.current or now - self._changed < _SETTLING_SECONDS
            if unsettled and any(socket.tag is None for socket in live):
                with contextlib.suppress(KubeletError):
                    served = await self._kubelet.allocatable()
            patterns = [pattern for resource in resources for pattern in resource.rival_sockets]
            unknown = [socket.name for socket in live if socket.tag is None and not socket.matches(patterns)]
            before = self.current
            self.current = {}
            for resource in resources:
                rival = self._judge(resource, live, unknown, served, listed_by_us)
                if rival is None and resource.name in unfit:
                    rival = self._predecessor(resource, live, before.get(resource.name))
                # A starting kubelet deletes every socket; the rival gets a moment to come back.
                starting = kubelet is None or 0 <= time.time() - kubelet[2] / 1e9 < _SETTLING_SECONDS
                earlier = before.get(resource.name) if starting else None
                if earlier and earlier.kind is RivalKind.EARLIER_DAEMON and resource.name not in unfit:
                    earlier = None
                if rival := rival or earlier:
                    self.current[resource.name] = rival

    def _predecessor(self, resource: Resource, live: list[PluginSocket], before: Rival | None) -> Rival | None:
        if any(socket.is_ours_for(resource.name) for socket in live):
            return Rival(resource.vendor, RivalKind.EARLIER_DAEMON, resource.name)
        between_sockets = clock.now() - self._changed < _REGISTERING_SECONDS
        return before if before and before.kind is RivalKind.EARLIER_DAEMON and between_sockets else None

    def _signature(self, name: str) -> Signature | None:
        return signature(f"{self._folder}/{name}")

    def _judge(
        self,
        resource: Resource,
        live: list[PluginSocket],
        unknown: list[str],
        served: Mapping[str, list[str]] | None,
        listed_by_us: Callable[[str, list[str]], bool],
    ) -> Rival | None:
        instances = [socket for socket in live if socket.is_ours_for(resource.name)]
        if any(socket.instance > self._instance for socket in instances):
            return Rival(resource.vendor, RivalKind.NEWER_DAEMON, resource.name)
        ids = (served or {}).get(resource.name)
        named = [socket.name for socket in live if socket.matches(resource.rival_sockets)]
        # A plugin that names each socket after its resource may offer our devices under a name that we do not use.
        is_serving = ids or any(found and name.replace("/", "_") in named for name, found in (served or {}).items())
        if is_serving or served is None or not named:
            self._idle_since.pop(resource.name, None)
        elif clock.now() - self._idle_since.setdefault(resource.name, clock.now()) > DORMANT_SECONDS:
            # The kubelet dropped it, and upstream's plugins never register again by themselves.
            self._dormant |= {(name, self._signature(name)) for name in named}
            return None
        if named:
            return _other_plugin(resource, ", ".join(named))
        if ids and unknown and not instances and not listed_by_us(resource.name, ids):
            return _other_plugin(resource, " or ".join(unknown))
        return None

    def peers(self) -> set[PluginSocket]:
        """Returns the live sockets of other daemons of ours, as the last survey found them."""
        return {socket for socket in self._seen[0] if socket.tag and socket.live}

    def remove_our_dead(self) -> None:
        """Removes the sockets of earlier daemons that were killed."""
        for socket in self._seen[0]:
            if socket.tag and not socket.live and socket.instance < self._instance:
                with contextlib.suppress(OSError):
                    path = f"{self._folder}/{socket.name}"
                    if time.time() - os.stat(path).st_mtime > 1:  # not one that is about to listen
                        os.unlink(path)
