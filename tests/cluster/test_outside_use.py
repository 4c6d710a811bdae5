"""Use from the driver's listing, on the real kubelet with the real PIDs of containers."""

from tests.cluster.outside_use import check
from tests.support.pods import B3, CORE, GPU, NEURON, ascend_pod, cards, chips, gpu_pod, neuron_pod


def test_nvidia(node):
    daemon = node.start("pcie")
    node.wait_allocatable(GPU, 80)
    ids = cards(node.machine)
    for name, share in (("whole", (ids[0], 23028, 100)), ("greedy", (ids[1], 3000, 0)), ("honest", (ids[1], 3000, 0))):
        node.run(gpu_pod(name, share))
    check(node, daemon, "nvidia")


def test_ascend(node):
    daemon = node.start("910b3")
    node.wait_allocatable(B3, 32)
    ids = chips(node.machine)
    node.run(ascend_pod("whole", ids[0], None, 65536))
    node.run(ascend_pod("greedy", ids[1]))
    node.run(ascend_pod("honest", ids[1]))
    check(node, daemon, "ascend")


def test_neuron(node):
    daemon = node.start("inf2.24xlarge")
    node.wait_allocatable(CORE, 12)
    node.wait_allocatable(NEURON, 6)
    node.run(neuron_pod("whole", NEURON, 1, {0: 3}))
    node.run(neuron_pod("greedy", CORE, 1, {1: 1}))
    node.run(neuron_pod("honest", CORE, 1, {2: 1}))
    check(node, daemon, "neuron")
