"""A card that reports no memory size, such as the GB10."""

from tests.support.claims import GPUS
from tests.support.dra_scene import booked
from tests.support.pods import cards


def test_it_is_published_and_prepared_whole(dra):
    node = dra("gb10", GPUS)
    node.serve()
    card = node.published()["hami-gpu-0"]
    assert (card["capacity"], card.get("allowMultipleAllocations")) == ({}, None)
    environment = node.served("whole", {"request": "it", "device": "hami-gpu-0"})
    assert environment["HAMI_PLUGIN_DEVICES"] == cards(node.machine)[0]
    assert "CUDA_DEVICE_MEMORY_LIMIT_0" not in environment
    assert "would hold" in node.prepare("second", {"request": "it", "device": "hami-gpu-0"}).error


def test_it_is_shared_once_the_operator_gives_it_a_size(dra):
    node = dra("gb10", GPUS)
    node.serve(f"--config-file={node.write('config', {'nvidia': {'preConfiguredDeviceMemory': 100000}})}")
    assert node.published()["hami-gpu-0"]["capacity"]["memory"]["value"] == "100000Mi"
    environment = node.served("part", booked("hami-gpu-0", memory="4Gi", cores=0, shares=1))
    assert environment["CUDA_DEVICE_MEMORY_LIMIT_0"] == "4096m"
