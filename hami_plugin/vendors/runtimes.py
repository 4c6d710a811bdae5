"""Whether the container runtime will act on the variable that names a container's devices."""

import re
from typing import NamedTuple

from hami_plugin.host import SYSTEM_PATH, Host
from hami_plugin.model import Problem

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
    "/run/containers/oci/hooks.d",
    "/usr/share/containers/oci/hooks.d",
)


class Runtime(NamedTuple):
    """A vendor's wrapper around runc."""

    program: str
    homes: tuple[str, ...]
    alternative: str = ""  # a way to do without it


def _configs(host: Host) -> str:
    files = [*_CONFIG_FILES, *(f"{folder}/{name}" for folder in _CONFIG_FOLDERS for name in host.list(folder))]
    return "\n".join(host.read(file, limit=1 << 20) or "" for file in files)


def why_no_cdi(host: Host) -> str | None:
    """Only a config that says so tells: containerd has CDI on by default from 2.0, and off before."""
    if re.search(r"^\s*enable_cdi\s*=\s*false", _configs(host), re.MULTILINE):
        return "containerd's config has enable_cdi = false, so pods would start without their devices; set it to true"
    return None


def problems(host: Host, vendor: str, runtime: Runtime) -> list[Problem]:
    if runtime.program in _configs(host):
        return []
    if any(host.exists(f"{folder}/{runtime.program}") for folder in (*SYSTEM_PATH, *runtime.homes)):
        message = (
            f"{runtime.program} is installed, but no config of containerd, CRI-O or Docker that was found names it; "
            "make it the default runtime, or give pods its RuntimeClass"
        )
        return [Problem("RuntimeNotConfigured", message, vendor)]
    message = f"pods would start without their devices, because {runtime.program} is not installed; install it"
    return [Problem("RuntimeMissing", message + runtime.alternative, vendor, blocking=True)]
