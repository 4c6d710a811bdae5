"""Simulated AMD machines: the driver's files, `amd-smi` and the profiles."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import Simulator, State, digest

_KFD = "sys/class/kfd/kfd"
_PARTITIONS = {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8}
_CPU_NODES = 2
_LOG_LINES = {"reset_failed": "GPU reset end with ret = -62", "reset_succeeded": "GPU reset(1) succeeded!"}


class _Model(NamedTuple):
    """One kind of card."""

    name: str
    device_id: int
    gfx_version: int
    compute_units: int
    memory_mib: int
    is_instinct: bool = True  # only those have a serial number, a product name and error counters


_MI210 = _Model("AMD Instinct MI210", 0x740F, 90010, 104, 65520)
_MI300X = _Model("AMD Instinct MI300X", 0x74A1, 90402, 304, 196592)
_RX6600 = _Model("Navi 23 [Radeon RX 6600/6600 XT", 0x73FF, 100302, 28, 8176, is_instinct=False)
_STRIX_HALO = _Model("Strix Halo [Radeon 8060S Graphics]", 0x1586, 110501, 40, 32768, is_instinct=False)
_RYZEN = _Model("Raphael", 0x164E, 100306, 2, 512, is_instinct=False)


class _Gpu(NamedTuple):
    """One node of the topology."""

    card: State
    partition: int
    parts: int  # how many partitions the card has
    node: int
    minor: int  # of its card node; the render node's is 127 higher

    @property
    def kfd_id(self) -> int:
        return 1000 + int(digest(self.card["bus"], self.partition)[:4], 16)

    @property
    def processes(self) -> list[State]:
        return [entry for entry in self.card.get("processes", ()) if entry.get("partition", 0) == self.partition]

    @property
    def used_mib(self) -> int:
        return sum(int(process["mib"]) for process in self.processes)


def _gpus(state: State) -> Iterator[_Gpu]:
    """Yields the GPUs that the driver lists. A card that can be partitioned has the minors of eight in any mode."""
    node = _CPU_NODES
    minor = 1  # the server's own display adapter has card0
    for card in (card for card in state["devices"] if card["fault"] != "lost"):
        count = _PARTITIONS.get(card["mode"], 1)
        for partition in range(count):
            yield _Gpu(card, partition, count, node + partition, minor + partition)
        node += count
        minor += 8 if card["mode"] else 1


def _properties(**values: int) -> str:
    return "\n".join(f"{name} {value}" for name, value in values.items())


def _node_files(state: State, gpu: _Gpu, gpus: Sequence[_Gpu]) -> dict[str, str]:
    card = gpu.card
    simd_per_cu = 4 if card["gfx_version"] < 100000 else 2
    own_id = gpu.parts > 1 and state["rocm"] >= 7
    files = {
        "gpu_id": str(gpu.kfd_id),
        "name": "ip discovery",
        "properties": _properties(
            cpu_cores_count=0,
            simd_count=card["compute_units"] // gpu.parts * simd_per_cu,
            simd_per_cu=simd_per_cu,
            gfx_target_version=card["gfx_version"],
            vendor_id=0x1002,
            device_id=card["device_id"],
            location_id=int(card["bus"][5:7], 16) << 8 | gpu.partition,
            domain=0,
            drm_render_minor=gpu.minor + 127,
            hive_id=card["hive"],
            local_mem_size=0,
            unique_id=int(digest(card["serial"], gpu.partition)[:16], 16) if own_id else card["serial"],
        ),
        "mem_banks/0/properties": _properties(heap_type=1, size_in_bytes=(card["memory_mib"] // gpu.parts) << 20),
        "io_links/0/properties": _properties(type=2, node_from=gpu.node, node_to=card["numa"], weight=20),
    }
    peers = [peer for peer in gpus if peer.node != gpu.node and card["hive"] and peer.card["hive"] == card["hive"]]
    for number, peer in enumerate(peers, 1):
        weight = 13 if peer.card is card else 15
        files[f"io_links/{number}/properties"] = _properties(
            type=11, node_from=gpu.node, node_to=peer.node, weight=weight
        )
    return {f"{_KFD}/topology/nodes/{gpu.node}/{name}": text for name, text in files.items()}


def _pci_files(card: State) -> dict[str, str]:
    files = {
        "vendor": "0x1002",
        "device": f"0x{card['device_id']:04x}",
        "numa_node": str(card["numa"]),
        "mem_info_vram_total": str(card["memory_mib"] << 20),
        "mem_info_vram_used": str(sum(process["mib"] for process in card.get("processes", ())) << 20),
        "gpu_busy_percent": str(card.get("busy", 0)),
    }
    if card["is_instinct"]:
        files |= {"unique_id": f"{card['serial']:016x}", "product_name": card["name"]}
        counts = {"umc": f"ue: {int(card['fault'] == 'ecc')}\nce: 3\nde: 0", "gfx": "ue: 0\nce: 0"}
        for block, text in counts.items():
            files[f"ras/{block}_err_count"] = "Query currently inaccessible" if card["fault"] == "resetting" else text
    if card["mode"]:
        files["current_compute_partition"] = card["mode"]
        files["current_memory_partition"] = "NPS4" if card["mode"] == "CPX" else "NPS1"
    return {f"sys/bus/pci/devices/{card['bus']}/{name}": text for name, text in files.items()}


def files(state: State) -> dict[str, str]:
    tree = {"sys/module/amdgpu/version": "6.14.14", "dev/kfd": "", f"{_KFD}/proc/.folder": ""}
    for node in range(_CPU_NODES):
        tree[f"{_KFD}/topology/nodes/{node}/properties"] = _properties(cpu_cores_count=64, simd_count=0)
    gpus = list(_gpus(state))
    for gpu in gpus:
        tree |= _node_files(state, gpu, gpus)
        folder = f"sys/devices/platform/amdgpu_xcp_{gpu.minor - gpu.minor // 8 - 2}"
        if not gpu.partition:
            folder = f"sys/bus/pci/devices/{gpu.card['bus']}"
            tree |= _pci_files(gpu.card)
        for name in (f"card{gpu.minor}", f"renderD{gpu.minor + 127}"):
            tree |= {f"{folder}/drm/{name}/dev": "", f"dev/dri/{name}": ""}
        for process in gpu.processes:
            tree[f"{_KFD}/proc/{process['pid']}/vram_{gpu.kfd_id}"] = str(process["mib"] << 20)
    return tree


def _section(command: str, gpu: _Gpu) -> State | None:
    """Returns what one of amd-smi's commands prints for a GPU."""
    card = gpu.card
    bdf = f"{card['bus'][:-1]}{gpu.partition}"
    ecc = {"total_uncorrectable_count": int(card["fault"] == "ecc")} if card["is_instinct"] else "N/A"
    processes: list[State | str] = [
        {"pid": entry["pid"], "mem_usage": {"value": entry["mib"] << 20, "unit": "B"}} for entry in gpu.processes
    ]
    sections: dict[str, State] = {
        "list": {"bdf": bdf, "kfd_id": gpu.kfd_id, "node_id": gpu.node, "partition_id": gpu.partition},
        "static": {
            "asic": {"market_name": card["name"], "num_compute_units": card["compute_units"] // gpu.parts},
            "bus": {"bdf": bdf},
            "vram": {"size": {"value": card["memory_mib"] // gpu.parts, "unit": "MB"}},
        },
        "metric": {
            "usage": "N/A" if gpu.partition else {"gfx_activity": {"value": card.get("busy", 0), "unit": "%"}},
            "ecc": "N/A" if gpu.partition else ecc,
            "mem_usage": {"used_vram": {"value": gpu.used_mib, "unit": "MB"}},
        },
        "process": {
            "process_list": [{"process_info": info} for info in processes or ["No running processes detected"]]
        },
    }
    return sections.get(command)


def run(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    command = "".join(arguments[:1])
    sections = [_section(command, gpu) for gpu in _gpus(state)]
    if not sections or None in sections or "--json" not in arguments:
        return Answer(1, "", "amd-smi found no GPU, or does not know this command\n")
    items = [{"gpu": number, **(section or {})} for number, section in enumerate(sections)]
    is_wrapped = state["rocm"] >= 7 and command in ("static", "metric")
    return Answer(0, json.dumps({"gpu_data": items} if is_wrapped else items))


def log_line(card: State, fault: str) -> str | None:
    return f"amdgpu {card['bus']}: amdgpu: {_LOG_LINES[fault]}" if fault in _LOG_LINES else None


def _machine(model: _Model, modes: Sequence[str], hive_size: int = 0, rocm: int = 7) -> State:
    """Builds a machine with one card for each mode. A card that cannot be partitioned has the empty mode."""
    devices = [
        {
            **model._asdict(),
            "bus": f"0000:{0xC1 + 4 * i:02x}:00.0",
            "serial": int(digest(model.name, i)[:16], 16) if model.is_instinct else 0,
            "mode": mode,
            "numa": 2 * i // len(modes),
            "hive": 0x5EED + i // hive_size if hive_size else 0,
            "fault": None,
        }
        for i, mode in enumerate(modes)
    ]
    return {"devices": devices, "rocm": rocm}


SIMULATOR = Simulator(
    profiles={
        "mi210": lambda: _machine(_MI210, [""] * 8, hive_size=4, rocm=6),
        "mi300x": lambda: _machine(_MI300X, ["SPX"] * 8, hive_size=8),
        "mi300x-cpx": lambda: _machine(_MI300X, ["CPX"] * 2, hive_size=2),
        "mi300x-mixed": lambda: _machine(_MI300X, ["SPX", "SPX", "CPX"], hive_size=3, rocm=6),
        "rx6600": lambda: _machine(_RX6600, [""] * 2, rocm=6),
        "strix-halo": lambda: _machine(_STRIX_HALO, [""], rocm=6),
        "ryzen-display": lambda: _machine(_RYZEN, [""], rocm=6),
    },
    usual_profile="",  # `mixed+mi300x` has all four vendors
    programs={"amd-smi": run},
    files=files,
    faults=("ecc", "resetting", "lost"),
    libraries=("libamvgpu.so",),
    logged_faults=tuple(_LOG_LINES),
    log_line=log_line,
)
