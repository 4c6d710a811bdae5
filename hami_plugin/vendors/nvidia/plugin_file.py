"""The `version: v1` file of NVIDIA's own plugin: its time-slicing, and the flags that it can hold."""

from dataclasses import dataclass
from typing import Any, TypeVar

from hami_plugin.config.flags import Option, boolean, one_of, text, whole
from hami_plugin.config.placing import PLUGIN_FILE_BLOCKS
from hami_plugin.config.sources import PER_NODE_LISTS
from hami_plugin.config.view import BUILT_IN, ConfigView, Section
from hami_plugin.errors import ConfigError
from hami_plugin.model.scheduling import SchedulerCapabilities
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.nvidia import flags

T = TypeVar("T")
_FLAGS: dict[Option[Any], str] = {
    flags.MIG_STRATEGY: "flags.migStrategy",
    flags.DRIVER_ROOT: "flags.nvidiaDriverRoot",
    flags.DEV_ROOT: "flags.nvidiaDevRoot",
    flags.PASS_DEVICE_SPECS: "flags.plugin.passDeviceSpecs",
    flags.LIST_STRATEGY: "flags.plugin.deviceListStrategy",
    flags.ID_STRATEGY: "flags.plugin.deviceIDStrategy",
    flags.CDI_ANNOTATION_PREFIX: "flags.plugin.cdiAnnotationPrefix",
    flags.CDI_HOOK_PATH: "flags.plugin.nvidiaCTKPath",
    flags.IMEX_CHANNELS: "imex.channelIDs",
    flags.IMEX_REQUIRED: "imex.required",
    **{option: f"flags.{name}Enabled" for name, option in flags.FEATURES.items()},
}
_WITHOUT_MEANING_HERE = (
    "flags.failOnInitError",
    "flags.gfd",
    "flags.mpsRoot",  # NVIDIA's chart always sets it, and it has no effect without `sharing.mps`
    "flags.useNodeFeatureAPI",
    "flags.plugin.containerDriverRoot",
)
_READ_APART = ("flags.deviceDiscoveryStrategy", "flags.plugin.sharedDevicesAllocationPolicy")
_RULES = "a rule under nodeconfig[].devices in the node config (docs/operate/policy-per-card.md)"
_IGNORED_UPSTREAM = {
    "devices": f"has no effect, as under NVIDIA's plugin, so all cards are sliced; to keep some whole, use {_RULES}",
    "rename": f"has no effect, as under NVIDIA's plugin; to give cards another resource name, use {_RULES}",
}


def _discovery_strategy(value: object) -> str:
    if text(value).lower() not in ("", "auto", "nvml"):
        raise ValueError("auto or nvml, because this daemon finds GPUs only through nvidia-smi")
    return text(value)


def _sliced_resource(value: object) -> str:
    return resource_name(text(value) if "/" in text(value) else f"nvidia.com/{text(value)}")


@dataclass(frozen=True)
class TimeSlicing:
    """Cards that several containers take turns on, with no limit on any."""

    replicas: dict[str, int]  # by resource
    suffix: str = ""  # of the resources' names
    one_at_most: bool = False
    spreads: bool = True  # a new container goes to the card that has the fewest


