"""Folders on the host that containers mount, on hosts where the usual place cannot be written."""

import os
from pathlib import Path
from typing import NamedTuple

from hami_plugin.errors import Refusal
from hami_plugin.host.system import Host
from hami_plugin.model.problems import Problem

SPARE_ROOT = "/var/lib/hami-plugin/mounts"  # /var is writable even where the rest of the system is an image


def why_unusable(host: Host, path: str, shared: bool) -> str | None:
    """Says why the folder cannot be used, if so. A link in place of a `shared` one could send writes anywhere."""
    if shared and (host.path(os.path.dirname(path)) / os.path.basename(path)).is_symlink():
        return "it is a symbolic link"
    folder = host.path(path)
    nearest = next(ancestor for ancestor in (folder, *folder.parents) if os.path.lexists(ancestor))
    if not nearest.is_dir():
        return "a file is in its way"
    return None if os.access(nearest, os.W_OK) else "it is read-only"


def label_for_containers(host: Host, path: Path) -> None:
    """Gives the path SELinux's container type, since the runtime never relabels a host path."""
    if host.read("/sys/fs/selinux/enforce") == "1":
        os.setxattr(path, "security.selinux", b"system_u:object_r:container_file_t:s0", follow_symlinks=False)


def make_shared_folder(host: Host, path: str) -> None:
    """Makes a folder that is open to all, because containers run as any user."""
    folder = host.path(os.path.dirname(path)) / os.path.basename(path)
    try:
        if folder.is_symlink():
            raise OSError("it is a symbolic link")
        folder.mkdir(parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o777 != 0o777:
            folder.chmod(0o777)
        label_for_containers(host, folder)
    except OSError as error:
        raise Refusal(
            f"the folder {path} cannot be made on the node ({error}); check the disk and --hook-path"
        ) from None


class Place(NamedTuple):
    """A folder where upstream has it, or else under SPARE_ROOT. Containers see it at the same path either way."""

    host: Host
    usual: str
    shared: bool = False

    @property
    def spare(self) -> str:
        return SPARE_ROOT + self.usual

    @property
    def path(self) -> str:
        moved = self._why_not(self.usual) and not self._why_not(self.spare)
        return self.spare if moved else self.usual

    def _why_not(self, path: str) -> str | None:
        return why_unusable(self.host, path, self.shared)

    def problems(self, vendor: str) -> list[Problem]:
        if not (cause := self._why_not(self.usual)):
            return []
        if not (other_cause := self._why_not(self.spare)):
            message = f"{self.usual} cannot be used on the host ({cause}), so containers get {self.spare} instead"
            return [Problem("FolderMoved", message, vendor, self.usual)]
        message = (
            f"shares are refused, because neither {self.usual} ({cause}) nor {self.spare} ({other_cause}) can be used "
            "on the host; make one of them a writable folder, or set --hook-path"
        )
        return [Problem("FolderUnusable", message, vendor, self.usual, blocking=True)]
