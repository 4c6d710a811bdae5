"""Checks a GPU container with `nvidia-smi` and the CUDA driver's library, which NVIDIA's runtime mounts into it."""

from hami_plugin.vendors.canary import AssignedDevice, Canary, CanaryOutput, CheckResult, MemoryApi, SeenDevice
from hami_plugin.vendors.nvidia import nvidia_smi

_FIELDS = ("uuid", "memory.total")
_DIVIDER = "=="


class GpuCanary(Canary):
    """Runs `-L` as well as a query, because only that names MIG instances."""

    program = "nvidia-smi"
    command = f"nvidia-smi -L && echo {_DIVIDER} && nvidia-smi --query-gpu={','.join(_FIELDS)} --format=csv,noheader"
    runtime_remedy = (
        "install NVIDIA's container toolkit and make its runtime the default, or pass --runtime-class; "
        "with CDI or DRA, switch CDI on in the container runtime"
    )
    limit_remedy = (
        "the limiter is missing or does not load: check that its DaemonSet runs on the node, that it is recent enough "
        "for the driver, and that the image has glibc"
    )
    variable_prefixes = ("NVIDIA_", "CUDA_")
    memory_api = MemoryApi(
        library="libcuda.so.1",
        setup=("cuInit 0", "cuDevicePrimaryCtxRetain &context 0", "cuCtxSetCurrent context"),
        allocate="cuMemAlloc_v2 &pointer size",
        out_of_memory=2,
        limit_variable="CUDA_DEVICE_MEMORY_LIMIT_0",
    )

    def seen_devices(self, answer: str) -> list[SeenDevice]:
        listing, _, table = answer.partition(f"\n{_DIVIDER}\n")
        cards = nvidia_smi.parse_list(listing)
        rows = nvidia_smi.parse_table(table, _FIELDS).rows
        memory = {row["uuid"]: nvidia_smi.amount(row["memory.total"]) for row in rows}
        instances = [SeenDevice((instance.uuid, card.uuid), None) for card in cards for instance in card.mig_devices]
        return instances + [SeenDevice((card.uuid,), memory.get(card.uuid)) for card in cards if not card.mig_devices]

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        if len(seen.names) > 1:
            return CheckResult("limit", "ok", "it has one MIG instance, which the card itself limits")
        return super().judge_limit(assigned, output, seen)
