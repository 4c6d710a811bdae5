"""The labels that OpenCost reads, which belong to NVIDIA's feature discovery where that runs."""

import pytest

from hami_plugin.model import foreign_labels
from hami_plugin.model.pods import Node
from hami_plugin.simulation.stage import wait_for
from tests.support.pods import GPU

COUNT, REPLICAS = "nvidia.com/gpu.count", "nvidia.com/gpu.replicas"
RECORDED = {foreign_labels.RECORD: f"{COUNT}=4"}


@pytest.mark.parametrize(
    ("labels", "annotations", "is_free"),
    [
        ({}, {}, True),
        ({COUNT: "4"}, RECORDED, True),
        ({COUNT: "4"}, {}, False),
        ({COUNT: "5"}, RECORDED, False),
        ({COUNT: "4"}, RECORDED | {"nfd.node.kubernetes.io/feature-labels": f"cpu-model.id,{COUNT}"}, False),
    ],
)
def test_only_an_absent_label_or_our_own_is_written_or_removed(labels, annotations, is_free):
    node = Node.parse({"metadata": {"name": "node", "labels": labels, "annotations": annotations}})
    assert foreign_labels.plan(node, {COUNT: "8"}) == (({COUNT: "8"}, f"{COUNT}=8") if is_free else ({}, None))
    assert foreign_labels.plan(node, {COUNT: None}) == ({COUNT: None} if is_free else {}, None)


def test_the_labels_come_with_the_flag_and_go_without_it_or_with_cleanup(scene, cli):
    node = scene("t4")

    def labels():
        return {key: value for key, value in node.api.node["metadata"]["labels"].items() if key in (COUNT, REPLICAS)}

    daemon = node.start(node.limiters, "--opencost-labels")
    wait_for(lambda: labels() == {COUNT: "1", REPLICAS: "10"})
    daemon.stop()
    daemon = node.start(node.limiters)
    wait_for(lambda: not labels() and foreign_labels.RECORD not in node.annotations)
    daemon.stop()
    node.api.patch("nodes", "node-1", {"metadata": {"labels": {REPLICAS: "1"}}})
    daemon = node.start(node.limiters, "--opencost-labels")
    wait_for(lambda: labels() == {COUNT: "1", REPLICAS: "1"})
    daemon.stop()
    node.wait_healthy(GPU, 0)
    assert f"Removed {COUNT}" in cli("cleanup", *node.arguments).out
    assert (labels(), node.annotations) == ({REPLICAS: "1"}, {})
