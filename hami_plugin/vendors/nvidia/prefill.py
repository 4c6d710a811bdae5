"""Fills a container's region with its limits beforehand, so that they hold for a process without our variables.

After an SSH login or `sudo` the library is still preloaded, and opens DEFAULT_PATH. It obeys a region that is already
filled. An empty file would not do, because the first process would fill it from its own environment.
"""

import contextlib
import functools
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin.host.files import Signature, signature
from hami_plugin.vendors.nvidia.region import LAYOUTS, MAGIC, MOST_DEVICES

DEFAULT_PATH = "/tmp/cudevshr.cache"
_OPEN_SEMAPHORE = struct.pack("<Qi", 1, 128)  # glibc's, with the value 1 and shared between processes
_LIMITS = struct.Struct(f"<{MOST_DEVICES}Q")


class Build(NamedTuple):
    """What a filled region needs for one build of the library."""

    size: int
    minor_version: int | None
    semaphores: tuple[int, ...]  # offsets


def build_of(library: Path) -> Build | None:
    """Tells a library's build from its machine code, or returns None for one that is not known."""
    return _build_of(library, signature(library))


@functools.lru_cache(8)
def _build_of(library: Path, version: Signature | None) -> Build | None:
    code = library.read_bytes() if version else b""
    builds = (
        Build(1197897, None, (16,)),
        Build(2008953, 2 if b"sem_postinit" in code else 1, (24, 2008920)),
        Build(2008985, 1, (24, 56)),
    )
    found = [build for build in builds if _passes_as_length(code, build.size - 1)]
    return found[0] if len(found) == 1 else None


def _passes_as_length(code: bytes, size: int) -> bool:
    """Whether the code loads `size` as a call's second argument, as it does to map its region, on amd64 or arm64."""
    arm64 = (0xD2800001 | (size & 0xFFFF) << 5, 0xF2A00001 | (size >> 16) << 5)
    return struct.pack("<BI", 0xBE, size) in code or all(struct.pack("<I", word) in code for word in arm64)


def is_filled(path: Path, build: Build) -> bool:
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size == build.size and file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def fill(path: Path, build: Build, memory_bytes: Sequence[int], percents: Sequence[int], priority: int) -> None:
    """Writes a new region, which every user may open. Raises OSError."""
    layout = LAYOUTS[build.size]
    pieces = {
        0: MAGIC + (struct.pack("<2I", 1, build.minor_version) if build.minor_version else b""),
        **dict.fromkeys(build.semaphores, _OPEN_SEMAPHORE),
        layout.slots - 2 * _LIMITS.size: _LIMITS.pack(*_padded(memory_bytes, 0)),
        layout.slots - _LIMITS.size: _LIMITS.pack(*_padded(percents, 100)),
        layout.tail: struct.pack("<4i", 0, 1, 2, priority),  # no process, throttling on, and kernels allowed
    }
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        os.fchmod(file.fileno(), 0o666)
        file.truncate(build.size)
        for offset, data in pieces.items():
            os.pwrite(file.fileno(), data, offset)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        path.rmdir()  # what a runtime makes of a missing mount source
    draft.replace(path)


def _padded(values: Sequence[int], rest: int) -> list[int]:
    return [*values, *[rest] * (MOST_DEVICES - len(values))]
