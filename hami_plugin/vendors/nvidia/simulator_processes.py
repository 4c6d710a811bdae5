"""The process listings of the simulated `nvidia-smi`.

A card's `processes` each have a `pid` and `mib`, and may have `busy`, `type`, `name` and a MIG `instance`.
"""

import html

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import State


def compute_apps(gpus: dict[int, State], fields: str, with_header: bool) -> Answer:
    """Answers `--query-compute-apps`, which leaves out the processes that only draw."""
    lines = [fields.replace(",", ", ").replace("memory", "memory [MiB]")] if with_header else []
    for gpu in gpus.values():
        for process in gpu["processes"]:
            values = {"gpu_uuid": gpu["uuid"], "pid": process["pid"], "used_gpu_memory": f"{process['mib']} MiB"}
            if process.get("type") != "G":
                lines.append(", ".join(str(values[name]) for name in fields.split(",")))
    return Answer(0, "".join(f"{line}\n" for line in lines))


def pmon(gpus: dict[int, State], driver: int) -> Answer:
    """Answers `pmon -c 1 -s um`. It shows a dash for a process that did nothing, and for any under MIG."""
    engines = ["mem", "enc", "dec", *(["jpg", "ofa"] if driver >= 550 else [])]
    rows: list[list[object]] = [["# gpu", "pid", "type", "sm", *engines, "fb", "command"]]
    rows.append(["# Idx", "#", "C/G", *"%" * (len(engines) + 1), "MB", "name"])
    for number, gpu in gpus.items():
        for process in gpu["processes"]:
            busy = (not gpu["mig"] and process.get("busy")) or "-"
            figures = [busy, *"-" * len(engines), process["mib"]]
            rows.append(
                [number, process["pid"], process.get("type", "C"), *figures, process.get("name", "python")[:15]]
            )
        if not gpu["processes"]:
            rows.append([number, *"-" * (len(engines) + 5)])
    return Answer(0, "".join(f"{first:>5}" + "".join(f" {cell:>10}" for cell in rest) + "\n" for first, *rest in rows))


def xml(gpu: State) -> str:
    """Returns a card's `processes` element for `-q -x`."""
    entries = "".join(
        f"<process_info><gpu_instance_id>{process.get('instance', 'N/A')}</gpu_instance_id>"
        f"<compute_instance_id>{0 if 'instance' in process else 'N/A'}</compute_instance_id>"
        f"<pid>{process['pid']}</pid><type>{process.get('type', 'C')}</type>"
        f"<process_name>{html.escape(process.get('name', 'python'))}</process_name>"
        f"<used_memory>{process['mib']} MiB</used_memory></process_info>"
        for process in gpu["processes"]
    )
    return f"<processes>\n{entries}</processes>"
