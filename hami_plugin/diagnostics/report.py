"""One node's advertised devices, joined with the pods that hold them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hami_plugin.diagnostics.schemes import Scheme, unscheduled
from hami_plugin.errors import ParseError, Refusal
from hami_plugin.model import description
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.pods import Container, Node, Pod, Role
from hami_plugin.model.scheduling import Family
from hami_plugin.schedulers import registry, segments
from hami_plugin.schedulers.registers import Registered


class Finding(NamedTuple):
    """Something that is wrong with a node."""

    severity: str  # "fault" or "warning"
    code: str
    message: str
    remedy: str


class Holder(NamedTuple):
    """One container's part of a device."""

    pod: str
    container: str | None
    memory: int
    cores: int


@dataclass
class Use:
    """A device, and what a scheduler counts against it."""

    device: Registered
    shares: int = 0
    memory: int = 0
    cores: int = 0
    holders: list[Holder] = field(default_factory=list)
    counted: list[Holder] = field(default_factory=list)  # without those whose part a pod's other containers reuse
    booked_twice: bool = False
    later_holders: list[Holder] = field(default_factory=list)  # those that are not their pod's first container
    fault: str = ""  # why it is unhealthy, where the node says
    cordoned: bool = False
    slices_taken: set[int] = field(default_factory=set)  # by partitions made on demand
    exclusive: bool = False  # under DRA: it takes one claim, whatever that asks for
    withdrawn: bool = False  # under DRA: no ResourceSlice lists it, as where the API server drops taints


@dataclass
class Register:
    """One list of devices on a Node, with their use."""

    key: str
    scheme: Scheme
    family: Family
    uses: dict[str, Use]
    inferred: bool = False  # from the capacities, as a scheduler does that reads no register
    soft: bool = False  # sliced by a limiter, not by templates
    memory_unit: int = 1  # MiB
    memory_by_namespace: Counter[str] = field(default_factory=Counter)
    cores_by_namespace: Counter[str] = field(default_factory=Counter)

    @property
    def by_core(self) -> bool:
        """Tells whether a share is one core, in which case assignments are bit masks."""
        return self.family.whole_resource is not None

    @property
    def uses_dra(self) -> bool:
        return self.scheme.scheduler == "dra"

    @property
    def resources(self) -> list[str]:
        return [name for name in (self.family.resource, self.family.whole_resource) if name]

    @property
    def selector_keys(self) -> list[str]:
        return self.scheme.keys.placing.selector_keys(self.family.word)

    def annotation(self, template: str | None) -> str:
        return (template or "").format(word=self.family.word)


@dataclass
class NodeReport:
    """All that is found out about one node."""

    node: Node
    registers: list[Register] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    described: dict[str, DeviceSummary] = field(default_factory=dict)  # empty under another plugin

    def fault(self, code: str, message: str, remedy: str) -> None:
        self.findings.append(Finding("fault", code, message, remedy))

    def warn(self, code: str, message: str, remedy: str) -> None:
        self.findings.append(Finding("warning", code, message, remedy))


def build(node: Node, pods: Sequence[Pod], schemes: Sequence[Scheme]) -> NodeReport:
    """Reads the node's device lists, and charges each unfinished pod to its devices."""
    report = NodeReport(node)
    try:
        report.described = description.decode(node.annotations)
    except ParseError as error:
        report.fault("Unparsable", str(error), "delete that annotation; the daemon writes it again")
    own = _unscheduled(report)
    for scheme in schemes:
        report.registers += _written(report, scheme)
        if not any(summary.vendor == scheme.vendor and summary.resource for summary in report.described.values()):
            report.registers += _inferred(node, scheme)
    for register in report.registers:
        for pod in pods:
            if not pod.finished:
                _charge(report, register, pod)
    report.registers += own
    _add_descriptions(report)
    return report


def _unscheduled(report: NodeReport) -> list[Register]:
    """Returns the device lists that no scheduler reads, from the daemon's own description."""
    registers: dict[str, Register] = {}
    for summary in report.described.values():
        if not summary.resource or summary.published_as:
            continue
        if summary.resource not in registers:
            family = Family(summary.vendor, summary.resource, whole_resource=summary.whole_resource or None)
            registers[summary.resource] = Register(description.DEVICES, unscheduled(summary.vendor), family, {})
        register = registers[summary.resource]
        device = Registered(
            summary.id, summary.count, summary.memory, summary.cores, summary.model, not summary.fault, summary.index
        )
        use = register.uses[summary.id] = Use(device, holders=[Holder(*holder) for holder in summary.holders])
        if use.holders:
            count(register, use, use.holders, [])
    return list(registers.values())


def _add_descriptions(report: NodeReport) -> None:
    cordoned = description.cordoned_ids(report.node.annotations, registry.CORDON_KEYS)
    for register in report.registers:
        for device_id, use in register.uses.items():
            use.cordoned = device_id in cordoned
            if described := report.described.get(device_id):
                use.fault = described.fault
                register.memory_unit = described.memory_unit
                if described.cordoned:  # the register shows that as count 0
                    use.cordoned = True
                    use.device = replace(use.device, count=described.count)


