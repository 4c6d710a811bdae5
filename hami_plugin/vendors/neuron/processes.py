"""Reads the processes on each device from the JSON of `neuron-ls`, which gives their PIDs and no figures."""

from hami_plugin.model.processes import DeviceProcess
from hami_plugin.text import integer
from hami_plugin.vendors.neuron import neuron_ls


def parse(text: str) -> dict[int, list[DeviceProcess]]:
    """Returns the processes by device index. A device whose list is missing or malformed is left out."""
    found = {}
    for item in neuron_ls.device_items(text)[0]:
        index = integer(str(item.get("neuron_device")))
        entries = item.get("neuron_processes") or []  # an idle device can have null
        if index is None or "neuron_processes" not in item or not isinstance(entries, list):
            continue
        pids = [pid for entry in entries if isinstance(entry, dict) and (pid := integer(str(entry.get("pid"))))]
        if len(pids) == len(entries):
            found[index] = [DeviceProcess(pid) for pid in pids]
    return found
