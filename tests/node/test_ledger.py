import asyncio
import base64
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hami_plugin.config.flags import Flags
from hami_plugin.frontends.device_plugin import assignments
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.kube.kubelet.checkpoint import Checkpoint, Entry
from hami_plugin.model.allocation import AllocationRequest, Share
from hami_plugin.model.devices import Device, Resource
from hami_plugin.node.ledger import Ledger
from hami_plugin.node.store import NodeState, Store
from hami_plugin.vendors.api import Vendor
from hami_plugin.vendors.registry import chosen_scheduler
from tests.support.clocked import Cluster, clocked
from tests.support.pods import GPU, gpu_pod, pod


class Plain(Vendor):
    facts = configure = probe = devices = inventory = container_edits = __init__ = lambda *arguments: None


class Books:
    def __init__(self, cluster, folder, scheduled=True):
        self.cluster, self.entries, store = cluster, {}, Store()
        card = Device("nvidia", "card", 0, "", 4, offered_memory_mib=1000)
        self.resource = Resource("nvidia", GPU, "NVIDIA", (card,), scheduled)
        store.swap(NodeState(resources={GPU: self.resource}))
        checkpoint = SimpleNamespace(read=lambda: Checkpoint(self.entries, frozenset()))
        self.source = CheckpointAllocations(chosen_scheduler(Flags()), {"nvidia": Plain()}, cluster.pods, checkpoint)
        self.ledger = Ledger(store, cluster.pods, folder)
        self.ledger.sources.append(self.source)

    def enter(self, uid):
        self.entries[uid, "main", GPU] = Entry(uid, "main", GPU, ("card-0",), "")

    def grant(self, bound, memory):
        self.source.record(
            AllocationRequest(
                resource=self.resource,
                shares=(Share("card", memory),),
                devices=(),
                folder="",
                pod=bound,
                container=bound.containers[0],
            )
        )

    def amounts(self):
        self.cluster.deliver()
        return [[share.memory_mib for share in allocation.shares] for allocation in self.ledger.allocations()]


ASSIGNED = gpu_pod("p", ("card", 100, 0))
HOLDS = {
    "bound and not served": (ASSIGNED, "Pending", False, []),
    "in the checkpoint": (ASSIGNED, "Pending", True, [[100]]),
    "running, with the checkpoint lost": (ASSIGNED, "Running", False, [[100]]),
    "finished": (ASSIGNED, "Succeeded", True, []),
    "on a device that is gone": (gpu_pod("p", ("other", 100, 0)), "Running", True, [[100]]),
    "with no readable assignment": (pod("p", {GPU: 1}), "Running", True, [[]]),
    "asking for none": (pod("p", {GPU: 0}), "Running", False, []),
}


@pytest.mark.parametrize("case", HOLDS)
@clocked
async def test_who_holds_a_scheduled_share(case, tmp_path):
    raw, phase, entered, wanted = HOLDS[case]
    books = Books(await Cluster().connect(), tmp_path)
    bound = books.cluster.bind(raw, phase=phase)
    if entered:
        books.enter(bound.uid)
    assert books.amounts() == wanted
    assert books.ledger.allocations("another vendor") == []


@clocked
async def test_what_was_granted_outranks_the_annotation_until_its_pod_is_gone(tmp_path):
    books = Books(await Cluster().connect(), tmp_path)
    bound = books.cluster.bind(ASSIGNED, phase="Running")
    assert books.amounts() == [[100]]
    books.grant(bound, 700)
    books.source.record_refusal(bound)
    books.source.prune()
    assert books.amounts() == [[700]]
    books.cluster.delete("p")
    assert books.amounts() == []
    books.source.prune()
    assert not books.source.has_answered(bound, bound.containers[0], GPU)
    assert not books.source._derived


@clocked
async def test_a_placed_pod_keeps_its_devices_id_in_use_before_it_is_served(tmp_path):
    books = Books(await Cluster().connect(), tmp_path)
    books.cluster.bind(ASSIGNED)
    assert (books.amounts(), books.ledger.ids_in_use({GPU: books.resource})) == ([], ({"card"}, True))


@pytest.mark.parametrize("proof", ["list", "watch", "finished"])
@clocked
async def test_an_unknown_uid_holds_its_ids_until_it_is_shown_to_have_ended(tmp_path, proof):
    books = Books(await Cluster().connect(), tmp_path, scheduled=False)
    books.enter("stranger")
    assert (books.amounts(), books.source.has_unknown_pods()) == ([[250]], True)
    await asyncio.sleep(1)
    if proof == "list":
        await books.cluster.pods.refresh()
    else:
        books.cluster.bind(ASSIGNED | {"metadata": {"name": "p", "uid": "stranger"}}, phase="Failed")
    if proof == "watch":
        books.cluster.delete("p")
    assert (books.amounts(), books.source.kubelet_ids()) == ([], {})


@clocked
async def test_the_census_waits_for_the_kubelet_and_a_fresh_one_reads_past_the_watch(tmp_path):
    books = Books(await Cluster().connect(), tmp_path)
    (tmp_path / "pods/leaving").mkdir(parents=True)
    unseen, done = books.cluster.bind(ASSIGNED), books.cluster.bind(pod("done", {}), phase="Succeeded")
    (tmp_path / "pods" / done.uid).mkdir()
    assert books.ledger.cached().ended(unseen.uid)
    snapshot = await books.ledger.fresh()
    assert [snapshot.ended(uid) for uid in (unseen.uid, "leaving", done.uid, "gone")] == [False, False, True, True]
    books.cluster.pods.error = "cut"
    assert books.ledger.cached() is None


@pytest.mark.parametrize("nameless", [False, True])
@clocked
async def test_a_hold_follows_its_pod_and_the_kubelets_record(nameless, tmp_path):
    books = Books(await Cluster().connect(), tmp_path)
    bound = books.cluster.bind(ASSIGNED, phase="Running")
    assert books.amounts() == [[100]]
    folder = assignments.nameless_folder(["card-0"]) if nameless else f"{bound.uid}_main"
    response = f"/caches/{folder}".encode()
    books.entries[bound.uid, "main", GPU] = Entry(
        bound.uid, "main", GPU, ("card-0",), base64.b64encode(response).decode()
    )
    (held,) = books.ledger.allocations()
    assert (held.key, held.response, held.folder) == ((bound.uid, "main", GPU), response, folder)
    books.cluster.pods.items[bound.key] = replace(held.pod, terminating=True)
    assert books.ledger.allocations()[0].pod.terminating
