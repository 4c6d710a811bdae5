"""Changes the vNPUs of a simulated machine's first chip, as the runtime or an operator would."""

import contextlib

from hami_plugin.host.state import StateDirectory

ATTACHED, DETACHED = "f" * 12, "0" * 12


@contextlib.contextmanager
def _vnpus(machine):
    with machine.edit() as state:
        yield state["ascend"]["devices"][0]["vnpus"]


def add_vnpu(machine, number, container, status=0, **more):
    with _vnpus(machine) as vnpus:
        vnpus.append({"id": number, "container": container, "status": status, "template": "vir05_1c_16g", **more})


def change_vnpu(machine, number, **fields):
    with _vnpus(machine) as vnpus:
        next(vnpu for vnpu in vnpus if vnpu["id"] == number).update(fields)


def remove_vnpu(machine, number):
    with _vnpus(machine) as vnpus:
        vnpus[:] = [vnpu for vnpu in vnpus if vnpu["id"] != number]


def left(machine):
    return [vnpu["id"] for vnpu in machine.read()["ascend"]["devices"][0]["vnpus"]]


def recorded_as_ours(state_dir):
    """The ids that the daemon has stored as its pods' own."""
    records = StateDirectory(state_dir, read_only=True).file("ascend-vnpus").load()
    return [int(identity.split()[0]) for record in records.values() for identity in record.get("proven", ())]
