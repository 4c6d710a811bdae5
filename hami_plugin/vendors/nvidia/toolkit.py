"""How NVIDIA's container toolkit is set up on this host, and whether it is recent enough."""

import re
from typing import NamedTuple

from hami_plugin.errors import CommandError
from hami_plugin.host.system import CDI_FOLDER, Host, Tool
from hami_plugin.vendors import runtimes

RUNTIME = "nvidia-container-runtime"
_OPERATOR_HOME = "/usr/local/nvidia/toolkit"
_HOMES = (_OPERATOR_HOME, "/home/kubernetes/bin/nvidia/toolkit", "/opt/bin")
_OPERATOR_SPEC = f"{CDI_FOLDER}/management.nvidia.com-gpu.yaml"
_OPERATOR_KIND = "management.nvidia.com/gpu"
_HOOK = "oci-nvidia-hook.json"


class Setup(NamedTuple):
    """The device list strategies that work on this host, and why."""

    strategies: tuple[str, ...] = ("envvar",)
    reason: str = "the GPU Operator's CDI mode is not in use"
    homes: tuple[str, ...] = _HOMES  # folders that may hold the toolkit's programs


def detect(host: Host) -> Setup:
    """Chooses CDI where the GPU Operator has set the host up for it, and otherwise the variable.

    The variable is the fallback because a runtime's config may be in a place that is not searched.
    """
    config = runtimes.read_config(host)
    spec = host.read(_OPERATOR_SPEC, runtimes.CONFIG_LIMIT)
    hook = re.search(r"^[ -]*path: (/\S+)/nvidia-(?:cdi-hook|ctk)$", spec or "", re.MULTILINE)
    home = hook[1] if hook else _OPERATOR_HOME
    homes = tuple(dict.fromkeys([home, *_HOMES]))
    own_config = host.read(f"{home}/.config/{RUNTIME}/config.toml", runtimes.CONFIG_LIMIT)
    rejects_uuids = _rejects_uuids(own_config or "")

    if RUNTIME in config.default_program and not (rejects_uuids and config.default_program.startswith(f"{home}/")):
        return Setup(reason="NVIDIA's runtime is the default one", homes=homes)
    if runtimes.has_crio_hook(host, _HOOK):
        return Setup(reason="CRI-O has NVIDIA's OCI hook", homes=homes)
    if spec is None:
        # The spec is gone after a reboot, until the Operator's pod has started. It is also gone once the Operator
        # has been replaced by another install of the toolkit.
        through_cdi = rejects_uuids and RUNTIME not in config.text.replace(f"{home}/{RUNTIME}", "")
    elif config.enable_cdi is None:
        through_cdi = rejects_uuids or own_config is None
    else:
        through_cdi = rejects_uuids or config.enable_cdi
    if through_cdi:
        return Setup(("cdi-annotations", "cdi-cri"), "the GPU Operator has set this node up for CDI", homes)
    return Setup(homes=homes)


def _rejects_uuids(own_config: str) -> bool:
    """Tells whether NVIDIA's runtime looks devices up in the Operator's CDI spec, whose only device is `all`."""
    runtime = runtimes.lookup(runtimes.parse_toml(own_config), RUNTIME)
    kind = runtimes.lookup(runtime, "modes", "cdi", "default-kind")
    return runtimes.lookup(runtime, "mode") == "cdi" and kind == _OPERATOR_KIND


async def version(host: Host, tool: Tool) -> tuple[int, ...] | None:
    """Returns the release that one of the toolkit's programs reports, or None if it reports none."""
    try:
        text = await host.output(tool, "--version")
    except CommandError:
        return None
    found = re.search(r"version:? v?([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})", text)
    return tuple(map(int, found.groups())) if found else None
