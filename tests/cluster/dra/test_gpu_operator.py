"""The device plugin under default settings, on a host that the GPU Operator sets up for CDI."""

from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from tests.support.gpu_operator import lay_out, operator
from tests.support.pods import cards, gpu_pod


def test_a_pod_gets_its_card_through_cdi(node):
    lay_out(node.simulate("a100"), operator())
    node.start()
    card = cards(node.machine)[3]
    env = node.run(gpu_pod("p", (card, 3000, 30))).env
    assert (env.get("SIMULATED_CDI_DEVICE"), env["CUDA_DEVICE_MEMORY_LIMIT_0"]) == (card, "3000m")
    assert "NVIDIA_VISIBLE_DEVICES" not in env


def test_an_upgrade_of_the_operator_is_followed_without_a_restart(node):
    node.start("a100")
    card = cards(node.machine)[3]
    assert node.run(gpu_pod("before", (card, 3000, 30))).env["NVIDIA_VISIBLE_DEVICES"] == card
    lay_out(node.machine, operator())
    wait_for(Path("/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json").exists, "the spec")
    assert node.run(gpu_pod("after", (card, 3000, 30))).env["SIMULATED_CDI_DEVICE"] == card
    assert node.undisturbed("before")
