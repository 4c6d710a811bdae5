"""`--gpu-reset` and `-pm` of the simulated `nvidia-smi`, with the refusals and exit statuses of its manual.

A card counts its `resets`. One that is `incurable` takes the reset and keeps its fault. The state's `setting` may be
"vm", where the hypervisor allows no reset.
"""

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import State

_OUTLASTS_A_RESET = ("remap", "fading")


def set_persistence(gpus: dict[int, State], mode: str) -> Answer:
    word = "Enabled" if mode == "1" else "Disabled"
    for gpu in gpus.values():
        gpu["persistence"] = word
    lines = [f"{word} persistence mode for GPU {gpu['bus']}.\n" for gpu in gpus.values()]
    return Answer(0, "".join(lines) + "All done.\n")


def reset(state: State, gpus: dict[int, State], before_ampere: bool) -> Answer:
    """Resets all the given cards, or none. Without `-i` they are all of the machine's."""
    for number, gpu in gpus.items():
        peers = {peer for peer, link in enumerate(state["links"][number]) if link.startswith("NV")}
        if state.get("setting") == "vm":
            return Answer(3, f"Resetting GPU {gpu['bus']} is not supported.\n")
        if before_ampere and (missing := peers - gpus.keys()):
            others = ", ".join(state["devices"][peer]["bus"] for peer in sorted(missing))
            return Answer(255, f"GPU {gpu['bus']} must be reset together with {others}\n")
        if gpu["processes"] or gpu.get("persistence", "Enabled") == "Enabled":
            gpu["resets_while_in_use"] = gpu.get("resets_while_in_use", 0) + bool(gpu["processes"])
            return Answer(
                255, f"The following GPUs could not be reset:\n  GPU {gpu['bus']}: In use by another client\n"
            )
    for gpu in gpus.values():
        gpu["resets"] = gpu.get("resets", 0) + 1
        gpu["instances"] = []
        if gpu["fault"] not in _OUTLASTS_A_RESET and not gpu.get("incurable"):
            gpu["fault"] = None
    return Answer(0, "".join(f"GPU {gpu['bus']} was successfully reset.\n" for gpu in gpus.values()) + "All done.\n")
