"""CDI specs that make our environment variables beat a pod's own, on a runtime that reads CDI."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.host.files import list_folder, write_atomically
from hami_plugin.model.allocation import ContainerEdits

_KIND = "hami-plugin.io/env"
_PREFIX = "hami-plugin.io-env_"
_NAMES = "HAMI_PLUGIN_FORCED_ENV"  # with it, the kubelet's copy of the edits is enough to write the spec again
_GRACE_SECONDS = 60  # from an allocation until the kubelet's checkpoint has it


def forced_values(edits: ContainerEdits) -> dict[str, str]:
    return {name: edits.env[name] for name in edits.env.get(_NAMES, "").split(",") if name in edits.env}


def _name(values: Mapping[str, str]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class ForcedEnv:
    """Keeps one spec for each set of values, named after its content."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unused_since: dict[str, float] = {}

    def add_to(self, edits: ContainerEdits) -> None:
        """Adds the CDI device that carries the edits' forced values. Raises Refusal."""
        if values := edits.forced_env:
            edits.env |= {**values, _NAMES: ",".join(values)}
            edits.cdi_devices = [*edits.cdi_devices, f"{_KIND}={_name(values)}"]
            self.write_spec(edits)

    def write_spec(self, edits: ContainerEdits) -> None:
        """Writes the edits' spec, if they need one. A reboot empties the folder. Raises Refusal."""
        if not (values := forced_values(edits)):
            return
        env = [f"{name}={value}" for name, value in values.items()]
        device = {"name": _name(values), "containerEdits": {"env": env}}
        content = json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": [device]}).encode()
        path = self._folder / f"{_PREFIX}{_name(values)}.json"
        self._unused_since.pop(path.name, None)
        try:
            if not path.is_file() or path.read_bytes() != content:
                write_atomically(path, content)
        except OSError as error:
            message = f"no CDI spec can be written in {self._folder} ({error.strerror}); make it writable"
            raise Refusal(message) from None

    def remove_unused(self, live: Iterable[ContainerEdits]) -> None:
        """Removes the specs that no live container has needed for a while."""
        if not (files := {name for name in list_folder(self._folder) if name.startswith(_PREFIX)}):
            return
        unused = files - {f"{_PREFIX}{_name(forced_values(edits))}.json" for edits in live}
        self._unused_since = {name: self._unused_since.get(name, clock.now()) for name in unused}
        for name, since in self._unused_since.items():
            if clock.now() - since >= _GRACE_SECONDS:
                with contextlib.suppress(OSError):  # the next pass tries again
                    (self._folder / name).unlink()
