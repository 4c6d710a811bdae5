"""Simulated Neuron machines: `neuron-ls`, the driver's files and the profiles."""

import json
from collections.abc import Callable, Sequence

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import Simulator, State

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
            "neuron_processes": [
                {"pid": process["pid"], "command": process.get("name", "python"), "neuron_runtime_version": "2.34.10"}
                for process in device.get("processes", ())
            ],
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


def _machine(kind: str, count: int, cores: int, gib: int, peers: Callable[[int], list[int]], logical: int = 0) -> State:
    devices = [
        {
            "index": i,
            "cores": cores,
            "memory": gib << 30,
            "bus": f"0000:{0x41 + i:02x}:1e.0",
            "numa": 2 * i // count,
            "peers": [peer for peer in peers(i) if 0 <= peer < count],
            "fault": None,
        }
        for i in range(count)
    ]
    return {"devices": devices, "kind": kind, "logical": logical, "new_cli": bool(logical)}


def _chain(i: int) -> list[int]:
    return [i - 1, i + 1]


def _torus(i: int) -> list[int]:
    row = i - i % 4
    return [(i - 4) % 16, row + (i - 1) % 4, (i + 4) % 16, row + (i + 1) % 4]


_PROFILES = {
    "inf1.6xlarge": lambda: _machine("Inf1", 4, 4, 8, _chain),
    "inf2.24xlarge": lambda: _machine("Inf2", 6, 2, 32, _chain),
    "trn1.32xlarge": lambda: _machine("Trn1", 16, 2, 32, _torus),
    "trn2.48xlarge": lambda: _machine("Trn2", 16, 4, 96, _torus, logical=2),
}
SIMULATOR = Simulator(
    profiles=_PROFILES,
    usual_profile="inf2.24xlarge",
    programs={"neuron-ls": run},
    files=files,
    faults=("ecc", "repairable", "unreachable", "lost"),
    logged_faults=LOGGED_FAULTS,
    log_line=log_line,
)
