"""The flags and variables of upstream's NVIDIA plugins, under their own names."""

from collections.abc import Callable
from typing import Any, TypeVar

from hami_plugin.config.flags import Option, boolean, listed, number, one_of, text, whole
from hami_plugin.config.options import host_path
from hami_plugin.vendors.names import resource_name
from hami_plugin.vendors.nvidia.driver import AUTO

T = TypeVar("T")


def _upstream(
    name: str, read: Callable[[Any], T], default: T, help: str, *variables: str, placeholder: str = ""
) -> Option[T]:
    own = name.upper().replace("-", "_")
    return Option(
        name, read, default, help, (own, *variables), repeatable=isinstance(default, tuple), placeholder=placeholder
    )


def _root_or_auto(value: object) -> str:
    return AUTO if text(value).lower() == AUTO else host_path(value)


SPLIT_COUNT = _upstream(
    "device-split-count",
    whole(1, 1000),
    10,
    "how many containers can share one GPU; under --scheduler none, the default is 1",
)
MEMORY_SCALING = _upstream(
    "device-memory-scaling",
    number(0.01, 1000),
    1.0,
    "the factor on each GPU's memory that the scheduler may give out; above 1 it oversubscribes",
)
CORE_SCALING = _upstream(
    "device-cores-scaling",
    number(0.01, 1000),
    1.0,
    "the factor on each GPU's cores that the scheduler may give out; above 1 it oversubscribes",
)
DISABLE_CORE_LIMIT = _upstream(
    "disable-core-limit", boolean, False, "limit only the memory of containers that share a GPU, and not their cores"
)
MEMORY_FACTOR = _upstream(
    "gpu-memory-factor", whole(1, 65536), 1, "how many MiB one unit of volcano.sh/vgpu-memory stands for"
)
RESOURCE_NAME = _upstream(
    "resource-name", resource_name, "", "the name of the resource by which pods ask for a GPU, such as nvidia.com/gpu"
)
MIG_STRATEGY = _upstream(
    "mig-strategy",
    one_of("none", "single", "mixed"),
    "none",
    "how existing MIG instances are offered: not at all (none), as GPUs (single), or as one resource "
    "for each profile (mixed)",
)
LIST_STRATEGY: Option[tuple[str, ...]] = _upstream(
    "device-list-strategy",
    listed(one_of(AUTO, "envvar", "volume-mounts", "cdi-annotations", "cdi-cri")),
    (AUTO,),
    "how the container runtime is told a container's GPUs: envvar, volume-mounts, cdi-annotations or cdi-cri; "
    "auto uses CDI where the GPU Operator does, and envvar elsewhere; can be repeated",
)
ID_STRATEGY = _upstream(
    "device-id-strategy",
    one_of("uuid", "index"),
    "uuid",
    "whether GPUs are named to the container runtime by UUID or by index",
)
PASS_DEVICE_SPECS: Option[bool | None] = _upstream(
    "pass-device-specs",
    boolean,
    None,
    "declare a GPU's device files to the container runtime; by default, those that exist are declared",
)
DRIVER_ROOT = _upstream(
    "nvidia-driver-root",
    _root_or_auto,
    AUTO,
    "the root of NVIDIA's driver on the host, or a folder that holds its bin and lib64",
    placeholder="DIR|auto",
)
DEV_ROOT = Option(
    "dev-root",
    host_path,
    "",
    "the root under which the host has NVIDIA's device files, if it is not the driver's root",
    ("NVIDIA_DEV_ROOT",),
    ("--nvidia-dev-root",),
    placeholder="DIR",
)
CDI_HOOK_PATH = _upstream(
    "nvidia-cdi-hook-path",
    host_path,
    "",
    "the program that CDI specs name as their hook; by default, the nvidia-ctk that is found on the host",
    "NVIDIA_CTK_PATH",
)
CDI_ANNOTATION_PREFIX = _upstream(
    "cdi-annotation-prefix",
    text,
    "cdi.k8s.io/",
    "the prefix of the annotations that the strategy cdi-annotations writes",
)
FEATURES = {
    name: _upstream(f"{name}-enabled", boolean, False, f"give every GPU container access to {title}")
    for name, title in (("gdrcopy", "GDRCopy"), ("gds", "GPUDirect Storage"), ("mofed", "MOFED"))
}
IMEX_CHANNELS: Option[tuple[int, ...]] = _upstream(
    "imex-channel-ids", listed(whole()), (), "the IMEX channels that every GPU container gets, separated by commas"
)
IMEX_REQUIRED = _upstream(
    "imex-required", boolean, False, "refuse containers while one of --imex-channel-ids is missing on the node"
)
ALLOW_OPT_OUT = Option(
    "allow-limiter-opt-out",
    boolean,
    False,
    "let a container switch off its limits with CUDA_DISABLE_CONTROL, even on a shared GPU",
)
REPORT_CAPACITY = _upstream(
    "report-node-capacity", boolean, False, "under HAMi, show GPU memory and cores in the node's status"
)
OPENCOST_LABELS = Option(
    "opencost-labels",
    boolean,
    False,
    "set the node labels nvidia.com/gpu.count and nvidia.com/gpu.replicas, which OpenCost needs, "
    "unless another program does",
)
TASK_PRIORITIES = Option(
    "task-priorities", boolean, False, "honour nvidia.com/priority, and lend idle cores to a container that runs alone"
)
DEFAULT_CONFIG = _upstream(
    "default-config",
    text,
    "",
    "the key to use from the ConfigMap of NVIDIA's plugin, on a node without the label nvidia.com/device-plugin.config",
    placeholder="KEY",
)
FALLBACK_STRATEGIES: Option[tuple[str, ...]] = _upstream(
    "fallback-strategies",
    listed(one_of("named", "single", "empty")),
    ("named", "single"),
    "how to choose that key when neither the label nor --default-config names one: named takes the key `default`, "
    "single takes the only key, and empty takes none",
    placeholder="STRATEGY,...",
)
IGNORED_XIDS = Option(
    "ignored-xids",
    text,
    "",
    "more XIDs that do not make a GPU unhealthy, separated by commas, or all",
    ("DP_DISABLE_HEALTHCHECKS",),
)
FATAL_XIDS = Option(
    "fatal-xids",
    text,
    "",
    "XIDs that make a GPU unhealthy although they would be ignored, separated by commas, or all",
    ("DP_ENABLE_HEALTHCHECKS",),
)

