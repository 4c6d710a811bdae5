"""AMD's settings: two flags of its own, HAMi's `amd` block, and this node's entries in `nodeconfig`."""

from dataclasses import dataclass

from hami_plugin.config.flags import Option, boolean, one_of, text, whole
from hami_plugin.config.view import ConfigView, Section
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.vendors.filters import DeviceFilter, read_filter
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.rules import RULES_KEY, DeviceRules, read_rules

BLOCK = "amd"
WORD = "AMD"
RESOURCE = "amd.com/gpu"
_USUAL_SHARES = 10  # as HAMi's AMD plugin has it
_BLOCK_KEYS = ("resourceCountName", "resourceMemoryName", "resourceCoreName")
_SCHEDULER_KEYS = (
    "resourceMemoryPercentageName",
    "resourcePriorityName",
    "runtimeClassName",
    "defaultGPUNum",
    "defaultMemory",
    "defaultCores",
)
_ENTRY_KEYS = ("devicesplitcount", "filterdevices", RULES_KEY)
# An entry can have these too. They mean nothing for AMD, and a node may have another vendor's devices as well.
_OTHER_ENTRY_KEYS = (
    "operatingmode",
    "devicememoryscaling",
    "devicecorescaling",
    "migstrategy",
    "preconfigureddevicememory",
    "libcudaloglevel",
    "enablenumatopology",
    "limitdelivery",
    "reportnodecapacity",
    "resourceCountName",
    "enablegetpreferredallocation",
)

RESOURCE_NAMING = Option(
    "amd-resource-naming",
    one_of("single", "mixed"),
    "single",
    "offer AMD cards and partitions as amd.com/gpu (single), or by their mode, such as amd.com/cpx_nps4 (mixed)",
)
DISPLAY_GRAPHICS = Option(
    "amd-display-graphics", boolean, False, "also offer the display graphics that is built into an AMD CPU"
)
SHARES: Option[bool | None] = Option(
    "amd-shares",
    boolean,
    None,
    "whether HAMi schedules shares of AMD GPUs, which it does from 2.10 on; by default, this is read from HAMi's "
    "device config",
)
OPTIONS = (RESOURCE_NAMING, DISPLAY_GRAPHICS, SHARES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the config says of this node's AMD GPUs."""

    family: Family
    scheduled: bool  # HAMi reads our register and picks the devices
    is_release_known: bool  # HAMi's, where that is the scheduler
    split_count: int
    names_by_mode: bool
    hidden: DeviceFilter
    rules: DeviceRules


def read_family(config: ConfigView, block: Section) -> Family:
    block.check_keys(_BLOCK_KEYS, _SCHEDULER_KEYS)
    return Family(
        WORD,
        config.pick("resourceCountName", resource_name, RESOURCE, block),
        memory_resource=config.pick("resourceMemoryName", resource_name, "amd.com/gpumem", block),
        core_resource=config.pick("resourceCoreName", resource_name, "amd.com/gpucores", block),
        default_cores=100,
        counts_cores=True,
    )


def read_settings(config: ConfigView, capabilities: SchedulerCapabilities) -> Settings:
    """Reads the settings. Raises ConfigError.

    HAMi before 2.10 reads no register and takes every unit of the resource for a card. Only the config of 2.10 and
    later names a resource for cores, so shares are offered only where it does.
    """
    block = config.shared(BLOCK).section(BLOCK)
    family = read_family(config, block)
    entries = config.entries("nodeconfig", _ENTRY_KEYS, _OTHER_ENTRY_KEYS)
    # A later entry overrides an earlier one, and one that names the node beats one that matches its labels.
    entries.reverse()
    entries.sort(key=lambda entry: "name" not in entry)
    wanted = config.flags[SHARES]
    scheduled = capabilities.has_device_config and ("resourceCoreName" in block if wanted is None else wanted)
    # Where no scheduler counts shares, the entry's number is taken to be meant for another vendor. 0 means not set.
    counts = [entry for entry in entries if scheduled and entry.get("devicesplitcount", text, "0") != "0"]
    return Settings(
        family=family,
        scheduled=scheduled,
        is_release_known=wanted is not None or bool(block.raw),
        split_count=config.pick("devicesplitcount", whole(1, 1000), _USUAL_SHARES if scheduled else 1, *counts),
        names_by_mode=config.pick("resource naming", text, "single", RESOURCE_NAMING) == "mixed",
        hidden=read_filter(config, entries),
        rules=read_rules(
            config,
            entries,
            usual_resources=[family.resource],
            other_resources=[name for name in (family.memory_resource, family.core_resource) if name],
        ),
    )
