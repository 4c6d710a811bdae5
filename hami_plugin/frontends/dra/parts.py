"""Turns a claim's results into checked shares, and their container edits into a record. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra import sharing
from hami_plugin.frontends.dra.allocations import User
from hami_plugin.frontends.dra.pools import Pool
from hami_plugin.frontends.dra.records import JOINED_BY, WHOLE_CLAIM, AllocatedDevice, PreparedRequest, booking
from hami_plugin.model import topology
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Share
from hami_plugin.model.claims import Result
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.api import Vendor

DEVICES_VARIABLE = "HAMI_PLUGIN_DEVICES"


def shares_of(pool: Pool, uid: str, results: Sequence[Result], allocations: Sequence[Allocation]) -> dict[int, Share]:
    """Returns each result's share by its position. Raises Refusal.

    A claim that is prepared again keeps its devices and cores, since its containers may be running on them.
    """
    by_id = pool.resource.devices_by_name
    by_name = {pool.names[device.id]: device for device in by_id.values()}
    held = {share.booking: share for allocation in allocations for share in allocation.shares}
    shares = {}
    for result in results:
        if result.admin_access:
            raise Refusal(
                "it asks for adminAccess, which this driver does not support; remove adminAccess from the claim"
            )
        name = booking(uid, result.position)
        earlier = held.pop(name, None)
        if not (device := by_id.get(earlier.device if earlier else "") or by_name.get(result.device)):
            raise Refusal(
                f"this node has no device {excerpt(result.device)}; check its DeviceClass, or create the pod again"
            )
        taken = frozenset(slot for each in held.values() if each.device == device.id for slot in each.slots)
        if earlier and earlier.device == device.id and len(earlier.slots) == 1:
            taken |= frozenset(range(device.offered_cores)) - earlier.slots
        held[name] = shares[result.position] = replace(pool.driver.share(device, result.consumed, taken), booking=name)
    return shares


def request_of(pool: Pool, vendor: Vendor, shares: Sequence[Share], folder: str) -> AllocationRequest:
    """Checks that one container can use these shares together, and sorts them as it counts its devices."""
    devices = {device.id: device for device in pool.resource.devices}
    shares = sorted(shares, key=lambda share: devices[share.device].index)
    chosen = tuple(devices[share.device] for share in shares)
    resource, count = pool.driver.vetting_terms(pool.resource, shares)
    if twice := [name for name, number in Counter(device.id for device in chosen).items() if number > 1]:
        raise Refusal(
            f"one container would get two shares of {twice[0]}; ask for one larger share, "
            "or for amounts of which a device cannot hold two"
        )
    if not topology.allows(resource.shape, resource.devices, chosen):
        raise Refusal(
            f"this hardware can run a job only on {resource.shape.value}, and the claim was allocated the devices "
            f"{[device.index for device in chosen]}; add a matchAttribute constraint on a link group"
        )
    return AllocationRequest(
        resource=resource,
        shares=vendor.validate_shares(resource, shares, count),
        devices=chosen,
        folder=folder,
        reusable=True,
    )


def parts_of(
    uid: str,
    groups: Mapping[str, tuple[AllocationRequest, ContainerEdits]],
    results: Sequence[Result],
    users: Sequence[User],
) -> tuple[PreparedRequest, ...]:
    """Returns what is stored of each group of requests. Raises Refusal if a container's groups would collide."""
    by_booking = {booking(uid, result.position): result for result in results}
    combined = sharing.combined_groups({group: edits for group, (_, edits) in groups.items()}, users)
    made = []
    for group, (request, edits) in groups.items():
        pairs = zip(request.shares, request.devices, strict=True)
        booked = tuple(_allocated_device(share, device, by_booking[share.booking]) for share, device in pairs)
        # A container that gets several groups would find only one group's devices in the usual variable.
        suffix = f"_{booked[0].position}" if group in combined else ""
        cdi = _cdi_edits(edits, {DEVICES_VARIABLE + suffix: ",".join(device.id for device in request.devices)})
        vendor_ids = tuple(edits.cdi_devices)
        made.append(PreparedRequest(group, request.resource.name, request.folder, booked, cdi, vendor_ids))
    return tuple(made)


def _allocated_device(share: Share, device: Device, result: Result) -> AllocatedDevice:
    return AllocatedDevice(
        position=result.position,
        name=result.device,
        share_id=result.share_id,
        device=share.device,
        memory_mib=share.memory_mib,
        cores=share.cores,
        slots=tuple(sorted(share.slots)),
        details=dict(share.details),
        minor=device.minor,
    )


def _cdi_edits(edits: ContainerEdits, more_env: dict[str, str]) -> Json:
    return {
        "env": [f"{name}={value}" for name, value in (edits.env | edits.forced_env | more_env).items()],
        "mounts": [
            {"hostPath": outside, "containerPath": inside, "options": ["rbind", "ro" if read_only else "rw"]}
            for inside, outside, read_only in edits.mounts
        ],
        "deviceNodes": [{"path": inside, "hostPath": outside} for inside, outside in edits.device_files.items()],
    }


def folder_name(uid: str, group: str) -> str:
    return f"claim_{uid}" if group == WHOLE_CLAIM else f"claim_{uid}_{group.partition(JOINED_BY)[0]}"
