"""The kubelet's record of which container got which ids. It is only ever read."""

import base64
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import ParseError
from hami_plugin.host.files import Signature, signature
from hami_plugin.text import load_json

FILE_NAME = "kubelet_internal_checkpoint"


class Entry(NamedTuple):
    """The ids that one container got of one resource."""

    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]
    encoded_response: str

    @property
    def response(self) -> bytes:
        try:
            return base64.b64decode(self.encoded_response)
        except ValueError:
            return b""


class Checkpoint(NamedTuple):
    """The parts of the file that we use."""

    entries: dict[tuple[str, str, str], Entry]  # by pod uid, container and resource
    resources: frozenset[str]  # names that the kubelet takes for a plugin's


def parse(data: bytes) -> Checkpoint:
    try:
        content = load_json(data, "the kubelet's checkpoint")["Data"]
        entries = {}
        for item in content.get("PodDeviceEntries") or ():
            ids = item["DeviceIDs"] or ()
            ids = [device_id for group in ids.values() for device_id in group] if isinstance(ids, dict) else ids
            key = str(item["PodUID"]), str(item["ContainerName"]), str(item["ResourceName"])
            entries[key] = Entry(*key, tuple(map(str, ids)), str(item.get("AllocResp") or ""))
        return Checkpoint(entries, frozenset(content.get("RegisteredDevices") or ()))
    except (TypeError, KeyError, AttributeError) as error:
        raise ParseError(f"the kubelet's checkpoint has an unknown form ({error!r})") from None


class CheckpointReader:
    """Parses the file again only when it has changed."""

    def __init__(self, plugin_folder: Path) -> None:
        self._path = plugin_folder / FILE_NAME
        self._seen: Signature | None = None
        self._checkpoint: Checkpoint | None = None

    def read(self, force: bool = False) -> Checkpoint | None:
        """Returns the checkpoint, or None if it is unreadable. `force` does not trust the file's coarse timestamp."""
        if (current := signature(self._path)) != self._seen or force:
            try:
                self._seen = current
                self._checkpoint = parse(self._path.read_bytes())
            except (OSError, ParseError):
                self._seen = current
                self._checkpoint = None
        return self._checkpoint
