"""Reasons to think that a new install would offer more than its operator meant. Pure functions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hami_plugin.config.view import BUILT_IN
from hami_plugin.errors import ParseError
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.model.pods import Json
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.schedulers.api import Scheduler, SchedulerKeys

_OVERRIDE = "or set HAMI_PLUGIN_ALLOW_WIDENING=true if built-in values are meant"
_MEMORY_SLACK = 1.05  # plugins measure a card's memory in slightly different ways


class GivenConfig(NamedTuple):
    """What the operator has given a vendor."""

    shared_file: bool
    per_node_file: bool
    any_setting: bool

    @classmethod
    def of(cls, configured: ConfiguredVendor) -> "GivenConfig":
        kinds = {source.per_node for source in configured.sources or ()}
        origins = {each.origin for each in configured.view.effective} - {BUILT_IN, "per-node files"}
        return cls(False in kinds, True in kinds, bool(origins))


def unread_config_maps(told: GivenConfig, scheduler: Scheduler, config_maps: Sequence[Json]) -> str | None:
    """The scheduler's install has ConfigMaps of a kind of which the daemon was given none."""
    lacking = {
        **({} if told.shared_file else {"device-config.yaml": "device"}),
        **({} if told.per_node_file else {"config.json": "node"}),
    }
    found = [
        (each["metadata"], value)
        for each in config_maps
        for key, value in lacking.items()
        if key in each.get("data", {})
    ]
    if not found:
        return None
    namespace = found[0][0]["namespace"]
    values = ",".join(
        f"configMaps.{value}={about['name']}" for about, value in found if about["namespace"] == namespace
    )
    return (
        f"{scheduler.name}'s ConfigMaps in {namespace} may hide devices or limit shares, and this daemon does not read "
        f"them; install the chart with `-n {namespace} --set {values}`, {_OVERRIDE}"
    )


def wider_than_before(
    told: GivenConfig, row: SchedulerKeys, resource: Resource, annotations: Mapping[str, str]
) -> str | None:
    """Against the register that the previous plugin left on the Node."""
    key = row.register.format(word=resource.word)
    try:
        before = [device for device in row.decode(annotations.get(key, "")) if device.count]
        after = row.decode(row.encode(resource))
    except ParseError:
        return None
    # No setting narrows an offer of whole devices or cores, and a register of other hardware says nothing.
    if resource.unit_kind is not UnitKind.SHARE or not any(resource.find(device.id) for device in before):
        return None
    sizes = [("devices", len(before), len(after))] if not told.per_node_file else []
    if not told.any_setting:
        sizes.append(("shares a device", max(d.count for d in before), max(d.count for d in after)))
        if max(d.memory for d in after) > _MEMORY_SLACK * max(d.memory for d in before) > 0:
            sizes.append(("of memory a device", max(d.memory for d in before), max(d.memory for d in after)))
    grown = [f"{old} {what} where this one would offer {new}" for what, old, new in sizes if new > old]
    if not grown:
        return None
    return (
        f"by {key} the previous plugin offered {' and '.join(grown)}; give the daemon that plugin's config files "
        f"(the chart's configMaps), {_OVERRIDE}"
    )


def objection(
    configured: ConfiguredVendor,
    resources: Sequence[Resource],
    scheduler: Scheduler,
    annotations: Mapping[str, str],
    config_maps: Sequence[Json],
) -> str | None:
    told = GivenConfig.of(configured)
    scheduled = [resource for resource in resources if resource.scheduled and resource.vendor == configured.name]
    reasons = [unread_config_maps(told, scheduler, config_maps) if scheduled else None]
    reasons += [
        wider_than_before(told, scheduler.rows[resource.vendor], resource, annotations) for resource in scheduled
    ]
    return next(filter(None, reasons), None)
