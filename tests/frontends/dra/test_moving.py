"""Moving a node between DRA and the device plugin, and living beside other programs' plugins and drivers."""

import contextlib
import json
import socket
import time

import pytest

from hami_plugin.kube.kubelet import checkpoint, dra_checkpoint
from hami_plugin.simulation.stage import wait_for
from tests.frontends.dra.test_node import other_driver
from tests.support.claims import GPUS, NEURONS, NPUS, claiming_pod, user
from tests.support.dra_scene import booked
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B3, GPU, NEURON, cards, container, gpu_pod, pod
from tests.support.stage import patched

REGISTER = "hami.io/node-nvidia-register"
WATCHFUL = patched("from hami_plugin.frontends.dra import releaser", "releaser._LOOK_SECONDS = 0.1")


def as_plugin(node, *arguments, ready=False):
    return node.start("--scheduler=hami", *arguments, ready=ready, launcher=WATCHFUL)


def wait_unready(daemon, reason):
    wait_for(lambda: reason in daemon.get("/readyz")[1], reason)


def run_through_a_plugin(node, holder, resource=GPU, ids=("a",)):
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "earlier.sock", resource, ids)):
        node.wait_healthy(resource, len(ids))
        node.run(holder)


def set_status(node, **amounts):
    node.api.patch("nodes", "node-1", {"status": amounts})


def kubelet_has_claim(node, name, driver, *cdi_ids):
    """Runs a pod and writes its claim in the kubelet's checkpoint. A claim without CDI ids was refused."""
    bound = node.bind(claiming_pod(name))
    state = {"Devices": [{"DeviceName": "gpu-0", "CDIDeviceIDs": cdi_ids}] if cdi_ids else None}
    claim = {"ClaimUID": f"uid-{name}", "ClaimName": name, "Namespace": "default", "PodUIDs": {bound.uid: {}}}
    path = node.kubelet.folder / dra_checkpoint.FILE_NAME
    earlier = json.loads(json.loads(path.read_text())["Data"])["ClaimInfoStateList"] if path.exists() else []
    data = {"ClaimInfoStateList": [*earlier, claim | {"DriverState": {driver: state}}]}
    node.write("claims", {"Data": json.dumps(data)}).replace(path)


def test_a_stray_pod_with_a_plain_limit_withdraws_nothing(dra):
    node = dra("t4", GPUS)
    node.run(pod("stray", {GPU: 1}))
    daemon = node.start(ready=False)
    wait_for(node.published, "the slice", 10)
    assert "stray" not in daemon.get("/readyz")[1]


@pytest.mark.parametrize("resource", [GPU, "example.com/renamed"])
def test_a_plugins_pod_keeps_its_card_although_it_has_another_drivers_claim(dra, resource):
    node = dra("t4", GPUS)
    both = claiming_pod("holder", user("network"))
    both["spec"]["containers"].append(container({resource: 1}, "worker"))
    run_through_a_plugin(node, both, resource, [f"{cards(node.machine)[0]}-0"])
    daemon = node.start(ready=False)
    wait_unready(daemon, "default/holder hold")
    assert not node.published()
    holder = node.api.objects["pods"]["holder"]
    node.api.put("pods", holder, "DELETED")  # by force, so its containers still run
    wait_unready(daemon, holder["metadata"]["uid"])
    node.kubelet.release(holder["metadata"]["uid"])  # its entry stays in the checkpoint
    wait_for(node.published, "the slice")


def test_another_kind_of_device_and_a_finished_pod_hold_nothing(dra):
    node = dra("t4", GPUS)
    run_through_a_plugin(node, pod("network", {"example.com/nic": 1}), "example.com/nic")
    run_through_a_plugin(node, pod("done", {GPU: 1}))
    node.api.patch("pods", "done", {"status": {"phase": "Succeeded"}})
    node.serve()
    assert node.published()


@pytest.mark.parametrize("damage", ["unreadable", "lost"])
def test_without_a_checkpoint_a_limit_counts_unless_it_became_a_claim(dra, damage):
    node = dra("t4", GPUS)
    node.run(pod("holder", {GPU: 1}))
    node.run(pod("by-claim", {GPU: 1}))
    mapping = {"containerName": "main", "resourceName": GPU, "requestName": "container-0-request-0"}
    implied = {"resourceClaimName": "implied", "requestMappings": [mapping]}
    node.api.patch("pods", "by-claim", {"status": {"extendedResourceClaimStatus": implied}})
    if damage == "lost":
        set_status(node, capacity={GPU: "0"})
    else:
        (node.kubelet.plugins / checkpoint.FILE_NAME).write_text("{")
    wait_unready(node.start(ready=False), "default/holder hold")
    node.delete("holder")
    wait_for(node.published, "the slice")


