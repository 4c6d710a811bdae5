"""Resets one GPU with `nvidia-smi --gpu-reset`."""

import logging
from dataclasses import dataclass, replace

from hami_plugin.errors import CommandError, Refusal
from hami_plugin.host.state import StateFile
from hami_plugin.host.system import Host
from hami_plugin.text import integer
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import Gpu

log = logging.getLogger(__name__)
_PATIENCE = 4
_AMPERE = 8  # its major compute capability
_NEVER_ALLOWED = (3, 4)  # the exit statuses for an unsupported operation and for a missing permission


@dataclass(frozen=True)
class _Stored:
    """The schema of nvidia-reset.json."""

    persistence_off: tuple[str, ...] = ()  # the cards on which a reset has switched persistence mode off


def command(gpu: Gpu) -> str:
    """Returns the command that resets a card. Raises Refusal where that would destroy something."""
    if gpu.mig_enabled:
        raise Refusal("a reset would destroy the card's MIG instances")
    return f"nvidia-smi --gpu-reset -i {gpu.uuid}"


class GpuResetter:
    """Resets cards by UUID, with persistence mode off for that time, because it holds the card open."""

    def __init__(self, host: Host, driver: Driver, file: StateFile) -> None:
        self._host = host
        self._driver = driver
        self._file = file

    async def reset(self, gpu: Gpu) -> None:
        if any(link.startswith("NV") for link in gpu.links.values()) and not await self._resets_alone(gpu.uuid):
            raise Refusal("before Ampere, a card can be reset only together with its NVLink peers")
        if await self._query(gpu.uuid, "persistence_mode") == "Enabled":
            self._file.save({"persistence_off": sorted({*self._switched_off(), gpu.uuid})}, must=True)
            await self._host.output(self._driver.tool, "-pm", "0", "-i", gpu.uuid)
        answer = await self._host.run(replace(self._driver.tool, patience=_PATIENCE), "--gpu-reset", "-i", gpu.uuid)
        if answer.status != 0:
            failure = Refusal if answer.status in _NEVER_ALLOWED else CommandError
            raise failure(f"`{command(gpu)}` failed: {answer.describe()}")

    async def restore_persistence(self, uuid: str) -> bool:
        """Switches persistence mode on again if a reset has switched it off, and returns whether all is as it was."""
        if uuid in self._switched_off():
            try:
                await self._host.output(self._driver.tool, "-pm", "1", "-i", uuid)
            except CommandError as error:
                log.info("persistence mode is switched on again later: %s", error)
                return False
            self._file.save({"persistence_off": sorted(self._switched_off() - {uuid})})
        return True

    def _switched_off(self) -> set[str]:
        return set(self._file.load_as(_Stored, _Stored()).persistence_off)

    async def _resets_alone(self, uuid: str) -> bool:
        """Tells whether a card is an Ampere or later. One that does not say is taken to be older."""
        capability = await self._query(uuid, "compute_cap")
        return (integer(capability.partition(".")[0]) or 0) >= _AMPERE

    async def _query(self, uuid: str, field: str) -> str:
        answer = await self._host.run(self._driver.tool, f"--query-gpu={field}", "--format=csv,noheader", "-i", uuid)
        return answer.stdout.strip()
