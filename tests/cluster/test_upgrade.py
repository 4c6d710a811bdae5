"""From the last release to this code and back, through the chart, under running pods."""

import os
from pathlib import Path

from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.images import IMAGE, LIMITER_IMAGE, ROOT, SYSTEM, helm
from tests.cluster.node import sh
from tests.support.pods import B3, GPU, ascend_pod, cards, chips, gpu_pod

pytestmark = peer("RELEASED_CHART", "RELEASED_IMAGE")
REGISTERS = "hami.io/node-register-Ascend910B3", "hami.io/node-nvidia-register"


def test_running_pods_their_shares_and_the_registers_outlast_an_upgrade_and_a_rollback(host):
    node = host
    images = "ctr", "-n", "k8s.io", "images"
    sh(*images, "import", os.environ["RELEASED_IMAGE"])
    sh(*images, "tag", "--force", IMAGE, IMAGE.replace(":test", ":released"))
    sh(*images, "import", os.environ["TEST_IMAGE"])
    sh("kubectl", "label", "node", node.name, "hami-plugin.io/enabled=true", "gpu=on")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "kube-system", check=False)
    released = Path(os.environ["RELEASED_CHART"]), "released"
    steps = ("install", *released), ("upgrade", ROOT / "charts/hami-plugin", "test"), ("upgrade", *released)
    chip, card, registers, image_ids, names = chips(node.machine)[2], cards(node.machine)[0], [], [], []
    for number, (verb, chart, tag) in enumerate(steps):
        port = f"port={9401 + number}"  # on the host's network two daemons cannot share one
        values = f"image.tag={tag}", port, f"limiters.nvidia.image={LIMITER_IMAGE}"
        assert "STATUS: deployed" in helm(verb, "kube-system", *values, chart=chart)
        sh(*SYSTEM, "rollout", "status", "daemonset/ours", "--timeout=240s")
        daemons = (*SYSTEM, "get", "pods", "-l", "app.kubernetes.io/name=ours", "-o", "name")
        wait_for(lambda daemons=daemons: len(sh(*daemons).split()) == 1, "the earlier daemon to go", 90)
        node.wait_allocatable(B3, 32)
        node.wait_allocatable(GPU, 10)
        image_ids.append(sh(*daemons[:-1], "jsonpath={.items[0].status.containerStatuses[0].imageID}"))
        registers.append([node.registered(key) for key in REGISTERS])
        assert node.run(ascend_pod(f"npu-{number}", chip)).env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"
        assert node.run(gpu_pod(f"gpu-{number}", (card, 4000, 0))).env["CUDA_DEVICE_MEMORY_LIMIT_0"] == "4000m"
        names += [f"npu-{number}", f"gpu-{number}"]
        too_much = gpu_pod(f"over-{number}", (card, 15361 - 4000 * (number + 1), 0))
        assert "would hold 15361 of 15360 MiB" in node.refusal(too_much)
        log = sh(*SYSTEM, "logs", "daemonset/ours")
        assert not [words for words in ("Traceback", "damaged", "unknown form", "newer release") if words in log]
    assert all(map(node.undisturbed, names))
    assert registers[0] == registers[1] == registers[2]
    assert image_ids[0] == image_ids[2] != image_ids[1]