def _written(report: NodeReport, scheme: Scheme) -> Iterator[Register]:
    """Yields the scheme's device lists that the Node's annotations hold."""
    for key, value in report.node.annotations.items():
        if not (match := scheme.pattern.fullmatch(key)):
            continue
        try:
            devices = scheme.keys.decode(value)
        except ParseError as error:
            remedy = "restart the node's plugin, or check that its --register-format suits the scheduler"
            report.fault("Unparsable", f"{key} cannot be read: {error}", remedy)
            continue
        # The register of a node whose every device has been renamed still lists them, without shares.
        devices = [entry for entry in devices if entry.count or not _is_renamed(report, entry.id)]
        if repeated := [name for name, count in Counter(entry.id for entry in devices).items() if count > 1]:
            report.fault("DuplicateId", f"{key} lists {repeated[0]} twice", "run hami-plugin doctor on the node")
        word = (
            match.groupdict().get("word") or scheme.keys.word or next((entry.type for entry in devices), scheme.vendor)
        )
        if soft := report.node.annotations.get(scheme.keys.soft_switch or "") == "true":
            # Older plugins publish the chip's AI cores there, which the scheduler then reads as 100%.
            devices = [replace(device, cores=max(device.cores, 100)) for device in devices]
        yield Register(key, scheme, scheme.family(word), {entry.id: Use(entry) for entry in devices}, soft=soft)


def _is_renamed(report: NodeReport, device_id: str) -> bool:
    return device_id in report.described and bool(report.described[device_id].reserved_as)


def _inferred(node: Node, scheme: Scheme) -> Iterator[Register]:
    """Yields the device lists that a scheduler derives from the Node's capacity."""
    for family in scheme.families:
        total = node.capacity.get(family.whole_resource or "", 0)
        if 0 < total <= 1024 and scheme.keys.register not in node.annotations:
            cores = node.capacity.get(family.resource, 0) // total
            devices = [
                Registered(f"{node.name}-{family.word}-{i}", cores, 0, cores, family.word, True, i)
                for i in range(total)
            ]
            yield Register(
                "status.capacity", scheme, family, {device.id: Use(device) for device in devices}, inferred=True
            )


def _charge(report: NodeReport, register: Register, pod: Pod) -> None:
    """Adds the pod's assignment to the use of its devices."""
    key = register.annotation(register.scheme.keys.allocated)
    if key not in pod.annotations:
        return
    try:
        found = segments.decode(pod.annotations[key])
    except ParseError as error:
        report.fault("Unparsable", f"{key} of {pod.key} cannot be read: {error}", "delete the pod and create it again")
        return
    owners: dict[int, Container] = {}
    with contextlib.suppress(Refusal):
        paired = segments.pair(found, pod.containers, register.resources)
        owners = {
            paired[container.name].position: container for container in pod.containers if container.name in paired
        }
    regular: dict[str, list[Holder]] = {}
    initial: dict[str, list[Holder]] = {}
    for segment in found:
        owner = owners.get(segment.position)
        if pod.init_done and owner and owner.role is Role.INIT:
            continue  # the scheduler has freed its share
        for share in segment.shares:
            device = share.device.partition("[")[0]  # older MIG assignments add a slot to the id
            if device not in register.uses and device in report.described:
                message = f"{pod.key} runs on {device}, which is no longer offered to new pods"
                report.warn("DeviceDraining", message, "do nothing; the device is free once the pod has ended")
                continue
            if device not in register.uses:
                message = f"{pod.key} is assigned {share.device}, which {register.key} does not list"
                report.fault(
                    "DeviceGone", message, "restore the device or its id, or delete the pod: its share is not counted"
                )
                continue
            holder = Holder(pod.key, owner.name if owner else None, share.memory_mib, share.cores)
            register.uses[device].holders.append(holder)
            if segment is not found[0]:
                register.uses[device].later_holders.append(holder)
            (initial if owner and owner.role is not Role.REGULAR else regular).setdefault(device, []).append(holder)
    for device, slices in register.scheme.keys.placing.placements(pod):
        if device in register.uses:
            register.uses[device].slices_taken.update(slices)
    for device in regular.keys() | initial.keys():
        count(register, register.uses[device], regular.get(device, []), initial.get(device, []))


def count(register: Register, use: Use, regular: list[Holder], initial: list[Holder]) -> None:
    """Adds one pod to a device's use: the larger of an init container and the sum of its regular ones."""
    namespace = (regular or initial)[0].pod.partition("/")[0]
    use.shares += len(regular) or 1
    alternatives = [regular, *([holder] for holder in initial)]
    use.counted += max(alternatives, key=lambda holders: (sum(holder.memory for holder in holders), len(holders)))
    memory = max([sum(holder.memory for holder in regular), *(holder.memory for holder in initial)])
    use.memory += memory
    register.memory_by_namespace[namespace] += memory
    if not register.by_core:
        cores = max([sum(holder.cores for holder in regular), *(holder.cores for holder in initial)])
        use.cores += cores
        register.cores_by_namespace[namespace] += cores
        return
    for holder in regular or initial[:1]:
        mask = holder.cores & ((1 << min(max(use.device.count, 0), 31)) - 1)
        use.booked_twice = use.booked_twice or bool(use.cores & mask)
        use.cores |= mask
