"""The options that belong to no vendor and no scheduler."""

import re
from pathlib import Path

from hami_plugin.config.flags import Option, boolean, listed, matching, number, one_of, text, whole


def folder(value: object) -> Path:
    return Path(text(value)).absolute()


def host_path(value: object) -> str:
    if not re.fullmatch(r"/[^\s:]*", text(value)):
        raise ValueError("an absolute path without spaces or colons")
    return str(Path(text(value)))


def _hook(value: object) -> tuple[str, str]:
    vendor, _, path = text(value).rpartition("=")
    return vendor, host_path(path)


def _address(value: object) -> str:
    match = re.fullmatch(r"off|.*:([0-9]{1,5})", text(value))
    if not match or int(match[1] or 0) > 65535:
        raise ValueError("HOST:PORT, :PORT or off")
    return text(value)


def _condition(given: object) -> str:
    """Accepts the type of a node condition, but none that the kubelet or this daemon already writes."""
    value = text(given)
    is_taken = value in ("Ready", "NetworkUnavailable", "AcceleratorsHealthy") or value.endswith("Pressure")
    if value and (is_taken or not (value.isascii() and value.isalnum())):
        raise ValueError("a condition that only asks for a new node, such as AcceleratedHardwareReady")
    return value


def _socket_path(value: object) -> str:
    path = Path(text(value))
    if len(bytes(path)) > 107 or (path.exists() and not path.is_socket()):
        raise ValueError("a path of at most 107 bytes that no other kind of file has")
    return str(path)


_node_name = matching("[A-Za-z0-9][A-Za-z0-9._-]{0,252}", "a node's name")

