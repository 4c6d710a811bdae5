import itertools

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import CORE, NEURON, neuron_pod, pod

GEOMETRY = {"inf1.6xlarge": (4, 16, "/dev/neuron1"), "inf2.24xlarge": (6, 12, "/dev/neuron2")}


@pytest.mark.parametrize("order", list(itertools.permutations(GEOMETRY)), ids="-then-".join)
def test_each_node_has_its_own_geometry_whichever_starts_first(node, order):
    for profile in order:
        daemon, (devices, cores, file) = node.start(profile), GEOMETRY[profile]
        node.wait_allocatable(NEURON, devices)
        node.wait_allocatable(CORE, cores)
        index, bit = divmod(5, cores // devices)
        seen = node.run(neuron_pod("core-5", CORE, 1, {index: 1 << bit}))
        assert (seen.neuron_files, seen.env["NEURON_RT_VISIBLE_CORES"]) == ([file], "1")
        assert node.pod_annotations("core-5")["NEURON_ALLOCATED"] == "true"
        node.delete("core-5")
        daemon.stop()


def test_the_ledger_outlives_the_daemon(node):
    daemon = node.start("inf2.24xlarge")
    node.wait_allocatable(CORE, 12)
    node.run(neuron_pod("holder", CORE, 1, {3: 2}))
    daemon.stop(kill=True)
    node.start()
    assert "held by default/holder" in node.refusal(neuron_pod("whole", NEURON, 1, {3: 3}))
    assert node.run(neuron_pod("beside", CORE, 1, {3: 1})).env["NEURON_RT_VISIBLE_CORES"] == "0"


def test_a_fault_sets_a_condition_and_a_taint_and_keeps_the_capacity(node):
    def alarms():
        found = node.get()
        conditions = [each["status"] for each in found["status"]["conditions"] if each["type"] == "NeuronDeviceFault"]
        return conditions, [taint["key"] for taint in found["spec"].get("taints", ())]

    node.start("inf2.24xlarge", "--neuron-fault-taint")
    node.machine.set_fault("neuron", 2, "lost")
    wait_for(lambda: alarms() == (["True"], ["hami-plugin.io/neuron-fault"]), "the alarm")
    node.wait_allocatable(CORE, 10)
    assert node.get()["status"]["capacity"][CORE] == "12"
    node.machine.set_fault("neuron", 2, None)
    wait_for(lambda: alarms() == ([], []), "the alarm to go")
    node.wait_allocatable(CORE, 12)


def test_by_default_the_taint_comes_with_the_first_lost_pod_and_outlives_a_restart(node):
    def taints():
        return [taint["key"] for taint in node.get()["spec"].get("taints", ())]

    daemon = node.start("inf2.24xlarge")
    node.machine.set_fault("neuron", 2, "ecc")
    node.wait_allocatable(CORE, 10)
    node.run(neuron_pod("sound", CORE, 1, {0: 1}))
    assert taints() == []
    assert "is unhealthy" in node.refusal(neuron_pod("lost", CORE, 1, {2: 1}))
    assert taints() == ["hami-plugin.io/neuron-fault"]
    daemon.stop()
    node.start()
    assert taints() == ["hami-plugin.io/neuron-fault"]
    node.machine.set_fault("neuron", 2, None)
    wait_for(lambda: not taints(), "the taint to go")


def test_without_a_scheduler_a_pod_gets_neighbours_and_the_resources_never_overlap(node):
    node.start("inf2.24xlarge", "--scheduler=none")
    node.wait_allocatable(NEURON, 6)
    node.machine.set_fault("neuron", 1, "ecc")
    node.wait_allocatable(NEURON, 5)
    held = {}
    for name, limits in (("core", {CORE: 1}), ("pair", {NEURON: 2}), ("other-pair", {NEURON: 2})):
        node.create(pod(name, limits))
        held[name] = [int(file[-1]) for file in node.seen(name).neuron_files]
    assert held == {"core": [0], "pair": [2, 3], "other-pair": [4, 5]}
    node.create(pod("one-too-many", {NEURON: 1}))
    assert "held by default/core" in node.outcome("one-too-many")
