"""The per-node setting that hides devices, which both upstream formats share."""

from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.config.flags import listed, text, whole
from hami_plugin.config.view import ConfigView, Section


class DeviceFilter(NamedTuple):
    """The devices that the operator keeps for other uses, as the config names them."""

    ids: tuple[str, ...] = ()
    indexes: tuple[int, ...] = ()
    configured: bool = False  # a config file was read, so an index that is missing here has been taken out


def read_filter(config: ConfigView, entries: Sequence[Section]) -> DeviceFilter:
    blocks = [entry.section("filterDevices") for entry in entries]
    for block in blocks:
        block.check_keys(("uuid", "index"), closed=True)
    ids: tuple[str, ...] = config.pick("filterDevices.uuid", listed(text), (), *((block, "uuid") for block in blocks))
    indexes: tuple[int, ...] = config.pick(
        "filterDevices.index", listed(whole()), (), *((block, "index") for block in blocks)
    )
    # Whichever of a node's repeated entries wins, each was written to keep its devices from pods.
    named = [block for entry, block in zip(entries, blocks, strict=True) if "name" in entry]
    ids += tuple(uuid for block in named if "uuid" in block for uuid in block.require("uuid", listed(text)))
    indexes += tuple(index for block in named if "index" in block for index in block.require("index", listed(whole())))
    return DeviceFilter(ids, indexes, configured=bool(config.readable))
