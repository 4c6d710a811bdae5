"""HAMi's own example pods, from the folder that $HAMI_EXAMPLES names. Their annotations and devices are kept."""

import os
from pathlib import Path

import pytest
import yaml

from hami_plugin.kube.api import node_path
from hami_plugin.simulation.stage import wait_for
from tests.cluster.conftest import peer
from tests.cluster.node import Seen
from tests.cluster.schedulers import Hami, device_config
from tests.support.pods import container, pod

pytestmark = [peer("HAMI_SCHEDULER"), peer("HAMI_EXAMPLES")]
VISIBLE = ("NVIDIA_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES")


def examples(vendor):
    for file in sorted(Path(os.environ["HAMI_EXAMPLES"], vendor).glob("*.yaml")):
        for each in yaml.safe_load_all(file.read_text()):
            if each and each["kind"] in ("Pod", "Job", "Deployment"):
                yield file.stem, each if each["kind"] == "Pod" else each["spec"]["template"]


@pytest.mark.parametrize(
    ("vendor", "profile"),
    [("nvidia", "a100"), ("awsneuron", "inf2.24xlarge"), ("ascend", "310p3"), ("ascend", "910b2"), ("ascend", "910a")],
)
def test_each_runs_or_is_kept_waiting_by_the_scheduler(node, cli, capsys, vendor, profile):
    kubeconfig = node.cluster_dir / "admin.conf"
    node.start(profile)
    label = {"metadata": {"labels": {"node.kubernetes.io/instance-type": profile}}}
    node.api.request("PATCH", node_path(node.name), label)
    wait_for(lambda: any(map(node.allocatable, node.kubelet_allocatable())))
    hami, ran = Hami(node, config=device_config()), 0
    waiting = {}
    offered = set(node.kubelet_allocatable())
    for number, (title, example) in enumerate(examples(vendor)):
        limits = [each.get("resources", {}).get("limits", {}) for each in example["spec"]["containers"]]
        limits = [{name: amount for name, amount in each.items() if "/" in name} for each in limits]
        if vendor == "ascend" and not any(offered & set(each) for each in limits):
            continue
        containers = [container(each, f"c{position}") for position, each in enumerate(limits)]
        name = f"example-{number}"
        node.create(pod(name, *containers, annotations=example.get("metadata", {}).get("annotations")))
        if hami.keeps_waiting(name):
            (answer,) = cli("why", name, "-o", "json", f"--kubeconfig={kubeconfig}").json["pods"]
            assert answer["cause"] in ("SelectorMismatch", "NoSuchResource"), f"{title}: {answer}"
            waiting[title] = answer["cause"]
        else:
            outcome = node.outcome(name, "c0")
            assert isinstance(outcome, Seen), f"{title}: {outcome}"
            assert outcome.neuron_files or set(VISIBLE) & set(outcome.env), title
            ran += 1
        node.delete(name)
    with capsys.disabled():
        print(f"{profile}: {ran} ran, and these wait: {waiting}")
    assert ran
