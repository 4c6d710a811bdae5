"""What a canary runs, and how its log is read. It needs a shell and the usual small tools, and python3 to allocate."""

import inspect
import re
import shlex

from hami_plugin.diagnostics.verify import allocate
from hami_plugin.vendors.canary import Canary, CanaryOutput

_MARK = "--- canary:"
_END = f"{_MARK} end"


def for_canary(canary: Canary | None, seconds: int) -> str:
    """Returns the shell script. It waits to be removed, so that two canaries use their device at the same time."""
    lines = ["trap 'exit 0' TERM"]
    if canary:
        files = " ".join(f"{folder}/*" for folder in ("/dev", *canary.device_folders))
        lines += [
            ":".join(["PATH=$PATH", "/usr/local/bin", "/usr/local/sbin", *canary.program_folders]),
            f"echo '{_MARK} env'; env | grep -E '^({'|'.join(['HAMI_', *canary.variable_prefixes])})'",
            f"echo '{_MARK} files'; ls -d {files} 2>/dev/null",
            f"echo '{_MARK} libraries'; grep -o '/.*[.]so' /proc/self/maps | sort -u",
        ]
        # A limiter logs to stderr, which is therefore shown only on a failure.
        failure = f"echo '{_MARK} failure'; ({canary.command}) 2>&1 | tail -n 5; echo failed"
        asked = f"echo '{_MARK} answer'; ({canary.command}) 2>/dev/null || {{ echo; {failure}; }}"
        lines.append(f"if command -v {canary.program} >/dev/null; then {asked}; fi")
    if canary and (api := canary.memory_api):
        arguments = [inspect.getsource(allocate), api.library, api.limit_variable, *api.setup, api.allocate]
        allocated = f"echo; echo '{_MARK} allocations'; python3 -I -S -c {shlex.join(arguments)} 2>&1 | tail -n 20"
        lines.append(f"if command -v python3 >/dev/null; then {allocated}; fi")
    return "\n".join([*lines, f"echo; echo '{_END}'; sleep {seconds} & wait"])


def read_log(log: str) -> CanaryOutput | None:
    """Parses a canary's log, or returns None while it is incomplete."""
    if _END not in log:
        return None
    _, *parts = re.split(rf"^{_MARK} (\w+)\n", log, flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    return CanaryOutput(
        env=dict(line.partition("=")[::2] for line in sections.get("env", "").splitlines()),
        device_files=frozenset(sections.get("files", "").split()),
        libraries=sections.get("libraries", ""),
        answer=sections.get("answer"),
        failure=sections.get("failure", ""),
        allocations=sections.get("allocations"),
    )
