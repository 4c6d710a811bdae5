"""A cluster with the gates off. Runs inside `DRA=1 DRA_GATES= tests/cluster/one-node-cluster`."""

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NEURONS, NPUS, request

pytestmark = pytest.mark.stock_gates


def test_whole_devices_work_and_nothing_is_shared_by_mistake(dra):
    node = dra.node
    dra.start("t4+310p3+inf2.24xlarge")
    assert "DRAConsumableCapacity" in wait_for(lambda: node.events("SharingUnavailable"), "the warning")[0]
    for name, wish, variable in (
        ("gpu", request(GPUS, memory="1Gi", cores=0), "CUDA_DEVICE_MEMORY_LIMIT_0"),
        ("npu", request(NPUS, memory="1Gi"), "ASCEND_VNPU_SPECS"),
    ):
        assert variable not in dra.run(name, wish).env
        assert dra.keeps_waiting(dra.submit(f"second-{name}", wish))
        assert dra.why(f"second-{name}")["cause"] == "MemoryFull"
    node.machine.set_fault("neuron", 0, "ecc")
    wait_for(lambda: "neurondevice0" not in dra.published(), "the faulty device to go")
    seen = [dra.run(name, request(NEURONS, cores=1)) for name in "ab"]
    assert [each.neuron_files for each in seen] == [["/dev/neuron1"], ["/dev/neuron2"]]
    node.machine.set_fault("neuron", 0, None)
    wait_for(lambda: "neurondevice0" in dra.published(), "it to return")
    assert dra.run("c", request(NEURONS)).neuron_files == ["/dev/neuron0"]
