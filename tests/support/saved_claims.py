"""Builds the objects of a saved cluster under DRA."""

from tests.support.claims import GPUS, claim, claiming_pod
from tests.support.published import CLASSES, EVERY_FEATURE, published

OTHER, ALIAS = "dra.example.com", "gpu.nvidia.com"
OWN = f"device.attributes['{GPUS}']"
INDEX = f"device.attributes['{ALIAS}'].index"
IS_CARD = f"device.driver == '{GPUS}' && {OWN}.type == 'hami-gpu'"
NO_TAINTS, NO_SHARING = EVERY_FEATURE._replace(taints=False), EVERY_FEATURE._replace(sharing=False)
FULL = {"memory": "40960Mi", "cores": "100", "shares": "1"}


def cards(profile="a100", **changes):
    return [*published("n", profile, **changes), *CLASSES]


def resource_slice(driver=OTHER, names=("d0", "d1"), **spec):
    spec = {"driver": driver, "nodeName": "n", "pool": {"name": "other"}, **spec}
    spec |= {"devices": [{"name": name} for name in names]} if names else {}
    return {"kind": "ResourceSlice", "metadata": {"name": "s"}, "spec": spec}


def waiting(*requests, name="p", spec=None, **more):
    return [claim(name, *requests, **more), claiming_pod(name, **spec or {})]


def constrained(*requests, **constraint):
    asked = waiting(*requests)
    asked[0]["spec"]["devices"]["constraints"] = [constraint]
    return asked


def holder(number=1, name="holder", device="hami-gpu-", driver=GPUS, **consumed):
    result = {
        "request": "it",
        "driver": driver,
        "pool": "n",
        "device": f"{device}{number}",
        "consumedCapacity": consumed,
    }
    users = [{"resource": "pods", "name": name, "uid": "u"}]
    status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": users}
    return claim(f"{name}-{number}") | {"status": status}


def from_template():
    made = claiming_pod("p") | {"metadata": {"name": "p", "uid": "uid-p"}}
    made["spec"]["resourceClaims"] = [{"name": "p", "resourceClaimTemplateName": "share"}]
    return made


def template(name):
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": {}}}


def not_made(message):
    about = {"kind": "Pod", "uid": "uid-p"}
    return {"kind": "Event", "reason": "FailedResourceClaimCreation", "involvedObject": about, "message": message}
