"""What the driver's health files and its lines in the kernel log say of each device."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from hami_plugin.host import Host
from hami_plugin.text import excerpt, integer
from hami_plugin.vendors.kernel_log import KernelLog
from hami_plugin.vendors.neuron.neuron_ls import SYSFS

_REPLACE = "stop and start the instance to move it to other hardware"
_RELOAD = "reload the driver or reboot, which repairs the memory"
_COUNTERS = {
    "mem_ecc_uncorrected": _REPLACE,
    "sram_ecc_uncorrected": _REPLACE,
    "mem_ecc_repairable_uncorrected": _RELOAD,
}
_COUNTER_FOLDERS = ("health_status/ecc_counters", "stats/hardware")
_DRIVER_STARTED = "Neuron Driver Started"


def in_sysfs(host: Host, index: int) -> str | None:
    device = f"{SYSFS}/neuron{index}"
    for counter, remedy in _COUNTERS.items():
        if any(integer(host.read(f"{device}/{folder}/{counter}")) for folder in _COUNTER_FOLDERS):
            return f"its {counter} counter is above zero; {remedy}"
    if components := host.read(f"{device}/health_status/unhealthy_components"):
        return f"the driver lists the unhealthy components {excerpt(components)}; reboot, and if that fails {_REPLACE}"
    return None


@dataclass(frozen=True)
class ErrorMemory:
    """How far the log of one boot was read, and what it held."""

    boot: str | None = None
    sequence: int = -1
    held: dict[str, str] = field(default_factory=dict)


class ErrorLog:
    """The hardware errors since the driver was loaded, by device index."""

    def __init__(self, host: Host, remembered: ErrorMemory) -> None:
        self.log = KernelLog(host, b"NEURON_HW_ERR=", _DRIVER_STARTED.encode())
        self._boot = host.boot_id()
        remembered = remembered if remembered.boot == self._boot else ErrorMemory()
        self._sequence = remembered.sequence
        self.held = dict(remembered.held)

    def facts(self) -> dict[str, Any]:
        return {"boot": self._boot, "sequence": self._sequence, "held": self.held}

    def read(self, indexes: Collection[int]) -> bool:
        """Whether there was a new line. One that names no device counts for all."""
        records = [record for record in self.log.read() if record.sequence > self._sequence]
        for self._sequence, message in records:
            if _DRIVER_STARTED in message:
                self.held.clear()
            elif kind := re.search(r"NEURON_HW_ERR=(\w{1,60})", message, re.ASCII):
                named = re.findall(r"\bnd-id=([0-9]{1,3})\b", message)
                self.held = dict.fromkeys(named or map(str, indexes), kind[1]) | self.held
        return bool(records)
