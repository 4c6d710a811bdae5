"""A canary's Pod and ResourceClaim."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from hami_plugin.diagnostics import claimed
from hami_plugin.diagnostics.verify import script
from hami_plugin.diagnostics.verify.plan import Plan, annotations
from hami_plugin.model.pods import Json
from hami_plugin.vendors.dra import CORES, MEMORY
from hami_plugin.vendors.registry import VENDORS

LABEL = "hami-plugin.io/canary"
USUAL_IMAGE = "docker.io/library/python:3.13-slim"  # the base of the daemon's image
# A quota on CPU or memory admits only pods that state both. Loading a driver's library takes much of that memory.
_REQUESTS = {"cpu": "10m", "memory": "32Mi"}
_LIMITS = {"cpu": "250m", "memory": "512Mi"}
_SPARE_SECONDS = 300  # a canary must still run when the last one of its round has printed its result
_RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "runAsGroup": 65534,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class CanarySettings(NamedTuple):
    """What is the same for every canary of a node."""

    namespace: str
    seconds: int
    images: Mapping[str, str] = {}  # those that the user gave, by vendor; "" has the one for the others
    daemon_image: str = ""
    scheduler_name: str = ""  # the one that the user gave
    sharing_scheduler: str = ""  # the one that reads the node's registers, where no webhook names it
    runtime_class: str = ""
    host_network: bool = False


def _image(vendor: str, settings: CanarySettings) -> Json:
    """Returns the container's image. The daemon's is the default, because the node has no need to download it."""
    if given := settings.images.get(vendor) or settings.images.get(""):
        return {"image": given}
    return {"image": settings.daemon_image or USUAL_IMAGE, "imagePullPolicy": "IfNotPresent"}


def pod(name: str, node: str, plan: Plan, settings: CanarySettings, restricted: bool) -> Json:
    """Returns a canary's Pod. It ends by itself, so that a `verify` that is killed blocks no device for long."""
    register = plan.register
    vendor = register.scheme.vendor
    resources: Json = {"requests": _REQUESTS, "limits": _LIMITS}
    resources |= {"claims": [{"name": "device"}]} if register.uses_dra else {"limits": {**_LIMITS, **plan.limits}}
    lifetime = settings.seconds + _SPARE_SECONDS
    container = {
        "name": "canary",
        **_image(vendor, settings),
        "command": ["sh", "-c", script.for_canary(VENDORS[vendor].canary, lifetime)],
        "resources": resources,
        "securityContext": {"allowPrivilegeEscalation": False, **(_RESTRICTED if restricted else {})},
    }
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    is_scheduled = register.scheme.keys.capabilities.scheduled
    optional = {
        "schedulerName": settings.scheduler_name or (settings.sharing_scheduler if is_scheduled else ""),
        "runtimeClassName": settings.runtime_class,
        "hostNetwork": settings.host_network,
        "resourceClaims": [{"name": "device", "resourceClaimName": name}] if register.uses_dra else None,
    }
    spec = {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
        },
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": lifetime,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "containers": [container],
        **{key: value for key, value in optional.items() if value},
    }
    metadata = {"name": name, "labels": {LABEL: "true"}, "annotations": annotations(register, plan.device)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def claim(created_pod: Json, plan: Plan) -> Json:
    """Returns a canary's ResourceClaim. Its pod owns it, so that both are deleted together."""
    family = plan.register.family
    driver = claimed.by_class()[family.resource]
    capacity = {CORES: "1"} if driver.by_core else {}
    if family.memory_resource and family.memory_resource in plan.limits:
        capacity[MEMORY] = f"{plan.limits[family.memory_resource]}Mi"
    if family.core_resource in plan.limits:
        capacity[CORES] = "0"
    selector = {"cel": {"expression": f"device.attributes['{driver.name}'].uuid == {json.dumps(plan.device)}"}}
    exactly = {"deviceClassName": driver.device_class, "selectors": [selector], "capacity": {"requests": capacity}}
    name = created_pod["metadata"]["name"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": created_pod["metadata"]["uid"]}
    return {
        "metadata": {"name": name, "labels": {LABEL: "true"}, "ownerReferences": [owner]},
        "spec": {"devices": {"requests": [{"name": "device", "exactly": exactly}]}},
    }
