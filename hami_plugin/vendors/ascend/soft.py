"""Soft slicing: a preloaded limiter shares a chip that the driver has opened to several containers."""

import asyncio
import contextlib
from collections.abc import Sequence

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import CommandError, NotFound, ParseError, Refusal
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Mount, Use
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.api import Context, Notice
from hami_plugin.vendors.ascend import commands, npu_smi, region
from hami_plugin.vendors.ascend.chips import Chip
from hami_plugin.vendors.caches import Caches
from hami_plugin.vendors.folders import Place, make_shared_folder
from hami_plugin.vendors.limiter import Limiter

_SHARED_REGION = "/usr/local/hami-shared-region"
_DRIVER_FILES = (
    "/etc/ascend_install.info",
    "/usr/local/Ascend/driver/lib64/driver",
    "/usr/local/Ascend/driver/version.info",
)
_RETRY_SECONDS = 60


class SoftSlicing:
    """Opens the chips for sharing, installs the limiter, and adds it to containers."""

    def __init__(self, vendor: str, context: Context) -> None:
        self._vendor = vendor
        self._host = context.host
        self._report = context.report
        flags = context.flags
        home = context.hook_path(vendor, flags[options.UPSTREAM_HOOK_PATH] or "/usr/local/hami-vnpu-core")
        self._region = Place(self._host, _SHARED_REGION, shared=True)
        self._places = Place(self._host, home), Place(self._host, f"{home}/containers"), self._region
        source = flags[options.LIMITER_SOURCE]
        self.limiter = Limiter(self._places[0], "libvnpu.so", "/hami-vnpu-core", source, helper="limiter")
        self.caches = Caches(self._places[1], flags[options.CLEANUP_GRACE])
        self._checked: dict[str, float] = {}
        self.problems: list[Problem] = []  # as of the last preparation
        self.refusals: dict[str, str] = {}  # why a chip cannot be shared, by its key

    async def prepare(self, chips: Sequence[Chip]) -> None:
        """Installs the limiter and opens these healthy chips. One that was faulty in between is checked again."""
        self.limiter.install()
        self.problems = self.setup_problems(has_limiter=bool(self.limiter.current()))
        now = clock.now()
        self._checked = {chip.key: self._checked[chip.key] for chip in chips if chip.key in self._checked}
        due = [
            chip
            for chip in chips
            if chip.key not in self._checked
            or (chip.key in self.refusals and now - self._checked[chip.key] > _RETRY_SECONDS)
        ]
        await asyncio.gather(*map(self._open, due))
        make_shared_folder(self._host, self._region.path)

    async def _open(self, chip: Chip) -> None:
        self._checked[chip.key] = clock.now()
        try:
            if not await self._is_shared(chip):
                if await self._has_vnpus(chip):
                    raise CommandError("it still has vNPUs; let their pods finish")
                answer = await commands.run(self._host, chip, "set", "device-share", "-d", "1", stdin="Y\n")
                if not await self._is_shared(chip):
                    raise CommandError(f"{answer.describe()}; soft slicing needs an Arm host and driver 25.5 or later")
                message = f"switched on device sharing for chip {chip.key}"
                self._report(Notice(self._vendor, "DeviceSharingEnabled", message))
            self.refusals.pop(chip.key, None)
        except (CommandError, ParseError) as error:
            self.refusals[chip.key] = f"device sharing could not be switched on: {error}"

    async def _has_vnpus(self, chip: Chip) -> bool:
        try:
            answer = await commands.run(self._host, chip, "info", "info-vnpu")
            return answer.status == 0 and bool(npu_smi.parse_vnpus(answer.stdout))
        except (npu_smi.Unsupported, npu_smi.RefusedHere):
            return False

    async def _is_shared(self, chip: Chip) -> bool:
        text = await commands.query(self._host, chip, "device-share")
        return npu_smi.parse_fields(text).get("Device-share Status") == "True"

    def usage(self, allocations: Sequence[Allocation]) -> list[Use]:
        uses: list[Use] = []
        for allocation, folder in self.caches.of(allocations):
            with contextlib.suppress(OSError):
                amounts = region.used_bytes(folder)[: len(allocation.shares)]
                uses += [Use(allocation, position, amount) for position, amount in enumerate(amounts)]
        return uses

    def setup_problems(self, has_limiter: bool) -> list[Problem]:
        problems = [problem for place in self._places for problem in place.problems(self._vendor)]
        if not has_limiter:
            problems.append(Problem("LimiterMissing", self.limiter.why_missing(), self._vendor, blocking=True))
        return problems

    def add_to(self, edits: ContainerEdits, request: AllocationRequest) -> None:
        installed = self.limiter.require()
        first = request.shares[0]
        if any(share.memory_mib != first.memory_mib for share in request.shares):
            raise Refusal("its chips are assigned different amounts of memory, and the limiter takes one quota")
        make_shared_folder(self._host, self._region.path)
        edits.env["NPU_MEM_QUOTA"] = str(first.memory_mib)
        if first.cores:
            edits.env["NPU_PRIORITY"] = str(first.cores)
        edits.env["NPU_GLOBAL_SHM_PATH"] = f"/hami-shared-region/{request.devices[0].minor}_global_registry"
        edits.env["NPU_LOCAL_SHM_PATH"] = "/hami-vnpu-shmem/vnpu_local_shmem"
        # A runtime would turn a missing source into an empty folder on the host.
        edits.mounts += [Mount(path, path) for path in _DRIVER_FILES if self._host.path(path).exists()]
        with contextlib.suppress(NotFound):
            edits.mounts.append(Mount("/usr/local/bin/npu-smi", self._host.locate(npu_smi.TOOL)[1]))
        edits.mounts += [
            Mount("/hami-vnpu-core", installed.folder),
            Mount("/etc/ld.so.preload", installed.preload),
            Mount("/hami-shared-region", self._region.path, read_only=False),
            Mount("/hami-vnpu-shmem", self.caches.fresh_folder(request), read_only=False),
        ]
