"""Tells the container runtime which GPUs a container gets, in each way that upstream can."""

import uuid
from collections.abc import Sequence

from hami_plugin.errors import Refusal
from hami_plugin.model import Device, Grant, Mount
from hami_plugin.vendors.base import Context
from hami_plugin.vendors.nvidia import flags
from hami_plugin.vendors.nvidia.cdi import KIND_VENDOR, CdiSpecs
from hami_plugin.vendors.nvidia.mig_devices import MigDevice

_AS_MOUNTS = "/var/run/nvidia-container-devices"
_CONTROL_FILES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


class Exposure:
    """Makes the part of a grant that names the devices."""

    def __init__(self, context: Context) -> None:
        self._host = context.host
        self._flags = given = context.flags
        defaults = context.terms.defaults
        self._strategies = given[flags.LIST_STRATEGY] or flags.LIST_STRATEGY.default
        self._features = [
            name
            for name, option in flags.FEATURES.items()
            if (given[option] if given.origin(option) else defaults.get(option.name, False))
        ]
        self._dev_root = (given[flags.DEV_ROOT] or given[flags.DRIVER_ROOT]).rstrip("/")
        self.cdi: CdiSpecs | None = None
        if any(strategy.startswith("cdi") for strategy in self._strategies):
            arguments = (
                f"--device-name-strategy={given[flags.ID_STRATEGY]}",
                f"--driver-root={given[flags.DRIVER_ROOT]}",
                f"--dev-root={self._dev_root or '/'}",
                f"--nvidia-cdi-hook-path={given[flags.CDI_HOOK_PATH]}",
            )
            modes = {"gpu": "nvml"} | {name: name for name in self._features}
            self.cdi = CdiSpecs(
                self._host, arguments, modes | ({"imex-channel": "imex"} if given[flags.IMEX_CHANNELS] else {})
            )

    def grant(self, cards: Sequence[Device], instances: Sequence[MigDevice | None]) -> Grant:
        """For each card, the MIG instance on it that is meant, if any."""
        by_index = self._flags[flags.ID_STRATEGY] == "index"
        names = [
            (f"{card.index}:{mig.position}" if by_index else mig.uuid)
            if mig
            else str(card.index if by_index else card.id)
            for card, mig in zip(cards, instances, strict=True)
        ]
        grant = Grant()
        channels = self._channels()
        if self.cdi:
            self._add_cdi(grant, self.cdi, names, channels)
        if all(strategy.startswith("cdi") for strategy in self._strategies):
            return grant
        if "envvar" in self._strategies:
            grant.env["NVIDIA_VISIBLE_DEVICES"] = ",".join(names)
            if channels:
                grant.env["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
        if "volume-mounts" in self._strategies:
            grant.env["NVIDIA_VISIBLE_DEVICES"] = _AS_MOUNTS
            leaves = [*names, *(f"imex/{channel}" for channel in channels)]
            grant.mounts += [Mount(f"{_AS_MOUNTS}/{leaf}", "/dev/null", read_only=False) for leaf in leaves]
        if self._flags[flags.PASS_DEVICE_SPECS]:
            self._add_device_files(grant, cards, instances, channels)
        grant.env |= {f"NVIDIA_{name.upper()}": "enabled" for name in self._features}
        return grant

    def _channels(self) -> list[str]:
        wanted = [str(channel) for channel in self._flags[flags.IMEX_CHANNELS]]
        present = [channel for channel in wanted if self._host.exists(self._dev_root + _channel_file(channel))]
        if self._flags[flags.IMEX_REQUIRED] and present != wanted:
            raise Refusal(f"the node lacks one of the required IMEX channels {', '.join(wanted)}; create it there")
        return present

    def _add_cdi(self, grant: Grant, specs: CdiSpecs, names: list[str], channels: list[str]) -> None:
        wanted = [("gpu", name) for name in names] + [("imex-channel", channel) for channel in channels]
        for device_class, name in wanted:
            if not specs.has(device_class, name):
                cause = specs.errors.get(device_class, "the toolkit's spec does not name it")
                raise Refusal(f"the runtime would not find the CDI device {device_class}={name}: {cause}")
        wanted += [(feature, "all") for feature in self._features if specs.has(feature, "all")]
        qualified = [f"{KIND_VENDOR}/{device_class}={name}" for device_class, name in wanted]
        if "cdi-annotations" in self._strategies:
            key = f"{self._flags[flags.CDI_ANNOTATION_PREFIX]}nvidia-device-plugin_{uuid.uuid4()}"
            grant.annotations[key] = ",".join(qualified)
        if "cdi-cri" in self._strategies:
            grant.cdi_devices = qualified

    def _add_device_files(
        self, grant: Grant, cards: Sequence[Device], instances: Sequence[MigDevice | None], channels: list[str]
    ) -> None:
        files = [file for file in _CONTROL_FILES if self._host.exists(self._dev_root + file)]
        for card, mig in zip(cards, instances, strict=True):
            if card.minor is None:
                raise Refusal(f"the device file of {card.id} is unknown, because `nvidia-smi -q -x` failed")
            files += [f"/dev/nvidia{card.minor}", *(self._capability_files(card.minor, mig) if mig else ())]
        for file in (*files, *map(_channel_file, channels)):
            grant.device_files[file] = self._host.device_file(self._dev_root + file)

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
