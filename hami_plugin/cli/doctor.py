"""`hami-plugin doctor`. It changes nothing."""

import argparse
import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hami_plugin.cli import machine
from hami_plugin.cli.output import OUTPUT, paragraph, print_json, shown
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.errors import PluginError
from hami_plugin.frontends.device_plugin import widening
from hami_plugin.frontends.device_plugin.first_install import new_vendors
from hami_plugin.frontends.dra.publisher import discover_features
from hami_plugin.frontends.dra.rivals import DevicePlugins, Neighbours, PluginResources, obstacle, other_driver
from hami_plugin.frontends.dra.slices import NO_SHARING
from hami_plugin.host.system import CDI_FOLDER, Host
from hami_plugin.kube.api import Api, CommandApi, node_path
from hami_plugin.kube.kubelet import sockets
from hami_plugin.kube.kubelet.dra_socket import Registry
from hami_plugin.kube.kubelet.folders import plugin_folder, registry_folder
from hami_plugin.kube.kubelet.pod_resources import PodResources
from hami_plugin.kube.kubelet.rivals import Rivals
from hami_plugin.model.pods import Node, Pod
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.vendors import runtimes
from hami_plugin.vendors.api import DetectsSettings, Diagnoses
from hami_plugin.vendors.registry import chosen_scheduler, dra_profiles

OPTIONS = (OUTPUT, *machine.OPTIONS)
SHARED = machine.OPTIONS
EXAMPLE = "doctor -o json"
_STYLES = {"ok": "", "warning": "yellow", "fault": "red"}
_PERMISSIONS = {
    "nodes": ("get", "list", "watch", "patch"),
    "nodes/status": ("patch",),
    "pods": ("get", "list", "watch", "patch"),
    "events": ("create",),
}
_DRA_PERMISSIONS = {
    **_PERMISSIONS,
    "resourceclaims.resource.k8s.io": ("get",),
    "resourceslices.resource.k8s.io": ("list", "watch", "create", "update", "delete"),
}


class Check(NamedTuple):
    """One line of the report."""

    name: str
    status: str  # ok, warning or fault
    message: str


def main(flags: Flags, given: argparse.Namespace) -> int:
    with machine.open_host(flags) as host:
        every = machine.configured(flags, host)
        found = machine.survey(flags, every)
        checks = list(_vendors(every, found))
        if chosen_scheduler(flags).uses_dra:
            folders = {"--kubelet-dir": registry_folder(flags), "--host-root": host.path(CDI_FOLDER)}
            of_dra = list(_dra(flags, host, found))
            checks = [check for check in checks if check.message not in {other.message for other in of_dra}]
            checks += [*_folders(flags, folders), *_cluster(flags, _DRA_PERMISSIONS), *of_dra]
        else:
            checks += [*_kubelet(flags, found), *_folders(flags, {"--kubelet-dir": plugin_folder(flags)})]
            checks += [*_cluster(flags, _PERMISSIONS), *_first_install(flags, every, found)]
    if flags[OUTPUT] == "json":
        print_json({"checks": [check._asdict() for check in checks]})
    else:
        for check in checks:
            status = check.status if check.status == "ok" else check.status.upper()
            print(paragraph(f"{status:<8}{check.name}: {check.message}", style=_STYLES[check.status]))
    return int(any(check.status == "fault" for check in checks))


def _vendors(every: list[ConfiguredVendor], found: machine.Survey) -> Iterator[Check]:
    problems = list(found.problems)
    for configured in every:
        inventory = found.inventories[configured.name]
        if inventory.devices:
            offered = sum(bool(device.shares) for device in inventory.devices)
            message = f"{len(inventory.devices)} devices, {offered} offered"
            yield Check(
                configured.name, "ok" if offered else "fault", message + ("" if offered else "; see its problems")
            )
            problems += configured.vendor.diagnose() if isinstance(configured.vendor, Diagnoses) else []
        if inventory.devices and not configured.error:
            yield Check(f"{configured.name} config", "ok", configured.summary())
            detected = configured.vendor.detected() if isinstance(configured.vendor, DetectsSettings) else []
            for key, value, reason in detected:
                yield Check(f"{configured.name} {key}", "ok", f"{shown(value)} ({reason})")
    for problem in problems:
        grave = problem.blocking or problem.code == "ConfigInvalid"
        yield Check(f"{problem.vendor} {problem.code}", "fault" if grave else "warning", problem.message)


