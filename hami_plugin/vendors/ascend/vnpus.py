"""Destroys the vNPUs that the container runtime made for our pods and failed to remove.

A vNPU names no pod, and one made by hand looks like a leaked one. So ownership is settled by counting, while the
pod still runs, and is tied to the vNPU's device file, since the driver gives a freed id to the next vNPU.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.model.allocation import Allocation, PodSnapshot
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Role
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.api import Context, Notice, PodLister
from hami_plugin.vendors.ascend import commands, npu_smi
from hami_plugin.vendors.ascend.chips import Chip

_LONGEST_PAUSE = 60

Listing = dict[npu_smi.Vnpu, str | None]  # each vNPU with its identity, where that is known


def holders(snapshot: PodSnapshot, vendor: str, device: Device, template: str) -> tuple[int, bool]:
    """Returns how many containers have this template on the chip, and whether any other might."""
    count = 0
    unsure = False
    for allocation in snapshot.allocations:
        if allocation.vendor == vendor:
            here = [share for share in allocation.shares if share.device in (device.id, *device.aliases)]
            count += sum(share.details.get("template") == template for share in here)
            unsure = unsure or not allocation.shares or any("template" not in share.details for share in here)
    return count, unsure


def _is_running(allocation: Allocation) -> bool:
    """Tells whether the container has started and not ended, so that the runtime keeps a vNPU for it."""
    pod, container = allocation.pod, allocation.container
    if pod is None or container is None or container.stopped:
        return False
    return pod.phase == "Running" and not pod.terminating and container.role is not Role.INIT


def _is_attached(vnpu: npu_smi.Vnpu) -> bool:
    return bool(vnpu.container.strip("0"))


def may_be_owned(vnpu: npu_smi.Vnpu, listing: Listing, holder_count: int) -> bool:
    """Tells whether a vNPU may be a pod's. An idle one may be unopened as yet, unless every pod has one attached."""
    attached = sum(other.template == vnpu.template and _is_attached(other) for other in listing)
    return holder_count > 0 and (_is_attached(vnpu) or attached < holder_count)


@dataclass
class _Record:
    """The identities that are stored for one chip.

    Earlier releases stored `ours` by id and template. That also fits a hand-made vNPU, so it is not read.
    """

    proven: list[str] = field(default_factory=list)  # made by the runtime for one of our pods
    unclaimed: list[str] = field(default_factory=list)  # listed while no pod held the template, so no later pod's


