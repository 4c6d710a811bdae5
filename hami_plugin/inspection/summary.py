"""The whole inspection, as the JSON that `inspect` prints or draws."""

import contextlib
from collections.abc import Sequence
from datetime import datetime

from hami_plugin.config.view import ConfigView
from hami_plugin.errors import ParseError
from hami_plugin.inspection import findings, report
from hami_plugin.inspection.report import LOCK_KEYS, NodeReport, Register, Use
from hami_plugin.model import FABRIC_SCORE, Terms
from hami_plugin.pods import Json, Node, Pod
from hami_plugin.schedulers import volcano
from hami_plugin.schedulers.hami import SCORES
from hami_plugin.text import load_json
from hami_plugin.vendors.ascend.config import read_chips
from hami_plugin.vendors.neuron.vendor import read_resources
from hami_plugin.vendors.nvidia.config import read_settings


def inspect(nodes: Sequence[Node], pods: Sequence[Pod], config: ConfigView, now: datetime, has_pods: bool) -> Json:
    chips, _ = read_chips(config)
    resources = {
        **{("hami", chip.word): (chip.resource,) for chip in chips},
        ("hami", "AWSNeuron"): read_resources(config)[::-1],
        ("hami", "NVIDIA"): (read_settings(config, Terms(scheduled=True)).resource,),
        ("volcano", "NVIDIA"): (volcano.NUMBER,),
    }
    by_node: dict[str, dict[str, Pod]] = {}
    for pod in pods:
        by_node.setdefault(pod.node, {})[pod.key] = pod
    described = []
    for node in sorted(nodes, key=lambda node: node.name):
        here = by_node.get(node.name, {})
        built = report.build(node, list(here.values()), resources)
        findings.examine(built, here if has_pods else None, chips, now)
        described.append(_node(built))
    severities = [finding["severity"] for node in described for finding in node["findings"]]
    return {"nodes": described, "faults": severities.count("fault"), "warnings": severities.count("warning")}


def _node(built: NodeReport) -> Json:
    annotations, scores = built.node.annotations, _scores(built.node)
    handshakes = [(each.row.handshake or "").format(word=each.word) for each in built.registers]
    return {
        "name": built.node.name,
        "devices": [_device(each, use, scores) for each in built.registers for use in each.uses.values()],
        "handshakes": {key: annotations.get(key) for key in handshakes if key},
        "locks": {key: annotations[key] for key in LOCK_KEYS if key in annotations},
        "findings": [finding._asdict() for finding in built.findings],
    }


def _scores(node: Node) -> dict[str, dict[str, int]]:
    with contextlib.suppress(ParseError, TypeError, KeyError, ValueError, AttributeError, OverflowError):
        entries = load_json(node.annotations[SCORES], SCORES)
        return {entry["uuid"]: {peer: int(score) for peer, score in entry["score"].items()} for entry in entries}
    return {}


def _device(register: Register, use: Use, scores: dict[str, dict[str, int]]) -> Json:
    device, by_core = use.device, register.vendor == "neuron"
    fast = [
        peer for peer, score in scores.get(device.id, {}).items() if score >= FABRIC_SCORE and peer in register.uses
    ]
    return {
        "vendor": register.vendor,
        "scheduler": register.scheduler,
        "id": device.id,
        "index": device.index,
        "type": device.type,
        "mode": device.mode or None,
        "healthy": device.healthy,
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
