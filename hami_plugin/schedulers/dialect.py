"""What every dialect is made of: one row of keys and encoders for each vendor."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hami_plugin.errors import ParseError, Refusal
from hami_plugin.model import Grant, Offer, Terms
from hami_plugin.pods import Container, Pod
from hami_plugin.schedulers import segments
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import excerpt


class Alarm(NamedTuple):
    """For a scheduler that cannot see device health."""

    condition: str
    taint: str
    taints: bool
    taints_after_loss: bool = False  # once the fault has cost a pod
    cordon_taint: str | None = None  # such a scheduler cannot be told of a cordon either


@dataclass(frozen=True)
class Row:
    """In keys, `{word}` stands for the offer's vendor word."""

    terms: Terms
    domain: str  # of bind-phase and vgpu-node
    register: str
    encode: Callable[[Offer], str]
    decode: Callable[[str], list[Registered]]
    allocated: str
    to_allocate: str | None = None
    handshake: str | None = None
    lock: str | None = None
    extras: Mapping[str, Callable[[Offer], str]] = field(default_factory=dict)
    alarm: Alarm | None = None
    on_success: Mapping[str, str] = field(default_factory=dict)
    # Reads the pod's further annotations into the segments, or makes them when `allocated` is missing.
    complete: Callable[[Offer, Pod, list[Segment]], list[Segment]] = lambda offer, pod, found: found
    write_back: Callable[[Pod, Segment, Grant], dict[str, str]] = lambda pod, segment, grant: {}
    optional: frozenset[str] = frozenset()  # the extras that the scheduler can do without
    word: str = ""  # the vendor word; where keys hold it, what it starts with. By default the vendor's name
    resource: str = ""  # the usual name of a word's resource, for a word that the config does not have
    links: str | None = None  # the extra that holds the link scores
    soft_switch: str | None = None  # the extra that is "true" where a limiter slices, and cores are percentages
    placing: Placing = field(default_factory=Placing)


@dataclass
class Advert:
    """What the Node should show."""

    annotations: dict[str, str] = field(default_factory=dict)
    handshakes: set[str] = field(default_factory=set)
    conditions: dict[str, str | None] = field(default_factory=dict)  # None: must be absent
    taints: dict[str, bool] = field(default_factory=dict)  # one that is missing here stays as it is
    capacity: dict[str, int | None] = field(default_factory=dict)  # None: must be absent
    description: dict[str, dict[str, str | None]] = field(default_factory=dict)  # our own labels and annotations
    optional: set[str] = field(default_factory=set)  # annotations to leave out rather than lose the others


def _without_cordoned_shares(offer: Offer) -> Offer:
    """Every scheduler passes over a device that has no share left, and goes on counting its pods."""
    return replace(offer, devices=tuple(replace(d, shares=0) if d.cordoned else d for d in offer.devices))


