"""Finds the GPUs that are on the PCI bus and that the driver does not list."""

import re
from collections.abc import Set

from hami_plugin.host.system import Host

_DEVICES = "/sys/bus/pci/devices"
PROC = "/proc/driver/nvidia/gpus"


class Bus:
    """The GPUs on the PCI bus. A server has hundreds of PCI devices, so each is identified only once."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._is_gpu: dict[str, bool] = {}

    def unlisted(self, listed: Set[str]) -> tuple[str, ...]:
        """Returns the addresses of the GPUs that the driver should list and does not.

        Where the driver's addresses are not the bus's, as on a Jetson or under WSL, nothing can be concluded.
        """
        self._is_gpu = {
            address: self._is_gpu[address] if address in self._is_gpu else self._identify(address)
            for address in self._host.list(_DEVICES)
        }
        gpus = {address for address, is_gpu in self._is_gpu.items() if is_gpu}
        if gpus.isdisjoint(listed):
            return ()
        return tuple(address for address in sorted(gpus - listed) if not self._is_set_aside(address))

    def _identify(self, address: str) -> bool:
        """Tells whether a PCI device is a GPU of NVIDIA's, and no virtual function of one."""
        folder = f"{_DEVICES}/{address}"
        return (
            self._host.read(f"{folder}/vendor") == "0x10de"
            and (self._host.read(f"{folder}/class") or "").startswith("0x03")
            and not self._host.exists(f"{folder}/physfn")
        )

    def _is_set_aside(self, address: str) -> bool:
        """Tells whether the operator has given a GPU to another driver, such as vfio-pci, or has excluded it."""
        bound = re.search(r"^DRIVER=(.*)$", self._host.read(f"{_DEVICES}/{address}/uevent") or "", re.MULTILINE)
        information = self._host.read(f"{PROC}/{address}/information") or ""
        return bool((bound and bound[1] != "nvidia") or re.search(r"(Excluded|Blacklisted):\s+Yes", information))
