"""Stores the claims that are prepared, each as a CDI spec for the runtime and as a file in the state directory.

The spec holds a copy of the whole record, and is written first. The file brings the claim through a reboot, which
erases the spec. Either is restored from the other, because the kubelet never asks twice for a claim whose pod runs.
"""

import contextlib
import json
import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hami_plugin.errors import StateError
from hami_plugin.host.files import Signature, list_folder, locked, signature, write_atomically
from hami_plugin.host.state import StateDirectory, conform
from hami_plugin.model.allocation import Share
from hami_plugin.model.pods import Json

log = logging.getLogger(__name__)
CDI_KIND = "hami-plugin.io/claim"
FOLDER = "claims"
WHOLE_CLAIM = "*"  # no request has this name, so only containers that name none get it
JOINED_BY = "+"
_SPEC_PREFIX = "hami-plugin.io-claim_"
_COPY = "hami-plugin.io/record"


@dataclass(frozen=True)
class AllocatedDevice:
    """One result of a claim, as it was granted."""

    position: int
    name: str  # in the slice
    share_id: str
    device: str
    memory_mib: int
    cores: int
    slots: tuple[int, ...]
    details: dict[str, Any]
    minor: int | None = None  # the driver's number for the device when the edits were made


@dataclass(frozen=True)
class PreparedRequest:
    """What the containers that name one request get, or several requests that they always name together."""

    request: str  # several are joined by JOINED_BY
    resource: str
    folder: str
    booked: tuple[AllocatedDevice, ...]
    edits: Json
    vendor_cdi_ids: tuple[str, ...]

    @property
    def requests(self) -> list[str]:
        return self.request.split(JOINED_BY)


@dataclass(frozen=True)
class PreparedClaim:
    """One driver's part of one claim."""

    uid: str
    key: str
    driver: str
    vendor: str
    pod_uids: tuple[str, ...]  # those that use it, as far as is known
    parts: tuple[PreparedRequest, ...]
    outdated: bool = False  # its edits may name another device now, so the runtime must start no container with them

    @property
    def name(self) -> str:
        return record_name(self.uid, self.driver)

    def devices(self) -> Iterator[AllocatedDevice]:
        return (each for part in self.parts for each in part.booked)

    def shares(self, part: PreparedRequest) -> tuple[Share, ...]:
        return tuple(
            Share(b.device, b.memory_mib, b.cores, frozenset(b.slots), b.details, booking(self.uid, b.position))
            for b in part.booked
        )

    def cdi_devices(self) -> Iterator[tuple[str, PreparedRequest, AllocatedDevice]]:
        """Yields a CDI name for each device, since the kubelet cannot write a pod's status if two share a first id."""
        for part in self.parts:
            if part.request == WHOLE_CLAIM:
                yield f"{self.uid}-{part.booked[0].position}-all", part, part.booked[0]
            else:
                yield from ((f"{self.uid}-{each.position}", part, each) for each in part.booked)

    def spec(self) -> bytes:
        devices = [{"name": name, "containerEdits": part.edits} for name, part, _ in self.cdi_devices()]
        if self.outdated:
            devices = [{"name": f"{self.uid}-outdated", "containerEdits": {"env": ["OUTDATED=true"]}}]
        copy = json.dumps(asdict(self), sort_keys=True)
        spec = {"cdiVersion": "0.6.0", "kind": CDI_KIND, "annotations": {_COPY: copy}, "devices": devices}
        return json.dumps(spec, sort_keys=True).encode()


def record_name(uid: str, driver: str) -> str:
    return f"{uid}_{driver}"


def booking(uid: str, position: int) -> str:
    return f"{uid}/{position}"


class _Reading(NamedTuple):
    """What a claim's spec and file held when they were last read."""

    signatures: tuple[Signature | None, Signature | None]
    record: PreparedClaim | None
    intact: bool  # both hold the record


