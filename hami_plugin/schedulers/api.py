"""A scheduler as the daemon sees it: the annotation keys and encoders that it uses for each vendor."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hami_plugin.errors import ParseError, Refusal
from hami_plugin.model.allocation import ContainerEdits
from hami_plugin.model.description import DesiredNode
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Container, Pod
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.schedulers import segments
from hami_plugin.schedulers.placing import Placing, Rules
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
class SchedulerKeys:
    """In keys, `{word}` stands for the offer's vendor word."""

    capabilities: SchedulerCapabilities
    domain: str  # of bind-phase and vgpu-node
    register: str
    encode: Callable[[Resource], str]
    decode: Callable[[str], list[Registered]]
    allocated: str
    to_allocate: str | None = None
    handshake: str | None = None
    lock: str | None = None
    extras: Mapping[str, Callable[[Resource], str]] = field(default_factory=dict)
    alarm: Alarm | None = None
    on_success: Mapping[str, str] = field(default_factory=dict)
    # Reads the pod's further annotations into the segments, or makes them when `allocated` is missing.
    complete: Callable[[Resource, Pod, list[Segment]], list[Segment]] = lambda resource, pod, found: found
    write_back: Callable[[Pod, Segment, ContainerEdits], dict[str, str]] = lambda pod, segment, edits: {}
    optional: frozenset[str] = frozenset()  # the extras that the scheduler can do without
    word: str = ""  # the vendor word; where keys hold it, what it starts with. By default the vendor's name
    resource: str = ""  # the usual name of a word's resource, for a word that the config does not have
    links: str | None = None  # the extra that holds the link scores
    soft_switch: str | None = None  # the extra that is "true" where a limiter slices, and cores are percentages
    placing: Placing = field(default_factory=Placing)


def _without_cordoned_shares(resource: Resource) -> Resource:
    """Every scheduler passes over a device that has no share left, and goes on counting its pods."""
    return replace(resource, devices=tuple(replace(d, shares=0) if d.cordoned else d for d in resource.devices))


