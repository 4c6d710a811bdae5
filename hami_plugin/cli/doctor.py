"""`hami-plugin doctor`. It changes nothing."""

import argparse
import asyncio
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hami_plugin.cli import machine
from hami_plugin.cli.output import OUTPUT, paragraph, print_json
from hami_plugin.cluster.api import Api, node_path
from hami_plugin.config import options
from hami_plugin.config.flags import Flags
from hami_plugin.device_plugin import widening
from hami_plugin.device_plugin.first_install import new_vendors, scheduler_config_maps
from hami_plugin.errors import PluginError
from hami_plugin.kubelet import sockets
from hami_plugin.kubelet.folders import plugin_folder
from hami_plugin.kubelet.pod_resources import PodResources
from hami_plugin.kubelet.rivals import Rivals
from hami_plugin.node.configured import ConfiguredVendor
from hami_plugin.pods import Node
from hami_plugin.schedulers import registry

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


class Check(NamedTuple):
    """One line of the report."""

    name: str
    status: str  # ok, warning or fault
    message: str


def main(flags: Flags, given: argparse.Namespace) -> int:
    with machine.open_host(flags) as host:
        every = machine.configured(flags, host)
        found = machine.survey(flags, every)
        checks = [*_vendors(every, found), *_kubelet(flags, found), *_folders(flags), *_cluster(flags)]
        checks += _first_install(flags, every, found)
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
            problems += [*configured.vendor.prerequisites(), *configured.vendor.runtime_problems()]
        if inventory.devices and not configured.error:
            yield Check(f"{configured.name} config", "ok", configured.summary())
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
        await rivals.survey(found.offers, lambda resource, ids: False)
        await kubelet.aclose()
        return rivals

    rivals = asyncio.run(find_rivals()).current
    for resource, rival in rivals.items():
        yield Check("rival", "fault", f"another plugin ({rival.sockets}) serves {resource}; remove it from this node")
    if not rivals and found.offers:
        yield Check("rival", "ok", "no other plugin serves these resources")


def _folders(flags: Flags) -> Iterator[Check]:
    folders: dict[str, Path] = {
        "--state-dir": flags[options.STATE_DIR],
        "--kubelet-dir": plugin_folder(flags),
    }
    for flag, folder in folders.items():
        nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if nearest.is_dir() and os.access(nearest, os.W_OK):
            yield Check("permissions", "ok", f"{folder} can be written")
        else:
            yield Check(
                "permissions", "fault", f"{folder} cannot be written; run as root, mount it writable, or change {flag}"
            )


def _cluster(flags: Flags) -> Iterator[Check]:
    api = Api(flags[options.KUBECONFIG])
    severity = "fault" if registry.chosen(flags).rows else "warning"
    try:
        denied = [
            f"{verb} {resource}"
            for resource, verbs in _PERMISSIONS.items()
            for verb in verbs
            if not _allowed(api, resource, verb)
        ]
        if denied:
            yield Check(
                "API access",
                severity,
                f"these credentials may not {', '.join(denied)}; apply daemonset.yaml's ClusterRole",
            )
        else:
            api.request("GET", node_path(machine.node_name(flags)))
            yield Check("API access", "ok", "the Node exists, and every permission is there")
    except PluginError as error:
        yield Check("API access", severity, f"{error} (see --kubeconfig and --node-name)")


def _first_install(flags: Flags, every: list[ConfiguredVendor], found: machine.Survey) -> Iterator[Check]:
    """A fault where the daemon holds back for it, and a warning on a node that has served regardless."""
    dialect = registry.chosen(flags)
    if flags[options.ALLOW_WIDENING] or not dialect.rows:
        return
    api = Api(flags[options.KUBECONFIG])
    try:
        annotations = Node.parse(api.request("GET", node_path(machine.node_name(flags)))).annotations
        config_maps = scheduler_config_maps(api, dialect)
    except PluginError:
        return  # the check of API access says why
    for each in every:
        if reason := widening.objection(each, found.offers, dialect, annotations, config_maps):
            is_new = each.name in new_vendors(each.vendor.context.state, set() if each.has_served else {each.name})
            yield Check(f"{each.name} ConfigNotFound", "fault" if is_new else "warning", reason)


def _allowed(api: Api, resource: str, verb: str) -> bool:
    name, _, subresource = resource.partition("/")
    review = {"spec": {"resourceAttributes": {"resource": name, "subresource": subresource, "verb": verb}}}
    return bool(
        api.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"]["allowed"]
    )
