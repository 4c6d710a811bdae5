"""Claims in the shapes of NVIDIA's, HAMi's, Huawei's and AWS's drivers, under the stock scheduler."""

import json

from hami_plugin.simulation.stage import wait_for
from tests.cluster.images import helm
from tests.cluster.node import CLAIMS, sh
from tests.support.claims import GPUS, MIG, NEURONS, NPUS, every_device, request
from tests.support.pods import cards

NVIDIA, HUAWEI = "gpu.nvidia.com", "npu.huawei.com"
LIMIT, DEVICES = "CUDA_DEVICE_MEMORY_LIMIT_0", "HAMI_PLUGIN_DEVICES"
ATTRIBUTES, CAPACITY = f"device.attributes['{NVIDIA}']", f"device.capacity['{NVIDIA}']"


def sharing(**settings):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": settings}
    return [{"opaque": {"driver": NVIDIA, "parameters": parameters}}]


def test_nvidias_class_and_hamis_book_one_card_between_them(dra):
    dra.start("t4")
    selector = f"{ATTRIBUTES}.productName.contains('T4') && {CAPACITY}.memory.isGreaterThan(quantity('14Gi'))"
    whole = dra.run("whole", request(NVIDIA, selector=selector)).env
    assert (whole[DEVICES], LIMIT in whole) == (cards(dra.node.machine)[0], False)
    assert dra.keeps_waiting(dra.submit("hami", request(GPUS, memory="3000Mi", cores=30)))
    assert dra.keeps_waiting(dra.submit("part", request(NVIDIA, memory="4Gi")))
    assert dra.why("part")["cause"] == "MemoryFull"

    dra.node.delete("whole")
    assert [dra.node.seen(name).env[LIMIT] for name in ("hami", "part")] == ["3000m", "4096m"]
    assert dra.keeps_waiting(dra.submit("again", request(NVIDIA)))
    # This capacity is only there to be read. Taking from it would book memory that the others do not count.
    assert dra.keeps_waiting(dra.submit("twice", request(NVIDIA, **{"memory": "1Mi", f"{NVIDIA}/memory": "4Gi"})))


def test_nvidias_selectors_constraints_and_parameters(dra):
    node = dra.node
    node.simulate("a100")
    card = cards(node.machine)
    node.machine.call("nvidia-smi", ["-i", card[7], "-mig", "1"])
    for placed in ("19:6", "9:0"):
        assert node.machine.call("nvidia-smi", ["mig", "-i", card[7], "-cgi", placed, "-C"]).status == 0
    dra.start()
    by_uuid = {device["attributes"]["uuid"]["string"]: device["attributes"] for device in dra.published().values()}
    bus = by_uuid[card[3]]["pcieBusID"]["string"]
    on_bus = request(NVIDIA, selector=f"device.attributes['resource.kubernetes.io'].pciBusID == '{bus}'")
    assert dra.run("bus", on_bus, config=sharing(strategy="TimeSlicing")).env[DEVICES] == card[3]
    dra.run("first", request(NVIDIA, selector=f"{ATTRIBUTES}.index == 0"))
    near = dra.run("near", request(NVIDIA, 3), matching="resource.kubernetes.io/numaNode").env
    assert near[DEVICES] == ",".join(card[4:7])
    large = dra.run("large", request(MIG, selector=f"{CAPACITY}.multiprocessors.isGreaterThan(quantity('40'))")).env
    assert by_uuid[large[DEVICES]]["profile"] == {"string": "3g.20gb"}
    assert not node.events("ConfigWarning")

    dra.run("long", request(NVIDIA), config=sharing(strategy="TimeSlicing", timeSlicingConfig={"interval": "Long"}))
    assert "GpuConfig" in wait_for(lambda: node.events("ConfigWarning"), "the warning")[0]
    dra.submit("mps", request(NVIDIA), config=sharing(strategy="MPS"))
    wait_for(lambda: node.events("FailedPrepareDynamicResources"), "the refusal")
    answer = dra.why("mps")
    assert (answer["cause"], "runs no MPS" in answer["message"]) == ("Refused", True)


def test_huaweis_class_gives_a_whole_chip_by_its_physical_id(dra):
    dra.start("910b3")
    env = dra.run("chip", request(HUAWEI, selector=f"device.attributes['{HUAWEI}'].physicId == 5")).env
    assert (env["ASCEND_VISIBLE_DEVICES"], env.get("ASCEND_VNPU_SPECS", "")) == ("5", "")
    on_that_chip = request(NPUS, selector=f"device.attributes['{NPUS}'].physicalID == 5", memory="10Gi")
    assert dra.keeps_waiting(dra.submit("slice", on_that_chip))


def test_all_neuron_devices_come_by_their_network_node_and_why_names_the_one_that_is_missing(dra):
    node = dra.node
    label = "topology.k8s.aws/network-node-layer-3"
    sh("kubectl", "label", "node", node.name, f"{label}=nn-7")
    node.cleanups.callback(sh, "kubectl", "label", "node", node.name, f"{label}-")
    dra.start("inf2.24xlarge")
    selected = every_device(NEURONS, selector=f"device.attributes['{NEURONS}'].networkNodeLayer3 == 'nn-7'")
    assert len(dra.run("near", selected).neuron_files) == 6
    node.delete("near")

    last = dra.published()["neurondevice5"]["attributes"]["uuid"]["string"]
    sh("kubectl", "hami", "cordon", node.name, last)
    wait_for(lambda: dra.published()["neurondevice5"].get("taints"), "the taint")
    assert dra.keeps_waiting(dra.submit("all", every_device(NEURONS)))
    assert dra.why("all")["cause"] == "DeviceCordoned"
    sh("kubectl", "hami", "uncordon", node.name, last)
    node.seen("all")
    assert len(node.api.request("GET", f"{CLAIMS}/all")["status"]["allocation"]["devices"]["results"]) == 6


def test_the_chart_leaves_a_class_to_its_owner_and_makes_it_once_that_has_gone(dra):
    def classes():
        listed = json.loads(sh("kubectl", "get", "deviceclasses", "-o", "json"))["items"]
        return {item["metadata"]["name"]: item for item in listed}

    def upgrade():
        said = helm("upgrade", "default", "scheduler=dra", "nodeSelector.no=node", more=["--install"])
        assert "STATUS: deployed" in said
        return said

    node = dra.node
    dra.start("t4")
    sh("kubectl", "delete", "deviceclasses", "--all")
    node.cleanups.callback(sh, "helm", "uninstall", "ours", "-n", "default", check=False)
    owner = {"meta.helm.sh/release-name": "nvidia", "meta.helm.sh/release-namespace": "default"}
    theirs = {"selectors": [{"cel": {"expression": f"device.driver == '{NVIDIA}'"}}]}
    metadata = {"name": NVIDIA, "annotations": owner}
    node.apply({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": metadata, "spec": theirs})
    before = classes()[NVIDIA]
    for _ in range(2):  # the second run must still know its own classes
        said = upgrade()
        assert (classes()[NVIDIA], len(classes())) == (before, 7)
        assert [name for name in classes() if f"DeviceClass {name} is not" in said] == [NVIDIA]
    assert dra.keeps_waiting(dra.submit("p", request(NVIDIA)))
    answer = dra.why("p")
    assert (answer["cause"], f"DeviceClass {NVIDIA} does not select" in answer["message"]) == ("SelectorMismatch", True)

    sh("kubectl", "delete", "deviceclass", NVIDIA)
    assert dra.why("p")["cause"] == "NoSuchResource"
    upgrade()
    assert node.seen("p").env[DEVICES] == cards(node.machine)[0]
