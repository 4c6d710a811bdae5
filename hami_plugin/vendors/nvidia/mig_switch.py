"""Switches a card's MIG mode on and off. That resets the card, so nothing at all may be using it."""

from dataclasses import dataclass

from hami_plugin.config import options
from hami_plugin.model.allocation import PodSnapshot
from hami_plugin.vendors.api import Context, Notice, PodLister
from hami_plugin.vendors.nvidia.driver import Driver
from hami_plugin.vendors.nvidia.gpus import Gpu


@dataclass(frozen=True)
class _Stored:
    """The schema of nvidia-mig-mode.json."""

    switched_on: frozenset[str] = frozenset()


class MigSwitch:
    """Switches MIG mode, and remembers the cards on which it has switched it on, since only those are switched off."""

    def __init__(self, vendor: str, context: Context, driver: Driver) -> None:
        self._vendor = vendor
        self._host = context.host
        self._report = context.report
        self._driver = driver
        self._file = context.state.file("nvidia-mig-mode")
        self._may_switch = context.flags[options.PARTITION_CLEANUP] != "off"
        self._requested: dict[str, bool] = {}  # the last state that each card was asked for in this run

    @property
    def switched_on(self) -> frozenset[str]:
        return self._file.load_as(_Stored, _Stored()).switched_on

    def forget(self, uuid: str) -> None:
        """Notes that a card has MIG off again, so that it is left alone if somebody else switches it on."""
        self._file.save({"switched_on": sorted(self.switched_on - {uuid})})

    async def switch(self, gpu: Gpu, on: bool, pods: PodLister) -> list[str]:
        """Switches MIG on or off, or returns why it does not."""
        state = "on" if on else "off"
        arguments = "-i", gpu.uuid, "-mig", str(int(on))
        by_hand = f"run `nvidia-smi {' '.join(arguments)}`"
        if not self._may_switch:
            return [f"MIG is not switched {state}, because --partition-cleanup off forbids a change; {by_hand}"]
        if not self._host.sees_all_processes():
            return [
                f"MIG is not switched {state}, because the driver hides the card's processes from this PID namespace; "
                f"run the daemon with hostPID, or {by_hand}"
            ]
        if await self._may_be_in_use(gpu, pods):
            return [f"MIG is not switched {state} while a pod or a process may be using the card"]
        if self._requested.get(gpu.uuid) == on:
            return [f"MIG was switched {state} but is still pending; reset the card or reboot"]
        await self._host.output(self._driver.tool, *arguments)
        self._requested[gpu.uuid] = on
        self._file.save({"switched_on": sorted(self.switched_on | {gpu.uuid})})
        if on:
            self._report(Notice(self._vendor, "MigModeEnabled", f"switched on MIG for {gpu.uuid}"))
        else:
            self._report(Notice(self._vendor, "MigModeDisabled", f"switched off MIG for {gpu.uuid}"))
        return []

    async def _may_be_in_use(self, gpu: Gpu, pods: PodLister) -> bool:
        def is_held(snapshot: PodSnapshot | None) -> bool:
            return snapshot is None or any(
                not allocation.shares or any(share.device == gpu.uuid for share in allocation.shares)
                for allocation in snapshot.allocations
                if allocation.vendor == self._vendor
            )

        query = ("-i", gpu.uuid, "--query-compute-apps=pid", "--format=csv,noheader")
        return (
            is_held(pods.cached())
            or bool((await self._host.output(self._driver.tool, *query)).strip())
            or is_held(await pods.fresh())
        )
