"""Finds the pod and the container of a host process, from its cgroup."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from hami_plugin.text import integer

# systemd writes a UID with underscores, and a static pod's is a hash with no separators.
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")
_CONTAINER = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_START_TIME = 19  # field 22 of /proc/PID/stat, counted from the end of the process's name


class Cgroup(NamedTuple):
    """The ids in a cgroup's path, outermost first. There are several where a node or a runtime is nested in another."""

    pod_uids: tuple[str, ...] = ()  # empty for a process of the host
    container_ids: tuple[str, ...] = ()


def parse(text: str) -> Cgroup:
    """Parses /proc/PID/cgroup, of either cgroup version and either cgroup driver."""
    for line in text.splitlines():
        if uids := _POD.findall(line):
            return Cgroup(tuple(uid.replace("_", "-") for uid in uids), tuple(_CONTAINER.findall(line)))
    return Cgroup()


def of_process(proc: Path, pid: int, listed_seconds_ago: float) -> Cgroup | None:
    """Returns a listed process's cgroup, or None if it has ended or its PID has since passed to a new process."""
    try:
        with open(f"{proc}/{pid}/cgroup", "rb", buffering=0) as file:
            cgroup = file.readall().decode(errors="replace")
        with open(f"{proc}/{pid}/stat", "rb", buffering=0) as file:
            fields = file.readall().rpartition(b")")[2].decode(errors="replace").split()
    except OSError:
        return None
    started = integer(fields[_START_TIME]) if len(fields) > _START_TIME else None
    if started is None or fields[0] in ("Z", "X"):  # cgroup version 1 shows a zombie in the root cgroup
        return None
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - started / _TICKS_PER_SECOND
    return parse(cgroup) if age >= listed_seconds_ago else None
