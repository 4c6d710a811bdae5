"""Finds the cards and their state: from sysfs, and from `amd-smi` for what sysfs lacks."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hami_plugin.errors import CommandError, NotFound
from hami_plugin.model.devices import Usage
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.vendors.amd import amd_smi, health, kfd, models, processes
from hami_plugin.vendors.amd.amd_smi import Metric, Static
from hami_plugin.vendors.amd.cards import PCI, Card, CardReader, Gpu
from hami_plugin.vendors.amd.health import Reading
from hami_plugin.vendors.amd.kfd import Topology
from hami_plugin.vendors.api import Context

T = TypeVar("T")
KFD_FILE = "/dev/kfd"
_NO_METRIC = Metric(Usage(), None, None)
UNREADABLE = (
    f"some GPUs in {kfd.NODES} cannot be read, since the kernel shows a GPU only to a process that may open it; "
    "run the daemon privileged"
)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What one probe found."""

    cards: tuple[Card, ...] = ()  # in the order of their PCI addresses, with those that have gone
    topology: Topology = field(default_factory=Topology)
    readings: dict[str, Reading] = field(default_factory=dict)  # by the id of each card that is listed
    faults: dict[str, Fault] = field(default_factory=dict)  # of missing cards and device files, by device id


class Prober:
    """Probes the node. A read of sysfs can hang in the driver, so one thread of its own does them all."""

    def __init__(self, context: Context, serves_display_graphics: bool) -> None:
        self._host = context.host
        self._node_name = context.node_name
        self._queries = context.queries
        self._serves_display_graphics = serves_display_graphics
        self._thread = ThreadPoolExecutor(1, "amd-sysfs")
        self._listed: list[Card] = []  # as of the last topology
        self._smi_ids: dict[int, str] | None = None  # device ids by amd-smi's numbers; None until it is asked
        self._statics: dict[str, Static] = {}
        self._metrics_work = True
        self._metrics: dict[str, Metric] = {}  # by device id

    def is_served(self, gfx_version: int) -> bool:
        return self._serves_display_graphics or not models.is_display_graphics(gfx_version)

    async def _in_thread(self, read: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(self._host.timeout):
                return await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except TimeoutError:
            seconds = self._host.timeout
            raise CommandError(
                f"amdgpu's files in sysfs gave no answer within {seconds:g} s; it may be stuck"
            ) from None

    async def run(self, before: Findings, reloaded: bool) -> Findings:
        """Returns the present findings. Raises NotFound where there is nothing to serve, and CommandError."""
        kfd.node_numbers(self._host)  # so that a node without the driver starts no thread
        found = await self._in_thread(lambda: self._read_sysfs(before, reloaded))
        if reloaded or found.topology != before.topology:
            self._smi_ids = None
        await self._ask_amd_smi(found)
        return replace(found, cards=tuple(map(self._with_statics, found.cards)))

    def _read_sysfs(self, before: Findings, reloaded: bool) -> Findings:
        topology = kfd.read_topology(self._host)
        nodes = [node for node in topology.nodes if self.is_served(node.gfx_version)]
        if not nodes and (topology.unreadable or not before.cards):
            raise NotFound(_why_none(topology))
        is_complete = all(gpu.card_minor is not None for card in self._listed for gpu in card.gpus)
        if reloaded or topology != before.topology or not is_complete:
            self._listed = CardReader(self._host, self._node_name, before.cards).read(nodes)
        earlier = {card.id: card for card in before.cards}
        # A partition that cannot be read is not known to be gone, so its card keeps the partitions that it had.
        listed = [
            card
            for card in self._listed
            if not (topology.unreadable and len(card.gpus) < len(earlier.get(card.id, card).gpus))
        ]
        taken = {name for card in listed for name in (card.id, card.bus)}
        missing = [card for card in before.cards if taken.isdisjoint((card.id, card.bus))]
        faults = {card.id: self._fault_of_missing(card, topology) for card in missing}
        for card in listed:
            faults |= {card.id_of(gpu): fault for gpu in card.gpus if (fault := self._fault_of_files(gpu))}
        return Findings(
            cards=tuple(sorted([*listed, *missing], key=lambda card: card.bus)),
            topology=topology,
            readings={card.id: health.read_card(self._host, card.bus) for card in listed},
            faults=faults,
        )

    def _fault_of_missing(self, card: Card, topology: Topology) -> Fault:
        """Returns the fault of a card that is not listed. The driver also drops a card while it repartitions it."""
        if not self._host.exists(f"{PCI}/{card.bus}"):
            return Fault("it is no longer on the PCI bus", Remedy.REBOOT)
        if topology.unreadable:
            return Fault(UNREADABLE, Remedy.NONE, from_device=False)
        return Fault("the amdgpu driver does not list it; see the kernel log", Remedy.REBOOT, from_device=False)

    def _fault_of_files(self, gpu: Gpu) -> Fault | None:
        missing = [path for path in (KFD_FILE, *gpu.device_files) if not self._host.exists(path)]
        return Fault(f"{missing[0]} is missing", Remedy.REBOOT, from_device=False) if missing else None

    async def _ask_amd_smi(self, found: Findings) -> None:
        """Asks for the names once, and for figures while sysfs lacks some. amd-smi is slow to start."""
        if self._smi_ids is None:
            self._smi_ids = {}
            await self._queries.ask("names", "amd-smi adds no model names and no figures", self._read_names)
        self._metrics = {}
        lacks_figures = any(
            card.is_partitioned or None in (*reading.usage, reading.uncorrectable)
            for card in found.cards
            if (reading := found.readings.get(card.id))
        )
        if self._smi_ids and lacks_figures and self._metrics_work:
            await self._queries.ask("metrics", "figures that only amd-smi has are missing", self._read_metrics)

    async def _read_names(self) -> None:
        with contextlib.suppress(NotFound):  # ROCm's tools need not be on the host
            listed = amd_smi.parse_list(await self._host.output(amd_smi.TOOL, *amd_smi.LIST))
            by_kfd_id = {gpu.kfd_id: card.id_of(gpu) for card in self._listed for gpu in card.gpus}
            by_bus = {card.bus: card.id for card in self._listed if not card.is_partitioned}
            ids = {
                number: device_id
                for number, entry in listed.items()
                if (device_id := by_kfd_id.get(entry.kfd_id or -1) or by_bus.get(entry.bus or ""))
            }
            statics = amd_smi.parse_static(await self._host.output(amd_smi.TOOL, *amd_smi.STATIC))
            self._smi_ids = ids
            self._statics = self._by_id(statics)

    async def _read_metrics(self) -> None:
        """Reads the figures. After a failure only the retries of optional queries ask, so no probe waits for them."""
        self._metrics_work = False
        self._metrics = self._by_id(amd_smi.parse_metric(await self._host.output(amd_smi.TOOL, *amd_smi.METRIC)))
        self._metrics_work = True

    def _by_id(self, by_number: dict[int, T]) -> dict[str, T]:
        ids = self._smi_ids or {}
        return {ids[number]: value for number, value in by_number.items() if number in ids}

    def _with_statics(self, card: Card) -> Card:
        """Adds amd-smi's name, and its memory where sysfs gave none."""
        if not (static := self._statics.get(card.id_of(card.gpus[0]))):
            return card
        memory = None if card.is_partitioned else static.memory_mib  # some releases show a partition the whole card's
        gpus = tuple(replace(gpu, memory_mib=gpu.memory_mib or memory) for gpu in card.gpus)
        return replace(card, market_name=static.name or card.market_name, gpus=gpus)

    def with_metrics(self, found: Findings) -> dict[str, Reading]:
        """Returns the readings of the cards and their partitions, with amd-smi's figures where sysfs has none."""
        readings = {}
        for card in (card for card in found.cards if card.id in found.readings):
            own = found.readings[card.id]
            first = self._metrics.get(card.id_of(card.gpus[0]), _NO_METRIC)
            usage = own.usage if card.is_partitioned else Usage(*map(_either, own.usage, first.usage))
            readings[card.id] = own._replace(
                usage=usage,
                memory_busy_percent=_either(own.memory_busy_percent, first.memory_busy_percent),
                uncorrectable=None if own.is_resetting else _either(own.uncorrectable, first.uncorrectable),
            )
            if card.is_partitioned:  # amd-smi's activity is that of the whole card, so only the memory is taken
                for name in map(card.id_of, card.gpus):
                    readings[name] = Reading(Usage(self._metrics.get(name, _NO_METRIC).usage.memory_mib))
        return readings

    async def processes(self, cards: Sequence[Card]) -> dict[str, list[DeviceProcess]]:
        """Returns the processes by card. An old kernel has no folder for them, and then amd-smi is asked."""
        if self._host.exists(processes.FOLDER):
            ids = {gpu.kfd_id: card.id_of(gpu) for card in cards for gpu in card.gpus if gpu.kfd_id}
            by_kfd_id = await self._in_thread(lambda: processes.read(self._host, ids))
            by_id = {ids[kfd_id]: found for kfd_id, found in by_kfd_id.items()}
        else:
            by_id = self._by_id(amd_smi.parse_processes(await self._host.output(amd_smi.TOOL, *amd_smi.PROCESS)))
        return {
            card.id: [
                process._replace(partition=card.id_of(gpu) if card.is_partitioned else "")
                for gpu in card.gpus
                for process in by_id[card.id_of(gpu)]
            ]
            for card in cards
            if all(card.id_of(gpu) in by_id for gpu in card.gpus)
        }


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def _why_none(topology: Topology) -> str:
    if topology.unreadable:
        return UNREADABLE
    if topology.nodes:
        return "the only AMD GPU is the CPU's display graphics, which is offered only with --amd-display-graphics"
    return "the amdgpu driver lists no GPU"
