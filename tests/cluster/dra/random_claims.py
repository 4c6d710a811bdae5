"""A mixed fleet, and random pods that ask for its devices through DRA."""

from typing import NamedTuple

from tests.support.claims import GPUS, MIG, NEURONS, NPUS, claim, claiming_pod, every_device, request, user
from tests.support.pods import GPU, container, pod
from tests.support.published import device_class

ALIAS, BIG, OWNED, METERED, CARELESS = "gpu.nvidia.com", "big-cards", "own-cards", "metered", "careless"
OWN = f"device.attributes['{GPUS}']"
MEMORY = f"device.capacity['{GPUS}'].memory"
IS_CARD = f"device.driver == '{GPUS}' && {OWN}.type == 'hami-gpu'"
RESERVED = {"key": "reserved", "value": "research", "effect": "NoSchedule"}
RULES = [{"index": [0, 2], "mode": "whole"}, {"index": [1], "resourceName": "example.com/own"}]
NODES = {
    "small": ("t4", {"labels": {"zone": "a", "size": "1"}, "cpu": "2"}),
    "reserved": ("t4", {"labels": {"zone": "b", "size": "1"}, "taints": [RESERVED]}),
    "closed": ("l4", {"labels": {"zone": "c", "size": "2"}, "unschedulable": True}),
    "large": ("a100", {"labels": {"zone": "a", "size": "8"}, "faulty": [1], "cordoned": [6]}),
    "assorted": ("mixed-models", {"labels": {"zone": "b", "size": "4"}, "cpu": "4"}),
    "ruled": ("mixed-models", {"labels": {"zone": "a", "size": "4"}, "rules": RULES}),
    "partitioned": ("a100-single", {"labels": {"zone": "c"}}),
    "chips": ("910b3", {"labels": {"zone": "a"}, "faulty": [0, 1, 2, 3], "cordoned": [4]}),
    "cores": ("inf2.24xlarge", {"labels": {"zone": "b"}, "faulty": [2]}),
}
USER_CLASSES = [
    device_class(BIG, IS_CARD, f"{MEMORY}.compareTo(quantity('30Gi')) >= 0"),
    device_class(OWNED, f"device.driver == '{GPUS}' && {OWN}.type == 'reserved'"),
    device_class(METERED, IS_CARD),
    device_class(CARELESS, f"{OWN}.productName.contains('T4')"),  # other devices and the padding lack the attribute
]
WEIGHTS = {GPUS: 40, ALIAS: 12, BIG: 10, OWNED: 3, MIG: 6, NPUS: 12, NEURONS: 12, CARELESS: 2, "absent": 2}
SELECTORS = [
    f"{OWN}.productName.contains('T4')",
    f"{OWN}.productName.lowerAscii().matches('a100|l4')",
    f"{OWN}.architecture == 'Hopper'",
    f"{OWN}.minor in [1, 6]",
    f"{OWN}.minor >= 4 || {OWN}.productName.endsWith('T4')",
    f"{OWN}.minor == '0'",
    f"{MEMORY}.isGreaterThan(quantity('20Gi'))",
    f"{MEMORY}.isLessThan(quantity('16G'))",
    f"{OWN}.cudaComputeCapability.compareTo(semver('8.0.0')) >= 0",
    f"{OWN}.driverVersion.major() < 500",
    f"['Ampere', 'Turing'].exists(name, {OWN}.architecture == name)",
    f"has({OWN}.colour) && {OWN}.colour == 'green'",
    "!('fast' in device.attributes['example.com'])",
    f"{OWN}.colour == 'green'",
    f"cel.bind(own, {OWN}, own.minor > 2)",
]


class Case(NamedTuple):
    pod: dict
    objects: tuple = ()  # to be created before it
    blocked_by: str = ""  # the cause, where the pod's claim never comes to exist
    capacity_flags: tuple = ()  # the same question for `capacity`, where it can be put
    device_class: str = ""


def random_case(chance, name):
    kind = chance.choices([_claims, _plain, _limits, _from_template], [66, 20, 8, 6])[0]
    return kind(chance, name)


def _amounts(chance, device_class):
    if device_class == NEURONS:
        return chance.choice([{}, {"cores": 1}, {"cores": 1}])
    if device_class == MIG:
        return {}
    memory = {"memory": f"{chance.choice([500, 3000, 9000, 14000, 20000, 33000, 70000, 90000])}Mi"}
    cores = {"cores": chance.choice([0, 30, 60, 100])} if device_class != NPUS and chance.random() < 0.5 else {}
    return (memory if chance.random() < 0.8 else {}) | cores


