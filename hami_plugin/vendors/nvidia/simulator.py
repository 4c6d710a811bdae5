"""Simulated NVIDIA machines: `nvidia-smi`, the container toolkit, the driver's files and the profiles."""

import json
import re
from collections.abc import Sequence

from hami_plugin.host.processes import Answer
from hami_plugin.host.system import pci_address
from hami_plugin.vendors.nvidia import simulator_mig as mig
from hami_plugin.vendors.nvidia import simulator_processes as processes
from hami_plugin.vendors.nvidia import simulator_reset as resets
from hami_plugin.vendors.simulator import Links, Simulator, State, link_matrix, uuid_of

_SINCE_DRIVER = {"reset_status.reset_required": 520, "gpu_recovery_action": 570, "remapped_rows.failure": 570}
_SINCE_DRIVER |= {"compute_cap": 510, "remapped_rows.pending": 570, "fabric.state": 525, "fabric.status": 525}
_GENERATIONS = {
    "V100": ("Volta", "7.0"),
    "T4": ("Turing", "7.5"),
    "A100": ("Ampere", "8.0"),
    "A10": ("Ampere", "8.6"),
    "L4": ("Ada Lovelace", "8.9"),
    "H100": ("Hopper", "9.0"),
    "H200": ("Hopper", "9.0"),
}
_RECOVERY_ACTIONS = {"reset": "GPU Reset", "ecc": "Drain and Reset", "reboot": "Reboot"}
_FABRIC = {"fabric": ("In Progress", "[N/A]"), "unregistered": ("Completed", "Insufficient Resources")}
_TOOLKIT_VERSION = "1.18.0"
_CUDA_VERSIONS = {470: "11.4", 535: "12.2", 570: "12.8", 580: "13.0"}


def _generation(gpu: State) -> tuple[str, str]:
    return next((generation for word, generation in _GENERATIONS.items() if word in gpu["name"]), ("Blackwell", "12.1"))


def _values(number: int, gpu: State) -> dict[str, object]:
    on_nvswitch = "H200" in gpu["name"] or "HBM3" in gpu["name"]
    registered = ("Completed", "Success") if on_nvswitch else ("[N/A]", "[N/A]")
    fabric_state, fabric_status = _FABRIC.get(gpu["fault"], registered)
    return {
        "index": number,
        "uuid": gpu["uuid"],
        "gpu_uuid": gpu["uuid"],
        "name": gpu["name"],
        "compute_cap": _generation(gpu)[1],
        "memory.total": gpu["memory"] or "[N/A]",
        "memory.used": 0 if gpu["memory"] else "[N/A]",
        "pci.bus_id": gpu["bus"],
        "utilization.gpu": {"reset": "[GPU requires reset]", "fading": "[GPU is lost]"}.get(gpu["fault"], 0),
        "utilization.memory": 0,
        "ecc.errors.uncorrected.volatile.total": int(gpu["fault"] in ("ecc", "contained")),
        "mig.mode.current": {None: "[N/A]", True: "Enabled", False: "Disabled"}[gpu["mig"]],
        "reset_status.reset_required": "Yes" if gpu["fault"] == "reset" else "No",
        "gpu_recovery_action": _RECOVERY_ACTIONS.get(gpu["fault"], "None"),
        "persistence_mode": gpu.get("persistence", "Enabled"),
        "remapped_rows.failure": int(gpu["fault"] == "remap"),
        "remapped_rows.pending": int(gpu["fault"] == "pending"),
        "fabric.state": fabric_state,
        "fabric.status": fabric_status,
    }


