"""Destroys the vNPUs that the container runtime made for our pods and failed to remove.

A vNPU names no pod, and one made by hand looks like a leaked one. So a vNPU counts as ours only if it
appeared while a pod held that template on that chip.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hami_plugin import clock
from hami_plugin.config import options
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.model import Census, Device, Problem
from hami_plugin.vendors.ascend import commands, npu_smi
from hami_plugin.vendors.ascend.chips import Chip
from hami_plugin.vendors.base import Context, Notice, Tenants

_LONGEST_PAUSE = 60


def holders(census: Census, vendor: str, device: Device, template: str) -> tuple[int, bool]:
    """How many containers hold this template on the chip, and whether any other might."""
    count = 0
    unsure = False
    for hold in census.holds:
        if hold.vendor == vendor:
            here = [share for share in hold.shares if share.device in (device.id, *device.aliases)]
            count += sum(share.details.get("template") == template for share in here)
            unsure = unsure or not hold.shares or any("template" not in share.details for share in here)
    return count, unsure


def may_be_owned(vnpu: npu_smi.Vnpu, listing: list[npu_smi.Vnpu], holder_count: int) -> bool:
    """An idle vNPU may belong to a pod that has not opened it, unless every such pod has one attached."""
    attached = sum(other.template == vnpu.template and bool(other.container.strip("0")) for other in listing)
    return holder_count > 0 and (bool(vnpu.container.strip("0")) or attached < holder_count)


@dataclass
class _Record:
    """What is stored of one chip. vNPUs go by `_name`."""

    known: list[str] | None = None  # in the last listing; None before the first
    ours: list[str] = field(default_factory=list)
    granted: list[str] = field(default_factory=list)  # templates that were held or handed out since then


class VnpuSweeper:
    """Lists each chip's vNPUs now and then, notes which are ours, and destroys those that have leaked."""

    def __init__(self, vendor: str, context: Context) -> None:
        self._vendor = vendor
        self._host = context.host
        self._tell = context.report
        self._policy = context.flags[options.PARTITION_CLEANUP]
        self._grace = context.flags[options.CLEANUP_GRACE]
        self._file = context.state.file("ascend-vnpus")
        self._idle_since: dict[tuple[str, str], float] = {}
        self._swept = -float("inf")
        self.problems: list[Problem] = []

    @contextlib.contextmanager
    def _editing(self, chip: Chip) -> Iterator[_Record]:
        records = self._file.load_as(dict[str, _Record], {})
        yield records.setdefault(chip.key, _Record())
        present = {key: {k: v for k, v in vars(record).items() if v is not None} for key, record in records.items()}
        self._file.save(present)

    def note_grant(self, chip: Chip, template: str) -> None:
        with self._editing(chip) as record:
            record.granted = sorted({*record.granted, template})

    async def sweep(self, chips: Mapping[str, tuple[Chip, Device]], tenants: Tenants) -> None:
        if clock.now() - self._swept < min(_LONGEST_PAUSE, self._grace / 2):
            return
        self._swept = clock.now()
        problems = []
        for chip, device in chips.values():
            try:
                listing = await self._list(chip)
            except npu_smi.Unsupported:
                continue  # it can have no vNPUs
            except npu_smi.RefusedHere as error:
                problems.append(Problem("PartitionLeft", f"leaked vNPUs cannot be seen: {error}", self._vendor))
                continue
            except (CommandError, ParseError) as error:
                reasons = [f"its vNPUs cannot be listed, so leaked ones stay: {error}"]
            else:
                reasons = await self._sweep_chip(chip, device, listing, tenants)
            problems += [Problem("PartitionLeft", f"chip {chip.key}: {r}", self._vendor, device.id) for r in reasons]
        self.problems = list(dict.fromkeys(problems))

    async def _list(self, chip: Chip) -> list[npu_smi.Vnpu]:
        return npu_smi.parse_vnpus(await commands.query(self._host, chip, "info-vnpu"))

    async def _sweep_chip(self, chip: Chip, device: Device, listing: list[npu_smi.Vnpu], tenants: Tenants) -> list[str]:
        idle = {(chip.key, _name(vnpu)): vnpu for vnpu in listing if not vnpu.in_use}
        self._idle_since = {key: at for key, at in self._idle_since.items() if key[0] != chip.key or key in idle}
        census = tenants.cached()
        now = clock.now()
        if census is None:
            return ["idle vNPUs stay while the API server is out of reach"] if idle else []
        ours = self._attribute(chip, device, listing, census)
        reasons = []
        for key, vnpu in idle.items():
            if self._needed(vnpu, listing, device, census):
                self._idle_since.pop(key, None)
            elif now - self._idle_since.setdefault(key, now) < self._grace:
                continue
            elif self._policy == "off":
                reasons.append(f"vNPU {vnpu.id} is idle and stays, because --partition-cleanup is off")
            elif _name(vnpu) not in ours and self._policy != "all":
                reasons.append(
                    f"vNPU {vnpu.id} is idle but was not seen with a pod, so it may be hand-made and stays; "
                    "destroy it yourself or set --partition-cleanup all"
                )
            elif failure := await self._destroy(chip, device, vnpu, tenants):
                reasons.append(failure)
        return reasons

    def _needed(self, vnpu: npu_smi.Vnpu, listing: list[npu_smi.Vnpu], device: Device, census: Census) -> bool:
        count, unsure = holders(census, self._vendor, device, vnpu.template)
        return unsure or may_be_owned(vnpu, listing, count)

    def _attribute(self, chip: Chip, device: Device, listing: list[npu_smi.Vnpu], census: Census) -> set[str]:
        held = {
            str(share.details["template"])
            for hold in census.holds
            for share in hold.shares
            if share.device == device.id and share.details.get("template")
        }
        with self._editing(chip) as record:
            ours = {
                _name(vnpu)
                for vnpu in listing
                if _name(vnpu) in record.ours
                or (vnpu.template in held and vnpu.container.strip("0"))
                or (
                    record.known is not None
                    and _name(vnpu) not in record.known
                    and vnpu.template in (*held, *record.granted)
                )
            }
            record.known = sorted(map(_name, listing))
            record.ours = sorted(ours)
            record.granted = sorted(held)
        return ours

    async def _destroy(self, chip: Chip, device: Device, vnpu: npu_smi.Vnpu, tenants: Tenants) -> str | None:
        try:
            listing = await self._list(chip)
            if vnpu not in listing or self._needed(vnpu, listing, device, await tenants.fresh()):
                return None
            answer = await commands.run(self._host, chip, "set", "destroy-vnpu", "-v", str(vnpu.id))
            # Some refusals exit with status 0, so only the next listing counts.
            if vnpu in await self._list(chip):
                return f"the driver did not destroy the leaked vNPU {vnpu.id}: {answer.describe()}"
        except (CommandError, ParseError) as error:
            return f"the leaked vNPU {vnpu.id} could not be destroyed: {error}"
        with self._editing(chip) as record:  # the driver reuses ids
            record.known = [name for name in record.known or () if name != _name(vnpu)]
            record.ours = [name for name in record.ours if name != _name(vnpu)]
        self._idle_since.pop((chip.key, _name(vnpu)), None)
        message = f"destroyed the leaked vNPU {vnpu.id} ({vnpu.template}) on chip {chip.key}"
        self._tell(Notice(self._vendor, "VnpuDestroyed", message))
        return None


def _name(vnpu: npu_smi.Vnpu) -> str:
    return f"{vnpu.id} {vnpu.template}"
