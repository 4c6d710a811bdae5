"""After a driver reload or a reboot, a container gets the numbers that its devices have now."""

import pytest

from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import CORE, ascend_pod, cards, chips, gpu_pod, neuron_pod
from tests.support.renumbering import swap

RARE_POLLS = "--poll-interval=600"


def card_files(files):
    return [path for path in files if path[-1].isdigit()]


@pytest.mark.parametrize("profile", ["a100", "pcie"], ids=["from-the-xml", "from-proc"])
def test_minor_numbers_are_read_again(bench, profile):
    gpu = bench(profile)
    before = [device.minor for device in gpu.scan().devices]
    swap(gpu.machine, "nvidia", "minor")
    grant = gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 100, 0)))
    assert card_files(grant.device_files) == [f"/dev/nvidia{before[1]}"]


def test_an_old_minor_number_is_not_used_when_the_new_one_cannot_be_read(bench):
    gpu = bench("a100")
    gpu.scan()
    with gpu.machine.edit() as state:
        state["refused"] = ["-q -x"]
    swap(gpu.machine, "nvidia", "minor")
    assert card_files(gpu.grant(gpu_pod("p", (cards(gpu.machine)[0], 100, 0))).device_files) == []


def test_the_cdi_spec_is_made_again(bench):
    gpu = bench("pcie", device_list_strategy="cdi-cri")
    gpu.scan()
    gpu.host.calls.clear()
    gpu.scan()
    assert not any("cdi generate" in call for call in gpu.host.calls)
    gpu.machine.reload_driver("nvidia")
    gpu.scan()
    assert any("cdi generate" in call for call in gpu.host.calls)


@pytest.mark.parametrize("field", ["physical", "card"])
def test_ascend_ids_are_read_again(bench, field):
    npu = bench("910b3")
    npu.scan()
    swap(npu.machine, "ascend", field)
    physical = npu.machine.read()["ascend"]["devices"][0]["physical"]
    assert npu.grant(ascend_pod("p", chips(npu.machine)[0])).env["ASCEND_VISIBLE_DEVICES"] == str(physical)


def test_a_chip_that_takes_a_lost_ones_physical_id_is_offered(bench):
    npu = bench("910b3")
    npu.scan()
    with npu.machine.edit() as state:
        state["ascend"]["devices"][0]["fault"] = "lost"
        state["ascend"]["devices"][1]["physical"] = 0
    assert npu.grant(ascend_pod("p", chips(npu.machine)[1])).env["ASCEND_VISIBLE_DEVICES"] == "0"


def test_a_neuron_device_is_its_index_and_its_facts_follow_a_reload(bench):
    neuron = bench("inf2.24xlarge")
    before = [device.bus_id for device in neuron.scan().devices]
    swap(neuron.machine, "neuron", "bus")
    assert [device.bus_id for device in neuron.scan().devices[:2]] == [before[1], before[0]]
    assert list(neuron.grant(neuron_pod("p", CORE, 1, {1: 1})).device_files) == ["/dev/neuron1"]


def test_a_pod_that_arrives_before_the_next_poll_gets_the_new_number(scene):
    node = scene("pcie")
    node.start(node.limiters, RARE_POLLS)
    swap(node.machine, "nvidia", "minor")
    (served,) = node.run(gpu_pod("p", (cards(node.machine)[0], 100, 0)))
    assert card_files(device.container_path for device in served.response.devices) == ["/dev/nvidia1"]


def test_numbers_that_were_remembered_before_a_reboot_are_not_given_out(scene):
    node = scene("910b3")
    node.start().stop()
    with node.machine.edit() as state:
        state["boot"] = "another"
    node.machine.set_mood("npu-smi", "hang")
    node.start("--allocate-timeout=1", ready=False)
    wait_for(lambda: node.kubelet.healthy("huawei.com/Ascend910B3"), "the remembered chips")
    assert "new numbers have not been read yet" in node.refusal(ascend_pod("p", chips(node.machine)[0]))


REPLAYS = {
    "device file": ("pcie", (), "nvidia", "minor", "/dev/nvidia0, which no longer belongs"),
    "index": ("pcie", ("--device-id-strategy=index", "--pass-device-specs=false"), "nvidia", None, "index 0"),
    "physical id": ("910b3", (), "ascend", "physical", "ASCEND_VISIBLE_DEVICES=0, and its chips are now 1"),
}


@pytest.mark.parametrize("case", REPLAYS)
def test_a_container_does_not_restart_on_a_number_that_has_moved(scene, case):
    profile, flags, vendor, field, reason = REPLAYS[case]
    node = scene(profile)
    node.start(node.limiters, RARE_POLLS, *flags)

    def on(name, index):
        if vendor == "ascend":
            return ascend_pod(name, chips(node.machine)[index])
        return gpu_pod(name, (cards(node.machine)[index], 100, 0))

    (moved,), (unmoved,) = node.run(on("moved", 0)), node.run(on("unmoved", 5))
    node.kubelet.pre_start(moved)
    swap(node.machine, vendor, field)
    node.kubelet.pre_start(unmoved)
    with pytest.raises(Rejected, match=f"default/moved start: it was given .*{reason}.*create the pod again"):
        node.kubelet.pre_start(moved)
