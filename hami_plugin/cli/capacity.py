"""`hami-plugin capacity`."""

import argparse
import re

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, bar, of_total, print_json, ranges, short_model, table
from hami_plugin.config.flags import Flags, Option, text, whole
from hami_plugin.diagnostics import capacity
from hami_plugin.model.pods import Json
from hami_plugin.text import size

_MOST_ROWS = 20


def _mebibytes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?(?:([MG])i?B?)?", text(value), re.IGNORECASE)
    if not match or not (mib := round(float(match[1]) * (1024 if match[2] in ("G", "g") else 1))):
        raise ValueError("an amount such as 20Gi, or a number of MiB")
    return mib


MEMORY = Option("memory", _mebibytes, 0, "list the nodes that have this much free on a device, such as 20Gi")
CORES = Option("cores", whole(0, 100), 0, "and these cores: a percentage, or a number of Neuron cores")
COUNT = Option("count", whole(1, 1024), 1, "on each of this many devices")
MODEL = Option("model", text, "", "only devices whose model has this in its name")
OPTIONS = (MEMORY, CORES, COUNT, MODEL, *fleet.OPTIONS, fleet.SELECTOR)
EXAMPLE = "capacity --memory 20Gi --count 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="without any, every node")


def main(flags: Flags, given: argparse.Namespace) -> int:
    reports = fleet.read(flags, given.nodes).reports
    models = capacity.totals(reports, flags[MODEL])
    namespaces = capacity.by_namespace(reports, flags[MODEL])
    places = None
    if any(map(flags.origin, (MEMORY, CORES, COUNT))):
        places = capacity.places(
            reports, flags[MODEL], capacity.DeviceRequest(flags[COUNT], flags[MEMORY], flags[CORES])
        )
    wide = flags[OUTPUT] == "wide"
    if flags[OUTPUT] == "json":
        print_json({"models": models, "namespaces": namespaces, "fits": places})
    else:
        print(_draw_totals(models, wide) if models else "No node has such devices.")
        if places is not None:
            print(f"\n{_draw_places(places, wide)}")
        elif namespaces:
            print(f"\n{_draw_namespaces(namespaces, wide)}")
    return int(places == [])


def _draw_totals(models: list[Json], wide: bool) -> str:
    rows = [
        (
            short_model(model["model"]),
            model["nodes"],
            f"{model['devices'] - model['unavailable']}/{model['devices']}",
            f"{model['shares_free']}/{model['shares']}",
            of_total(model["memory_free_mib"], model["memory_mib"]),
            bar(model["memory_held_mib"], model["memory_mib"]),
            size(model["largest_free_mib"]),
            *([model["resource"]] if wide else []),
        )
        for model in models
    ]
    headers = (
        "MODEL",
        "NODES",
        "OPEN",
        "FREE SHARES",
        "FREE MEMORY",
        "HELD",
        "LARGEST",
        *(["RESOURCE"] if wide else []),
    )
    return table(headers, rows, wide=wide)


def _draw_namespaces(namespaces: list[Json], wide: bool) -> str:
    largest = sorted(namespaces, key=lambda total: -total["devices_held"])
    rows = [
        (
            total["namespace"],
            short_model(total["model"]),
            total["pods"],
            f"{total['devices_held']:.2f}",
            size(total["memory_held_mib"]) if total["memory_held_mib"] else None,
        )
        for total in (largest if wide else largest[:_MOST_ROWS])
    ]
    more = f"\n{len(rows)} of {len(largest)} are shown, and -o wide has all." if len(rows) < len(largest) else ""
    return table(("NAMESPACE", "MODEL", "PODS", "DEVICES HELD", "MEMORY HELD"), rows, wide=wide) + more


def _draw_places(places: list[Json], wide: bool) -> str:
    if not places:
        return "That request fits on no node."
    shown = places if wide else places[:_MOST_ROWS]
    rows = [(place["node"], short_model(place["model"]), ranges(place["devices"])) for place in shown]
    more = f" {len(shown)} are shown, and -o wide has all." if len(shown) < len(places) else ""
    count = len({place["node"] for place in places})
    drawn = table(("NODE", "MODEL", "DEVICES WITH ROOM"), rows, wide=wide)
    return f"Nodes where that request fits: {count}.{more}\n{drawn}"
