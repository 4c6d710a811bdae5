"""Claims under the stock scheduler, with the gates on."""

import json

import pytest
import yaml

from hami_plugin.simulation.stage import wait_for
from tests.cluster.canaries import THEIR_DEVICES, THREE_VENDORS, assert_passes, canary_image
from tests.cluster.dra.driving import EXAMPLES
from tests.cluster.node import CLAIMS, sh
from tests.support.claims import GPUS, MIG, NEURONS, NPUS, claiming_pod, request, user
from tests.support.pods import GPU, cards, container, gpu_pod, pod

DESCRIPTION = "hami-plugin.io/devices"
LIMIT, DEVICES = "CUDA_DEVICE_MEMORY_LIMIT_0", "HAMI_PLUGIN_DEVICES"


def test_three_claims_share_a_gpu_with_their_own_limits_and_the_commands_know_them(dra):
    node = dra.node
    daemon = dra.start("t4")
    for name, memory, cores in (("a", 3000, 30), ("b", 4000, 0), ("c", 5000, 60)):
        seen = dra.run(name, request(GPUS, memory=f"{memory}Mi", cores=cores))
        assert (seen.env[LIMIT], seen.env["CUDA_DEVICE_SM_LIMIT"]) == (f"{memory}m", str(cores))
        assert seen.env["SIMULATED_CDI_DEVICE"] == cards(node.machine)[0]
        assert {"/usr/local/vgpu/libvgpu.so", "/etc/ld.so.preload"} <= seen.mounts
    hopper = f"device.attributes['{GPUS}'].architecture == 'Hopper'"
    waiting = {
        "MemoryFull": request(GPUS, memory="4000Mi", cores=0),
        "CoresFull": request(GPUS, memory="100Mi", cores=11),
        "LargerThanAnyDevice": request(GPUS, memory="20Gi", cores=0),
        "TooManyDevices": request(GPUS, 2),
        "NoSuchResource": request(NPUS),
        "SelectorMismatch": request(GPUS, selector=hopper, memory=1, cores=0),
    }
    for cause, wish in waiting.items():
        dra.submit(cause.lower(), wish)
    assert all(dra.keeps_waiting(cause.lower()) for cause in waiting)
    answers = {each["name"]: each for each in dra.ask("why")["pods"]}
    assert {name: each["cause"] for name, each in answers.items()} == {cause.lower(): cause for cause in waiting}
    assert "Hopper" in answers["selectormismatch"]["message"]

    inspected = dra.ask("inspect")
    (device,) = inspected["nodes"][0]["devices"]
    assert (device["scheduler"], device["memory_used"], device["cores_used"], device["shares_used"]) == (
        "dra",
        12000,
        90,
        3,
    )
    assert (inspected["faults"], inspected["warnings"], inspected["waiting"]) == (0, 0, 6)
    assert [bool(dra.ask("capacity", "--memory", each)["fits"]) for each in ("3360", "3361")] == [True, False]
    top = json.dumps(dra.ask("top", "--url", daemon.address))
    assert all(f'"pod": "{name}"' in top for name in "abc")
    saved = sh("kubectl", "get", "nodes,pods,resourceclaims,resourceslices", "-A", "-o", "json")
    assert json.loads(sh("kubectl", "hami", "inspect", "-o", "json", "-f", "-", stdin=saved)) == inspected
    saved = sh("kubectl", "get", "nodes,pods", "-A", "-o", "json")
    assert "ClaimsUnread" in sh("kubectl", "hami", "inspect", "-f", "-", stdin=saved)
    assert "devices can be shared" in sh("hami-plugin", "doctor", "--scheduler=dra", *node.arguments())


def test_four_claims_share_a_910b3_and_a_fifth_runs_when_one_leaves(dra):
    dra.start("910b3")
    wish = request(NPUS, selector=f"device.attributes['{NPUS}'].physicalID == 5", memory="10Gi")
    for name in "abcd":
        env = dra.run(name, wish).env
        assert (env["ASCEND_VISIBLE_DEVICES"], env["ASCEND_VNPU_SPECS"]) == ("5", "vir05_1c_16g")
    assert dra.keeps_waiting(dra.submit("e", wish))
    dra.node.delete("b")
    assert dra.node.seen("e").env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"
    assert dra.ask("capacity")["models"][0]["memory_held_mib"] == 65536


@pytest.mark.parametrize(("profile", "stride"), [("inf1.6xlarge", 4), ("inf2.24xlarge", 2)])
def test_neuron_cores_are_distinct_by_the_nodes_own_geometry(dra, profile, stride):
    dra.start(profile)
    seen = [dra.run(f"p{number}", request(NEURONS, cores=1)) for number in range(stride + 2)]
    got = [(*each.neuron_files, each.env["NEURON_RT_VISIBLE_CORES"]) for each in seen]
    assert got == [(f"/dev/neuron{number // stride}", str(number % stride)) for number in range(stride + 2)]
    pair = dra.run("pair", request(NEURONS, 2), matching=f"{NEURONS}/linkGroup2")
    assert pair.neuron_files == ["/dev/neuron2", "/dev/neuron3"]
    assert [each["cores_used"] for each in dra.ask("inspect")["nodes"][0]["devices"]][:4] == [stride, 2, stride, stride]


