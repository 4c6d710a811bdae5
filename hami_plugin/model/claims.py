"""The few facts about ResourceClaims and ResourceSlices that are kept, read from the API's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hami_plugin.model.pods import Json, quantity
from hami_plugin.text import integer


def _amounts(capacities: Json | None) -> dict[str, int]:
    return {name: quantity(amount) for name, amount in (capacities or {}).items()}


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


@dataclass(frozen=True)
class ResourceClaim:
    """One version of a claim."""

    namespace: str
    name: str
    uid: str
    results: tuple[Result, ...]  # empty until it is allocated
    parameters: tuple[tuple[str, Json], ...]  # the opaque ones, each with its driver
    pods: Mapping[str, str]  # those that it is reserved for: name by uid

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @classmethod
    def parse(cls, raw: Json) -> "ResourceClaim":
        metadata = raw["metadata"]
        status = raw.get("status") or {}
        allocated = (status.get("allocation") or {}).get("devices") or {}
        opaque = [config["opaque"] for config in allocated.get("config") or () if config.get("opaque")]
        return cls(
            namespace=metadata.get("namespace") or "default",
            name=metadata["name"],
            uid=metadata.get("uid") or "",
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
