"""What the container runtime's config says, and whether it will apply a container's edits."""

import functools
import re
import tomllib
from typing import Any, NamedTuple

from hami_plugin.host.system import SYSTEM_PATH, Host
from hami_plugin.model.problems import Problem

CONFIG_LIMIT = 1 << 20
_HOOK_FOLDERS = ("/run/containers/oci/hooks.d", "/usr/share/containers/oci/hooks.d")
_CONFIG_FILES = (
    "/etc/containerd/config.toml",
    "/etc/crio/crio.conf",
    "/etc/docker/daemon.json",
    "/etc/k0s/containerd.toml",
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
)
_CONFIG_FOLDERS = (
    "/etc/containerd/conf.d",
    "/etc/crio/crio.conf.d",
    "/etc/cri/conf.d",
    "/etc/k0s/containerd.d",
    *_HOOK_FOLDERS,
)
_CRI_PLUGINS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")  # in config versions 1 to 3


class Runtime(NamedTuple):
    """A vendor's wrapper around runc."""

    program: str
    homes: tuple[str, ...]
    alternative: str = ""  # a way to do without it


class Config(NamedTuple):
    """The runtime's config files taken together. A drop-in file overrides a main one."""

    text: str
    default_program: str  # what runs a pod that names no RuntimeClass; empty if the files do not say
    enable_cdi: bool | None


@functools.lru_cache(maxsize=64)
def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML, or returns an empty table. The result is cached, since every poll reads the same files."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def lookup(table: object, *keys: str) -> object:
    """Returns the value under nested keys, or None."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def read_config(host: Host) -> Config:
    files = [*_CONFIG_FILES, *(f"{folder}/{name}" for folder in _CONFIG_FOLDERS for name in host.list(folder))]
    texts = [text for file in files if (text := host.read(file, CONFIG_LIMIT))]
    documents = [parse_toml(text) for text in reversed(texts)]
    containerd = [lookup(document, "plugins", plugin) for document in documents for plugin in _CRI_PLUGINS]
    crio = [lookup(document, "crio", "runtime") for document in documents]

    def setting(tables: list[object], *keys: str) -> object:
        return next((value for table in tables if (value := lookup(table, *keys)) is not None), None)

    containerd_default = str(setting(containerd, "containerd", "default_runtime_name") or "runc")
    program = setting(containerd, "containerd", "runtimes", containerd_default, "options", "BinaryName")
    program = program or setting(crio, "runtimes", str(setting(crio, "default_runtime")), "runtime_path")
    text = "\n".join(texts)
    switches = re.findall(r"^[ \t]*enable_cdi\s*=\s*(true|false)", text, re.MULTILINE)
    return Config(text, str(program or ""), switches[-1] == "true" if switches else None)


def has_crio_hook(host: Host, name: str) -> bool:
    """Tells whether CRI-O runs this OCI hook. A package may leave one on a containerd node, which ignores it."""
    return host.exists("/etc/crio") and any(host.exists(f"{folder}/{name}") for folder in _HOOK_FOLDERS)


def why_no_cdi(host: Host) -> str | None:
    """Says why CDI is off, if the config says so. By default containerd has it on from 2.0, and off before."""
    if read_config(host).enable_cdi is False:
        return "containerd's config has enable_cdi = false, so pods would start without their devices; set it to true"
    return None


def problems(host: Host, vendor: str, runtime: Runtime) -> list[Problem]:
    """Reports a vendor's runtime that is not installed, or that no config names."""
    if runtime.program in read_config(host).text:
        return []
    if any(host.exists(f"{folder}/{runtime.program}") for folder in (*SYSTEM_PATH, *runtime.homes)):
        message = (
            f"{runtime.program} is installed, but no config of containerd, CRI-O or Docker that was found names it; "
            "make it the default runtime, or give pods its RuntimeClass"
        )
        return [Problem("RuntimeNotConfigured", message, vendor)]
    message = f"pods would start without their devices, because {runtime.program} is not installed; install it"
    return [Problem("RuntimeMissing", message + runtime.alternative, vendor, blocking=True)]
