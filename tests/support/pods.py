"""Pods as the schedulers would leave them."""

import json

B3, B2, GPU = "huawei.com/Ascend910B3", "huawei.com/Ascend910B2", "nvidia.com/gpu"
NEURON, CORE = "aws.amazon.com/neuron", "aws.amazon.com/neuroncore"
VGPU, VGPU_MEMORY, VGPU_CORES = "volcano.sh/vgpu-number", "volcano.sh/vgpu-memory", "volcano.sh/vgpu-cores"
LOCK = "hami.io/mutex.lock"
REPORT = "env; ls -d /dev/*; cat /proc/mounts; cat /etc/ld.so.preload 2>/dev/null; echo END"


def container(limits, name="main", ends=False, sidecar=False, env=None):
    script = REPORT if ends else f"trap 'exit 0' TERM; {REPORT}; sleep inf & wait"
    return {
        "name": name,
        "image": "localhost/busybox:1",
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", script],
        "env": [{"name": key, "value": value} for key, value in (env or {}).items()],
        "resources": {"limits": {key: str(value) for key, value in limits.items()}},
        **({"restartPolicy": "Always"} if sidecar else {}),
    }


def pod(name, *containers, init=(), annotations=None, **spec):
    """A container may be given as its limits alone."""
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "annotations": annotations or {}},
        "spec": {
            "hostNetwork": True,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 2,
            "initContainers": list(init),
            "containers": [each if "name" in each else container(each) for each in containers],
            **spec,
        },
    }


def segment(word, *shares):
    return "".join(f"{device},{word},{memory},{cores}:" for device, memory, cores in shares)


def ascend_assignment(*slices, word="Ascend910B3"):
    """One (chip, template, MiB) for each container."""
    text = "".join(segment(word, (chip, memory, 0)) + ";" for chip, _, memory in slices)
    return {
        "hami.io/bind-phase": "allocating",
        f"hami.io/{word}-devices-allocated": text,
        f"hami.io/{word}-devices-to-allocate": text,
        f"huawei.com/{word}": json.dumps(
            [{"UUID": chip, **({"temp": name} if name else {})} for chip, name, _ in slices]
        ),
    }


def ascend_pod(name, chip, template="vir05_1c_16g", memory=16384, word="Ascend910B3", **spec):
    return pod(
        name, {f"huawei.com/{word}": 1}, annotations=ascend_assignment((chip, template, memory), word=word), **spec
    )


def gpu_assignment(text):
    return {
        "hami.io/bind-phase": "allocating",
        "hami.io/vgpu-devices-allocated": text,
        "hami.io/vgpu-devices-to-allocate": text,
    }


def gpu_pod(name, *shares, env=None, **spec):
    """Each share is (card, MiB, cores)."""
    only = container({GPU: len(shares)}, env=env)
    return pod(name, only, annotations=gpu_assignment(segment("NVIDIA", *shares) + ";"), **spec)


def volcano_pod(name, *shares):
    """One container for each (card, memory units, cores)."""
    text = ";".join(segment("NVIDIA", share) for share in shares)
    containers = [
        container({VGPU: 1, VGPU_MEMORY: memory, VGPU_CORES: cores}, f"c{i}")
        for i, (_, memory, cores) in enumerate(shares)
    ]
    keys = {
        "volcano.sh/vgpu-ids-new": text,
        "volcano.sh/devices-to-allocate": text,
        "volcano.sh/bind-phase": "allocating",
    }
    return pod(name, *containers, annotations=keys)


def neuron_assignment(*containers):
    """For each container, its core masks by device index."""
    text = "".join(
        segment("AWSNeuron", *((f"node-1-AWSNeuron-{i}", 0, mask) for i, mask in masks.items())) + ";"
        for masks in containers
    )
    return {
        "hami.io/aws-neuron-devices-allocated": text,
        "NEURON_ALLOCATED": "false",
        "hami.io/bind-phase": "allocating",
    }


def neuron_pod(name, resource, count, masks, **spec):
    return pod(name, {resource: count}, annotations=neuron_assignment(masks), **spec)


def with_container(made, **fields):
    """Sets fields of a pod's first container. `env` may be a mapping."""
    if isinstance(fields.get("env"), dict):
        fields["env"] = [{"name": name, "value": value} for name, value in fields["env"].items()]
    made["spec"]["containers"][0] |= fields
    return made


def privileged(made):
    return with_container(made, securityContext={"privileged": True})


def chips(machine):
    return [chip["die"].replace(" ", "-") for chip in machine.read()["ascend"]["devices"]]


def cards(machine):
    return [gpu["uuid"] for gpu in machine.read()["nvidia"]["devices"]]