@dataclass(frozen=True)
class Dialect:
    """One scheduler's protocol."""

    name: str
    rows: Mapping[str, Row]  # a vendor without one is served as if there were no scheduler
    anonymous_lock: bool = False  # the lock's value names no pod
    bypass_hint: str = ""
    config_maps: str = ""  # the label selector of those that its own install makes, under any release name
    scheduler_name: str = ""  # what a pod must name; empty where the default does, or a webhook sets it
    usual_terms: Terms = field(default_factory=Terms)  # for a vendor without a row

    @property
    def by_claims(self) -> bool:
        return self.usual_terms.by_claims

    def word_pattern(self, vendor: str) -> str:
        """Other vendors' plugins use keys of the same form, so only the word tells whose a key is."""
        return f"(?i:{re.escape(self.rows[vendor].word or vendor)}).*"

    def key_pattern(self, vendor: str, template: str) -> re.Pattern[str]:
        return re.compile(re.escape(template).replace(r"\{word\}", f"(?P<word>{self.word_pattern(vendor)})"))

    def terms(self, vendor: str) -> Terms:
        return self.rows[vendor].terms if vendor in self.rows else self.usual_terms

    def register_keys(self, offers: Iterable[Offer]) -> set[str]:
        return {self.rows[offer.vendor].register.format(word=offer.word) for offer in offers}

    def advert(self, offers: Iterable[Offer], cost_a_pod: Collection[str] = ()) -> Advert:
        """`cost_a_pod` are the devices whose present fault has made a pod fail."""
        advert = Advert()
        for offer in offers:
            if not offer.scheduled:
                continue
            row = self.rows[offer.vendor]
            advert.annotations[row.register.format(word=offer.word)] = row.encode(_without_cordoned_shares(offer))
            advert.annotations |= {key: write(offer) for key, write in row.extras.items()}
            advert.optional |= row.optional
            if row.handshake:
                advert.handshakes.add(row.handshake.format(word=offer.word))
            if row.alarm:
                faults = "; ".join(f"{device.id}: {device.fault}" for device in offer.devices if device.fault)
                if row.alarm.cordon_taint:
                    advert.taints[row.alarm.cordon_taint] = any(device.cordoned for device in offer.devices)
                advert.conditions[row.alarm.condition] = faults[:1000] or None
                if not faults or not row.alarm.taints_after_loss:
                    advert.taints[row.alarm.taint] = bool(faults) and row.alarm.taints
                elif any(device.id in cost_a_pod for device in offer.devices):
                    advert.taints[row.alarm.taint] = True
        return advert

    def assignment(self, offer: Offer, siblings: Collection[str], pod: Pod, container: Container) -> Segment:
        """A container's segment, with memory in MiB. `siblings` are the resources that share the annotation."""
        row = self.rows[offer.vendor]
        key = row.allocated.format(word=offer.word)
        try:
            found = row.complete(offer, pod, segments.decode(pod.annotations.get(key, "")))
        except ParseError as error:
            raise Refusal(f"its assignment cannot be read: {error}; leave these annotations to the scheduler") from None
        if not found:
            raise Refusal(f"its pod has no assignment in the annotation {key}. {self.bypass_hint}")
        if (node := pod.annotations.get(f"{row.domain}/vgpu-node", pod.node)) != pod.node:
            raise Refusal(f"its assignment was made for the node {excerpt(node)}; remove spec.nodeName from the pod")
        paired = segments.pair(found, pod.containers, siblings, offer.memory_resource)
        segment = paired.get(container.name) or segments.borrow(container, offer.resource, paired, pod.containers)
        if offer.memory_unit_mib == 1:
            return segment
        shares = (replace(share, memory_mib=share.memory_mib * offer.memory_unit_mib) for share in segment.shares)
        return segment._replace(shares=tuple(shares))

    def served(self, offer: Offer, pod: Pod, segment: Segment, grant: Grant) -> dict[str, str]:
        """The pod annotations that record one served container."""
        row = self.rows[offer.vendor]
        changes = row.write_back(pod, segment, grant)
        if row.to_allocate:
            allocated = pod.annotations[row.allocated.format(word=offer.word)]
            changes[row.to_allocate.format(word=offer.word)] = segments.consume(allocated, segment.position)
        return changes

    def others_pending(self, pod: Pod, ours: Sequence[Offer]) -> bool:
        """Whether a plugin for some other vendor has yet to serve the pod."""
        own = {(self.rows[offer.vendor].to_allocate or "").format(word=offer.word) for offer in ours}
        return any(
            key.endswith("devices-to-allocate") and key not in own and value.strip(";:,0")
            for key, value in pod.annotations.items()
        )

    def ending(self, offers: Iterable[Offer], success: bool) -> dict[str, str]:
        changes: dict[str, str] = {}
        for row in (self.rows[offer.vendor] for offer in offers):
            changes[f"{row.domain}/bind-phase"] = "success" if success else "failed"
            changes |= row.on_success if success else {}
        return changes
