"""`hami-plugin inspect`, also installed as `kubectl hami inspect`."""

import argparse
from collections.abc import Iterator, Sequence

from hami_plugin.cli import fleet
from hami_plugin.cli.output import (
    OUTPUT,
    alarming,
    bar,
    of_total,
    paragraph,
    print_json,
    ranges,
    short_id,
    short_model,
    table,
)
from hami_plugin.config.flags import Flags
from hami_plugin.diagnostics import summary
from hami_plugin.diagnostics.why import Explainer
from hami_plugin.model.pods import Json
from hami_plugin.model.policy import Mode
from hami_plugin.text import printable

OPTIONS = (*fleet.OPTIONS, fleet.SELECTOR, fleet.NAMESPACE)
EXAMPLE = "inspect gpu-7 -o wide"
_MOST_NODES_IN_FULL = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "nodes", nargs="*", metavar="NODE", help="the nodes to show; by default, every node that has devices"
    )


def main(flags: Flags, given: argparse.Namespace) -> int:
    found = fleet.read(flags, given.nodes)
    namespace = flags[fleet.NAMESPACE]
    explainer = Explainer(found.reports, found.schemes, found.objects)
    in_namespace = [details for details in found.objects.not_running if namespace in ("", details.pod.namespace)]
    unplaced = [details for details in in_namespace if not details.pod.node and not details.pod.finished]
    result = summary.inspect(found.reports, found.schemes, sum(map(explainer.uses_devices, unplaced)))
    if namespace:
        for device in (device for node in result["nodes"] for device in node["devices"]):
            device["pods"] = [holder for holder in device["pods"] if holder["pod"].startswith(f"{namespace}/")]
    if flags[OUTPUT] == "json":
        print_json(result)
    else:
        shown = [node for node in result["nodes"] if node["devices"] or node["findings"] or given.nodes]
        wide = flags[OUTPUT] == "wide"
        if len(shown) > _MOST_NODES_IN_FULL and not (wide or given.nodes):
            print(_overview(shown), end="\n\n")
        else:
            for node in shown:
                print(draw(node, wide), end="\n\n")
        counts = f"Faults: {result['faults']}. Warnings: {result['warnings']}."
        print(f"Nodes shown: {len(shown)} of {len(result['nodes'])}. {counts}")
        if result["waiting"]:
            print(f"Device pods that wait for a node: {result['waiting']}. `kubectl hami why -A` says why.")
    return 1 if result["faults"] else 0


def _state(device: Json) -> object:
    if not device["healthy"]:
        return alarming("FAULTY")
    if device["policy"] and device["policy"]["becomes"]:
        return alarming("changing", "yellow")
    return alarming("cordoned", "yellow") if device["cordoned"] else "ok"


def _kind(device: Json) -> str:
    """Returns the heading of a device's table: its model, and its policy unless that is the usual one."""
    policy = device["policy"]
    if policy and policy["resource_name"]:
        return f"{device['type']}, {policy['mode']} as {policy['resource_name']}"
    return f"{device['type']}, {policy['mode']}" if policy and policy["mode"] != Mode.SHARED else str(device["type"])


def _mib(devices: Sequence[Json], key: str) -> int:
    return sum(device[key] * device["memory_unit_mib"] for device in devices)


def _row(device: Json, wide: bool) -> list[object]:
    shares, cores = (f"{device[f'{name}_used']}/{device[name]}" for name in ("shares", "cores"))
    memory = _mib([device], "memory_used"), _mib([device], "memory")
    row = [device["index"], device["id"] if wide else short_id(device["id"]), _state(device), shares]
    row += [of_total(*memory) if any(memory) else None, bar(*memory), cores]
    links = ranges(device["linked_indexes"]) or (None if device["group"] is None else f"group {device['group']}")
    more = [device["type"], device["numa_node"], links] if wide else []
    return [*row, *more, " ".join(dict.fromkeys(holder["pod"] for holder in device["pods"]))]


def _findings(node: Json, prefix: str = "") -> Iterator[str]:
    for finding in node["findings"]:
        style = "red" if finding["severity"] == "fault" else "yellow"
        yield paragraph(f"{prefix}{finding['severity'].upper()} {finding['code']}: {finding['message']}", "  ", style)
        yield paragraph(f"remedy: {finding['remedy']}", "    ")


def draw(node: Json, wide: bool = False) -> str:
    wide_headers = ("TYPE", "NUMA", "LINKS") if wide else ()
    headers = ("#", "ID", "STATE", "SHARES", "MEMORY", "", "CORES", *wide_headers, "PODS")
    lines = [printable(f"Node {node['name']}")]
    for kind in dict.fromkeys(map(_kind, node["devices"])):
        devices = [device for device in node["devices"] if _kind(device) == kind]
        devices.sort(key=lambda device: device["index"])
        lines += [printable(f"  {kind}"), table(headers, (_row(device, wide) for device in devices), "  ", wide)]
    notes = [] if node["devices"] else ["no devices are registered"]
    notes += [f"handshake {key}: {value or 'none'}" for key, value in node["handshakes"].items() if wide]
    notes += [f"lock {key}: {value}" for key, value in node["locks"].items()]
    return "\n".join([*lines, *(paragraph(note, "  ") for note in notes), *_findings(node)])


def _overview(nodes: Sequence[Json]) -> str:
    rows = []
    for node in nodes:
        devices = node["devices"]
        usable = sum(device["healthy"] and not device["cordoned"] for device in devices)
        shares = "/".join(str(sum(device[key] for device in devices)) for key in ("shares_used", "shares"))
        memory = _mib(devices, "memory_used"), _mib(devices, "memory")
        models = ", ".join(dict.fromkeys(short_model(device["type"]) for device in devices))
        used = of_total(*memory) if any(memory) else None
        rows.append((node["name"], models, f"{usable}/{len(devices)}", shares, used, bar(*memory)))
    drawn = table(("NODE", "MODEL", "OPEN", "SHARES", "MEMORY", ""), rows)
    findings = [line for node in nodes for line in _findings(node, f"{node['name']}: ")]
    return "\n".join([drawn, *findings, "Name a node, or add -o wide, to see its devices."])
