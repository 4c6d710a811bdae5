"""The `nvidia` block and the per-node `config.json`, with defaults equal to HAMi's chart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from hami_plugin.config.flags import Option, Reader, boolean, listed, number, one_of, text, whole
from hami_plugin.config.view import BUILT_IN, ConfigView, Section
from hami_plugin.errors import ConfigError
from hami_plugin.model.devices import Device
from hami_plugin.model.policy import Mode
from hami_plugin.model.scheduling import Family, SchedulerCapabilities
from hami_plugin.vendors.filters import DeviceFilter, read_filter
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.nvidia import flags
from hami_plugin.vendors.nvidia.exposure import Delivery, read_delivery
from hami_plugin.vendors.nvidia.plugin_file import PluginFile, TimeSlicing
from hami_plugin.vendors.rules import RULES_KEY, DeviceRules, read_rules

T = TypeVar("T")
Allowlist = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]  # (models, profiles)

UNIT_SETTING = "gpuMemoryFactor"
DEFAULT_ALLOWLIST: Allowlist = (
    (("A30",), ("1g.6gb", "2g.12gb", "4g.24gb")),
    (("A100-SXM4-40GB", "A100-40GB-PCIe", "A100-PCIE-40GB"), ("1g.5gb", "2g.10gb", "3g.20gb", "7g.40gb")),
    (("A100-SXM4-80GB", "A100-80GB-PCIe", "A100-PCIE-80GB"), ("1g.10gb", "2g.20gb", "3g.40gb", "7g.79gb")),
    (("H100-PCIE-80GB", "H100-SXM5-80GB"), ("1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb")),
    (("H100-PCIE-94GB", "H100-SXM5-94GB"), ("1g.12gb", "2g.24gb", "3g.47gb", "7g.94gb")),
    (("H20", "H100 on GH200"), ("1g.12gb", "2g.24gb", "3g.48gb", "7g.96gb")),
    (("H200 NVL", "H200-SXM5"), ("1g.18gb", "2g.35gb", "3g.71gb", "7g.141gb")),
    (("B200",), ("1g.23gb", "2g.45gb", "3g.90gb", "7g.180gb")),
    (("RTX PRO 6000 Blackwell Server Edition",), ("1g.24gb", "2g.48gb", "4g.96gb")),
)
_PER_NODE_TOO = (
    *("deviceSplitCount", "deviceMemoryScaling", "deviceCoreScaling"),
    *("preConfiguredDeviceMemory", "libCudaLogLevel", "enableNumaTopology"),
)
_UNSET_IF_ZERO = _PER_NODE_TOO[:4]
_BLOCK_KEYS = (
    *(*_PER_NODE_TOO, "resourceCountName", "disableCoreLimit", "gpuMemoryFactor", "migProfileAllowlist"),
    *("migStrategy", "limitDelivery", "reportNodeCapacity"),
)
_SCHEDULER_KEYS = (
    *("resourceMemoryName", "resourceMemoryPercentageName", "resourceCoreName", "resourcePriorityName"),
    *("overwriteEnv", "defaultMemory", "defaultCores", "defaultGPUNum", "memoryFactor", "gpuCorePolicy"),
    *("runtimeClassName", "knownMigGeometries"),
)
_ENTRY_KEYS = (
    *map(str.lower, _PER_NODE_TOO),
    "operatingmode",
    "filterdevices",
    "migstrategy",
    "limitdelivery",
    "reportnodecapacity",
)
_ENTRY_KEYS_NOT_HONOURED = ("enablegetpreferredallocation", "resourceCountName")


@dataclass(frozen=True)
class Settings:
    """What is in force on this node."""

    resource: str
    memory_resource: str
    core_resource: str
    priority_resource: str
    split_count: int
    memory_scaling: float
    core_scaling: float
    memory_unit_mib: int
    fallback_memory_mib: int
    log_level: str
    numa_hints: bool
    core_limit: bool
    core_policy: str  # what HAMi's webhook tells every container
    runtime_class: str  # what it gives every pod that it schedules
    reports_capacity: bool
    opencost_labels: bool
    mode: str
    hidden: DeviceFilter
    allowlist: Allowlist
    mig_strategy: str
    time_slicing: TimeSlicing
    delivery: Delivery
    rules: DeviceRules = field(default_factory=DeviceRules)
    why_no_dynamic_mig: str = ""  # empty where instances can be made on demand

    def makes_instances(self, device: Device) -> bool:
        """Tells whether a card's MIG instances are made on demand, where the scheduler places them."""
        return device.policy.mode is Mode.MIG and not self.why_no_dynamic_mig

    def may_partition(self, model: str) -> bool:
        return self.allowlist is DEFAULT_ALLOWLIST or bool(self.allowed_profiles(model))

    def allowed_profiles(self, model: str, listed: Sequence[str] = ()) -> tuple[str, ...]:
        """Returns the model's MIG profiles. One that the built-in list lacks gets the plain ones `listed` for it."""
        for models, profiles in self.allowlist:
            # Whole words only, or the entry for H20 would claim an H200.
            if any(re.search(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![0-9])", model) for name in models):
                return profiles
        plain = [name for name in listed if re.fullmatch(r"[0-9]g\.[0-9]+gb", name)]
        return tuple(plain) if self.allowlist is DEFAULT_ALLOWLIST else ()


def read_settings(config: ConfigView, capabilities: SchedulerCapabilities, for_scheduler: bool = False) -> Settings:
    """Reads this node's settings. `for_scheduler` leaves out the file of NVIDIA's plugin, which no scheduler reads."""
    block = config.shared("nvidia").section("nvidia")
    block.check_keys(_BLOCK_KEYS, _SCHEDULER_KEYS)
    entries = config.entries("nodeconfig", (*_ENTRY_KEYS, RULES_KEY), _ENTRY_KEYS_NOT_HONOURED)
    # Later entries override earlier ones, and one that names the node beats one that matches its labels.
    entries.reverse()
    entries.sort(key=lambda entry: "name" not in entry)
    _warn_of_repeats(entries)
    file = PluginFile(config, capabilities, skipped=for_scheduler)

    def pick(key: str, read: Reader[T], default: T, *flag: Option[Any]) -> T:
        layers: tuple[Section | Option[Any], ...] = (*flag, block) if capabilities.flags_beat_file else (block, *flag)
        default = capabilities.defaults.get(key, default)
        per_node = entries if key.lower() in _ENTRY_KEYS else []
        # Upstream's sample entry spells "not set" as 0.
        setting = [
            entry for entry in per_node if key not in _UNSET_IF_ZERO or entry.get(key, str, "") not in ("0", "0.0")
        ]
        return config.pick(key, read, default, *setting, *layers)

    # It spells it "none" for the strategy.
    strategy = flags.MIG_STRATEGY
    partitioned = [
        (section, "migstrategy")
        for section in (*entries, block)
        if section.get("migstrategy", text, "") not in ("", "none")
    ]

    settings = Settings(
        resource=pick("resourceCountName", resource_name, "nvidia.com/gpu", flags.RESOURCE_NAME),
        memory_resource=pick("resourceMemoryName", resource_name, "nvidia.com/gpumem"),
        core_resource=pick("resourceCoreName", resource_name, "nvidia.com/gpucores"),
        priority_resource=block.get("resourcePriorityName", text, "nvidia.com/priority"),
        split_count=pick("deviceSplitCount", whole(1, 1000), 10 if capabilities.scheduled else 1, flags.SPLIT_COUNT),
        memory_scaling=pick("deviceMemoryScaling", number(0.01, 1000), 1.0, flags.MEMORY_SCALING),
        core_scaling=pick("deviceCoreScaling", number(0.01, 1000), 1.0, flags.CORE_SCALING),
        memory_unit_mib=pick(UNIT_SETTING, whole(1, 65536), 1, flags.MEMORY_FACTOR),
        fallback_memory_mib=pick("preConfiguredDeviceMemory", whole(0, 2**21), 0),
        log_level=pick("libCudaLogLevel", one_of("", "0", "1", "2", "3", "4"), "1"),
        numa_hints=pick("enableNumaTopology", boolean, not capabilities.scheduled) or not capabilities.scheduled,
        core_limit=not pick("disableCoreLimit", boolean, False, flags.DISABLE_CORE_LIMIT),
        core_policy=block.get("gpuCorePolicy", text, "").lower() or "default",
        runtime_class=block.get("runtimeClassName", text, "") if capabilities.has_device_config else "",
        reports_capacity=pick("reportNodeCapacity", boolean, False, flags.REPORT_CAPACITY),
        opencost_labels=config.flags[flags.OPENCOST_LABELS],
        mode=config.pick("operatingmode", one_of("", "hami-core", "mig", "mps"), "", *entries) or "hami-core",
        hidden=read_filter(config, entries),
        allowlist=_read_allowlist(config, block),
        mig_strategy=config.pick("migStrategy", strategy.read, "none", strategy, *partitioned, file.layer(strategy)),
        time_slicing=file.time_slicing(),
        delivery=read_delivery(file),
    )
    if capabilities.requires_cdi:
        delivery = replace(settings.delivery, strategies=("cdi-cri",), id_strategy="uuid")
        settings = replace(settings, delivery=delivery)
    if capabilities.selects_by_attributes:
        settings = replace(settings, mig_strategy="mixed")
    why_no_dynamic_mig = _why_no_dynamic_mig(settings, block, capabilities)
    if settings.mode == "mig" and why_no_dynamic_mig:
        raise ConfigError(f"operatingmode mig cannot be used, because {why_no_dynamic_mig}")
    for entry in entries:
        if "resourceCountName" in entry:
            entry.warn(
                "resourceCountName", "has no effect for one node; use a rule under `devices` with a resourceName"
            )
    rules = read_rules(
        config,
        entries,
        usual_resources=[settings.resource],
        other_resources=[settings.memory_resource, settings.core_resource, settings.priority_resource],
        modes=tuple(Mode),
        usual_mode=Mode.MIG if settings.mode == "mig" else Mode.SHARED,
    )
    config.warnings += _not_honoured(config, [*entries, block], settings, capabilities)
    return replace(settings, rules=rules, why_no_dynamic_mig=why_no_dynamic_mig)


def read_family(config: ConfigView, capabilities: SchedulerCapabilities, word: str) -> Family:
    settings = read_settings(config, capabilities, for_scheduler=True)
    block = config.shared("nvidia").section("nvidia")
    return Family(
        word,
        settings.resource,
        settings.memory_resource,
        settings.core_resource,
        shares_setting="deviceSplitCount",
        unit_setting=UNIT_SETTING,
        percent_resource=block.get("resourceMemoryPercentageName", text, f"{settings.memory_resource}-percentage"),
        memory_factor=max(1, block.get("memoryFactor", whole(), 1)),
        default_memory=block.get("defaultMemory", whole(), 0),
        default_cores=block.get("defaultCores", whole(), 0),
    )


def _warn_of_repeats(entries: list[Section]) -> None:
    """Warns of entries that are chosen in the same way, and disagree."""
    for position, entry in enumerate(entries):
        for winner in (other for other in entries[:position] if ("name" in other) == ("name" in entry)):
            for key in _ENTRY_KEYS:
                if key in entry and key in winner and entry.require(key, str) != winner.require(key, str):
                    entry.warn(key, f"is repeated with another value in {winner.where()}, which comes later and wins")


def _read_allowlist(config: ConfigView, block: Section) -> Allowlist:
    key = "migProfileAllowlist"
    allowlist = DEFAULT_ALLOWLIST
    if key in block:
        for entry in block.sections(key):
            entry.check_keys(("models", "profiles"))
        allowlist = tuple(
            (entry.require("models", listed(text)), entry.require("profiles", listed(text)))
            for entry in block.sections(key)
        )
    config.note(key, f"{len(allowlist)} entries", block.where(key) if key in block else BUILT_IN)
    return allowlist


def _why_no_dynamic_mig(settings: Settings, block: Section, capabilities: SchedulerCapabilities) -> str:
    """Says why MIG instances cannot be made on demand here and what to do instead, or nothing if they can."""
    by_hand = "make the instances beforehand and set --mig-strategy to mixed"
    if capabilities.selects_by_attributes:
        return "making MIG instances on demand is not supported under DRA; make the instances beforehand"
    if capabilities.tallied:
        return (
            "Volcano cannot mix MIG cards with others on one node, and its knownMigGeometries form, which reshapes "
            f"whole cards, is not supported; {by_hand}"
        )
    if not capabilities.partitions_on_demand or ("knownMigGeometries" in block and "migProfileAllowlist" not in block):
        return (
            "making MIG instances on demand needs HAMi 2.10 and its migProfileAllowlist, and the knownMigGeometries "
            f"form of earlier releases is not supported; {by_hand}"
        )
    if settings.mig_strategy != "none":
        return "--mig-strategy must be none for MIG instances to be made on demand; set that, or make them beforehand"
    return ""


def _not_honoured(
    config: ConfigView, entries: list[Section], settings: Settings, capabilities: SchedulerCapabilities
) -> list[str]:
    warnings = [
        f"{origin} is accepted but not honoured: {reason}"
        for option, reason in flags.NOT_HONOURED.items()
        if (origin := config.flags.origin(option)) and config.flags[option].lower() not in (option.default, "nvml")
    ]
    for entry in entries:
        if entry.get("enablegetpreferredallocation", boolean, False):
            where = entry.where("enablegetpreferredallocation")
            warnings.append(f"{where} is not honoured: a container always gets the cards that the scheduler assigned")
        if entry.get("limitdelivery", text, "").lower() not in ("", "env"):
            warnings.append(f"{entry.where('limitdelivery')} is not honoured: limits reach a container as variables")
    if settings.mode == "mps":
        warnings.append("operatingmode mps is published, but containers get the limiter as under hami-core")
    if capabilities.tallied and settings.memory_scaling != 1:
        warnings.append("deviceMemoryScaling is not honoured: this scheduler's protocol has no memory scaling")
    if not capabilities.tallied and settings.memory_unit_mib != 1:
        warnings.append("gpuMemoryFactor is not honoured: under this scheduler memory is counted in MiB")
    return warnings
