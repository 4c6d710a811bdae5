"""The protocols of Volcano's deviceshare plugin: vGPU, and its Ascend mode."""

from dataclasses import replace

from hami_plugin.config.flags import Flags
from hami_plugin.model import topology
from hami_plugin.model.devices import LimiterLayout, Resource, SchedulerCapabilities
from hami_plugin.schedulers import hami, registers
from hami_plugin.schedulers.api import Scheduler, SchedulerKeys
from hami_plugin.schedulers.placing import Placing
from hami_plugin.schedulers.registers import Registered

NUMBER = "volcano.sh/vgpu-number"
MEMORY = "volcano.sh/vgpu-memory"
CORES = "volcano.sh/vgpu-cores"


def _full_if_faulty(entry: Registered) -> Registered:
    """Volcano never reads the health field, but it skips a device that has no share left."""
    return entry if entry.healthy else replace(entry, count=0)


def _vgpu_register(resource: Resource) -> str:
    """Volcano takes cards by position, so well-linked ones are put side by side."""
    by_minor = sorted(resource.devices, key=lambda device: (device.minor or 0, device.index))
    return registers.encode_volcano(
        replace(
            _full_if_faulty(hami.registered(device, f"NVIDIA-{device.model}")),
            memory=device.offered_memory_mib // resource.memory_unit_mib,
            mode="hami-core",
        )
        for device in topology.neighbourly_order(by_minor)
    )


_VGPU = SchedulerKeys(
    capabilities=SchedulerCapabilities(
        scheduled=True,
        has_device_config=True,
        defaults={
            "resourceCountName": NUMBER,
            "resourceMemoryName": MEMORY,
            "resourceCoreName": CORES,
            "gdrcopy-enabled": True,
            "gds-enabled": True,
            "mofed-enabled": True,
        },
        tallied=True,
        shared_cache="/tmp/vgpu",
        limiter=LimiterLayout(
            below_hook_path="",
            caches="vgpu/containers",
            earlier_caches=("/tmp/vgpu/containers",),
            mounted_at="/usr/local/vgpu",
            oversubscribes_by_cores=True,
            sets_log_level=False,
            mounts_licence=False,
            opts_out_by_any_value=True,
        ),
    ),
    domain="volcano.sh",
    register="volcano.sh/node-vgpu-register",
    encode=_vgpu_register,
    decode=registers.decode_volcano,
    handshake="volcano.sh/node-vgpu-handshake",
    allocated="volcano.sh/vgpu-ids-new",
    to_allocate="volcano.sh/devices-to-allocate",
    lock="hamivgpu",
    placing=Placing(
        ids="volcano.sh/vgpu-use-gpuuuid",
        not_ids="volcano.sh/vgpu-nouse-gpuuuid",
        types=hami.GPU_PLACING.types,
        not_types=hami.GPU_PLACING.not_types,
        mode="volcano.sh/vgpu-mode",
    ),
    word="NVIDIA",
    on_success={"volcano.sh/vgpu-time": str(2**64 - 1)},
)
_ASCEND = replace(
    hami.ASCEND,
    encode=lambda resource: registers.encode_json(map(_full_if_faulty, hami.ascend_entries(resource))),
    handshake=None,
)


def scheduler(flags: Flags) -> Scheduler:
    hint = (
        "It did not pass through Volcano's deviceshare plugin: set schedulerName: volcano, remove spec.nodeName, and "
        "check that deviceshare.VGPUEnable or AscendHAMiVNPUEnable is on. (Without deviceshare, use --scheduler none.)"
    )
    return Scheduler(
        "volcano", {"ascend": _ASCEND, "nvidia": _VGPU}, anonymous_lock=True, bypass_hint=hint, scheduler_name="volcano"
    )
