"""CDI specs, from the container toolkit's own generator."""

import asyncio
import itertools
from collections.abc import Sequence

from hami_plugin import clock
from hami_plugin.errors import CommandError, ParseError
from hami_plugin.files import locked, write_atomically
from hami_plugin.host import SYSTEM_PATH, Host, Tool
from hami_plugin.text import load_json
from hami_plugin.vendors.nvidia.driver import TOOLKIT_HOMES

KIND_VENDOR = "k8s.device-plugin.nvidia.com"
FOLDER = "/var/run/cdi"
_TOOLKIT = Tool("nvidia-ctk", homes=TOOLKIT_HOMES)
_RETRY_SECONDS = 60


def spec_path(device_class: str) -> str:
    """Upstream's file name: a second file with the same devices would make the runtime reject both."""
    return f"{FOLDER}/{KIND_VENDOR}-{device_class}.json"


class CdiSpecs:
    """Keeps one spec for each class of device, and knows which names they hold."""

    def __init__(self, host: Host, arguments: Sequence[str], modes: dict[str, str], hook: str = "") -> None:
        self._host = host
        self._arguments = arguments
        self._modes = modes
        self._hook = hook
        self._names: dict[str, set[str]] = {}
        self._made_for: object = None
        self._tried = -float("inf")
        self.errors: dict[str, str] = {}

    def toolkit_path(self) -> str | None:
        paths = (f"{folder}/{_TOOLKIT.name}" for folder in (*SYSTEM_PATH, *TOOLKIT_HOMES))
        return next(filter(self._host.exists, paths), None)

    def has(self, device_class: str, name: str) -> bool:
        return name in self._names.get(device_class, ())

    async def refresh(self, devices: object) -> None:
        """Generates again when `devices` differs from last time, or a spec has gone missing.

        One at a time, or a slow run that saw the hardware earlier would overwrite a later one's spec.
        """
        try:
            async with locked(self._host.path(FOLDER)):
                intact = all(self._host.path(spec_path(device_class)).is_file() for device_class in self._names)
                retry = self.errors and clock.now() - self._tried > _RETRY_SECONDS
                if devices != self._made_for or not intact or retry:
                    await asyncio.gather(*itertools.starmap(self._renew, self._modes.items()))
                    self._made_for = devices
                    self._tried = clock.now()
        except OSError as error:
            self.errors["gpu"] = f"no CDI spec can be written in {FOLDER}: {error}"

    async def _renew(self, device_class: str, mode: str) -> None:
        try:
            await self._generate(device_class, mode)
            self.errors.pop(device_class, None)
        except (CommandError, ParseError, OSError) as error:
            self.errors[device_class] = f"no CDI spec could be made for {device_class}: {error}"

    async def _generate(self, device_class: str, mode: str) -> None:
        kind = (f"--vendor={KIND_VENDOR}", f"--class={device_class}", f"--mode={mode}")
        hook = f"--nvidia-cdi-hook-path={self._hook or self.toolkit_path() or '/usr/bin/nvidia-ctk'}"
        text = await self._host.output(_TOOLKIT, "cdi", "generate", "--format=json", *kind, *self._arguments, hook)
        try:
            names = {str(device["name"]) for device in load_json(text, "the output of nvidia-ctk")["devices"]}
        except (TypeError, KeyError):
            raise ParseError("nvidia-ctk printed a spec without devices") from None
        path = self._host.path(spec_path(device_class))
        if not path.is_file() or path.read_bytes() != text.encode():
            write_atomically(path, text.encode())
        self._names[device_class] = names
