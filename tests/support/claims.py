"""Claims, and pods that name them."""

from tests.support.pods import container, pod

GPUS, MIG, NPUS, NEURONS = "hami-core-gpu.project-hami.io", "mig.nvidia.com", "ascend.project-hami.io", "neuron.aws.com"
RETRY = "hami-plugin.io/retry"


def request(device_class, count=1, name="it", selector=None, **capacity):
    exactly = {"deviceClassName": device_class, "count": count}
    exactly |= {"capacity": {"requests": {key: str(value) for key, value in capacity.items()}}} if capacity else {}
    exactly |= {"selectors": [{"cel": {"expression": selector}}]} if selector else {}
    return {"name": name, "exactly": exactly}


def every_device(device_class, **more):
    """A request with `allocationMode: All`, which may have no count."""
    asked = request(device_class, **more)
    del asked["exactly"]["count"]
    asked["exactly"]["allocationMode"] = "All"
    return asked


def claim(name, *requests, matching=None, config=()):
    devices = {"requests": list(requests), "config": list(config)}
    devices |= {"constraints": [{"matchAttribute": matching}]} if matching else {}
    metadata = {"name": name, "namespace": "default"}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": metadata,
        "spec": {"devices": devices},
    }


def user(*mentions, name="main", **more):
    """A container. Each mention is CLAIM or CLAIM/REQUEST."""
    claims = [dict(zip(("name", "request"), each.split("/"), strict=False)) for each in mentions]
    return container({}, name, **more) | {"resources": {"claims": claims}}


def claiming_pod(name, *containers, **spec):
    """By default with one container, on the claim of the pod's name."""
    containers = containers or (user(name),)
    names = dict.fromkeys(each["name"] for one in containers for each in one["resources"]["claims"])
    return pod(name, *containers, resourceClaims=[{"name": each, "resourceClaimName": each} for each in names], **spec)
