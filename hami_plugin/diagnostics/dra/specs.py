"""What a ResourceClaim asks for, and what a DeviceClass selects, read from the API's JSON."""

from collections.abc import Mapping
from typing import NamedTuple

from hami_plugin.model.pods import Json, quantity


def _expressions(raw: Json) -> tuple[str, ...]:
    """Returns the CEL expressions of a request or a class. A selector of a later kind becomes empty text."""
    return tuple(str((selector.get("cel") or {}).get("expression") or "") for selector in raw.get("selectors") or ())


class DeviceClass(NamedTuple):
    """The selectors of a class, and the extended resource through which a pod can ask for its devices."""

    selectors: tuple[str, ...]
    extended_resource: str = ""

    @classmethod
    def parse(cls, raw: Json) -> "DeviceClass":
        spec = raw.get("spec") or {}
        return cls(selectors=_expressions(spec), extended_resource=str(spec.get("extendedResourceName") or ""))


class Toleration(NamedTuple):
    """A request's toleration of device taints. An empty key or effect stands for any, and so does a value of None."""

    key: str
    value: str | None
    effect: str

    @classmethod
    def parse(cls, raw: Json) -> "Toleration":
        value = None if raw.get("operator") == "Exists" else str(raw.get("value") or "")
        return cls(key=str(raw.get("key") or ""), value=value, effect=str(raw.get("effect") or ""))

    def tolerates(self, taint: Mapping[str, str]) -> bool:
        return (
            self.key in ("", taint.get("key"))
            and self.effect in ("", taint.get("effect"))
            and self.value in (None, taint.get("value", ""))
        )


class Request(NamedTuple):
    """One request of a claim, or one alternative of a `firstAvailable` request."""

    name: str  # REQUEST, or REQUEST/ALTERNATIVE
    device_class: str
    devices: int = 1  # 0 stands for `allocationMode: All`
    capacity: tuple[tuple[str, int], ...] = ()
    selectors: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    admin_access: bool = False

    @classmethod
    def parse(cls, name: str, raw: Json) -> "Request":
        amounts = (raw.get("capacity") or {}).get("requests") or {}
        return cls(
            name=name,
            device_class=str(raw.get("deviceClassName") or ""),
            devices=0 if raw.get("allocationMode") == "All" else max(1, int(raw.get("count") or 1)),
            capacity=tuple((str(key), quantity(amount)) for key, amount in amounts.items()),
            selectors=_expressions(raw),
            tolerations=tuple(map(Toleration.parse, raw.get("tolerations") or ())),
            admin_access=bool(raw.get("adminAccess")),
        )


class Constraint(NamedTuple):
    """An attribute in which the devices of some requests must all agree, or must all differ."""

    attribute: str
    distinct: bool
    requests: tuple[str, ...]  # empty for all of the claim's

    @classmethod
    def parse(cls, raw: Json) -> "Constraint":
        return cls(
            attribute=str(raw.get("matchAttribute") or raw.get("distinctAttribute") or ""),
            distinct="matchAttribute" not in raw,
            requests=tuple(map(str, raw.get("requests") or ())),
        )

    def binds(self, request: Request) -> bool:
        return not self.requests or request.name in self.requests or request.name.partition("/")[0] in self.requests


class ClaimSpec(NamedTuple):
    """All that one claim asks for. Claims that ask for the same compare equal, whatever their names."""

    requests: tuple[tuple[Request, ...], ...]  # each with its alternatives, in order of preference
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def parse(cls, spec: Json | None) -> "ClaimSpec":
        devices = (spec or {}).get("devices") or {}
        return cls(
            requests=tuple(map(_alternatives, devices.get("requests") or ())),
            constraints=tuple(map(Constraint.parse, devices.get("constraints") or ())),
        )

    def without_amounts(self) -> "ClaimSpec":
        requests = (tuple(request._replace(capacity=()) for request in alternatives) for alternatives in self.requests)
        return self._replace(requests=tuple(requests))


def _alternatives(raw: Json) -> tuple[Request, ...]:
    if alternatives := raw.get("firstAvailable"):
        return tuple(Request.parse(f"{raw['name']}/{entry['name']}", entry) for entry in alternatives)
    return (Request.parse(str(raw["name"]), raw.get("exactly") or raw),)  # v1beta1 has no `exactly`


class PodClaim(NamedTuple):
    """One entry of a pod's `spec.resourceClaims`."""

    claim: str  # empty until the claim has been made from its template
    template: str  # empty where the pod names the claim itself


def pod_claims(spec: Json, status: Json) -> tuple[PodClaim, ...]:
    """Returns the claims that a pod needs, also those that none of its containers names."""
    made = {entry["name"]: entry.get("resourceClaimName") for entry in status.get("resourceClaimStatuses") or ()}
    return tuple(
        PodClaim(
            claim=str(entry.get("resourceClaimName") or made.get(entry["name"]) or ""),
            template=str(entry.get("resourceClaimTemplateName") or ""),
        )
        for entry in spec.get("resourceClaims") or ()
        if made.get(entry["name"], True)  # a status without a claim's name says that none is needed
    )
