"""The folders that a limiter writes to from inside its containers."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence

from hami_plugin import clock
from hami_plugin.host import processes
from hami_plugin.host.files import list_folder
from hami_plugin.model.allocation import Allocation, AllocationRequest, PodSnapshot
from hami_plugin.vendors.api import PodLister
from hami_plugin.vendors.folders import Place, make_shared_folder

log = logging.getLogger(__name__)
_POD_FOLDER = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})_.+")
_NAMELESS = ("unit_", "claim_")
_SET_ASIDE = ".old-"
_PASSES_PER_GRACE = 4
_CHECKPOINT_SECONDS = 5  # from an allocation until the kubelet's record shows whose a nameless folder is


class Caches:
    """Keeps one folder per container, named as upstream's plugins name it."""

    def __init__(self, place: Place, grace: float, inherited: Sequence[str] = ()) -> None:
        """Keeps folders under `place`. Those that an earlier plugin left under `inherited` are only read."""
        self._host = place.host
        self._place = place
        self._grace = grace
        self._inherited = inherited
        self._made_at: dict[str, float] = {}
        self._ended_since: dict[str, float] = {}
        self._cleaned_at = -math.inf

    def fresh_path(self, request: AllocationRequest) -> str:
        """Returns the path for a container's folder. An earlier one is only renamed, as it may hold countless files.

        A reusable request keeps its folder, because running containers must share one limit with later ones.
        """
        parent = self._host.path(self._place.path)
        if not request.reusable:
            with contextlib.suppress(OSError):
                (parent / request.folder).rename(parent / f"{_SET_ASIDE}{os.urandom(8).hex()}")
        self._made_at[request.folder] = clock.now()
        return f"{self._place.path}/{request.folder}"

    def fresh_folder(self, request: AllocationRequest) -> str:
        """Makes a folder at `fresh_path` that the container can write."""
        make_shared_folder(self._host, path := self.fresh_path(request))
        return path

    def is_shared(self, request: AllocationRequest) -> bool:
        """Whether the request would keep a folder that containers can write."""
        folder = self._host.path(self._place.path) / request.folder
        return request.reusable and folder.exists() and bool(folder.stat().st_mode & 0o002)

    def _by_name(self, *more: str) -> list[tuple[str, str]]:
        parents = [self._host.path(parent) for parent in (*more, self._place.spare, self._place.usual)]
        return [(name, f"{parent}/{name}") for parent in parents for name in list_folder(parent)]

    def every_folder(self) -> list[str]:
        return [path for _, path in self._by_name(*self._inherited)]

    def of(self, allocations: Iterable[Allocation]) -> list[tuple[Allocation, str]]:
        """Returns the allocations that have a folder, each with the path where this process reaches it."""
        paths = dict(self._by_name(*self._inherited))
        return [(allocation, paths[allocation.folder]) for allocation in allocations if allocation.folder in paths]

    def _ended(self, snapshot: PodSnapshot) -> list[str]:
        self._made_at = {name: at for name, at in self._made_at.items() if clock.now() - at < _CHECKPOINT_SECONDS}
        held = {allocation.folder for allocation in snapshot.allocations}.union(self._made_at)

        def has_ended(name: str) -> bool:
            if match := _POD_FOLDER.fullmatch(name):
                return snapshot.ended(match[1])
            return name.startswith((*_NAMELESS, _SET_ASIDE)) and name not in held

        return [path for name, path in self._by_name() if has_ended(name)]

    async def clean_up(self, pods: PodLister) -> None:
        """Removes the folders of containers that ended at least a grace period ago."""
        now = clock.now()
        if now - self._cleaned_at < self._grace / _PASSES_PER_GRACE:
            return
        self._cleaned_at = now
        snapshot = pods.cached() if self._by_name() else None
        if snapshot is None:
            return
        self._ended_since = {path: self._ended_since.get(path, now) for path in self._ended(snapshot)}
        due = [path for path, since in self._ended_since.items() if now - since >= self._grace]
        self._ended_since |= dict.fromkeys(due, now)  # should one resist, try again after another grace period
        # Renamed first, so that a new container that gets the name during a slow removal keeps its folder.
        doomed = []
        for path in due:
            with contextlib.suppress(OSError):
                os.rename(path, aside := f"{os.path.dirname(path)}/{_SET_ASIDE}{os.urandom(8).hex()}")
                doomed.append(aside)
        if doomed:
            # shutil.rmtree recurses, and a container can nest folders to any depth.
            await processes.finish(await processes.start(["rm", "-rf", "--", *doomed], os.environ))
            log.debug("removed the cache folders %s", ", ".join(due))
