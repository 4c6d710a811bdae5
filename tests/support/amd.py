"""AMD pods as HAMi 2.10 leaves them, and the config by which the daemon knows that release."""

from tests.support.pods import container, pod, segment

AMD, MEMORY, CORES = "amd.com/gpu", "amd.com/gpumem", "amd.com/gpucores"
REGISTER = "hami.io/node-amd-register"
DRIVER = "gpu.amd.com"
HAMI_2_10 = {"amd": {"resourceCountName": AMD, "resourceMemoryName": MEMORY, "resourceCoreName": CORES}}
HAMI_2_9 = {"amd": {"resourceCountName": AMD}}
MASK, LIMIT, DEVICES = "HSA_CU_MASK", "HIP_DEVICE_MEMORY_LIMIT", "HAMI_PLUGIN_AMD_DEVICES"
LIMITER = "/usr/local/vgpu/libamvgpu.so"


def assignment(*containers):
    """For each container, its shares as (device, MiB, compute units)."""
    text = "".join(segment("AMD Instinct MI300X", *shares) + ";" for shares in containers)
    keys = ("hami.io/amd-devices-allocated", "hami.io/amd-devices-to-allocate")
    return {"hami.io/bind-phase": "allocating", **dict.fromkeys(keys, text)}


def amd_pod(name, *shares, env=None):
    return pod(name, container({AMD: len(shares)}, env=env), annotations=assignment(shares))


def rules(*devices):
    return {"nodeconfig": [{"name": "node-1", "devices": list(devices)}]}
