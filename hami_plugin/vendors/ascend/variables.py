"""The environment variables that carry a share of a chip: which values are safe, and what a container was given."""

from collections.abc import Iterator, Sequence

from hami_plugin.errors import Refusal
from hami_plugin.model.allocation import ContainerEdits, ProtectedVariable, Share
from hami_plugin.model.devices import Device
from hami_plugin.text import integer
from hami_plugin.vendors.ascend.config import ChipSpec

VISIBLE_DEVICES = "ASCEND_VISIBLE_DEVICES"
TEMPLATE = "ASCEND_VNPU_SPECS"
_QUOTA = "NPU_MEM_QUOTA"
_LIMITER_SETTINGS = (_QUOTA, "NPU_PRIORITY", "NPU_GLOBAL_SHM_PATH", "NPU_LOCAL_SHM_PATH")
_LIMITER_TUNING = ("NPU_TOKEN_SCALE", "NPU_AVG_ALPHA", "NPU_FIXED_SHARE_RATIO")


def physical_ids(chips: Sequence[Device]) -> str:
    return ",".join(str(chip.minor) for chip in chips)


def protected(edits: ContainerEdits, skipped_by_webhook: bool) -> Iterator[ProtectedVariable]:
    """Lists the variables that Huawei's runtime and the limiter obey.

    The runtime takes the first of several templates and not the last, so CDI cannot force that one.
    """
    visible = edits.env[VISIBLE_DEVICES]
    own = {"", "void", *visible.split(",")}
    hiding_value = "" if skipped_by_webhook else None
    yield ProtectedVariable(VISIBLE_DEVICES, visible, lambda value: own.issuperset(value.split(",")), hiding_value)
    yield ProtectedVariable(TEMPLATE, None, lambda value: not value and TEMPLATE not in edits.env)
    yield ProtectedVariable("ASCEND_RUNTIME_OPTIONS", None, lambda value: value in ("", "NODRV"))
    if _QUOTA in edits.env:
        yield from (ProtectedVariable(name, edits.env.get(name)) for name in (*_LIMITER_SETTINGS, *_LIMITER_TUNING))


def share_in(chip: Device, spec: ChipSpec | None, edits: ContainerEdits) -> Share:
    """Reads a share's size back from the edits. A template that is no longer known counts as the whole chip."""
    if quota := integer(edits.env.get(_QUOTA)):
        cores = integer(edits.env.get("NPU_PRIORITY")) or 0
        return Share(chip.id, quota, cores, details={"soft": True, "template": None})
    template = edits.env.get(TEMPLATE)
    sizes = {name: memory for memory, name in spec.templates} if spec else {}
    memory = sizes.get(template or "", chip.offered_memory_mib)
    return Share(chip.id, memory, 0 if template else 100, details={"soft": False, "template": template})


def check_replay(edits: ContainerEdits, chips: Sequence[Device]) -> None:
    """Raises Refusal if the edits name other physical ids than their chips have now."""
    visible = edits.env.get(VISIBLE_DEVICES, "")
    if visible and set(visible.split(",")) != set(physical_ids(chips).split(",")):
        raise Refusal(f"it was given {VISIBLE_DEVICES}={visible}, and its chips are now {physical_ids(chips)}")
