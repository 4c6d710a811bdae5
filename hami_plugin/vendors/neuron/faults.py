"""What the driver's health files and its lines in the kernel log say of each device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hami_plugin import clock
from hami_plugin.host.kernel_log import Cursor, KernelLog
from hami_plugin.host.system import Host
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.text import excerpt, integer
from hami_plugin.vendors.neuron.neuron_ls import SYSFS

_REPLACE = "stop and start the instance to move it to other hardware"
_RELOAD = "reload the driver or reboot, which repairs the memory"
_REBOOT = f"reboot, and if that fails {_REPLACE}"
_COUNTERS = {
    "mem_ecc_uncorrected": (Remedy.SERVICE, _REPLACE),
    "sram_ecc_uncorrected": (Remedy.SERVICE, _REPLACE),
    "mem_ecc_repairable_uncorrected": (Remedy.REBOOT, _RELOAD),
}
_HEALTH_FOLDERS = ("health_status", "stats/hardware/health_status")
EVERY_DEVICE = "all"
_DRIVER_STARTED = "Neuron Driver Started"
_SILENT_SECONDS = 60


def health_folders(host: Host, index: int) -> list[str]:
    """Returns a device's health folders in sysfs. Drivers differ in which they have, and old ones have none."""
    return [path for folder in _HEALTH_FOLDERS if host.exists(path := f"{SYSFS}/neuron{index}/{folder}")]


def _health_file(host: Host, folders: Sequence[str], name: str) -> str | None:
    return next(filter(None, (host.read(f"{folder}/{name}") for folder in folders)), None)


def in_sysfs(host: Host, index: int, folders: Sequence[str]) -> Fault | None:
    """Returns the fault that a device's ECC counters or health files show, with its remedy."""
    counter_folders = f"{SYSFS}/neuron{index}/stats/hardware", *(f"{folder}/ecc_counters" for folder in folders)
    for counter, (remedy, advice) in _COUNTERS.items():
        if any(integer(host.read(f"{folder}/{counter}")) for folder in counter_folders):
            return Fault(f"its {counter} counter is above zero; {advice}", remedy)
    if components := _health_file(host, folders, "unhealthy_components"):
        return Fault(f"the driver lists the unhealthy components {excerpt(components)}; {_REBOOT}", Remedy.REBOOT)
    return None


class Heartbeats:
    """Watches the firmware's counter. One that never moved is no fault, since older devices have none."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._last: dict[int, str | None] = {}
        self._moved_at: dict[int, float] = {}
        self._still: dict[int, int] = {}  # reads in a row; one alone may have met the 8-bit counter's next round

    def fault(self, index: int, folders: Sequence[str]) -> Fault | None:
        beat = _health_file(self._host, folders, "healthcheck_heartbeat")
        moved = beat != self._last.get(index, beat)
        self._last[index] = beat
        self._still[index] = 0 if moved or beat is None else self._still.get(index, 0) + 1
        if moved:
            self._moved_at[index] = clock.now()
        if self._still[index] >= 3 and clock.now() - self._moved_at.get(index, clock.now()) > _SILENT_SECONDS:
            return Fault(f"its firmware's heartbeat has stopped; {_REBOOT}", Remedy.REBOOT)
        return None


@dataclass(frozen=True)
class ErrorMemory(Cursor):
    """The stored cursor, with the errors that were found up to it."""

    held: dict[str, str] = field(default_factory=dict)


class ErrorLog:
    """The hardware errors since the driver was loaded, by device index."""

    def __init__(self, host: Host, remembered: ErrorMemory) -> None:
        self.log = KernelLog(host, b"NEURON_HW_ERR=", _DRIVER_STARTED.encode(), stored=remembered)
        self.held = dict(remembered.held) if self.log.same_boot else {}

    def facts(self) -> dict[str, Any]:
        return self.log.cursor() | {"held": self.held}

    def fault(self, index: int, device_id: str) -> Fault | None:
        """Returns a device's logged fault. A line that names no device does not prove that this one is at fault."""
        named = self.held.get(str(index))
        if not (kind := named or self.held.get(EVERY_DEVICE)):
            return None
        advice = f"reboot or replace the instance, or run `hami-plugin clear-fault {device_id}`"
        remedy = Remedy.SERVICE if "UNCORRECTABLE" in kind and "REPAIRABLE" not in kind else Remedy.REBOOT
        return Fault(f"the kernel logged NEURON_HW_ERR={kind}; {advice}", remedy, from_device=bool(named))

    def read(self) -> None:
        """Takes in the log's new errors. A line that names no device counts for all of them."""
        for message, is_new in self.log.read():
            if not is_new:
                continue
            if _DRIVER_STARTED in message:
                self.held.clear()
            elif kind := re.search(r"NEURON_HW_ERR=(\w{1,60})", message, re.ASCII):
                named = re.findall(r"\bnd-id=([0-9]{1,3})\b", message)
                self.held = dict.fromkeys(named or [EVERY_DEVICE], kind[1]) | self.held
