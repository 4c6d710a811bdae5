import contextlib

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import PLUGINS
from tests.cluster.schedulers import Volcano
from tests.cluster.test_nvidia import limits
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B3, GPU, VGPU, VGPU_CORES, VGPU_MEMORY, cards, container, pod, volcano_pod

REGISTER = "volcano.sh/node-vgpu-register"


def test_eight_large_cards_with_pods_bound_at_once_and_a_kubelet_restart(node):
    daemon = node.start("a100-80gb", "--scheduler=volcano")
    node.wait_allocatable(VGPU_MEMORY, 655360)
    node.wait_allocatable(VGPU_CORES, 800)
    ids = cards(node.machine)
    wanted = {f"p{i}": [(ids[i % 8], 1000 + i, 1 + i)] for i in range(20)}
    wanted |= {f"two{i}": [(ids[i], 2000 + i, 5), (ids[7 - i], 3000 + i, 6)] for i in range(2)}
    node.bind_at_once([volcano_pod(name, *shares) for name, shares in wanted.items()])
    for name, shares in wanted.items():
        for i, (card, memory, cores) in enumerate(shares):
            assert limits(node.seen(name, f"c{i}")) == [card, f"{memory}m", str(cores)]
        assert node.pod_annotations(name)["volcano.sh/bind-phase"] == "success"
    assert "/tmp/vgpu" in node.seen("p0", "c0").mounts
    node.restart_kubelet()
    daemon.wait_until_ready()
    node.run(volcano_pod("after", (ids[0], 70000, 0)))
    assert node.allocatable(VGPU_MEMORY) == 655360
    assert all(node.undisturbed(name) for name in wanted)


def test_memory_that_fits_the_list_goes_through_the_kubelet_in_its_unit(node):
    node.start("pcie", "--scheduler=volcano", "--gpu-memory-factor=10")
    node.wait_allocatable(VGPU_MEMORY, 8 * 2302)
    node.wait_allocatable(VGPU_CORES, 800)
    assert limits(node.run(volcano_pod("p", (cards(node.machine)[0], 300, 10))))[1] == "3000m"
    assert len(node.pod_resources()["p"]) == 1 + 300 + 10


def test_a_name_that_a_plugin_served_earlier_is_explained(node):
    with contextlib.closing(OtherPlugin(PLUGINS, "nvidia-vgpu-memory.sock", VGPU_MEMORY, ["m0", "m1"])):
        node.wait_allocatable(VGPU_MEMORY, 2)
        node.run(pod("old", {VGPU_MEMORY: 1}))
    daemon = node.start("a100-80gb", "--scheduler=volcano", ready=False)
    assert "let them finish or delete them" in wait_for(lambda: node.events("ResourceNameInUse"))[0]
    assert daemon.get("/readyz")[0] == 503
    assert wait_for(lambda: node.annotations().get(REGISTER)).count(",0,81920,") == 8
    node.delete("old")
    wait_for(lambda: "up to 5 minutes" in daemon.get("/readyz")[1], "the second explanation")


@peer("VOLCANO_SCHEDULER")
def test_volcano_shares_a_card_and_avoids_a_faulty_one(node):
    node.start("a100-80gb", "--scheduler=volcano")
    ids = cards(node.machine)
    node.machine.set_fault("nvidia", 0, "ecc")
    node.wait_allocatable(VGPU, 70)
    node.wait_allocatable(VGPU_MEMORY, 655360)
    volcano = Volcano(node, VGPUEnable=True, NodeLockEnable=True, SchedulePolicy="binpack")
    for name, memory in (("a", 3000), ("b", 4000)):
        seen = volcano.run(pod(name, {VGPU: 1, VGPU_MEMORY: memory, VGPU_CORES: 20}))
        assert limits(seen) == [ids[1], f"{memory}m", "20"]
    volcano.place(pod("two", *(container({VGPU: 1, VGPU_MEMORY: 500 + i}, f"c{i}") for i in range(2))))
    assert [limits(node.seen("two", f"c{i}"))[1] for i in range(2)] == ["500m", "501m"]
    assert "hamivgpu" not in node.annotations()
    assert volcano.keeps_waiting(volcano.submit(pod("all", {VGPU: 8, VGPU_MEMORY: 100})))
    node.machine.set_fault("nvidia", 0, None)
    volcano.wait_bound("all")
    assert sorted(limits(node.seen("all"))[0].split(",")) == sorted(ids)


@peer("VOLCANO_SCHEDULER")
def test_volcano_gets_neighbours_from_the_order_of_the_register(node):
    node.start("pcie-interleaved", "--scheduler=volcano")
    node.wait_allocatable(VGPU_MEMORY, 8 * 23028)
    node.wait_allocatable(VGPU, 80)
    seen = Volcano(node, VGPUEnable=True).run(pod("quad", {VGPU: 4}))
    assert sorted(limits(seen)[0].split(",")) == sorted(cards(node.machine)[4:])


@peer("VOLCANO_SCHEDULER")
def test_volcano_shares_an_ascend_chip_and_avoids_faulty_ones(node):
    node.start("910b3", "--scheduler=volcano")
    for index in (0, 1, 2, 3, 4, 6, 7):
        node.machine.set_fault("ascend", index, "Alarm")
    node.wait_allocatable(B3, 4)
    volcano = Volcano(node, AscendHAMiVNPUEnable=True)
    for name, memory, template in (("a", 16384, "vir05_1c_16g"), ("b", 20000, "vir10_3c_32g")):
        env = volcano.run(pod(name, {B3: 1, f"{B3}-memory": memory})).env
        assert (env["ASCEND_VISIBLE_DEVICES"], env["ASCEND_VNPU_SPECS"]) == ("5", template)


@peer("VOLCANO_SCHEDULER")
def test_volcano_without_deviceshare_gets_a_best_linked_set(node):
    node.start("dgx1", "--scheduler=none")
    node.machine.set_fault("nvidia", 1, "ecc")
    node.wait_allocatable(GPU, 7)
    assert Volcano(node).run(pod("job", {GPU: 4})).env["NVIDIA_VISIBLE_DEVICES"].split(",") == cards(node.machine)[4:]