def _query(state: State, gpus: dict[int, State], argument: str) -> Answer:
    option, _, names = argument.partition("=")
    for name in names.split(","):
        too_new = option == "--query-gpu" and state["driver"] < _SINCE_DRIVER.get(name, 0)
        if too_new or name not in _values(0, state["devices"][0]):
            return Answer(2, f'Field "{name}" is not a valid field to query.\n\n')
    lines = []
    for number, gpu in gpus.items():
        if gpu["fault"] != "lost":
            lines.append(", ".join(str(_values(number, gpu)[name]) for name in names.split(",")))
        elif state["driver"] < 570:  # older drivers give up at the first lost card
            return Answer(255, f"Unable to determine the device handle for GPU{gpu['bus'][4:]}: Unknown Error\n")
        else:
            lines.append(f"Unable to determine the device handle for GPU{number}: {gpu['bus'][4:]}: GPU is lost.")
    return Answer(15 if any(gpu["fault"] == "lost" for gpu in gpus.values()) else 0, "\n".join(lines) + "\n")


def _xml(gpus: dict[int, State], driver: int) -> str:
    parts = [f"<cuda_version>{_CUDA_VERSIONS.get(driver, '12.0')}</cuda_version>"]
    for gpu in gpus.values():
        instances = "".join(
            f"<mig_device><index>{i}</index><gpu_instance_id>{instance['id']}</gpu_instance_id>"
            "<compute_instance_id>0</compute_instance_id><fb_memory_usage>"
            f"<total>{round(mig.profiles(gpu)[instance['profile']].gib * 32) * 32} MiB</total>"
            "</fb_memory_usage></mig_device>"
            for i, (_, instance) in enumerate(mig.devices(gpu))
        )
        identity = f"<uuid>{gpu['uuid']}</uuid><minor_number>{gpu['minor']}</minor_number>"
        product = "<product_brand>NVIDIA</product_brand>"
        product += f"<product_architecture>{_generation(gpu)[0]}</product_architecture>"
        parts.append(f"<gpu>{product}<mig_devices>{instances}</mig_devices>{identity}{processes.xml(gpu)}</gpu>")
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>{"".join(parts)}</nvidia_smi_log>\n'


def _list(gpus: dict[int, State]) -> str:
    text = ""
    for number, gpu in gpus.items():
        text += f"GPU {number}: {gpu['name']} (UUID: {gpu['uuid']})\n"
        for i, (uuid, instance) in enumerate(mig.devices(gpu)):
            text += f"  MIG {mig.profiles(gpu)[instance['profile']].name:<11} Device {i:2}: (UUID: {uuid})\n"
    return text


