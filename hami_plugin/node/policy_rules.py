"""Works out from the config's rules which policy each device should have."""

from collections.abc import Mapping, Sequence

from hami_plugin.host.state import StateFile
from hami_plugin.model.devices import Device
from hami_plugin.model.policy import Mode, Policy
from hami_plugin.node.selection import PinnedIndexes, index_complaints, match_ids, match_models
from hami_plugin.vendors.rules import DeviceRules, Rule, contradiction


class RuleMatcher:
    """Applies rules to devices. An index stays with the device that it first matched, as in a filter."""

    def __init__(self, file: StateFile) -> None:
        self._pins = PinnedIndexes(file)

    def resolve(self, config: DeviceRules, devices: Sequence[Device]) -> tuple[dict[str, Policy], list[str]]:
        """Returns the policy of each card or chip by its id, and warnings about the rules."""
        cards = [device for device in devices if not device.parent]
        applied: dict[str, list[Rule]] = {card.id: [] for card in cards}
        warnings = []
        if cards and config.configured:
            pinned = self._pins.resolve([index for rule in config.rules for index in rule.indexes or ()], cards)
            for rule in config.rules:
                selected, complaints = _select(rule, cards, pinned)
                if selected and rule.mode and rule.mode not in config.modes:
                    complaints.append(f"{cards[0].vendor} devices have no mode {rule.mode}, so the rule is not applied")
                    selected = []
                for card in selected:
                    complaints += _conflicts(rule, applied[card.id], card)
                    applied[card.id].append(rule)
                warnings += [f"{rule.where}: {complaint}" for complaint in dict.fromkeys(complaints)]
        return {card_id: _merge(rules, config.usual_mode) for card_id, rules in applied.items()}, warnings


def _select(
    rule: Rule, cards: Sequence[Device], pinned: Mapping[int, Sequence[Device]]
) -> tuple[list[Device], list[str]]:
    """Returns the cards that a rule selects, and a complaint for each of its selectors that finds none."""
    named, complaints = match_ids(rule.ids or (), cards, "selects")
    for index in rule.indexes or ():
        named.update(card.id for card in pinned[index])
        complaints += index_complaints(index, pinned[index], "selects")
    selected = [card for card in cards if card.id in named or (rule.ids is None and rule.indexes is None)]
    if rule.models is not None:
        of_model, unmatched = match_models(rule.models, cards)
        selected = [card for card in selected if card.id in of_model]
        complaints += unmatched
    if not selected and not complaints:
        complaints.append(
            "no device of this node matches all of its selectors; compare them with `hami-plugin discover -o wide`"
        )
    return selected, complaints


def _clash(first: Rule, second: Rule) -> str | None:
    """Says why one device cannot follow both rules, or returns None if it can."""
    settings = (
        ("mode", first.mode, second.mode),
        ("devicesplitcount", first.split_count or None, second.split_count or None),
        ("resourceName", first.resource_name, second.resource_name),
    )
    for key, earlier, later in settings:
        if None not in (earlier, later) and earlier != later:
            return f"they differ in {key}"
    return contradiction(
        first.mode or second.mode, first.split_count or second.split_count, first.resource_name or second.resource_name
    )


def _conflicts(rule: Rule, earlier: Sequence[Rule], card: Device) -> list[str]:
    return [
        f"it contradicts {other.where} for {card.id} (index {card.index}), because {cause}; "
        "the other rule takes precedence, so change one of them"
        for other in earlier
        if (cause := _clash(other, rule))
    ]


def _merge(rules: Sequence[Rule], usual_mode: Mode) -> Policy:
    """Takes each setting from the first rule that has it, unless it contradicts a setting that was taken before."""
    mode: Mode | None = None
    split_count = 0
    name: str | None = None
    for rule in rules:
        if mode is None and not contradiction(rule.mode, split_count, name):
            mode = rule.mode
        if not split_count and not contradiction(mode, rule.split_count, name):
            split_count = rule.split_count
        if name is None and not contradiction(mode, split_count, rule.resource_name):
            name = rule.resource_name
    implied = Mode.SHARED if contradiction(usual_mode, split_count, name) else usual_mode
    return Policy(mode=mode or implied, split_count=split_count, resource_name=name or "")
