"""DRA's part of the ledger. A prepared claim holds its shares until the kubelet gives it back, used or not."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping

from hami_plugin.frontends.dra.records import WHOLE_CLAIM, PreparedClaim, PreparedClaims, PreparedRequest
from hami_plugin.kube.informer import Informer
from hami_plugin.model.devices import Allocation, Problem, Resource
from hami_plugin.model.pods import ClaimUse, Pod

User = tuple[Pod, ClaimUse]


def users_by_claim(pods: Iterable[Pod]) -> dict[str, list[User]]:
    users: dict[str, list[User]] = {}
    for pod in pods:
        for use in () if pod.finished else pod.claims:
            users.setdefault(pod.claim_key(use), []).append((pod, use))
    return users


def users_of(part: PreparedRequest, record: PreparedClaim, users: Iterable[User]) -> list[User]:
    """A container that names no request gets the part for the whole claim, or else every part."""
    takes_unnamed = part.request == WHOLE_CLAIM or record.parts[-1].request != WHOLE_CLAIM
    return [(pod, use) for pod, use in users if use.request == part.request or (takes_unnamed and not use.request)]


class ClaimAllocations:
    """The hold source of the DRA front end."""

    def __init__(self, records: PreparedClaims, pods: Informer[Pod]) -> None:
        self._records = records
        self._pods = pods

    def allocations(self, resources: Mapping[str, Resource]) -> Iterator[Allocation]:
        vendors = {resource.vendor for resource in resources.values()}
        users = users_by_claim(self._pods.items.values())
        for record in (each for each in self._records.all() if each.vendor in vendors):
            for part in record.parts:
                shares = record.shares(part)
                granted = json.dumps(part.vendor_cdi_ids).encode()
                using = users_of(part, record, users.get(record.key, ()))
                for pod, (_, _, container) in using:
                    place = record.vendor, part.resource, pod.uid, container.name
                    yield Allocation(*place, shares, pod, container, granted, part.folder)
                if not using:
                    yield Allocation(record.vendor, part.resource, record.uid, part.request, shares, folder=part.folder)

    def ids_in_use(self, resources: Mapping[str, Resource]) -> set[str]:
        return {each.device for record in self._records.all() for part in record.parts for each in part.booked}


def held_by_claims(records: PreparedClaims, admitted_uids: Callable[[], frozenset[str]]) -> dict[str, Problem]:
    """For a daemon that serves in another way: the vendors whose devices are not free for it yet."""
    prepared = records.all()
    admitted = admitted_uids() if prepared else frozenset()
    message = "its devices are not offered while pods hold them through DRA claims; drain the node"
    return {
        each.vendor: Problem("ServedByClaims", message, each.vendor, blocking=True)
        for each in prepared
        if not admitted.isdisjoint(each.pod_uids)
    }
