"""Writes the folder that goes with a bug report."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hami_plugin.diagnostics.verify.pods import CanaryPod
from hami_plugin.errors import ApiError, ConfigError
from hami_plugin.kube.api import Api, node_path, pod_path
from hami_plugin.model.pods import Json

_SECONDS = 120
_IN_THE_DAEMON = {
    "settings.txt": "hami-plugin config",
    "doctor.txt": "hami-plugin doctor || true",
    # It stays an archive: names inside one are not to be trusted with a path.
    "answers.tar": 'd=$(mktemp -d); hami-plugin discover --record "$d/answers" >&2; tar -C "$d" -cf - .; rm -r "$d"',
}


def make_folder(folder: Path) -> None:
    """Makes the folder, which must be new or empty, before any canary runs."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty; give --record a new folder")
    except OSError as error:
        raise ConfigError(f"cannot make {folder}: {error.strerror}; give --record another folder") from None


def _from_daemon(api: Api, kubectl: Sequence[str], pod: Json, files: dict[str, bytes], missing: list[str]) -> None:
    """Adds the daemon's log, settings and CLI answers to `files`, or the reason why not to `missing`."""
    namespace = pod["metadata"]["namespace"]
    name = pod["metadata"]["name"]
    files["daemon.log"] = api.text(f"{pod_path(f'{namespace}/{name}')}/log?tailLines=5000").encode()
    for file, line in _IN_THE_DAEMON.items():
        command = [*kubectl, "exec", f"--namespace={namespace}", f"pod/{name}", "--", "sh", "-c", line]
        try:
            files[file] = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS).stdout
        except subprocess.CalledProcessError as error:
            missing.append(f"{file}: {error.stderr.decode(errors='replace').strip()}")
        except (OSError, subprocess.TimeoutExpired) as error:
            missing.append(f"{file}, which needs `kubectl exec`: {error}")


def save(
    folder: Path, api: Api, kubectl: Sequence[str], result: Json, daemon: Json | None, canaries: Sequence[CanaryPod]
) -> list[str]:
    """Writes the results, the canaries' logs and the daemon's view, and returns what could not be recorded."""
    objects = {"verify.json": result}
    files = {}
    missing: list[str] = []
    for number, canary in enumerate(canaries):
        objects[f"canary-{number}.json"] = {"pod": canary.raw, "events": canary.events}
        files[f"canary-{number}.log"] = canary.log.encode()
    try:
        objects["node.json"] = api.request("GET", node_path(result["node"]))
        if daemon:
            _from_daemon(api, kubectl, daemon, files, missing)
        else:
            missing.append(
                "the daemon's log and settings, because no daemon runs there; "
                "run `hami-plugin discover --record DIR` on the node"
            )
    except ApiError as error:
        missing.append(str(error))
    files |= {name: json.dumps(value, indent=1).encode() for name, value in objects.items()}
    try:
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        missing.append(f"the remaining files, because {folder} cannot be written: {error.strerror}")
    return missing