class PreparedClaims:
    """Reads the files as they are now, since another daemon may have written them. Writers hold the vendor's lock.

    A state directory that cannot be written stops no claim: `state_trouble` tells of it, and `mend` tries again.
    """

    def __init__(self, state: StateDirectory, cdi_folder: Path) -> None:
        self.state = state
        self.folder = state.path / FOLDER
        self._cdi_folder = cdi_folder
        self._readings: dict[str, _Reading] = {}
        self._released: dict[str, str] = {}  # files that could not be removed, each with the error
        self._unsaved: dict[str, str] = {}
        self.spec_trouble: str | None = None

    @property
    def state_trouble(self) -> str | None:
        return next(iter((self._unsaved | self._released).values()), None)

    @contextlib.asynccontextmanager
    async def lock(self, vendor: str) -> AsyncIterator[None]:
        """Locks one vendor's claims against other tasks and daemons. Raises StateError."""
        async with contextlib.AsyncExitStack() as stack:
            with self._writing_specs():
                await stack.enter_async_context(locked(self._cdi_folder / f".hami-plugin-{vendor}"))
            yield

    @contextlib.contextmanager
    def _writing_specs(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.spec_trouble = f"cannot write a CDI spec in {self._cdi_folder} ({error.strerror}); make it writable"
            raise StateError(self.spec_trouble) from None

    def all(self) -> list[PreparedClaim]:
        files = list_folder(self.folder)
        files += [name.removeprefix(_SPEC_PREFIX) for name in list_folder(self._cdi_folder) if _SPEC_PREFIX in name]
        names = {file.removesuffix(".json") for file in files if file.endswith(".json")} - self._released.keys()
        self._readings = {name: self._read(name) for name in sorted(names)}
        return [reading.record for reading in self._readings.values() if reading.record]

    def _read(self, name: str) -> _Reading:
        signatures = signature(self._spec_path(name)), signature(f"{self.folder}/{name}.json")
        if (known := self._readings.get(name)) and known.signatures == signatures:
            return known
        stored = self.state.file(f"{FOLDER}/{name}").load_as(PreparedClaim, None)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            text = self._spec_path(name).read_bytes()
            if (copy := conform(PreparedClaim, json.loads(json.loads(text)["annotations"][_COPY]))).name == name:
                return _Reading(signatures, copy, copy == stored and text == copy.spec())
        return _Reading(signatures, stored, False)

    def _spec_path(self, name: str) -> Path:
        return self._cdi_folder / f"{_SPEC_PREFIX}{name}.json"

    def save(self, record: PreparedClaim) -> None:
        """Stores a claim. Raises StateError if the runtime would not find its spec."""
        self._write_spec(record)
        self._released.pop(record.name, None)
        self._write_file(record)

    def _write_spec(self, record: PreparedClaim) -> None:
        with self._writing_specs():
            write_atomically(self._spec_path(record.name), record.spec())

    def _write_file(self, record: PreparedClaim) -> None:
        try:
            self.state.file(f"{FOLDER}/{record.name}").save(asdict(record), must=True)
            self._unsaved.pop(record.name, None)
        except StateError as error:
            self._unsaved[record.name] = str(error)

    def remove(self, name: str) -> None:
        """Forgets a claim. Raises StateError if its spec stays."""
        with self._writing_specs():
            self._spec_path(name).unlink(missing_ok=True)
        self._unsaved.pop(name, None)
        self._remove_file(name)

    def _remove_file(self, name: str) -> None:
        path = self.folder / f"{name}.json"
        try:
            if signature(path):  # a read-only disk refuses even to remove what is not there
                path.unlink()
            self._released.pop(name, None)
        except OSError as error:
            self._released[name] = f"cannot remove {path} ({error.strerror}); make it writable or change --state-dir"

    def mend(self, vendor: str) -> None:
        """Writes again what is missing or damaged, and retries the writes that failed. Raises StateError."""
        if self.spec_trouble:
            with self._writing_specs():
                write_atomically(trial := self._cdi_folder / ".hami-plugin-trial", b"trial")
                trial.unlink(missing_ok=True)
            self.spec_trouble = None
        for name in list(self._released):
            self._remove_file(name)
        for record in self.all():
            if record.vendor == vendor and not self._readings[record.name].intact:
                log.debug("storing the claim %s again", record.key)
                self.save(record)
