"""The program that allocates device memory in a canary. Its source travels in the pod's command.

It runs on whichever Python 3 the image has, so it uses the standard library alone. Its arguments are the library, the
variable that holds the limit, the setup calls and the allocating call, as `MemoryApi` describes them.

It allocates in small steps and stops at the first one past the limit, so that a limiter which enforces nothing costs
the device's tenants little, and only for a moment. Without a limit it takes one step.
"""

import ctypes
import os
import re
import sys

_STEPS = 16
_LEAST_STEP_MIB = 16


def _call(library: ctypes.CDLL, call: str, variables: "dict[str, ctypes.c_void_p]") -> int:
    """Makes one call, and returns its status."""
    name, *words = call.split()
    arguments: list[object] = []
    for word in words:
        variable = variables.setdefault(word.lstrip("&"), ctypes.c_void_p(int(word) if word.isdigit() else 0))
        arguments.append(ctypes.byref(variable) if word.startswith("&") else variable)
    return int(getattr(library, name)(*arguments))


def main(library_name: str, limit_variable: str, *calls: str) -> str:
    """Allocates until it is refused or holds more than the limit, and returns a line that says how it ended."""
    limit = int(re.split(r"\D", "0" + os.environ.get(limit_variable, ""))[0])
    step = max(limit // _STEPS, _LEAST_STEP_MIB)
    try:
        library = ctypes.CDLL(library_name)
    except OSError as error:
        return f"unloadable {error}"
    variables = {"size": ctypes.c_void_p(step << 20)}
    for call in calls[:-1]:
        status = _call(library, call, variables)
        if status:
            return f"unusable {call.split()[0]} returned error {status}"
    held = status = 0
    while held <= limit and not status:
        status = _call(library, calls[-1], variables)
        held += 0 if status else step
    return f"allocated {held} {limit} {status}"


if __name__ == "__main__":
    print("\nresult:", main(*sys.argv[1:]), flush=True)
