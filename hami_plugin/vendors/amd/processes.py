"""Lists the processes on each GPU from KFD's folder in sysfs."""

from collections.abc import Iterable, Sequence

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


def with_activity(on_card: Sequence[DeviceProcess], busy_percent: int | None) -> list[DeviceProcess]:
    """Adds how busy each of a card's processes is, where the card's own figure tells.

    The driver counts no time by process, so that is known only for a card that is idle or that has one process.
    """
    is_known = busy_percent == 0 or len(on_card) == 1
    return [process._replace(busy_percent=busy_percent if is_known else None) for process in on_card]
