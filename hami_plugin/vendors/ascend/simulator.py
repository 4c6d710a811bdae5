"""Simulated Ascend machines: `npu-smi`, the driver's files and the profiles."""

from collections.abc import Sequence

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.ascend import simulator_reset
from hami_plugin.vendors.simulator import Links, Simulator, State, digest, link_matrix

_TEMPLATES = {  # AI cores, GB and AI CPUs
    "910A": {"vir02": (2, 2, 1), "vir04": (4, 4, 1), "vir08": (8, 8, 3), "vir16": (16, 17, 7)},
    "910B2": {"vir03_1c_8g": (3, 8, 1), "vir06_1c_16g": (6, 16, 1), "vir12_3c_32g": (12, 32, 3)},
    "910B4": {"vir05_1c_8g": (5, 8, 1), "vir10_3c_16g": (10, 16, 3), "vir10_4c_16g_m": (10, 16, 4)},
    "310P3": {"vir01": (1, 3, 1), "vir02": (2, 6, 2), "vir02_1c": (2, 6, 1), "vir04": (4, 12, 4)},
}
_USUAL_TEMPLATES = {"vir05_1c_16g": (5, 16, 1), "vir10_3c_32g": (10, 32, 3)}
_BAD_CARD = Answer(209, "Invalid card id.\n")


def _fields(**values: object) -> str:
    return "".join(f"\t{key.replace('_', ' '):<30} : {value}\n" for key, value in values.items())


def _table(rows: Sequence[Sequence[object]]) -> str:
    rule = "+" + "-" * 98 + "+\n"
    return rule + "".join("| " + " | ".join(f"{cell!s:<22}" for cell in row) + " |\n" for row in rows) + rule


def _info(chips: list[State]) -> str:
    name = chips[0]["name"]
    inference = name.startswith("310")
    extra = "Phy-ID" if name == "Ascend910" else ""
    extra = "Device" if inference else extra
    rows = [
        ("NPU   Name", "Health", "Power(W)  Temp(C)  Hugepages-Usage(page)"),
        (f"Chip  {extra}", "Bus-Id", "AICore(%)  Memory-Usage(MB)" + ("" if inference else "  HBM-Usage(MB)")),
    ]
    for chip in chips:
        second = {"Device": chip["logic"], "Phy-ID": chip["physical"]}.get(extra, "")
        memory = f"{'' if inference else '0 / 0   '}1024 / {chip['memory']}"
        rows.append((f"{chip['card']:<5} {chip['name']}", chip["fault"] or "OK", "90.0   40   0 / 0"))
        rows.append((f"{chip['chip']:<5} {second}", chip["bus"], f"0   {memory}"))
    return _table(rows) + _process_table(chips)


def _process_table(chips: list[State]) -> str:
    """Lists at most 8 of each chip's `processes`, which have a `pid` and `mib`, and may have a `name`."""
    rows: list[Sequence[object]] = [("NPU   Chip", "Process id", "Process name", "Process memory(MB)")]
    for card in dict.fromkeys(chip["card"] for chip in chips):
        listed: list[Sequence[object]] = [
            (f"{card:<7} {chip['chip']}", process["pid"], process.get("name", "python")[:15], process["mib"])
            for chip in chips
            if chip["card"] == card
            for process in chip.get("processes", [])[:8]
        ]
        rows += listed or [(f"No running processes found in NPU {card}",)]
    return _table(rows)


def _process_memory(chip: State) -> str:
    rows = [
        f"\tProcess id:{process['pid']:<7} Process name:{process.get('name', 'python')[:15]:<17} "
        f"Process memory(MB):{process['mib']}\n"
        for process in chip.get("processes", [])[:64]
    ]
    return _fields(NPU_ID=chip["card"], Chip_ID=chip["chip"]) + ("".join(rows) or "\tNo process in device.\n")