@dataclass(frozen=True)
class Scheduler:
    """One scheduler's protocol."""

    name: str
    vendor_keys: Mapping[str, SchedulerKeys] = field(
        default_factory=dict
    )  # a vendor without one is served as if there were no scheduler
    anonymous_lock: bool = False  # the lock's value names no pod
    bypass_hint: str = ""
    has_config_maps: bool = False  # its own install makes ConfigMaps that hide devices or limit shares
    scheduler_name: str = ""  # what a pod must name; empty where the default does, or a webhook sets it
    default_capabilities: SchedulerCapabilities = field(
        default_factory=SchedulerCapabilities
    )  # for a vendor without keys
    rules: Rules = field(default_factory=Rules)
    uses_dra: bool = False  # the kubelet asks through DRA, and not through the device plugin API

    def with_keys(self, vendor_keys: Mapping[str, SchedulerKeys]) -> "Scheduler":
        return replace(self, vendor_keys=vendor_keys)

    def word_pattern(self, vendor: str) -> str:
        """Other vendors' plugins use keys of the same form, so only the word tells whose a key is."""
        return f"(?i:{re.escape(self.vendor_keys[vendor].word or vendor)}).*"

    def key_pattern(self, vendor: str, template: str) -> re.Pattern[str]:
        return re.compile(re.escape(template).replace(r"\{word\}", f"(?P<word>{self.word_pattern(vendor)})"))

    def has_key(self, vendor: str, key: str, templates: Iterable[str], resources: Iterable[Resource]) -> bool:
        """Tells whether a Node annotation is the vendor's by one of the templates, with a usual or a present word."""
        words = [resource.word for resource in resources if resource.vendor == vendor]
        return any(
            self.key_pattern(vendor, template).fullmatch(key) or key in [template.format(word=word) for word in words]
            for template in templates
        )

    def capabilities(self, vendor: str) -> SchedulerCapabilities:
        return self.vendor_keys[vendor].capabilities if vendor in self.vendor_keys else self.default_capabilities

    def register_keys(self, resources: Iterable[Resource]) -> set[str]:
        return {self.vendor_keys[resource.vendor].register.format(word=resource.word) for resource in resources}

    def desired_node(self, resources: Iterable[Resource], cost_a_pod: Collection[str] = ()) -> DesiredNode:
        """`cost_a_pod` are the devices whose present fault has made a pod fail."""
        desired_node = DesiredNode()
        for resource in resources:
            if not resource.scheduled:
                continue
            keys = self.vendor_keys[resource.vendor]
            desired_node.annotations[keys.register.format(word=resource.word)] = keys.encode(
                _without_cordoned_shares(resource)
            )
            desired_node.annotations |= {key: write(resource) for key, write in keys.extras.items()}
            desired_node.optional |= keys.optional
            if keys.handshake:
                desired_node.handshakes.add(keys.handshake.format(word=resource.word))
            if keys.alarm:
                faults = "; ".join(f"{device.id}: {device.fault}" for device in resource.devices if device.fault)
                if keys.alarm.cordon_taint:
                    desired_node.taints[keys.alarm.cordon_taint] = any(device.cordoned for device in resource.devices)
                desired_node.conditions[keys.alarm.condition] = faults[:1000] or None
                if not faults or not keys.alarm.taints_after_loss:
                    desired_node.taints[keys.alarm.taint] = bool(faults) and keys.alarm.taints
                elif any(device.id in cost_a_pod for device in resource.devices):
                    desired_node.taints[keys.alarm.taint] = True
        return desired_node

    def assignment(self, resource: Resource, siblings: Collection[str], pod: Pod, container: Container) -> Segment:
        """A container's segment, with memory in MiB. `siblings` are the resources that share the annotation."""
        keys = self.vendor_keys[resource.vendor]
        key = keys.allocated.format(word=resource.word)
        try:
            found = keys.complete(resource, pod, segments.decode(pod.annotations.get(key, "")))
        except ParseError as error:
            raise Refusal(f"its assignment cannot be read: {error}; leave these annotations to the scheduler") from None
        if not found:
            raise Refusal(f"its pod has no assignment in the annotation {key}. {self.bypass_hint}")
        if (node := pod.annotations.get(f"{keys.domain}/vgpu-node", pod.node)) != pod.node:
            raise Refusal(f"its assignment was made for the node {excerpt(node)}; remove spec.nodeName from the pod")
        paired = segments.pair(found, pod.containers, siblings, resource.memory_resource)
        segment = paired.get(container.name) or segments.borrow(container, resource.name, paired, pod.containers)
        if resource.memory_unit_mib == 1:
            return segment
        shares = (replace(share, memory_mib=share.memory_mib * resource.memory_unit_mib) for share in segment.shares)
        return segment._replace(shares=tuple(shares))

    def served(self, resource: Resource, pod: Pod, segment: Segment, edits: ContainerEdits) -> dict[str, str]:
        """The pod annotations that record one served container."""
        keys = self.vendor_keys[resource.vendor]
        changes = keys.write_back(pod, segment, edits)
        if keys.to_allocate:
            allocated = pod.annotations[keys.allocated.format(word=resource.word)]
            changes[keys.to_allocate.format(word=resource.word)] = segments.consume(allocated, segment.position)
        return changes

    def others_pending(self, pod: Pod, ours: Sequence[Resource]) -> bool:
        """Whether a plugin for some other vendor has yet to serve the pod."""
        own = {(self.vendor_keys[resource.vendor].to_allocate or "").format(word=resource.word) for resource in ours}
        return any(
            key.endswith("devices-to-allocate") and key not in own and value.strip(";:,0")
            for key, value in pod.annotations.items()
        )

    def ending(self, resources: Iterable[Resource], success: bool) -> dict[str, str]:
        changes: dict[str, str] = {}
        for keys in (self.vendor_keys[resource.vendor] for resource in resources):
            changes[f"{keys.domain}/bind-phase"] = "success" if success else "failed"
            changes |= keys.on_success if success else {}
        return changes
