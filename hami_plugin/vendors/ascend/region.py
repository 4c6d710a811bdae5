"""The file in which `libvnpu.so` keeps a container's memory. It has no magic number and no version."""

import struct

from hami_plugin.vendors import tenant_files

_NAME = "vnpu_local_shmem"
_SIZE = 6200
_FIRST_SLOT = 1080
_SLOT = struct.Struct("<8x8QI4x")  # two PIDs, the bytes on each of 8 devices, and whether it is active


def used_bytes(folder: str) -> list[int]:
    """Returns the bytes in use, by the device's position in the container. Raises OSError."""
    with tenant_files.open_in(folder, _NAME, [_SIZE]) as file:
        slots = _SLOT.iter_unpack(file.read(_FIRST_SLOT, _SIZE - _FIRST_SLOT))
    active = [amounts for *amounts, is_active in slots if is_active]
    return [sum(amounts[position] for amounts in active) for position in range(8)]
