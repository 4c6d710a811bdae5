"""A card that reports no memory size, such as the GB10, under the stock scheduler."""

from tests.support.claims import GPUS, request
from tests.support.pods import cards

MEMORY = "device.capacity['gpu.nvidia.com']"


def test_claims_take_it_whole_and_in_turn(dra):
    dra.start("gb10")
    guarded = f"'memory' in {MEMORY} && {MEMORY}.memory.isGreaterThan(quantity('1Gi'))"
    assert dra.keeps_waiting(dra.submit("selector", request(GPUS, selector=guarded)))
    assert dra.keeps_waiting(dra.submit("part", request(GPUS, memory="4Gi")))
    first = dra.run("first", request("gpu.nvidia.com")).env
    assert (first["HAMI_PLUGIN_DEVICES"], "CUDA_DEVICE_MEMORY_LIMIT_0" in first) == (cards(dra.node.machine)[0], False)
    assert dra.keeps_waiting(dra.submit("second", request(GPUS)))
    dra.node.delete("first")
    assert dra.node.seen("second").env["HAMI_PLUGIN_DEVICES"] == first["HAMI_PLUGIN_DEVICES"]
