"""`hami-plugin capacity`."""

import argparse
import re
from typing import Any

from hami_plugin.cli import fleet
from hami_plugin.cli.output import OUTPUT, bar, of_total, paragraph, print_json, ranges, short_model, table
from hami_plugin.config.flags import Flags, Option, listed, text, whole
from hami_plugin.diagnostics import capacity
from hami_plugin.diagnostics.constraints import Constraints, Toleration
from hami_plugin.diagnostics.reasons import names
from hami_plugin.model.pods import Json, thousandths
from hami_plugin.text import size

_MOST_ROWS = 20


def _mebibytes(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?(?:([MG])i?B?)?", text(value), re.IGNORECASE)
    if not match or not (mib := round(float(match[1]) * (1024 if match[2] in ("G", "g") else 1))):
        raise ValueError("an amount such as 20Gi, or a number of MiB")
    return mib


def _quantity(value: object) -> int:
    if not (amount := thousandths(text(value))):
        raise ValueError("an amount as in a pod's requests, such as 4, 500m or 16Gi")
    return amount


def _toleration(value: object) -> Toleration:
    match = re.fullmatch(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|NoExecute))?", text(value))
    if not match:
        raise ValueError("a taint as KEY, KEY=VALUE or KEY=VALUE:NoSchedule")
    operator = "Exists" if match[2] is None else "Equal"
    return Toleration(key=match[1], operator=operator, value=match[2] or "", effect=match[3] or "")


MEMORY = Option(
    "memory", _mebibytes, 0, "list the nodes where a container can get this much device memory, such as 20Gi"
)
CORES = Option(
    "cores",
    whole(0, 100),
    0,
    "the cores that the container needs of each device, as a percentage or as a number of Neuron cores",
)
COUNT = Option("count", whole(1, 1024), 1, "the number of devices that the container needs")
CPU = Option("cpu", _quantity, 0, "the CPU that the container's pod requests, such as 500m")
HOST_MEMORY = Option("host-memory", _quantity, 0, "the host memory that the container's pod requests, such as 16Gi")
TOLERATE: Option[tuple[Toleration, ...]] = Option(
    "tolerate",
    listed(_toleration),
    (),
    "a taint that the container's pod tolerates; can be repeated",
    repeatable=True,
    placeholder="KEY[=VALUE][:EFFECT]",
)
MODEL = Option("model", text, "", "look only at the devices whose model has this text in its name")
_REQUEST: tuple[Option[Any], ...] = (MEMORY, CORES, COUNT, CPU, HOST_MEMORY, TOLERATE)
OPTIONS = (*_REQUEST, MODEL, *fleet.OPTIONS, fleet.SELECTOR)
EXAMPLE = "capacity --memory 20Gi --count 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("nodes", nargs="*", metavar="NODE", help="the nodes to look at; by default, all")


def _wanted(flags: Flags) -> capacity.DeviceRequest:
    requests = {"cpu": flags[CPU], "memory": flags[HOST_MEMORY]}
    constraints = Constraints(
        tolerations=flags[TOLERATE], requests=tuple((name, amount) for name, amount in requests.items() if amount)
    )
    return capacity.DeviceRequest(
        devices=flags[COUNT], memory_mib=flags[MEMORY], cores=flags[CORES], constraints=constraints
    )


def main(flags: Flags, given: argparse.Namespace) -> int:
    found = fleet.read(flags, given.nodes)
    models = capacity.totals(found.reports, flags[MODEL], found.objects.filters)
    namespaces = capacity.by_namespace(found.reports, flags[MODEL])
    places = None
    if any(map(flags.origin, _REQUEST)):
        places = capacity.places(found.reports, flags[MODEL], _wanted(flags), found.objects.filters)
    wide = flags[OUTPUT] == "wide"
    if flags[OUTPUT] == "json":
        about_request = places._asdict() if places else dict.fromkeys(capacity.Places._fields)
        print_json({"models": models, "namespaces": namespaces, **about_request})
    else:
        print(_draw_totals(models, wide) if models else "No node has such devices.")
        if places:
            print(f"\n{_draw_fits(places.fits, wide)}", *map(paragraph, _remarks(places)), sep="\n")
        elif namespaces:
            print(f"\n{_draw_namespaces(namespaces, wide)}")
    return int(places is not None and not places.fits)


def _remarks(places: capacity.Places) -> list[str]:
    """Returns a sentence for each note, for each reason that rules nodes out, and for what was not checked."""
    remarks = []
    for entries, key, opening in ((places.fits, "note", "On"), (places.ruled_out, "reason", "Ruled out on")):
        nodes: dict[str, list[str]] = {}
        for entry in entries:
            nodes.setdefault(entry[key], []).append(entry["node"])
        remarks += [f"{opening} {names(nodes[words])}: {words}." for words in nodes if words][:_MOST_ROWS]
    return [*remarks, "Not checked:", *(f"- {words}" for words in places.not_checked)]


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


def _draw_fits(places: list[Json], wide: bool) -> str:
    if not places:
        return "That request fits on no node."
    shown = places if wide else places[:_MOST_ROWS]
    rows = [(place["node"], short_model(place["model"]), ranges(place["devices"])) for place in shown]
    more = f" {len(shown)} are shown, and -o wide has all." if len(shown) < len(places) else ""
    count = len({place["node"] for place in places})
    drawn = table(("NODE", "MODEL", "DEVICES WITH ROOM"), rows, wide=wide)
    return f"Nodes where that request fits: {count}.{more}\n{drawn}"
