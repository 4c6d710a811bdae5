"""A preloaded limiter library on the host, and the folders that its containers write to."""

import asyncio
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.files import Signature, list_folder, signature, write_atomically
from hami_plugin.model import Census, Claim
from hami_plugin.vendors.base import Tenants
from hami_plugin.vendors.folders import Place, label_for_containers, make_shared_folder

log = logging.getLogger(__name__)
_POD_FOLDER = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})_.+")
_PRELOAD = "ld.so.preload"


class Installed(NamedTuple):
    """The host paths of one build."""

    folder: str
    library: str
    preload: str


class Limiter:
    """Each build gets a folder named for its content, so no file that a container has mapped ever changes."""

    def __init__(self, home: Place, library: str, mounted_at: str, sources: Sequence[Path]) -> None:
        self._host = home.host
        self._home = home
        self._library = library
        self._sources = sources
        self._preload = f"{mounted_at}/{library}\n".encode()
        self._source: tuple[Path, Signature | None] | None = None
        self._installed: Installed | None = None
        self._error: str | None = None

    def source(self) -> Path | None:
        """A source if there is one, else our newest build, else what upstream's plugin left."""
        homes = [self._host.path(f"{home}/hami-plugin") for home in (self._home.usual, self._home.spare)]
        builds = [home / name for home in homes for name in list_folder(home)]
        return self._newest(self._sources) or self._newest(builds) or self._newest([self._host.path(self._home.usual)])

    def install(self) -> None:
        self._error = None
        try:
            source = self.source()
            if source is None or ((source, signature(source)) == self._source and self.current()):
                return
            content = source.read_bytes()
            folder = f"{self._home.path}/hami-plugin/{hashlib.sha256(self._preload + content).hexdigest()[:16]}"
            installed = Installed(folder, f"{folder}/{self._library}", f"{folder}/{_PRELOAD}")
            for path, data in ((installed.library, content), (installed.preload, self._preload)):
                target = self._host.path(path)
                if target.is_dir():
                    target.rmdir()  # what a runtime makes of a missing mount source
                if not target.is_file() or target.read_bytes() != data:
                    write_atomically(target, data)
                    log.info("installed %s", path)
            for path in installed:
                label_for_containers(self._host, self._host.path(path))
            self._source, self._installed = (source, signature(source)), installed
        except OSError as error:
            self._error = f"it could not be installed ({error}); point --hook-path at a writable folder"

    def _newest(self, folders: Sequence[Path]) -> Path | None:
        files = [folder / name for folder in folders for name in list_folder(folder) if name.startswith(self._library)]
        usable = [file for file in files if file.is_file() and file.stat().st_size]
        return max(usable, key=lambda file: (file.stat().st_mtime_ns, file.name), default=None)

    def current(self) -> Installed | None:
        if self._installed and all(self._host.path(path).is_file() for path in self._installed[1:]):
            return self._installed
        return None

    def why_missing(self) -> str:
        cause = self._error or f"it is not in {self._home.usual}; give the daemon a --limiter-source that holds it"
        return f"the limiter {self._library} is missing: {cause}"

    def require(self) -> Installed:
        if not self.current():
            self.install()
        if installed := self.current():
            return installed
        raise Refusal(f"its share would run without limits, because {self.why_missing()}")


class Caches:
    """One folder per container, named as upstream's monitor expects."""

    def __init__(self, place: Place, grace: float) -> None:
        self._host = place.host
        self._place = place
        self._grace = grace
        self._ended_since: dict[str, float] = {}

    def fresh_folder(self, claim: Claim) -> str:
        path = f"{self._place.path}/{claim.folder}"
        self._remove(path)
        make_shared_folder(self._host, path)
        return path

    def _remove(self, path: str) -> None:
        shutil.rmtree(self._host.path(os.path.dirname(path)) / os.path.basename(path), ignore_errors=True)

    def _ended(self, census: Census) -> list[str]:
        return [
            f"{parent}/{match[0]}"
            for parent in (self._place.usual, self._place.spare)
            for match in map(_POD_FOLDER.fullmatch, list_folder(self._host.path(parent)))
            if match and census.ended(match[1])
        ]

    async def tidy(self, tenants: Tenants) -> None:
        census = tenants.cached()
        if census is None:
            return
        now = clock.now()
        self._ended_since = {name: self._ended_since.get(name, now) for name in self._ended(census)}
        for name, since in self._ended_since.items():
            if now - since >= self._grace:
                # In a thread, since a container may have filled it with any number of files.
                await asyncio.to_thread(self._remove, name)
                self._ended_since[name] = now  # should it resist, try again after another grace period
                log.debug("removed the cache folder %s", name)
