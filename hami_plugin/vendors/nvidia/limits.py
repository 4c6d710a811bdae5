"""The variables and mounts through which HAMi-core's `libvgpu.so` holds a container to its share."""

import contextlib
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from hami_plugin.config import options
from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Mount, Use
from hami_plugin.model.pods import Container
from hami_plugin.model.problems import Problem
from hami_plugin.text import integer
from hami_plugin.vendors.api import Context
from hami_plugin.vendors.caches import Caches
from hami_plugin.vendors.folders import Place, label_for_containers, make_shared_folder
from hami_plugin.vendors.limiter import Limiter
from hami_plugin.vendors.nvidia import flags, prefill, region, variables
from hami_plugin.vendors.nvidia.config import Settings

_LIBRARY = "libvgpu.so"
_PRELOAD = "/etc/ld.so.preload"
_LOCK_FOLDER = "/tmp/vgpulock"
_DEFAULT_HOME = "/usr/local/vgpu"
_REGION = "region.cache"


def _is_program(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


class Limits:
    """Installs the limiter and adds it to containers, laid out as by the upstream plugin that this one replaces."""

    def __init__(self, vendor: str, context: Context) -> None:
        self._vendor = vendor
        self._host = context.host
        self._flags = context.flags
        self._layout = context.capabilities.limiter
        upstream = self._flags[options.UPSTREAM_HOOK_PATH]
        self._home = context.hook_path(vendor, upstream + self._layout.below_hook_path if upstream else _DEFAULT_HOME)
        self._mounted_at = self._layout.mounted_at or self._home
        self._cache_mounted_at = context.capabilities.shared_cache or self._mounted_at
        home = Place(self._host, self._home)
        caches = Place(self._host, f"{self._home}/{self._layout.caches}")
        self._lock_folder = Place(self._host, _LOCK_FOLDER, shared=True)
        self._places = home, caches, self._lock_folder
        self.limiter = Limiter(home, _LIBRARY, self._mounted_at, self._flags[options.LIMITER_SOURCE])
        self.caches = Caches(caches, self._flags[options.CLEANUP_GRACE], self._layout.earlier_caches)

    def problems(self) -> list[Problem]:
        problems = [problem for place in self._places for problem in place.problems(self._vendor)]
        library = self._host.path(installed.library) if (installed := self.limiter.current()) else None
        if library and not prefill.build_of(library) and _is_program(library):
            message = (
                f"this build of {_LIBRARY} is not known, so a process that loses its environment, as after an SSH "
                "login or sudo, runs without limits; use a build from HAMi 2.4 to 2.10"
            )
            problems.append(Problem("LimiterUnknown", message, self._vendor))
        return problems

    def prepare(self) -> None:
        self.limiter.install()
        if self.limiter.current():
            # A reboot empties /tmp, and the kubelet replays this mount.
            make_shared_folder(self._host, self._lock_folder.path)

    def add_to(self, edits: ContainerEdits, request: AllocationRequest, settings: Settings) -> None:
        """Adds the limiter's variables and mounts. Raises Refusal if a partial share cannot be limited."""
        if not request.is_partial and (request.reusable or not self.limiter.current()):
            return
        installed = self.limiter.require()
        if len(request.shares) > region.MOST_DEVICES:
            raise Refusal(f"the limiter handles at most {region.MOST_DEVICES} GPUs in one container; ask for fewer")
        make_shared_folder(self._host, self._lock_folder.path)
        for position, share in enumerate(request.shares):
            edits.env[variables.memory_limit(position)] = f"{share.memory_mib}m"
            edits.env[variables.core_limit(position)] = str(share.cores or 100)  # 0 would count as not set
        edits.env["CUDA_DEVICE_SM_LIMIT"] = str(request.shares[0].cores)
        if (settings.core_scaling if self._layout.oversubscribes_by_cores else settings.memory_scaling) > 1:
            edits.env["CUDA_OVERSUBSCRIBE"] = "true"
        if settings.log_level and self._layout.sets_log_level:
            edits.env["LIBCUDA_LOG_LEVEL"] = settings.log_level
        if not settings.core_limit:
            edits.env[variables.CORE_POLICY] = "disable"
        edits.mounts += [
            Mount(f"{self._mounted_at}/{_LIBRARY}", installed.library),
            self._region_mount(edits, request, installed.library),
            Mount(_LOCK_FOLDER, self._lock_folder.path, read_only=False),
        ]
        self.fill_region(edits, request)
        may_opt_out = self._flags[flags.ALLOW_OPT_OUT] or not request.is_partial
        if not (may_opt_out and self._asks_to_opt_out(request.container)):
            edits.mounts.append(Mount(_PRELOAD, installed.preload))
        if self._layout.mounts_licence and self._host.path(f"{self._home}/license").exists():
            edits.mounts.append(Mount("/tmp/license", f"{self._home}/license"))
            edits.mounts.append(Mount("/usr/bin/vgpuvalidator", f"{self._home}/vgpuvalidator"))

    def _region_mount(self, edits: ContainerEdits, request: AllocationRequest, library: str) -> Mount:
        """Names the region in the edits, and returns the mount of that file, or of a folder for the library to fill.

        A file is never mounted from a folder that a tenant can write, since the runtime would follow a link there.
        """
        if prefill.build_of(self._host.path(library)) and not self.caches.is_shared(request):
            edits.env[variables.SHARED_CACHE] = prefill.DEFAULT_PATH
            return Mount(prefill.DEFAULT_PATH, f"{self.caches.fresh_path(request)}/{_REGION}", read_only=False)
        name = "claim" if request.reusable else uuid.uuid4()
        edits.env[variables.SHARED_CACHE] = f"{self._cache_mounted_at}/{name}.cache"
        return Mount(self._cache_mounted_at, self.caches.fresh_folder(request), read_only=False)

    def fill_region(self, edits: ContainerEdits, request: AllocationRequest) -> None:
        """Makes the region file that the edits mount, unless it is there. Raises Refusal."""
        sources = {os.path.basename(mount.container_path): mount.host_path for mount in edits.mounts}
        if not (source := sources.get(os.path.basename(prefill.DEFAULT_PATH))):
            return
        path = self._host.path(source)
        if not (build := prefill.build_of(self._host.path(sources[_LIBRARY]))) or prefill.is_filled(path, build):
            return
        own = request.users[0].env if request.users else {}

        def limits(names: Callable[[int], str]) -> list[int]:
            """A container's own variable may lower its limit, except in a claim, which others may share."""
            offers = [edits.env] if request.reusable else [edits.env, own]
            given = filter(edits.env.__contains__, map(names, range(region.MOST_DEVICES)))
            return [min(filter(None, (variables.amount(env.get(name, "")) for env in offers))) for name in given]

        percents = [] if edits.env.get(variables.CORE_POLICY) == "disable" else limits(variables.core_limit)
        priority = 0 if integer(own.get("CUDA_TASK_PRIORITY")) == 0 else 1
        try:
            path.parent.mkdir(0o755, parents=True, exist_ok=True)
            prefill.fill(path, build, limits(variables.memory_limit), percents, priority)
            label_for_containers(self._host, path)
        except OSError as error:
            raise Refusal(f"{source} cannot be written on the node ({error}); check the disk and --hook-path") from None

    def usage(self, allocations: Sequence[Allocation]) -> list[Use]:
        uses = []
        for allocation, folder in self.caches.of(allocations):
            with contextlib.suppress(OSError):
                uses += self._usage_of(allocation, folder)
        return uses

    def _usage_of(self, allocation: Allocation, folder: str) -> list[Use]:
        try:
            with region.opened(folder) as file:
                controls = region.controls(file)
                cards = region.card_uses(file, controls.slot_count, {share.device for share in allocation.shares})
            is_unused = not cards and not controls.slot_count and not controls.last_kernel_time
        except FileNotFoundError:
            is_unused = True
        if is_unused:  # the container has made no CUDA call yet
            opted_out = self._asks_to_opt_out(allocation.container) and _PRELOAD.encode() not in allocation.response
            since = None if opted_out else os.lstat(folder).st_mtime
            return [Use(allocation, position, active_at=since) for position in range(len(allocation.shares))]
        return [
            Use(allocation, position, card.total, card.busy_percent, controls.last_kernel_time or None, card.parts)
            for position, share in enumerate(allocation.shares)
            if (card := cards.get(share.device))
        ]

    def _asks_to_opt_out(self, container: Container | None) -> bool:
        value = container.env.get("CUDA_DISABLE_CONTROL") if container else None
        if self._layout.opts_out_by_any_value:
            return value is not None
        return value in ("1", "t", "T", "true", "True", "TRUE")
