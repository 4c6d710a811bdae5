"""Tells the container runtime which GPUs a container gets, in each way that upstream can."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hami_plugin.errors import Refusal
from hami_plugin.host.system import Host, Tool
from hami_plugin.model.allocation import ContainerEdits, Mount
from hami_plugin.model.devices import Device
from hami_plugin.model.problems import Problem
from hami_plugin.vendors import runtimes
from hami_plugin.vendors.nvidia import flags, toolkit
from hami_plugin.vendors.nvidia.cdi import KIND_VENDOR, CdiSpecs
from hami_plugin.vendors.nvidia.driver import AUTO, Location
from hami_plugin.vendors.nvidia.mig_devices import MigDevice
from hami_plugin.vendors.nvidia.plugin_file import PluginFile

_AS_MOUNTS = "/var/run/nvidia-container-devices"
_WSL_DEVICE = "/dev/dxg"  # one file for all cards, and one CDI device
_CONTROL_FILES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", _WSL_DEVICE)
_LEAST_TOOLKIT = (1, 7, 0)
_LEAST_FOR_CDI = (1, 16, 0)  # the first with --nvidia-cdi-hook-path
_LEAST_FOR_IMEX_AND_GDRCOPY = (1, 18, 0)  # the first with those modes of `nvidia-ctk cdi generate`


@dataclass(frozen=True)
class Delivery:
    """The settings that say where the driver is and how the runtime learns of the devices."""

    driver_root: str
    dev_root: str
    strategies: tuple[str, ...]
    id_strategy: str
    device_specs: bool | None  # None: those files that exist
    features: tuple[str, ...]
    cdi_prefix: str
    cdi_hook: str
    imex_channels: tuple[int, ...]
    imex_required: bool


def read_delivery(file: PluginFile) -> Delivery:
    return Delivery(
        driver_root=file.value(flags.DRIVER_ROOT),
        dev_root=file.value(flags.DEV_ROOT),
        strategies=file.value(flags.LIST_STRATEGY) or flags.LIST_STRATEGY.default,
        id_strategy=file.value(flags.ID_STRATEGY),
        device_specs=file.value(flags.PASS_DEVICE_SPECS),
        features=tuple(name for name, option in flags.FEATURES.items() if file.value(option)),
        cdi_prefix=file.value(flags.CDI_ANNOTATION_PREFIX),
        cdi_hook=file.value(flags.CDI_HOOK_PATH),
        imex_channels=file.value(flags.IMEX_CHANNELS),
        imex_required=file.value(flags.IMEX_REQUIRED),
    )


class Exposure:
    """Makes the container edits that name the devices."""

    def __init__(self, host: Host, delivery: Delivery, location: Location) -> None:
        self._host = host
        self._delivery = delivery
        self._setup = location.setup
        self._strategies = delivery.strategies
        if AUTO in delivery.strategies:
            self._strategies = (*location.setup.strategies, *(name for name in delivery.strategies if name != AUTO))
        self._features = delivery.features
        self._dev_root = location.dev_root
        self._on_wsl = host.exists(_WSL_DEVICE)
        self.basis = delivery, location
        self.cdi: CdiSpecs | None = None
        if any(strategy.startswith("cdi") for strategy in self._strategies):
            arguments = (
                f"--device-name-strategy={delivery.id_strategy}",
                f"--driver-root={location.root}",
                f"--dev-root={self._dev_root or '/'}",
            )
            modes = {"gpu": "wsl" if self._on_wsl else "nvml"} | {name: name for name in self._features}
            modes |= {"imex-channel": "imex"} if delivery.imex_channels else {}
            self.cdi = CdiSpecs(host, Tool("nvidia-ctk", location.setup.homes), arguments, modes, delivery.cdi_hook)

    def choice(self) -> tuple[tuple[str, ...], str]:
        """Returns the device list strategies in force, and why."""
        return self._strategies, self._setup.reason if AUTO in self._delivery.strategies else "set explicitly"

    def runtime_problems(self, vendor: str) -> list[Problem]:
        """Lists what the runtime and the toolkit lack for these strategies. It runs the toolkit, so it blocks."""
        if self.cdi and not self.cdi.toolkit_path():
            message = "no CDI spec can be made, because nvidia-ctk is not installed; install NVIDIA's container toolkit"
            return [Problem("CdiSpecMissing", message, vendor, blocking=True)]
        return self._config_problems(vendor) + self._version_problems(vendor)

    def _config_problems(self, vendor: str) -> list[Problem]:
        if self.cdi:
            cause = runtimes.why_no_cdi(self._host)
            return [Problem("RuntimeNotConfigured", cause, vendor)] if cause else []
        if "envvar" not in self._setup.strategies:
            message = (
                f"{self._setup.reason}, so pods would get no GPU through {', '.join(self._strategies)}; "
                "set --device-list-strategy to auto"
            )
            return [Problem("RuntimeNotConfigured", message, vendor)]
        runtime = runtimes.Runtime(toolkit.RUNTIME, self._setup.homes, ", or set --device-list-strategy cdi-cri")
        return runtimes.problems(self._host, vendor, runtime)

    def _version_problems(self, vendor: str) -> list[Problem]:
        needs = [(_LEAST_TOOLKIT, "this plugin", True)]
        tool = Tool("nvidia-container-cli", self._setup.homes)  # the oldest toolkits have no nvidia-ctk
        if self.cdi:
            tool = self.cdi.tool
            needs = [(_LEAST_FOR_CDI, "CDI", True)]
            if self._delivery.imex_channels:
                needs.append((_LEAST_FOR_IMEX_AND_GDRCOPY, "IMEX through CDI", True))
            if "gdrcopy" in self._features:
                needs.append((_LEAST_FOR_IMEX_AND_GDRCOPY, "GDRCopy through CDI", False))
        version = asyncio.run(toolkit.version(self._host, tool))
        if version is None:
            message = f"`{tool.name} --version` gave no version; check that it is {_dotted(needs[0][0])} or later"
            return [Problem("ToolkitVersion", message, vendor)] if self.cdi else []
        return [
            Problem(
                "ToolkitVersion",
                f"{purpose} needs NVIDIA's container toolkit {_dotted(least)} or later, "
                f"and {tool.name} is from {_dotted(version)}; upgrade the toolkit",
                vendor,
                blocking=blocking,
            )
            for least, purpose, blocking in needs
            if version < least
        ]

    async def require_files(self, names: Iterable[str]) -> None:
        """Renews a CDI spec that names a missing file, as after a driver upgrade, and refuses if it still does."""
        wanted = ["all"] if self._on_wsl else list(names)
        if self.cdi and self.cdi.missing_file(wanted):
            await self.cdi.renew()
            if path := self.cdi.missing_file(wanted):
                raise Refusal(
                    f"the toolkit's CDI spec names {path}, which is missing; check that the driver is fully installed"
                )

    def container_edits(self, cards: Sequence[Device], instances: Sequence[MigDevice | None]) -> ContainerEdits:
        """Returns the edits for these cards. `instances` has the MIG instance that is meant on each, if any."""
        by_index = self._delivery.id_strategy == "index"
        names = [
            (f"{card.index}:{mig.position}" if by_index else mig.uuid)
            if mig
            else str(card.index if by_index else card.id)
            for card, mig in zip(cards, instances, strict=True)
        ]
        edits = ContainerEdits()
        channels = self._channels()
        if self.cdi:
            self._add_cdi(edits, self.cdi, ["all"] if self._on_wsl else names, channels)
        if all(strategy.startswith("cdi") for strategy in self._strategies):
            return edits
        if "envvar" in self._strategies:
            edits.env["NVIDIA_VISIBLE_DEVICES"] = ",".join(names)
            if channels:
                edits.env["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
        if "volume-mounts" in self._strategies:
            edits.env["NVIDIA_VISIBLE_DEVICES"] = _AS_MOUNTS
            leaves = [*names, *(f"imex/{channel}" for channel in channels)]
            edits.mounts += [Mount(f"{_AS_MOUNTS}/{leaf}", "/dev/null", read_only=False) for leaf in leaves]
        if self._delivery.device_specs is not False:
            self._add_device_files(edits, cards, instances, channels)
        edits.env |= {f"NVIDIA_{name.upper()}": "enabled" for name in self._features}
        return edits

    def _channels(self) -> list[str]:
        wanted = [str(channel) for channel in self._delivery.imex_channels]
        present = [channel for channel in wanted if self._host.exists(self._dev_root + _channel_file(channel))]
        if self._delivery.imex_required and present != wanted:
            missing = ", ".join(channel for channel in wanted if channel not in present)
            raise Refusal(f"the node lacks the required IMEX channels {missing}; create them, or unset --imex-required")
        return present

    def _add_cdi(self, edits: ContainerEdits, specs: CdiSpecs, names: list[str], channels: list[str]) -> None:
        wanted = [("gpu", name) for name in names] + [("imex-channel", channel) for channel in channels]
        for device_class, name in wanted:
            if not specs.has(device_class, name):
                cause = specs.errors.get(device_class, "the toolkit's spec does not name it")
                raise Refusal(f"the runtime would not find the CDI device {device_class}={name}: {cause}")
        wanted += [(feature, "all") for feature in self._features if specs.has(feature, "all")]
        qualified = [f"{KIND_VENDOR}/{device_class}={name}" for device_class, name in wanted]
        if "cdi-annotations" in self._strategies:
            key = f"{self._delivery.cdi_prefix}nvidia-device-plugin_{uuid.uuid4()}"
            edits.annotations[key] = ",".join(qualified)
        if "cdi-cri" in self._strategies:
            edits.cdi_devices = qualified

    def _add_device_files(
        self, edits: ContainerEdits, cards: Sequence[Device], instances: Sequence[MigDevice | None], channels: list[str]
    ) -> None:
        files = [file for file in _CONTROL_FILES if self._host.exists(self._dev_root + file)]
        for card, mig in () if self._on_wsl else zip(cards, instances, strict=True):
            if self._delivery.device_specs:
                files += self._files_of(card, mig)
            else:
                # The runtime would fail the container for a file that is not there.
                with contextlib.suppress(Refusal):
                    files += [file for file in self._files_of(card, mig) if self._host.exists(self._dev_root + file)]
        for file in (*files, *map(_channel_file, channels)):
            edits.device_files[file] = self._host.device_file(self._dev_root + file)

    def _files_of(self, card: Device, mig: MigDevice | None) -> list[str]:
        if card.minor is None:
            raise Refusal(f"the device file of {card.id} is unknown, because `nvidia-smi -q -x` failed")
        return [f"/dev/nvidia{card.minor}", *(self._capability_files(card.minor, mig) if mig else ())]

    def _capability_files(self, minor: int, mig: MigDevice) -> list[str]:
        instance = f"/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{mig.gpu_instance}"
        files = []
        for access in (f"{instance}/access", f"{instance}/ci{mig.compute_instance}/access"):
            words = (self._host.read(access) or "").split()
            if words[:1] != ["DeviceFileMinor:"] or not words[1:] or not words[1].isdecimal():
                raise Refusal(f"the device files of {mig.uuid} are unknown, because {access} cannot be read")
            files.append(f"/dev/nvidia-caps/nvidia-cap{words[1]}")
        return files


def _channel_file(channel: str) -> str:
    return f"/dev/nvidia-caps-imex-channels/channel{channel}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
