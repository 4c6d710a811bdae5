"""`hami-plugin top`."""

import argparse
import os
import sys
from dataclasses import replace

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, bar, of_total, print_json, short_model, table
from hami_plugin.config import options, selectors
from hami_plugin.config.flags import Flags, Option, duration, text
from hami_plugin.diagnostics import sources, usage
from hami_plugin.errors import ConfigError
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt, natural, printable

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_MOST_NAMED = 5


IDLE: Option[int | None] = Option(
    "idle", duration, None, "show only the containers that have been idle for this long, such as 30m"
)
URL = Option("url", text, "", "ask the one daemon at this address, instead of all daemons through the API server")
FILE = replace(fleet.FILE, help="read a saved `top -o json` instead of a cluster; - is standard input; can be repeated")
OPTIONS = (IDLE, fleet.NAMESPACE, fleet.SELECTOR, OUTPUT, URL, FILE, options.KUBECONFIG, fleet.CONTEXT)
EXAMPLE = "top --idle 2h"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="the nodes to show; by default, all")
    parser.add_argument(
        "-A", "--all-namespaces", action="store_true", help="show every namespace, which is the default"
    )


def _read(flags: Flags, names: list[str]) -> tuple[list[Json], list[str]]:
    """Returns each daemon's usage report, and an error for each that did not answer."""
    if flags.origin(fleet.SELECTOR) and (flags.origin(FILE) or flags.origin(URL)):
        raise ConfigError("-l needs the cluster's Nodes, which -f and --url do not give; name the nodes instead")
    if flags[FILE]:
        saved = [(path, document) for path in flags[FILE] for document in sources.read_documents(path)]
        lists = [
            (path, document.get("nodes", [document]) if isinstance(document, dict) else None)
            for path, document in saved
        ]
        return [
            usage.checked(node, path)
            for path, nodes in lists
            for node in (nodes if isinstance(nodes, list) else [None])
        ], []
    if flags[URL]:
        return [usage.from_url(flags[URL])], []
    if (listen := os.environ.get(options.LISTEN.variable)) and not fleet.kubeconfig(flags):  # in the daemon's own pod
        return [usage.from_url(f"localhost{listen}" if listen.startswith(":") else listen)], []
    api = fleet.connect(flags)
    if terms := flags[fleet.SELECTOR]:
        every = (node["metadata"] for node in api.pages("/api/v1/nodes"))
        return usage.from_cluster(
            api, {metadata["name"] for metadata in every if selectors.match_all(terms, metadata.get("labels", {}))}
        )
    return usage.from_cluster(api, names or None)


def main(flags: Flags, given: argparse.Namespace) -> int:
    found, errors = _read(flags, given.nodes)
    if not errors and (missing := set(given.nodes) - {node["name"] for node in found}):
        raise ConfigError(f"no daemon answers for a node named {excerpt(min(missing))}")
    nodes = sorted(
        (report for report in found if report["name"] in given.nodes or not given.nodes),
        key=lambda report: natural(report["name"]),
    )
    idle = flags[IDLE]
    for node in nodes:
        node["containers"] = [
            container
            for container in sorted(
                node["containers"], key=lambda container: natural(f"{container['namespace']}/{container['pod']}")
            )
            if flags[fleet.NAMESPACE] in ("", container["namespace"])
            if idle is None or (container["idle_seconds"] is not None and container["idle_seconds"] >= idle)
        ]
        node["outside_use"] = [
            use for use in node["outside_use"] if idle is None and flags[fleet.NAMESPACE] in ("", use["namespace"])
        ]
    totals = usage.by_namespace(nodes)
    if flags[OUTPUT] == "json":
        print_json({"nodes": nodes, "namespaces": totals, "errors": errors})
    else:
        wide = flags[OUTPUT] == "wide"
        with_devices = idle is None and not flags[fleet.NAMESPACE] and (len(nodes) == 1 or bool(given.nodes) or wide)
        parts = [
            _draw_devices(nodes, wide) if with_devices else "",
            draw_containers(nodes, wide),
            _draw_namespaces(totals, wide),
            _draw_outside_use(nodes, wide),
            _draw_unlisted(nodes),
        ]
        print("\n\n".join(filter(None, parts)))
        for error in errors:
            print(printable(f"not shown: {error}"), file=sys.stderr)
    return 1 if errors else 0


