"""A preloaded limiter library on the host."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import Refusal
from hami_plugin.host.files import Signature, list_folder, signature, write_atomically
from hami_plugin.vendors.folders import Place, label_for_containers

log = logging.getLogger(__name__)
_PRELOAD = "ld.so.preload"


class Installed(NamedTuple):
    """The host paths of one build."""

    folder: str
    library: str
    preload: str


class Limiter:
    """Installs each build in a folder named for its content, so no file that a container has mapped ever changes."""

    def __init__(self, home: Place, library: str, mounted_at: str, sources: Sequence[Path], helper: str = "") -> None:
        """`helper` names a program that some builds need beside them."""
        self._helper = helper
        self._host = home.host
        self._home = home
        self._library = library
        self._sources = sources
        self._preload = f"{mounted_at}/{library}\n".encode()
        self._source: tuple[Path, Signature | None, Signature | None] | None = None
        self._installed: Installed | None = None
        self._error: str | None = None

    def source(self) -> Path | None:
        """Returns the library to install: a source's, else our newest build, else what upstream's plugin left."""
        homes = [self._host.path(f"{home}/hami-plugin") for home in (self._home.usual, self._home.spare)]
        builds = [home / name for home in homes for name in list_folder(home)]
        return self._newest(self._sources) or self._newest(builds) or self._newest([self._host.path(self._home.usual)])

    def install(self) -> None:
        """Installs the library if it is new or missing. A failure is kept for `why_missing`."""
        self._error = None
        try:
            source = self.source()
            if source is None or (self._version(source) == self._source and self.current()):
                return
            files = {_PRELOAD: self._preload, self._library: source.read_bytes()}
            if (helper := source.parent / self._helper).is_file():
                files[self._helper] = helper.read_bytes()
            folder = f"{self._home.path}/hami-plugin/{hashlib.sha256(b''.join(files.values())).hexdigest()[:16]}"
            installed = Installed(folder, f"{folder}/{self._library}", f"{folder}/{_PRELOAD}")
            for name, data in files.items():
                target = self._host.path(path := f"{folder}/{name}")
                if target.is_dir():
                    target.rmdir()  # what a runtime makes of a missing mount source
                if not target.is_file() or target.read_bytes() != data:
                    write_atomically(target, data, 0o755 if name == self._helper else 0o644)
                    log.info("installed %s", path)
                label_for_containers(self._host, target)
            label_for_containers(self._host, self._host.path(folder))
            self._source, self._installed = self._version(source), installed
        except OSError as error:
            self._error = f"it could not be installed ({error}); point --hook-path at a writable folder"

    def _version(self, source: Path) -> tuple[Path, Signature | None, Signature | None]:
        return source, signature(source), signature(source.parent / self._helper) if self._helper else None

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
        """Returns the installed build, and installs it if need be. Raises Refusal if there is none."""
        if not self.current():
            self.install()
        if installed := self.current():
            return installed
        raise Refusal(f"its share would run without limits, because {self.why_missing()}")
