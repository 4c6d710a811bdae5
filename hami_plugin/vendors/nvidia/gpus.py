"""What is known about the GPUs, and how one answer of the driver's changes it. Pure values and functions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from hami_plugin.errors import ParseError
from hami_plugin.host.system import pci_address
from hami_plugin.model.devices import Usage
from hami_plugin.model.faults import Fault, Remedy, worst
from hami_plugin.model.problems import Problem, unhealthy
from hami_plugin.text import excerpt
from hami_plugin.vendors.nvidia import fabric, nvidia_smi
from hami_plugin.vendors.nvidia.nvidia_smi import Table, amount

ESSENTIAL_FIELDS = ("index", "uuid", "name", "memory.total", "pci.bus_id")
REMAP = "remapped_rows.failure"
REMAP_PENDING = "remapped_rows.pending"
_ECC = "ecc.errors.uncorrected.volatile.total"
_RESET = "reset_status.reset_required"
_RECOVERY = "gpu_recovery_action"
_RESET_ACTIONS = ("Reset", "GPU Reset", "GPU Reset Required", "Drain and Reset", "Drain P2P")
_MIG = "mig.mode.current"
_PERSISTENCE = "persistence_mode"
OPTIONAL_FIELDS = (
    "memory.used",
    "utilization.gpu",
    "utilization.memory",
    _ECC,
    _MIG,
    _RESET,
    _RECOVERY,
    REMAP,
    REMAP_PENDING,
    fabric.STATE,
    fabric.STATUS,
    _PERSISTENCE,
)
Row = Mapping[str, str | None]


@dataclass(frozen=True)
class Gpu:
    """One card, as it is stored in the state directory."""

    uuid: str
    index: int
    name: str = "NVIDIA GPU"
    memory_mib: int | None = None
    bus_id: str | None = None
    numa_node: int | None = None
    minor: int | None = None
    mig_enabled: bool = False
    links: dict[str, str] = field(default_factory=dict)  # by the peer's UUID
    reset_due: bool = False  # it showed a state that only a reset ends

    @property
    def address(self) -> str:
        return pci_address(self.bus_id or "")


@dataclass(frozen=True)
class Gpus:
    """Every card that was ever seen, and what the last probe said of them."""

    by_uuid: Mapping[str, Gpu] = field(default_factory=dict)
    rows: Mapping[str, Row] = field(default_factory=dict)  # of the cards that answered
    faults: Mapping[str, Fault | None] = field(default_factory=dict)
    remapping: Mapping[str | None, Fault | None] = field(default_factory=dict)
    unidentified: tuple[str, ...] = ()  # addresses of cards that were lost before we ever saw them
    unlisted: tuple[str, ...] = ()  # addresses of further cards that only the PCI bus shows

    def in_order(self) -> list[Gpu]:
        return sorted(self.by_uuid.values(), key=lambda gpu: (gpu.index, gpu.uuid))

    def usage(self, uuid: str) -> Usage:
        row = self.rows.get(uuid, {})
        return Usage(amount(row.get("memory.used")), amount(row.get("utilization.gpu")))

    def memory_busy_percent(self, uuid: str) -> int | None:
        return amount(self.rows.get(uuid, {}).get("utilization.memory"))

    def fault(self, uuid: str) -> Fault | None:
        return worst(self.faults.get(uuid), self.remapping.get(uuid))

    def problems(self, vendor: str) -> list[Problem]:
        """Returns a problem for each card that cannot be a device, because the driver has never given its UUID."""
        lost = Fault(
            "the driver has lost it, and this daemon has never seen it working; reboot the node", Remedy.REBOOT
        )
        unlisted = Fault(
            "it is on the PCI bus, but the driver does not list it; see `dmesg | grep NVRM`, and reboot the node",
            Remedy.REBOOT,
        )
        faults = dict.fromkeys(self.unidentified, lost) | dict.fromkeys(self.unlisted, unlisted)
        return [unhealthy(vendor, address, fault, f"the GPU at {address}") for address, fault in faults.items()]

    def needs_no_recovery(self, uuid: str) -> bool:
        """Tells whether the driver says that the card needs no recovery. Only newer drivers say so."""
        return self.rows.get(uuid, {}).get(_RECOVERY) == "None"

    def can_partition(self, uuid: str) -> bool:
        return self.rows.get(uuid, {}).get(_MIG) is not None

    @property
    def unpersisted(self) -> bool:
        return any(row.get(_PERSISTENCE) == "Disabled" for row in self.rows.values())

    def places(self) -> set[tuple[str, int, str | None]]:
        """Returns the UUID, index and bus address of each card that answered."""
        return {(uuid, self.by_uuid[uuid].index, self.by_uuid[uuid].bus_id) for uuid in self.rows}

    def without_minors(self) -> "Gpus":
        """Forgets the minor numbers of the cards that answered, since a stale one is another card's device file."""
        fresh = {uuid: replace(self.by_uuid[uuid], minor=None) for uuid in self.rows}
        return replace(self, by_uuid={**self.by_uuid, **fresh})

    def without(self, uuid: str) -> "Gpus":
        by_uuid = {key: gpu for key, gpu in self.by_uuid.items() if key != uuid}
        return replace(self, by_uuid=by_uuid, rows={key: row for key, row in self.rows.items() if key != uuid})

    def after(self, table: Table, contained: Collection[str] = ()) -> "Gpus":
        """Takes in one answer. `contained` has the addresses of cards whose ECC errors harmed one process only."""
        by_uuid = dict(self.by_uuid)
        rows = {}
        faults = {}
        for position, row in enumerate(table.rows):
            if gpu := _updated(by_uuid, row):
                by_uuid = {key: other for key, other in by_uuid.items() if not gpu.bus_id or other.bus_id != gpu.bus_id}
                by_uuid[gpu.uuid] = gpu
                rows[gpu.uuid] = row
                faults[gpu.uuid] = worst(table.flagged.get(position), reset_fault(row, gpu.address in contained))
        if table.rows and not rows:
            raise ParseError(f"nvidia-smi printed no GPU with an index and a UUID: {excerpt(table.rows[0])}")
        faults = {uuid: faults.get(uuid, nvidia_smi.LOST) for uuid in by_uuid}
        return Gpus(
            {uuid: replace(gpu, reset_due=bool(faults[uuid])) for uuid, gpu in by_uuid.items()},
            {uuid: row for uuid, row in rows.items() if uuid in by_uuid},
            faults,
            self.remapping,
            tuple(sorted(set(table.lost) - {gpu.address for gpu in by_uuid.values()})),
        )


