"""The annotations through which HAMi and Volcano schedule GPUs."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hami_plugin.config.flags import Flags, Option, one_of
from hami_plugin.errors import ParseError
from hami_plugin.model import topology
from hami_plugin.model.allocation import ContainerEdits, Share
from hami_plugin.model.devices import Device, Resource
from hami_plugin.model.pods import Pod
from hami_plugin.model.scheduling import LimiterLayout, SchedulerCapabilities
from hami_plugin.schedulers import hami, registers, volcano
from hami_plugin.schedulers.api import SchedulerKeys
from hami_plugin.schedulers.placing import Annotations, Placing, listed, span
from hami_plugin.schedulers.registers import Registered
from hami_plugin.schedulers.segments import Segment, json_objects
from hami_plugin.text import compact_json

MIG_ALLOCATIONS = "hami.io/vgpu-mig-allocations"
SCORES = "hami.io/node-nvidia-score"
_FORMATS: dict[str, Callable[[list[Registered]], str]] = {
    "json": registers.encode_json,
    "legacy": registers.encode_legacy,
    "legacy7": functools.partial(registers.encode_legacy, short=True),
}
REGISTER_FORMAT = Option(
    "register-format",
    one_of(*_FORMATS),
    "json",
    "the format of the node annotation that lists the GPUs: json for HAMi 2.8 and later, legacy for 2.5 to 2.7, "
    "and legacy7 for 2.4",
)


def _entry(device: Device) -> Registered:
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
    return replace(hami.registered(device, type_name), mode=device.mode, profiles=profiles)


def _scores(resource: Resource) -> str:
    entries = []
    for device in resource.devices:
        scores = {peer.id: topology.pair_score(device, peer) for peer in resource.devices if peer is not device}
        entries.append({"uuid": device.id, "score": scores})
    return compact_json(entries)


def _mig_place(entry: dict[str, Any]) -> tuple[str, str]:
    return str(entry.get("containerIndex", 0)), str(entry.get("deviceIndex", 0))


def with_mig_placements(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """Adds each share's MIG profile and placement. `containerIndex` is a segment's position, not a container's."""
    if not pod.annotations.get(MIG_ALLOCATIONS):
        return found
    entries = {_mig_place(entry): entry for entry in json_objects(pod, MIG_ALLOCATIONS)}

    def detailed(segment: Segment) -> Iterator[Share]:
        for number, share in enumerate(segment.shares):
            entry = entries.get((str(segment.position), str(number)), {})
            yield replace(share, details=entry) if entry.get("gpuUUID") == share.device else share

    return [segment._replace(shares=tuple(detailed(segment))) for segment in found]


def mig_placements(pod: Pod) -> list[tuple[str, range]]:
    """Returns the card and the slices of each MIG instance that the scheduler placed for the pod."""
    try:
        entries = json_objects(pod, MIG_ALLOCATIONS) if MIG_ALLOCATIONS in pod.annotations else []
    except ParseError:
        return []  # such a pod is refused
    return [(str(entry.get("gpuUUID")), span(entry.get("placement"))) for entry in entries]


def write_mig(pod: Pod, segment: Segment, edits: ContainerEdits) -> dict[str, str]:
    """Returns the pod's MIG annotation with the ids of the instances that were made for this container."""
    if not edits.made:
        return {}
    made = {(str(segment.position), str(number)): fields for number, fields in enumerate(edits.made)}
    entries = [{**entry, **made.get(_mig_place(entry), {})} for entry in json_objects(pod, MIG_ALLOCATIONS)]
    return {MIG_ALLOCATIONS: compact_json(entries)}


_NUMA_BIND = "nvidia.com/numa-bind"


def _unmodelled_by_hami(annotations: Annotations) -> list[str]:
    """Names the one combination whose outcome depends on HAMi's order of cards: it sees only the last NUMA node."""
    is_both = _NUMA_BIND in annotations and "topology-aware" in listed(annotations, hami.POLICY)
    return [f"{_NUMA_BIND} together with the topology-aware policy"] if is_both else []


