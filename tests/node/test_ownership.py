"""Whose the devices are, and when this daemon may take them over."""

import asyncio
from unittest import mock

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.model.problems import Rival, RivalKind
from hami_plugin.node.ownership import Owner, Ownership
from tests.support.clocked import clocked
from tests.support.in_process import InProcessNode

OTHER_PLUGIN = Rival("nvidia", RivalKind.OTHER_PLUGIN)


@clocked
async def test_a_slow_survey_does_not_undo_a_later_one():
    ownership = Ownership(lambda vendor: None)
    surveys = iter([(2, []), (0, [OTHER_PLUGIN])])
    ownership.finders.append(lambda: asyncio.sleep(*next(surveys)))
    await asyncio.gather(ownership.survey(), ownership.survey())
    assert ownership.owner("nvidia") is Owner.THEIRS


@pytest.mark.parametrize(
    ("step", "error", "reason"),
    [
        ("prepare", Refusal("the disk is full"), "the disk is full"),
        ("prepare", None, "the first probe is not done"),
        ("probe", None, "the first probe is not done"),
    ],
    ids=["refused", "still preparing", "prepared for remembered devices"],
)
@clocked
async def test_a_daemon_that_could_not_serve_takes_nothing_over(bench, step, error, reason):
    async def hang_or_raise(**_):
        if error:
            raise error
        await asyncio.sleep(3600)

    machine = bench("t4")
    earlier = await InProcessNode(machine).start()
    assert earlier.core.ownership.why_cannot_serve("nvidia") is None
    await earlier.tasks.stop()
    node = InProcessNode(machine)
    with mock.patch.object(node.vendor, step, hang_or_raise):
        await node.start()
        await asyncio.wait([node.core.runners["nvidia"].prepare()], timeout=1)
        assert reason in node.core.ownership.why_cannot_serve("nvidia")
