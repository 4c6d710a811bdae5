"""Lists the processes on each GPU from KFD's folder in sysfs."""

from collections.abc import Iterable

from hami_plugin.host.system import Host
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.text import integer
from hami_plugin.vendors.amd import kfd

FOLDER = f"{kfd.ROOT}/proc"


def read(host: Host, kfd_ids: Iterable[int]) -> dict[int, list[DeviceProcess]]:
    """Returns the processes by the KFD id of their GPU.

    A process has a file for every GPU that it may open, so it counts only where it holds memory.
    """
    found: dict[int, list[DeviceProcess]] = {kfd_id: [] for kfd_id in kfd_ids}
    for pid in kfd.numbered(host.list(FOLDER)):
        names = (name.removeprefix("vram_") for name in host.list(f"{FOLDER}/{pid}") if name.startswith("vram_"))
        for kfd_id in found.keys() & kfd.numbered(names):
            if memory := integer(host.read(f"{FOLDER}/{pid}/vram_{kfd_id}")):
                found[kfd_id].append(DeviceProcess(pid, memory))
    return found
