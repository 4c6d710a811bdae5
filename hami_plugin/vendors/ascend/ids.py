"""Which id each chip is published under.

Early plugins called chips `<word>-<physical id>`, and schedulers account running pods by that text.
Publishing die ids beside such pods would make their chips look free.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hami_plugin.model.allocation import IdsInUse
from hami_plugin.vendors.ascend.chips import Chip


@dataclass(frozen=True)
class IdForm:
    """How one chip was last published."""

    early: bool = False
    improvised: bool = False  # early only because its die id could not be read


def settle_forms(
    chips: Sequence[Chip], before: Mapping[str, IdForm], early_ids: Mapping[str, str], held: IdsInUse
) -> dict[str, IdForm]:
    """Chooses each chip's form of id, keeping the one that running pods use. All mappings are by chip key."""
    in_use = held.ids | {unit.rpartition("-")[0] for unit in held.ids}
    forms = {chip.key: before.get(chip.key, IdForm()) for chip in chips}
    inherited = any(early_ids[key] in in_use and not form.improvised for key, form in forms.items())
    for chip in chips:
        form = forms[chip.key]
        if chip.die_id is None:
            forms[chip.key] = IdForm(True, form.improvised or not (form.early or inherited))
        elif early_ids[chip.key] in in_use or (inherited and chip.die_id not in in_use):
            forms[chip.key] = IdForm(True, form.improvised)
        elif chip.die_id in in_use or held.complete:
            forms[chip.key] = IdForm()
    return forms
