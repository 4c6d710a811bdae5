"""From a claim's results to checked shares, and from a grant to CDI edits. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra.allocations import User
from hami_plugin.frontends.dra.records import WHOLE_CLAIM, AllocatedDevice, PreparedClaim, PreparedRequest, booking
from hami_plugin.model import topology
from hami_plugin.model.allocation import Allocation, AllocationRequest, ContainerEdits, Share
from hami_plugin.model.claims import Result
from hami_plugin.model.devices import Device, Resource
from hami_plugin.model.pods import Json
from hami_plugin.text import excerpt
from hami_plugin.vendors.api import Vendor
from hami_plugin.vendors.dra import DraProfile

DEVICES_VARIABLE = "HAMI_PLUGIN_DEVICES"


def shares_of(
    driver: DraProfile, resource: Resource, uid: str, results: Sequence[Result], allocations: Sequence[Allocation]
) -> dict[int, Share]:
    """By position. A claim that is prepared again keeps its cores, since its containers may be running on them."""
    devices = {driver.device_name(device): device for device in resource.devices if device.shares}
    held = {share.booking: share for allocation in allocations for share in allocation.shares}
    shares = {}
    for result in results:
        if result.admin_access:
            raise Refusal("it asks for adminAccess, which this driver does not give; ask for a share")
        if not (device := devices.get(result.device)):
            raise Refusal(
                f"this node has no device {excerpt(result.device)}; check its DeviceClass, or create the pod again"
            )
        name = booking(uid, result.position)
        earlier = held.pop(name, None)
        taken = frozenset(slot for each in held.values() if each.device == device.id for slot in each.slots)
        if earlier and earlier.device == device.id and len(earlier.slots) == 1:
            taken |= frozenset(range(device.offered_cores)) - earlier.slots
        held[name] = shares[result.position] = replace(driver.share(device, result.consumed, taken), booking=name)
    return shares


def claim_of(
    driver: DraProfile, vendor: Vendor, resource: Resource, shares: Sequence[Share], folder: str
) -> AllocationRequest:
    """Results come in the order of the slices, and a container counts its devices by index."""
    devices = {device.id: device for device in resource.devices}
    shares = sorted(shares, key=lambda share: devices[share.device].index)
    chosen = tuple(devices[share.device] for share in shares)
    resource, count = driver.vetting_terms(resource, shares)
    if twice := [name for name, number in Counter(device.id for device in chosen).items() if number > 1]:
        raise Refusal(
            f"one container would get two shares of {twice[0]}; ask for one larger share, "
            "or for amounts of which a device cannot hold two"
        )
    if not topology.allows(resource.shape, resource.devices, chosen):
        raise Refusal(
            f"this hardware runs a job only on {resource.shape.value}, and it was booked the devices "
            f"{[device.index for device in chosen]}; add a matchAttribute constraint on a link group"
        )
    return AllocationRequest(
        resource=resource,
        shares=vendor.validate_shares(resource, shares, count),
        devices=chosen,
        folder=folder,
        reusable=True,
    )


def check_mentions(key: str, requests: set[str], users: Sequence[User], siblings: Sequence[PreparedClaim]) -> None:
    """A container's variables from two sources would collide. `siblings` are the vendor's other prepared claims."""
    for pod, use in users:
        if use.request and use.request not in requests:
            continue
        named = {(pod.claim_key(each), each.request) for each in pod.claims if each.container == use.container}
        if (key, "") not in named and sum((key, request) in named for request in requests) > 1:
            raise Refusal(f"the container {use.container.name} names several of its requests; name the whole claim")
        for other in siblings:
            if any((other.key, request) in named for request in ("", *(part.request for part in other.parts))):
                raise Refusal(
                    f"the container {use.container.name} also gets {other.vendor} devices from {other.key}, and their "
                    "settings would collide; ask for them in one claim, of one DeviceClass"
                )


def _edits(edits: ContainerEdits, devices: Sequence[Device]) -> Json:
    env = edits.env | edits.forced_env | {DEVICES_VARIABLE: ",".join(device.id for device in devices)}
    return {
        "env": [f"{name}={value}" for name, value in env.items()],
        "mounts": [
            {"hostPath": outside, "containerPath": inside, "options": ["rbind", "ro" if read_only else "rw"]}
            for inside, outside, read_only in edits.mounts
        ],
        "deviceNodes": [{"path": inside, "hostPath": outside} for inside, outside in edits.device_files.items()],
    }


def part_of(
    request: str, claim: AllocationRequest, edits: ContainerEdits, results: Mapping[str, Result]
) -> PreparedRequest:
    """`results` are by booking."""
    booked = tuple(
        AllocatedDevice(
            (result := results[share.booking]).position,
            result.device,
            result.share_id,
            share.device,
            share.memory_mib,
            share.cores,
            tuple(sorted(share.slots)),
            dict(share.details),
        )
        for share in claim.shares
    )
    return PreparedRequest(
        request, claim.resource.name, claim.folder, booked, _edits(edits, claim.devices), tuple(edits.cdi_devices)
    )


def folder_name(uid: str, request: str) -> str:
    return f"claim_{uid}" if request == WHOLE_CLAIM else f"claim_{uid}_{request}"
