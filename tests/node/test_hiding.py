"""Which devices the operator's filter stands for."""

from hami_plugin.host.state import StateDirectory
from hami_plugin.node.hiding import HiddenDevices
from hami_plugin.node.selection import match_ids
from hami_plugin.vendors.filters import DeviceFilter
from tests.support.values import device

COUNTED = [device(i, id=f"node-1-AWSNeuron-{i}") for i in range(8, 12)]


def test_an_id_that_counts_up_is_known_by_its_end_and_not_by_the_start_that_all_share():
    assert match_ids(["AWSNeuron-10"], COUNTED) == ({"node-1-AWSNeuron-10"}, [])
    assert match_ids(["node-1-AWS"], COUNTED)[0] == set()


def test_a_filter_is_not_called_wrong_before_there_are_devices(tmp_path):
    hidden = HiddenDevices(StateDirectory(tmp_path).file("pins"))
    assert hidden.resolve(DeviceFilter(("GPU-123456",), (0,), configured=True), []) == (frozenset(), [])


def test_an_index_keeps_its_device_through_a_time_without_config(tmp_path):
    hidden, rules = HiddenDevices(StateDirectory(tmp_path).file("pins")), DeviceFilter(indexes=(0,), configured=True)
    hidden.resolve(rules, [device(0), device(1)])
    renumbered = [device(1, id="d0"), device(0, id="d1")]
    hidden.resolve(DeviceFilter(), renumbered)
    assert hidden.resolve(rules, renumbered)[0] == {"d0"}
