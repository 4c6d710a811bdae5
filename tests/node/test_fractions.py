"""The part of a device that a container is billed for."""

from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hami_plugin.model.allocation import Allocation, Share
from hami_plugin.model.devices import Device
from hami_plugin.model.pods import Container, Role
from hami_plugin.node.fractions import HeldShare, device_fraction, held_fractions
from tests.support.pods import CORE, cards, gpu_pod, neuron_pod

GPU = Device("nvidia", "d", 0, "", 10, cores=100, offered_memory_mib=40000, offered_cores=100)
NPU = Device("ascend", "d", 0, "", 4, cores=20, offered_memory_mib=65536, offered_cores=20)
NEURON = Device("neuron", "d", 0, "", 4, cores=4, offered_memory_mib=8192, offered_cores=4)


@pytest.mark.parametrize(
    ("share", "device", "expected"),
    [
        (Share("d", 10000), GPU, 0.25),
        (Share("d", 10000, 60), GPU, 0.6),
        (Share("d", 40000, 100), GPU, 1),
        (Share("d", 10000, 60), replace(GPU, offered_memory_mib=80000, offered_cores=200), 0.3),
        (Share("d"), GPU, 0.1),
        (Share("d"), replace(GPU, shares=1, offered_memory_mib=0), 1),
        (Share("d", 50000), GPU, 1),
        (Share("d", 16384), NPU, 0.25),
        (Share("d", 16384, 10), NPU, 0.25),
        (Share("d", 65536, 100), NPU, 1),
        (Share("d", cores=0b1000, slots=frozenset({3})), NEURON, 0.25),
    ],
)
def test_a_share_is_the_larger_of_its_memory_and_its_cores(share, device, expected):
    assert device_fraction(share, device) == expected


def held(pod, mib, booking="", role=Role.REGULAR):
    shares = (Share("d", mib, booking=booking),)
    container = Container("c", role, {})
    return HeldShare(
        Allocation(vendor="nvidia", resource="r", pod_uid=pod, container_name="c", shares=shares, container=container),
        0,
        GPU,
    )


def test_containers_split_a_booking_that_they_share():
    shares = [held("a", 20000, "claim"), held("b", 20000, "claim"), held("b", 10000, "other"), held("c", 4000)]
    assert held_fractions(shares) == [0.25, 0.25, 0.25, 0.1]


@pytest.mark.parametrize(("init_mib", "total"), [(4000, 0.5), (30000, 0.75)])
def test_an_init_container_is_not_added_to_the_containers_that_follow_it(init_mib, total):
    shares = [held("a", init_mib, role=Role.INIT), held("a", 10000), held("a", 10000), held("b", 4000)]
    *first_pod, second_pod = held_fractions(shares)
    assert (sum(first_pod), second_pod) == (pytest.approx(total), 0.1)


def test_the_daemon_exports_the_fraction_for_every_vendors_unit(scene):
    node = scene("mixed")
    daemon = node.start(node.limiters)
    node.run(gpu_pod("quarter", (cards(node.machine)[0], 10240, 10)))
    node.run(neuron_pod("half", CORE, 1, {2: 2}))
    families = text_string_to_metric_families(daemon.get("/metrics")[1])
    found = {family.name: {sample.labels.get("pod"): sample.value for sample in family.samples} for family in families}
    assert found["hami_plugin_container_device_fraction"] == {"quarter": 0.25, "half": 0.5}
    assert found["hami_plugin_container_cores_allocated_ratio"] == {"quarter": 0.1, "half": 0.5}
