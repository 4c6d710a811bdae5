"""Compares the scheduler's chip table with the chips, and writes the entry that would describe them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hami_plugin.model.devices import Slice
from hami_plugin.model.pods import Json
from hami_plugin.vendors.ascend.chips import Chip, Templates
from hami_plugin.vendors.ascend.config import ChipSpec, usual_spec

_TOLERANCE = 0.05  # chips of one model differ by a few hundred MiB


def smallest_memory(chips: Sequence[Chip], name: str) -> int | None:
    return min((chip.memory_mib for chip in chips if chip.name == name and chip.memory_mib), default=None)


def disagrees(spec: ChipSpec, memory_mib: int) -> bool:
    return abs(spec.memory_mib - memory_mib) > _TOLERANCE * memory_mib


def measured_spec(name: str, memory_mib: int, templates: Templates, configured: ChipSpec | None) -> ChipSpec:
    """Builds a chip's entry from what the driver reports.

    Of several templates of one size the plainest is taken, since a scheduler picks by memory alone.
    """
    plainest_last = sorted(templates, key=lambda template: (-len(template), template))
    by_size = {templates[template][1] * 1024: template for template in plainest_last}
    slices = tuple(sorted(Slice(size, template) for size, template in by_size.items() if 0 < size < memory_mib))
    word = "Ascend" + re.sub(r"[^A-Za-z0-9]", "", name.removeprefix("Ascend"))[:30]
    return replace(configured or usual_spec(name, word, memory_mib, 0), memory_mib=memory_mib, templates=slices)


def entry(spec: ChipSpec, templates: Templates) -> Json:
    """Returns the chip's entry as it is written under `vnpus.configs`."""
    return {
        "chipName": spec.name,
        "commonWord": spec.word,
        "resourceName": spec.resource,
        "resourceMemoryName": spec.memory_resource,
        "memoryAllocatable": spec.memory_mib,
        "memoryCapacity": spec.memory_mib,
        **({"aiCore": spec.ai_cores} if spec.ai_cores else {}),
        "templates": [
            {"name": name, "memory": memory, "aiCore": templates[name][0], "aiCPU": templates[name][2]}
            for memory, name in spec.templates
        ],
    }
