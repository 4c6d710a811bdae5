"""Keeps the stored claims true to the pods. The kubelet makes no call when a pod joins a claim that is prepared."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from hami_plugin.frontends.dra.allocations import users_by_claim
from hami_plugin.frontends.dra.records import PreparedClaim, PreparedClaims
from hami_plugin.kube.api import claim_path
from hami_plugin.model.claims import ResourceClaim
from hami_plugin.model.devices import Device
from hami_plugin.node.core import NodeCore

log = logging.getLogger(__name__)


async def tidy(core: NodeCore, records: PreparedClaims, vendor: str) -> None:
    """Mends a vendor's stored claims, and reviews those whose devices or pods have changed. Raises PluginError."""
    async with records.lock(vendor):
        records.mend(vendor)
        for record in records.all() if vendor in core.state.probed else ():
            if record.vendor == vendor and not record.outdated and _is_renumbered(record, core.state.devices):
                records.save(replace(record, outdated=True))
    if not core.cluster.pods.synced:
        return
    users = users_by_claim(core.cluster.pods.items.values())
    admitted = core.ledger.admitted_uids()
    for record in (each for each in records.all() if each.vendor == vendor):
        naming = {pod.uid for pod, _ in users.get(record.key, ())}
        if not naming.issubset(record.pod_uids) or not (naming or admitted.intersection(record.pod_uids)):
            await review(core, records, record, naming)


def _is_renumbered(record: PreparedClaim, devices: Sequence[Device]) -> bool:
    """Whether one of a claim's devices has another number than its edits were made for, or has lost its own."""
    minors = {device.id: device.minor for device in devices}
    cards = [device for device in devices if device.vendor == record.vendor and device.listed and not device.parent]
    owners = {card.minor: card.id for card in cards if card.minor is not None}
    parents = {device.id: device.parent for device in devices if device.parent}
    return any(
        minors.get(each.device, each.minor) != each.minor
        or (each.minor in owners and owners[each.minor] != parents.get(each.device, each.device))
        for each in record.devices()
        if each.minor is not None
    )


async def review(core: NodeCore, records: PreparedClaims, record: PreparedClaim, naming: Collection[str]) -> None:
    """Brings a stored claim's pods up to date, and drops it if no kubelet will give it back. Raises PluginError.

    `naming` has the uids of the pods that name it. They may mean a newer claim of that name, as the API server tells.
    """
    raw = await core.cluster.api.call_unless_absent("GET", claim_path(record.key))
    claim = ResourceClaim.parse(raw) if raw else None
    pods = set(core.ledger.admitted_uids().intersection(record.pod_uids))
    if claim and claim.uid != record.uid:
        pods.difference_update(claim.pods)
    elif claim and any(each.pool == core.cluster.node_name for each in claim.results):
        pods.update(naming, claim.pods)
    async with records.lock(record.vendor):
        if record not in records.all():  # it was prepared again or released meanwhile
            return
        if not pods:
            records.remove(record.name)
            log.info("dropped the claim %s, whose pods are gone", record.key)
        elif pods != set(record.pod_uids):
            records.save(replace(record, pod_uids=tuple(sorted(pods))))
