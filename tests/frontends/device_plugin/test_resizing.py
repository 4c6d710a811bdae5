"""Without a scheduler, a change of settings applies only to capacity that is free."""

from dataclasses import replace

import pytest

from hami_plugin.errors import Conflict
from hami_plugin.model.allocation import Share
from hami_plugin.node import checks
from hami_plugin.simulation.kubelet import Rejected
from tests.support.pods import CORE, GPU, NEURON, pod
from tests.support.values import allocation, claim, made, resource

NPU = "huawei.com/Ascend310P"


def split(count, **more):
    return {"nvidia": {"deviceSplitCount": count, **more}}


def sliced(replicas, rename=False):
    resources = [{"name": GPU, "replicas": replicas}]
    return {"version": "v1", "sharing": {"timeSlicing": {"renameByDefault": rename, "resources": resources}}}


def npus(count, soft=False):
    return {"nodes": [{"name": "node-1", "vDeviceCount": count, "hami-vnpu-core": soft}]}


# The settings before, the pods that run, the settings after, its resource and count, and how many more pods fit.
CHANGES = {
    "whole to four": (split(1), 1, split(4), GPU, 4, 0),
    "two to four": (split(2), 1, split(4), GPU, 4, 2),
    "two to four, full": (split(2), 2, split(4), GPU, 4, 0),
    "two to three": (split(2), 1, split(3), GPU, 3, 1),
    "less memory": (split(2, deviceMemoryScaling=2), 1, split(4), GPU, 4, 0),
    "whole to time-sliced": (split(1), 1, sliced(4), GPU, 4, 0),
    "whole to time-sliced under another name": (split(1), 1, sliced(4, rename=True), f"{GPU}.shared", 4, 0),
    "time-sliced to split": (sliced(2), 1, split(4), GPU, 4, 0),
    "more time slices": (sliced(2), 2, sliced(4), GPU, 4, 2),
    "a whole chip to templates": (npus(1), 1, npus(7), NPU, 7, 0),
    "soft slices": (npus(2, soft=True), 1, npus(4, soft=True), NPU, 4, 2),
}


def fill(node, resource, prefix):
    count = 0
    while True:
        try:
            node.run(pod(f"{prefix}{count}", {resource: 1}))
        except Rejected:
            return count
        count += 1


@pytest.mark.parametrize("case", CHANGES)
def test_only_what_running_pods_leave_free_is_given_out(scene, case):
    before, running, after, resource, count, fitting = CHANGES[case]
    is_npu = resource == NPU
    node = scene("310p3" if is_npu else "t4")
    flags = "--scheduler=none", node.limiters, f"--{'node-' * is_npu}config-file={node.write('config.json', before)}"
    daemon = node.start(*flags)
    for number in range(running):
        node.run(pod(f"old{number}", {NPU if is_npu else GPU: 1}))
    daemon.stop()
    node.write("config.json", after)
    node.start(*flags)
    assert fill(node, resource, "new") == fitting
    for name in list(node.api.objects["pods"]):
        node.delete(name)
    node.wait_healthy(resource, count)


def test_a_call_that_overtakes_the_new_list_is_refused_unless_it_reuses_its_own_id():
    whole, quarter = Share("d0", 100, 100, booking="id-0"), Share("d0", 25, 25, booking="id-1")
    held = [replace(allocation(made("other")), shares=(whole,))]
    request = replace(claim(made("me"), of=resource(scheduled=False)), shares=(quarter,))
    with pytest.raises(Conflict, match="under earlier settings"):
        checks.check_capacity([request], held)
    checks.check_capacity([replace(request, shares=(replace(quarter, booking="id-0"),))], held)


def test_cores_that_another_plugin_gave_out_under_its_own_ids_stay_held(scene):
    node = scene("inf2.24xlarge")
    daemon = node.start("--scheduler=none")
    (served,) = node.run(pod("earlier", {CORE: 1}))
    daemon.stop()
    node.kubelet.served = [served._replace(ids=["their-core-0"])]
    node.kubelet.write_checkpoint()
    node.start("--scheduler=none")
    (whole,) = node.run(pod("five", {NEURON: 5}))
    assert served.response.devices[0].container_path not in [device.container_path for device in whole.response.devices]
    assert "is held by default/earlier" in node.refusal(pod("sixth", {NEURON: 1}))
