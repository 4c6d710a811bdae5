"""What is known about the chips, and how the answers of one probe change it. Pure values and functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hami_plugin.model.devices import Usage
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.text import excerpt
from hami_plugin.vendors.ascend.npu_smi import Mapped, Row

Templates = Mapping[str, tuple[int, ...]]  # AI cores, GB and AI CPUs by name
LinkMatrix = tuple[bool, dict[int, dict[int, str]]]  # whether its labels are physical ids, and the links
_REMEDIES = {"Warning": Remedy.NONE, "Alarm": Remedy.RESET, "Critical": Remedy.RESET}  # by health


@dataclass(frozen=True)
class Chip:
    """One chip, as it is stored in the state directory."""

    card: int
    chip: int
    name: str
    bus_id: str | None = None
    memory_mib: int | None = None
    numa_node: int | None = None
    logic: int | None = None
    physical: int | None = None
    assumed: bool = False  # the physical id was taken to equal the logic id
    die_id: str | None = None
    links: dict[str, str] = field(default_factory=dict)  # by the peer's key

    @property
    def key(self) -> str:
        return f"{self.card}/{self.chip}"

    @property
    def address(self) -> tuple[str, ...]:
        return "-i", str(self.card), "-c", str(self.chip)


@dataclass
class Answers:
    """What the optional queries have said since the last probe ended."""

    ids: list[Mapped] = field(default_factory=list)
    die_ids: dict[str, str] = field(default_factory=dict)  # by key
    numa_nodes: dict[str, int | None] = field(default_factory=dict)
    templates: dict[str, Templates] = field(default_factory=dict)  # by chip name
    links: LinkMatrix | None = None


@dataclass(frozen=True)
class Chips:
    """Every chip that was ever seen, and what the last probe said of them."""

    by_key: Mapping[str, Chip] = field(default_factory=dict)
    rows: Mapping[str, Row] = field(default_factory=dict)  # of the chips that are listed
    templates: Mapping[str, Templates] = field(default_factory=dict)  # what the driver supports, by chip name

    def in_order(self) -> list[Chip]:
        logic_ids = {chip.logic for chip in self.by_key.values()}
        # A lost chip may leave its logic id to another, and then only the cards' order is stable.
        by_logic = None not in logic_ids and len(logic_ids) == len(self.by_key)
        return sorted(self.by_key.values(), key=lambda chip: (chip.logic if by_logic else 0, chip.card, chip.chip))

    def usage(self, key: str) -> Usage:
        return Usage(self.rows[key].used_mib, self.rows[key].busy_percent) if key in self.rows else Usage()

    def fault(self, key: str) -> Fault | None:
        if key not in self.rows:
            return Fault("npu-smi no longer lists it", Remedy.REBOOT)
        if (health := self.rows[key].health) == "OK":
            return None
        ask = f"see `npu-smi info -t health {' '.join(self.by_key[key].address)}`"
        return Fault(f"npu-smi reports its health as {excerpt(health)}; {ask}", _REMEDIES.get(health, Remedy.REBOOT))

    def without(self, key: str) -> "Chips":
        by_key = {other: chip for other, chip in self.by_key.items() if other != key}
        return replace(self, by_key=by_key, rows={other: row for other, row in self.rows.items() if other != key})

    def _with(self, changed: Iterable[Chip]) -> "Chips":
        return replace(self, by_key={**self.by_key, **{chip.key: chip for chip in changed}})

    def after_listing(self, listing: Sequence[Row], reloaded: bool = False) -> "Chips":
        """Takes in the main listing. After a driver reload a listed chip's old numbers may be another's, so they go."""
        rows = {f"{row.card}/{row.chip or 0}": row for row in listing}
        listed = []
        for key, row in rows.items():
            chip = self.by_key.get(key)
            if chip is None or (chip.bus_id and row.bus_id and chip.bus_id != row.bus_id):
                chip = Chip(row.card, row.chip or 0, row.name)
            elif reloaded:
                chip = replace(chip, logic=None, physical=None, assumed=False)
            listed.append(_listed(chip, row))
        return replace(self._with(listed), rows=rows)

    def places(self) -> set[tuple[str, str | None]]:
        """Returns the key and bus address of each listed chip."""
        return {(key, self.by_key[key].bus_id) for key in self.rows}

    def after_answers(self, answers: Answers, device_files: Sequence[int]) -> "Chips":
        """Takes in what the optional queries said: ids, NUMA nodes, templates and links."""
        chips = replace(self, templates={**self.templates, **answers.templates})
        chips = chips._with(replace(chips.by_key[key], numa_node=node) for key, node in answers.numa_nodes.items())
        for mapped in answers.ids:
            if chip := chips.by_key.get(f"{mapped.card}/{mapped.chip}"):
                chips = chips._with([_with_ids(chip, mapped.logic, mapped.physical)])
        for key in sorted(answers.die_ids.keys() & chips.rows.keys()):
            chips = chips._with_die_id(key, answers.die_ids[key])
        if answers.links:
            chips = chips._with_links(*answers.links)
        return chips._with_assumed_physical_ids(device_files)._without_reused_physical_ids()

    def _without_reused_physical_ids(self) -> "Chips":
        """Takes from a lost chip the physical id that a listed one has now."""
        in_use = {self.by_key[key].physical for key in self.rows}
        lost = (chip for key, chip in self.by_key.items() if key not in self.rows)
        return self._with(replace(chip, physical=None, assumed=False) for chip in lost if chip.physical in in_use)

    def _with_die_id(self, key: str, die_id: str) -> "Chips":
        chips = self
        for twin in [other for other in self.by_key.values() if other.key != key and other.die_id == die_id]:
            # One that is not listed is the same chip, under the card id it had before.
            chips = chips._with([replace(twin, die_id=None)]) if twin.key in self.rows else chips.without(twin.key)
        return chips._with([replace(chips.by_key[key], die_id=die_id)])

    def _with_links(self, by_physical: bool, matrix: dict[int, dict[int, str]]) -> "Chips":
        labels = {key: chip.physical if by_physical else chip.card for key, chip in self.by_key.items()}
        linked = []
        for key, label in labels.items():
            if label is not None and (row := matrix.get(label)):
                links = {peer: row[other] for peer, other in labels.items() if other in row and other != label}
                linked.append(replace(self.by_key[key], links=self.by_key[key].links | links))
        return self._with(linked)

    def _with_assumed_physical_ids(self, device_files: Sequence[int]) -> "Chips":
        listed = [chip for chip in self.in_order() if chip.key in self.rows]
        logic_ids = [position if chip.logic is None else chip.logic for position, chip in enumerate(listed)]
        pairs = list(zip(listed, logic_ids, strict=True))
        if sorted(logic_ids) != device_files or any(chip.physical not in (None, logic) for chip, logic in pairs):
            return self
        return self._with(replace(chip, physical=logic, assumed=True) for chip, logic in pairs if chip.physical is None)


def _listed(chip: Chip, row: Row) -> Chip:
    return replace(
        _with_ids(chip, row.logic, row.physical),
        name=chip.name if row.name in ("NA", "-") else row.name,
        bus_id=row.bus_id or chip.bus_id,
        memory_mib=row.memory_mib or chip.memory_mib,
    )


def _with_ids(chip: Chip, logic: int | None, physical: int | None) -> Chip:
    chip = chip if logic is None else replace(chip, logic=logic)
    return chip if physical is None else replace(chip, physical=physical, assumed=False)