def _memory(entry: Json) -> list[object]:
    used, total = (None if entry[key] is None else entry[key] / 2**20 for key in ("memory_used_bytes", "memory_bytes"))
    return [of_total(used, total), bar(used, total)]


def _draw_devices(nodes: list[Json], wide: bool) -> str:
    rows = [
        (
            f"{node['name']}:{device['index']}",
            short_model(device["model"]),
            *_memory(device),
            None if device["busy_percent"] is None else f"{device['busy_percent']}%",
            sum(container["device"] == device["id"] for container in node["containers"]),
            *([device["id"]] if wide else []),
        )
        for node in nodes
        for device in node["devices"]
    ]
    return table(("DEVICE", "MODEL", "MEMORY", "", "BUSY", "HOLDERS", *(["ID"] if wide else [])), rows, wide=wide)


def _duration(seconds: int | None) -> str | None:
    if seconds is None:
        return None
    return next((f"{seconds // scale}{unit}" for unit, scale in _UNITS.items() if seconds >= scale), "0s")


def draw_containers(nodes: list[Json], wide: bool = False) -> str:
    rows = []
    for node in nodes:
        indexes = {device["id"]: device["index"] for device in node["devices"]}
        for container in node["containers"]:
            busy = "-" if container["busy_percent"] is None else container["busy_percent"]
            where = f"{node['name']}:{indexes.get(container['device'], '?')}"
            # An earlier release's daemon gives only the vendor's unit.
            cores = f"{busy}/{container['cores_percent'] or container['cores'] or '-'}"
            rows.append(
                (
                    f"{container['namespace']}/{container['pod']}",
                    container["container"],
                    where,
                    *_memory(container),
                    cores,
                    _duration(container["idle_seconds"]),
                )
            )
    return (
        table(("POD", "CONTAINER", "DEVICE", "MEMORY", "", "CORES", "IDLE"), rows, wide=wide)
        if rows
        else "No such holders."
    )


def _draw_namespaces(totals: list[Json], wide: bool) -> str:
    rows = [
        (
            total["namespace"],
            total["pods"],
            None if total["devices"] is None else f"{total['devices']:.2f}",
            *_memory(total),
        )
        for total in totals
    ]
    return table(("NAMESPACE", "PODS", "DEVICES", "MEMORY", ""), rows, wide=wide) if rows else ""


def _draw_outside_use(nodes: list[Json], wide: bool) -> str:
    rows = []
    for node in nodes:
        indexes = {device["id"]: device["index"] for device in node["devices"]}
        for use in node["outside_use"]:
            who = f"{use['namespace']}/{use['pod']}" if use["pod"] else f"PID {','.join(map(str, use['pids']))}"
            where = f"{node['name']}:{indexes.get(use['device'], '?')}"
            rows.append((use["kind"], who, use["container"] or None, where, _memory(use)[0]))
    return table(("OUTSIDE A SHARE", "POD", "CONTAINER", "DEVICE", "MEMORY"), rows, wide=wide) if rows else ""


def _draw_unlisted(nodes: list[Json]) -> str:
    """Names the nodes on which use outside a share could not be seen."""
    names = [node["name"] for node in nodes if not all(device["processes_listed"] for device in node["devices"])]
    if not names:
        return ""
    more = f" and {len(names) - _MOST_NAMED} more nodes" if len(names) > _MOST_NAMED else ""
    where = printable(", ".join(names[:_MOST_NAMED]) + more)
    return f"Some devices' processes were not listed on {where}.\nUse outside a share was not checked on them."
