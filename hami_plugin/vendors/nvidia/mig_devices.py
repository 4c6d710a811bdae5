"""MIG instances as the runtime names them, followed as they come and go."""

from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.host.system import Host
from hami_plugin.model.allocation import Allocation, Use
from hami_plugin.vendors.nvidia import nvidia_smi
from hami_plugin.vendors.nvidia.driver import Driver


class MigDevice(NamedTuple):
    """An instance that a container can use."""

    uuid: str
    gpu: str
    position: int
    profile: str
    gpu_instance: int
    compute_instance: int
    memory_mib: int


class MigDevices:
    """Keeps the last complete list of the node's MIG instances."""

    def __init__(self, host: Host, driver: Driver, remembered: Sequence[MigDevice]) -> None:
        self._host = host
        self._driver = driver
        self.known = list(remembered)
        self._listing: object = None

    def uses(self, allocations: Sequence[Allocation]) -> list[Use]:
        """Says which instance each share is. What a container uses of one is not measured."""
        found = []
        for allocation in allocations:
            given = [device for device in self.known if device.uuid.encode() in allocation.response]
            for position, share in enumerate(allocation.shares):
                if device := next((mig for mig in given if share.device in (mig.gpu, mig.uuid)), None):
                    given.remove(device)
                    partition = {"mig_uuid": device.uuid, "profile": device.profile}
                    partition["gpu_instance_id"] = str(device.gpu_instance)
                    partition["compute_instance_id"] = str(device.compute_instance)
                    found.append(Use(allocation, position, partition=partition))
        return found

    async def refresh(self, force: bool = False) -> list[MigDevice]:
        """Lists the instances again; those of an unlisted card stay known. The slow XML is read only on a change."""
        listing = nvidia_smi.parse_list((await self._host.run(self._driver.tool, "-L")).stdout)
        if listing == self._listing and not force:
            return self.known
        listed = {gpu.uuid for gpu in listing}
        found = [device for device in self.known if device.gpu not in listed]
        if split := [gpu for gpu in listing if gpu.mig_devices]:
            text = await self._host.output(self._driver.tool, "-q", "-x", "-i", ",".join(gpu.uuid for gpu in split))
            details = nvidia_smi.parse_details(text)
            for gpu in split:
                for position, profile, uuid in gpu.mig_devices:
                    detail = details[gpu.uuid].mig_devices.get(position) if gpu.uuid in details else None
                    if detail is None or detail.gpu_instance is None or detail.compute_instance is None:
                        raise ParseError(f"the MIG instances of {gpu.uuid} changed while they were being read")
                    ids = detail.gpu_instance, detail.compute_instance
                    found.append(MigDevice(uuid, gpu.uuid, position, profile, *ids, detail.memory_mib or 0))
        self.known = found
        self._listing = listing
        return found
