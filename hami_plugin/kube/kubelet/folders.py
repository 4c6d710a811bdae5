"""Where the kubelet meets its plugins."""

from pathlib import Path

from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.host.system import resolve


def plugin_folder(flags: Flags) -> Path:
    """Returns the folder of the device plugins' sockets.

    A kubelet with --root-dir moves everything but this folder, which stays at its usual place on the host.
    """
    root = flags[options.KUBELET_DIR]
    inside = root / "device-plugins"
    if inside.is_dir() or not (root / "pod-resources").is_dir():
        return inside
    usual = resolve(flags[options.HOST_ROOT], str(options.KUBELET_DIR.default / inside.name))
    return usual if usual.is_dir() else inside


def registry_folder(flags: Flags) -> Path:
    return flags[options.KUBELET_DIR] / "plugins_registry"