_IGNORED = "has no effect; it is accepted so that the arguments of NVIDIA's and HAMi's plugins keep working"
# Accepted so that upstream's arguments work as they are. Each gives the value we behave as, and why no other.
NOT_HONOURED: dict[Option[str], str] = {
    _upstream(
        "fail-on-init-error", text, "false", _IGNORED, placeholder="true|false"
    ): "the daemon always stays up and tries a failing driver again",
    _upstream("device-discovery-strategy", text, "auto", _IGNORED): "GPUs are always found through nvidia-smi",
    _upstream("driver-root-ctr-path", text, "", _IGNORED, "CONTAINER_DRIVER_ROOT"): "use --host-root instead",
    _upstream(
        "kubelet-socket", text, "/var/lib/kubelet/device-plugins/kubelet.sock", _IGNORED
    ): "use --kubelet-dir instead",
    _upstream(
        "enable-topology-score", text, "true", _IGNORED, placeholder="true|false"
    ): "link scores are always published",
    Option("v", text, "0", _IGNORED, spellings=("-v",), placeholder="LEVEL"): "use --log-level instead",
}

ALL: tuple[Option[Any], ...] = (
    *(SPLIT_COUNT, MEMORY_SCALING, CORE_SCALING, DISABLE_CORE_LIMIT, MEMORY_FACTOR, RESOURCE_NAME, MIG_STRATEGY),
    *(LIST_STRATEGY, ID_STRATEGY, PASS_DEVICE_SPECS, DRIVER_ROOT, DEV_ROOT, CDI_HOOK_PATH, CDI_ANNOTATION_PREFIX),
    *(IMEX_CHANNELS, IMEX_REQUIRED, ALLOW_OPT_OUT, TASK_PRIORITIES, REPORT_CAPACITY, IGNORED_XIDS, FATAL_XIDS),
    *(OPENCOST_LABELS, DEFAULT_CONFIG, FALLBACK_STRATEGIES),
    *FEATURES.values(),
    *NOT_HONOURED,
)