class PluginFile:
    """Reads the config file that has a `version`. It is empty where none has, or where it is to be `skipped`."""

    def __init__(self, config: ConfigView, capabilities: SchedulerCapabilities, skipped: bool = False) -> None:
        self._config = config
        self._capabilities = capabilities
        self._root = (None if skipped else config.find_shared("version")) or Section(None, BUILT_IN)
        self._root.get("version", one_of("v1"), "v1")
        if not any(key in self._root for key in ("nvidia", *PER_NODE_LISTS)):  # HAMi's files have many more keys
            self._root.check_keys(("version", "resources", *PLUGIN_FILE_BLOCKS))
        paths = [*_FLAGS.values(), *_WITHOUT_MEANING_HERE, *_READ_APART]
        for block in ("flags", "flags.plugin", "imex"):
            below = {path.removeprefix(f"{block}.").partition(".")[0] for path in paths if path.startswith(f"{block}.")}
            self._section(block).check_keys(sorted(below))
        if self._root.section("resources").raw:
            self._root.warn("resources", _IGNORED_UPSTREAM["rename"])
        self._section("flags").get("deviceDiscoveryStrategy", _discovery_strategy, "auto")

    def _section(self, path: str) -> Section:
        section = self._root
        for key in path.split("."):
            section = section.section(key)
        return section

    def layer(self, option: Option[Any]) -> tuple[Section, str]:
        """Returns the section and the key under which the file has this flag."""
        path, _, key = _FLAGS[option].rpartition(".")
        return self._section(path), key

    def value(self, option: Option[T]) -> T:
        """Returns the option's value. A flag or a variable comes before the file, as for NVIDIA's plugin."""
        section, key = self.layer(option)
        default: T = self._capabilities.defaults.get(option.name, option.default)
        if section.get(key, str, ""):  # NVIDIA's plugin takes an empty string for not set
            return self._config.pick(option.name, option.read, default, option, (section, key))
        return self._config.flags[option] if self._config.flags.origin(option) else default

    def time_slicing(self) -> TimeSlicing:
        """Reads `sharing`. Raises ConfigError for any kind of sharing that this daemon would not carry out."""
        sharing = self._section("sharing")
        sharing.check_keys(("timeSlicing", "mps"))
        if any(sharing.section("mps").raw.values()):
            raise ConfigError(
                f"{sharing.where('mps')} is not supported, because this daemon runs no MPS control daemon. To limit "
                "each container's memory and cores, remove it and set --device-split-count; to share cards without "
                "limits, use sharing.timeSlicing; or keep NVIDIA's plugin on this node"
            )
        block = sharing.section("timeSlicing")
        block.check_keys(("resources", "renameByDefault", "failRequestsGreaterThanOne"))
        if self._capabilities.scheduled and block.sections("resources"):
            raise ConfigError(
                f"{block.where()} works only with --scheduler none, because HAMi, Volcano and DRA share a card by its "
                "memory and cores; set that flag, or remove this block and set deviceSplitCount"
            )
        if block.raw and "resources" not in block:
            raise ConfigError(f"{block.where('resources')} is missing; list the resources with their replicas there")
        policy = self._section("flags.plugin").get("sharedDevicesAllocationPolicy", one_of("distributed", "packed"), "")
        return TimeSlicing(
            replicas=self._replicas(block.sections("resources")),
            suffix=".shared" if block.get("renameByDefault", boolean, False) else "",
            one_at_most=block.get("failRequestsGreaterThanOne", boolean, False),
            spreads=policy != "packed",
        )

    def _replicas(self, entries: list[Section]) -> dict[str, int]:
        """Returns the replicas by resource. NVIDIA's plugin merges the ids of a repeated name, so the highest wins."""
        by_name: dict[str, list[tuple[int, Section]]] = {}
        for entry in entries:
            entry.check_keys(("name", "replicas", *_IGNORED_UPSTREAM))
            for key, complaint in _IGNORED_UPSTREAM.items():
                if entry.get(key, str, "") not in ("", "all"):
                    entry.warn(key, complaint)
            name = entry.require("name", _sliced_resource)
            by_name.setdefault(name, []).append((entry.require("replicas", whole(1)), entry))
        replicas = {}
        for name, counted in by_name.items():
            replicas[name], highest = max(counted, key=lambda pair: pair[0])
            self._config.note(f"replicas of {name}", replicas[name], highest.where("replicas"))
            for count, entry in counted:
                if count < replicas[name]:
                    entry.warn("replicas", f"has no effect, because {highest.path} gives {name} more replicas")
        return replicas
