"""Groups the topology's nodes into cards, and gives each card an id that lasts."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hami_plugin.host.system import Host
from hami_plugin.model.devices import MIB
from hami_plugin.text import integer, printable
from hami_plugin.vendors.amd import kfd, models
from hami_plugin.vendors.amd.kfd import Node

PCI = "/sys/bus/pci/devices"
_PLATFORM = "/sys/devices/platform"


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """What ROCm counts as one GPU: a whole card, or one compute partition of a card."""

    partition: int
    order: int  # its number in the topology
    kfd_id: int
    unique_id: int
    render_minor: int
    card_minor: int | None
    compute_units: int
    simds: int
    memory_mib: int | None
    rocm_id: str  # what ROCm's device plugin calls it

    @property
    def device_files(self) -> list[str]:
        card = [] if self.card_minor is None else [f"/dev/dri/card{self.card_minor}"]
        return [*card, f"/dev/dri/renderD{self.render_minor}"]


@dataclass(frozen=True, kw_only=True)
class Card:
    """One PCI device, with the GPUs that it shows. It is also the schema of the stored facts."""

    id: str
    bus: str
    serial: int
    device_id: int
    gfx_version: int
    gpus: tuple[Gpu, ...]
    mode: str = ""  # such as cpx_nps4; empty for a card that cannot be partitioned
    product_name: str = ""  # from the driver
    market_name: str = ""  # from amd-smi
    numa_node: int | None = None
    pcie_root: str = ""
    hive: int = 0
    xgmi_peers: tuple[str, ...] = ()  # PCI addresses

    @property
    def is_partitioned(self) -> bool:
        return any(gpu.partition for gpu in self.gpus) or not (self.mode or "spx").startswith("spx")

    @property
    def model(self) -> str:
        return self.market_name or self.product_name or models.fallback_name(self.device_id, self.gfx_version)

    def id_of(self, gpu: Gpu) -> str:
        return f"{self.id}-p{gpu.partition}" if self.is_partitioned else self.id


def smi_uuid(serial: int, device_id: int) -> str:
    """Returns the UUID that amd-smi shows for a card.

    HAMi's AMD plugin registers a card under it, so the assignments of pods that it served stay valid.
    """
    digits = f"{serial % 2**64:016x}"
    return f"{digits[:2]}ff{device_id % 2**16:04x}-0000-1000-80{digits[2:4]}-{digits[4:]}"


def _drm_minors(host: Host, folder: str) -> dict[str, int]:
    """Returns the numbers of a sysfs device's DRM nodes, under the keys `card` and `renderD`."""
    found = (re.fullmatch(r"(card|renderD)([0-9]{1,7})", name) for name in host.list(f"{folder}/drm"))
    return {match[1]: int(match[2]) for match in found if match}


class CardReader:
    """Describes the cards of one topology. Reading a card's partition mode wakes it, so this is done only on change."""

    def __init__(self, host: Host, node_name: str, remembered: Sequence[Card]) -> None:
        self._host = host
        self._node_name = node_name
        self._remembered = {card.bus: card for card in remembered}
        platform = (f"{_PLATFORM}/{name}" for name in host.list(_PLATFORM) if name.startswith("amdgpu_xcp"))
        self._partition_folders = {_drm_minors(host, folder).get("renderD"): folder for folder in platform}

    def read(self, nodes: Sequence[Node]) -> list[Card]:
        buses = {node.number: self._bus(node) for node in nodes}
        cards = [
            self._card(bus, [node for node in nodes if buses[node.number] == bus], buses)
            for bus in sorted(set(buses.values()))
        ]
        serials = Counter(card.serial for card in cards)
        return [self._identified(card, has_own_serial=serials[card.serial] == 1) for card in cards]

    def _bus(self, node: Node) -> str:
        """Returns the address of a node's card. Only a virtual function has a PCI function other than 0."""
        own = node.address(node.function)
        is_own_device = _drm_minors(self._host, f"{PCI}/{own}").get("renderD") == node.render_minor
        return own if is_own_device else node.address(0)

    def _card(self, bus: str, nodes: Sequence[Node], buses: Mapping[int, str]) -> Card:
        host = self._host
        first = nodes[0]
        modes = [host.read(f"{PCI}/{bus}/current_{kind}_partition") or "" for kind in ("compute", "memory")]
        mode = "_".join(modes).lower()
        earlier = self._remembered.get(bus)
        if not re.fullmatch(r"[a-z]px_nps[0-9]{1,2}", mode):  # the files cannot be read during a reset
            mode = earlier.mode if earlier and len(earlier.gpus) == len(nodes) else ""
        peers = {buses[number] for number in kfd.xgmi_peers(host, first) if number in buses}
        card = Card(
            id="",
            bus=bus,
            serial=first.unique_id,
            device_id=first.device_id,
            gfx_version=first.gfx_version,
            gpus=tuple(sorted((self._gpu(bus, node) for node in nodes), key=lambda gpu: gpu.partition)),
            mode=mode,
            product_name=printable(host.read(f"{PCI}/{bus}/product_name") or "", 80),
            numa_node=host.numa_node(bus),
            pcie_root=host.pcie_root(bus),
            hive=first.hive,
            xgmi_peers=tuple(sorted(peers - {bus})),
        )
        if card.is_partitioned:
            return replace(card, serial=self._serial_of_partitioned(card))
        total = integer(host.read(f"{PCI}/{bus}/mem_info_vram_total")) or 0
        gpus = (replace(gpu, memory_mib=gpu.memory_mib or total // MIB or None) for gpu in card.gpus)
        return replace(card, gpus=tuple(gpus))

    def _gpu(self, bus: str, node: Node) -> Gpu:
        is_first = node.address(node.function) == bus
        folder = f"{PCI}/{bus}" if is_first else self._partition_folders.get(node.render_minor, "")
        return Gpu(
            partition=0 if is_first else node.function,
            order=node.number,
            kfd_id=node.kfd_id,
            unique_id=node.unique_id,
            render_minor=node.render_minor,
            card_minor=_drm_minors(self._host, folder).get("card") if folder else None,
            compute_units=node.compute_units,
            simds=node.simds,
            memory_mib=node.memory_mib,
            rocm_id=folder.rpartition("/")[2],
        )

    def _serial_of_partitioned(self, card: Card) -> int:
        """Returns the card's own serial number. From ROCm 7.0.1 on, each partition can show another in the topology."""
        text = self._host.read(f"{PCI}/{card.bus}/unique_id") or ""
        if re.fullmatch(r"[0-9a-f]{1,16}", text):
            return int(text, 16)
        return self._remembered.get(card.bus, card).serial

    def _identified(self, card: Card, has_own_serial: bool) -> Card:
        """Gives a card its id. One with no serial number of its own is known by its node and its slot."""
        earlier = self._remembered.get(card.bus)
        if earlier and earlier.device_id == card.device_id and card.serial in (0, earlier.serial):
            return replace(card, id=earlier.id, serial=earlier.serial, market_name=earlier.market_name)
        by_slot = int(hashlib.sha256(f"{self._node_name} {card.bus}".encode()).hexdigest()[:16], 16)
        return replace(card, id=smi_uuid((has_own_serial and card.serial) or by_slot, card.device_id))
