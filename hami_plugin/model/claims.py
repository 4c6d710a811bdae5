"""The few facts about ResourceClaims and ResourceSlices that are kept, read from the API's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hami_plugin.model.pods import Json, quantity
from hami_plugin.text import integer


def _amounts(capacities: Json | None) -> dict[str, int]:
    return {name: quantity(amount) for name, amount in (capacities or {}).items()}


class Result(NamedTuple):
    """One device that the scheduler has booked for a claim."""

    position: int  # among the claim's results
    request: str
    driver: str
    pool: str
    device: str
    consumed: Mapping[str, int]  # empty for a whole device
    share_id: str = ""
    admin_access: bool = False

    @classmethod
    def parse(cls, position: int, raw: Json) -> "Result":
        request = raw["request"].partition("/")[0]  # containers know a request without its alternative
        place = raw["driver"], raw["pool"], raw["device"]
        consumed = _amounts(raw.get("consumedCapacity"))
        return cls(position, request, *place, consumed, raw.get("shareID") or "", bool(raw.get("adminAccess")))


class DeviceRequest(NamedTuple):
    """One request of a claim. Of several alternatives it is the last, which a pod that waits has missed too."""

    device_class: str
    devices: int
    capacity: Mapping[str, int]
    selectors: tuple[str, ...]
    matched: str  # the attribute that its devices must have in common

    @classmethod
    def parse(cls, raw: Json, constraints: list[Json]) -> "DeviceRequest":
        exact = raw.get("exactly") or raw["firstAvailable"][-1]
        names = {raw["name"], f"{raw['name']}/{exact.get('name')}"}
        binding = [each for each in constraints if not each.get("requests") or names & set(each["requests"])]
        return cls(
            exact["deviceClassName"],
            int(exact.get("count") or 1),
            _amounts((exact.get("capacity") or {}).get("requests")),
            tuple(str(each["cel"]["expression"]) for each in exact.get("selectors") or ()),
            next((str(each["matchAttribute"]) for each in binding if "matchAttribute" in each), ""),
        )


@dataclass(frozen=True)
class ResourceClaim:
    """One version of a claim."""

    namespace: str
    name: str
    uid: str
    wishes: tuple[DeviceRequest, ...]
    results: tuple[Result, ...]  # empty until it is allocated
    parameters: tuple[tuple[str, Json], ...]  # the opaque ones, each with its driver
    pods: Mapping[str, str]  # those that it is reserved for: name by uid

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @classmethod
    def parse(cls, raw: Json) -> "ResourceClaim":
        metadata = raw["metadata"]
        asked = (raw.get("spec") or {}).get("devices") or {}
        status = raw.get("status") or {}
        booked = (status.get("allocation") or {}).get("devices") or {}
        opaque = [each["opaque"] for each in booked.get("config") or () if each.get("opaque")]
        return cls(
            metadata.get("namespace") or "default",
            metadata["name"],
            metadata.get("uid") or "",
            tuple(DeviceRequest.parse(each, asked.get("constraints") or []) for each in asked.get("requests") or ()),
            tuple(Result.parse(*each) for each in enumerate(booked.get("results") or ())),
            tuple((each["driver"], each["parameters"]) for each in opaque),
            {each["uid"]: each["name"] for each in status.get("reservedFor") or () if each["resource"] == "pods"},
        )


@dataclass(frozen=True)
class ResourceSlice:
    """One version of a slice."""

    name: str
    uid: str
    version: int
    node: str
    driver: str
    generation: int
    spec: Json

    @property
    def key(self) -> str:
        return self.name

    @classmethod
    def parse(cls, raw: Json) -> "ResourceSlice":
        metadata = raw["metadata"]
        spec = raw["spec"]
        version = integer(metadata.get("resourceVersion")) or 0
        place = spec.get("nodeName") or "", spec["driver"], int(spec["pool"].get("generation") or 0)
        return cls(metadata["name"], metadata.get("uid") or "", version, *place, spec)
