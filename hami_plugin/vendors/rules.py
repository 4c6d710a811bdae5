"""Reads the per-node rules that give some devices a policy of their own. They are the same for every vendor."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hami_plugin.config.flags import listed, matching, one_of, text, whole
from hami_plugin.config.view import ConfigView, Section
from hami_plugin.errors import ConfigError
from hami_plugin.model.policy import Mode

RULES_KEY = "devices"
_SELECTORS = ("index", "uuid", "model")
_SETTINGS = ("mode", "devicesplitcount", "resourceName")
_LONGEST_NAME = 64  # what an attribute of a ResourceSlice can hold
_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_qualified_name = matching(
    rf"{_LABEL}(\.{_LABEL})*/[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?", "a resource name such as example.com/v100"
)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One item of `devices`. It selects the devices that `ids` or `indexes` name, if they are among the `models`."""

    where: str  # its file and its path there
    ids: tuple[str, ...] | None = None  # None where the rule lacks the key
    indexes: tuple[int, ...] | None = None
    models: tuple[str, ...] | None = None
    mode: Mode | None = None
    split_count: int = 0
    resource_name: str | None = None  # empty where it names the usual resource


@dataclass(frozen=True, kw_only=True)
class DeviceRules:
    """A vendor's rules on this node, in order of precedence."""

    rules: tuple[Rule, ...] = ()
    modes: Collection[Mode] = (Mode.WHOLE, Mode.SHARED)  # that the vendor supports
    usual_mode: Mode = Mode.SHARED  # of a device that no rule selects
    configured: bool = False  # a config file was read, so an index that is missing here has been taken out


def read_rules(
    config: ConfigView,
    entries: Sequence[Section],
    *,
    usual_resources: Collection[str],
    other_resources: Collection[str] = (),
    modes: Collection[Mode] = DeviceRules.modes,
    usual_mode: Mode = Mode.SHARED,
) -> DeviceRules:
    """Reads the rules of this node's entries, which come in order of precedence. Raises ConfigError.

    `usual_resources` count the vendor's devices, and `other_resources` are the scheduler's further names for them.
    """
    sections = [section for entry in entries for section in entry.sections(RULES_KEY)]
    rules = tuple(_read_rule(section, usual_resources, other_resources) for section in sections)
    for section, rule in zip(sections, rules, strict=True):
        config.note(RULES_KEY, _summary(rule), section.where())
    return DeviceRules(rules=rules, modes=modes, usual_mode=usual_mode, configured=bool(config.readable))


def _read_rule(section: Section, usual_resources: Collection[str], other_resources: Collection[str]) -> Rule:
    section.check_keys((*_SELECTORS, *_SETTINGS), closed=True)
    if not any(key in section for key in _SELECTORS):
        raise ConfigError(f"{section.where()} selects no device; give it an index, a uuid or a model")
    if not any(key in section for key in _SETTINGS):
        raise ConfigError(f"{section.where()} sets nothing; give it a mode, a devicesplitcount or a resourceName")
    for key in (key for key, value in section.raw.items() if value is None):
        raise ConfigError(f"{section.where(key)} has no value; give it one, or remove the key")
    mode = section.get("mode", one_of(*(mode.value for mode in Mode)), "")
    name = section.get("resourceName", _extended_resource, None)
    if name in other_resources:
        raise ConfigError(f"{section.where('resourceName')} is {name}, which the scheduler uses; choose another name")
    rule = Rule(
        where=section.where(),
        ids=section.get("uuid", listed(text), None),
        indexes=section.get("index", listed(whole()), None),
        models=section.get("model", listed(text), None),
        mode=Mode(mode) if mode else None,
        split_count=section.get("devicesplitcount", whole(1, 1000), 0),
        resource_name="" if name in usual_resources else name,
    )
    if cause := contradiction(rule.mode, rule.split_count, rule.resource_name):
        raise ConfigError(f"{rule.where} contradicts itself, because {cause}; remove one of the two keys")
    return rule


def contradiction(mode: Mode | None, split_count: int, resource_name: str | None) -> str | None:
    """Says why one device cannot have all of these settings, or returns None if it can."""
    if mode is Mode.WHOLE and split_count > 1:
        return f"a whole device has one share, and devicesplitcount is {split_count}"
    if mode is Mode.MIG and split_count:
        return "the MIG profiles decide how many shares a card has, and devicesplitcount is set"
    if mode is Mode.MIG and resource_name:
        return "MIG instances are requested under the scheduler's or their profile's name, and resourceName is set"
    return None


def _extended_resource(value: object) -> str:
    """Reads a name that the kubelet accepts from a device plugin."""
    name = _qualified_name(value)
    if re.search(r"kubernetes\.io/|^requests\.", name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"a name of up to {_LONGEST_NAME} characters in a domain of your own, such as example.com/v100"
        )
    return name


def _summary(rule: Rule) -> str:
    """Describes a rule for `hami-plugin config`."""
    selectors = zip(_SELECTORS, (rule.indexes, rule.ids, rule.models), strict=True)
    settings = zip(_SETTINGS, (rule.mode, rule.split_count, rule.resource_name), strict=True)
    selected = ", ".join(f"{key} {' '.join(map(str, values))}" for key, values in selectors if values is not None)
    return f"{selected}: {', '.join(f'{key} {value}' for key, value in settings if value) or 'the usual resource'}"
