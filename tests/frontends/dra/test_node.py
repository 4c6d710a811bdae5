"""What a node publishes under DRA, and when it yields to another driver."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from hami_plugin.frontends.dra import slices
from hami_plugin.frontends.dra.pools import Pool
from hami_plugin.frontends.dra.slices import ClusterFeatures
from hami_plugin.kube.kubelet.stubs import pluginregistration_pb2, pluginregistration_pb2_grpc
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Device, Resource
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.dra import NodeFacts
from hami_plugin.vendors.registry import dra_profiles
from tests.support.claims import GPUS, NEURONS, claiming_pod, user
from tests.support.dra_scene import IMPATIENT, booked
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import GPU, cards, pod
from tests.support.stage import patched

MODERN = ClusterFeatures(sharing=True, taints=True, needs_padding=False)


def pool_of(driver, resources):
    devices = [device for resource in resources for device in resource.devices if driver.serves(device)]
    names = {device.id: driver.device_name(device, driver.device_number(device)) for device in devices}
    return Pool(driver, driver.resource(resources, names), names)


def published(node, features=MODERN, driver=0):
    found = node.scan()
    driver = dra_profiles(found.vendor)[driver]
    return slices.devices_by_slice(pool_of(driver, found.resources), NodeFacts({}, found.driver), features)


def attribute(entries, name):
    return [next(iter(entry["attributes"][name].values())) for entry in entries]


def test_a_gpu_has_upstreams_attributes_and_they_are_remembered(bench):
    node = bench("a100", scheduler="dra")
    address = "sys/bus/pci/devices/0000:81:00.0"
    (root := node.machine.root / "sys/devices/pci0000:80").mkdir(parents=True)
    (node.machine.root / address).symlink_to((node.machine.root / address).rename(root / "0000:81:00.0"))
    first = published(node)[0][0]
    common = {
        "uuid": cards(node.machine)[0],
        "productName": "NVIDIA A100-SXM4-40GB",
        "brand": "NVIDIA",
        "architecture": "Ampere",
        "cudaComputeCapability": "8.0.0",
        "driverVersion": "535.86.15",
        "cudaDriverVersion": "12.2.0",
        "pcieBusID": "0000:81:00.0",
    }
    assert {name: next(iter(value.values())) for name, value in first["attributes"].items()} == {
        "type": "hami-gpu",
        "minor": 2,
        **common,
        **{f"gpu.nvidia.com/{name}": value for name, value in {"type": "gpu", "index": 0, **common}.items()},
        "resource.kubernetes.io/pciBusID": "0000:81:00.0",
        "resource.kubernetes.io/pcieRoot": "pci0000:80",
        "resource.kubernetes.io/numaNode": 0,
        "linkGroup2": 0,
        "linkGroup4": 0,
        "linkGroup8": 0,
        "hami-plugin.io/mode": "shared",
        "hami-plugin.io/resourceName": "",
    }
    assert {name: each["requestPolicy"]["default"] for name, each in first["capacity"].items()} == {
        "memory": "40960Mi",
        "cores": "0",
        "gpu.nvidia.com/memory": "0",
        "shares": "1",
    }
    node.host.calls.clear()
    node.scan()
    assert not any("-x" in call for call in node.host.calls)
    node.machine.set_mood("nvidia-smi", "fail")
    assert published(node.restart())[0][0] == first


def test_a_driver_without_the_compute_capability_still_gives_every_attribute(bench):
    assert attribute(published(bench("t4", scheduler="dra"))[0], "cudaComputeCapability") == ["0.0.0"]


def test_a_lone_share_is_the_whole_card_and_needs_no_limiter(bench):
    node = bench("t4", scheduler="dra", device_split_count=1, limiter_source=None)
    assert "allowMultipleAllocations" not in published(node)[0][0]
    assert "LimiterMissing" not in node.problems


def test_mig_on_demand_is_refused_with_the_remedy(bench):
    node = bench("a100", node={"nodeconfig": [{"name": "node-1", "operatingmode": "mig"}]}, scheduler="dra")
    node.scan()
    assert "not supported under DRA" in node.problems["ConfigInvalid"]


@pytest.mark.parametrize(
    ("profile", "sizes", "shares"),
    [("910b3", ["16384Mi", "32768Mi", "65536Mi"], "4"), ("910b2", ["8192Mi", "16384Mi", "32768Mi", "65536Mi"], "6")],
)
def test_a_chip_is_sized_by_its_templates_and_counted_by_them_and_its_ai_cpus(bench, profile, sizes, shares):
    capacity = published(bench(profile, scheduler="dra"))[0][0]["capacity"]
    assert (list(capacity), capacity["shares"]["value"]) == (["memory", "shares"], shares)
    assert capacity["memory"]["requestPolicy"] == {"default": sizes[-1], "validValues": sizes}


def test_a_chip_that_no_table_knows_is_published_at_its_measured_size(bench):
    assert published(bench("950pr", scheduler="dra"))[0][0]["capacity"]["memory"]["value"] == "131072Mi"


@pytest.mark.parametrize(
    ("profile", "size", "expected"),
    [
        ("dgx1", 4, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("dgx1", 2, [[0, 3], [1, 2], [4, 7], [5, 6]]),
        ("910b-box16", 8, [list(range(8)), list(range(8, 16))]),
        ("inf2.24xlarge", 4, [[0, 1, 2, 3], [4], [5]]),
        ("inf2.24xlarge", 2, [[0, 1], [2, 3], [4, 5]]),
        ("trn1.32xlarge", 2, [[index] for index in range(16)]),
    ],
)
def test_link_groups_are_the_best_linked_sets_that_the_hardware_allows(bench, profile, size, expected):
    resource = bench(profile, scheduler="dra").scan().resources[0]
    groups = {}
    for device in resource.devices:
        groups.setdefault(slices.link_groups(resource)[device.id][(8, 4, 2).index(size)], []).append(device.index)
    assert sorted(groups.values()) == expected


def test_padding_comes_first_and_only_where_the_scheduler_needs_it(bench):
    node = bench("inf2.24xlarge", scheduler="dra")
    assert attribute(published(node, MODERN._replace(needs_padding=True))[0], "resourceType") == (
        ["padding"] * 32 + ["neuron_device"] * 6
    )
    assert len(published(node)[0]) == len(published(node, ClusterFeatures(False, False, True))[0]) == 6


def test_slices_are_written_again_when_deleted_or_edited_and_else_left_alone(dra):
    node = dra("t4", GPUS)
    node.api.put("resourceslices", {"metadata": {"name": "left"}, "spec": {"driver": GPUS, "pool": {}, "devices": []}})
    node.serve()
    (ours,) = node.api.objects["resourceslices"].values()
    node.api.put("resourceslices", ours, "DELETED")
    wait_for(node.published, "the slice")
    node.api.put("resourceslices", ours | {"spec": ours["spec"] | {"devices": []}})
    wait_for(node.published, "its devices")
    node.annotate({"hami-plugin.io/cordon": cards(node.machine)[0]})
    wait_for(lambda: node.published()["hami-gpu-0"].get("taints"), "the cordon")
    writes = [method for method, path in node.api.requests if path.endswith(ours["metadata"]["name"])]
    assert (writes, node.api.node["metadata"]["labels"]["hami-plugin.io/nvidia.count"]) == (["PUT"] * 4, "1")


def test_a_server_that_drops_sharing_and_taints_gets_whole_devices_and_no_faulty_one(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.api.dropped_fields = "allowMultipleAllocations", "taints"
    node.serve()
    assert node.published()["neurondevice0"]["capacity"] == {"cores": {"value": "2"}}
    assert "DRAConsumableCapacity" in wait_for(lambda: node.events("SharingUnavailable"), "the warning")[0]
    node.machine.set_fault("neuron", 3, "ecc")
    wait_for(lambda: "neurondevice3" not in node.published(), "the device to go")


def test_an_old_cluster_and_a_refused_registration_are_named(dra):
    node = dra("t4", GPUS)
    node.api.intercept = lambda method, path, token: 404 if "resource.k8s.io" in path else None
    daemon = node.start(ready=False)
    wait_for(lambda: "needs Kubernetes 1.34" in daemon.get("/readyz")[1] and node.sockets(), "the reason")
    node.register(plugin_registered=False, error="no such version")
    assert "no such version" in daemon.get("/readyz")[1]
    node.sockets()[0].unlink()
    wait_for(node.sockets, "a new socket")


@contextlib.contextmanager
def other_driver(path, name):
    class Registration(pluginregistration_pb2_grpc.RegistrationServicer):
        def GetInfo(self, request, context):
            return pluginregistration_pb2.PluginInfo(type="DRAPlugin", name=name)

    server = grpc.server(ThreadPoolExecutor(1))
    pluginregistration_pb2_grpc.add_RegistrationServicer_to_server(Registration(), server)
    server.add_insecure_port(f"unix:{path}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


def test_it_yields_to_a_driver_of_the_same_name_or_hardware_and_takes_over_when_that_leaves(dra):
    node = dra("t4", GPUS)
    with other_driver(node.registry / "unrelated.sock", "compute-domain.nvidia.com"):
        daemon = node.serve()
    node.served("running", booked("hami-gpu-0", memory="1000Mi", cores=0))
    with other_driver(node.registry / "cards.sock", "gpu.nvidia.com"):
        wait_for(lambda: not node.published(), "the slice to go")
        assert "cards.sock" in node.prepare("p", booked("hami-gpu-0")).error
        assert node.prepare("running").error == ""
    wait_for(node.published, "the slice to return")
    theirs = {"metadata": {"name": "theirs"}, "spec": {"driver": GPUS, "pool": {}, "devices": []}}
    with other_driver(node.registry / "same.sock", GPUS):
        wait_for(lambda: not node.sockets() and not node.published(), "the daemon to stand back")
        node.api.put("resourceslices", theirs)
        assert "same.sock" in daemon.get("/readyz")[1]
        wait_for(lambda: len(node.events("RivalPlugin")) == 2, "the Event")
        assert list(node.api.objects["resourceslices"]) == ["theirs"]
    wait_for(lambda: node.sockets() and node.published(), "the takeover")


def test_nothing_is_published_while_a_device_plugin_or_its_pods_have_the_devices(dra):
    node = dra("t4", GPUS)
    daemon = node.serve()

    def blocked_by(cause):
        wait_for(lambda: cause in daemon.get("/readyz")[1] and not node.published(), cause)

    with contextlib.closing(OtherPlugin(node.kubelet.folder / "device-plugins", "nvidia-gpu.sock", GPU, ["a"])):
        blocked_by("nvidia-gpu.sock")
    number = "volcano.sh/vgpu-number"
    with contextlib.closing(OtherPlugin(node.kubelet.folder / "device-plugins", "unknown.sock", number, ["a"])):
        node.api.patch("nodes", "node-1", {"status": {"allocatable": {number: "10"}}})
        blocked_by(number)
    node.api.patch("nodes", "node-1", {"status": {"allocatable": {number: "0"}}})
    with contextlib.closing(OtherPlugin(node.kubelet.folder / "device-plugins", "nvidia-gpu.sock", GPU, ["a"])):
        node.wait_healthy(GPU, 1)
        node.run(pod("holder", {GPU: 1}))
    blocked_by("default/holder")
    node.delete("holder")
    wait_for(node.published, "the slice")


def test_a_count_that_no_plugin_stands_behind_is_removed_and_keeps_nothing_from_being_published(dra):
    node = dra("t4", GPUS)
    node.api.patch("nodes", "node-1", {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}})
    node.serve()
    assert node.published()
    wait_for(lambda: GPU not in node.api.node["status"]["capacity"], "the count to go")


def test_a_node_moves_to_the_device_plugin_only_when_its_claims_have_ended_and_back_when_that_has_left(dra):
    node = dra("t4", GPUS)
    uses_dra = node.serve()
    node.served("p", booked("hami-gpu-0"))
    guest = node.bind(claiming_pod("guest", user("p")))  # the kubelet makes no call for it
    (node.kubelet.folder / "pods" / guest.uid).mkdir()
    node.delete("p")
    wait_for(lambda: guest.uid in next(node.specs.glob("hami-plugin*")).read_text(), "the second pod to be noted")
    plugin = node.start("--scheduler=none", ready=False)
    wait_for(lambda: "hold them through DRA claims" in plugin.get("/readyz")[1], "the reason")
    assert not node.kubelet.healthy(GPU)
    node.call("Unprepare", "p")
    node.wait_healthy(GPU, 1)
    wait_for(lambda: not node.published(), "the slice to go")
    assert uses_dra.get("/readyz")[0] == 200  # or a rollout would never stop the other
    plugin.stop()
    wait_for(node.published, "the slice to return")


def test_only_a_daemon_that_can_serve_takes_over_and_it_knows_the_earlier_ones_claims(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.serve()
    node.served("a", booked("neurondevice0", cores=1))
    node.api.write_kubeconfig(node.folder / "other", "denied")
    node.api.intercept = lambda method, path, token: 403 if "denied" in token and "resourceclaims" in path else None
    new = node.start(f"--kubeconfig={node.folder}/other", ready=False, launcher=IMPATIENT)
    wait_for(lambda: "keeps serving, because this one cannot yet: GET" in new.get("/readyz")[1], "the reason")
    assert len(node.sockets()) == 1
    node.api.intercept = lambda method, path, token: None
    wait_for(lambda: len(node.sockets()) == 2, "the takeover")
    assert node.served("b", booked("neurondevice0", cores=1))["NEURON_RT_VISIBLE_CORES"] == "1"


def test_doctor_names_a_runtime_without_cdi_and_a_plugin_in_the_way(dra, cli):
    node = dra("t4", GPUS)
    node.api.patch("nodes", "node-1", {"status": {"allocatable": {GPU: "10"}}})
    (node.machine.root / "etc/containerd/config.toml").write_text("  enable_cdi = false")
    with contextlib.closing(OtherPlugin(node.kubelet.folder / "device-plugins", "unknown.sock", GPU, ["a"])):
        node.wait_healthy(GPU, 1)
        report = cli("doctor", "-o", "json", *node.arguments).json
    checks = {check["name"]: check["status"] for check in report["checks"]}
    assert (checks["CDI"], checks["DRA"], checks["nvidia ServedByDevicePlugin"]) == ("warning", "ok", "fault")


def test_a_vendor_without_a_driver_of_its_own_is_shared_by_memory():
    device = Device("toy", "serial", 3, "Toy", 2, offered_memory_mib=1024)
    (driver,) = dra_profiles("toy")
    pool = pool_of(driver, [Resource("toy", "example.com/toy", "Toy", (device,), True)])
    ((entry,),) = slices.devices_by_slice(pool, NodeFacts({}, ""), MODERN)
    assert (driver.name, entry["name"], list(entry["capacity"])) == (
        "toy.hami-plugin.io",
        "device-3",
        ["memory", "shares"],
    )
    assert driver.share(device, {"memory": 5 << 20}, frozenset()) == Share("serial", 5)


def test_many_devices_fill_several_slices_that_change_under_one_generation(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.api.dropped_fields = ("taints",)
    node.serve(launcher=patched("from hami_plugin.frontends.dra import slices", "slices._SLICE_LENGTH = 5"))

    def pools():
        return [each["spec"]["pool"] for each in node.api.objects["resourceslices"].values()]

    assert [(each["generation"], each["resourceSliceCount"]) for each in pools()] == [(2, 2)] * 2
    node.machine.set_fault("neuron", 0, "ecc")
    wait_for(lambda: [each["resourceSliceCount"] for each in pools()] == [1], "one slice")
    assert sorted(node.published()) == [f"neurondevice{index}" for index in range(1, 6)]


@pytest.mark.parametrize(("cpus", "shares"), [(3, 3), ("many", 4), (-1, 4)])
def test_a_configured_number_of_ai_cpus_caps_the_shares_and_an_odd_one_stops_nothing(bench, cpus, shares):
    chip = {"chipName": "910B3", "commonWord": "B3", "resourceName": "huawei.com/B3", "memoryAllocatable": 65536}
    chip |= {"aiCPU": cpus, "templates": [{"name": "vir05_1c_16g", "memory": 16384}]}
    assert bench("910b3", config={"vnpus": [chip]}, scheduler="dra").scan().devices[0].shares == shares
