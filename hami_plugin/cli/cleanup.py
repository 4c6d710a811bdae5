"""`hami-plugin cleanup`."""

import argparse
import asyncio
import contextlib

from hami_plugin.cli import machine
from hami_plugin.config import options
from hami_plugin.config.flags import Flags, Option, boolean, text
from hami_plugin.config.view import ConfigView
from hami_plugin.diagnostics.schemes import schemes
from hami_plugin.errors import ConfigError, KubeletError, PluginError
from hami_plugin.frontends.device_plugin.status_resources import StatusResources
from hami_plugin.frontends.dra.publisher import PREFIX
from hami_plugin.frontends.dra.records import PreparedClaims
from hami_plugin.host.files import list_folder
from hami_plugin.host.state import StateDirectory
from hami_plugin.host.system import CDI_FOLDER
from hami_plugin.kube.api import SLICES, STRATEGIC_PATCH, Api, CommandApi, node_path
from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.checkpoint import CheckpointReader
from hami_plugin.kube.kubelet.folders import plugin_folder, registry_folder
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.model import description, foreign_labels, usage
from hami_plugin.model.claims import ResourceSlice
from hami_plugin.model.conditions import ours as our_conditions
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import Json, Node, Pod
from hami_plugin.schedulers.api import Scheduler, SchedulerKeys
from hami_plugin.text import printable
from hami_plugin.vendors.api import ForgetsDevices
from hami_plugin.vendors.registry import VENDORS, all_schedulers, chosen_scheduler, dra_profiles

FORGET = Option(
    "forget-device",
    text,
    "",
    "do nothing but forget this device, which you have removed from the node for good",
    placeholder="ID",
)
DRY_RUN = Option("dry-run", boolean, False, "only show what would be removed")
OPTIONS = (FORGET, DRY_RUN, *machine.OPTIONS)
SHARED = machine.OPTIONS
EXAMPLE = "cleanup --node-name gpu-7 --dry-run"


def main(flags: Flags, given: argparse.Namespace) -> int:
    if flags[FORGET]:
        _forget(flags)
        return 0
    api = CommandApi(flags[options.KUBECONFIG])
    with machine.open_host(flags) as host:
        every = machine.configured(flags, host)
        resources = machine.survey(flags, every).resources
        records = PreparedClaims(StateDirectory(flags[options.STATE_DIR], host.identity()), host.path(CDI_FOLDER))
    current = Node.parse(api.request("GET", node_path(machine.node_name(flags))))
    if serving := _still_served(flags, resources, current):
        print(printable(f"Nothing was removed: {serving}. Stop that plugin on this node first."))
        return 1
    vendors = {each.name for each in every}
    schedulers = all_schedulers(flags)
    rows = [row for scheduler in schedulers for vendor, row in scheduler.vendor_keys.items() if vendor in vendors]
    keys = [key for key in current.annotations if any(_belongs(key, each, vendors, resources) for each in schedulers)]
    keys += current.annotations.keys() & {
        description.DEVICES,
        description.CORDON,
        description.CLEAR_FAULT,
        usage.OUTSIDE_USE,
        foreign_labels.RECORD,
    }
    labels = [key for vendor in sorted(vendors) for key in description.label_keys(vendor) if key in current.labels]
    labels += foreign_labels.ours(current)
    removed = [*_clean_node(flags, api, current, rows, keys, labels), *_clean_status(flags, api, current, rows)]
    removed += _clean_claims(flags, api, current, records, vendors)
    verb = "Would remove" if flags[DRY_RUN] else "Removed"
    print("\n".join(printable(f"{verb} {name}") for name in removed) or "Nothing to remove.")
    return 0


def _forget(flags: Flags) -> None:
    vendor, device = machine.remembered(flags, flags[FORGET])
    if isinstance(vendor, ForgetsDevices):
        vendor.forget(device.id)  # on a copy, to see whether it can be done
    if any(device.id in (known.id, *known.aliases) for known in vendor.devices()):
        raise ConfigError(
            f"{device.id} cannot be retired alone, because it is part of another device, or later devices "
            "are numbered from it"
        )
    if not flags[DRY_RUN]:
        StateDirectory(flags[options.STATE_DIR]).leave_request(vendor.name, "forget", device.id)
    verb = "would be" if flags[DRY_RUN] else "is"
    print(printable(f"{device.id} {verb} forgotten at the daemon's next poll or start, unless it is still present."))


def _clean_node(
    flags: Flags, api: Api, current: Node, rows: list[SchedulerKeys], keys: list[str], labels: list[str]
) -> list[str]:
    present = {taint.get("key") for taint in current.taints}
    taints = [
        key for row in rows if row.alarm for key in (row.alarm.taint, row.alarm.cordon_taint) if key and key in present
    ]
    patch: Json = {"metadata": {"annotations": dict.fromkeys(keys), "labels": dict.fromkeys(labels)}}
    if taints:
        patch["metadata"]["resourceVersion"] = str(current.version)
        patch["spec"] = {"taints": [taint for taint in current.taints if taint.get("key") not in taints]}
    if (keys or labels or taints) and not flags[DRY_RUN]:
        api.request("PATCH", node_path(current.name), patch)
    return keys + labels + taints


