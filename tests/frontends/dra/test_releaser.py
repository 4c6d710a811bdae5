"""What a device plugin removes and restores of the DRA daemon that ran before it."""

import asyncio
import shutil

import pytest

from hami_plugin.frontends.dra.publisher import PREFIX
from tests.support.claims import GPUS
from tests.support.clocked import clocked
from tests.support.in_process_dra import InProcessDra

OURS = f"{PREFIX}ours"


@clocked
async def test_it_deletes_only_this_programs_slices_for_its_own_vendors_and_then_stops_looking(bench):
    node = await InProcessDra(bench("t4", vendors="nvidia"), "hami").start()
    node.put_slice(OURS, GPUS)
    node.put_slice("another-programs", GPUS)
    node.put_slice(f"{PREFIX}of-another-vendor", "neuron.aws.com")
    await node.serve()
    assert set(node.slices) == {"another-programs", f"{PREFIX}of-another-vendor"}
    assert len(node.requests("resourceslices?")) == 1


@pytest.mark.parametrize("look_seconds", [0, 2], ids=["alone", "beside a socket that never answers"])
@clocked
async def test_the_slices_stay_until_the_dra_daemon_has_left(bench, look_seconds):
    node = InProcessDra(bench("t4"), "hami")
    node.registry.strangers = lambda _: asyncio.sleep(look_seconds, {})
    node.add_earlier_daemon()
    node.put_slice(OURS, GPUS)
    await asyncio.gather(node.start(), node.serve())
    assert set(node.slices) == {OURS}
    node.peers.clear()
    await node.settle(15)
    assert node.slices == {}


@pytest.mark.parametrize(("status", "left"), [(500, set()), (403, {OURS}), (404, {OURS})])
@clocked
async def test_it_tries_again_after_a_failure_but_not_after_a_refusal(bench, status, left):
    node = await InProcessDra(bench("t4"), "hami").start()
    node.put_slice(OURS, GPUS)
    node.cluster.status = lambda method, path: status if "resourceslices" in path else None
    await node.serve()
    node.cluster.status = lambda method, path: None
    await node.settle(15)
    assert set(node.slices) == left


@clocked
async def test_a_claims_spec_is_restored_while_the_api_server_is_down(bench):
    node = await InProcessDra(bench("t4")).start()
    record = await node.prepare(node.book("p"))
    node = await node.successor("hami")
    await node.start()
    shutil.rmtree(node.specs)
    node.cluster.pods.error = "the API server is down"
    node.cluster.status = lambda method, path: 503
    await node.serve()
    assert [spec.read_bytes() for spec in node.specs.glob("*.json")] == [record.spec()]
