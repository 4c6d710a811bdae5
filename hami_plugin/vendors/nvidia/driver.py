"""Where the NVIDIA driver lives on this host."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.errors import CommandError
from hami_plugin.host.system import SYSTEM_PATH, Host, Tool
from hami_plugin.vendors import runtimes
from hami_plugin.vendors.nvidia import toolkit

AUTO = "auto"
OPERATOR_ROOT = "/run/nvidia/driver"
_VALIDATIONS = "/run/nvidia/validations"
_PROGRAM = "nvidia-smi"
_USUAL_PLACES = ("/", OPERATOR_ROOT, "/home/kubernetes/bin/nvidia", "/opt/nvidia")
_HOMES = (  # after PATH: GKE's containers, WSL, Bottlerocket, Flatcar and NixOS
    "/usr/local/nvidia/bin",
    "/usr/lib/wsl/lib",
    "/usr/libexec/nvidia/tesla/bin",
    "/opt/bin",
    "/run/current-system/sw/bin",
)
_SIGNS_OF_A_ROOT = ("/bin/sh", "/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")
_PAUSABLE = tuple(f"nvidia.com/gpu.deploy.{name}" for name in ("client", "device-plugin", "container-toolkit"))
_PAUSED = ("paused-for-driver-upgrade", "paused-for-mig-change")  # a value other than `true` gets them as a suffix


def pause_label(labels: Mapping[str, str]) -> str | None:
    """Returns the label by which the GPU Operator asks the driver's clients to let go of it, if one is set."""
    return next((f"{key}={labels[key]}" for key in _PAUSABLE if labels.get(key, "").endswith(_PAUSED)), None)


class Location(NamedTuple):
    """The driver's files, as the host names them, and how containers get them."""

    root: str
    dev_root: str  # empty for the host's own /dev
    tool: Tool
    setup: toolkit.Setup = toolkit.Setup()


class Driver:
    """The last place where the driver was found. It can arrive or move while the daemon runs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._ready_root: str | None = None
        self.location = Location("/", "", Tool(_PROGRAM, _HOMES))
        self.patience = 1.0
        self.paused_by: str | None = None

    @property
    def tool(self) -> Tool:
        """Returns nvidia-smi. Raises CommandError during a pause, since a running call can fail the driver's unload."""
        if self.paused_by:
            raise CommandError(f"nvidia-smi is not run while the node has the label {self.paused_by}")
        return replace(self.location.tool, patience=self.patience)

    def find(self, given_root: str, given_dev_root: str) -> None:
        """Looks for the driver in the given root, or in the usual places, and updates `location`."""
        ready_file = self._host.read(f"{_VALIDATIONS}/driver-ready") or ""
        validated = dict(re.findall(r"^(\w+)=(/\S*)$", ready_file, re.MULTILINE))
        places: tuple[str, ...] = (given_root, OPERATOR_ROOT)
        if given_root == AUTO:
            places = tuple(dict.fromkeys([validated.get("NVIDIA_DRIVER_ROOT", "/"), *_USUAL_PLACES]))
        found = next(((place, tool) for place in places if (tool := self._tool_in(place))), None)
        root, tool = found or (places[0], Tool(_PROGRAM, _HOMES, roots=places))
        validated_dev_root = validated.get("NVIDIA_DEV_ROOT") if validated.get("NVIDIA_DRIVER_ROOT") == root else None
        own_dev_root = root if self._host.exists(f"{root}/dev/nvidiactl") or not found else "/"
        dev_root = (given_dev_root or validated_dev_root or own_dev_root).rstrip("/")
        self.location = Location(root, dev_root, tool, toolkit.detect(self._host))

    def _tool_in(self, place: str) -> Tool | None:
        """Finds nvidia-smi there. It runs inside a root; a mere folder lends its libraries to the host's loader."""
        path = self._host.path
        own = os.get_exec_path() if str(path(place)) == "/" else []
        folders = (*own, *SYSTEM_PATH, *_HOMES) if path(place).is_dir() else ()
        folder = next((home for home in folders if os.path.isfile(path(f"{place}/{home}/{_PROGRAM}"))), None)
        if folder is None:
            return None
        if place == "/" or any(os.path.lexists(path(place + sign)) for sign in _SIGNS_OF_A_ROOT):
            return Tool(_PROGRAM, _HOMES, roots=(place,))
        return Tool(_PROGRAM, (place + folder,), (f"{place}/lib64", f"{place}/lib"))

    def why_not_ready(self) -> str | None:
        """Says what is awaited while the GPU Operator has yet to make the driver usable in containers.

        A driver on the host waits too, unless a runtime for it is set up. The validator's restarts do not count.
        """
        root = self.location.root
        if not self._host.exists(_VALIDATIONS):
            self._ready_root = None
            return None
        if self._ready_root == root or self._host.exists(f"{_VALIDATIONS}/toolkit-ready"):
            self._ready_root = root
            return None
        self._ready_root = None
        if root != OPERATOR_ROOT and toolkit.RUNTIME in runtimes.read_config(self._host).text:
            return None
        return f"the GPU Operator has not written {_VALIDATIONS}/toolkit-ready yet (see its validator pod)"
