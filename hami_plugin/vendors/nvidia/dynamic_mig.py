"""Makes MIG instances where the scheduler placed them, and destroys them when their pods have ended.

An instance is ours only if the journal says so. An entry is written before the instance is made and
removed after it is destroyed, so a crash between any two steps leaves nothing that cannot be finished.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hami_plugin.config import options
from hami_plugin.errors import CommandError, Conflict, ParseError, PluginError, Refusal, TemporaryConflict
from hami_plugin.model.allocation import PodSnapshot, Share
from hami_plugin.model.problems import Problem
from hami_plugin.vendors.api import Context, Notice, PodLister
from hami_plugin.vendors.nvidia import mig_cli, mig_profiles
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import Gpu
from hami_plugin.vendors.nvidia.mig_cli import Instance, Placements, ProfileRow
from hami_plugin.vendors.nvidia.mig_devices import MigDevice, MigDevices
from hami_plugin.vendors.nvidia.mig_switch import MigSwitch

log = logging.getLogger(__name__)
MigLayouts = tuple[list[ProfileRow], dict[int, Placements]]  # the second by profile id


@dataclass
class Entry:
    """The stored record of one instance that this daemon made."""

    gpu: str
    profile_id: int
    start: int
    size: int
    pod_uid: str
    boot: str
    uuid: str | None = None  # None until the instance is complete

    def matches(self, instance: Instance) -> bool:
        return (self.profile_id, self.start) == (instance.profile_id, instance.start)

    def __str__(self) -> str:
        return f"the MIG instance at {self.start}:{self.size} on {self.gpu}"


@dataclass(frozen=True)
class _Journal:
    """The schema of nvidia-mig.json."""

    instances: tuple[Entry, ...] = ()


class DynamicMig:
    """Makes and destroys MIG instances, and remembers the profiles that each card allows."""

    def __init__(
        self, vendor: str, context: Context, driver: Driver, devices: MigDevices, remembered: Mapping[str, MigLayouts]
    ) -> None:
        self._vendor = vendor
        self._host = context.host
        self._report_notice = context.report
        self._driver = driver
        self._devices = devices
        self._file = context.state.file("nvidia-mig")
        self._may_destroy = context.flags[options.PARTITION_CLEANUP] != "off"
        self._boot = self._host.boot_id()
        self._lock = asyncio.Lock()
        self._profiles_read: set[str] = set()
        self._switch = MigSwitch(vendor, context, driver)
        self.mig_layouts = dict(remembered)
        self.foreign: dict[str, list[Instance]] = {}
        self.problems: list[Problem] = []

    def _report(self, action: str, message: str) -> None:
        self._report_notice(Notice(self._vendor, action, message))

    def _journal(self) -> Sequence[Entry]:
        return self._file.load_as(_Journal, _Journal()).instances

    def _write(self, entry: Entry, keep: bool = True, must: bool = False) -> None:
        others = [other for other in self._journal() if (other.gpu, other.start) != (entry.gpu, entry.start)]
        self._file.save({"instances": [vars(kept) for kept in ([*others, entry] if keep else others)]}, must)

    async def read_layouts(self, gpu: Gpu) -> None:
        if gpu.uuid not in self._profiles_read:
            profiles, placements = await asyncio.gather(
                *(self._host.output(self._driver.tool, "mig", "-i", gpu.uuid, flag) for flag in ("-lgip", "-lgipp"))
            )
            self.mig_layouts[gpu.uuid] = mig_cli.parse_profiles(profiles), mig_cli.parse_placements(placements)
            self._profiles_read.add(gpu.uuid)

    async def _instances(self, gpu: str) -> list[Instance]:
        answer = await self._host.run(self._driver.tool, "mig", "-i", gpu, "-lgi")
        return mig_cli.parse_instances(answer.stdout + answer.stderr)

    async def _device(self, gpu: str, instance: Instance, force: bool = True) -> MigDevice | None:
        devices = await self._devices.refresh(force=force)
        return next((device for device in devices if (device.gpu, device.gpu_instance) == (gpu, instance.id)), None)

    def _owner(self, gpu: str, instance: Instance) -> Entry | None:
        """Returns an instance's journal entry. Instances do not outlive a boot, so older entries are ignored."""
        current = (entry for entry in self._journal() if entry.gpu == gpu and entry.boot == self._boot)
        return next((entry for entry in current if entry.matches(instance)), None)

    async def provide(self, share: Share, pod_uid: str, pods: PodLister) -> MigDevice:
        """Returns the share's MIG instance, making it first if need be. Raises Refusal if that fails."""
        row = mig_profiles.match_row(share.details["profile"], self.mig_layouts[share.device][0])
        assert row, "validated against the same profiles"
        entry = Entry(share.device, row.id, share.details["start"], share.details["size"], pod_uid, self._boot)
        async with self._lock:
            try:
                for instance in await self._instances(entry.gpu):
                    is_in_the_way = instance.overlaps(entry.start, entry.size)
                    if is_in_the_way and (existing := await self._clear(entry, instance, pods)):
                        return existing
                return await self._create(entry)
            except Refusal:
                raise
            except PluginError as error:
                raise Refusal(f"{entry} could not be made: {error}") from None

    async def _clear(self, wanted: Entry, instance: Instance, pods: PodLister) -> MigDevice | None:
        """Removes an instance that is in the way, or returns it if it is the one wanted."""
        snapshot = await pods.fresh()
        owner = self._owner(wanted.gpu, instance) or await self._adopt(wanted.gpu, instance, snapshot)
        if owner is None:
            raise Refusal(f"{wanted} overlaps instance {instance.id}, which this daemon did not make and leaves alone")
        if owner.pod_uid == wanted.pod_uid and wanted.matches(instance):
            if device := await self._device(wanted.gpu, instance):
                wanted.uuid = device.uuid
                self._write(wanted)
                return device
        elif owner.pod_uid in snapshot.live:
            raise Conflict(f"{wanted} overlaps one that the pod with uid {owner.pod_uid} still holds")
        elif owner.pod_uid in snapshot.lingering and owner.uuid:
            await self._wait_for_kubelet(owner, pods)
        await self._destroy(owner, instance, "a new pod needs its place")
        return None

    async def _wait_for_kubelet(self, owner: Entry, pods: PodLister) -> None:
        """Waits up to 5 s for a force-deleted pod to stop. After that only the driver's refusal protects it."""
        for _ in range(25):
            await asyncio.sleep(0.2)
            if (snapshot := pods.cached()) and snapshot.ended(owner.pod_uid):
                return

    async def _create(self, entry: Entry) -> MigDevice:
        entry.uuid = None
        entry.boot = self._boot
        self._write(entry, must=True)
        placement = f"{entry.profile_id}:{entry.start}"
        answer = await self._host.run(self._driver.tool, "mig", "-i", entry.gpu, "-cgi", placement, "-C")
        created = mig_cli.parse_created(answer.stdout)
        instance = next((listed for listed in await self._instances(entry.gpu) if listed.id in created), None)
        succeeded = answer.status == 0
        if succeeded and instance and entry.matches(instance) and (device := await self._device(entry.gpu, instance)):
            entry.uuid = device.uuid
            self._write(entry)
            self._report("MigInstanceCreated", f"made {entry} for the pod with uid {entry.pod_uid}")
            return device
        if instance:
            await self._destroy(entry, instance, "making it failed part-way", rollback=True)
        else:
            self._write(entry, keep=False)
        raise CommandError(f"nvidia-smi mig -cgi failed: {answer.describe()}")

    async def _destroy(self, entry: Entry, instance: Instance, reason: str, rollback: bool = False) -> None:
        if not self._may_destroy and not rollback:
            raise Refusal(f"{entry} is no longer used but is not destroyed, because --partition-cleanup is off")
        if entry.uuid and (device := await self._device(entry.gpu, instance)) and device.uuid != entry.uuid:
            self._write(entry, keep=False)
            raise Refusal(f"{entry} was made again by someone else, and is left alone")
        target = ("mig", "-i", entry.gpu, "-gi", str(instance.id))
        await self._host.run(self._driver.tool, *target, "-dci")  # fails where there is none, which the next step shows
        answer = await self._host.run(self._driver.tool, *target, "-dgi")
        if instance in await self._instances(entry.gpu):
            raise TemporaryConflict(f"the driver would not destroy {entry}: {answer.describe()}")
        self._write(entry, keep=False)
        self._report("MigInstanceDestroyed", f"destroyed {entry}, because {reason}")

    async def _adopt(self, gpu: str, instance: Instance, snapshot: PodSnapshot) -> Entry | None:
        """Records an instance that the kubelet's checkpoint gives a live pod, as after a migration or a lost file."""
        device = await self._device(gpu, instance, force=False)
        for allocation in snapshot.allocations:
            if device and device.uuid.encode() in allocation.response:
                entry = Entry(
                    gpu, instance.profile_id, instance.start, instance.size, allocation.pod_uid, self._boot, device.uuid
                )
                self._write(entry)
                return entry
        return None

    async def clean_up(self, gpus: Sequence[Gpu], without_mig: Sequence[Gpu], pods: PodLister) -> None:
        """Destroys ended pods' instances, and switches MIG on for `gpus` and back off for `without_mig`.

        Both lists have only cards that are healthy and visible.
        """
        problems = []
        for gpu in (*gpus, *without_mig):
            try:
                async with self._lock:
                    reasons = await (self._keep_mig if gpu in gpus else self._leave_mig)(gpu, pods)
            except (CommandError, ParseError, Refusal) as error:
                reasons = [str(error)]
            for reason in reasons:
                problems.append(Problem("PartitionLeft", f"{gpu.uuid}: {reason}", self._vendor, gpu.uuid))
        self.problems = problems

    async def _keep_mig(self, gpu: Gpu, pods: PodLister) -> list[str]:
        return await (self._clean_up_card(gpu, pods) if gpu.mig_enabled else self._switch.switch(gpu, True, pods))

    async def _leave_mig(self, gpu: Gpu, pods: PodLister) -> list[str]:
        """Undoes what this daemon did to a card while it had the mode mig."""
        is_ours = gpu.uuid in self._switch.switched_on
        if is_ours and not gpu.mig_enabled:
            self._switch.forget(gpu.uuid)
        if not gpu.mig_enabled or not (is_ours or any(entry.gpu == gpu.uuid for entry in self._journal())):
            return []
        reasons = await self._clean_up_card(gpu, pods)
        if not is_ours or await self._instances(gpu.uuid):
            return reasons
        return await self._switch.switch(gpu, False, pods)

    async def _clean_up_card(self, gpu: Gpu, pods: PodLister) -> list[str]:
        instances = await self._instances(gpu.uuid)
        snapshot = pods.cached()
        if snapshot is None:
            return ["MIG instances stay as they are while the API server is out of reach"] if instances else []
        foreign = []
        reasons = []
        for instance in instances:
            owner = self._owner(gpu.uuid, instance) or await self._adopt(gpu.uuid, instance, snapshot)
            if owner is None:
                foreign.append(instance)
                reasons.append(
                    f"instance {instance.id} ({instance.name}) was not made by this daemon and is left alone"
                )
            elif snapshot.ended(owner.pod_uid) and (await pods.fresh()).ended(owner.pod_uid):
                try:
                    await self._destroy(owner, instance, f"the pod with uid {owner.pod_uid} has ended")
                except Refusal as refusal:
                    reasons.append(str(refusal))
        self.foreign[gpu.uuid] = foreign
        ours = [instance for instance in instances if instance not in foreign]
        for entry in self._journal():
            if entry.gpu == gpu.uuid and not any(map(entry.matches, ours)):
                if entry.uuid and entry.pod_uid in snapshot.live:
                    await self._restore(entry)
                else:
                    self._write(entry, keep=False)
        return reasons

    async def _restore(self, entry: Entry) -> None:
        """Makes a live pod's instance again, because after a reboot the kubelet replays its edits without Allocate."""
        earlier_uuid = entry.uuid
        if (await self._create(entry)).uuid != earlier_uuid:
            log.warning("%s came back under another UUID; its pod (uid %s) must be created again", entry, entry.pod_uid)
