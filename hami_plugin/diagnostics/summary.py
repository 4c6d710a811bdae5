"""The whole inspection, as the JSON that `inspect` prints or draws."""

import contextlib
from collections.abc import Sequence
from datetime import datetime

from hami_plugin.diagnostics import findings, report
from hami_plugin.diagnostics.claimed import Bookings
from hami_plugin.diagnostics.report import NodeReport, Register, Use
from hami_plugin.diagnostics.schemes import Scheme, lock_keys
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.errors import ParseError
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.devices import FABRIC_SCORE
from hami_plugin.model.pods import Json, Node, Pod
from hami_plugin.text import load_json, natural


def reports(objects: Objects, known: Sequence[Scheme], now: datetime, has_pods: bool) -> list[NodeReport]:
    """Builds and examines a report for each node, in order of name."""
    by_node: dict[str, dict[str, Pod]] = {}
    for pod in objects.pods:
        by_node.setdefault(pod.node, {})[pod.key] = pod
    bookings = Bookings(objects)
    built = []
    for node in sorted(objects.nodes, key=lambda node: natural(node.name)):
        here = by_node.get(node.name, {})
        built.append(report.build(node, list(here.values()), known))
        bookings.add_to(built[-1], here.values())
        findings.examine(built[-1], here if has_pods else None, known, now)
    return built


def inspect(built: Sequence[NodeReport], known: Sequence[Scheme], waiting: int) -> Json:
    described = [_node(node_report, lock_keys(known)) for node_report in built]
    severities = [finding["severity"] for node in described for finding in node["findings"]]
    counts = {"faults": severities.count("fault"), "warnings": severities.count("warning"), "waiting": waiting}
    return {"nodes": described, **counts}


def _node(built: NodeReport, locks: Sequence[str]) -> Json:
    annotations = built.node.annotations
    handshakes = [register.annotation(register.scheme.keys.handshake) for register in built.registers]
    devices = []
    for register in built.registers:
        scores = _scores(built.node, register.scheme.keys.links)
        devices += [
            _device(register, use, scores) | _policy(built.described.get(use.device.id))
            for use in register.uses.values()
        ]
    return {
        "name": built.node.name,
        "devices": devices,
        "handshakes": {key: annotations.get(key) for key in handshakes if key},
        "locks": {key: annotations[key] for key in locks if key in annotations},
        "findings": [finding._asdict() for finding in built.findings],
    }


def _policy(described: DeviceSummary | None) -> Json:
    """Returns a device's policy, which is unknown under another plugin."""
    if described is None:
        return {"policy": None}
    waiting = {"becomes": described.becomes or None, "waits_for": list(described.waits_for)}
    return {"policy": {"mode": described.mode, "resource_name": described.reserved_as or None, **waiting}}


def _scores(node: Node, key: str | None) -> dict[str, dict[str, int]]:
    with contextlib.suppress(ParseError, TypeError, KeyError, ValueError, AttributeError, OverflowError):
        entries = load_json(node.annotations[key or ""], "the link scores")
        return {entry["uuid"]: {peer: int(score) for peer, score in entry["score"].items()} for entry in entries}
    return {}


def _device(register: Register, use: Use, scores: dict[str, dict[str, int]]) -> Json:
    device = use.device
    by_core = register.by_core
    peers = scores.get(device.id, {})
    fast = [peer for peer, score in peers.items() if score >= FABRIC_SCORE and peer in register.uses]
    return {
        "vendor": register.scheme.vendor,
        "scheduler": register.scheme.scheduler,
        "id": device.id,
        "index": device.index,
        "type": device.type,
        "mode": device.mode or None,
        "healthy": device.healthy,
        "fault": use.fault or None,
        "cordoned": use.cordoned,
        "memory_unit_mib": register.memory_unit,
        "numa_node": device.numa,
        "group": device.custom.get("NetworkID"),
        "linked_indexes": sorted(register.uses[peer].device.index for peer in fast),
        "shares": device.count,
        "shares_used": use.cores.bit_count() if by_core else use.shares,
        "memory": device.memory,
        "memory_used": use.memory,
        "cores": device.cores,
        "cores_used": use.cores.bit_count() if by_core else use.cores,
        "pods": [holder._asdict() for holder in use.holders],
    }
