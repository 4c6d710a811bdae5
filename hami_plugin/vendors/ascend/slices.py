"""Checks that a share of a chip is one that can be enforced."""

from collections.abc import Collection
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import Share
from hami_plugin.text import excerpt
from hami_plugin.vendors.ascend.config import ChipSpec


def wants_soft(share: Share, spec: ChipSpec, node_is_soft: bool) -> bool:
    """Tells whether a share is soft. One that names no mode follows the node, as the scheduler sends it to either."""
    follows_node = not share.details.get("mode") and share.memory_mib < spec.memory_mib
    return bool(share.details.get("soft")) or (node_is_soft and follows_node)


def validate_soft(share: Share, node_is_soft: bool) -> Share:
    """Returns the share as a soft slice. Raises Refusal if the node cannot limit it."""
    if not node_is_soft:
        raise Refusal(
            "it asks for soft slicing (huawei.com/vnpu-mode: hami-core), but this node slices by template; "
            "remove the annotation or set hami-vnpu-core for the node"
        )
    if share.memory_mib <= 0:
        raise Refusal("its soft share has no memory limit; request the chip's memory resource")
    return replace(share, details={"soft": True, "template": None})


def validate_template(share: Share, spec: ChipSpec, supported: Collection[str] | None, node_is_soft: bool) -> Share:
    """Returns the share with its template. Raises Refusal if that is larger than the scheduler charged for."""
    fitting = [template.name for template in spec.templates if template.memory_mib <= share.memory_mib]
    whole = share.memory_mib >= spec.memory_mib
    name = share.details.get("temp", None if whole or not fitting else fitting[-1]) or None
    if name is None:
        if not whole:
            raise Refusal(f"it is assigned {share.memory_mib} MiB but no template, so it would get the whole chip")
    elif name not in fitting:
        known = ", ".join(f"{template.name} ({template.memory_mib} MiB)" for template in spec.templates) or "none"
        raise Refusal(
            f"the template {excerpt(name)} is unknown or larger than its {share.memory_mib} MiB; "
            f"the configured ones are {known}"
        )
    elif supported is not None and name not in supported:
        raise Refusal(f"the driver has no template {name}, only {', '.join(supported)}; correct the device config")
    elif node_is_soft:
        raise Refusal(
            "it asks for a template, which a chip in soft-slicing mode cannot make; "
            "set the annotation huawei.com/vnpu-mode to hami-core or remove it, or ask for a whole chip"
        )
    return replace(share, details={"soft": False, "template": name})