def test_a_plugin_that_has_just_left_still_counts_until_its_last_pod_is_recorded(dra):
    node = dra("t4", GPUS)
    slow = patched(
        "from hami_plugin.frontends.dra import front_end, rivals",
        "front_end._LOOK_SECONDS = 0.1",
        "rivals._CHECKPOINT_SECONDS = 600",
    )
    with contextlib.closing(OtherPlugin(node.kubelet.plugins, "nvidia-gpu.sock", GPU, ["a"])):
        wait_unready(node.start(ready=False, launcher=slow), "nvidia-gpu.sock")
    time.sleep(1)
    assert not node.published()


@pytest.mark.parametrize(
    ("profile", "driver", "scheduler"),
    [("t4", GPUS, "hami"), ("t4", GPUS, "volcano"), ("910b3", NPUS, "hami"), ("inf2.24xlarge", NEURONS, "hami")],
)
def test_the_schedulers_annotations_go_once_the_plugin_has_left(dra, profile, driver, scheduler):
    node = dra(profile, driver)
    plugin = node.start(f"--scheduler={scheduler}")
    written = {key for key in node.annotations if not key.startswith("hami-plugin.io/")}
    others = {"hami.io/node-dcu-register": "x", "hami.io/node-handshake-Ascend310P": "Requesting_2026-01-01 00:00:00"}
    node.annotate(others)
    node.start(ready=False)
    wait_for(lambda: node.events("ServedByDevicePlugin"), "the new daemon")
    assert written and written <= node.annotations.keys()
    plugin.stop()
    wait_for(lambda: written.isdisjoint(node.annotations), "the annotations to go", 15)
    assert others.items() <= node.annotations.items()


def test_the_plugins_resources_and_alarms_leave_the_node_when_the_kubelet_has_let_go(dra):
    node = dra("t4+inf2.24xlarge", GPUS)
    node.machine.set_fault("neuron", 0, "ecc")

    def has_alarm():
        return any(
            condition["type"] == "NeuronDeviceFault" for condition in node.api.node["status"].get("conditions", ())
        )

    plugin = node.start("--scheduler=hami")
    node.annotate({"hami-plugin.io/cordon": node.registered("hami.io/node-register-AWSNeuron")[1]["id"]})
    wait_for(lambda: node.api.node["spec"].get("taints") and has_alarm(), "the alarms")
    plugin.stop()
    set_status(node, capacity={GPU: "0", "nvidia.com/mig-1g.5gb": "0", "example.com/nic": "4"})
    node.serve()

    def capacity():
        return set(node.api.node["status"]["capacity"])

    wait_for(lambda: capacity() == {GPU, "example.com/nic"}, "the name that the kubelet does not keep to go", 15)
    assert not node.api.node["spec"].get("taints") and not has_alarm()
    node.kubelet.devices.clear()
    node.kubelet.write_checkpoint()
    wait_for(lambda: capacity() == {"example.com/nic"}, "the other name to go")


def test_an_amount_in_the_nodes_status_goes_too(dra):
    node = dra("a100", GPUS)
    plugin = node.start("--scheduler=volcano")
    wait_for(lambda: "volcano.sh/vgpu-memory" in node.api.node["status"]["capacity"], "the amount")
    plugin.stop()
    node.serve()
    wait_for(lambda: "volcano.sh/vgpu-memory" not in node.api.node["status"]["capacity"], "the amount to go", 15)


def test_the_device_plugin_releases_old_claims_prepares_none_and_takes_back_the_slices(dra):
    node = dra("t4", GPUS)
    uses_dra = node.serve()
    node.served("p", booked("hami-gpu-0"))
    uses_dra.stop(kill=True)
    node.api.put(
        "resourceslices", {"metadata": {"name": "theirs"}, "spec": {"driver": GPUS, "pool": {}, "devices": []}}
    )
    (spec,) = node.specs.glob("hami-plugin*")
    spec.unlink()
    plugin = as_plugin(node)
    wait_for(node.sockets, "a socket for the claim", 10)
    wait_for(lambda: list(node.api.objects["resourceslices"]) == ["theirs"], "our slice to go")
    wait_for(spec.exists, "the spec, which a container needs to restart")
    wait_unready(plugin, "DRA claims such as default/p")
    assert "delete the pod" in node.prepare("p").error
    assert not node.kubelet.healthy(GPU)
    assert node.call("Unprepare", "p").error == ""
    node.wait_healthy(GPU, 10)
    wait_for(lambda: not list(node.registry.iterdir()), "both daemons' sockets to go")
    assert not spec.exists()


