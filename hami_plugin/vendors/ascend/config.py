"""The `vnpus` block and the per-node entries, with defaults equal to HAMi's chart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hami_plugin.config.flags import boolean, number, one_of, text, whole
from hami_plugin.config.view import BUILT_IN, ConfigView, Section
from hami_plugin.errors import ConfigError
from hami_plugin.model.devices import Slice
from hami_plugin.text import integer
from hami_plugin.vendors.filters import DeviceFilter, read_filter
from hami_plugin.vendors.names import resource_name, word
from hami_plugin.vendors.rules import RULES_KEY, DeviceRules, read_rules

MAX_SHARES = 1000
SOFT_SHARES = 10  # upstream's default


@dataclass(frozen=True)
class ChipSpec:
    """One entry of the scheduler's chip table."""

    name: str
    word: str
    resource: str
    memory_resource: str
    memory_mib: int
    ai_cores: int
    templates: tuple[Slice, ...]  # smallest first
    ai_cpus: int = 0  # every vNPU takes at least one
    capacity_mib: int = 0  # the webhook gives the whole chip to a request up to this, which may be above `memory_mib`
    super_pod: bool = False  # the webhook gives a 910C's chips in pairs

    @property
    def shares(self) -> int:
        return max(1, self.memory_mib // self.templates[0].memory_mib) if self.templates else 1


def usual_spec(name: str, word: str, memory: int, cores: int, cpus: int = 0, **templates: int) -> ChipSpec:
    """Returns an entry with the resource names that upstream derives from the word."""
    sizes = tuple(Slice(size, template) for template, size in templates.items())
    return ChipSpec(name, word, f"huawei.com/{word}", f"huawei.com/{word}-memory", memory, cores, sizes, cpus)


DEFAULT_CHIPS = (
    usual_spec("910A", "Ascend910A", 32768, 30, vir02=2184, vir04=4369, vir08=8738, vir16=17476),
    usual_spec("910B2", "Ascend910B2", 65536, 24, 6, vir03_1c_8g=8192, vir06_1c_16g=16384, vir12_3c_32g=32768),
    usual_spec("910B3", "Ascend910B3", 65536, 20, 7, vir05_1c_16g=16384, vir10_3c_32g=32768),
    usual_spec("910B4-1", "Ascend910B4-1", 65536, 20, 7, vir05_1c_16g=16384, vir10_3c_32g=32768),
    usual_spec("910B4", "Ascend910B4", 32768, 20, 7, vir05_1c_8g=8192, vir10_3c_16g=16384),
    replace(usual_spec("310P3", "Ascend310P", 21527, 8, 7, vir01=3072, vir02=6144, vir04=12288), capacity_mib=24576),
    replace(
        usual_spec("Ascend910", "Ascend910C", 65536, 20, 7, vir05_1c_16g=16384, vir10_3c_32g=32768), super_pod=True
    ),
)
_CHIP_KEYS = ("chipName", "commonWord", "resourceName", "memoryAllocatable", "aiCore", "templates")
_SCHEDULER_CHIP_KEYS = (
    *("resourceMemoryName", "resourceCoreName", "memoryCapacity", "memoryFactor", "aiCPU"),
    *("runtimeClassName", "overwriteEnv", "superPod"),
)
_MODE = "hamiVnpuMode"
_POLICIES = ("enpuPolicy", "hamiCorePolicy")
_BLOCK_KEYS = ("configs", "hamiVnpuCore", _MODE, "deviceCoreScaling", "deviceSplitCount")
_ENTRY_KEYS = ("hami-vnpu-core", _MODE, "vDeviceCount", "filterDevices", "deviceCoreScaling", "physicalIds")


@dataclass(frozen=True)
class Settings:
    """What is in force on this node."""

    chips: tuple[ChipSpec, ...]
    built_in: bool  # no config file has a chip table
    soft: bool
    core_scaling: float
    share_count: int  # 0 leaves it to the templates, or to SOFT_SHARES
    hidden: DeviceFilter  # indexes are card ids
    rules: DeviceRules  # likewise
    physical_ids: Mapping[str, int]  # by "card/chip"

    def spec(self, chip_name: str) -> ChipSpec | None:
        return next((chip for chip in self.chips if chip.name == chip_name), None)


def read_chips(config: ConfigView) -> tuple[tuple[ChipSpec, ...], Section]:
    """Returns the chip table in either layout, and the section that holds the global switches."""
    root = config.shared("vnpus")
    if "vnpus" not in root:
        config.note("chips", [chip.name for chip in DEFAULT_CHIPS], BUILT_IN)
        return DEFAULT_CHIPS, root
    block, key = (root, "vnpus") if root.is_list("vnpus") else (root.section("vnpus"), "configs")
    if block is not root:
        block.check_keys(_BLOCK_KEYS, _POLICIES)
    chips = tuple(map(_read_chip, block.sections(key)))
    config.note("chips", [chip.name for chip in chips], block.where(key))
    for position, (chip, section) in enumerate(zip(chips, block.sections(key), strict=True)):
        if any(other.name == chip.name for other in chips[:position]):
            section.warn("", f"has no effect on the node, because an earlier entry has the chipName {chip.name}")
        if any((other.resource == chip.resource) != (other.word == chip.word) for other in chips):
            raise ConfigError(f"{block.where(key)}: give {chip.name} a commonWord and a resourceName of its own")
    return chips, block


def _read_chip(section: Section) -> ChipSpec:
    section.check_keys(_CHIP_KEYS, _SCHEDULER_CHIP_KEYS)
    templates = []
    for template in section.sections("templates"):
        template.check_keys(("name", "memory"), ("aiCore", "aiCPU"))
        templates.append(Slice(template.require("memory", whole(1)), template.require("name", word)))
    resource = section.require("resourceName", resource_name)
    chip = ChipSpec(
        name=section.require("chipName", text),
        word=section.require("commonWord", word),
        resource=resource,
        memory_resource=section.get("resourceMemoryName", text, f"{resource}-memory"),
        memory_mib=section.require("memoryAllocatable", whole(1)),
        ai_cores=section.get("aiCore", whole(), 0),
        templates=tuple(sorted(templates)),
        # These are the scheduler's keys, so a bad value is never an error.
        ai_cpus=max(0, integer(section.get("aiCPU", str, "")) or 0),
        capacity_mib=integer(section.get("memoryCapacity", str, "")) or 0,
        super_pod=section.get("superPod", str, "").lower() == "true",
    )
    if chip.shares > MAX_SHARES:
        raise ConfigError(f"{section.where('templates')} would give {chip.shares} shares a chip; memory is in MiB")
    return chip


def _read_softness(config: ConfigView, entries: list[Section], switches: Section) -> bool:
    """Tells whether the node slices softly. Its entry precedes the block, and `hamiVnpuMode` the older switch."""
    for section, switch in (*((entry, "hami-vnpu-core") for entry in entries), (switches, "hamiVnpuCore")):
        mode = section.get(_MODE, one_of("", "template", "hami-core", "hamicore", "enpu"), "")
        if mode == "enpu":
            section.warn(_MODE, "is not honoured: enpu slicing is not supported, so chips are sliced by template")
        if mode:
            config.note("hami-vnpu-core", mode.startswith("hami"), section.where(_MODE))
            return mode.startswith("hami")
        if switch in section or section is switches:
            break
        if _MODE not in switches:
            # Upstream's older rule, which people rely on: a matching entry without the switch means hard mode.
            config.note("hami-vnpu-core", False, section.where() + " (leaves it out)")
            return False
    return config.pick("hami-vnpu-core", boolean, False, (section, switch))


def read_settings(config: ConfigView) -> Settings:
    chips, switches = read_chips(config)
    matching = config.entries("nodes", (*_ENTRY_KEYS, RULES_KEY), _POLICIES)
    entries = matching[:1]
    for entry in matching[1:]:
        entry.warn("", f"also matches this node, and only the first entry counts; merge it into {entries[0].where()}")
    soft = _read_softness(config, entries, switches)
    for section in (*entries, switches):
        if soft and section.get("hamiCorePolicy", text, ""):
            section.warn("hamiCorePolicy", "is not honoured: the limiter runs with its own default policy")
    counts = [entry for entry in entries if entry.get("vDeviceCount", whole(0, MAX_SHARES), 0)]
    soft_counts = [(switches, "deviceSplitCount")] if soft else []
    scaled = [entry for entry in entries if entry.get("deviceCoreScaling", number(0, 1000), 0.0)]
    physical_ids = {}
    for block in (entry.section("physicalIds") for entry in entries):
        for key in block.raw:
            if key.count("/") != 1 or not key.replace("/", "").isdecimal():
                raise ConfigError(f"{block.where(key)} must be named CARD/CHIP, such as 4/0")
            physical_ids[key] = block.require(key, whole(0, 4095))
            config.note(f"physicalIds.{key}", physical_ids[key], block.where(key))
    return Settings(
        chips=chips,
        built_in=chips is DEFAULT_CHIPS,
        soft=soft,
        core_scaling=max(1, config.pick("deviceCoreScaling", number(0, 1000), 1.0, *scaled, switches)),
        share_count=config.pick("vDeviceCount", whole(0, MAX_SHARES), 0, *counts, *soft_counts),
        hidden=read_filter(config, [*entries, *(entry for entry in matching[1:] if "name" in entry)]),
        rules=read_rules(
            config,
            entries,
            usual_resources=[chip.resource for chip in chips],
            other_resources=[name for chip in chips for name in (chip.memory_resource, f"{chip.resource}-core")],
        ),
        physical_ids=physical_ids,
    )