def _updated(known: Mapping[str, Gpu], row: Row) -> Gpu | None:
    index = amount(row["index"])
    bus_id = row["pci.bus_id"]
    # A faulty card may withhold even its UUID.
    uuid = row["uuid"] or next((gpu.uuid for gpu in known.values() if bus_id and gpu.bus_id == bus_id), "")
    if index is None or not nvidia_smi.UUID.fullmatch(uuid):
        return None
    gpu = known.get(uuid) or Gpu(uuid, index)
    return replace(
        gpu,
        index=index,
        name=row["name"] or gpu.name,
        bus_id=bus_id or gpu.bus_id,
        memory_mib=amount(row["memory.total"]) or gpu.memory_mib,
        mig_enabled=row[_MIG] == "Enabled" if row.get(_MIG) else gpu.mig_enabled,
    )


def remapping_fault(row: Row) -> Fault | None:
    """Returns the fault that a card's remapped rows show. Drivers print these fields as Yes and No, or as numbers."""

    def is_set(name: str) -> bool:
        return row.get(name) == "Yes" or bool(amount(row.get(name)))

    if is_set(REMAP):
        return Fault("row remapping has failed in its memory; replace the card", Remedy.SERVICE)
    if is_set(REMAP_PENDING):
        return Fault("a row of its memory waits to be remapped; reset the card", Remedy.RESET)
    return None


def reset_fault(row: Row, contained: bool = False) -> Fault | None:
    """Returns a fault that lasts until a reset, if any. A contained error raises the ECC count but needs none."""
    action = row.get(_RECOVERY)
    has_errors = amount(row.get(_ECC)) and action != "None" and not contained
    return worst(
        Fault("it has uncorrected ECC errors; reset the card", Remedy.RESET) if has_errors else None,
        nvidia_smi.NEEDS_RESET if row.get(_RESET) == "Yes" else None,
        _recovery_fault(action) if action and action != "None" else None,
    )


def _recovery_fault(action: str) -> Fault:
    """Returns the fault that a recovery action stands for. A reset of the card is not trusted to end an unknown one."""
    evidence = f"the driver asks for the recovery action {excerpt(action)}"
    if "IMEX" in action:  # the fabric's memory is disabled, which is no fault of this card
        return Fault(evidence, Remedy.NONE, from_device=False)
    return Fault(evidence, Remedy.RESET if action in _RESET_ACTIONS else Remedy.REBOOT)