def test_four_gpus_of_a_dgx1_come_as_a_linked_quad(dra):
    dra.start("dgx1")
    card = cards(dra.node.machine)
    assert dra.run("one", request(GPUS)).env[DEVICES] == card[0]
    quad = dra.run("quad", request(GPUS, 4), matching=f"{GPUS}/linkGroup4")
    assert (quad.env[DEVICES], LIMIT in quad.env) == (",".join(card[4:]), False)
    assert dra.run("pair", request(GPUS, 2), matching=f"{GPUS}/linkGroup2").env[DEVICES] == ",".join(card[1:3])
    dra.node.delete("pair")
    dra.run("third", request(GPUS, selector=f"device.attributes['{GPUS}'].minor == 1"))
    assert dra.keeps_waiting(dra.submit("split", request(GPUS, 2), matching=f"{GPUS}/linkGroup2"))
    assert dra.why("split")["cause"] == "NoLinkedSet"


def test_requests_containers_plain_limits_and_mig_instances_each_get_their_own(dra):
    node = dra.node
    node.simulate("a100")
    card = cards(node.machine)
    node.machine.call("nvidia-smi", ["-i", card[7], "-mig", "1"])
    for placed in ("19:6", "9:0"):
        assert node.machine.call("nvidia-smi", ["mig", "-i", card[7], "-cgi", placed, "-C"]).status == 0
    dra.start()
    assert sorted(name for name in dra.published() if "mig" in name) == ["gpu-5-mig-1g5gb-19-6", "gpu-5-mig-3g20gb-9-0"]
    instance = dra.run("mig", request(MIG, selector="device.attributes['gpu.nvidia.com'].profile == '3g.20gb'")).env
    assert (instance["SIMULATED_CDI_DEVICE"][:4], LIMIT in instance) == ("MIG-", False)

    wishes = request(GPUS, name="x", memory="30000Mi", cores=0), request(GPUS, name="y", memory="20000Mi", cores=0)
    containers = user("two/x", name="x"), user("two/y", name="y"), user(name="none")
    dra.submit("two", *wishes, containers=containers, spec={"init": [user("two", ends=True)]})
    both = node.seen("two").env
    assert (both[LIMIT], both["CUDA_DEVICE_MEMORY_LIMIT_1"]) == ("30000m", "20000m")
    assert [node.seen("two", name).env.get(LIMIT) for name in ("x", "y", "none")] == ["30000m", "20000m", None]
    node.create(claiming_pod("guest", user("two/y")))
    assert node.seen("guest").env[DEVICES] == card[1]

    node.create(pod("plain", {GPU: 2}))
    assert node.seen("plain").env[DEVICES] == ",".join(card[2:4])


def test_a_faulty_or_cordoned_device_takes_no_new_claim_and_comes_back(dra):
    node = dra.node
    dra.start("t4")
    wish = request(GPUS, memory="1Gi", cores=0)
    dra.run("before", wish)

    def health():
        (shown,) = node.pod("before")["status"]["containerStatuses"][0].get("allocatedResourcesStatus") or [{}]
        return shown.get("resources", [{}])[0].get("health")

    node.machine.set_fault("nvidia", 0, "ecc")
    wait_for(lambda: dra.published()["hami-gpu-0"].get("taints") and health() == "Unhealthy", "the fault to show")
    assert dra.keeps_waiting(dra.submit("faulty", wish))
    assert dra.why("faulty")["cause"] == "DeviceFaulty"
    node.machine.set_fault("nvidia", 0, None)
    node.seen("faulty")
    dra.ask("cordon", node.name, "0")
    wait_for(lambda: dra.published()["hami-gpu-0"].get("taints"), "the cordon")
    assert dra.keeps_waiting(dra.submit("cordoned", wish))
    assert dra.why("cordoned")["cause"] == "DeviceCordoned"
    dra.ask("uncordon", node.name, "0")
    node.seen("cordoned")
    assert node.undisturbed("before")


def test_a_refused_pod_waits_and_why_gives_the_reason(dra):
    dra.start("910b3")
    dra.submit("p", request(NPUS, memory="1Gi"), containers=[user("p", env={"ASCEND_VNPU_SPECS": "vir10_3c_32g"})])
    wait_for(lambda: dra.node.events("FailedPrepareDynamicResources"), "the refusal")
    answer = dra.why("p")
    assert (answer["cause"], answer["phase"], "sets ASCEND_VNPU_SPECS" in answer["message"]) == (
        "Refused",
        "Pending",
        True,
    )


def test_the_examples_run(dra):
    dra.start("dgx1+910b3+trn1.32xlarge")
    names = sorted(file.stem for file in EXAMPLES.glob("*.yaml") if file.stem != "classes")
    for name in names:
        template, example = yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())
        dra.node.apply(template)
        main = container({}) | {"resources": example["spec"]["containers"][0]["resources"]}
        dra.node.create(pod(name, main, resourceClaims=example["spec"]["resourceClaims"]))
    counts = {name: len(dra.node.seen(name).env[DEVICES].split(",")) for name in names}
    assert counts == {"gpu-quad": 4, "gpu-share": 1, "neuron-core": 1, "neuron-quad": 4, "npu-slice": 1}


@pytest.mark.parametrize("strategy", ["cdi-cri", "cdi-annotations"])
def test_the_device_plugins_cdi_strategies_reach_a_container(node, strategy):
    node.start("a100", f"--device-list-strategy={strategy}")
    card = cards(node.machine)[3]
    env = node.run(gpu_pod("p", (card, 3000, 30))).env
    assert (env["SIMULATED_CDI_DEVICE"], env[LIMIT], "NVIDIA_VISIBLE_DEVICES" in env) == (card, "3000m", False)


def test_verify_passes(dra):
    dra.node.simulate(THREE_VENDORS)
    image = canary_image(dra.node)
    dra.start()
    wait_for(lambda: len(dra.published()) == dra.node.annotations().get(DESCRIPTION, "").count("published_as") == 22)
    assert_passes(dra.node, image, THEIR_DEVICES)
    wait_for(lambda: not dra.node.api.request("GET", CLAIMS)["items"], "its claims to go")
