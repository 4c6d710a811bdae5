"""Small file operations shared by the state directory, limiters and specs."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator
from pathlib import Path

Signature = tuple[int, int, int]  # inode, size, change time in ns


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replaces a file by rename, so that readers and programs that mapped the old file never see a change."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def signature(path: Path | str) -> Signature | None:
    """Returns a value that changes when the file is written or replaced, or None if the file is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def list_folder(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


@contextlib.asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[None]:
    """Locks a folder against other tasks, and against the other daemon during an upgrade."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield
    finally:
        os.close(descriptor)
