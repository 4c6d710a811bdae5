"""The device plugin's part of the ledger, from the kubelet's checkpoint, the pods and our own answers.

Invariant: the kubelet frees ids lazily, so an entry of its checkpoint counts until its pod is known to have ended.
A uid that the cache lacks has ended only if the watch saw it go, or a list younger than the entry lacks it too.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin import assignments, capacity
from hami_plugin.kube.informer import Informer
from hami_plugin.kube.kubelet.checkpoint import CheckpointReader, Entry
from hami_plugin.kube.kubelet.device_list import device_of
from hami_plugin.kube.kubelet.service import stored_edits
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Share
from hami_plugin.model.devices import Resource, Unit, UnitKind
from hami_plugin.model.pods import Container, Pod
from hami_plugin.schedulers.api import Scheduler
from hami_plugin.text import integer
from hami_plugin.vendors.api import ChoosesCores, ReadsShareSizes, Vendor

Key = tuple[str, str, str]  # pod uid, container, resource


class _Derived(NamedTuple):
    """An allocation with what it came from, so that 110 pods' annotations are not decoded at every call."""

    pod: Pod | None
    resource: Resource
    entry: Entry | None
    allocation: Allocation


def _whole_devices(resource: Resource, edits: ContainerEdits) -> tuple[Share, ...]:
    """Reads from its device files what another plugin gave a container, whose ids mean nothing to us."""
    minors = {integer(re.sub(r"^/dev/[a-z]+", "", path)) for path in edits.device_files}
    devices = [device for device in resource.devices if device.minor in minors]
    return tuple(Share(d.id, cores=(1 << d.shares) - 1, slots=frozenset(range(d.shares))) for d in devices)


def _shares_as_given(vendor: Vendor, resource: Resource, entry: Entry) -> tuple[Share, ...]:
    """Reads an entry's shares from its stored edits, since the settings may have changed since they were made."""
    by_device = {device.id: Unit(i, device, 0) for i in entry.ids if (device := device_of(i, resource.devices_by_name))}
    edits = stored_edits(entry.response) or ContainerEdits()
    shares = []
    for position, unit in enumerate(sorted(by_device.values(), key=lambda unit: unit.device.index)):
        if isinstance(vendor, ReadsShareSizes):
            share = vendor.share_in(edits, unit, position)
        else:
            (share,) = vendor.shares_of(resource, [unit])
        shares.append(capacity.booked(share, entry.resource, unit.id))
    return tuple(shares)


def _shares_with_cores(vendor: ChoosesCores, resource: Resource, entry: Entry) -> tuple[Share, ...]:
    """Reads an entry's devices and cores from its stored edits, since no annotation or id tells which cores it has."""
    shares = vendor.shares_in(stored_edits(entry.response) or ContainerEdits())
    if not capacity.applies_to(resource):
        return shares
    ids = {device.id: i for i in entry.ids if (device := device_of(i, resource.devices_by_name))}
    other_id = min(entry.ids, default="")
    return tuple(capacity.booked(share, entry.resource, ids.get(share.device, other_id)) for share in shares)


def _resource_of(entry: Entry, chosen: Mapping[str, Resource]) -> Resource | None:
    """Finds the resource that an entry's devices are offered under now. A change of settings can rename it."""
    own = chosen.get(entry.resource)
    if own and own.devices_by_name:
        return own
    sized = filter(capacity.applies_to, chosen.values())
    return next((other for other in sized if any(device_of(i, other.devices_by_name) for i in entry.ids[:1])), own)


