"""`why`, `capacity` and `cordon` against the real schedulers."""

import collections
import json
import random

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import sh
from tests.cluster.schedulers import Hami, Volcano
from tests.support.pods import B3, GPU, VGPU, VGPU_CORES, VGPU_MEMORY, cards, chips, pod

RESOURCES = {"hami": (GPU, "nvidia.com/gpumem", "nvidia.com/gpucores"), "volcano": (VGPU, VGPU_MEMORY, VGPU_CORES)}
PIN = {"hami": "nvidia.com/use-gpuuuid", "volcano": "volcano.sh/vgpu-use-gpuuuid"}
HELD = (
    (0, 20000, 10),
    (1, 9000, 60),
    (1, 9000, 40),
    (2, 4000, 20),
    (3, 1000, 0),
    (3, 1000, 0),
    (3, 1000, 0),
    (4, 15000, 50),
    (5, 12000, 75),
    (6, 18000, 30),
)


@pytest.mark.parametrize(
    "name",
    [pytest.param("hami", marks=peer("HAMI_SCHEDULER")), pytest.param("volcano", marks=peer("VOLCANO_SCHEDULER"))],
)
def test_they_agree_with_the_scheduler_on_random_requests(node, cli, capsys, name):
    node.start("pcie", f"--scheduler={name}", "--device-split-count=3", "--gpu-memory-factor=1")
    node.wait_allocatable(RESOURCES[name][0], 24)
    if name == "volcano":
        node.wait_allocatable(VGPU_MEMORY, 8 * 23028)
    scheduler = Hami(node) if name == "hami" else Volcano(node, VGPUEnable=True)
    ids, chance, causes = cards(node.machine), random.Random(17), collections.Counter()

    def request(title, amounts, annotations):
        return pod(title, dict(zip(RESOURCES[name], amounts, strict=True)), annotations=annotations)

    for number, (card, memory, cores) in enumerate(HELD):
        scheduler.run(request(f"held-{number}", (1, memory, cores), {PIN[name]: ids[card]}))
    before = json.loads(sh("kubectl", "get", "nodes,pods", "-o", "json"))
    for number in range(100):
        amounts = (
            chance.choice((1, 1, 2, 2, 3, 4, 9)),
            chance.randrange(500, 25000),
            chance.choice((0, 10, 30, 50, 80, 100)),
        )
        pinned = {PIN[name]: ",".join(chance.sample(ids, 4))} if chance.random() < 0.3 else {}
        title = scheduler.submit(request(f"p{number}", amounts, dict(pinned)))
        placed = scheduler.places(title)
        made = node.pod(title)
        made["spec"].pop("nodeName", None)
        saved = node.write("saved.json", {"items": [*before["items"], made | {"kind": "Pod", "status": {}}]})
        (answer,) = cli("why", title, "-f", saved, "-o", "json").json["pods"]
        assert (answer["cause"] == "WouldFit") == placed, (amounts, answer)
        if not pinned:
            asked = (f"--{flag}={amount}" for flag, amount in zip(("count", "memory", "cores"), amounts, strict=True))
            assert (cli("capacity", "-f", saved, *asked).status == 0) == placed, amounts
        causes[answer["cause"]] += 1
        if placed:
            node.seen(title)
        node.force_delete(title)
    with capsys.disabled():
        print(dict(causes))
    assert 20 <= causes["WouldFit"] <= 80


@peer("HAMI_SCHEDULER")
def test_a_cordoned_gpu_and_chip_take_no_pod_until_they_are_opened(node):
    node.start("910b3+pcie", "--report-node-capacity")
    hami, card, chip = Hami(node), cards(node.machine)[1], chips(node.machine)[2]
    node.wait_allocatable("nvidia.com/gpumem", 8 * 23028)
    for device, limits, key, variable, value in (
        (card, {GPU: 1, "nvidia.com/gpumem": 1000}, PIN["hami"], "NVIDIA_VISIBLE_DEVICES", card),
        (chip, {B3: 1, f"{B3}-memory": 16384}, "hami.io/use-Ascend910B3-uuid", "ASCEND_VISIBLE_DEVICES", "2"),
    ):
        first, second, free = (f"{variable[:6].lower()}-{word}" for word in ("first", "second", "free"))
        hami.run(pod(first, limits, annotations={key: device}))
        sh("kubectl", "hami", "cordon", node.name, device)
        wait_for(
            lambda each=device: (
                f'{each}","vendor' in (text := node.annotations()["hami-plugin.io/devices"]) and "cordoned" in text
            )
        )
        for handshake in ("hami.io/node-handshake", "hami.io/node-handshake-Ascend910B3"):
            hami.wait_until_read(handshake)
        assert hami.keeps_waiting(hami.submit(pod(second, limits, annotations={key: device})))
        assert hami.run(pod(free, limits)).env[variable] != value
        assert f"default/{second}: DeviceCordoned" in sh("kubectl", "hami", "why", check=False)
        sh("kubectl", "hami", "uncordon", node.name, device)
        hami.wait_bound(second)
        assert (node.seen(second).env[variable], node.undisturbed(first)) == (value, True)
        wait_for(lambda: "cordoned" not in node.annotations()["hami-plugin.io/devices"])
