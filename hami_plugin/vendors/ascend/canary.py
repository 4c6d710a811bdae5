"""Checks an Ascend container with `npu-smi`, which Huawei's runtime mounts into it."""

from hami_plugin.host.system import pci_address
from hami_plugin.vendors.ascend import npu_smi
from hami_plugin.vendors.canary import AssignedDevice, Canary, CanaryOutput, CheckResult, SeenDevice

_LIBRARIES = ":".join(npu_smi.TOOL.libraries)


class NpuCanary(Canary):
    """Identifies chips by their PCI address, because a container numbers them anew."""

    program = "npu-smi"
    command = f"LD_LIBRARY_PATH={_LIBRARIES}:$LD_LIBRARY_PATH npu-smi info"
    runtime_remedy = "install Ascend Docker Runtime and make it the default, or pass --runtime-class"
    limit_remedy = "the runtime made no vNPU of that size; check that the chip is in container mode (vnpu-mode 0)"
    variable_prefixes = ("ASCEND_", "NPU_")
    needs_root = True  # unless the driver was installed with --install-for-all

    def seen_devices(self, answer: str) -> list[SeenDevice]:
        return [SeenDevice((pci_address(row.bus_id or ""),), row.memory_mib) for row in npu_smi.parse_info(answer)]

    def judge_limit(self, assigned: AssignedDevice, output: CanaryOutput, seen: SeenDevice) -> CheckResult:
        """Checks a soft slice by its limiter, which does not change what npu-smi says."""
        if "NPU_MEM_QUOTA" not in output.env:
            return super().judge_limit(assigned, output, seen)
        if "libvnpu.so" in output.libraries and output.env["NPU_MEM_QUOTA"] == str(assigned.memory_mib):
            return CheckResult(
                "limit", "ok", f"the limiter is loaded with {assigned.memory_mib} MiB; npu-smi cannot show it"
            )
        remedy = "check that the limiter's DaemonSet runs on the node, and that the image has glibc"
        return CheckResult(
            "limit", "failed", f"the limiter is not loaded with a quota of {assigned.memory_mib} MiB", remedy
        )
