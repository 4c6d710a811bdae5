"""The stored claims follow their pods and devices between the kubelet's calls."""

import asyncio
import os
from dataclasses import replace

from tests.support.claims import claiming_pod, user
from tests.support.clocked import clocked
from tests.support.in_process_dra import InProcessDra, share


def renumbered(record, **changes):
    """Returns the record as if its edits had been made when its card had another minor."""
    (part,) = record.parts
    return replace(record, parts=(replace(part, booked=(replace(part.booked[0], minor=9),)),), **changes)


def watch_for_writes(folder):
    """Returns a function that tells whether a file in the folder has been made, replaced or removed since."""
    os.utime(folder, (0, 0))
    return lambda: folder.stat().st_mtime != 0


@clocked
async def test_a_claim_in_steady_use_costs_no_request_and_no_write(bench):
    node = await InProcessDra(bench("t4")).start()
    await node.prepare(node.book("p"))
    has_written = watch_for_writes(node.specs)
    node.cluster.calls.clear()
    await node.tidy()
    assert await node.preparer.misused("nvidia") == []
    assert (node.requests("resourceclaims"), has_written()) == ([], False)


@clocked
async def test_a_claim_that_is_reserved_for_a_pod_which_has_not_come_is_kept_as_it_is(bench):
    node = await InProcessDra(bench("t4")).start()
    pod = node.admit(claiming_pod("p"))
    record = await node.prepare(node.book("p", pods=[pod]))
    node.end(pod)
    has_written = watch_for_writes(node.specs)
    await node.tidy()
    assert (node.records.all(), has_written()) == ([record], False)


@clocked
async def test_a_renumbered_claim_is_marked_once(bench):
    node = await InProcessDra(bench("t4")).start()
    node.records.save(record := renumbered(await node.prepare(node.book("p"))))
    await node.tidy()
    has_written = watch_for_writes(node.specs)
    await node.tidy()
    assert (node.records.all(), has_written()) == ([replace(record, outdated=True)], False)


@clocked
async def test_one_vendors_pass_leaves_alone_the_claims_that_are_under_anothers_lock(bench):
    node = await InProcessDra(bench("t4")).start()
    record = renumbered(await node.prepare(node.book("p")), vendor="ascend", pod_uids=("gone",))
    node.records.save(record)
    node.delete("resourceclaims", "p")
    await node.tidy()
    assert node.records.all() == [record]


@clocked
async def test_no_claim_is_dropped_before_the_pods_are_known(bench):
    node = await InProcessDra(bench("t4")).start()
    pod = node.admit(claiming_pod("p"))
    record = await node.prepare(node.book("p", pods=[pod]))
    node.end(pod)
    node.delete("resourceclaims", "p")
    node = await node.successor()
    await node.tidy()
    assert node.records.all() == [record]
    await node.cluster.connect()
    await node.tidy()
    assert node.records.all() == []


@clocked
async def test_the_pods_of_a_newer_claim_of_the_same_name_do_not_keep_the_old_one(bench):
    node = await InProcessDra(bench("t4")).start()
    first = node.admit(claiming_pod("p"))
    old = await node.prepare(node.book("p", share("10000Mi"), pods=[first]))
    ref = node.book("p", share("10000Mi"), pods=[node.admit(claiming_pod("next", user("p")))])
    await node.tidy()
    assert node.records.all() == [old]
    node.end(first)
    assert [await node.prepare(ref)] == node.records.all()


@clocked
async def test_a_pod_that_was_counted_for_a_claim_is_taken_off_it_when_it_turns_out_to_mean_a_namesake(bench):
    node = await InProcessDra(bench("t4")).start()
    pod = node.admit(claiming_pod("p"))
    await node.prepare(node.book("p", pods=[pod]))
    assert [await node.prepare(node.book("p", pods=[pod]))] == node.records.all()


@clocked
async def test_a_claim_that_has_moved_to_another_node_is_dropped(bench):
    node = await InProcessDra(bench("t4")).start()
    pod = node.admit(claiming_pod("p"))
    await node.prepare(node.book("p", pods=[pod]))
    node.end(pod)
    node.store.objects["resourceclaims"]["p"]["status"]["allocation"]["devices"]["results"][0]["pool"] = "node-2"
    await node.tidy()
    assert node.records.all() == []


@clocked
async def test_an_outdated_claim_is_renewed_at_once_although_one_of_its_pods_has_left(bench):
    node = await InProcessDra(bench("t4")).start()
    record = await node.prepare(node.book("p"))
    record = replace(record, pod_uids=(*record.pod_uids, "gone"))
    node.records.save(replace(record, outdated=True))
    assert (await node.preparer.misused("nvidia"), node.records.all()) == ([], [record])


@clocked
async def test_a_claim_is_judged_only_for_its_own_vendor_and_only_if_its_driver_is_known(bench):
    node = await InProcessDra(bench("t4")).start()
    record = replace(await node.prepare(node.book("p")), outdated=True)
    node.records.save(record)
    node.records.save(replace(record, driver="gpu.example.com"))
    node.delete("resourceclaims", "p")
    assert await node.preparer.misused("ascend") == []
    assert await node.preparer.misused("nvidia") == [(record, "it has been deleted; create the pod again")]


@clocked
async def test_a_claim_is_not_blamed_for_a_first_probe_that_is_slow_after_a_driver_reload(bench, monkeypatch):
    node = await InProcessDra(bench("t4")).start()
    node.records.save(replace(await node.prepare(node.book("p")), outdated=True))
    node = await node.successor()
    node.bench.machine.reload_driver("nvidia")
    monkeypatch.setattr(node.bench.host, "execute", lambda *_: asyncio.sleep(1000))
    await node.start()
    assert await node.preparer.misused("nvidia") == []


@clocked
async def test_remembered_device_numbers_outdate_no_claim(bench, monkeypatch):
    node = await InProcessDra(bench("t4")).start()
    node.records.save(record := renumbered(await node.prepare(node.book("p"))))
    node = await node.successor()
    monkeypatch.setattr(node.bench.host, "execute", lambda *_: asyncio.sleep(1000))
    await node.start()
    await node.tidy()
    assert node.core.state.devices and node.records.all() == [record]


@clocked
async def test_a_pod_that_names_a_newer_claim_of_the_same_name_is_no_user_of_the_old_one(bench):
    node = await InProcessDra(bench("t4")).start()
    first = node.admit(claiming_pod("p"))
    await node.prepare(node.book("p", pods=[first]))
    second = node.admit(claiming_pod("next", user("p", "gpu")))
    node.book("p", {"driver": "nic.example.com", "request": "nic", "device": "eth0"}, pods=[second])
    await node.tidy()
    assert await node.preparer.misused("nvidia") == []
    assert [allocation.pod_uid for allocation in node.core.ledger.allocations()] == [first.uid]
    assert (await node.prepare(node.book("gpu", pods=[second]))).pod_uids == (second.uid,)
