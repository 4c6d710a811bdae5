"""The devices that the scheduler can allocate on each node, with what claims already take of them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hami_plugin.diagnostics.dra.specs import Request
from hami_plugin.errors import ParseError
from hami_plugin.model.claims import ResourceClaim, ResourceSlice
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.devices import MIB
from hami_plugin.model.pods import Json, quantity
from hami_plugin.text import excerpt
from hami_plugin.vendors.dra import CORES, MEMORY


class Capacity(NamedTuple):
    """One of a device's amounts, with its `requestPolicy`."""

    total: int
    default: int
    valid_values: tuple[int, ...] = ()
    least: int = 0
    most: int | None = None
    step: int = 1

    @classmethod
    def parse(cls, raw: Json) -> "Capacity":
        policy = raw.get("requestPolicy") or {}
        valid_range = policy.get("validRange") or {}
        return cls(
            total=quantity(raw.get("value")),
            default=quantity(policy.get("default", raw.get("value"))),
            valid_values=tuple(sorted(map(quantity, policy.get("validValues") or ()))),
            least=quantity(valid_range.get("min")),
            most=quantity(valid_range["max"]) if "max" in valid_range else None,
            step=quantity(valid_range.get("step")) or 1,
        )

    @property
    def largest(self) -> int:
        """Returns the most that one request can get."""
        limits = (self.total, self.most, *self.valid_values[-1:])
        return min(limit for limit in limits if limit is not None)

    def consumed_by(self, asked: int | None) -> int:
        """Returns what a request books: the default if it names no amount, or else its amount rounded up."""
        if asked is None:
            return self.default
        if self.valid_values:
            return next((value for value in self.valid_values if value >= asked), asked)
        return self.least + -(-max(0, asked - self.least) // self.step) * self.step


@dataclass(eq=False, slots=True)
class Device:
    """One entry of a ResourceSlice."""

    driver: str
    name: str
    attributes: Mapping[str, Json]  # under the names that the slice gives them
    capacity: Mapping[str, Capacity]
    shareable: bool = False
    taints: Sequence[Json] = ()
    is_padding: bool = False  # it stands for all the placeholders at the start of its slice
    has_other_rules: bool = False  # counters or binding conditions, which are not modelled
    summary: DeviceSummary | None = None  # what its node says of it, if the device is one of ours
    withdrawn: bool = False  # no slice lists it, as where the API server drops taints, so it has no attributes
    held_whole: bool = False
    consumed: Counter[str] = field(default_factory=Counter)
    holders: list[str] = field(default_factory=list)

    def attribute(self, name: str) -> Json | None:
        """Returns an attribute by its full name. One of the driver's own domain may be listed without that."""
        return self.attributes.get(name) or self.attributes.get(name.removeprefix(f"{self.driver}/"))

    def needs(self, request: Request) -> dict[str, int]:
        """Returns how much of each capacity the request would book."""
        asked = dict(request.capacity)
        return {name: capacity.consumed_by(asked.get(name)) for name, capacity in self.capacity.items()}

    def untolerated_taint(self, request: Request) -> Json | None:
        taints = (taint for taint in self.taints if taint.get("effect") != "None")
        return next((taint for taint in taints if not any(rule.tolerates(taint) for rule in request.tolerations)), None)


def newest(slices: Sequence[ResourceSlice]) -> list[ResourceSlice]:
    """Leaves out the slices that a later generation of their pool has replaced, as the scheduler does."""
    latest: dict[tuple[str, str], int] = {}
    for listing in slices:
        pool = listing.driver, listing.spec["pool"].get("name")
        latest[pool] = max(latest.get(pool, 0), listing.generation)
    return [entry for entry in slices if entry.generation == latest[entry.driver, entry.spec["pool"].get("name")]]


class Inventory:
    """Builds each node's devices when they are first needed. The node `""` has those that several nodes can reach."""

    def __init__(
        self,
        slices: Sequence[ResourceSlice],
        claims: Mapping[str, ResourceClaim],
        described: Mapping[str, Mapping[tuple[str, str], DeviceSummary]],
    ) -> None:
        """`described` has each node's own devices, by driver and name."""
        self._described = described
        self._slices: dict[str, list[ResourceSlice]] = {}
        for listing in newest(slices):
            self._slices.setdefault(listing.node, []).append(listing)
        self._users: dict[tuple[str, str, str], list[tuple[str, Mapping[str, int]]]] = {}
        for claim in claims.values():
            holder = f"{claim.namespace}/{min(claim.pods.values(), default=claim.name)}"
            for result in claim.results:
                if not result.admin_access:
                    key = result.driver, result.pool, result.device
                    self._users.setdefault(key, []).append((holder, result.consumed))
        self._built: dict[str, list[Device]] = {}

    def nodes(self) -> set[str]:
        return (self._slices.keys() | self._described.keys()) - {""}

    def on(self, node: str) -> list[Device]:
        if node not in self._built:
            devices: list[Device] = []
            for listing in self._slices.get(node, ()):
                try:
                    devices += self._listed(listing)
                except (TypeError, KeyError, AttributeError, ValueError):
                    raise ParseError(f"the ResourceSlice {excerpt(listing.name)} has a malformed device") from None
            listed = {(device.driver, device.name) for device in devices}
            absent = {key: summary for key, summary in self._described.get(node, {}).items() if key not in listed}
            self._built[node] = devices + [_withdrawn(driver, summary) for (driver, _), summary in absent.items()]
        return self._built[node]

    def _listed(self, listing: ResourceSlice) -> Iterator[Device]:
        described = self._described.get(listing.node, {})
        has_padding = False
        for entry in listing.spec.get("devices") or ():
            is_padding = entry["name"].startswith("padding-")
            if is_padding and has_padding:
                continue
            has_padding |= is_padding
            raw = entry.get("basic") or entry  # v1beta1 nests
            device = Device(
                driver=listing.driver,
                name=entry["name"],
                attributes=dict(raw.get("attributes") or {}),
                capacity={name: Capacity.parse(amount) for name, amount in (raw.get("capacity") or {}).items()},
                shareable=bool(raw.get("allowMultipleAllocations")),
                taints=list(map(dict, raw.get("taints") or ())),
                is_padding=is_padding,
                has_other_rules=bool(raw.get("consumesCounters") or raw.get("bindingConditions")),
                summary=described.get((listing.driver, entry["name"])),
            )
            for holder, consumed in self._users.get((device.driver, listing.spec["pool"].get("name"), device.name), ()):
                device.holders.append(holder)
                device.consumed.update(consumed)
                device.held_whole |= not (device.shareable and consumed)
            yield device


def _withdrawn(driver: str, summary: DeviceSummary) -> Device:
    amounts = {MEMORY: summary.memory * MIB, CORES: summary.cores}
    return Device(
        driver=driver,
        name=summary.published_as,
        attributes={},
        capacity={name: Capacity(total=total, default=0) for name, total in amounts.items() if total},
        summary=summary,
        withdrawn=True,
    )
