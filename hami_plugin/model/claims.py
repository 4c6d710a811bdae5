"""The few facts about ResourceClaims, ResourceSlices and DeviceClasses that are kept, read from the API's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hami_plugin.model.pods import Json, quantity
from hami_plugin.text import integer


def _amounts(capacities: Json | None) -> dict[str, int]:
    return {name: quantity(amount) for name, amount in (capacities or {}).items()}


def selector_expressions(raw: Json) -> tuple[str, ...]:
    """Returns the CEL expressions of a request, or of a DeviceClass's spec."""
    return tuple(str(selector["cel"]["expression"]) for selector in raw.get("selectors") or () if selector.get("cel"))


class Result(NamedTuple):
    """One device that the scheduler has allocated to a claim."""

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
        return cls(
            position=position,
            request=raw["request"].partition("/")[0],  # containers know a request without its alternative
            driver=raw["driver"],
            pool=raw["pool"],
            device=raw["device"],
            consumed=_amounts(raw.get("consumedCapacity")),
            share_id=raw.get("shareID") or "",
            admin_access=bool(raw.get("adminAccess")),
        )


class DeviceRequest(NamedTuple):
    """One request of a claim. Of several alternatives it is the last, which a pod that waits has missed too."""

    device_class: str
    devices: int
    capacity: Mapping[str, int]
    selectors: tuple[str, ...]
    matched: str  # the attribute that its devices must have in common
    all_devices: bool = False  # `allocationMode: All`, under which `devices` is only the least that it takes

    @classmethod
    def parse(cls, raw: Json, constraints: list[Json]) -> "DeviceRequest":
        exact = raw.get("exactly") or (raw.get("firstAvailable") or [raw])[-1]  # v1beta1 has no `exactly`
        names = {raw["name"], f"{raw['name']}/{exact.get('name')}"}
        binding = [rule for rule in constraints if not rule.get("requests") or names & set(rule["requests"])]
        return cls(
            device_class=str(exact.get("deviceClassName") or ""),
            devices=int(exact.get("count") or 1),
            capacity=_amounts((exact.get("capacity") or {}).get("requests")),
            selectors=selector_expressions(exact),
            matched=next((str(rule["matchAttribute"]) for rule in binding if "matchAttribute" in rule), ""),
            all_devices=exact.get("allocationMode") == "All",
        )


@dataclass(frozen=True)
class ResourceClaim:
    """One version of a claim."""

    namespace: str
    name: str
    uid: str
    requests: tuple[DeviceRequest, ...]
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
        allocated = (status.get("allocation") or {}).get("devices") or {}
        opaque = [config["opaque"] for config in allocated.get("config") or () if config.get("opaque")]
        constraints = asked.get("constraints") or []
        return cls(
            namespace=metadata.get("namespace") or "default",
            name=metadata["name"],
            uid=metadata.get("uid") or "",
            requests=tuple(DeviceRequest.parse(request, constraints) for request in asked.get("requests") or ()),
            results=tuple(Result.parse(i, result) for i, result in enumerate(allocated.get("results") or ())),
            parameters=tuple((config["driver"], config["parameters"]) for config in opaque),
            pods={user["uid"]: user["name"] for user in status.get("reservedFor") or () if user["resource"] == "pods"},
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

    def attributes_by_device(self) -> dict[str, Json]:
        """Returns each device's attributes under their full names. Those of the driver's own domain may lack it."""
        return {
            device["name"]: {
                name if "/" in name else f"{self.driver}/{name}": value
                for name, value in ((device.get("basic") or device).get("attributes") or {}).items()  # v1beta1 nests
            }
            for device in self.spec.get("devices") or ()
        }

    @classmethod
    def parse(cls, raw: Json) -> "ResourceSlice":
        metadata = raw["metadata"]
        spec = raw["spec"]
        return cls(
            name=metadata["name"],
            uid=metadata.get("uid") or "",
            version=integer(metadata.get("resourceVersion")) or 0,
            node=spec.get("nodeName") or "",
            driver=spec["driver"],
            generation=int(spec["pool"].get("generation") or 0),
            spec=spec,
        )
