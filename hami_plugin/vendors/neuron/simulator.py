"""A simulated `neuron-ls`, and the driver's files."""

import json
from collections.abc import Sequence

from hami_plugin.host.processes import Answer
from hami_plugin.simulation.profiles import State

FAULTS = ("ecc", "repairable", "unreachable", "lost")
LOGGED_FAULTS = ("SRAM_UNCORRECTABLE_ERROR", "NC_UNCORRECTABLE_ERROR", "HBM_UNCORRECTABLE_ERROR", "DMA_ERROR")


def run(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    if list(arguments) != (["--output-format", "json"] if state["new_cli"] else ["--json-output"]):
        return Answer(1, "", f"unknown flag `{' '.join(arguments[:1])}'\n")
    devices = [
        {
            "neuron_device": device["index"],
            "bdf": device["bus"],
            "numa_node": str(device["numa"]),
            "connected_to": device["peers"] or None,
            "nc_count": device["cores"],
            "memory_size": device["memory"],
            "neuroncore_ids": [device["index"] * device["cores"] + core for core in range(device["cores"])],
            **({"logical_neuroncore_config": state["logical"]} if state["logical"] else {}),
        }
        for device in state["devices"]
        if device["fault"] != "lost"
    ]
    if not devices:
        return Answer(1, "", 'level=fatal error="failed to discover Neuron devices"\n')
    return Answer(0, json.dumps({"instance_info": {}, "devices": devices} if state["new_cli"] else devices))


def files(state: State) -> dict[str, str]:
    tree = {"sys/module/neuron/version": "2.31.1.0" if state["new_cli"] else "2.20.28.0"}
    for device in state["devices"]:
        bus = f"sys/bus/pci/devices/{device['bus']}"
        folder = f"sys/devices/virtual/neuron_device/neuron{device['index']}"
        tree |= {f"{bus}/vendor": "0x1d0f", f"{bus}/device": "0x7264", f"{bus}/numa_node": str(device["numa"])}
        if device["fault"] == "lost":
            continue
        tree[f"dev/neuron{device['index']}"] = ""
        tree[f"{folder}/core_count"] = str(device["cores"] * (state["logical"] or 1))
        for core in range(device["cores"] * (state["logical"] or 1)):
            used = device.get("used", {}).get(str(core), 0)
            tree[f"{folder}/neuron_core{core}/stats/memory_usage/device_mem/total"] = str(used)
        newer = state["new_cli"]  # driver 2.31 moved the links and the counters
        tree[f"{folder}/{'info/' if newer else ''}connected_devices"] = ", ".join(map(str, device["peers"]))
        tree[f"{folder}/info/architecture/instance_type"] = state["kind"]
        if state["kind"] != "Inf1":
            counters = f"{folder}/{'health_status/ecc_counters' if newer else 'stats/hardware'}"
            tree[f"{counters}/mem_ecc_uncorrected"] = str(int(device["fault"] == "ecc"))
            tree[f"{counters}/mem_ecc_repairable_uncorrected"] = str(int(device["fault"] == "repairable"))
            unhealthy = "device_unreachable" if device["fault"] == "unreachable" else ""
            tree[f"{folder}/health_status/unhealthy_components"] = unhealthy
    return tree


def log_line(device: State, fault: str) -> str | None:
    where = f"instance-id=i-0 hostname=simulated nd-id={device['index']} nc-id=0"
    return f"NEURON_HW_ERR={fault} {where} action=TERMINATE_INSTANCE" if fault in LOGGED_FAULTS else None
