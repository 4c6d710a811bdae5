"""A daemon that hands over to another holds off new pods, and opens nothing again once it is leaving."""

import asyncio

from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode
from tests.support.pods import GPU, LOCK


async def beside_a_peer(bench):
    node = await InProcessNode(bench("t4")).start()
    node.endpoints.shared_with_peer.return_value = [GPU]
    return node


@clocked
async def test_the_node_is_locked_while_the_kubelet_has_no_plugin(bench):
    node, locked = await beside_a_peer(bench), []
    node.endpoints.leave_to_peer.side_effect = lambda kubelet: locked.append(LOCK in node.cluster.annotations)
    await node.plugin.stop()
    assert (locked, LOCK in node.cluster.annotations) == ([True], False)


@clocked
async def test_a_daemon_without_a_peer_takes_no_lock(bench):
    node = await InProcessNode(bench("t4")).start()
    node.cluster.calls.clear()
    await node.plugin.stop()
    assert not node.requests("PATCH", "/nodes/")


@clocked
async def test_no_endpoint_is_opened_again_by_a_pass_that_is_under_way_or_comes_later(bench):
    node = await beside_a_peer(bench)
    node.core.ownership.finders.append(lambda: asyncio.sleep(5, []))
    node.cluster.annotate({"hami.io/device-cordon": node.core.state.devices[0].id})
    await asyncio.sleep(1)
    await node.plugin.stop()
    node.endpoints.keep_open.reset_mock()
    node.cluster.annotate({"hami.io/device-cordon": None})
    await asyncio.sleep(30)
    node.endpoints.keep_open.assert_not_called()