def run(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    """Answers one call of `nvidia-smi`."""
    given = dict(zip(arguments, [*arguments[1:], ""], strict=False))
    wanted = set(given["-i"].split(",")) if "-i" in given else None
    gpus = {
        number: gpu
        for number, gpu in enumerate(gpu for gpu in state["devices"] if gpu["fault"] != "unlisted")
        if wanted is None or wanted & {str(number), gpu["uuid"], pci_address(gpu["bus"])}
    }
    if query := next((word for word in arguments if word.startswith("--query-compute-apps=")), None):
        return processes.compute_apps(gpus, query.partition("=")[2], with_header="--format=csv" in given)
    if gpus and (query := next((word for word in arguments if word.startswith("--query-")), None)):
        return _query(state, gpus, query)
    if not (gpus := {number: gpu for number, gpu in gpus.items() if gpu["fault"] != "lost"}):
        return Answer(6, "No devices were found\n")
    if "--gpu-reset" in given:
        return resets.reset(state, gpus, before_ampere=any(float(_generation(gpu)[1]) < 8 for gpu in gpus.values()))
    if "-pm" in given:
        return resets.set_persistence(gpus, given["-pm"])
    if "mig" in given:
        return mig.run(*next(iter(gpus.items())), arguments)
    if given.get("-mig") and all(gpu["mig"] is not None for gpu in gpus.values()):
        for gpu in gpus.values():
            gpu["mig"] = given["-mig"] == "1"
        return Answer(0, "All done.\n")
    if list(arguments) == ["pmon", "-c", "1", "-s", "um"]:
        return processes.pmon(gpus, state["driver"])
    if "topo" in given:
        rows = [f"GPU{a}\t" + "\t".join(state["links"][a][b] for b in gpus) + "\t0-31\n" for a in gpus]
        return Answer(0, "\t\x1b[4m" + "\t".join(f"GPU{b}" for b in gpus) + "\tCPU Affinity\x1b[0m\n" + "".join(rows))
    if "-x" in given or "-L" in given:
        return Answer(0, _xml(gpus, state["driver"]) if "-x" in given else _list(gpus))
    return Answer(2, "Invalid combination of input arguments.\n")


def run_container_cli(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    """Answers `nvidia-container-cli`, which knows only `--version` here."""
    if "--version" not in arguments:
        return Answer(64, "", "nvidia-container-cli: unknown command\n")
    version = state.get("toolkit", _TOOLKIT_VERSION)
    return Answer(0, f"cli-version: {version}\nlib-version: {version}\n")


def run_toolkit(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    """Answers `nvidia-ctk`. Its CDI devices only set a variable, so a real runtime can inject them on any machine."""
    if "--version" in arguments:
        return Answer(0, f"NVIDIA Container Toolkit CLI version {state.get('toolkit', _TOOLKIT_VERSION)}\ncommit: 0\n")
    given = dict(argument.partition("=")[::2] for argument in arguments)
    by_index = given.get("--device-name-strategy") == "index"
    names = ["all"]
    for number, gpu in enumerate(state["devices"] if given["--class"] == "gpu" else ()):
        names.append(str(number) if by_index else gpu["uuid"])
        names += [f"{number}:{i}" if by_index else uuid for i, (uuid, _) in enumerate(mig.devices(gpu))]
    names += ["0"] if given["--class"] == "imex-channel" else []
    devices = [{"name": name, "containerEdits": {"env": [f"SIMULATED_CDI_DEVICE={name}"]}} for name in names]
    common = {"deviceNodes": [{"path": path} for path in state.get("cdi_files", ())]}
    kind = f"{given['--vendor']}/{given['--class']}"
    return Answer(0, json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices, "containerEdits": common}))


def log_line(gpu: State, fault: str) -> str | None:
    if sxid := re.fullmatch(r"sxid([0-9]{1,5})", fault):
        return f"nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): {sxid[1]}, Fatal, Link 12 simulated"
    xid = re.fullmatch(r"xid([0-9]{1,5})", fault)
    return f"NVRM: Xid (PCI:{gpu['bus'][4:-2].lower()}): {xid[1]}, pid=1, simulated" if xid else None


def files(state: State) -> dict[str, str]:
    tree = {"dev/nvidiactl": "", "dev/nvidia-uvm": "", "dev/nvidia-caps-imex-channels/channel0": ""}
    tree |= {"usr/bin/nvidia-ctk": "", "etc/containerd/conf.d/nvidia.toml": 'BinaryName = "nvidia-container-runtime"'}
    tree["sys/module/nvidia/version"] = f"{state['driver']}.86.15"
    for gpu in state["devices"]:
        folder = f"sys/bus/pci/devices/{pci_address(gpu['bus'])}"
        tree |= {f"{folder}/vendor": "0x10de", f"{folder}/class": "0x030200", f"{folder}/numa_node": str(gpu["numa"])}
        if gpu["fault"] == "unlisted":  # it was dead when the driver bound, so only the bus shows it
            continue
        information = f"Device Minor: \t {gpu['minor']}" if state["driver"] >= 570 else ""
        tree[f"proc/driver/nvidia/gpus/{pci_address(gpu['bus'])}/information"] = information
        tree[f"dev/nvidia{gpu['minor']}"] = ""
        for instance in gpu["instances"]:
            caps = f"proc/driver/nvidia/capabilities/gpu{gpu['minor']}/mig/gi{instance['id']}"
            minor = 3 + 9 * instance["id"]
            tree |= {
                f"{caps}/access": f"DeviceFileMinor: {minor}",
                f"{caps}/ci0/access": f"DeviceFileMinor: {minor + 1}",
            }
    return tree


def _machine(name: str, count: int, memory: int | None, link: Links, driver: int = 570, minors: str = "") -> State:
    return _machine_of([(name, memory)] * count, link, driver, minors)


def _machine_of(models: Sequence[tuple[str, int | None]], link: Links, driver: int = 570, minors: str = "") -> State:
    """Returns a machine with one card for each pair of a model's name and its memory in MiB."""
    count = len(models)
    gpus: list[State] = [
        {
            "uuid": f"GPU-{uuid_of(name, i)}",
            "name": name,
            "memory": memory,
            "bus": f"00000000:{0x81 + i:02X}:00.0",
            "numa": 2 * i // count,
            "minor": int(minors[i]) if minors else i,
            "fault": None,
            "mig": False if re.search("A100|H100|H200", name) else None,
            "instances": [],
            "processes": [],
        }
        for i, (name, memory) in enumerate(models)
    ]
    return {"devices": gpus, "links": link_matrix(count, link), "driver": driver}


def _two_sockets(a: int, b: int) -> str:
    return "PIX" if a // 2 == b // 2 else "PHB" if a // 4 == b // 4 else "SYS"


def _pairs(a: int, b: int) -> str:
    return "PHB" if a // 2 == b // 2 else "SYS"


def _cube_mesh(a: int, b: int) -> str:
    """Names a DGX-1's links: two fully linked quads, joined corner to corner, with two NVLinks on some edges."""
    if a // 4 == b // 4:
        return "NV2" if (a % 4, b % 4) in ((0, 3), (1, 2), (2, 3)) else "NV1"
    return "SYS" if b - a != 4 else "NV2" if a < 2 else "NV1"


_MIXED_MODELS = (
    ("NVIDIA H100 PCIe", 81559),
    ("NVIDIA L4", 23034),
    ("NVIDIA A100-PCIE-40GB", 40960),
    ("Tesla V100-PCIE-32GB", 32768),
)
_PROFILES = {
    "t4": lambda: _machine("Tesla T4", 1, 15360, _two_sockets, driver=470),
    "a100": lambda: _machine("NVIDIA A100-SXM4-40GB", 8, 40960, lambda a, b: "NV12", 535, "23016745"),
    "a100-80gb": lambda: _machine("NVIDIA A100-SXM4-80GB", 8, 81920, lambda a, b: "NV12"),
    "a100-single": lambda: _machine("NVIDIA A100-PCIE-40GB", 1, 40960, _two_sockets),
    "l4": lambda: _machine("NVIDIA L4", 4, 23034, _pairs),
    "h100": lambda: _machine("NVIDIA H100 80GB HBM3", 8, 81559, lambda a, b: "NV18"),
    "h200": lambda: _machine("NVIDIA H200", 8, 143771, lambda a, b: "NV18"),
    "dgx1": lambda: _machine("Tesla V100-SXM2-16GB", 8, 16384, _cube_mesh, driver=535),
    "pcie": lambda: _machine("NVIDIA A10", 8, 23028, _two_sockets),
    "pcie-interleaved": lambda: _machine("NVIDIA A10", 8, 23028, _two_sockets, minors="04261537"),
    "gb10": lambda: _machine("NVIDIA GB10", 1, None, _two_sockets, driver=580),
    "mixed-models": lambda: _machine_of(_MIXED_MODELS, _pairs),
}
SIMULATOR = Simulator(
    profiles=_PROFILES,
    usual_profile="a100",
    programs={"nvidia-smi": run, "nvidia-ctk": run_toolkit, "nvidia-container-cli": run_container_cli},
    files=files,
    # A fading card is lost, but still has its row.
    faults=("ecc", "remap", "pending", "contained", "reset", "reboot", "lost", "fading", "unlisted", *_FABRIC),
    libraries=("libvgpu.so",),
    logged_faults=("xidN", "sxidN"),
    log_line=log_line,
)
