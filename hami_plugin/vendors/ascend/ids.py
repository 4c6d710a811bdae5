"""Which id each chip is published under.

Early plugins called chips `<word>-<physical id>`, and schedulers account running pods by that text.
Publishing die ids beside such pods would make their chips look free.
"""

from collections.abc import Mapping, Sequence

from hami_plugin.model import Held
from hami_plugin.vendors.ascend.chips import Chip


def settle_forms(chips: Sequence[Chip], early_ids: Mapping[str, str], held: Held) -> None:
    """Sets `early` and `improvised` on each chip. `early_ids` is by chip key."""
    in_use = held.ids | {unit.rpartition("-")[0] for unit in held.ids}
    inherited = any(early_ids[chip.key] in in_use and not chip.improvised for chip in chips)
    for chip in chips:
        if chip.die_id is None:
            chip.improvised = chip.improvised or not (chip.early or inherited)
            chip.early = True
        elif early_ids[chip.key] in in_use:
            chip.early = True
        elif chip.die_id in in_use:
            chip.early = chip.improvised = False
        elif inherited:
            chip.early = True
        elif held.complete:
            chip.early = chip.improvised = False
