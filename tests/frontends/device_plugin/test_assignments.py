"""From an assignment or the kubelet's ids to shares, and which resource a share belongs to."""

from dataclasses import replace
from unittest import mock

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.frontends.device_plugin import assignments
from hami_plugin.frontends.device_plugin.allocations import CheckpointAllocations
from hami_plugin.frontends.device_plugin.status_resources import StatusResources
from hami_plugin.host.state import StateDirectory
from hami_plugin.kube.kubelet.checkpoint import Checkpoint, Entry
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import UnitKind
from tests.support.clocked import Cluster, clocked
from tests.support.values import R, device, resource


class Vendor:
    def shares_of(self, resource, units):
        return tuple(Share(unit.device.id) for unit in units)

    def validate_shares(self, resource, shares, count):
        return tuple(shares)


def test_an_assignment_to_a_device_that_is_listed_without_shares_is_refused():
    with pytest.raises(Refusal, match="does not offer"):
        assignments.assigned(Vendor(), resource(device(shares=0)), mock.Mock(shares=[Share("d0")]), 1)


def test_an_id_that_is_no_longer_offered_is_refused():
    with pytest.raises(Refusal, match="no longer offered"):
        assignments.chosen(Vendor(), resource(scheduled=False), ["d0-4"])


@pytest.mark.parametrize(("kind", "booking"), [(UnitKind.SHARE, f"{R}/d0-0"), (UnitKind.CORE, "")])
def test_only_a_share_is_booked_under_its_id_since_a_core_is_free_when_its_container_ends(kind, booking):
    (share,) = assignments.chosen(Vendor(), resource(scheduled=False, unit_kind=kind), ["d0-0"])
    assert share.booking == booking


@clocked
async def test_an_entry_counts_under_its_own_resource_although_another_has_a_device_of_that_name():
    own = resource(scheduled=False)
    other = replace(own, vendor="other", name="other.com/device")
    entry = Entry("uid", "main", R, ("d0-0",), "")
    checkpoint = mock.Mock(read=lambda: Checkpoint({entry[:3]: entry}, frozenset()))
    source = CheckpointAllocations(None, {"any": Vendor(), "other": Vendor()}, Cluster().pods, checkpoint)
    assert [held.vendor for held in source.allocations({other.name: other, R: own})] == ["any"]


@pytest.mark.parametrize(("kind", "is_taken"), [(UnitKind.TALLY, True), (UnitKind.SHARE, False)])
def test_only_an_amount_can_move_to_the_nodes_status_since_devices_need_allocate(tmp_path, kind, is_taken):
    huge = resource(device(shares=1_000_000), unit_kind=kind, tallies=(1_000_000,))
    assert StatusResources(StateDirectory(tmp_path)).takes(huge) == is_taken
