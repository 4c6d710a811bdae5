"""Finds reasons to think that a new install would offer more than its operator meant."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.config.flags import Flags
from hami_plugin.config.required import OVERRIDE, empty_mounts
from hami_plugin.config.view import BUILT_IN
from hami_plugin.errors import ParseError
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.schedulers.api import Scheduler, SchedulerKeys

_MEMORY_SLACK = 1.05  # plugins measure a card's memory in slightly different ways


class GivenConfig(NamedTuple):
    """What the operator has given a vendor."""

    per_node_file: bool
    any_setting: bool

    @classmethod
    def of(cls, configured: ConfiguredVendor) -> "GivenConfig":
        origins = {setting.origin for setting in configured.view.effective} - {BUILT_IN, "per-node files"}
        return cls(per_node_file=any(source.per_node for source in configured.sources or ()), any_setting=bool(origins))


def wider_than_before(
    given: GivenConfig, keys: SchedulerKeys, resource: Resource, annotations: Mapping[str, str]
) -> str | None:
    """Describes how a resource exceeds the register that the previous plugin left on the Node."""
    key = keys.register.format(word=resource.word)
    try:
        before = [device for device in keys.decode(annotations.get(key, "")) if device.count]
        after = keys.decode(keys.encode(resource))
    except ParseError:
        return None
    # No setting narrows a resource of whole devices or cores, and a register of other hardware says nothing.
    if resource.unit_kind is not UnitKind.SHARE or not any(resource.find(device.id) for device in before):
        return None
    sizes = [("devices", len(before), len(after))] if not given.per_node_file else []
    if not given.any_setting:
        sizes.append(("shares a device", max(d.count for d in before), max(d.count for d in after)))
        if max(d.memory for d in after) > _MEMORY_SLACK * max(d.memory for d in before) > 0:
            sizes.append(("of memory a device", max(d.memory for d in before), max(d.memory for d in after)))
    grown = [f"{old} {what} where this one would offer {new}" for what, old, new in sizes if new > old]
    if not grown:
        return None
    return (
        f"by {key} the previous plugin offered {' and '.join(grown)}; give the daemon that plugin's config files "
        f"(the chart's configMaps), {OVERRIDE}"
    )


def objection(
    flags: Flags,
    configured: ConfiguredVendor,
    resources: Sequence[Resource],
    scheduler: Scheduler,
    annotations: Mapping[str, str],
) -> str | None:
    """Returns the first reason not to offer this vendor's resources on a new node, with its remedy."""
    given = GivenConfig.of(configured)
    scheduled = [resource for resource in resources if resource.scheduled and resource.vendor == configured.name]
    reasons = [empty_mounts(flags, configured.sources or ()) if scheduled and scheduler.has_config_maps else None]
    reasons += [
        wider_than_before(given, scheduler.vendor_keys[resource.vendor], resource, annotations)
        for resource in scheduled
    ]
    return next(filter(None, reasons), None)
