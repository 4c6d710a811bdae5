"""A container's restart is held up only by a comparison that can be made."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from hami_plugin import clock
from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin.start_check import StartCheck
from hami_plugin.model.allocation import ContainerEdits, Share
from tests.support.clocked import Cluster, clocked
from tests.support.values import R, allocation, made, resource


class Objecting:
    def protected_variables(self, request, edits):
        return []

    async def check_restart(self, request, edits):
        raise Refusal("its device file is now another card's")


async def check(vendor, devices):
    """Returns the seconds that the check took."""
    core = SimpleNamespace(
        cluster=await Cluster().connect(),
        state=SimpleNamespace(resources={R: resource()}),
        runners={"any": SimpleNamespace(vendor=vendor, until_ready=lambda deadline: asyncio.sleep(0))},
    )
    held = replace(allocation(made("p")), shares=tuple(map(Share, devices)))
    began = clock.now()
    await StartCheck(core, mock.Mock(using=lambda *_: [(held, ContainerEdits())]), mock.Mock()).check(R, ["d0-0"])
    return clock.now() - began


@clocked
async def test_a_vendors_objection_stops_the_start():
    with pytest.raises(Refusal, match="another card's"):
        await check(Objecting(), ["d0"])


@pytest.mark.parametrize(
    ("vendor", "devices"),
    [(Objecting(), []), (Objecting(), ["d0", "hidden"]), (object(), ["d0"])],
    ids=["an unreadable assignment", "one card is now hidden", "a vendor that does not compare"],
)
@clocked
async def test_otherwise_the_container_starts_at_once(vendor, devices):
    assert await check(vendor, devices) == 0
