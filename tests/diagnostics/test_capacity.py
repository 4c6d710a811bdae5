"""`capacity`'s totals by namespace."""

import json

from tests.diagnostics.test_inspect import node, running
from tests.diagnostics.test_why import gpus, held
from tests.support.pods import CORE, GPU, NEURON, container, gpu_assignment, neuron_pod, pod, segment


def test_each_namespace_holds_the_larger_part_of_memory_and_cores_and_init_containers_add_nothing(cli, tmp_path):
    segments = "".join(segment("NVIDIA", ("g1", memory, 0)) + ";" for memory in (6144, 12288))
    with_init = running(pod("c", {GPU: 1}, init=[container({GPU: 1}, "first")], annotations=gpu_assignment(segments)))
    with_init["metadata"]["namespace"] = "other"
    items = [gpus(), held("a", "g0", 6144, 10), held("b", "g0", 1024, 60), with_init]

    def capacity(*flags):
        (tmp_path / "cluster").write_text(json.dumps({"kind": "List", "items": items}))
        return cli("capacity", "-f", tmp_path / "cluster", *flags)

    def totals(*flags):
        found = capacity("-o", "json", *flags).json["namespaces"]
        return [(total["namespace"], total["pods"], total["devices_held"], total["memory_held_mib"]) for total in found]

    assert totals() == [("default", 2, 0.85, 7168), ("other", 1, 0.5, 12288)]
    assert totals("--model=h100") == []
    assert capacity().out.splitlines()[-1].split() == ["other", "A10", "1", "0.50", "12", "GiB"]
    items = [node({}, {NEURON: 2, CORE: 4}), running(neuron_pod("core", CORE, 1, {0: 2}))]
    assert totals() == [("default", 1, 0.5, 0)]
