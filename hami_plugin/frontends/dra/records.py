"""The claims that are prepared, each as a file in the state directory and as a CDI spec for the runtime.

Invariant: the record is written before its spec and removed after it, under a lock that two daemons share. Each holds
all of the other, so whichever is lost is made again: the kubelet never asks twice for a claim whose pod runs.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hami_plugin.errors import StateError
from hami_plugin.host.files import Signature, list_folder, signature, write_atomically
from hami_plugin.host.state import StateDirectory, conform
from hami_plugin.model.allocation import Share
from hami_plugin.model.pods import Json

log = logging.getLogger(__name__)
CDI_KIND = "hami-plugin.io/claim"
FOLDER = "claims"
WHOLE_CLAIM = "*"  # no request has this name, so only containers that name none get it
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


@dataclass(frozen=True)
class PreparedRequest:
    """What the containers that name one request get."""

    request: str
    resource: str
    folder: str
    booked: tuple[AllocatedDevice, ...]
    edits: Json
    vendor_cdi_ids: tuple[str, ...]


@dataclass(frozen=True)
class PreparedClaim:
    """One driver's part of one claim."""

    uid: str
    key: str
    driver: str
    vendor: str
    pod_uids: tuple[str, ...]  # those that use it, as far as is known
    parts: tuple[PreparedRequest, ...]

    @property
    def name(self) -> str:
        return record_name(self.uid, self.driver)

    def shares(self, part: PreparedRequest) -> tuple[Share, ...]:
        return tuple(
            Share(b.device, b.memory_mib, b.cores, frozenset(b.slots), b.details, booking(self.uid, b.position))
            for b in part.booked
        )

    def cdi_devices(self) -> Iterator[tuple[str, PreparedRequest, AllocatedDevice]]:
        """The kubelet cannot write the status of a pod where two devices have one first id, so each has its own."""
        for part in self.parts:
            if part.request == WHOLE_CLAIM:
                yield f"{self.uid}-{part.booked[0].position}-all", part, part.booked[0]
            else:
                yield from ((f"{self.uid}-{each.position}", part, each) for each in part.booked)


def record_name(uid: str, driver: str) -> str:
    return f"{uid}_{driver}"


def booking(uid: str, position: int) -> str:
    return f"{uid}/{position}"


class PreparedClaims:
    """Reads are of the files as they are now, since another daemon may have written them."""

    def __init__(self, state: StateDirectory, cdi_folder: Path) -> None:
        self._state = state
        self._cdi_folder = cdi_folder
        self.folder = state.path / FOLDER
        self._read: dict[str, tuple[Signature | None, PreparedClaim | None]] = {}

    def all(self) -> list[PreparedClaim]:
        known = self._read
        self._read = {}
        for file in list_folder(self.folder):
            if file.endswith(".json"):
                current = signature(f"{self.folder}/{file}")
                unchanged = file in known and known[file][0] == current
                self._read[file] = known[file] if unchanged else (current, self._load(file.removesuffix(".json")))
        return [record for _, record in self._read.values() if record]

    def _load(self, name: str) -> PreparedClaim | None:
        return self._state.file(f"{FOLDER}/{name}").load_as(PreparedClaim, None)

    def _spec_path(self, name: str) -> Path:
        return self._cdi_folder / f"{_SPEC_PREFIX}{name}.json"

    def save(self, record: PreparedClaim) -> None:
        self._state.file(f"{FOLDER}/{record.name}").save(asdict(record), must=True)
        self._write_spec(record)

    def _write_spec(self, record: PreparedClaim) -> None:
        spec = {
            "cdiVersion": "0.6.0",
            "kind": CDI_KIND,
            "annotations": {_COPY: json.dumps(asdict(record))},
            "devices": [{"name": name, "containerEdits": part.edits} for name, part, _ in record.cdi_devices()],
        }
        try:
            write_atomically(self._spec_path(record.name), json.dumps(spec).encode())
        except OSError as error:
            raise StateError(
                f"cannot write a CDI spec in {self._cdi_folder} ({error.strerror}); make it writable"
            ) from None

    def remove(self, name: str) -> None:
        for path in (self._spec_path(name), self.folder / f"{name}.json"):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise StateError(f"cannot remove {path} ({error.strerror}); make its folder writable") from None

    def mend(self) -> None:
        """Raises StateError."""
        records = {record.name: record for record in self.all()}
        files = (file for file in list_folder(self._cdi_folder) if file.startswith(_SPEC_PREFIX))
        specs = {file.removeprefix(_SPEC_PREFIX).removesuffix(".json") for file in files}
        for name in records.keys() - specs:
            self._write_spec(records[name])
        for name in specs - records.keys():
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # then the runtime cannot use it either
                copy = json.loads(self._spec_path(name).read_bytes())["annotations"][_COPY]
                if (record := conform(PreparedClaim, json.loads(copy))).name == name:
                    self.save(record)
                    log.warning("the record of the claim %s was lost, and is restored from its CDI spec", record.key)
