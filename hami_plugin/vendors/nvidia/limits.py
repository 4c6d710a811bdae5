"""The variables and mounts through which HAMi-core's `libvgpu.so` holds a container to its share."""

import contextlib
import os
import uuid
from collections.abc import Sequence

from hami_plugin.config import options
from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Mount, Use
from hami_plugin.model.pods import Container
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.api import Context
from hami_plugin.vendors.caches import Caches
from hami_plugin.vendors.folders import Place, make_shared_folder
from hami_plugin.vendors.limiter import Limiter
from hami_plugin.vendors.nvidia import flags, region, variables
from hami_plugin.vendors.nvidia.config import Settings

_LIBRARY = "libvgpu.so"
_PRELOAD = "/etc/ld.so.preload"
_LOCK_FOLDER = "/tmp/vgpulock"
_DEFAULT_HOME = "/usr/local/vgpu"
_MOST_DEVICES = 16  # the limiter's own maximum


def is_partial(request: AllocationRequest) -> bool:
    return any(
        share.memory_mib < device.offered_memory_mib or 0 < share.cores < 100
        for share, device in zip(request.shares, request.devices, strict=True)
    )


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

    def folder_problems(self) -> list[Problem]:
        return [problem for place in self._places for problem in place.problems(self._vendor)]

    def prepare(self) -> None:
        self.limiter.install()
        if self.limiter.current():
            # A reboot empties /tmp, and the kubelet replays this mount.
            make_shared_folder(self._host, self._lock_folder.path)

    def add_to(self, edits: ContainerEdits, request: AllocationRequest, settings: Settings) -> None:
        """Adds the limiter's variables and mounts. Raises Refusal if a partial share cannot be limited."""
        if not is_partial(request) and (request.reusable or not self.limiter.current()):
            return
        installed = self.limiter.require()
        if len(request.shares) > _MOST_DEVICES:
            raise Refusal(f"the limiter handles at most {_MOST_DEVICES} GPUs in one container")
        make_shared_folder(self._host, self._lock_folder.path)
        cache = self._cache_mounted_at
        for position, share in enumerate(request.shares):
            edits.env[variables.memory_limit(position)] = f"{share.memory_mib}m"
            edits.env[variables.core_limit(position)] = str(share.cores or 100)  # 0 would count as not set
        edits.env["CUDA_DEVICE_SM_LIMIT"] = str(request.shares[0].cores)
        edits.env[variables.SHARED_CACHE] = f"{cache}/{'claim' if request.reusable else uuid.uuid4()}.cache"
        if (settings.core_scaling if self._layout.oversubscribes_by_cores else settings.memory_scaling) > 1:
            edits.env["CUDA_OVERSUBSCRIBE"] = "true"
        if settings.log_level and self._layout.sets_log_level:
            edits.env["LIBCUDA_LOG_LEVEL"] = settings.log_level
        if not settings.core_limit:
            edits.env[variables.CORE_POLICY] = "disable"
        edits.mounts += [
            Mount(f"{self._mounted_at}/{_LIBRARY}", installed.library),
            Mount(cache, self.caches.fresh_folder(request), read_only=False),
            Mount(_LOCK_FOLDER, self._lock_folder.path, read_only=False),
        ]
        may_opt_out = self._flags[flags.ALLOW_OPT_OUT] or not is_partial(request)
        if not (may_opt_out and self._asks_to_opt_out(request.container)):
            edits.mounts.append(Mount(_PRELOAD, installed.preload))
        if self._layout.mounts_licence and self._host.path(f"{self._home}/license").exists():
            edits.mounts.append(Mount("/tmp/license", f"{self._home}/license"))
            edits.mounts.append(Mount("/usr/bin/vgpuvalidator", f"{self._home}/vgpuvalidator"))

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
        except FileNotFoundError:
            # The library makes its region at the first CUDA call, so this container has made none.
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