NODE_NAME = Option(
    "node-name", _node_name, "", "the name of this node in the cluster", ("NODE_NAME",), ("--node_name",)
)
KUBECONFIG = Option(
    "kubeconfig",
    text,
    "",
    "the kubeconfig file to use; inside a pod, the service account is used instead",
    ("KUBECONFIG",),
    placeholder="FILE",
)
VENDORS: Option[tuple[str, ...]] = Option(
    "vendors",
    listed(text),
    (),
    "the vendors to serve, separated by commas; by default, every vendor whose devices are found",
    repeatable=True,
    placeholder="VENDOR,...",
)
CONFIG_FILE: Option[tuple[Path, ...]] = Option(
    "config-file",
    listed(folder),
    (),
    "the scheduler's device-config.yaml, or a folder that may hold it; can be repeated",
    ("CONFIG_FILE",),
    ("--config_file",),
    repeatable=True,
)
NODE_CONFIG_FILE: Option[tuple[Path, ...]] = Option(
    "node-config-file",
    listed(folder),
    (),
    "a file with settings for single nodes, or a folder that may hold one; can be repeated",
    spellings=("--node_config_file",),
    repeatable=True,
)
KUBELET_DIR = Option("kubelet-dir", folder, Path("/var/lib/kubelet"), "the kubelet's root folder")
HOST_ROOT = Option(
    "host-root",
    folder,
    Path("/"),
    "where the host's root file system is mounted; the vendors' tools are run there",
    placeholder="DIR",
)
STATE_DIR = Option(
    "state-dir", folder, Path("/var/lib/hami-plugin"), "the folder in which the daemon keeps its state across restarts"
)
HOOK_PATH: Option[tuple[tuple[str, str], ...]] = Option(
    "hook-path",
    listed(_hook),
    (),
    "the folder on the host for limiter libraries and their caches; can be repeated, once for each vendor",
    repeatable=True,
    placeholder="[VENDOR=]DIR",
)
UPSTREAM_HOOK_PATH = Option(
    "upstream-hook-path",
    host_path,
    "",
    "the folder for limiters in the form that HAMi's own plugins take it; --hook-path takes precedence",
    ("HOOK_PATH",),
    placeholder="DIR",
)
LIMITER_SOURCE: Option[tuple[Path, ...]] = Option(
    "limiter-source",
    listed(folder),
    (),
    "a folder that holds a limiter library, which is copied to the host; can be repeated",
    repeatable=True,
    placeholder="DIR",
)
POLL_INTERVAL = Option(
    "poll-interval",
    number(0.05, 3600),
    10.0,
    "the time between two checks of the devices' health and use",
    placeholder="SECONDS",
)
COMMAND_TIMEOUT = Option(
    "command-timeout",
    number(0.1, 600),
    30.0,
    "how long a vendor's tool may run before it is killed",
    placeholder="SECONDS",
)
ALLOCATE_TIMEOUT = Option(
    "allocate-timeout",
    number(0.5, 300),
    15.0,
    "how long the daemon may take to serve a container before it refuses it",
    placeholder="SECONDS",
)
SHARE_POLICY = Option(
    "share-policy",
    one_of("pack", "spread"),
    "pack",
    "when no scheduler picks the device, whether to fill one device first or to spread shares over all",
)
PARTITION_CLEANUP = Option(
    "partition-cleanup",
    one_of("owned", "all", "off"),
    "owned",
    "which unused partitions to destroy: those that this daemon made (owned), also idle vNPUs of unknown origin "
    "(all), or none (off)",
)
CLEANUP_GRACE = Option(
    "cleanup-grace",
    number(0, 86400),
    120.0,
    "how long an unused partition or cache stays before it is removed",
    placeholder="SECONDS",
)
REPAIR = Option(
    "repair",
    one_of("report", "evict", "reset"),
    "report",
    "what to do about a faulty device: report it, evict its pods too, or then reset it as well",
)
REPAIR_LIMIT = Option("repair-limit", whole(1, 100), 3, "how many nodes of the cluster may be under repair at once")
REPAIR_NAMESPACE = Option(
    "repair-namespace",
    matching("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name"),
    "kube-system",
    "the namespace of the Leases that enforce --repair-limit",
)
ALLOW_WIDENING = Option(
    "allow-widening",
    boolean,
    False,
    "on a first install, serve the devices even if that offers more than the previous plugin did",
)
REQUIRE_CONFIG: Option[tuple[str, ...]] = Option(
    "require-config",
    listed(one_of("device", "node")),
    (),
    "on a first install, offer nothing while the folders given to --config-file (device) or to --node-config-file "
    "(node) hold no config; under HAMi both are always required",
    repeatable=True,
    placeholder="device|node",
)
REPLACE_CONDITION = Option(
    "replace-condition", _condition, "", "a node condition to set to False when a device needs a reboot or service"
)
LISTEN = Option(
    "listen",
    _address,
    ":9396",
    "the address that serves /metrics, /healthz and /readyz, or off",
    placeholder="HOST:PORT",
)
PROBE_SOCKET = Option(
    "probe-socket",
    _socket_path,
    "",
    "a Unix socket that serves the same routes as --listen, for the probes of a pod with hostNetwork",
    placeholder="PATH",
)
LEGACY_METRICS = Option(
    "legacy-metrics", boolean, False, "also export metrics under the names that HAMi's monitor used before 2.9"
)
SIMULATE = Option(
    "simulate",
    text,
    "",
    "use simulated hardware: profile names joined by +, or a folder that `simulate` made",
    placeholder="PROFILE",
)
LOG_FORMAT = Option("log-format", one_of("text", "json"), "text", "the format of the log")
LOG_LEVEL = Option("log-level", one_of("debug", "info", "warning", "error"), "info", "the lowest level that is logged")

OF_A_NODE = (
    NODE_NAME,
    KUBECONFIG,
    VENDORS,
    CONFIG_FILE,
    NODE_CONFIG_FILE,
    KUBELET_DIR,
    HOST_ROOT,
    STATE_DIR,
    HOOK_PATH,
    UPSTREAM_HOOK_PATH,
    LIMITER_SOURCE,
    POLL_INTERVAL,
    COMMAND_TIMEOUT,
    ALLOCATE_TIMEOUT,
    SHARE_POLICY,
    PARTITION_CLEANUP,
    CLEANUP_GRACE,
    REPAIR,
    REPAIR_LIMIT,
    REPAIR_NAMESPACE,
    ALLOW_WIDENING,
    REQUIRE_CONFIG,
    REPLACE_CONDITION,
    LISTEN,
    PROBE_SOCKET,
    LEGACY_METRICS,
    SIMULATE,
    LOG_FORMAT,
    LOG_LEVEL,
)
