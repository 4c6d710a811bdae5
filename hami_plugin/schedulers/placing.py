"""The rules by which a scheduler picks devices, as far as `why` and `capacity` need them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from hami_plugin.model.pods import Node, Pod
from hami_plugin.schedulers.registers import Registered
from hami_plugin.text import integer

Annotations = Mapping[str, str]
# Picks `count` of the free devices that one container can use together, or none.
Linker = Callable[[Sequence[Registered], int, Node], Sequence[Registered]]


def any_devices(free: Sequence[Registered], count: int, node: Node) -> Sequence[Registered]:
    return free[:count]


def _nothing(annotations: Annotations) -> list[str]:
    return []


def listed(annotations: Annotations, key: str) -> list[str]:
    """Returns the entries of an annotation that holds a comma-separated list."""
    return [part.strip() for part in annotations.get(key, "").split(",") if part.strip()]


@dataclass(frozen=True)
class Rules:
    """What a scheduler does for every vendor. The defaults describe Kubernetes' own."""

    usual_name: str = "default-scheduler"  # in a pod's spec.schedulerName
    has_webhook: bool = False  # it completes or rejects a request, and routes the pod to the scheduler
    counts_allocatable: bool = True  # it also counts the devices' resource against the node's allocatable
    places_init_containers: bool = True
    sidecars_last: bool = True  # otherwise it takes a sidecar for a plain init container
    overlooks_later_containers: bool = False  # it can lose count of the shares of a pod's second container
    policy: str = ""  # the annotation in which a pod can ask for `mutex`
    not_checked: tuple[str, ...] = ()  # what can hold back any of its pods, and is not modelled
    hints: Mapping[str, str] = field(default_factory=dict)  # remedies, by words of the scheduler's message

    def wants_idle_device(self, annotations: Annotations) -> bool:
        return self.policy in annotations and "mutex" in listed(annotations, self.policy)


@dataclass(frozen=True)
class Placing:
    """The pod annotations and rules that steer a scheduler's choice. In a key, `{word}` stands for the vendor word."""

    ids: str = ""
    not_ids: str = ""
    types: str = ""
    not_types: str = ""
    types_take_precedence: bool = False  # a pod that has `types` has its `not_types` ignored
    mode: str = ""  # the device's must be among those that it lists
    soft: tuple[str, str] | None = None  # the key and value that ask for a soft slice
    numa: str = ""  # true asks for devices of one NUMA node
    link: Linker = any_devices
    addressable_cores: int | None = None  # of a device whose cores are handed out one by one
    enforces_quota: bool = False
    placements: Callable[[Pod], list[tuple[str, range]]] = lambda pod: []  # of partitions, by device id
    extra_resources: tuple[str, ...] = ()  # limits that the scheduler reads, and that no node offers
    one_container_a_device: bool = False  # a pod's containers never share a device
    unmodelled: Callable[[Annotations], list[str]] = _nothing  # names the pod's rules that are not evaluated

    def selector_keys(self, word: str) -> list[str]:
        soft = self.soft[0] if self.soft else ""
        keys = (self.ids, self.not_ids, self.types, self.not_types, self.mode, self.numa, soft)
        return [key.format(word=word) for key in keys if key]

    def choose(
        self, free: Sequence[Registered], count: int, annotations: Annotations, node: Node
    ) -> Sequence[Registered]:
        if annotations.get(self.numa, "").lower() in ("1", "t", "true"):
            return one_numa_node(free, count)
        return self.link(free, count, node)

    def selects(self, device: Registered, word: str, annotations: Annotations) -> bool:
        """Tells whether a pod's annotations allow the device's id, type and mode."""
        ids, not_ids, types, not_types = (
            listed(annotations, key.format(word=word)) for key in (self.ids, self.not_ids, self.types, self.not_types)
        )
        if types and self.types_take_precedence:
            not_types = []
        return (
            (not ids or device.id in ids)
            and device.id not in not_ids
            and (not types or any(part.upper() in device.type.upper() for part in types))
            and not any(part.upper() in device.type.upper() for part in not_types)
            and device.mode in annotations.get(self.mode, device.mode)
        )


def _groups(free: Sequence[Registered], key: Callable[[Registered], int]) -> list[list[Registered]]:
    return [list(group) for _, group in itertools.groupby(sorted(free, key=key), key)]


def one_numa_node(free: Sequence[Registered], count: int) -> Sequence[Registered]:
    return next((group[:count] for group in _groups(free, lambda device: device.numa) if len(group) >= count), [])


def whole_pairs(free: Sequence[Registered], count: int) -> Sequence[Registered]:
    pairs = [pair for pair in _groups(free, lambda device: device.index // 2) if len(pair) == 2]
    return [device for pair in pairs[: count // 2] for device in pair]


def run_of(free: Sequence[Registered], count: int, step: int) -> Sequence[Registered]:
    by_index = {device.index: device for device in free}
    runs = (range(start, start + count) for start in sorted(by_index) if start % step == 0)
    return next(([by_index[index] for index in run] for run in runs if all(index in by_index for index in run)), [])


def span(placement: object) -> range:
    """Returns the slices of a card that a placement covers."""
    given = placement if isinstance(placement, dict) else {}
    start, size = (min(integer(str(given.get(key))) or 0, 64) for key in ("start", "size"))
    return range(max(0, start), start + size)
