"""Finds config that the installer expects and the daemon cannot see."""

from collections.abc import Collection, Sequence

from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.config.sources import Source

OVERRIDE = "or set HAMI_PLUGIN_ALLOW_WIDENING=true if built-in values are meant"
# HAMi's chart names its two ConfigMaps after the release, with these endings.
_DEVICE_SUFFIX, _NODE_SUFFIX = "-scheduler-device", "-device-plugin"


def empty_mounts(flags: Flags, sources: Sequence[Source], kinds: Collection[str] = ("device", "node")) -> str | None:
    """Describes a kind of config for which folders were given and no file was found.

    An optional ConfigMap of the wrong name or namespace is mounted as an empty folder, which the daemon cannot tell
    from a cluster that has none. So the installer has to say that there is none, by giving no folder.
    """
    device = [path for path in flags[options.CONFIG_FILE] if path.is_dir()]
    node = [path for path in flags[options.NODE_CONFIG_FILE] if path.is_dir()]
    # HAMi makes no node config while its own plugin is off. Its device config shows that we look at the right release.
    siblings = {
        folder.name.removesuffix(_DEVICE_SUFFIX) + _NODE_SUFFIX
        for folder in device
        if folder.name.endswith(_DEVICE_SUFFIX) and any(source.is_within(str(folder)) for source in sources)
    }
    has_node_config = any(source.per_node for source in sources)
    if "device" in kinds and device and all(source.per_node for source in sources):
        kind, folders = "device", device
    elif "node" in kinds and node and not has_node_config and siblings.isdisjoint(folder.name for folder in node):
        kind, folders = "node", node
    else:
        return None
    return (
        f"there is no {kind} config in {' or '.join(map(str, folders))}, and the missing config may hide devices or "
        f"limit shares. Install the chart in the namespace of its ConfigMap with `--set configMaps.{kind}=NAME`, set "
        f"that value to [] if there is no such config, {OVERRIDE}"
    )
