"""Which canaries fit a node's free capacity, and their manifests. Pure functions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin.diagnostics import claimed, fitting
from hami_plugin.diagnostics.report import NodeReport, Register
from hami_plugin.diagnostics.verify import script
from hami_plugin.model.pods import Json
from hami_plugin.vendors.dra import CORES, MEMORY
from hami_plugin.vendors.registry import VENDORS

LABEL = "hami-plugin.io/canary"
_SIZES_MIB = (1024, 512)  # different, so that a canary with the other's limit shows


class CanarySettings(NamedTuple):
    """What the user has chosen for every canary."""

    namespace: str
    images: Mapping[str, str]  # by vendor; "" has the one for the others
    scheduler_name: str
    runtime_class: str
    host_network: bool
    seconds: int


class Plan(NamedTuple):
    """The canaries for one register. None fit where `limits` is empty."""

    register: Register
    device: str = ""
    limits: Sequence[Mapping[str, int]] = ()


def _limits(register: Register, mib: int) -> dict[str, int]:
    family = register.family
    if register.by_core or not register.scheme.keys.capabilities.scheduled or not family.memory_resource:
        return {family.resource: 1}
    mib = family.slices[0].memory_mib if family.slices and not register.soft else mib
    limits = {family.resource: 1, family.memory_resource: -(-mib // (register.memory_unit * family.memory_factor))}
    return limits | ({family.core_resource: 0} if family.core_resource and register.uses_dra else {})


def _annotations(register: Register, device: str) -> dict[str, str]:
    placing = register.scheme.keys.placing
    pinned = {register.annotation(placing.ids): device} if placing.ids else {}
    return pinned | (dict([placing.soft]) if placing.soft and register.soft else {})


def plan(report: NodeReport, register: Register) -> Plan:
    """Plans two canaries on the emptiest device that has room for both, or else one."""
    both = [_limits(register, mib) for mib in _SIZES_MIB]
    for limits in (both, both[:1]):
        for name, use in sorted(register.uses.items(), key=lambda item: item[1].shares):
            annotations = _annotations(register, name)
            requests = [fitting.request_of(register, amounts, annotations) for amounts in limits]
            shares = report.described[name].count if name in report.described else 0
            alone = replace(register, uses={name: use})
            if shares >= len(limits) and not fitting.fit(report.node, alone, requests, annotations).obstacle:
                return Plan(register, name, limits)
    return Plan(register)


def pod_manifest(name: str, node: str, plan: Plan, limits: Mapping[str, int], setting: CanarySettings) -> Json:
    """Returns a canary's Pod. It ends by itself, so that a `verify` that is killed blocks no device for long."""
    register = plan.register
    vendor = register.scheme.vendor
    container = {
        "name": "canary",
        "image": setting.images.get(vendor) or setting.images[""],
        "command": ["sh", "-c", script.for_canary(VENDORS[vendor].canary, setting.seconds)],
        "resources": {"claims": [{"name": "device"}]} if register.uses_dra else {"limits": dict(limits)},
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    optional = {
        "schedulerName": setting.scheduler_name,
        "runtimeClassName": setting.runtime_class,
        "hostNetwork": setting.host_network,
        "resourceClaims": [{"name": "device", "resourceClaimName": name}] if register.uses_dra else None,
    }
    spec = {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
        },
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": 2 * setting.seconds,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "containers": [container],
        **{key: value for key, value in optional.items() if value},
    }
    metadata = {"name": name, "labels": {LABEL: "true"}, "annotations": _annotations(register, plan.device)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def claim_manifest(pod: Json, plan: Plan, limits: Mapping[str, int]) -> Json:
    """Returns a canary's ResourceClaim. Its pod owns it, so that both are deleted together."""
    family = plan.register.family
    driver = claimed.by_class()[family.resource]
    capacity = {CORES: "1"} if driver.by_core else {}
    if family.memory_resource and family.memory_resource in limits:
        capacity[MEMORY] = f"{limits[family.memory_resource]}Mi"
    if family.core_resource in limits:
        capacity[CORES] = "0"
    selector = {"cel": {"expression": f"device.attributes['{driver.name}'].uuid == {json.dumps(plan.device)}"}}
    exactly = {"deviceClassName": driver.device_class, "selectors": [selector], "capacity": {"requests": capacity}}
    name = pod["metadata"]["name"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"]}
    return {
        "metadata": {"name": name, "labels": {LABEL: "true"}, "ownerReferences": [owner]},
        "spec": {"devices": {"requests": [{"name": "device", "exactly": exactly}]}},
    }
