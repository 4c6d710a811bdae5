"""Opens files in a folder that a container can write, and can change between any two of our calls."""

import contextlib
import itertools
import os
import stat
from collections.abc import Collection, Iterator
from typing import NamedTuple

_MOST_ENTRIES = 64  # a limiter makes two


class TenantFile(NamedTuple):
    """An open file of a tenant's. It is never mapped, since truncating a mapped file kills the reader."""

    descriptor: int
    size: int

    def read(self, offset: int, count: int) -> bytes:
        """Reads exactly `count` bytes. Raises OSError if the file was truncated."""
        if len(data := os.pread(self.descriptor, count, offset)) < count:
            raise OSError("the file was cut short")
        return data

    def write(self, offset: int, data: bytes) -> None:
        if os.fstat(self.descriptor).st_size == self.size:  # or the write would extend it
            os.pwrite(self.descriptor, data, offset)


def _open_regular(folder: int, name: str, sizes: Collection[int], mode: int) -> TenantFile | None:
    """Opens a regular file of a known size. O_PATH opens no FIFO, device or link, and O_NONBLOCK awaits no lease."""
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode) or status.st_size not in sizes:
            return None
        return TenantFile(os.open(f"/proc/self/fd/{handle}", mode | os.O_NONBLOCK), status.st_size)
    finally:
        os.close(handle)


def _find(path: str, ending: str, sizes: Collection[int], mode: int) -> TenantFile | None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in itertools.islice(entries, _MOST_ENTRIES))
        if not (names := [name for name in names if name.endswith(ending)]):
            raise FileNotFoundError(f"{path} has no {ending}")
        return next(filter(None, (_open_regular(folder, name, sizes, mode) for name in names)), None)
    finally:
        os.close(folder)


@contextlib.contextmanager
def open_in(folder: str, ending: str, sizes: Collection[int], mode: int = os.O_RDONLY) -> Iterator[TenantFile]:
    """Opens the folder's regular file of this name and one of these sizes.

    Raises FileNotFoundError only if nothing has the name, which shows that no limiter has started. Raises OSError.
    """
    if (file := _find(folder, ending, sizes, mode)) is None:
        raise OSError(f"the {ending} in {folder} has an unknown layout")
    try:
        yield file
    finally:
        os.close(file.descriptor)
