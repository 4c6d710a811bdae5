"""`set -t reset` of the simulated `npu-smi`. Its questions, scopes and exit statuses are those of the driver's source.

A chip counts its `resets`. One that is `incurable` takes the reset and keeps its fault.
"""

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import State

_FIRST_QUESTION = "Are you sure you want to continue resetting?(Y/N)\n"
_SECOND_QUESTION = "It will reboot all devices, do you want to continue reboot? [y/n]\n"


def _result(status: str, message: str) -> str:
    return f"\t{'Status':<30} : {status}\n\t{'Message':<30} : {message}\n"


def _scope(state: State, chip: State) -> list[State]:
    """Returns the chips that go down together with this one."""
    chips: list[State] = state["devices"]
    is_joined = chip["name"].startswith("910B") and "HCCS" in state["links"][chips.index(chip)]
    if is_joined or chip["name"] == "Ascend910" or state.get("setting") == "smp":
        return chips
    return [other for other in chips if other["card"] == chip["card"]]


def reset(state: State, chip: State, given: dict[str, str], stdin: str) -> Answer:
    """Resets a chip, whether or not a process uses it: the real command only warns."""
    setting = state.get("setting")
    if setting in ("vm", "container") and given.get("-m") != "1":
        return Answer(217, f"This command cannot be executed on a {'VM' if setting == 'vm' else 'container'}.\n")
    if setting == "container" and chip["name"].startswith(("910B", "Ascend9")):
        return Answer(214, "This command cannot be executed on a common container.\n")
    scope = _scope(state, chip)
    answers = stdin.lower().split()
    printed = ""
    for position, question in enumerate([_FIRST_QUESTION, _SECOND_QUESTION][: min(len(scope), 2)]):
        printed += question
        if answers[position : position + 1] != ["y"]:
            return Answer(200, printed + _result("Fail", "User aborts reset chip by inband."))
    for member in scope:
        member["resets"] = member.get("resets", 0) + 1
        member["resets_while_in_use"] = member.get("resets_while_in_use", 0) + bool(member.get("processes"))
        member |= {"vnpus": [], "processes": [], "fault": member["fault"] if member.get("incurable") else None}
    return Answer(0, printed + _result("OK", "Reset chip successfully."))