class CheckpointAllocations:
    """The device plugin's source of allocations for the ledger."""

    def __init__(
        self, scheduler: Scheduler, vendors: Mapping[str, Vendor], pods: Informer[Pod], checkpoint: CheckpointReader
    ) -> None:
        self._scheduler = scheduler
        self._vendors = vendors
        self._pods = pods
        self._checkpoint = checkpoint
        self._allocated: dict[Key, tuple[Share, ...]] = {}  # outranks annotations, which can be edited later
        self._refused: set[str] = set()  # uids
        self._derived: dict[Key, _Derived] = {}
        self._noticed: dict[str, float] = {}  # when each uid of the checkpoint was first seen

    def record(self, request: AllocationRequest) -> None:
        if request.pod and request.container:
            key = request.pod.uid, request.container.name, request.resource.name
            self._allocated[key] = request.shares
            self._derived.pop(key, None)

    def record_refusal(self, pod: Pod) -> None:
        self._refused.add(pod.uid)

    def has_allocated(self, pod: Pod, container: Container, resource: str) -> bool:
        return (pod.uid, container.name, resource) in self._allocated

    def has_answered(self, pod: Pod, container: Container, resource: str) -> bool:
        return pod.uid in self._refused or self.has_allocated(pod, container, resource)

    def is_served(self, pod: Pod, container: Container, resource: str) -> bool:
        return self.has_allocated(pod, container, resource) or (pod.uid, container.name, resource) in self._entries()

    def prune(self) -> None:
        live = {pod.uid for pod in self._pods.items.values() if not pod.finished}
        self._allocated = {key: shares for key, shares in self._allocated.items() if key[0] in live}
        self._derived = {key: derived for key, derived in self._derived.items() if key[0] in live}
        self._refused &= live

    def _entries(self) -> dict[Key, Entry]:
        checkpoint = self._checkpoint.read()
        return checkpoint.entries if checkpoint else {}

    def _live_entries(self) -> Iterator[tuple[Entry, Pod | None]]:
        entries = self._entries()
        pods = {pod.uid: pod for pod in self._pods.items.values()}
        deleted = {pod.uid for pod in self._pods.deleted}
        now = clock.now()
        self._noticed = {uid: self._noticed.get(uid, now) for uid, _, _ in entries}
        for entry in entries.values():
            if pod := pods.get(entry.pod_uid):
                if not pod.finished:
                    yield entry, pod
            elif entry.pod_uid not in deleted and self._pods.listed_at < self._noticed[entry.pod_uid]:
                yield entry, None

    def has_unknown_pods(self) -> bool:
        """Tells whether the checkpoint has pods that the cache lacks, so that a list could free some ids."""
        return any(pod is None for _, pod in self._live_entries())

    def kubelet_ids(self) -> dict[str, frozenset[str]]:
        ids: dict[str, set[str]] = {}
        for entry, _ in self._live_entries():
            ids.setdefault(entry.resource, set()).update(entry.ids)
        return {resource: frozenset(group) for resource, group in ids.items()}

    def stored_edits(self) -> Iterator[ContainerEdits]:
        """Lists the edits that the kubelet keeps for live containers."""
        return filter(None, (stored_edits(entry.response) for entry, _ in self._live_entries()))

    def using(
        self, resources: Mapping[str, Resource], resource: str, ids: Sequence[str]
    ) -> list[tuple[Allocation, ContainerEdits]]:
        """Returns the live containers that have exactly these ids, each with its stored edits."""
        return [
            (self._allocation(entry[:3], resources[resource], resources, pod, entry), edits)
            for entry, pod in self._live_entries()
            if entry.resource == resource and set(entry.ids) == set(ids) and (edits := stored_edits(entry.response))
        ]

    def ids_in_use(self, resources: Mapping[str, Resource]) -> set[str]:
        tallied = {resource.name for resource in resources.values() if resource.unit_kind is UnitKind.TALLY}
        ids = {unit_id for name, group in self.kubelet_ids().items() if name not in tallied for unit_id in group}
        for resource, pod, container in self._scheduled_requests(resources):
            with contextlib.suppress(Refusal):  # then it names no device
                segment = assignments.segment_of(self._scheduler, resources.values(), resource, pod, container)
                ids.update(share.device for share in segment.shares)
        return ids

    def _scheduled_requests(self, resources: Mapping[str, Resource]) -> Iterator[tuple[Resource, Pod, Container]]:
        for pod in (pod for pod in self._pods.items.values() if not pod.finished):
            for container in pod.containers:
                for resource, limit in container.limits.items():
                    if limit > 0 and resource in resources and resources[resource].scheduled:
                        yield resources[resource], pod, container

    def allocations(self, resources: Mapping[str, Resource]) -> Iterator[Allocation]:
        entries = self._entries()
        for resource, pod, container in self._scheduled_requests(resources):
            key = pod.uid, container.name, resource.name
            if key in self._allocated or key in entries or pod.phase == "Running":
                yield self._allocation(key, resource, resources, pod, entries.get(key))
        chosen = {name: r for name, r in resources.items() if not r.scheduled and r.unit_kind is not UnitKind.TALLY}
        if not chosen:
            return
        # Under a scheduler an id is only a token, and says nothing of the device whose name it bears.
        tokens = {name for name, resource in resources.items() if resource.scheduled and resource.devices_by_name}
        for entry, owner in self._live_entries():
            if entry.resource not in tokens and (its_resource := _resource_of(entry, chosen)):
                yield self._allocation(entry[:3], its_resource, resources, owner, entry)

    def _allocation(
        self, key: Key, resource: Resource, resources: Mapping[str, Resource], pod: Pod | None, entry: Entry | None
    ) -> Allocation:
        uid, name, resource_name = key
        cached = self._derived.get(key)
        if cached and cached.pod is pod and cached.resource is resource and cached.entry == entry:
            return cached.allocation
        container = next((known for known in pod.containers if known.name == name), None) if pod else None
        response = entry.response if entry else b""
        folder = assignments.named_folder(uid, name)
        if entry and (nameless := assignments.nameless_folder(entry.ids)).encode() in response:
            folder = nameless
        shares = self._shares(key, resource, resources, pod, container, entry)
        allocation = Allocation(
            vendor=resource.vendor,
            resource=resource_name,
            pod_uid=uid,
            container_name=name,
            shares=shares,
            pod=pod,
            container=container,
            response=response,
            folder=folder,
        )
        self._derived[key] = _Derived(pod, resource, entry, allocation)
        return allocation

    def _shares(
        self,
        key: Key,
        resource: Resource,
        resources: Mapping[str, Resource],
        pod: Pod | None,
        container: Container | None,
        entry: Entry | None,
    ) -> tuple[Share, ...]:
        """Returns the shares as far as they can be read. An assignment that fails the checks still has its devices."""
        vendor = self._vendors[resource.vendor]
        if entry and isinstance(vendor, ChoosesCores) and (given := _shares_with_cores(vendor, resource, entry)):
            return given
        shares: tuple[Share, ...] = ()
        with contextlib.suppress(Refusal):
            if entry and capacity.applies_to(resource):
                shares = _shares_as_given(vendor, resource, entry)
            elif entry and not resource.scheduled and not resource.units_by_id.keys() >= set(entry.ids):
                shares = _whole_devices(resource, stored_edits(entry.response) or ContainerEdits())
            elif entry and not resource.scheduled:
                shares = assignments.chosen(vendor, resource, entry.ids)
            elif key in self._allocated:
                shares = self._allocated[key]
            elif pod and container:
                segment = assignments.segment_of(self._scheduler, resources.values(), resource, pod, container)
                shares = tuple(replace(share, details={}) for share in segment.shares)
                shares = assignments.assigned(vendor, resource, segment, container.limits[resource.name])
        return shares
