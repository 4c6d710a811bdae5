"""CDI specs, from the container toolkit's own generator."""

import asyncio
import itertools
from collections.abc import Iterable, Sequence

from hami_plugin import clock
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.host.files import locked, write_atomically
from hami_plugin.host.system import CDI_FOLDER, SYSTEM_PATH, Host, Tool
from hami_plugin.model.pods import Json
from hami_plugin.text import load_json

KIND_VENDOR = "k8s.device-plugin.nvidia.com"
_RETRY_SECONDS = 60


def spec_path(device_class: str) -> str:
    """Returns upstream's file name, since a second file with the same devices would make the runtime reject both."""
    return f"{CDI_FOLDER}/{KIND_VENDOR}-{device_class}.json"


def _host_files(part: Json) -> list[str]:
    edits = part.get("containerEdits") or {}
    entries = (*(edits.get("deviceNodes") or ()), *(edits.get("mounts") or ()))
    return [str(entry.get("hostPath") or entry["path"]) for entry in entries]


class CdiSpecs:
    """Keeps one spec for each class of device, and knows which names they hold."""

    def __init__(self, host: Host, tool: Tool, arguments: Sequence[str], modes: dict[str, str], hook: str = "") -> None:
        self._host = host
        self.tool = tool
        self._arguments = arguments
        self._modes = modes
        self._hook = hook
        self._files: dict[str, dict[str, list[str]]] = {}  # on the host, by class and device name
        self._made_for: object = None
        self._tried = -float("inf")
        self.errors: dict[str, str] = {}

    def toolkit_path(self) -> str | None:
        paths = (f"{folder}/{self.tool.name}" for folder in (*SYSTEM_PATH, *self.tool.homes))
        return next(filter(self._host.exists, paths), None)

    def has(self, device_class: str, name: str) -> bool:
        return name in self._files.get(device_class, ())

    def missing_file(self, gpus: Iterable[str]) -> str | None:
        """Returns a host file that the spec names for these GPUs and that does not exist, if any."""
        paths = (path for name in gpus for path in self._files.get("gpu", {}).get(name, ()))
        return next((path for path in paths if not self._host.exists(path)), None)

    async def renew(self) -> None:
        devices, self._made_for = self._made_for, None
        await self.refresh(devices)

    async def refresh(self, devices: object) -> None:
        """Generates again when `devices` differs from last time, or a spec has gone missing.

        One at a time, or a slow run that saw the hardware earlier would overwrite a later one's spec.
        """
        try:
            async with locked(self._host.path(CDI_FOLDER)):
                intact = all(self._host.path(spec_path(device_class)).is_file() for device_class in self._files)
                retry = self.errors and clock.now() - self._tried > _RETRY_SECONDS
                if devices != self._made_for or not intact or retry:
                    await asyncio.gather(*itertools.starmap(self._try_generate, self._modes.items()))
                    self._made_for = devices
                    self._tried = clock.now()
        except OSError as error:
            self.errors["gpu"] = f"the daemon cannot write a CDI spec in {CDI_FOLDER}: {error}"

    async def _try_generate(self, device_class: str, mode: str) -> None:
        try:
            await self._generate(device_class, mode)
            self.errors.pop(device_class, None)
        except (CommandError, ParseError, OSError) as error:
            self.errors[device_class] = f"no CDI spec could be made for {device_class}: {error}"

    async def _generate(self, device_class: str, mode: str) -> None:
        kind = (f"--vendor={KIND_VENDOR}", f"--class={device_class}", f"--mode={mode}")
        hook = f"--nvidia-cdi-hook-path={self._hook or self.toolkit_path() or '/usr/bin/nvidia-ctk'}"
        text = await self._host.output(self.tool, "cdi", "generate", "--format=json", *kind, *self._arguments, hook)
        try:
            spec = load_json(text, "the output of nvidia-ctk")
            files = {str(device["name"]): _host_files(spec) + _host_files(device) for device in spec["devices"]}
        except (TypeError, KeyError, AttributeError):
            raise ParseError("nvidia-ctk printed a spec without devices") from None
        path = self._host.path(spec_path(device_class))
        if not path.is_file() or path.read_bytes() != text.encode():
            write_atomically(path, text.encode())
        self._files[device_class] = files
