"""The simulated `nvidia-smi mig`, with the placements of an A100 of 40 GB, and its sizes on all but an H100 or H200."""

from collections.abc import Sequence
from typing import NamedTuple

from hami_plugin.host.processes import Answer
from hami_plugin.vendors.simulator import State, uuid_of


class Profile(NamedTuple):
    """One size of instance, and where it can lie."""

    name: str
    gib: float
    multiprocessors: int
    starts: tuple[int, ...]
    size: int


PROFILES = {
    19: Profile("1g.5gb", 4.75, 14, (0, 1, 2, 3, 4, 5, 6), 1),
    15: Profile("1g.10gb", 9.62, 14, (0, 2, 4, 6), 2),
    14: Profile("2g.10gb", 9.75, 28, (0, 2, 4), 2),
    9: Profile("3g.20gb", 19.62, 42, (0, 4), 4),
    5: Profile("4g.20gb", 19.62, 56, (0,), 4),
    0: Profile("7g.40gb", 39.38, 98, (0,), 8),
}
_H100_SIZES = {19: ("1g.10gb", 9.75), 15: ("1g.20gb", 19.62), 14: ("2g.20gb", 19.62), 9: ("3g.40gb", 39.5)}
_H100_SIZES |= {5: ("4g.40gb", 39.5), 0: ("7g.80gb", 79.25)}
_H200_SIZES = {19: ("1g.18gb", 16.0), 15: ("1g.35gb", 32.5), 14: ("2g.35gb", 32.5), 9: ("3g.71gb", 69.75)}
_H200_SIZES |= {5: ("4g.71gb", 69.75), 0: ("7g.141gb", 140.0)}


def profiles(gpu: State) -> dict[int, Profile]:
    sizes = _H100_SIZES if "H100" in gpu["name"] else _H200_SIZES if "H200" in gpu["name"] else {}
    return {number: PROFILES[number]._replace(name=name, gib=gib) for number, (name, gib) in sizes.items()} or PROFILES


def devices(gpu: State) -> list[tuple[str, State]]:
    """Returns the instances that have a compute instance, with their UUIDs."""
    usable = [instance for instance in gpu["instances"] if instance["compute"]]
    usable.sort(key=lambda instance: instance["id"])
    return [(f"MIG-{uuid_of(gpu['uuid'], instance['id'])}", instance) for instance in usable]


def _create(number: int, gpu: State, request: str, with_compute: bool) -> Answer:
    profile_id, _, wanted = request.partition(":")
    profile = profiles(gpu)[int(profile_id)]
    taken = {other["start"] + i for other in gpu["instances"] for i in range(PROFILES[other["profile"]].size)}
    starts = [start for start in profile.starts if wanted in ("", str(start))]
    free = [start for start in starts if taken.isdisjoint(range(start, start + profile.size))]
    if not free:
        message = f"Unable to create a GPU instance on GPU {number} using profile {request}: Insufficient Resources\n"
        return Answer(19, message)
    # As on a real card, the id follows from the size and the place.
    instance = {"id": {1: 7, 2: 3, 4: 1, 8: 0}[profile.size] + free[0] // profile.size, "profile": int(profile_id)}
    gpu["instances"].append(instance := instance | {"start": free[0], "compute": False, "busy": False})
    used = f"using profile MIG {profile.name}"
    text = f"Successfully created GPU instance ID {instance['id']:2} on GPU {number:2} {used} (ID {profile_id})\n"
    if with_compute and gpu.get("compute_fails"):
        return Answer(19, text + "Failed to create compute instances: Insufficient Resources\n")
    if with_compute:
        instance["compute"] = True
        text += (
            f"Successfully created compute instance ID  0 on GPU {number:2} GPU instance ID {instance['id']:2} {used}\n"
        )
    return Answer(0, text)


def _destroy(gpu: State, instance_id: str, whole: bool) -> Answer:
    instance = next((other for other in gpu["instances"] if str(other["id"]) == instance_id), None)
    if instance is None or not (whole or instance["compute"]):
        return Answer(6, "Failed to destroy instances: Not Found\n")
    if instance["busy"] or (whole and instance["compute"]):
        return Answer(19, "Failed to destroy instances: In use by another client\n")
    instance["compute"] = False
    if whole:
        gpu["instances"].remove(instance)
    return Answer(0, "Successfully destroyed the instance\n")


def run(number: int, gpu: State, arguments: Sequence[str]) -> Answer:
    given = dict(zip(arguments, [*arguments[1:], ""], strict=True))
    if not gpu["mig"]:
        return Answer(6, "No MIG-enabled devices found.\n")
    if "-cgi" in given:
        return _create(number, gpu, given["-cgi"], "-C" in given)
    if "-dci" in given or "-dgi" in given:
        return _destroy(gpu, given["-gi"], "-dgi" in given)
    if "-lgip" in given:
        lines = [
            f"| {number:3}  MIG {profile.name:<12} {i:3}   {len(profile.starts)}/{len(profile.starts)}"
            f"   {profile.gib:.2f}   No   {profile.multiprocessors}   0   0 |"
            for i, profile in profiles(gpu).items()
        ]
    elif "-lgipp" in given:
        lines = [
            f"GPU {number:2} Profile ID {i:2} Placements: {{{','.join(map(str, profile.starts))}}}:{profile.size}"
            for i, profile in profiles(gpu).items()
        ]
    else:
        lines = [
            f"| {number:3}  MIG {profile.name:<12} {instance['profile']:3}  {instance['id']:5}"
            f"   {instance['start']}:{profile.size}   |"
            for instance in gpu["instances"]
            for profile in [profiles(gpu)[instance["profile"]]]
        ]
    return Answer(0, "\n".join(lines) + "\n") if lines else Answer(6, "No GPU instances found: Not Found\n")
