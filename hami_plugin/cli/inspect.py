"""`hami-plugin inspect`, also installed as `kubectl hami inspect`."""

import argparse
import os
from datetime import UTC, datetime
from pathlib import Path

from hami_plugin.cli.output import OUTPUT, print_json, ranges, table
from hami_plugin.cluster.api import Api
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, listed, text
from hami_plugin.config.sources import read_sources
from hami_plugin.config.view import ConfigView
from hami_plugin.errors import ConfigError
from hami_plugin.inspection import sources, summary
from hami_plugin.pods import Json
from hami_plugin.text import excerpt, printable

FILE: Option[tuple[str, ...]] = Option(
    "file", listed(text), (), "output of `kubectl get nodes,pods -A -o json|yaml`, or -; repeatable", (), ("-f",), True
)
CONTEXT = Option("context", text, "", "the kubeconfig context")
OPTIONS = (OUTPUT, FILE, options.KUBECONFIG, CONTEXT, options.CONFIG_FILE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="without any, every node that has devices")


def connect(flags: Flags) -> Api:
    """Unlike the daemon, a command that a person runs also looks where kubectl does."""
    usual = Path(os.path.expanduser("~/.kube/config"))
    return Api(flags[options.KUBECONFIG] or (str(usual) if usual.exists() else ""), flags[CONTEXT] or None)


def main(flags: Flags, given: argparse.Namespace) -> int:
    nodes, pods = sources.from_files(flags[FILE]) if flags[FILE] else sources.from_cluster(connect(flags), given.nodes)
    if missing := set(given.nodes) - {node.name for node in nodes}:
        raise ConfigError(f"the input has no node named {excerpt(min(missing))}")
    nodes = [node for node in nodes if node.name in given.nodes or not given.nodes]
    config = ConfigView([source for source in read_sources(flags) if not source.per_node], flags, "", {})
    result = summary.inspect(nodes, pods, config, datetime.now(UTC), has_pods=bool(pods) or not flags[FILE])
    if flags[OUTPUT] == "json":
        print_json(result)
    else:
        shown = [node for node in result["nodes"] if node["devices"] or node["findings"] or given.nodes]
        for node in shown:
            print(draw(node), end="\n\n")
        print(f"Nodes shown: {len(shown)} of {len(nodes)}. Faults: {result['faults']}. Warnings: {result['warnings']}.")
    return 1 if result["faults"] else 0


def _row(device: Json) -> list[object]:
    links = ranges(device["linked_indexes"]) or (None if device["group"] is None else f"group {device['group']}")
    return [
        *(device["index"], device["id"], device["type"], "yes" if device["healthy"] else "NO"),
        *(f"{device[f'{name}_used']}/{device[name]}" for name in ("shares", "memory", "cores")),
        *(device["numa_node"], links, " ".join(dict.fromkeys(holder["pod"] for holder in device["pods"]))),
    ]


def draw(node: Json) -> str:
    headers = ("INDEX", "ID", "TYPE", "HEALTHY", "SHARES", "MEMORY", "CORES", "NUMA", "LINKS", "PODS")
    notes = [f"handshake {key}: {value or 'none'}" for key, value in node["handshakes"].items()]
    notes += [f"lock {key}: {value}" for key, value in node["locks"].items()] or ["lock: free"]
    for finding in node["findings"]:
        notes += [
            f"{finding['severity'].upper()} {finding['code']}: {finding['message']}",
            f"  remedy: {finding['remedy']}",
        ]
    devices = table(headers, map(_row, node["devices"]), "  ") if node["devices"] else "  no devices are registered"
    return "\n".join([printable(f"Node {node['name']}"), devices, *(printable(f"  {note}") for note in notes)])
