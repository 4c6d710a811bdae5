"""The `version: v1` file of NVIDIA's own plugin: its time-slicing, and the flags that it can hold."""

from dataclasses import dataclass
from typing import Any, TypeVar

from hami_plugin.config.flags import Option, boolean, one_of, text, whole
from hami_plugin.config.view import BUILT_IN, ConfigView, Section
from hami_plugin.model.scheduling import SchedulerCapabilities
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
    "flags.useNodeFeatureAPI",
    "flags.plugin.containerDriverRoot",
)


@dataclass(frozen=True)
class TimeSlicing:
    """Cards that several containers take turns on, with no limit on any."""

    replicas: dict[str, int]  # by resource
    suffix: str = ""  # of the resources' names
    one_at_most: bool = False


class PluginFile:
    """Reads the config file that has a `version`. It is empty where none has."""

    def __init__(self, config: ConfigView, capabilities: SchedulerCapabilities) -> None:
        self._config = config
        self._capabilities = capabilities
        self._root = config.find_shared("version") or Section(None, BUILT_IN)
        self._root.get("version", one_of("v1"), "v1")
        paths = [*_FLAGS.values(), *_WITHOUT_MEANING_HERE]
        for block in ("flags", "flags.plugin", "imex"):
            below = {path.removeprefix(f"{block}.").partition(".")[0] for path in paths if path.startswith(f"{block}.")}
            self._section(block).check_keys(sorted(below))
        if "resources" in self._root:
            self._root.warn("resources", "is not honoured, here or by NVIDIA's plugin")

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
        if key in section:
            return self._config.pick(option.name, option.read, default, option, (section, key))
        return self._config.flags[option] if self._config.flags.origin(option) else default

    def time_slicing(self) -> TimeSlicing:
        sharing = self._section("sharing")
        sharing.check_keys(("timeSlicing", "mps"))
        if sharing.section("mps").sections("resources"):
            sharing.warn("mps", "is not honoured: no MPS daemon is run; use timeSlicing or --device-split-count")
        block = sharing.section("timeSlicing")
        block.check_keys(("resources", "renameByDefault", "failRequestsGreaterThanOne"))
        if self._capabilities.scheduled and "resources" in block:
            block.warn("resources", "is not honoured: under a scheduler deviceSplitCount sets the shares")
            return TimeSlicing({})
        replicas: dict[str, int] = {}
        for entry in block.sections("resources"):
            entry.check_keys(("name", "replicas", "devices", "rename"))
            for key in (key for key in ("devices", "rename") if entry.get(key, str, "all") != "all"):
                entry.warn(key, "is not honoured, here or by NVIDIA's plugin")
            name = entry.require("name", text)
            name = name if "/" in name else f"nvidia.com/{name}"
            if name in replicas:
                entry.warn("", "has no effect, because an earlier entry has the same name")
                continue
            replicas[name] = entry.require("replicas", whole(1, 1000))
            self._config.note(f"replicas of {name}", replicas[name], entry.where("replicas"))
        suffix = ".shared" if block.get("renameByDefault", boolean, False) else ""
        return TimeSlicing(replicas, suffix, block.get("failRequestsGreaterThanOne", boolean, False))
