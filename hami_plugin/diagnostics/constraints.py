"""What a pod's spec demands of a node, apart from devices. Pure functions."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hami_plugin.model.pods import Json, thousandths
from hami_plugin.text import integer

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_ANY_ADDRESS = "0.0.0.0"
_CLAIMED_VOLUMES = ("persistentVolumeClaim", "ephemeral")


class Requirement(NamedTuple):
    """One expression of a node selector term."""

    key: str
    operator: str
    values: tuple[str, ...]
    on_name: bool = False  # it comes from matchFields, where the only field is the node's name

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        value = name if self.on_name else labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if len(self.values) == 1:
                number, bound = integer(value), integer(self.values[0])
                if number is not None and bound is not None:
                    return number > bound if self.operator == "Gt" else number < bound
        return False


class Taint(NamedTuple):
    """A taint that keeps new pods off a node."""

    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(NamedTuple):
    """One of a pod's tolerations. An empty key or effect stands for all."""

    key: str
    operator: str
    value: str
    effect: str

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


class HostPort(NamedTuple):
    """A port that a pod opens on its node."""

    address: str
    protocol: str
    port: int

    def conflicts(self, other: "HostPort") -> bool:
        same_address = self.address == other.address or _ANY_ADDRESS in (self.address, other.address)
        return same_address and (self.protocol, self.port) == (other.protocol, other.port)


class Constraints(NamedTuple):
    """What one pod demands of a node. Pods that demand the same have equal values, so answers can be cached."""

    node_selector: tuple[Requirement, ...] = ()
    affinity: tuple[tuple[Requirement, ...], ...] | None = None  # a node must match one of these terms
    tolerations: tuple[Toleration, ...] = ()
    requests: tuple[tuple[str, int], ...] = ()  # in thousandths of each resource's unit
    host_ports: tuple[HostPort, ...] = ()
    gates: tuple[str, ...] = ()
    privileged: tuple[str, ...] = ()  # the names of such containers
    priority: int = 0
    has_init_containers: bool = False
    not_checked: tuple[str, ...] = ()  # the pod's rules that can keep it off a node, and that nothing here evaluates

    @classmethod
    def parse(cls, spec: Json) -> "Constraints":
        """Reads the spec of a pod, or of a workload's pod template."""
        required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED)
        selector = spec.get("nodeSelector") or {}
        containers = [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]
        return cls(
            node_selector=tuple(Requirement(key, "In", (str(selector[key]),)) for key in sorted(selector)),
            affinity=None if required is None else tuple(map(_term, required.get("nodeSelectorTerms") or ())),
            tolerations=tuple(
                Toleration(*(str(toleration.get(field) or "") for field in Toleration._fields))
                for toleration in spec.get("tolerations") or ()
            ),
            requests=tuple(sorted(requests_of(spec).items())),
            host_ports=host_ports_of(spec),
            gates=tuple(str(gate["name"]) for gate in spec.get("schedulingGates") or ()),
            privileged=tuple(
                str(container["name"])
                for container in containers
                if (container.get("securityContext") or {}).get("privileged") in (True, "true")
            ),
            priority=int(spec.get("priority") or 0),
            has_init_containers=bool(spec.get("initContainers")),
            not_checked=_unmodelled_rules(spec),
        )


def _term(term: Json) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(
            key=str(expression["key"]),
            operator=str(expression["operator"]),
            values=tuple(map(str, expression.get("values") or ())),
            on_name=section == "matchFields",
        )
        for section in ("matchExpressions", "matchFields")
        for expression in term.get(section) or ()
    )


def _unmodelled_rules(spec: Json) -> tuple[str, ...]:
    affinity = spec.get("affinity") or {}
    spreads = spec.get("topologySpreadConstraints") or ()
    rules = {
        "its pod affinity": (affinity.get("podAffinity") or {}).get(REQUIRED),
        "its pod anti-affinity": (affinity.get("podAntiAffinity") or {}).get(REQUIRED),
        "its topology spread constraints": any(rule.get("whenUnsatisfiable") == "DoNotSchedule" for rule in spreads),
        "its persistent volumes": any(
            kind in volume for volume in spec.get("volumes") or () for kind in _CLAIMED_VOLUMES
        ),
    }
    return tuple(rule for rule, applies in rules.items() if applies)


def amounts(resources: Json | None) -> dict[str, int]:
    """Parses a list of resources, in thousandths of each one's unit."""
    return {name: thousandths(amount) for name, amount in (resources or {}).items()}


def _container_requests(container: Json) -> dict[str, int]:
    """Returns a container's requests. The API server copies a limit that has no request, but a template lacks that."""
    resources = container.get("resources") or {}
    return amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))


def requests_of(spec: Json) -> dict[str, int]:
    """Returns what the scheduler reserves for a pod.

    That is the larger of all its lasting containers together and of each init container with the sidecars that start
    before it. A request for the whole pod replaces that sum, and the runtime's overhead is added.
    """
    total: dict[str, int] = {}
    peaks = []
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            add_to(total, _container_requests(container))
        else:
            peaks.append(add_to(_container_requests(container), total))
    for container in spec.get("containers") or ():
        add_to(total, _container_requests(container))
    for peak in peaks:
        total |= {name: amount for name, amount in peak.items() if amount > total.get(name, 0)}
    total |= amounts((spec.get("resources") or {}).get("requests"))
    return add_to(total, amounts(spec.get("overhead")))


def add_to(total: dict[str, int], more: Mapping[str, int]) -> dict[str, int]:
    """Adds amounts to a total in place, and returns it. A Counter is slower, and this runs for every pod."""
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount
    return total


def host_ports_of(spec: Json) -> tuple[HostPort, ...]:
    """Returns the host ports of a pod's containers and sidecars."""
    sidecars = (entry for entry in spec.get("initContainers") or () if entry.get("restartPolicy") == "Always")
    containers: Iterable[Json] = (*sidecars, *(spec.get("containers") or ()))
    return tuple(
        HostPort(str(port.get("hostIP") or _ANY_ADDRESS), str(port.get("protocol") or "TCP"), int(port["hostPort"]))
        for container in containers
        for port in container.get("ports") or ()
        if port.get("hostPort")
    )
