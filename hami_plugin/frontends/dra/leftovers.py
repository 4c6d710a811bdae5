"""Finds what a device plugin has left on the Node, so that no scheduler goes on sending pods for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin.status_resources import StatusResources
from hami_plugin.frontends.dra.rivals import DevicePlugins, PluginResources
from hami_plugin.host.state import StateDirectory
from hami_plugin.model.description import DesiredNode, Metadata
from hami_plugin.model.pods import Node
from hami_plugin.schedulers import handshake
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.vendors.registry import all_schedulers


class Leftovers:
    """The registers, alarms and resources that a vendor has on the Node under any scheduler but DRA."""

    def __init__(self, flags: Flags, state: StateDirectory, plugins: DevicePlugins) -> None:
        self._schedulers: Sequence[Scheduler] = all_schedulers(flags)
        self._state = state
        self._plugins = plugins

    def removal(self, node: Node, free: Mapping[str, PluginResources], all_free: bool) -> DesiredNode:
        """Returns what to remove of the `free` vendors, which no device plugin serves and none of its pods holds."""
        desired = DesiredNode()
        annotations: dict[str, str | None] = {}
        for scheduler in self._schedulers:
            for vendor in free.keys() & scheduler.vendor_keys.keys():
                row = scheduler.vendor_keys[vendor]
                for key, value in node.annotations.items():
                    # A scheduler writes its request on every node, and would write it again.
                    answer = [row.handshake] if row.handshake and handshake.is_answer(value) else []
                    if scheduler.has_key(vendor, key, [row.register, *row.extras, *answer], free[vendor].resources):
                        annotations[key] = None
                if row.alarm:
                    desired.conditions[row.alarm.condition] = None
                    desired.taints |= dict.fromkeys(filter(None, (row.alarm.taint, row.alarm.cordon_taint)), False)
        # A name that stays at 0 keeps a plain limit from becoming a claim.
        names = {name for name in node.capacity if any(served.has_name(name) for served in free.values())}
        if all_free:
            in_status = StatusResources(self._state)
            names |= node.capacity.keys() & (in_status.names | in_status.total_names)
        if recorded := self._plugins.checkpoint.read():
            names -= recorded.resources  # the kubelet writes these back for five minutes after their plugin has left
        desired.capacity = dict.fromkeys(names)
        desired.description = {"annotations": annotations}
        return desired


def with_description(removal: DesiredNode, metadata: Metadata) -> DesiredNode:
    """Adds this daemon's own labels and annotations."""
    annotations = removal.description["annotations"] | metadata.get("annotations", {})
    return replace(removal, description=metadata | {"annotations": annotations})
