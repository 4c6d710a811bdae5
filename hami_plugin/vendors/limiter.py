"""A preloaded limiter library on the host, and the folders that its containers write to."""

import asyncio
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import Refusal
from hami_plugin.files import Signature, list_folder, recurring_path, signature, write_atomically
from hami_plugin.host import Host
from hami_plugin.model import Census, Claim
from hami_plugin.vendors.base import Tenants

log = logging.getLogger(__name__)
_POD_FOLDER = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})_.+")
_PRELOAD = "ld.so.preload"


class Installed(NamedTuple):
    folder: str
    library: str
    preload: str


class Limiter:
    """Each build gets a folder named for its content, so no file that a container has mapped ever changes."""

    def __init__(self, host: Host, library: str, home: str, mounted_at: str, sources: Sequence[Path]) -> None:
        self._host, self._library, self._home, self._sources = host, library, home, sources
        self._preload = f"{mounted_at}/{library}\n".encode()
        self._source: tuple[Path, Signature | None] | None = None
        self._installed: Installed | None = None
        self._error: str | None = None

    def source(self) -> Path | None:
        """A source if there is one, else our newest build, else what upstream's plugin left."""
        builds = self._host.path(f"{self._home}/hami-plugin")
        return (
            self._newest(self._sources)
            or self._newest([recurring_path(f"{builds}/{name}") for name in list_folder(builds)])
            or self._newest([self._host.path(self._home)])
        )

    def install(self) -> None:
        self._error = None
        try:
            source = self.source()
            if source is None or ((source, signature(source)) == self._source and self.current()):
                return
            content = source.read_bytes()
            folder = f"{self._home}/hami-plugin/{hashlib.sha256(self._preload + content).hexdigest()[:16]}"
            installed = Installed(folder, f"{folder}/{self._library}", f"{folder}/{_PRELOAD}")
            for path, data in ((installed.library, content), (installed.preload, self._preload)):
                target = self._host.path(path)
                if target.is_dir():
                    target.rmdir()  # what a runtime makes of a missing mount source
                if not target.is_file() or target.read_bytes() != data:
                    write_atomically(target, data)
                    log.info("installed %s", path)
            self._source, self._installed = (source, signature(source)), installed
        except OSError as error:
            self._error = f"it could not be installed ({error}); point --hook-path at a writable folder"

    def _newest(self, folders: Sequence[Path]) -> Path | None:
        files = [
            recurring_path(f"{folder}/{name}")
            for folder in folders
            for name in list_folder(folder)
            if name.startswith(self._library)
        ]
        usable = [file for file in files if file.is_file() and file.stat().st_size]
        return max(usable, key=lambda file: (file.stat().st_mtime_ns, file.name), default=None)

    def current(self) -> Installed | None:
        if self._installed and all(self._host.path(path).is_file() for path in self._installed[1:]):
            return self._installed
        return None

    def why_missing(self) -> str:
        cause = self._error or f"it is not in {self._home}; give the daemon a --limiter-source that holds it"
        return f"the limiter {self._library} is missing: {cause}"

    def require(self) -> Installed:
        if not self.current():
            self.install()
        if installed := self.current():
            return installed
        raise Refusal(f"its share would run without limits, because {self.why_missing()}")


def make_shared_folder(host: Host, path: str) -> None:
    """Containers run as any user, so the folder is open to all."""
    folder = os.path.join(host.path(os.path.dirname(path)), os.path.basename(path))
    try:
        if os.path.islink(folder):
            raise OSError("it is a symbolic link")
        os.makedirs(folder, exist_ok=True)
        if os.stat(folder).st_mode & 0o777 != 0o777:
            os.chmod(folder, 0o777)
    except OSError as error:
        raise Refusal(
            f"the folder {path} cannot be made on the node ({error}); check the disk and --hook-path"
        ) from None


class Caches:
    """One folder per container, named as upstream's monitor expects."""

    def __init__(self, host: Host, path: str, grace: float) -> None:
        self._host, self._path, self._grace = host, path, grace
        self._ended_since: dict[str, float] = {}

    def fresh_folder(self, claim: Claim) -> str:
        self._remove(claim.folder)
        make_shared_folder(self._host, f"{self._path}/{claim.folder}")
        return f"{self._path}/{claim.folder}"

    def _remove(self, name: str) -> None:
        shutil.rmtree(os.path.join(self._host.path(self._path), name), ignore_errors=True)

    def _ended(self, census: Census) -> list[str]:
        matches = map(_POD_FOLDER.fullmatch, list_folder(self._host.path(self._path)))
        return [match[0] for match in matches if match and census.ended(match[1])]

    async def tidy(self, tenants: Tenants) -> None:
        census, now = tenants.cached() if self._host.path(self._path).is_dir() else None, time.monotonic()
        if census is None:
            return
        self._ended_since = {name: self._ended_since.get(name, now) for name in self._ended(census)}
        for name, since in self._ended_since.items():
            if now - since >= self._grace:
                # In a thread, since a container may have filled it with any number of files.
                await asyncio.to_thread(self._remove, name)
                self._ended_since[name] = now  # should it resist, try again after another grace period
                log.debug("removed the cache folder %s", name)
