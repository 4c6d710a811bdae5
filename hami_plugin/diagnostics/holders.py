"""Finds the pods that hold one device, under any scheduler, from what the API server has."""

from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.diagnostics import claimed
from hami_plugin.diagnostics.report import NodeReport
from hami_plugin.diagnostics.sources import Objects
from hami_plugin.model.description import DeviceSummary
from hami_plugin.model.pods import Pod


class Holders(NamedTuple):
    """The pods that hold a device, and what may keep others from being found."""

    pods: list[Pod]
    unchecked: list[str]


def of_device(objects: Objects, report: NodeReport, device: DeviceSummary) -> Holders:
    """Returns the unfinished pods on a device. A card that is offered only as fixed partitions has those of them."""
    parts = [device]
    if not device.count and device.bus:
        parts += [other for other in report.described.values() if other.bus == device.bus and other.count]
    live = [pod for pod in objects.pods if pod.node == report.node.name and not pod.finished]
    uses = [register.uses[part.id] for register in report.registers for part in parts if part.id in register.uses]
    unchecked = [finding.message for finding in report.findings if finding.code in ("Unparsable", "ClaimsUnread")]
    if not uses:
        unchecked.append(f"{device.id} is not offered, so the pods that still hold it cannot be told from here")
    if any(part.published_as for part in parts):
        uids = _claim_users(objects, report.node.name, parts)
        return Holders([pod for pod in live if pod.uid in uids], unchecked)
    done = {(pod.key, container.name) for pod in live for container in pod.containers if container.done}
    keys = {holder.pod for use in uses for holder in use.holders if (holder.pod, holder.container) not in done}
    return Holders([pod for pod in live if pod.key in keys], unchecked)


def _claim_users(objects: Objects, node: str, parts: Sequence[DeviceSummary]) -> set[str]:
    """Returns the uids of all pods whose claims have one of these devices, other than for monitoring."""
    drivers = claimed.by_class()
    wanted = {(node, drivers[part.resource].name, part.published_as) for part in parts if part.resource in drivers}
    return {
        uid
        for claim in objects.claims.values()
        for result in claim.results
        if (result.pool, result.driver, result.device) in wanted and not result.admin_access
        for uid in claim.pods
    }
