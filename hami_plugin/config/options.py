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

NODE_NAME = Option("node-name", _node_name, "", "this node's name", ("NODE_NAME",), ("--node_name",))
KUBECONFIG = Option("kubeconfig", text, "", "kubeconfig file; a pod needs none", ("KUBECONFIG",))
VENDORS: Option[tuple[str, ...]] = Option(
    "vendors", listed(text), (), "vendors to serve; without it, all that are found", repeatable=True
)
CONFIG_FILE: Option[tuple[Path, ...]] = Option(
    "config-file",
    listed(folder),
    (),
    "the scheduler's device-config.yaml, or a folder that may hold it; repeatable",
    ("CONFIG_FILE",),
    ("--config_file",),
    repeatable=True,
)
NODE_CONFIG_FILE: Option[tuple[Path, ...]] = Option(
    "node-config-file",
    listed(folder),
    (),
    "a per-node file in either upstream format, or a folder that may hold one; repeatable",
    spellings=("--node_config_file",),
    repeatable=True,
)
KUBELET_DIR = Option("kubelet-dir", folder, Path("/var/lib/kubelet"), "the kubelet's root folder")
HOST_ROOT = Option("host-root", folder, Path("/"), "where the host's root is mounted; vendor CLIs run there")
STATE_DIR = Option("state-dir", folder, Path("/var/lib/hami-plugin"), "where facts are remembered")
HOOK_PATH: Option[tuple[tuple[str, str], ...]] = Option(
    "hook-path", listed(_hook), (), "[VENDOR=]DIR on the host for limiters and caches; repeatable", repeatable=True
)
UPSTREAM_HOOK_PATH = Option("upstream-hook-path", host_path, "", "as upstream's plugins read it", ("HOOK_PATH",))
LIMITER_SOURCE: Option[tuple[Path, ...]] = Option(
    "limiter-source", listed(folder), (), "a folder with a limiter library to install; repeatable", repeatable=True
)
POLL_INTERVAL = Option("poll-interval", number(0.05, 3600), 10.0, "seconds between health probes")
COMMAND_TIMEOUT = Option("command-timeout", number(0.1, 600), 30.0, "seconds before a vendor CLI is killed")
ALLOCATE_TIMEOUT = Option("allocate-timeout", number(0.5, 300), 15.0, "seconds before Allocate gives up and refuses")
SHARE_POLICY = Option("share-policy", one_of("pack", "spread"), "pack", "where a share goes when no scheduler picks")
PARTITION_CLEANUP = Option(
    "partition-cleanup",
    one_of("owned", "all", "off"),
    "owned",
    "destroy leaked partitions known to be ours (owned), idle vNPUs of unknown origin too (all), or nothing (off)",
)
CLEANUP_GRACE = Option("cleanup-grace", number(0, 86400), 120.0, "seconds that a leftover stays before it is removed")
REPAIR = Option(
    "repair",
    one_of("report", "evict", "reset"),
    "report",
    "what to do about a faulty device: report it, evict its pods too, or then reset it as well",
)
REPAIR_LIMIT = Option("repair-limit", whole(1, 100), 3, "nodes of the cluster that may be under repair at once")
REPAIR_NAMESPACE = Option(
    "repair-namespace",
    matching("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name"),
    "kube-system",
    "where the Leases that enforce --repair-limit are kept",
)
ALLOW_WIDENING = Option(
    "allow-widening", boolean, False, "on a new node, serve even if that offers more than the previous plugin did"
)
REPLACE_CONDITION = Option(
    "replace-condition", _condition, "", "a node condition to set to False when a device needs a reboot or service"
)
LISTEN = Option("listen", _address, ":9396", "address of /metrics, /healthz and /readyz, or off")
PROBE_SOCKET = Option(
    "probe-socket", _socket_path, "", "a Unix socket that serves the same routes, for probes on the host's network"
)
LEGACY_METRICS = Option("legacy-metrics", boolean, False, "also export the names of HAMi's monitor before 2.9")
SIMULATE = Option(
    "simulate", text, "", "simulated hardware: profile names joined by +, or a simulated machine's folder"
)
LOG_FORMAT = Option("log-format", one_of("text", "json"), "text", "text or json")
LOG_LEVEL = Option("log-level", one_of("debug", "info", "warning", "error"), "info", "least level that is logged")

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
    REPLACE_CONDITION,
    LISTEN,
    PROBE_SOCKET,
    LEGACY_METRICS,
    SIMULATE,
    LOG_FORMAT,
    LOG_LEVEL,
)
