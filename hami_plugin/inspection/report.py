"""One node's advertised devices, joined with the pods that hold them."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hami_plugin.config.flags import Flags
from hami_plugin.errors import ParseError, Refusal
from hami_plugin.pods import Container, Node, Pod, Role
from hami_plugin.schedulers import registry, segments
from hami_plugin.schedulers.dialect import Row
from hami_plugin.schedulers.registers import Registered


class Finding(NamedTuple):
    severity: str  # "fault" or "warning"
    code: str
    message: str
    remedy: str


class Holder(NamedTuple):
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
    booked_twice: bool = False


@dataclass
class Register:
    key: str
    vendor: str
    word: str
    scheduler: str
    row: Row
    resources: tuple[str, ...]  # the first counts its shares
    uses: dict[str, Use]
    inferred: bool = False  # from the capacities, as the scheduler does for Neuron


@dataclass
class NodeReport:
    node: Node
    registers: list[Register] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def fault(self, code: str, message: str, remedy: str) -> None:
        self.findings.append(Finding("fault", code, message, remedy))

    def warn(self, code: str, message: str, remedy: str) -> None:
        self.findings.append(Finding("warning", code, message, remedy))


Resources = Mapping[tuple[str, str], tuple[str, ...]]  # by scheduler and word

# Volcano's Ascend mode uses HAMi's keys, so HAMi's row reads both.
_ROWS = [
    (name, vendor, row, re.compile(re.escape(row.register).replace(r"\{word\}", "(?P<word>Ascend.*)")))
    for name, make in registry.DIALECTS.items()
    for vendor, row in make(Flags()).rows.items()
    if (name, vendor) != ("volcano", "ascend")
]
_WORDS = {"nvidia": "NVIDIA", "neuron": "AWSNeuron"}
LOCK_KEYS = sorted({row.lock for _, _, row, _ in _ROWS if row.lock})


def build(node: Node, pods: Sequence[Pod], resources: Resources) -> NodeReport:
    report = NodeReport(node)
    report.registers += _registers(report, resources)
    for register in report.registers:
        for pod in pods:
            if not pod.finished:
                _charge(report, register, pod)
    return report


def _registers(report: NodeReport, resources: Resources) -> Iterator[Register]:
    node = report.node
    for scheduler, vendor, row, pattern in _ROWS:
        for key, value in node.annotations.items():
            if match := pattern.fullmatch(key):
                word = match.groupdict().get("word") or _WORDS[vendor]
                try:
                    devices = row.decode(value)
                except ParseError as error:
                    remedy = "restart the node's plugin, or check that its --register-format suits the scheduler"
                    report.fault("Unparsable", f"{key} cannot be read: {error}", remedy)
                    continue
                if repeated := [name for name, count in Counter(d.id for d in devices).items() if count > 1]:
                    report.fault(
                        "DuplicateId", f"{key} lists {repeated[0]} twice", "run hami-plugin doctor on the node"
                    )
                names = resources.get((scheduler, word), (f"huawei.com/{word}",))
                yield Register(key, vendor, word, scheduler, row, names, {d.id: Use(d) for d in devices})
        if vendor == "neuron" and row.register not in node.annotations:
            names = resources[scheduler, _WORDS[vendor]]
            cores, count = (node.capacity.get(name, 0) for name in names)
            if 0 < count <= 1024:
                each = cores // count
                devices = [
                    Registered(f"{node.name}-AWSNeuron-{i}", each, 0, each, "AWSNeuron", True, i) for i in range(count)
                ]
                yield Register(
                    "status.capacity", vendor, "AWSNeuron", scheduler, row, names, {d.id: Use(d) for d in devices}, True
                )


def _charge(report: NodeReport, register: Register, pod: Pod) -> None:
    key = register.row.allocated.format(word=register.word)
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
        owners = {paired[each.name].position: each for each in pod.containers if each.name in paired}
    # A scheduler counts the larger of a pod's init containers and the sum of its regular ones.
    regular: dict[str, list[Holder]] = {}
    initial: dict[str, list[Holder]] = {}
    for segment in found:
        owner = owners.get(segment.position)
        for share in segment.shares:
            device = share.device.partition("[")[0]  # older MIG assignments add a slot to the id
            if device not in register.uses:
                message = f"{pod.key} is assigned {share.device}, which {register.key} does not list"
                report.fault(
                    "DeviceGone", message, "restore the device or its id, or delete the pod: its share is not counted"
                )
                continue
            holder = Holder(pod.key, owner.name if owner else None, share.memory_mib, share.cores)
            register.uses[device].holders.append(holder)
            (initial if owner and owner.role is not Role.REGULAR else regular).setdefault(device, []).append(holder)
    for device in regular.keys() | initial.keys():
        _count(register, register.uses[device], regular.get(device, []), initial.get(device, []))


def _count(register: Register, use: Use, regular: list[Holder], initial: list[Holder]) -> None:
    use.shares += len(regular) or 1
    use.memory += max([sum(each.memory for each in regular), *(each.memory for each in initial)])
    if register.vendor != "neuron":
        use.cores += max([sum(each.cores for each in regular), *(each.cores for each in initial)])
        return
    for holder in regular or initial[:1]:
        mask = holder.cores & ((1 << min(max(use.device.count, 0), 31)) - 1)
        use.booked_twice = use.booked_twice or bool(use.cores & mask)
        use.cores |= mask
