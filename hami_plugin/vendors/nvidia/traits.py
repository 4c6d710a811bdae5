"""What only claims select a card or a MIG instance by. It is slow to read, so it is read once and remembered."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host.system import Host
from hami_plugin.vendors.nvidia import mig_cli, nvidia_smi
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import Gpu
from hami_plugin.vendors.nvidia.mig_devices import MigDevice

log = logging.getLogger(__name__)


class Traits:
    """Keeps the attributes by the UUID of a card or an instance."""

    def __init__(self, host: Host, driver: Driver, remembered: Mapping[str, dict[str, str]]) -> None:
        self._host = host
        self._driver = driver
        self.by_uuid = dict(remembered)
        self._tried: set[str] = set()

    def are_due(self, uuids: Iterable[str]) -> bool:
        """Tells whether any UUID is new. Each counts once, since a query that has failed is retried by other means."""
        new = set(uuids) - self._tried
        self._tried |= new
        return bool(new)

    def keep_only(self, uuids: set[str]) -> None:
        self.by_uuid = {uuid: traits for uuid, traits in self.by_uuid.items() if uuid in uuids}
        self._tried &= uuids

    async def read_cards(self, gpus: Sequence[Gpu]) -> None:
        tool = self._driver.tool
        chosen = "-i", ",".join(gpu.uuid for gpu in gpus)
        details = nvidia_smi.parse_details(await self._host.output(tool, "-q", "-x", *chosen))
        answer = await self._host.run(tool, "--query-gpu=uuid,compute_cap", "--format=csv,noheader", *chosen)
        too_old = nvidia_smi.rejected_field(answer.stdout + answer.stderr)
        rows = [] if too_old else nvidia_smi.parse_table(answer.stdout, ("uuid", "compute_cap")).rows
        compute_caps = {row["uuid"]: row["compute_cap"] or "" for row in rows}
        for gpu in (gpu for gpu in gpus if gpu.uuid in details):
            more = {"compute_cap": compute_caps.get(gpu.uuid, ""), "pcie_root": self._host.pcie_root(gpu.address)}
            self.by_uuid[gpu.uuid] = {**details[gpu.uuid].traits, **more}

    async def read_instances(self, gpu: str, devices: Sequence[MigDevice]) -> None:
        answer = await self._host.run(self._driver.tool, "mig", "-i", gpu, "-lgi")
        instances = {instance.id: instance for instance in mig_cli.parse_instances(answer.stdout + answer.stderr)}
        for device in devices:
            if instance := instances.get(device.gpu_instance):
                self.by_uuid[device.uuid] = self.by_uuid.get(device.uuid, {}) | {
                    "profile": device.profile,
                    "profile_id": str(instance.profile_id),
                    "start": str(instance.start),
                    "compute_instance": str(device.compute_instance),
                }
        try:
            await self._read_multiprocessors(gpu, devices)
        except (CommandError, ParseError) as error:  # the instances can be offered without it
            log.warning("claims cannot select MIG instances of %s by multiprocessors: %s", gpu, error)

    async def _read_multiprocessors(self, gpu: str, devices: Sequence[MigDevice]) -> None:
        """Reads the size of each device's GPU instance, also for a compute instance such as 1c.3g.20gb within it."""
        profiles = mig_cli.parse_profiles(await self._host.output(self._driver.tool, "mig", "-i", gpu, "-lgip"))
        counts = {profile.name: profile.multiprocessors for profile in profiles}
        for device in devices:
            if count := counts.get(re.sub(r"^[0-9]+c\.", "", device.profile)):
                self.by_uuid[device.uuid] = self.by_uuid.get(device.uuid, {}) | {"multiprocessors": str(count)}