def _map(chips: list[State]) -> str:
    if chips[0]["name"].startswith("Ascend950"):
        lines = [
            "{card:<8}{slot:<9}{chip:<9}{physical:<13}{name}\n".format(slot=chip["card"] + 19, **chip) for chip in chips
        ]
        return "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n" + "".join(lines)
    paired = chips[0]["name"] == "Ascend910"
    rows: list[list[object]] = [
        ["NPU ID", "Chip ID", "Chip Logic ID", *(["Chip Phy-ID"] if paired else []), "Chip Name"]
    ]
    for chip in chips:
        tail = [chip["physical"], chip["name"]] if paired else [f"Ascend {chip['name']}"]
        rows.append([chip["card"], chip["chip"], chip["logic"], *tail])
    rows.append([chips[-1]["card"], chips[-1]["chip"] + 1, "-", *(["-"] if paired else []), "Mcu"])
    return "".join("\t" + "".join(f"{cell!s:<20}" for cell in row) + "\n" for row in rows)


def _topology(state: State, chips: list[State]) -> str:
    paired = chips[0]["name"] == "Ascend910"
    labelled = {
        f"Phy-ID{chip['physical']}" if paired else f"NPU{chip['card']}": state["devices"].index(chip) for chip in chips
    }
    rows = [["", *labelled]] + [
        [name, *(state["links"][a][b] for b in labelled.values())] for name, a in labelled.items()
    ]
    return "".join("".join(f"{cell:<11}" for cell in row) + "\n" for row in rows)


def _refusal(state: State, chip: State, given: dict[str, str]) -> str | None:
    """Returns the sentence with which npu-smi refuses a call here, or None if it does not.

    The state's `setting` may be "vm", "container" or "smp", and its `hdk` is the driver's release.
    """
    kind = given.get("-t")
    name = chip["name"]
    setting = state.get("setting")
    if name.startswith("Ascend950") and "-c" in given:
        return "This device does not support input parameter of -c."
    if kind not in ("info-vnpu", "destroy-vnpu", "template-info"):
        return None
    if name.startswith("Ascend950") or (name == "Ascend910" and state.get("hdk", 25) < 26):
        return f"This device does not support querying {kind}."
    if setting == "container" and (kind == "destroy-vnpu" or (kind == "info-vnpu" and not name.startswith("910B"))):
        return "This command cannot be executed on a container."
    if setting == "vm" and kind != "template-info" and not name.startswith("310P"):
        return "This command cannot be executed on a VM."
    return "NPU is working in SMP mode, does not support vnpu query." if setting == "smp" else None


def _about_chip(kind: str, verb: str, chip: State, given: dict[str, str], stdin: str) -> Answer:
    if kind == "board":
        die = {"Die_ID" if chip["name"].startswith("310") else "VDie_ID": chip["die"]}
        return Answer(0, _fields(NPU_ID=chip["card"], Chip_Name=chip["name"], **die, PCIe_Bus_Info=chip["bus"]))
    if kind == "proc-mem":
        return Answer(0, _process_memory(chip))
    if kind == "template-info":
        sizes = _TEMPLATES.get(chip["name"], _USUAL_TEMPLATES)
        scale = 2 if chip["name"] == "310P3" and chip["memory"] > 32768 else 1
        sized = {name: sizes.get(name, (1, 1, 1)) for name in chip.get("templates") or sizes}
        lines = [f"|{name:<20}{cores:<10}{gb * scale:<10}{cpus:<10}0 |\n" for name, (cores, gb, cpus) in sized.items()]
        return Answer(0, "".join(lines))
    if kind == "info-vnpu":
        rows = [(vnpu["id"], 0, vnpu["container"], vnpu["status"], vnpu["template"]) for vnpu in chip["vnpus"]]
        return Answer(0, _table([(f"Total number of vnpu: {len(rows)}",), *rows]))
    if kind == "destroy-vnpu":
        victim = next((vnpu for vnpu in chip["vnpus"] if str(vnpu["id"]) == given["-v"]), None)
        if victim is None or victim["status"] or victim.get("stubborn"):
            return Answer(0, f"destroy vnpu {given['-v']} failed.\n")  # a real refusal can exit 0, too
        chip["vnpus"].remove(victim)
        return Answer(0, _fields(Status="OK", Message=f"Destroy vnpu {victim['id']} success"))
    if kind == "device-share" and verb == "info":
        return Answer(0, _fields(**{"Device-share_Status": chip["shared"]}))
    if kind == "device-share" and stdin.startswith("Y") and not chip.get("unshareable"):
        chip["shared"] = given["-d"] == "1"
        return Answer(0, _fields(Status="OK"))
    return Answer(217, "This device does not support this command.\n")


