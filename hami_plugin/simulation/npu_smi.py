"""A simulated `npu-smi`."""

from collections.abc import Sequence

from hami_plugin.processes import Answer
from hami_plugin.simulation.profiles import State

FAULTS = ("Warning", "Alarm", "Critical", "UNKNOWN", "lost")
_TEMPLATES = {
    "910A": ("vir02", "vir04", "vir08", "vir16"),
    "910B2": ("vir03_1c_8g", "vir06_1c_16g", "vir12_3c_32g"),
    "310P3": ("vir01", "vir02", "vir04"),
}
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
    return _table(rows) + _table([("NPU   Chip", "Process id", "Process name", "Process memory(MB)")])


def _map(chips: list[State]) -> str:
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
    labelled = {f"Phy-ID{c['physical']}" if paired else f"NPU{c['card']}": state["devices"].index(c) for c in chips}
    rows = [["", *labelled]] + [
        [name, *(state["links"][a][b] for b in labelled.values())] for name, a in labelled.items()
    ]
    return "".join("".join(f"{cell:<11}" for cell in row) + "\n" for row in rows)


def _about_chip(kind: str, verb: str, chip: State, given: dict[str, str], stdin: str) -> Answer:
    if kind == "board":
        die = {"Die_ID" if chip["name"].startswith("310") else "VDie_ID": chip["die"]}
        return Answer(0, _fields(NPU_ID=chip["card"], Chip_Name=chip["name"], **die, PCIe_Bus_Info=chip["bus"]))
    if kind == "template-info":
        names = chip.get("templates") or _TEMPLATES.get(chip["name"], ("vir05_1c_16g", "vir10_3c_32g"))
        return Answer(0, "".join(f"|{name:<20}{name[3:5]:<10}1         1         0 |\n" for name in names))
    if kind == "info-vnpu":
        rows = [(v["id"], 0, v["container"], v["status"], v["template"]) for v in chip["vnpus"]]
        return Answer(0, _table([(f"Total number of vnpu: {len(rows)}",), *rows]))
    if kind == "destroy-vnpu":
        victim = next((v for v in chip["vnpus"] if str(v["id"]) == given["-v"]), None)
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
            return _about_chip(given.get("-t", ""), arguments[0], chip, given, stdin)
    return _BAD_CARD


def files(state: State) -> dict[str, str]:
    tree: dict[str, str] = {}
    for chip in state["devices"]:
        folder = f"sys/bus/pci/devices/{chip['bus'].lower()}"
        tree |= {f"{folder}/vendor": "0x19e5", f"{folder}/device": "0xd802", f"{folder}/numa_node": str(chip["numa"])}
        if chip["fault"] != "lost":
            tree[f"dev/davinci{chip['physical']}"] = ""
    return tree
