"""Checks an AMD container by its device files, and with `amd-smi` if the image has it. No runtime mounts that."""

import re
from collections.abc import Iterator

from hami_plugin.vendors.amd import amd_smi, exposure, masks
from hami_plugin.vendors.canary import AssignedDevice, Canary, CanaryOutput, CheckResult, MemoryApi, SeenDevice

_WEBHOOK = "look for a webhook or a runtime setting that changes the container's devices or variables"


class AmdCanary(Canary):
    """Checks that the container has one GPU's device files, and that its mask and its limiter are in place."""

    program = amd_smi.TOOL.name
    command = " ".join((program, *amd_smi.LIST))
    runtime_remedy = "check that the container runtime passes device files on; under DRA, switch CDI on in it"
    limit_remedy = "set limiters.amd.enabled=true in the chart, and use an image with glibc 2.34 or later"
    program_folders = amd_smi.TOOL.homes
    device_folders = ("/dev/dri",)
    variable_prefixes = ("HSA_", "ROCR_", "HIP_", exposure.AUDIT)
    needs_root = True
    memory_api = MemoryApi(
        library="libamdhip64.so",
        setup=("hipInit 0", "hipSetDevice 0"),
        allocate="hipMalloc &pointer size",
        out_of_memory=2,
        limit_variable=exposure.MEMORY_LIMIT,
    )

    def seen_devices(self, answer: str) -> list[SeenDevice]:
        """Returns the listed GPUs. A partition may show its number as the PCI function of its card."""
        buses = [entry.bus or "an unknown address" for entry in amd_smi.parse_list(answer).values()]
        return [SeenDevice((bus, f"{bus[:-1]}0"), None) for bus in buses]

    def judge(self, assigned: AssignedDevice, output: CanaryOutput) -> Iterator[CheckResult]:
        files = sorted(name for name in output.device_files if re.fullmatch(r"/dev/(kfd|dri/renderD[0-9]+)", name))
        if len(files) != 2 or "/dev/kfd" not in files:
            message = (
                f"the container has {', '.join(files) or 'no device file'}, and needs /dev/kfd and one render node"
            )
            yield CheckResult("device", "failed", message, self.runtime_remedy)
        elif output.answer is None:
            yield CheckResult("device", "ok", "the container has /dev/kfd and the render node of only one GPU")
            remedy = "pass --image amd=IMAGE with an image that has amd-smi"
            yield CheckResult("driver", "skipped", "the image has no amd-smi to ask the driver with", remedy)
            if assigned.memory_mib or assigned.cores:
                yield self.judge_limit(assigned, output, SeenDevice((assigned.id,), None))
        else:
            yield from super().judge(assigned, output)

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        """Checks the variables, since amd-smi reads sysfs and so shows the whole GPU to every container."""
        units = len(masks.decode(output.env.get(exposure.MASK, "")).get(0, ()))
        if assigned.cores and not 0 < units <= max(2, assigned.cores):
            message = f"its share has {assigned.cores} compute units, and its {exposure.MASK} has {units or 'all'}"
            return CheckResult("limit", "failed", message, _WEBHOOK)
        if not assigned.memory_mib:
            return CheckResult("limit", "ok", "ROCm's runtime is told to use only the share's compute units")
        if (limit := output.env.get(exposure.MEMORY_LIMIT, "not set")) != f"{assigned.memory_mib}m":
            message = f"its share is {assigned.memory_mib} MiB, and {exposure.MEMORY_LIMIT} is {limit}"
            return CheckResult("limit", "failed", message, _WEBHOOK)
        if exposure.AUDIT not in output.env:
            message = "its memory is only booked, since the node has no limiter"
            return CheckResult("limit", "skipped", message, self.limit_remedy)
        return CheckResult("limit", "ok", "the container is given its share's limits and the limiter")
