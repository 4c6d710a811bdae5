"""DRA's part of the ledger. A prepared claim holds its shares until the kubelet gives it back, used or not."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping

from hami_plugin.frontends.dra.records import WHOLE_CLAIM, PreparedClaim, PreparedClaims, PreparedRequest
from hami_plugin.kube.informer import Informer
from hami_plugin.model.allocation import Allocation
from hami_plugin.model.devices import Resource
from hami_plugin.model.pods import ClaimUse, Pod

User = tuple[Pod, ClaimUse]


def users_by_claim(pods: Iterable[Pod]) -> dict[str, list[User]]:
    users: dict[str, list[User]] = {}
    for pod in pods:
        for use in () if pod.finished else pod.claims:
            users.setdefault(pod.claim_key(use), []).append((pod, use))
    return users


def users_of(part: PreparedRequest, record: PreparedClaim, users: Iterable[User]) -> list[User]:
    """Returns the containers that get a part. One that names no request gets the whole claim's, or else every part."""
    takes_unnamed = part.request == WHOLE_CLAIM or record.parts[-1].request != WHOLE_CLAIM
    using = {
        (pod.uid, use.container.name): (pod, use)
        for pod, use in users
        if pod.uid in record.pod_uids and (use.request in part.requests if use.request else takes_unnamed)
    }
    return list(using.values())


class ClaimAllocations:
    """Derives the allocations of the DRA front end from its stored claims and the pods."""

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
                allocation = functools.partial(
                    Allocation, vendor=record.vendor, resource=part.resource, shares=shares, folder=part.folder
                )
                for pod, use in using:
                    yield allocation(
                        pod_uid=pod.uid,
                        container_name=use.container.name,
                        pod=pod,
                        container=use.container,
                        response=granted,
                    )
                if not using:
                    yield allocation(pod_uid=record.uid, container_name=part.request)

    def ids_in_use(self, resources: Mapping[str, Resource]) -> set[str]:
        return {each.device for record in self._records.all() for each in record.devices()}