class VnpuSweeper:
    """Lists each chip's vNPUs now and then, notes which are ours, and destroys those that have leaked."""

    def __init__(self, vendor: str, context: Context) -> None:
        self._vendor = vendor
        self._host = context.host
        self._report = context.report
        self._policy = context.flags[options.PARTITION_CLEANUP]
        self._grace = context.flags[options.CLEANUP_GRACE]
        self._file = context.state.file("ascend-vnpus")
        self._idle_since: dict[tuple[str, str], float] = {}
        self._swept = -math.inf
        self._allocated_at: dict[str, float] = {}
        self._problems: dict[str, list[Problem]] = {}

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(problem for problems in self._problems.values() for problem in problems))

    def watch(self, chip: Chip) -> None:
        """Lists the chip at every sweep for a while, so that a short-lived pod is seen with its vNPU."""
        self._allocated_at[chip.key] = clock.now()

    async def sweep(self, chips: Mapping[str, tuple[Chip, Device]], pods: PodLister) -> None:
        now = clock.now()
        all_due = now - self._swept >= min(_LONGEST_PAUSE, self._grace / 2)
        if all_due:
            self._swept = now
        problems = {}
        for chip, device in chips.values():
            if all_due or now - self._allocated_at.get(chip.key, -math.inf) < _LONGEST_PAUSE:
                problems[chip.key] = await self._visit(chip, device, pods)
            else:
                problems[chip.key] = self._problems.get(chip.key, [])
        self._problems = problems

    async def _visit(self, chip: Chip, device: Device, pods: PodLister) -> list[Problem]:
        try:
            listing = await self._list(chip)
        except npu_smi.Unsupported:
            return []  # it can have no vNPUs
        except npu_smi.RefusedHere as error:
            return [Problem("PartitionLeft", f"leaked vNPUs cannot be seen: {error}", self._vendor)]
        except (CommandError, ParseError) as error:
            reasons = [
                f"its vNPUs cannot be listed, so any that containers have left behind are not destroyed: {error}"
            ]
        else:
            reasons = await self._sweep_chip(chip, device, listing, pods)
        return [Problem("PartitionLeft", f"chip {chip.key}: {reason}", self._vendor, device.id) for reason in reasons]

    async def _list(self, chip: Chip) -> Listing:
        began_ns = time.time_ns()
        vnpus = npu_smi.parse_vnpus(await commands.query(self._host, chip, "info-vnpu"))
        return {vnpu: self._identity(vnpu, began_ns) for vnpu in vnpus}

    def _identity(self, vnpu: npu_smi.Vnpu, listed_ns: int) -> str | None:
        """Names this vNPU and no later one with its id, because the driver makes a new device file for each.

        A file that is younger than the listing may already be that of a successor.
        """
        try:
            file = self._host.hardware_path(f"/dev/vdavinci{vnpu.id}").stat()
        except OSError:
            return None
        if file.st_ctime_ns > listed_ns:
            return None
        return f"{vnpu.id} {vnpu.template} {file.st_ino} {file.st_ctime_ns}"

    async def _sweep_chip(self, chip: Chip, device: Device, listing: Listing, pods: PodLister) -> list[str]:
        idle = {(chip.key, identity or str(vnpu.id)): vnpu for vnpu, identity in listing.items() if not vnpu.in_use}
        self._idle_since = {key: at for key, at in self._idle_since.items() if key[0] != chip.key or key in idle}
        snapshot = pods.cached()
        now = clock.now()
        if snapshot is None:
            return ["idle vNPUs are not destroyed while the API server is out of reach"] if idle else []
        proven = self._attribute(chip, device, listing, snapshot)
        reasons = []
        for key, vnpu in idle.items():
            if self._needed(vnpu, listing, device, snapshot):
                self._idle_since.pop(key, None)
            elif now - self._idle_since.setdefault(key, now) < self._grace:
                continue
            elif self._policy == "off":
                reasons.append(f"vNPU {vnpu.id} is idle and stays, because --partition-cleanup is off")
            elif listing[vnpu] not in proven and self._policy != "all":
                reasons.append(
                    f"vNPU {vnpu.id} is idle but is not known to be a pod's, so it may be hand-made and stays; "
                    f"destroy it with `npu-smi set -t destroy-vnpu -i {chip.card} -c {chip.chip} -v {vnpu.id}`, "
                    "or set --partition-cleanup all"
                )
            elif failure := await self._destroy(chip, device, vnpu, listing[vnpu], pods):
                reasons.append(failure)
            else:
                del self._idle_since[key]
        return reasons

    def _needed(self, vnpu: npu_smi.Vnpu, listing: Listing, device: Device, snapshot: PodSnapshot) -> bool:
        count, unsure = holders(snapshot, self._vendor, device, vnpu.template)
        return unsure or may_be_owned(vnpu, listing, count)

    def _attribute(self, chip: Chip, device: Device, listing: Listing, snapshot: PodSnapshot) -> set[str]:
        """Stores and returns the identities of the listed vNPUs that were made for our pods.

        Each running container has one vNPU attached. So where a template has just as many attached vNPUs as
        running holders, they are all the holders' own. With one more, any of them may be somebody else's.
        """
        records = self._file.load_as(dict[str, _Record], {})
        record = records.get(chip.key, _Record())
        proven: set[str | None] = set(record.proven)
        unclaimed: set[str | None] = set(record.unclaimed)
        running = replace(snapshot, allocations=tuple(filter(_is_running, snapshot.allocations)))
        for template in {vnpu.template for vnpu in listing}:
            alike = {vnpu: identity for vnpu, identity in listing.items() if vnpu.template == template}
            attached = [alike[vnpu] for vnpu in alike if _is_attached(vnpu) and alike[vnpu] not in record.unclaimed]
            if holders(snapshot, self._vendor, device, template) == (0, False):
                unclaimed.update(alike.values())
            elif len(attached) == holders(running, self._vendor, device, template)[0]:
                proven.update(attached)
        present = set(filter(None, listing.values()))
        records[chip.key] = _Record(sorted(present & proven), sorted(present & unclaimed))
        self._file.save({key: asdict(stored) for key, stored in records.items()})
        return present & proven

    async def _destroy(
        self, chip: Chip, device: Device, vnpu: npu_smi.Vnpu, identity: str | None, pods: PodLister
    ) -> str | None:
        """Destroys the vNPU unless a second look finds it changed or needed. Returns the cause of a failure."""
        try:
            listing = await self._list(chip)
            if vnpu not in listing or self._needed(vnpu, listing, device, await pods.fresh()):
                return None
            if self._identity(vnpu, time.time_ns()) != identity:
                return None
            answer = await commands.run(self._host, chip, "set", "destroy-vnpu", "-v", str(vnpu.id))
            # Some refusals exit with status 0, so only the next listing counts.
            if (vnpu, identity) in (await self._list(chip)).items():
                return f"the driver did not destroy the leaked vNPU {vnpu.id}: {answer.describe()}"
        except (CommandError, ParseError) as error:
            return f"the leaked vNPU {vnpu.id} could not be destroyed: {error}"
        message = f"destroyed the leaked vNPU {vnpu.id} ({vnpu.template}) on chip {chip.key}"
        self._report(Notice(self._vendor, "VnpuDestroyed", message))
        return None
