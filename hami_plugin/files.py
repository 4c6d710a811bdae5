"""Small file operations shared by the state directory, limiters and specs."""

import contextlib
import os
from pathlib import Path

Signature = tuple[int, int, int]  # inode, size, change time in ns


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    """Replace by rename, so that readers and programs that mapped the old file never see a change."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def signature(path: Path) -> Signature | None:
    """Changes when the file is written or replaced; None when it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def list_folder(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []
