"""The sockets in the kubelet's plugin folder: naming ours, and telling who else is there."""

import contextlib
import fnmatch
import os
import re
import socket
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hami_plugin.host.files import list_folder

KUBELET = "kubelet.sock"
_OURS = re.compile(r"hami-plugin-([0-9a-f]{8})-([0-9a-f]{1,16})-[0-9]+\.sock")


def _tag(resource: str) -> str:
    return f"{zlib.crc32(resource.encode()):08x}"


def name_for(resource: str, instance: int, serial: int) -> str:
    """Returns a socket name that is new for each registration.

    A stopping gRPC server unlinks its path, whoever owns that path by then.
    """
    return f"hami-plugin-{_tag(resource)}-{instance:x}-{serial}.sock"


def accepts(path: Path | str) -> bool:
    """Returns whether a process listens on the socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True  # listening, with a full backlog
        except OSError:
            return False
    return True


class PluginSocket(NamedTuple):
    """One socket file in the kubelet's folder."""

    name: str
    tag: str | None  # None for another program's socket
    instance: int
    live: bool

    def is_ours_for(self, resource: str) -> bool:
        return self.tag == _tag(resource)

    def matches(self, patterns: Iterable[str]) -> bool:
        return self.tag is None and any(fnmatch.fnmatchcase(self.name, pattern) for pattern in patterns)


def others(folder: Path, instance: int = -1) -> list[PluginSocket]:
    """Lists every plugin socket in the folder except those of this instance."""
    found = []
    for name in list_folder(folder):
        ours = _OURS.fullmatch(name)
        owner = int(ours[2], 16) if ours else 0
        with contextlib.suppress(OSError):  # gone meanwhile
            if name != KUBELET and owner != instance and stat.S_ISSOCK(os.stat(path := f"{folder}/{name}").st_mode):
                found.append(PluginSocket(name, ours[1] if ours else None, owner, accepts(path)))
    return found