def run(state: State, arguments: Sequence[str], stdin: str) -> Answer:
    chips = [chip for chip in state["devices"] if chip["fault"] != "lost"]
    given = dict(zip(arguments[1::2], arguments[2::2], strict=False))
    if not chips:
        return Answer(208, "There is no NPU card on this server.\n")
    if list(arguments) in (["info"], ["info", "-m"]):
        return Answer(0, _map(chips) if "-m" in arguments else _info(chips))
    if given.get("-t") == "topo":
        return Answer(0, _topology(state, chips))
    for chip in chips:
        if given.get("-t") == "phyid-remap" and given.get("-p") == str(chip["physical"]):
            ids = {"Chip_Physical_ID": chip["physical"], "Chip_Logic_ID": chip["logic"]}
            return Answer(0, _fields(**ids, NPU_ID=chip["card"], Chip_ID=chip["chip"]).replace(" : ", ":"))
        if given.get("-i") == str(chip["card"]) and given.get("-c", "0") == str(chip["chip"]):
            if refusal := _refusal(state, chip, given):
                return Answer(0, refusal + "\n")
            if given.get("-t") == "reset":
                return simulator_reset.reset(state, chip, given, stdin)
            return _about_chip(given.get("-t", ""), arguments[0], chip, given, stdin)
    return _BAD_CARD


def files(state: State) -> dict[str, str]:
    tree = {"etc/containerd/conf.d/ascend.toml": 'BinaryName = "/usr/local/bin/ascend-docker-runtime"'}
    tree["usr/local/Ascend/driver/version.info"] = "Version=25.5.0\nascendhal_version=7.35.23"
    for chip in state["devices"]:
        folder = f"sys/bus/pci/devices/{chip['bus'].lower()}"
        tree |= {f"{folder}/vendor": "0x19e5", f"{folder}/device": "0xd802", f"{folder}/numa_node": str(chip["numa"])}
        if chip["fault"] != "lost":
            tree[f"dev/davinci{chip['physical']}"] = ""
            tree |= {f"dev/vdavinci{vnpu['id']}": "" for vnpu in chip["vnpus"]}
    return tree


def _machine(name: str, count: int, memory: int, link: Links, cards: list[int] | None = None) -> State:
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
    return {"devices": chips, "links": link_matrix(count, link)}


def _box16(a: int, b: int) -> str:
    return "HCCS" if a // 8 == b // 8 else "PIX" if b - a == 8 else "PHB" if a % 8 // 4 == b % 8 // 4 else "SYS"


_PAIRED = [i // 2 for i in range(16)]
_PROFILES = {
    "910a": lambda: _machine("910A", 8, 32768, lambda a, b: "HCCS" if a // 4 == b // 4 else "SYS"),
    "910b2": lambda: _machine("910B2", 8, 65536, lambda a, b: "HCCS"),
    "910b3": lambda: _machine("910B3", 8, 65536, lambda a, b: "HCCS"),
    "910b4": lambda: _machine("910B4", 8, 32768, lambda a, b: "HCCS"),
    "950pr": lambda: _machine("Ascend950PR", 2, 131072, lambda a, b: "UB"),
    "910b-box16": lambda: _machine("910B2", 16, 65536, _box16),
    "910c": lambda: _machine("Ascend910", 16, 65536, lambda a, b: "SIO" if a // 2 == b // 2 else "HCCS_SW", _PAIRED),
    "310p3": lambda: _machine("310P3", 1, 21525, lambda a, b: "PHB", [7]),
    "310p3-duo": lambda: _machine("310P3", 4, 44280, lambda a, b: "PHB", [2, 2, 5, 5]),
}
SIMULATOR = Simulator(
    profiles=_PROFILES,
    usual_profile="910b3",
    programs={"npu-smi": run},
    files=files,
    faults=("Warning", "Alarm", "Critical", "UNKNOWN", "lost"),
    libraries=("libvnpu.so",),
)
