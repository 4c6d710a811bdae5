"""On the real kubelet, a container gets its own card and share whatever its pod sets and whatever changes."""

import re

from hami_plugin.simulation.stage import wait_for
from tests.support.pods import B3, CORE, GPU, ascend_pod, cards, chips, gpu_pod, neuron_pod, pod, privileged
from tests.support.pods import with_container as edited
from tests.support.renumbering import swap


def card_files(seen):
    return [line for line in seen.lines if re.fullmatch(r"/dev/nvidia\d", line)]


def test_after_a_reload_new_containers_get_the_new_numbers_and_old_ones_do_not_restart_on_the_old(node):
    node.start("pcie+910b3", "--poll-interval=600")
    node.wait_allocatable(GPU, 80)
    node.wait_allocatable(B3, 32)
    ids = cards(node.machine)
    assert card_files(node.run(gpu_pod("moved", (ids[0], 100, 0), restartPolicy="Always"))) == ["/dev/nvidia0"]
    node.run(gpu_pod("unmoved", (ids[5], 100, 0), restartPolicy="Always"))
    swap(node.machine, "nvidia", "minor")
    swap(node.machine, "ascend", "physical")
    assert card_files(node.run(gpu_pod("new", (ids[0], 100, 0)))) == ["/dev/nvidia1"]
    assert node.run(ascend_pod("npu", chips(node.machine)[0])).env["ASCEND_VISIBLE_DEVICES"] == "1"
    node.restart_kubelet(reboot=True)

    def status(name):
        return node.pod(name)["status"]["containerStatuses"][0]

    wait_for(lambda: status("unmoved")["restartCount"] and "running" in status("unmoved")["state"], "a restart", 120)
    wait_for(lambda: "/dev/nvidia0, which no longer belongs" in str(status("moved")["state"]), "the refusal", 120)
    assert status("moved")["restartCount"] == 0


def test_a_higher_split_count_applies_only_to_what_is_free(node):
    config = node.write("config.yaml", "nvidia: {deviceSplitCount: 2}")
    node.start("t4", "--scheduler=none", f"--config-file={config}")
    node.wait_allocatable(GPU, 2)
    given = [node.run(pod("half", {GPU: 1}))]
    node.write("config.yaml", "nvidia: {deviceSplitCount: 4}")
    node.wait_allocatable(GPU, 3)
    given += [node.run(pod(name, {GPU: 1})) for name in ("a", "b")]
    assert [seen.env["CUDA_DEVICE_MEMORY_LIMIT_0"] for seen in given] == ["7680m", "3840m", "3840m"]
    assert "Requested: 1, Available: 0" in node.refusal(pod("c", {GPU: 1}))
    node.delete("half")
    node.wait_allocatable(GPU, 4)


def test_without_cdi_a_variable_that_widens_a_share_is_refused_by_name(node):
    node.start("mixed")
    for resource, amount in ((GPU, 80), (B3, 32), (CORE, 12)):
        node.wait_allocatable(resource, amount)
    share, chip = (cards(node.machine)[0], 3000, 30), chips(node.machine)[0]
    for made, name, value in (
        (gpu_pod("a", share), "NVIDIA_VISIBLE_DEVICES", "all"),
        (gpu_pod("b", share), "CUDA_DEVICE_MEMORY_LIMIT_0", "40g"),
        (ascend_pod("c", chip), "ASCEND_VISIBLE_DEVICES", "0-7"),
        (ascend_pod("d", chip), "ASCEND_VNPU_SPECS", "vir10_3c_32g"),
        (neuron_pod("e", CORE, 1, {0: 1}), "NEURON_RT_VISIBLE_CORES", "0-1"),
    ):
        assert f"remove {name} from the container's env" in node.refusal(edited(made, env={name: value}))
    careless = {"CUDA_DEVICE_SM_LIMIT": "100", "CUDA_DISABLE_CONTROL": "true", "GPU_CORE_UTILIZATION_POLICY": "force"}
    seen = node.run(gpu_pod("f", share, env=careless))
    assert (seen.env["CUDA_DEVICE_SM_LIMIT_0"], "/etc/ld.so.preload" in seen.mounts) == ("30", True)


def test_a_privileged_neuron_container_gets_the_nodes_core_numbers(node):
    node.start("inf2.24xlarge")
    node.wait_allocatable(CORE, 12)
    assert node.run(neuron_pod("usual", CORE, 1, {4: 1})).env["NEURON_RT_VISIBLE_CORES"] == "0"
    assert node.run(privileged(neuron_pod("root", CORE, 1, {4: 2}))).env["NEURON_RT_VISIBLE_CORES"] == "9"
