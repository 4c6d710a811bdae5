"""Calls that overlap, in one daemon or in the two of an upgrade, leave the stored claims true."""

import asyncio
from dataclasses import replace

from hami_plugin.errors import Refusal
from hami_plugin.frontends.dra import upkeep
from tests.support.claims import GPUS, claiming_pod, user
from tests.support.clocked import clocked
from tests.support.in_process_dra import InProcessDra, share


async def while_the_claim_is_read(node, call):
    """Starts a call, and returns its task once the answer about the claim is on its way."""
    node.cluster.deliver()
    node.cluster.delay = lambda method, path: 5 if "resourceclaims" in path else 0
    task = asyncio.create_task(call)
    await asyncio.sleep(1)
    node.cluster.delay = lambda method, path: 0
    assert not task.done()
    return task


@clocked
async def test_of_two_claims_that_arrive_together_for_the_same_memory_only_one_is_served(bench, monkeypatch):
    node = await InProcessDra(bench("t4")).start()
    vendor = node.core.runners["nvidia"].vendor
    make_edits = vendor.container_edits

    async def slow_edits(*arguments):
        await asyncio.sleep(1)
        return await make_edits(*arguments)

    monkeypatch.setattr(vendor, "container_edits", slow_edits)
    calls = [node.prepare(node.book(name, share("10000Mi"))) for name in "pq"]
    served, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert node.records.all() == [served]
    assert isinstance(refused, Refusal) and "20000 MiB where it has" in str(refused)


@clocked
async def test_prepare_and_unprepare_wait_for_the_other_daemons_lock(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p")
    async with node.locked_out(node.prepare(ref)):
        assert not node.record(ref)
    async with node.locked_out(node.preparer.unprepare(GPUS, ref)):
        assert node.record(ref)
    assert not node.record(ref)


@clocked
async def test_a_spec_that_the_other_daemon_is_removing_is_not_restored(bench):
    node = await InProcessDra(bench("t4")).start()
    record = await node.prepare(node.book("p"))
    next(node.specs.glob("*.json")).unlink()
    async with node.locked_out(node.tidy()):
        (node.records.folder / f"{record.name}.json").unlink()
    assert node.records.all() == []


@clocked
async def test_a_review_waits_for_the_other_daemons_lock(bench):
    node = await InProcessDra(bench("t4")).start()
    record = await node.prepare(node.book("p"))
    async with node.locked_out(upkeep.review(node.core, node.records, record, {"guest"})):
        assert node.records.all() == [record]
    assert "guest" in node.record(record).pod_uids


@clocked
async def test_a_review_does_not_bring_back_a_claim_that_was_released_meanwhile(bench):
    node = await InProcessDra(bench("t4")).start()
    await node.prepare(ref := node.book("p"))
    node.admit(claiming_pod("guest", user("p")))
    review = await while_the_claim_is_read(node, node.tidy())
    await node.preparer.unprepare(GPUS, ref)
    await review
    assert node.records.all() == []


@clocked
async def test_a_review_does_not_drop_a_claim_that_was_prepared_again_meanwhile(bench):
    node = await InProcessDra(bench("t4")).start()
    first = node.admit(claiming_pod("p"))
    await node.prepare(ref := node.book("p", pods=[first]))
    allocation = node.store.objects["resourceclaims"]["p"]["status"]["allocation"]
    node.end(first)
    node.store.patch("resourceclaims", "p", {"status": None})
    review = await while_the_claim_is_read(node, node.tidy())

    second = node.admit(claiming_pod("next", user("p")))
    reserved = [{"resource": "pods", "name": second.name, "uid": second.uid}]
    node.store.patch("resourceclaims", "p", {"status": {"allocation": allocation, "reservedFor": reserved}})
    await node.prepare(ref)
    await review
    assert [record.pod_uids for record in node.records.all()] == [(second.uid,)]


@clocked
async def test_a_renewal_does_not_bring_back_a_claim_that_was_released_meanwhile(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p")
    node.records.save(replace(await node.prepare(ref), outdated=True))
    renewal = await while_the_claim_is_read(node, node.preparer.misused("nvidia"))
    await node.preparer.unprepare(GPUS, ref)
    assert (await renewal, node.records.all()) == ([], [])


@clocked
async def test_a_renewal_does_not_overwrite_a_claim_that_was_prepared_again_meanwhile(bench):
    node = await InProcessDra(bench("t4")).start()
    ref = node.book("p")
    node.records.save(replace(await node.prepare(ref), outdated=True))
    renewal = await while_the_claim_is_read(node, node.preparer.misused("nvidia"))
    second = node.admit(claiming_pod("next", user("p")))
    reserved = [{"resource": "pods", "name": second.name, "uid": second.uid}]
    node.store.patch("resourceclaims", "p", {"status": {"reservedFor": reserved}})
    await node.prepare(ref)
    assert (await renewal, node.record(ref).pod_uids) == ([], (second.uid,))
