"""The annotations through which HAMi schedules Neuron devices."""

from collections.abc import Sequence
from dataclasses import replace

from hami_plugin.config.flags import Flags, Option, boolean
from hami_plugin.errors import ParseError
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Resource, UnitKind
from hami_plugin.model.pods import Node, Pod
from hami_plugin.schedulers import hami, placing, registers
from hami_plugin.schedulers.api import Alarm, SchedulerKeys
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered
from hami_plugin.schedulers.segments import Segment
from hami_plugin.text import excerpt, integer

FAULT_TAINT: Option[bool | None] = Option(
    "neuron-fault-taint",
    boolean,
    None,
    "true taints the node NoSchedule as soon as a Neuron device is faulty, and false never does; by "
    "default, the node is tainted once the fault has failed a pod",
)


def _register(resource: Resource) -> str:
    return registers.encode_json(
        replace(hami.registered(device, resource.word), custom={"AWSCoresPerNeuronDevice": device.cores})
        for device in resource.devices
    )


def _link_neurons(free: Sequence[Registered], count: int, node: Node) -> Sequence[Registered]:
    if count == 1 or "inf" in node.labels.get("node.kubernetes.io/instance-type", "").lower():
        return placing.run_of(free, count, 1)
    return placing.run_of(free, count, count) if count in (4, 8, 16) else []


_PLACING = Placing(
    "aws.amazon.com/use-neuron-uuid", "aws.amazon.com/nouse-neuron-uuid", link=_link_neurons, addressable_cores=2
)


def _without_node_name(share: Share) -> Share:
    return replace(share, device="-".join(share.device.split("-")[-2:]))


def read_assignment(resource: Resource, pod: Pod, found: list[Segment]) -> list[Segment]:
    """Takes the node's name off HAMi's ids, or else cuts the flat list of AWS's own extension by the requests."""
    if found:
        return [segment._replace(shares=tuple(map(_without_node_name, segment.shares))) for segment in found]
    listed = pod.annotations.get("AWS_NEURON_IDS")
    if not listed:
        return []
    counts = [container.limits[resource.name] for container in pod.requesting(resource.name)]
    entries = listed.split(",")
    numbers = [number for number in map(integer, entries[: sum(counts)]) if number is not None and number >= 0]
    if not len(numbers) == len(entries) == sum(counts):
        raise ParseError(f"AWS_NEURON_IDS is {excerpt(listed)}, but the pod asks for {sum(counts)}")
    stride = max(1, resource.devices[0].shares) if resource.unit_kind is UnitKind.CORE else 1
    for position, count in enumerate(counts):
        masks: dict[int, int] = {}
        for number in numbers[:count]:
            masks[number // stride] = masks.get(number // stride, 0) | 1 << number % stride
        found.append(Segment(position, tuple(Share(f"{resource.word}-{i}", 0, mask) for i, mask in masks.items())))
        numbers = numbers[count:]
    return found


def hami_keys(flags: Flags) -> SchedulerKeys:
    taint = flags[FAULT_TAINT]
    return SchedulerKeys(
        capabilities=hami.CAPABILITIES,
        domain=hami.DOMAIN,
        register="hami.io/node-register-AWSNeuron",
        encode=_register,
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
        complete=read_assignment,
        placing=_PLACING,
        word="AWSNeuron",
    )