def _clean_status(flags: Flags, api: Api, current: Node, rows: list[SchedulerKeys]) -> list[str]:
    conditions = [row.alarm.condition for row in rows if row.alarm and row.alarm.condition in current.conditions]
    conditions += our_conditions(current.conditions)
    routes = StatusResources(StateDirectory(flags[options.STATE_DIR], read_only=flags[DRY_RUN]))
    amounts = sorted(routes.names)
    pods = map(Pod.parse, api.pages("/api/v1/pods", fieldSelector=f"spec.nodeName={current.name}"))
    if users := [pod.key for pod in pods if not pod.finished and any(map(pod.requesting, amounts))]:
        print(printable(f"Kept {', '.join(amounts)}, which {', '.join(users[:5])} still use; run this again later."))
        amounts = []
    kept = routes.names.difference(amounts)
    amounts += sorted(routes.total_names & current.capacity.keys())  # the kubelet ignores a name that a node lacks
    status: Json = {"conditions": [{"type": name, "$patch": "delete"} for name in conditions]} if conditions else {}
    status |= {"capacity": dict.fromkeys(amounts), "allocatable": dict.fromkeys(amounts)} if amounts else {}
    if status and not flags[DRY_RUN]:
        api.request("PATCH", node_path(current.name) + "/status", {"status": status}, STRATEGIC_PATCH)
        if amounts and not kept:
            routes.forget()
    return conditions + amounts


def _clean_claims(flags: Flags, api: Api, current: Node, records: PreparedClaims, vendors: set[str]) -> list[str]:
    """A container that restarts needs its claim's CDI spec, so those of pods that are still there stay."""
    drivers = {driver.name for vendor in vendors for driver in dra_profiles(vendor)}
    slices = []
    if chosen_scheduler(flags).uses_dra:  # only then has the daemon the right; the kubelet removes them too
        listed = map(ResourceSlice.parse, api.pages(SLICES, fieldSelector=f"spec.nodeName={current.name}"))
        slices = [each.name for each in listed if each.driver in drivers and each.name.startswith(PREFIX)]
    admitted = set(list_folder(flags[options.KUBELET_DIR] / "pods"))
    prepared = [record for record in records.all() if record.driver in drivers]
    ended = [record for record in prepared if admitted.isdisjoint(record.pod_uids)]
    if kept := [record.key for record in prepared if record not in ended]:
        print(printable(f"Kept the claims {', '.join(kept[:5])}, whose pods can end only while the daemon runs."))
    for name in () if flags[DRY_RUN] else slices:
        asyncio.run(api.call_unless_absent("DELETE", f"{SLICES}/{name}"))
    for record in () if flags[DRY_RUN] else ended:
        records.remove(record.name)
    return [*(f"the ResourceSlice {name}" for name in slices), *(f"the record of {each.key}" for each in ended)]


def _belongs(key: str, scheduler: Scheduler, vendors: set[str], resources: list[Resource]) -> bool:
    for vendor in vendors & scheduler.vendor_keys.keys():
        row = scheduler.vendor_keys[vendor]
        if scheduler.has_key(vendor, key, filter(None, (row.register, row.handshake, *row.extras)), resources):
            return True
    return False


def _is_usual(resource: str) -> bool:
    families = [family for scheme in schemes(ConfigView((), Flags(), "", {})) for family in scheme.families]
    names = [name for each in families for name in (each.resource, each.memory_resource, each.core_resource)]
    return resource in names or any(resource.startswith(vendor.resource_prefixes) for vendor in VENDORS.values())


def _still_served(flags: Flags, resources: list[Resource], current: Node) -> str | None:
    root = flags[options.KUBELET_DIR]
    folder = plugin_folder(flags)
    if not folder.is_dir():
        raise PluginError(f"{folder} is missing, so running plugins cannot be seen; run this on the node")
    for each in sockets.others(registry_folder(flags)):
        if each.tag and each.live:
            return f"a DRA driver still listens on {each.name}"
    live = [each for each in sockets.others(folder) if each.live]
    for each in live:
        if each.tag or any(each.matches(resource.rival_sockets) for resource in resources):
            return f"a plugin still listens on {each.name}"

    async def ask() -> dict[str, list[str]]:
        async with contextlib.aclosing(PodResources(root)) as kubelet:
            return await kubelet.allocatable()

    try:
        served = set(asyncio.run(ask()))
    except KubeletError:
        checkpoint = CheckpointReader(folder).read()
        served = {
            name for name in (checkpoint.resources if checkpoint and live else ()) if current.allocatable.get(name)
        }
    # The hardware may be unreadable by now, so the usual resource names count as well.
    offered = {resource.name for resource in resources}
    ours = sorted(served & offered if resources else filter(_is_usual, served))
    return f"a plugin still serves {ours[0]}" if ours else None
