"""The machines that can be simulated. Each is plain JSON, so it can be stored and edited."""

import hashlib
from collections.abc import Callable
from typing import Any

from hami_plugin.errors import ConfigError
from hami_plugin.text import excerpt

State = dict[str, Any]
Links = Callable[[int, int], str]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def uuid_of(*parts: object) -> str:
    raw = digest(*parts)
    return f"{raw[:8]}-{raw[8:12]}-{raw[12:16]}-{raw[16:20]}-{raw[20:32]}"


def _matrix(count: int, link: Links) -> list[list[str]]:
    return [["X" if a == b else link(min(a, b), max(a, b)) for b in range(count)] for a in range(count)]


def _ascend(name: str, count: int, memory: int, link: Links, cards: list[int] | None = None) -> State:
    cards = cards or list(range(count))
    chips: list[State] = [
        {
            "card": card,
            "chip": cards[:i].count(card),
            "logic": i,
            "physical": i,
            "name": name,
            "memory": memory,
            "bus": f"0000:{0x11 + i:02X}:00.0",
            "numa": 2 * i // count,
            "die": " ".join(digest(name, i).upper()[part * 8 : part * 8 + 8] for part in range(5)),
            "fault": None,
            "shared": False,
            "vnpus": [],
        }
        for i, card in enumerate(cards)
    ]
    return {"ascend": {"devices": chips, "links": _matrix(count, link)}}


def _neuron(kind: str, count: int, cores: int, gib: int, peers: Callable[[int], list[int]], logical: int = 0) -> State:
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
    return {"neuron": {"devices": devices, "kind": kind, "logical": logical, "new_cli": bool(logical)}}


def _nvidia(name: str, count: int, memory: int | None, link: Links, driver: int = 570, minors: str = "") -> State:
    gpus: list[State] = [
        {
            "uuid": f"GPU-{uuid_of(name, i)}",
            "name": name,
            "memory": memory,
            "bus": f"00000000:{0x81 + i:02X}:00.0",
            "numa": 2 * i // count,
            "minor": int(minors[i]) if minors else i,
            "fault": None,
            "mig": False if "A100" in name or "H200" in name else None,
            "instances": [],
            "processes": [],
        }
        for i in range(count)
    ]
    return {"nvidia": {"devices": gpus, "links": _matrix(count, link), "driver": driver}}


def _chain(i: int) -> list[int]:
    return [i - 1, i + 1]


def _torus(i: int) -> list[int]:
    row = i - i % 4
    return [(i - 4) % 16, row + (i - 1) % 4, (i + 4) % 16, row + (i + 1) % 4]


def _two_sockets(a: int, b: int) -> str:
    return "PIX" if a // 2 == b // 2 else "PHB" if a // 4 == b // 4 else "SYS"


def _cube_mesh(a: int, b: int) -> str:
    """Two fully linked quads, joined corner to corner; some edges have two NVLinks."""
    if a // 4 == b // 4:
        return "NV2" if (a % 4, b % 4) in ((0, 3), (1, 2), (2, 3)) else "NV1"
    return "SYS" if b - a != 4 else "NV2" if a < 2 else "NV1"


def _box16(a: int, b: int) -> str:
    return "HCCS" if a // 8 == b // 8 else "PIX" if b - a == 8 else "PHB" if a % 8 // 4 == b % 8 // 4 else "SYS"


_PAIRED = [i // 2 for i in range(16)]
PROFILES: dict[str, Callable[[], State]] = {
    "910a": lambda: _ascend("910A", 8, 32768, lambda a, b: "HCCS" if a // 4 == b // 4 else "SYS"),
    "910b2": lambda: _ascend("910B2", 8, 65536, lambda a, b: "HCCS"),
    "910b3": lambda: _ascend("910B3", 8, 65536, lambda a, b: "HCCS"),
    "910b4": lambda: _ascend("910B4", 8, 32768, lambda a, b: "HCCS"),
    "950pr": lambda: _ascend("Ascend950PR", 2, 131072, lambda a, b: "UB"),
    "910b-box16": lambda: _ascend("910B2", 16, 65536, _box16),
    "910c": lambda: _ascend("Ascend910", 16, 65536, lambda a, b: "SIO" if a // 2 == b // 2 else "HCCS_SW", _PAIRED),
    "310p3": lambda: _ascend("310P3", 1, 21525, lambda a, b: "PHB", [7]),
    "310p3-duo": lambda: _ascend("310P3", 4, 44280, lambda a, b: "PHB", [2, 2, 5, 5]),
    "inf1.6xlarge": lambda: _neuron("Inf1", 4, 4, 8, _chain),
    "inf2.24xlarge": lambda: _neuron("Inf2", 6, 2, 32, _chain),
    "trn1.32xlarge": lambda: _neuron("Trn1", 16, 2, 32, _torus),
    "trn2.48xlarge": lambda: _neuron("Trn2", 16, 4, 96, _torus, logical=2),
    "t4": lambda: _nvidia("Tesla T4", 1, 15360, _two_sockets, driver=470),
    "a100": lambda: _nvidia("NVIDIA A100-SXM4-40GB", 8, 40960, lambda a, b: "NV12", 535, "23016745"),
    "a100-80gb": lambda: _nvidia("NVIDIA A100-SXM4-80GB", 8, 81920, lambda a, b: "NV12"),
    "a100-single": lambda: _nvidia("NVIDIA A100-PCIE-40GB", 1, 40960, _two_sockets),
    "h200": lambda: _nvidia("NVIDIA H200", 8, 143771, lambda a, b: "NV18"),
    "dgx1": lambda: _nvidia("Tesla V100-SXM2-16GB", 8, 16384, _cube_mesh, driver=535),
    "pcie": lambda: _nvidia("NVIDIA A10", 8, 23028, _two_sockets),
    "pcie-interleaved": lambda: _nvidia("NVIDIA A10", 8, 23028, _two_sockets, minors="04261537"),
    "gb10": lambda: _nvidia("NVIDIA GB10", 1, None, _two_sockets, driver=580),
    "mixed": lambda: build("910b3+inf2.24xlarge+a100"),
}


def build(names: str) -> State:
    state: State = {}
    for name in names.lower().split("+"):
        if name not in PROFILES:
            raise ConfigError(f"there is no simulated profile {excerpt(name)}; choose from {', '.join(PROFILES)}")
        if state.keys() & (part := PROFILES[name]()).keys():
            raise ConfigError(f"{excerpt(names)} has two profiles of one vendor; keep one")
        state |= part
    return state
