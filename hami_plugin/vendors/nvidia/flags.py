"""The flags and variables of upstream's NVIDIA plugins, under their own names."""

from collections.abc import Callable
from typing import Any, TypeVar

from hami_plugin.config.flags import Option, boolean, listed, number, one_of, text, whole
from hami_plugin.config.options import host_path
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.nvidia.driver import AUTO

T = TypeVar("T")


def _upstream(name: str, read: Callable[[Any], T], default: T, help: str, *variables: str) -> Option[T]:
    own = name.upper().replace("-", "_")
    return Option(name, read, default, help, (own, *variables), repeatable=isinstance(default, tuple))


def _root_or_auto(value: object) -> str:
    return AUTO if text(value).lower() == AUTO else host_path(value)


SPLIT_COUNT = _upstream("device-split-count", whole(1, 1000), 10, "shares of each GPU")
MEMORY_SCALING = _upstream("device-memory-scaling", number(0.01, 1000), 1.0, "factor on the memory offered")
CORE_SCALING = _upstream("device-cores-scaling", number(0.01, 1000), 1.0, "factor on the cores offered")
DISABLE_CORE_LIMIT = _upstream("disable-core-limit", boolean, False, "never throttle cores")
MEMORY_FACTOR = _upstream("gpu-memory-factor", whole(1, 65536), 1, "MiB in one unit of Volcano's vgpu-memory")
RESOURCE_NAME = _upstream("resource-name", resource_name, "", "the GPU resource, unless the config names one")
MIG_STRATEGY = _upstream(
    "mig-strategy", one_of("none", "single", "mixed"), "none", "how existing MIG instances are offered"
)
LIST_STRATEGY: Option[tuple[str, ...]] = _upstream(
    "device-list-strategy",
    listed(one_of(AUTO, "envvar", "volume-mounts", "cdi-annotations", "cdi-cri")),
    (AUTO,),
    "how the runtime learns of a container's GPUs; auto: CDI where the GPU Operator uses it, else envvar; repeatable",
)
ID_STRATEGY = _upstream("device-id-strategy", one_of("uuid", "index"), "uuid", "how GPUs are named to the runtime")
PASS_DEVICE_SPECS: Option[bool | None] = _upstream(
    "pass-device-specs", boolean, None, "also declare the device files to the runtime; unset: those that exist"
)
DRIVER_ROOT = _upstream("nvidia-driver-root", _root_or_auto, AUTO, "the driver's root or folder on the host")
DEV_ROOT = Option(
    "dev-root", host_path, "", "the root of its device files, if another", ("NVIDIA_DEV_ROOT",), ("--nvidia-dev-root",)
)
CDI_HOOK_PATH = _upstream(
    "nvidia-cdi-hook-path",
    host_path,
    "",
    "the hook in CDI specs; unset: the nvidia-ctk that is found",
    "NVIDIA_CTK_PATH",
)
CDI_ANNOTATION_PREFIX = _upstream("cdi-annotation-prefix", text, "cdi.k8s.io/", "prefix of CDI annotations")
FEATURES = {
    name: _upstream(f"{name}-enabled", boolean, False, f"give containers {title}")
    for name, title in (("gdrcopy", "GDRCopy"), ("gds", "GPUDirect Storage"), ("mofed", "MOFED"))
}
IMEX_CHANNELS: Option[tuple[int, ...]] = _upstream(
    "imex-channel-ids", listed(whole()), (), "IMEX channels to give containers"
)
IMEX_REQUIRED = _upstream("imex-required", boolean, False, "refuse containers while a channel is missing")
ALLOW_OPT_OUT = Option(
    "allow-limiter-opt-out", boolean, False, "let CUDA_DISABLE_CONTROL drop the limiter on a shared card too"
)
REPORT_CAPACITY = _upstream(
    "report-node-capacity", boolean, False, "under HAMi, show GPU memory and cores in the node's status"
)
OPENCOST_LABELS = Option(
    "opencost-labels", boolean, False, "set nvidia.com/gpu.count and gpu.replicas where no other program does"
)
TASK_PRIORITIES = Option(
    "task-priorities", boolean, False, "honour nvidia.com/priority, and lend idle cores to a container that runs alone"
)
IGNORED_XIDS = Option("ignored-xids", text, "", "further XIDs to ignore, or all", ("DP_DISABLE_HEALTHCHECKS",))
FATAL_XIDS = Option(
    "fatal-xids", text, "", "XIDs that are fatal although listed as ignored, or all", ("DP_ENABLE_HEALTHCHECKS",)
)

_IGNORED = "accepted for upstream's sake, without effect"
# Accepted so that upstream's arguments work as they are. Each gives the value we behave as, and why no other.
NOT_HONOURED: dict[Option[str], str] = {
    _upstream("fail-on-init-error", text, "false", _IGNORED): "the daemon stays up and retries a failing driver",
    _upstream("device-discovery-strategy", text, "auto", _IGNORED): "GPUs are always found through nvidia-smi",
    _upstream("driver-root-ctr-path", text, "", _IGNORED, "CONTAINER_DRIVER_ROOT"): "use --host-root",
    _upstream("kubelet-socket", text, "/var/lib/kubelet/device-plugins/kubelet.sock", _IGNORED): "use --kubelet-dir",
    _upstream("enable-topology-score", text, "true", _IGNORED): "link scores are always published",
    Option("v", text, "0", _IGNORED, spellings=("-v",)): "use --log-level",
}

ALL: tuple[Option[Any], ...] = (
    *(SPLIT_COUNT, MEMORY_SCALING, CORE_SCALING, DISABLE_CORE_LIMIT, MEMORY_FACTOR, RESOURCE_NAME, MIG_STRATEGY),
    *(LIST_STRATEGY, ID_STRATEGY, PASS_DEVICE_SPECS, DRIVER_ROOT, DEV_ROOT, CDI_HOOK_PATH, CDI_ANNOTATION_PREFIX),
    *(IMEX_CHANNELS, IMEX_REQUIRED, ALLOW_OPT_OUT, TASK_PRIORITIES, REPORT_CAPACITY, IGNORED_XIDS, FATAL_XIDS),
    OPENCOST_LABELS,
    *FEATURES.values(),
    *NOT_HONOURED,
)