def test_the_record_of_a_claim_whose_pod_is_gone_is_dropped(dra):
    node = dra("t4", GPUS)
    uses_dra = node.serve()
    node.served("p", booked("hami-gpu-0"))
    uses_dra.stop()
    node.delete("p")
    node.api.put("resourceclaims", node.api.objects["resourceclaims"]["p"], "DELETED")
    as_plugin(node, ready=True)
    wait_for(lambda: not list(node.specs.glob("hami-plugin*")) and not node.sockets(), "the record to go", 10)


def test_it_leaves_the_calls_and_the_slices_to_a_dra_daemon_while_that_runs(dra):
    node = dra("t4", GPUS)
    earlier = node.serve()
    node.served("p", booked("hami-gpu-0"))
    (first,) = node.sockets()
    wait_unready(as_plugin(node), "DRA claims")
    time.sleep(0.5)
    assert (node.sockets(), [path for method, path in node.api.requests if method == "DELETE"]) == ([first], [])
    earlier.stop()
    (releasing,) = wait_for(node.sockets, "the device plugin's socket")
    node.start(ready=False)
    wait_for(lambda: node.sockets() and releasing not in node.sockets(), "the newer daemon to have the calls")


def test_a_refused_claim_is_released_and_another_programs_is_not(dra):
    node = dra("t4", GPUS)
    kubelet_has_claim(node, "refused", GPUS)
    plugin = as_plugin(node, ready=True)
    wait_for(node.sockets, "a socket for the claim", 10)
    assert node.call("Unprepare", "refused", "uid-refused").error == ""
    kubelet_has_claim(node, "theirs", GPUS, "k8s.example.com/claim=0")
    assert "another program prepared" in node.call("Unprepare", "theirs", "uid-theirs").error
    with other_driver(node.registry / "same.sock", GPUS):
        wait_unready(plugin, "same.sock")
        wait_for(lambda: not node.sockets(), "the socket to close")


@pytest.mark.parametrize(
    ("profile", "resource", "driver"),
    [
        ("t4", GPU, "gpu.nvidia.com"),
        ("t4", GPU, GPUS),
        ("910b3", B3, "npu.huawei.com"),
        ("inf2.24xlarge", NEURON, NEURONS),
    ],
)
def test_the_device_plugin_yields_to_a_dra_driver_of_its_hardware(dra, cli, profile, resource, driver):
    node = dra(profile, driver)
    with other_driver(node.registry / "unrelated.sock", "compute-domain.nvidia.com"):
        with other_driver(node.registry / "cards.sock", driver):
            plugin = as_plugin(node)
            wait_unready(plugin, "cards.sock")
            assert not node.kubelet.registrations and not [key for key in node.annotations if "register" in key]
            checks = cli("doctor", "-o", "json", *node.arguments, "--scheduler=hami").json["checks"]
            assert [check["status"] for check in checks if check["name"] == "rival"] == ["fault"]
        plugin.wait_until_ready()
        wait_for(lambda: node.kubelet.healthy(resource), "the takeover")


def test_a_driver_that_comes_later_gets_the_free_devices_and_running_pods_keep_their_ids(dra):
    node = dra("t4", GPUS)
    plugin = as_plugin(node, ready=True)
    (running,) = node.run(gpu_pod("running", (cards(node.machine)[0], 3000, 30)))

    def stands_back():
        return node.kubelet.healthy(GPU) == running.ids and node.registered(REGISTER)[0].get("count", 0) == 0

    with other_driver(node.registry / "cards.sock", "gpu.nvidia.com"):
        wait_for(stands_back, "the free ids to be withdrawn", 10)
        plugin.stop()
        node.wait_healthy(GPU, 0)
        plugin = as_plugin(node)
        wait_for(stands_back, "the held id to be listed again")
        kubelet_has_claim(node, "theirs", "gpu.nvidia.com", "k8s.gpu.nvidia.com/claim=0")
    wait_unready(plugin, "DRA claims such as default/theirs")  # the driver may only be restarting
    assert stands_back()
    node.delete("theirs")
    node.wait_healthy(GPU, 10)
    assert node.registered(REGISTER)[0]["count"] == 10


def test_a_silent_socket_and_a_damaged_claim_checkpoint_hold_up_nothing(dra):
    node = dra("t4", GPUS)
    (node.kubelet.folder / dra_checkpoint.FILE_NAME).write_text('{"Data": "[]"}')
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(node.registry / "silent.sock"))
        silent.listen()
        as_plugin(node, ready=True)
        assert len(node.kubelet.healthy(GPU)) == 10
