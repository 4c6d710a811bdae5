"""HAMi's protocol."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from hami_plugin.config.flags import Flags, Option, boolean, one_of
from hami_plugin.model import topology
from hami_plugin.model.devices import Device, Resource, SchedulerCapabilities
from hami_plugin.model.pods import Node
from hami_plugin.schedulers import placing, registers, vendor_annotations
from hami_plugin.schedulers.api import Alarm, Scheduler, SchedulerKeys
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered
from hami_plugin.text import compact_json

LOCK = "hami.io/mutex.lock"
CORDON = "hami.io/device-cordon"
SCORES = "hami.io/node-nvidia-score"
_CONFIG_MAPS = "app.kubernetes.io/component in (hami-scheduler,hami-device-plugin)"
_FORMATS: dict[str, Callable[[list[Registered]], str]] = {
    "json": registers.encode_json,
    "legacy": registers.encode_legacy,
    "legacy7": functools.partial(registers.encode_legacy, short=True),
}
REGISTER_FORMAT = Option(
    "register-format",
    one_of(*_FORMATS),
    "json",
    "NVIDIA encoding: json (HAMi 2.8 on), legacy (2.5 to 2.7), legacy7 (2.4)",
)
FAULT_TAINT: Option[bool | None] = Option(
    "neuron-fault-taint",
    boolean,
    None,
    "taint the node NoSchedule as soon as a Neuron device is faulty, or never; unset: once the fault has cost a pod",
)


def registered(device: Device, type_name: str) -> Registered:
    return Registered(
        id=device.id,
        index=device.index,
        count=device.shares,
        memory=device.offered_memory_mib,
        cores=device.offered_cores,
        type=type_name,
        numa=device.numa_node or 0,
        healthy=device.healthy,
    )


def ascend_entries(resource: Resource) -> list[Registered]:
    grouped = resource.word.startswith("Ascend910")
    return [
        replace(registered(d, resource.word), custom={"NetworkID": d.group} if grouped else {})
        for d in resource.devices
    ]


def _neuron_register(resource: Resource) -> str:
    return registers.encode_json(
        replace(registered(device, resource.word), custom={"AWSCoresPerNeuronDevice": device.cores})
        for device in resource.devices
    )


def _nvidia_entry(device: Device) -> Registered:
    profiles = [
        {
            "name": profile.name,
            "memoryMB": profile.memory_mib,
            "core": profile.core_percent,
            "sliceCount": profile.slices,
            "placements": [{"start": start, "size": profile.size} for start in profile.starts],
        }
        for profile in device.profiles
    ]
    type_name = device.model if device.model.startswith("NVIDIA") else f"NVIDIA-{device.model}"
    return replace(registered(device, type_name), mode=device.mode, profiles=profiles)


def _scores(resource: Resource) -> str:
    return compact_json(
        [
            {"uuid": one.id, "score": {d.id: topology.pair_score(one, d) for d in resource.devices if d is not one}}
            for one in resource.devices
        ]
    )


def _link_chips(free: Sequence[Registered], count: int, node: Node) -> Sequence[Registered]:
    return placing.whole_pairs(free, count) if count > 1 and free[0].type == "Ascend910C" else free[:count]


def _link_neurons(free: Sequence[Registered], count: int, node: Node) -> Sequence[Registered]:
    if count == 1 or "inf" in node.labels.get("node.kubernetes.io/instance-type", "").lower():
        return placing.run_of(free, count, 1)
    return placing.run_of(free, count, count) if count in (4, 8, 16) else []


GPU_PLACING = Placing(
    ids="nvidia.com/use-gpuuuid",
    not_ids="nvidia.com/nouse-gpuuuid",
    types="nvidia.com/use-gputype",
    not_types="nvidia.com/nouse-gputype",
    mode="nvidia.com/vgpu-mode",
    numa="nvidia.com/numa-bind",
    enforces_quota=True,
    placements=vendor_annotations.mig_placements,
)
_NEURON_PLACING = Placing(
    "aws.amazon.com/use-neuron-uuid", "aws.amazon.com/nouse-neuron-uuid", link=_link_neurons, addressable_cores=2
)
ASCEND = SchedulerKeys(
    capabilities=SchedulerCapabilities(scheduled=True, has_device_config=True),
    domain="hami.io",
    register="hami.io/node-register-{word}",
    encode=lambda resource: registers.encode_json(ascend_entries(resource)),
    decode=registers.decode_json,
    handshake="hami.io/node-handshake-{word}",
    allocated="hami.io/{word}-devices-allocated",
    to_allocate="hami.io/{word}-devices-to-allocate",
    lock=LOCK,
    extras={"hami-vnpu-core": lambda resource: str(resource.devices[0].mode == "hami-core").lower()},
    complete=vendor_annotations.ascend,
    soft_switch="hami-vnpu-core",
    placing=Placing(
        "hami.io/use-{word}-uuid",
        "hami.io/no-use-{word}-uuid",
        soft=("huawei.com/vnpu-mode", "hami-core"),
        link=_link_chips,
    ),
    word="Ascend",
    resource="huawei.com/{word}",
)


def scheduler(flags: Flags) -> Scheduler:
    taint = flags[FAULT_TAINT]
    neuron = SchedulerKeys(
        capabilities=SchedulerCapabilities(scheduled=True, has_device_config=True),
        domain="hami.io",
        register="hami.io/node-register-AWSNeuron",
        encode=_neuron_register,
        decode=registers.decode_json,
        allocated="hami.io/aws-neuron-devices-allocated",
        alarm=Alarm(
            "NeuronDeviceFault",
            "hami-plugin.io/neuron-fault",
            bool(taint),
            taints_after_loss=taint is None,
            cordon_taint="hami-plugin.io/neuron-cordon",
        ),
        on_success={"NEURON_ALLOCATED": "true"},
        complete=vendor_annotations.neuron,
        placing=_NEURON_PLACING,
        word="AWSNeuron",
    )
    nvidia = SchedulerKeys(
        capabilities=SchedulerCapabilities(
            scheduled=True,
            has_device_config=True,
            flags_beat_file=False,
            partitions_on_demand=flags[REGISTER_FORMAT] == "json",
        ),
        domain="hami.io",
        register="hami.io/node-nvidia-register",
        encode=lambda resource: _FORMATS[flags[REGISTER_FORMAT]](list(map(_nvidia_entry, resource.devices))),
        decode=registers.decode_either,
        handshake="hami.io/node-handshake",
        allocated="hami.io/vgpu-devices-allocated",
        to_allocate="hami.io/vgpu-devices-to-allocate",
        lock=LOCK,
        extras={SCORES: _scores},
        optional=frozenset([SCORES]),
        links=SCORES,
        placing=GPU_PLACING,
        word="NVIDIA",
        complete=vendor_annotations.mig,
        write_back=vendor_annotations.write_mig,
    )
    hint = (
        "It did not pass through HAMi's scheduler: remove spec.nodeName and check that HAMi's webhook is running. "
        "(A node without HAMi needs --scheduler none.)"
    )
    return Scheduler(
        "hami", {"neuron": neuron, "ascend": ASCEND, "nvidia": nvidia}, bypass_hint=hint, config_maps=_CONFIG_MAPS
    )