def _request(chance, name, device_class):
    amounts = _amounts(chance, device_class)
    if chance.random() < 0.03:
        amounts[chance.choice(["gpumem", f"{GPUS}/memory"])] = 1
    is_card = device_class in (GPUS, ALIAS, BIG)
    selector = chance.choice(SELECTORS) if is_card and chance.random() < 0.45 else None
    if chance.random() < 0.07:
        made = every_device(device_class, name=name, selector=selector, **amounts)
    else:
        made = request(device_class, chance.choice([1, 1, 1, 1, 2, 2, 3]), name, selector, **amounts)
    if chance.random() < 0.08:
        made["exactly"]["tolerations"] = [{"key": "hami-plugin.io/cordoned", "operator": "Exists"}]
    return made


def _any_class(chance):
    return chance.choices(list(WEIGHTS), list(WEIGHTS.values()))[0]


def _claim(chance, name):
    device_class = _any_class(chance)
    requests = [_request(chance, "first", device_class)]
    if chance.random() < 0.15:
        requests.append(_request(chance, "second", device_class if chance.random() < 0.8 else _any_class(chance)))
    elif chance.random() < 0.12:
        alternatives = [{"name": f"way{i}"} | _request(chance, "", _any_class(chance))["exactly"] for i in range(2)]
        requests = [{"name": "first", "firstAvailable": alternatives}]
    domain = device_class if device_class in (NPUS, NEURONS) else GPUS
    attribute = chance.choice(["linkGroup2", "linkGroup4", "productName"])
    return claim(name, *requests, matching=f"{domain}/{attribute}" if chance.random() < 0.2 else None)


def _placing(chance):
    """Returns the fields of a pod's spec that rule nodes out."""
    spec = {}
    if chance.random() < 0.12:
        spec["nodeSelector"] = {"zone": chance.choice("aabbcd")}
    if chance.random() < 0.2:
        key, operator, values = chance.choice(
            [("zone", "In", ["b", "c"]), ("zone", "NotIn", ["a"]), ("size", "Gt", ["3"]), ("size", "Lt", ["3"])]
        )
        terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        spec["affinity"] = {"nodeAffinity": required}
    if chance.random() < 0.25:
        spec["tolerations"] = [chance.choice([RESERVED, RESERVED | {"value": "sales"}, {"operator": "Exists"}])]
    return spec


def _with_cpu(chance, made):
    if chance.random() < 0.3:
        made["spec"]["containers"][0]["resources"]["requests"] = {"cpu": chance.choice(["500m", "1500m", "3", "9"])}
    return made


def _claims(chance, name):
    claims = [_claim(chance, f"{name}-{i}") for i in range(1 + (chance.random() < 0.12))]
    mentions = [made["metadata"]["name"] for made in claims]
    return Case(_with_cpu(chance, claiming_pod(name, user(*mentions), **_placing(chance))), tuple(claims))


def _plain(chance, name):
    """Returns a request that `capacity` can be asked about: one share, or several whole devices."""
    device_class = chance.choice([GPUS, GPUS, NPUS, NEURONS])
    amounts = _amounts(chance, device_class)
    count = 1 if amounts else chance.choice([1, 2, 3])
    flags = (f"--count={count}", *(f"--{key}={amount}" for key, amount in amounts.items()))
    made = claim(f"{name}-0", request(device_class, count, **amounts))
    return Case(claiming_pod(name, user(f"{name}-0")), (made,), capacity_flags=flags, device_class=device_class)


def _limits(chance, name):
    """Returns a pod that asks through the extended resource of a class."""
    limits = {GPU: chance.choice([1, 1, 2, 3])} | ({"nvidia.com/gpumem": 3000} if chance.random() < 0.2 else {})
    containers = [container(limits, f"c{i}") for i in range(1 + (chance.random() < 0.3))]
    init = [container({GPU: 1}, "prepare")] if chance.random() < 0.2 else []
    return Case(_with_cpu(chance, pod(name, *containers, init=init, **_placing(chance))))


def _from_template(chance, name):
    """Returns a pod whose claim or template does not exist, or whose claim a quota forbids."""
    made = claiming_pod(name)
    cause = chance.choice(["NoSuchClaim", "NoSuchClaim", "QuotaExceeded"])
    if cause == "QuotaExceeded" or chance.random() < 0.5:
        made["spec"]["resourceClaims"] = [{"name": name, "resourceClaimTemplateName": name}]
    spec = {"spec": {"devices": {"requests": [request(METERED, 2)]}}}
    template = claim(name) | {"kind": "ResourceClaimTemplate", "spec": spec}
    return Case(made, (template,) if cause == "QuotaExceeded" else (), blocked_by=cause)
