"""What the writer of the Node does when the API server refuses, fails or lags."""

import asyncio

import pytest

from hami_plugin.model.description import DesiredNode
from hami_plugin.node.writer import NodeWriter
from hami_plugin.schedulers import handshake
from tests.support.clocked import Cluster, clocked


async def writer_of(desired_node):
    cluster = await Cluster().connect()
    writer = NodeWriter(cluster, handshake, lambda problems: None)
    writer.want(desired_node)
    cluster.calls.clear()
    return cluster, writer


def fail_once(cluster, status):
    statuses = [status]
    cluster.status = lambda method, path: statuses.pop() if statuses else None


def methods(cluster):
    return [method for _, method, _ in cluster.calls]


def codes(writer):
    return [problem.code for problem in writer.problems]


@clocked
async def test_nothing_is_written_before_the_node_has_been_read():
    cluster = Cluster()
    writer = NodeWriter(cluster, handshake, lambda problems: None)
    writer.want(DesiredNode({"register": "x"}, taints={"t": True}))
    assert (await writer.sync(), cluster.calls) == (False, [])


@clocked
async def test_two_passes_at_once_write_once():
    cluster, writer = await writer_of(DesiredNode({"register": "x"}))
    cluster.delay = lambda method, path: 1
    await asyncio.gather(writer.sync(), writer.sync())
    assert methods(cluster) == ["PATCH"]


@pytest.mark.parametrize(("handshakes", "seconds", "reads"), [(set(), 60, 0), ({"asked"}, 5, 0), ({"asked"}, 60, 1)])
@clocked
async def test_the_node_is_read_only_where_a_silent_watch_could_hide_a_handshake(handshakes, seconds, reads):
    cluster, writer = await writer_of(DesiredNode({"register": "x"}, handshakes))
    await writer.sync()
    await asyncio.sleep(seconds)
    await writer.sync()
    assert methods(cluster) == ["PATCH"] + ["GET"] * reads


@clocked
async def test_a_fight_with_another_writer_stays_slow():
    cluster, writer = await writer_of(DesiredNode({"register": "x"}))
    writing = asyncio.create_task(writer.run())
    for _ in range(100):
        cluster.annotate({"register": "theirs"})
        await asyncio.sleep(0.05)
    writing.cancel()
    assert 5 <= len(cluster.calls) <= 11


@clocked
async def test_an_optional_annotation_that_would_not_fit_is_left_out():
    cluster, writer = await writer_of(DesiredNode({"register": "x", "scores": "y" * (250 << 10)}, optional={"scores"}))
    await writer.sync()
    assert (cluster.annotations.keys(), codes(writer)) == ({"register"}, ["AnnotationLeftOut"])


@clocked
async def test_an_outage_is_no_reason_to_leave_an_optional_annotation_out():
    cluster, writer = await writer_of(DesiredNode({"register": "x", "scores": "y"}, optional={"scores"}))
    fail_once(cluster, 500)
    await writer.sync()
    await writer.sync()
    assert (cluster.annotations, codes(writer)) == ({"register": "x", "scores": "y"}, [])


@clocked
async def test_a_denied_register_is_not_blamed_on_an_optional_annotation():
    cluster, writer = await writer_of(DesiredNode({"register": "x"}))
    fail_once(cluster, 403)
    await writer.sync()
    assert codes(writer) == ["NodeUpdateDenied"]


@pytest.mark.parametrize(
    ("status", "is_raced", "problems"),
    [(422, True, []), (422, False, ["NodeUpdateDenied"]), (403, True, ["NodeUpdateDenied"])],
)
@clocked
async def test_a_rejected_taint_is_a_denial_unless_it_lost_a_race(status, is_raced, problems):
    cluster, writer = await writer_of(DesiredNode(taints={"ours": True}))
    if is_raced:
        cluster.store.patch("nodes", "node-1", {"spec": {"taints": [{"key": "theirs", "effect": "NoSchedule"}]}})
    fail_once(cluster, status)
    await writer.sync()
    assert codes(writer) == problems
