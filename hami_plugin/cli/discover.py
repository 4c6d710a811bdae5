"""`hami-plugin discover`."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from hami_plugin.cli import machine
from hami_plugin.cli.output import OUTPUT, alarming, paragraph, print_json, ranges, short_id, short_model, table
from hami_plugin.config.flags import Flags, Option
from hami_plugin.config.options import folder
from hami_plugin.errors import ConfigError
from hami_plugin.host.recording import RecordingHost, ReplayHost
from hami_plugin.model import topology
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Json
from hami_plugin.model.policy import Policy
from hami_plugin.text import size

RECORD: Option[Path | None] = Option(
    "record", folder, None, "save the raw output of the vendors' tools in this folder", placeholder="DIR"
)
REPLAY: Option[Path | None] = Option(
    "replay", folder, None, "use the output that --record saved in this folder, and run no tool", placeholder="DIR"
)
OPTIONS = (OUTPUT, machine.NODE_LABELS, RECORD, REPLAY, *machine.OPTIONS)
SHARED = machine.OPTIONS
_MOST_NAMED = 8  # more devices do not fit a terminal with their links spelt out
EXAMPLE = "discover --simulate 910b3"


def main(flags: Flags, given: argparse.Namespace) -> int:
    record = flags[RECORD]
    replay = flags[REPLAY]
    if record and replay:
        raise ConfigError("--record and --replay exclude each other; give one")
    with contextlib.nullcontext(ReplayHost(replay)) if replay else machine.open_host(flags) as host:
        recorder = RecordingHost(host, record) if record else None
        # A recording must stand alone, so neither side of it may lean on what the daemon remembers.
        remembering = not (record or replay)
        found = machine.survey(flags, machine.configured(flags, recorder or host, remembering), remembering)
    if recorder:
        recorder.save()
    if flags[OUTPUT] == "json":
        problems = [
            {"vendor": problem.vendor, "device": problem.device, "code": problem.code, "message": problem.message}
            for problem in found.problems
        ]
        resources = {resource.name: sum(resource.counts()) for resource in found.resources}
        print_json({"devices": list(map(_as_json, found.devices)), "resources": resources, "problems": problems})
    else:
        print("\n\n".join(_sections(found, flags[OUTPUT] == "wide")))
    return 1 if found.offers_nothing or found.config_errors else 0


def _as_json(device: Device) -> Json:
    identity = ("vendor", "id", "index", "model")
    plain = (*identity, "memory_mib", "cores", "shares", "healthy", "fault", "bus_id", "numa_node")
    links = {peer: link.name for peer, link in device.links.items()}
    fault = {"fault": device.fault.evidence, "remedy": device.fault.remedy.value} if device.fault else {"remedy": None}
    policy = {"mode": device.policy.mode.value, "resource_name": device.policy.resource_name or None}
    more = {"minor": device.minor, "links": links, "policy": policy}
    return {name: getattr(device, name) for name in plain} | more | fault


def _row(device: Device, wide: bool) -> list[object]:
    name = [device.id, device.model] if wide else [short_id(device.id), short_model(device.model)]
    memory = device.memory_mib and (f"{device.memory_mib} MiB" if wide else size(device.memory_mib))
    health = "ok" if device.healthy else alarming("FAULTY")
    row: list[object] = [device.vendor, device.index, *name, memory, device.cores, device.shares, health]
    return [*row, device.numa_node, device.bus_id] if wide else row


def _sections(found: machine.Survey, wide: bool) -> list[str]:
    headers = ("VENDOR", "#", "ID", "MODEL", "MEMORY", "CORES", "SHARES", "STATE", *(("NUMA", "BUS") if wide else ()))
    rows = [_row(device, wide) for device in found.devices]
    sections = [table(headers, rows, wide=wide) if rows else "No devices were found."]
    if any(not device.policy.can_replace(Policy()) for device in found.devices):
        sections.append(_policies(found.devices))
    for vendor, inventory in found.inventories.items():
        # The partitions of a card have the same links to other cards, so one stands for all.
        if linked := list(
            {device.parent or device.id: device for device in inventory.devices if device.links}.values()
        ):
            sections.append(f"Links of {vendor}:\n{_matrix(linked)}")
    if found.resources:
        capacities = [(resource.name, sum(resource.counts())) for resource in found.resources]
        sections.append(table(("RESOURCE", "CAPACITY"), capacities))
    elif found.devices:
        sections.append("Nothing would be offered to pods.")
    if found.problems:
        paragraphs = [paragraph(f"{problem.vendor}: {problem.message}", "  ") for problem in found.problems]
        sections.append("\n".join(["Problems:", *paragraphs]))
    return sections


def _policies(devices: Sequence[Device]) -> str:
    """Lists which devices have each mode and resource name."""
    indexes: dict[tuple[str, str], list[int]] = {}
    for device in devices:
        if not device.hidden and not device.parent:
            indexes.setdefault((device.vendor, str(device.policy)), []).append(device.index)
    return table(
        ("VENDOR", "#", "POLICY"), [(vendor, ranges(group), policy) for (vendor, policy), group in indexes.items()]
    )


def _matrix(devices: Sequence[Device]) -> str:
    def cell(here: Device, there: Device) -> str:
        name = "X" if here is there else here.links[there.id].name if there.id in here.links else "."
        return name.replace("NeuronLink", "NL") if len(devices) <= _MOST_NAMED else name[0]

    matrix = ([source.index, *(cell(source, peer) for peer in devices)] for source in devices)
    drawn = table(["", *(str(device.index) for device in devices)], matrix, "  ")
    names = sorted({link.name for device in devices for link in device.links.values()})
    legend = f"\n  Shown by their first letters: {', '.join(names)}" if len(devices) > _MOST_NAMED else ""
    groups = [ranges(device.index for device in group) for group in topology.link_groups(devices) if len(group) > 1]
    return f"{drawn}{legend}\n  Groups that bypass PCIe: {' | '.join(groups) or 'none'}"
