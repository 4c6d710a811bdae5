"""Node labels under another project's prefix, which we set only where no other program does.

Invariant: such a label is ours only while our annotation records its present value and Node Feature Discovery does not
list it. No other is changed or removed.
"""

from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode

from hami_plugin.model.pods import Node

RECORD = "hami-plugin.io/labels"
_NFD_RECORD = "nfd.node.kubernetes.io/feature-labels"  # an instance with a name puts that in front


def _of_feature_discovery(node: Node) -> set[str]:
    return {key for name, keys in node.annotations.items() if name.endswith(_NFD_RECORD) for key in keys.split(",")}


def ours(node: Node) -> dict[str, str]:
    """Returns the labels that we have set and that nobody has taken over since."""
    taken = _of_feature_discovery(node)
    recorded = parse_qsl(node.annotations.get(RECORD, ""))
    return {key: value for key, value in recorded if node.labels.get(key) == value and key not in taken}


def plan(node: Node, wanted: Mapping[str, str | None]) -> tuple[dict[str, str | None], str | None]:
    """Returns those of the wanted labels that we may write, with None for one to remove, and the new record."""
    owned = ours(node)
    taken = _of_feature_discovery(node) | (node.labels.keys() - owned.keys())
    allowed = {key: value for key, value in wanted.items() if key not in taken}
    kept = sorted((key, value) for key, value in {**owned, **allowed}.items() if value)
    return allowed, urlencode(kept, safe="/") or None
