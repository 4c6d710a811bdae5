"""Which devices a shortened id in the operator's filter stands for."""

from hami_plugin.node.hiding import match_ids
from tests.support.values import device

COUNTED = [device(i, id=f"node-1-AWSNeuron-{i}") for i in range(8, 12)]


def test_an_id_that_counts_up_is_known_by_its_end_and_not_by_the_start_that_all_share():
    assert match_ids(["AWSNeuron-10"], COUNTED) == ({"node-1-AWSNeuron-10"}, [])
    assert match_ids(["node-1-AWS"], COUNTED)[0] == set()
