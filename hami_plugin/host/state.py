"""The state directory: small versioned JSON files that outlive the daemon."""

import contextlib
import functools
import json
import logging
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from hami_plugin.errors import StateError
from hami_plugin.host.files import Signature, list_folder, signature, write_atomically
from hami_plugin.text import printable

T = TypeVar("T")
D = TypeVar("D")
FORMAT = 1
log = logging.getLogger(__name__)


@functools.cache
def _adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def conform(schema: type[T], data: object) -> T:
    """Converts stored JSON to typed values, ignoring fields that a later release has added. Raises ValueError."""
    value: T = _adapter(cast(Hashable, schema)).validate_python(data)
    return value


def _checksum(data: object) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True).encode())


class StateFile:
    """Reads and writes one file of the state directory.

    What was last saved stays in memory, so a damaged or full disk costs nothing until a restart.
    """

    def __init__(self, path: Path, machine: str, read_only: bool) -> None:
        self._path = path
        self._machine = machine
        self._read_only = read_only
        self._text = "{}"
        self._seen: Signature | None = None
        self._stored = True
        self._failing = False

    def load(self) -> dict[str, Any]:
        """Returns the stored data. The file is read again only if it has changed."""
        current = signature(self._path)
        if current != self._seen:
            self._seen = current
            self._stored = False
            if current is not None:
                self._read()
        data: dict[str, Any] = json.loads(self._text)
        return data

    def load_as(self, schema: type[T], default: D) -> T | D:
        """Returns the data as `schema`, or `default` if there is none. Data that does not fit counts as damaged."""
        data = self.load()
        try:
            return conform(schema, data) if data else default
        except ValueError as error:
            log.warning("%s has an unknown form and will be rewritten: %s", self._path, printable(error, 300))
            self._text = "{}"
            return default

    def _read(self) -> None:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] > FORMAT:
                log.warning("%s comes from a newer release; it is left as it is and not used", self._path)
                self._read_only = True
            elif stored["checksum"] != _checksum(stored["data"]):
                raise ValueError("its checksum is wrong")
            elif not isinstance(stored["data"], dict):
                raise ValueError("it holds no keys")
            elif self._machine and stored["machine"] not in ("", self._machine):
                log.warning("%s was written on another machine and is dropped", self._path)
            else:
                self._text = json.dumps(stored["data"], sort_keys=True)
                self._stored = True
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            log.warning("%s is damaged and will be rewritten: %s", self._path, error)

    def save(self, data: dict[str, Any], must: bool = False) -> None:
        """Stores the data. The next call retries a failed write; with `must` it raises instead, and changes nothing."""
        text = json.dumps(data, sort_keys=True)
        if text == self._text and self._stored and signature(self._path) == self._seen:
            return
        try:
            if self._read_only and must:
                raise PermissionError("it belongs to a newer release")
            if not self._read_only:
                plain = json.loads(text)
                stored = {"format": FORMAT, "machine": self._machine, "checksum": _checksum(plain), "data": plain}
                write_atomically(self._path, json.dumps(stored, indent=1).encode(), 0o600)
        except OSError as error:
            message = f"cannot write {self._path} ({error}); free space there or change --state-dir"
            if must:
                raise StateError(message) from None
            if not self._failing:
                log.warning("%s", message)
            self._text = text
            self._stored = False
            self._failing = True
        else:
            self._text = text
            self._stored = True
            self._failing = False
            self._seen = signature(self._path)


class StateDirectory:
    """Hands out the files, and carries requests from commands to the daemon."""

    def __init__(self, path: Path, machine: str = "", read_only: bool = False) -> None:
        self.path = path
        self._machine = machine
        self._read_only = read_only

    def file(self, name: str) -> StateFile:
        return StateFile(self.path / f"{name}.json", self._machine, self._read_only)

    def leave_request(self, vendor: str, action: str, device: str) -> None:
        """Stores an operator's request about a device, which the daemon takes at its next poll or start."""
        name = f"{vendor}.{action}.{zlib.crc32(device.encode()):08x}"
        try:
            write_atomically(self.path / "requests" / name, device.encode())
        except OSError as error:
            raise StateError(f"cannot write in {self.path} ({error.strerror}); run this as the daemon's user") from None

    def take_requests(self, vendor: str, action: str) -> list[str]:
        """Returns the devices that have such a request, and removes the requests unless the directory is read-only."""
        devices = []
        for name in list_folder(self.path / "requests"):
            if name.startswith(f"{vendor}.{action}."):
                with contextlib.suppress(OSError):
                    devices.append((self.path / "requests" / name).read_text(errors="replace"))
                    if not self._read_only:
                        (self.path / "requests" / name).unlink()
        return devices
