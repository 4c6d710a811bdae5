"""`hami-plugin cleanup`."""

import argparse
import asyncio
import contextlib
import re

from hami_plugin.cli import node
from hami_plugin.cli.clear_fault import leave_request
from hami_plugin.cluster.api import STRATEGIC_PATCH, Api, node_path
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, boolean, text
from hami_plugin.errors import KubeletError, PluginError
from hami_plugin.kubelet import sockets
from hami_plugin.kubelet.checkpoint import CheckpointReader
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.model import Offer
from hami_plugin.pods import Json, Node, Pod
from hami_plugin.schedulers import registry
from hami_plugin.schedulers.dialect import Row
from hami_plugin.state import StateDirectory
from hami_plugin.text import printable

FORGET = Option("forget-device", text, "", "only retire this device, which was removed for good")
DRY_RUN = Option("dry-run", boolean, False, "say what would be removed")
OPTIONS = (FORGET, DRY_RUN, *node.OPTIONS)


def main(flags: Flags, given: argparse.Namespace) -> int:
    if flags[FORGET]:
        if not flags[DRY_RUN]:
            leave_request(flags, "forget", flags[FORGET])
        print(
            printable(f"{flags[FORGET]} is forgotten at the daemon's next poll or start, unless it is still present.")
        )
        return 0
    api, path = Api(flags[options.KUBECONFIG]), node_path(node.node_name(flags))
    with node.open_host(flags) as host:
        every = node.configured(flags, host)
        offers = node.survey(flags, every).offers
    current, vendors = Node.parse(api.request("GET", path)), {steward.name for steward in every}
    pods = [Pod.parse(raw) for raw in api.pages("/api/v1/pods", fieldSelector=f"spec.nodeName={current.name}")]
    if serving := _still_served(flags, offers, current):
        print(printable(f"Nothing was removed: {serving}. Stop that plugin on this node first."))
        return 1

    rows = [row for make in registry.DIALECTS.values() for vendor, row in make(flags).rows.items() if vendor in vendors]
    keys = [key for key in current.annotations if any(_belongs(key, row, offers) for row in rows)]
    alarms = [row.alarm for row in rows if row.alarm]
    conditions = [alarm.condition for alarm in alarms if alarm.condition in current.conditions]
    taints = [taint for taint in current.taints if taint.get("key") in [alarm.taint for alarm in alarms]]
    routes = StateDirectory(flags[options.STATE_DIR], read_only=flags[DRY_RUN]).file("status-resources")
    amounts = [name for name in routes.load().get("resources", ()) if name in current.capacity]
    if users := [pod.key for pod in pods if not pod.finished and any(pod.requesting(name) for name in amounts)]:
        print(
            printable(f"Kept {', '.join(amounts)}: without it the kubelet would stop counting {', '.join(users[:5])}.")
        )
        amounts = []
    if not flags[DRY_RUN]:
        metadata = {"annotations": dict.fromkeys(keys), "resourceVersion": str(current.version) if taints else None}
        patch: Json = {"metadata": {key: value for key, value in metadata.items() if value}}
        api.request(
            "PATCH",
            path,
            patch | ({"spec": {"taints": [t for t in current.taints if t not in taints]}} if taints else {}),
        )
        if conditions or amounts:
            gone = [{"type": name, "$patch": "delete"} for name in conditions]
            status = {"capacity": dict.fromkeys(amounts), "allocatable": dict.fromkeys(amounts), "conditions": gone}
            api.request("PATCH", f"{path}/status", {"status": {k: v for k, v in status.items() if v}}, STRATEGIC_PATCH)
        if amounts:
            routes.save({})
    removed = [*keys, *conditions, *(taint["key"] for taint in taints), *amounts]
    verb = "Would remove" if flags[DRY_RUN] else "Removed"
    print("\n".join(printable(f"{verb} {name}") for name in removed) or "Nothing to remove.")
    return 0


def _belongs(key: str, row: Row, offers: list[Offer]) -> bool:
    """Other vendors' plugins use keys of the same pattern, so the word must be one of ours."""
    words = "|".join(["Ascend.*", *(re.escape(offer.word) for offer in offers)])
    templates = filter(None, (row.register, row.handshake, *row.extras))
    return any(re.fullmatch(re.escape(each).replace(r"\{word\}", f"(?:{words})"), key) for each in templates)


def _still_served(flags: Flags, offers: list[Offer], current: Node) -> str | None:
    root = flags[options.KUBELET_DIR]
    if not (root / "device-plugins").is_dir():
        raise PluginError(f"{root}/device-plugins is missing, so running plugins cannot be seen; run this on the node")
    live = [each for each in sockets.others(root / "device-plugins") if each.live]
    for each in live:
        if each.tag or any(each.matches(offer.rival_sockets) for offer in offers):
            return f"a plugin still listens on {each.name}"

    async def ask() -> dict[str, list[str]]:
        async with contextlib.aclosing(PodResources(root)) as kubelet:
            return await kubelet.allocatable()

    try:
        served = set(asyncio.run(ask()))
    except KubeletError:
        checkpoint = CheckpointReader(root).read()
        served = {
            name for name in (checkpoint.resources if checkpoint and live else ()) if current.allocatable.get(name)
        }
    # The hardware may be unreadable by now, so the usual resource names count as well.
    usual = re.compile(r"(nvidia\.com/|huawei\.com/Ascend|aws\.amazon\.com/neuron|volcano\.sh/vgpu)")
    ours = sorted(name for name in served if name in [o.resource for o in offers] or (not offers and usual.match(name)))
    return f"a plugin still serves {ours[0]}" if ours else None