def _unmodelled_by_volcano(annotations: Annotations) -> list[str]:
    is_spread = annotations.get("volcano.sh/vgpu-podgroup-policy") == "spread"
    return ["the rule that pods of its PodGroup do not share a card"] if is_spread else []


_PLACING = Placing(
    ids="nvidia.com/use-gpuuuid",
    not_ids="nvidia.com/nouse-gpuuuid",
    types="nvidia.com/use-gputype",
    not_types="nvidia.com/nouse-gputype",
    mode="nvidia.com/vgpu-mode",
    numa=_NUMA_BIND,
    enforces_quota=True,
    placements=mig_placements,
    extra_resources=("nvidia.com/priority",),
    unmodelled=_unmodelled_by_hami,
)


def hami_keys(flags: Flags) -> SchedulerKeys:
    return SchedulerKeys(
        capabilities=SchedulerCapabilities(
            scheduled=True,
            has_device_config=True,
            flags_beat_file=False,
            partitions_on_demand=flags[REGISTER_FORMAT] == "json",
        ),
        domain=hami.DOMAIN,
        register="hami.io/node-nvidia-register",
        encode=lambda resource: _FORMATS[flags[REGISTER_FORMAT]](list(map(_entry, resource.devices))),
        decode=registers.decode_either,
        handshake="hami.io/node-handshake",
        allocated="hami.io/vgpu-devices-allocated",
        to_allocate="hami.io/vgpu-devices-to-allocate",
        lock=hami.LOCK,
        extras={SCORES: _scores},
        optional=frozenset([SCORES]),
        links=SCORES,
        placing=_PLACING,
        word="NVIDIA",
        complete=with_mig_placements,
        write_back=write_mig,
    )


def _vgpu_register(resource: Resource) -> str:
    """Encodes the cards with well-linked ones side by side, because Volcano takes them by position."""
    by_minor = sorted(resource.devices, key=lambda device: (device.minor or 0, device.index))
    return registers.encode_volcano(
        replace(
            volcano.full_if_faulty(hami.registered(device, f"NVIDIA-{device.model}")),
            memory=device.offered_memory_mib // resource.memory_unit_mib,
            mode="hami-core",
        )
        for device in topology.neighbourly_order(by_minor)
    )


def volcano_keys(flags: Flags) -> SchedulerKeys:
    return SchedulerKeys(
        capabilities=SchedulerCapabilities(
            scheduled=True,
            has_device_config=True,
            defaults={
                "resourceCountName": "volcano.sh/vgpu-number",
                "resourceMemoryName": "volcano.sh/vgpu-memory",
                "resourceCoreName": "volcano.sh/vgpu-cores",
                "gdrcopy-enabled": True,
                "gds-enabled": True,
                "mofed-enabled": True,
            },
            tallied=True,
            shared_cache="/tmp/vgpu",
            limiter=LimiterLayout(
                below_hook_path="",
                caches="vgpu/containers",
                earlier_caches=("/tmp/vgpu/containers",),
                mounted_at="/usr/local/vgpu",
                oversubscribes_by_cores=True,
                sets_log_level=False,
                mounts_licence=False,
                opts_out_by_any_value=True,
            ),
        ),
        domain="volcano.sh",
        register="volcano.sh/node-vgpu-register",
        encode=_vgpu_register,
        decode=registers.decode_volcano,
        handshake="volcano.sh/node-vgpu-handshake",
        allocated="volcano.sh/vgpu-ids-new",
        to_allocate="volcano.sh/devices-to-allocate",
        lock="hamivgpu",
        placing=Placing(
            ids="volcano.sh/vgpu-use-gpuuuid",
            not_ids="volcano.sh/vgpu-nouse-gpuuuid",
            types=_PLACING.types,
            not_types=_PLACING.not_types,
            types_take_precedence=True,
            mode="volcano.sh/vgpu-mode",
            unmodelled=_unmodelled_by_volcano,
        ),
        word="NVIDIA",
        on_success={"volcano.sh/vgpu-time": str(2**64 - 1)},
    )
