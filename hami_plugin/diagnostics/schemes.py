"""The ways in which a Node can list its devices, from every scheduler's keys and every vendor's config."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from hami_plugin.config.flags import Flags
from hami_plugin.config.view import ConfigView
from hami_plugin.model.description import DEVICES
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.schedulers import registry
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.schedulers.placing import Rules
from hami_plugin.vendors.registry import VENDORS, all_schedulers


@dataclass(frozen=True)
class Scheme:
    """One vendor's annotations under one scheduler."""

    scheduler: str
    vendor: str
    keys: SchedulerKeys
    pattern: re.Pattern[str]  # of its register's key
    families: tuple[Family, ...]
    bypass_hint: str = ""
    scheduler_name: str = ""
    rules: Rules = field(default_factory=Rules)
    other_readers: Mapping[str, "Scheme"] = field(default_factory=dict)  # of the same register, by schedulerName

    def family(self, word: str) -> Family:
        """Returns the family of a vendor word. One that the config lacks gets its usual resource, or none."""
        named = (family for family in self.families if family.word == word)
        return next(named, None) or Family(word, self.keys.resource.format(word=word))


def schemes(config: ConfigView) -> list[Scheme]:
    """Returns a scheme for each register. Where two schedulers read the same key, the first holds the other."""
    found: dict[tuple[str, str], Scheme] = {}
    for scheduler in all_schedulers(Flags()):
        for vendor, keys in scheduler.vendor_keys.items():
            # A scheduler that renames the resources has a config of its own, which is not the one that we were given.
            view = ConfigView((), config.flags, "", {}) if keys.capabilities.defaults else config
            families = tuple(VENDORS[vendor].families(view, keys.capabilities))
            pattern = scheduler.key_pattern(vendor, keys.register)
            scheme = Scheme(
                scheduler=scheduler.name,
                vendor=vendor,
                keys=keys,
                pattern=pattern,
                families=families,
                bypass_hint=scheduler.bypass_hint,
                scheduler_name=scheduler.scheduler_name,
                rules=scheduler.rules,
            )
            if first := found.get((vendor, keys.register)):
                scheme = replace(first, other_readers={**first.other_readers, scheduler.rules.usual_name: scheme})
            found[vendor, keys.register] = scheme
    return list(found.values())


def unscheduled(vendor: str) -> Scheme:
    """Returns the scheme of devices that only our own annotation lists."""
    keys = SchedulerKeys(
        SchedulerCapabilities(), "", DEVICES, encode=lambda resource: "", decode=lambda text: [], allocated=""
    )
    return Scheme("none", vendor, keys, re.compile(re.escape(DEVICES)), ())


def claimed(vendor: str) -> Scheme:
    """Returns the scheme of devices in ResourceSlices. Our own annotation lists them too, faulty ones included."""
    plain = unscheduled(vendor)
    keys = replace(plain.keys, capabilities=registry.DRA)
    return replace(plain, scheduler="dra", keys=keys)


def lock_keys(known: Iterable[Scheme]) -> list[str]:
    return sorted({scheme.keys.lock for scheme in known if scheme.keys.lock})