def _kubelet(flags: Flags, found: machine.Survey) -> Iterator[Check]:
    root = flags[options.KUBELET_DIR]
    for name, path, cost in (
        ("kubelet", plugin_folder(flags) / sockets.KUBELET, "nothing can be registered"),
        ("pod resources", root / "pod-resources" / sockets.KUBELET, "pods that arrive together are refused"),
    ):
        if sockets.accepts(path):
            yield Check(name, "ok", f"{path} answers")
        else:
            yield Check(
                name,
                "fault",
                f"{path} does not answer, so {cost}; start the kubelet, run as root, or set --kubelet-dir",
            )

    async def find_rivals() -> Rivals:
        kubelet = PodResources(root)
        rivals = Rivals(plugin_folder(flags), 2**63, kubelet)
        await rivals.survey(found.resources, lambda resource, ids: False)
        await kubelet.aclose()
        return rivals

    rivals = asyncio.run(find_rivals()).current
    drivers = asyncio.run(_neighbours(flags)).drivers
    vendors = sorted({resource.vendor for resource in found.resources})
    by_dra = list(filter(None, (other_driver(dra_profiles(vendor), drivers) for vendor in vendors)))
    for problem in filter(None, [*(rival.problem for rival in rivals.values()), *by_dra]):
        yield Check("rival", "fault", problem.message)
    if not rivals and not by_dra and found.resources:
        yield Check("rival", "ok", "no other plugin serves these resources")


async def _neighbours(flags: Flags) -> Neighbours:
    return await Neighbours.look(Registry(registry_folder(flags), -1), DevicePlugins(flags).listening())


def _dra(flags: Flags, host: Host, found: machine.Survey) -> Iterator[Check]:
    if not sockets.accepts(path := plugin_folder(flags) / sockets.KUBELET):
        yield Check("kubelet", "fault", f"{path} does not answer; start the kubelet, run as root, or set --kubelet-dir")
    if cause := runtimes.why_no_cdi(host):
        yield Check("CDI", "warning", cause)
    api = CommandApi(flags[options.KUBECONFIG])
    try:
        name = machine.node_name(flags)
        features = asyncio.run(discover_features(api, name))
        node = Node.parse(api.request("GET", node_path(name)))
        pods = list(map(Pod.parse, api.pages("/api/v1/pods", fieldSelector=f"spec.nodeName={name}")))
    except PluginError as error:
        yield Check("DRA", "fault", str(error))
        return
    yield Check("DRA", *(("ok", "devices can be shared") if features.sharing else ("warning", NO_SHARING)))
    around = asyncio.run(_neighbours(flags))
    for vendor, inventory in found.inventories.items():
        served = PluginResources(dra_profiles(vendor), inventory.resources)
        if inventory.resources and (problem := obstacle(served, around, DevicePlugins(flags), node, pods)):
            yield Check(f"{vendor} {problem.code}", "fault" if problem.blocking else "warning", problem.message)


def _folders(flags: Flags, more: dict[str, Path]) -> Iterator[Check]:
    for flag, folder in {"--state-dir": flags[options.STATE_DIR], **more}.items():
        nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            yield Check("permissions", "ok", f"{folder} can be written")
        else:
            yield Check(
                "permissions", "fault", f"{folder} cannot be written; run as root, mount it writable, or change {flag}"
            )


def _cluster(flags: Flags, permissions: Mapping[str, Sequence[str]]) -> Iterator[Check]:
    api = CommandApi(flags[options.KUBECONFIG])
    scheduler = chosen_scheduler(flags)
    severity = "fault" if scheduler.vendor_keys or scheduler.uses_dra else "warning"
    try:
        denied = [
            f"{verb} {resource}"
            for resource, verbs in permissions.items()
            for verb in verbs
            if not _allowed(api, resource, verb)
        ]
        if denied:
            yield Check(
                "API access",
                severity,
                f"these credentials may not {', '.join(denied)}; apply the chart's ClusterRole for this --scheduler",
            )
        else:
            api.request("GET", node_path(machine.node_name(flags)))
            yield Check("API access", "ok", "the Node exists, and every permission is there")
    except PluginError as error:
        yield Check("API access", severity, f"{error} (see --kubeconfig and --node-name)")


def _first_install(flags: Flags, every: list[ConfiguredVendor], found: machine.Survey) -> Iterator[Check]:
    """A fault where the daemon holds back for it, and a warning on a node that has served regardless."""
    scheduler = chosen_scheduler(flags)
    if flags[options.ALLOW_WIDENING] or not scheduler.vendor_keys:
        return
    api = CommandApi(flags[options.KUBECONFIG])
    try:
        annotations = Node.parse(api.request("GET", node_path(machine.node_name(flags)))).annotations
    except PluginError:
        return  # the check of API access says why
    for each in every:
        if reason := widening.objection(flags, each, found.resources, scheduler, annotations):
            is_new = each.name in new_vendors(each.vendor.context.state, set() if each.has_served else {each.name})
            yield Check(f"{each.name} ConfigNotFound", "fault" if is_new else "warning", reason)


def _allowed(api: Api, resource: str, verb: str) -> bool:
    name, _, subresource = resource.partition("/")
    name, _, group = name.partition(".")
    review = {
        "spec": {"resourceAttributes": {"group": group, "resource": name, "subresource": subresource, "verb": verb}}
    }
    return bool(
        api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"]["allowed"]
    )
