"""Prepare and unprepare, for claims as a scheduler, a slip or a forger would leave them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from hami_plugin.simulation.stage import LAUNCHER, wait_for
from tests.daemon.test_usage import series
from tests.support.claims import GPUS, NEURONS, NPUS, RETRY, claiming_pod, user
from tests.support.dra_scene import IMPATIENT, booked
from tests.support.pods import cards
from tests.support.vnpus import ATTACHED, add_vnpu, left, recorded_as_ours

LIMIT, CORES = "CUDA_DEVICE_MEMORY_LIMIT_0", "NEURON_RT_VISIBLE_CORES"


def gpu(memory, cores=0, minor=0, request="it"):
    return booked(f"hami-gpu-{minor}", request, memory=f"{memory}Mi", cores=cores)


def core(device=0, request="it"):
    return booked(f"neurondevice{device}", request, cores=1)


def test_gpu_claims_get_their_own_limits_and_a_container_gets_the_requests_that_it_names(dra):
    node = dra("a100", GPUS)
    daemon = node.serve()
    card = cards(node.machine)  # the minors are 2, 3, 0, 1
    first = node.prepare("share", gpu(3000, 30, request="it/small"))
    assert (first.devices[0].request_names, first.devices[0].cdi_device_ids[1].partition("=")[2]) == (["it"], card[2])
    assert (node.environment(first)[LIMIT], node.environment(first)["CUDA_DEVICE_SM_LIMIT"]) == ("3000m", "30")
    assert LIMIT not in node.served("whole", booked("hami-gpu-7"))

    two = node.prepare("two", gpu(1000, minor=1, request="a"), gpu(2000, minor=2, request="b"))
    assert [node.environment(two, request)[LIMIT] for request in "ab"] == ["1000m", "2000m"]
    together = node.environment(two)
    assert together["HAMI_PLUGIN_DEVICES"] == f"{card[0]},{card[3]}"
    assert (together[LIMIT], together["CUDA_DEVICE_MEMORY_LIMIT_1"]) == ("2000m", "1000m")
    assert len({each.cdi_device_ids[0] for each in two.devices}) == 3

    apart = user("apart/a", name="a"), user("apart/b", name="b")
    answer = node.prepare("apart", gpu(500, request="a"), gpu(700, request="b"), containers=apart)
    assert [node.environment(answer, request)[LIMIT] for request in "ab"] == ["500m", "700m"]

    node.bind(claiming_pod("guest", user("share")))
    wait_for(lambda: "guest" in daemon.get("/usage")[1], "the second user")
    held = {labels["device"]: value for labels, value in series(daemon)["hami_plugin_device_memory_allocated_bytes"]}
    assert held[card[2]] == (3000 + 500 + 700) << 20

    (region := next(node.host_root.glob("usr/local/vgpu/containers/claim_*_it")) / "claim.cache").touch()
    before = node.environment(first)
    assert (node.served("share"), region.exists()) == (before, True)


def test_claims_that_cannot_be_served_safely_are_refused_with_the_cause(dra):
    node = dra("a100", GPUS)
    node.serve("--device-split-count=3")
    node.served("held", gpu(30000, 60))
    node.served("first", gpu(1, minor=4))
    node.served("second", gpu(1, minor=4))
    node.served("third", gpu(1, minor=4))
    three = gpu(1, minor=1, request="a"), gpu(1, minor=2, request="b"), gpu(1, minor=3, request="c")
    cases = {
        "41000 MiB where it has 40960; the pod starts when that changes": ([gpu(11000)], ()),
        "110 percent of its cores": ([gpu(1, 50)], ()),
        "4 shares where it has 3": ([gpu(1, minor=4)], ()),
        "60000 MiB where": ([gpu(30000, minor=5, request=r) for r in "ab"], [user(f"SELF/{r}", name=r) for r in "ab"]),
        "which holds 40960": ([gpu(50000, minor=6)], ()),
        "0 MiB": ([gpu(0, minor=6)], ()),
        "two shares of GPU-": ([gpu(1), gpu(1)], ()),
        "one container would get two shares": ([gpu(1, request="a"), gpu(1, request="b")], ()),
        "which others name apart": (three, [user("SELF/a", "SELF/b"), user("SELF/b", name="other")]),
        "also gets nvidia devices from default/held": ([gpu(1, minor=1)], [user("SELF", "held")]),
        "no device 'padding-0'": ([booked("padding-0")], ()),
        "adminAccess": ([gpu(1) | {"adminAccess": True}], ()),
        "not allocated from": ([gpu(1) | {"pool": "elsewhere"}], ()),
        "not a name that the API server gives": ([gpu(1, request="..")], ()),
    }
    for number, (results, containers) in enumerate(cases.values()):
        node.book(f"c{number}", *results, containers=json.loads(json.dumps(containers).replace("SELF", f"c{number}")))
    with ThreadPoolExecutor(len(cases)) as threads:
        answers = list(threads.map(node.prepare, [f"c{number}" for number in range(len(cases))]))
    assert [
        (cause, answer.error) for cause, answer in zip(cases, answers, strict=True) if cause not in answer.error
    ] == []
    assert "has been deleted" in node.call("Prepare", "held", uid="a-namesake").error
    assert "not a name" in node.call("Unprepare", "held", uid="../../node").error
    assert len(list(node.specs.glob("hami-plugin*"))) == 4


def test_claims_that_were_prepared_are_prepared_again_under_a_lower_share_count(dra):
    node = dra("t4", GPUS)
    daemon = node.serve()
    before = [node.served(name, gpu(1000)) for name in "abc"]
    daemon.stop()
    node.serve("--device-split-count=2")
    assert [node.served(name) for name in "abc"] == before


def test_a_faulty_device_is_refused_and_its_pod_is_woken_when_it_is_well_again(dra):
    node = dra("t4", GPUS)
    node.serve()
    node.machine.set_fault("nvidia", 0, "ecc")
    wait_for(lambda: "taints" in node.published()["hami-gpu-0"], "the taint")
    assert "is unhealthy" in node.prepare("p", gpu(1000)).error
    woken = node.pod_annotations("p").get(RETRY)
    node.machine.set_fault("nvidia", 0, None)
    wait_for(lambda: node.pod_annotations("p").get(RETRY) != woken, "the pod to be woken")
    wait_for(lambda: not node.prepare("p").error, "the claim to be prepared")


def test_a_conflict_is_waited_out_and_so_is_an_api_outage_which_unprepare_does_not_notice(dra):
    node = dra("t4", GPUS)
    node.serve(launcher=LAUNCHER)
    node.served("old", gpu(15000))
    node.book("new", gpu(15000))
    node.api.intercept = lambda method, path, token: 503
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(node.served, "new")
        assert node.call("Unprepare", "unknown", uid="0-0").error == ""
        wait_for(lambda: ("GET", "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/new") in node.api.requests)
        node.api.intercept = lambda method, path, token: None
        wait_for(lambda: sum(path.endswith("resourceclaims/new") for _, path in node.api.requests) > 1)
        assert not waiting.done()
        node.api.intercept = lambda method, path, token: 503
        assert node.call("Unprepare", "old").error == ""
        assert waiting.result()[LIMIT] == "15000m"


def test_a_claim_is_not_judged_before_the_first_probe_or_on_a_node_that_has_lost_its_devices(dra):
    node = dra("t4", GPUS)
    daemon = node.serve()
    node.served("p", gpu(1000))

    def answer_after_restart(mood):
        node.machine.set_mood("nvidia-smi", mood)
        restarted = node.start(ready=False, launcher=IMPATIENT)
        wait_for(node.sockets, "the socket")
        return restarted, lambda: node.prepare("p").error

    daemon.stop()
    daemon, answer = answer_after_restart("hang")
    assert "the first probe of nvidia is not done" in answer()
    daemon.stop(kill=True)
    (node.folder / "state/nvidia.json").unlink()
    _, answer = answer_after_restart("fail")
    wait_for(lambda: f"offers no device of {GPUS}" in answer(), "the refusal")


def test_a_pod_that_is_gone_is_no_obstacle_but_one_that_cannot_be_read_is(dra):
    node = dra("t4", GPUS)
    node.serve(launcher=LAUNCHER)
    stored = node.book("p", gpu(1000))
    others = [*stored["status"]["reservedFor"], {"resource": "pods", "name": "gone", "uid": "its-uid"}]
    node.api.put("resourceclaims", stored | {"status": stored["status"] | {"reservedFor": others}})
    node.api.intercept = lambda method, path, token: 403 if path.endswith("/pods/gone") else None
    assert "/pods/gone: intercepted" in node.prepare("p").error
    assert sum(path.endswith("/pods/gone") for _, path in node.api.requests) == 1  # a denial is not waited out
    node.api.intercept = lambda method, path, token: None
    assert node.served("p")[LIMIT] == "1000m"


def test_a_stale_toolkit_spec_is_made_again_and_one_that_names_a_missing_file_is_refused(dra):
    node = dra("t4", GPUS)
    with node.machine.edit() as state:
        state["nvidia"]["cdi_files"] = ["/dev/nvidia-uvm"]
    node.serve()
    (node.machine.root / "dev/nvidia-uvm").unlink()
    assert "names /dev/nvidia-uvm, which is missing" in node.prepare("p", gpu(1000)).error
    with node.machine.edit() as state:
        state["nvidia"]["cdi_files"] = ["/dev/nvidiactl"]
    assert node.served("p")[LIMIT] == "1000m"


def test_ascend_claims_get_a_template_a_whole_chip_or_a_refusal(dra):
    node = dra("910a", NPUS)
    node.serve()

    def chip(number, memory):
        return booked(f"npu-{number}-0", memory=f"{memory}Mi")

    sliced = node.served("slice", chip(2, 4369))
    assert (sliced["ASCEND_VISIBLE_DEVICES"], sliced["ASCEND_VNPU_SPECS"]) == ("2", "vir04")
    assert node.served("pair", chip(1, 32768), chip(0, 32768)).keys() == {
        "ASCEND_VISIBLE_DEVICES",
        "HAMI_PLUGIN_DEVICES",
    }
    assert "on one chip only" in node.prepare("wide", chip(4, 4369), chip(5, 4369)).error
    assert "one link group" in node.prepare("rings", chip(3, 32768), chip(4, 32768)).error
    both = user("both", name="a"), user("both", name="b")
    assert "2 containers name one vNPU" in node.prepare("both", chip(2, 4369), containers=both).error
    sly = [user("sly", env={"ASCEND_VNPU_SPECS": "vir16"})]
    assert "sets ASCEND_VNPU_SPECS" in node.prepare("sly", chip(2, 4369), containers=sly).error
    node.bind(claiming_pod("late", user("slice")))
    assert "default/slice" in wait_for(lambda: node.events("ClaimMisused"), "the warning")[0]


def test_a_soft_ascend_node_limits_by_memory_and_cores(dra):
    node = dra("910b3", NPUS)
    node.serve(f"--node-config-file={node.write('n.yaml', 'nodes: [{name: node-1, hami-vnpu-core: true}]')}")
    assert node.published()["npu-0-0"]["attributes"]["type"] == {"string": "HAMivNPUCore"}
    for name, device, memory in (("part", "npu-0-0", "10240"), ("all-memory", "npu-1-0", "65536")):
        env = node.served(name, booked(device, memory=f"{memory}Mi", cores=30))
        assert (env["NPU_MEM_QUOTA"], env["NPU_PRIORITY"]) == (memory, "30")
    assert "NPU_MEM_QUOTA" not in node.served("whole", booked("npu-2-0", memory="64Gi", cores=100))


def test_the_sweep_leaves_the_vnpu_of_a_prepared_claim_and_destroys_it_afterwards(dra):
    node = dra("310p3", NPUS)
    node.serve("--cleanup-grace=0")
    node.served("p", booked("npu-0-0", memory="3Gi"))

    node.api.patch("pods", "p", {"status": {"phase": "Running"}})
    add_vnpu(node.machine, 100, ATTACHED, template="vir01")
    wait_for(lambda: recorded_as_ours(node.folder / "state") == [100], "a listing")
    assert left(node.machine) == [100]
    node.call("Unprepare", "p")
    wait_for(lambda: not left(node.machine), "the sweep")


def test_neuron_claims_get_distinct_cores_and_keep_them(dra):
    node = dra("trn2.48xlarge", NEURONS)
    node.serve()
    assert [node.served(name, core(1))[CORES] for name in "abc"] == ["0", "1", "2"]
    node.call("Unprepare", "a")
    assert node.served("c")[CORES] == "2"
    apart = user("two/x", name="x"), user("two/y", name="y")
    answer = node.prepare("two", core(1, "x"), core(1, "y"), containers=apart)
    assert [node.environment(answer, request)[CORES] for request in "xy"] == ["0", "3"]
    assert "all 4 cores" in node.prepare("fifth", core(1)).error
    node.served("lone", core(0))
    assert (
        "core 0 of node-1-AWSNeuron-0 is held by default/lone"
        in node.prepare("whole", booked("neurondevice0", cores=4)).error
    )
    assert "several single cores" in node.prepare("spread", core(2), core(3)).error
    assert "matchAttribute" in node.prepare("gap", *(booked(f"neurondevice{i}") for i in (4, 5, 6, 8))).error
    config = {"kind": "NeuronConfig", "logicalNeuronCore": 1}
    assert "this node has 2" in node.prepare("lnc1", booked("neurondevice9"), parameters=config).error
    env = node.served("lnc2", booked("neurondevice9"), parameters=config | {"logicalNeuronCore": 2})
    assert (env["NEURON_LOGICAL_NC_CONFIG"], CORES in env) == ("2", False)
    node.served("other", booked("neurondevice10"), parameters={"kind": "UltraServerConfig"})
    assert "UltraServerConfig" in wait_for(lambda: node.events("ConfigWarning"), "the warning")[0]


def test_a_record_and_its_spec_restore_each_other_and_one_that_nobody_gives_back_is_dropped(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.serve().stop(kill=True)
    daemon = node.serve("--poll-interval=60")
    assert len(list(node.registry.iterdir())) == 1
    first = node.prepare("a", core())
    shutil.rmtree(node.folder / "state/claims")
    assert node.served("b", core())[CORES] == "1"
    daemon.stop(kill=True)
    shutil.rmtree(node.specs)
    node.serve()
    wait_for(lambda: len(list(node.specs.glob("*.json"))) == 2, "the specs")
    assert node.environment(first)[CORES] == "0"

    uids = {name: node.api.objects["pods"][name]["metadata"]["uid"] for name in "ab"}
    for name in "ab":
        node.api.put("pods", node.api.objects["pods"][name], "DELETED")
    node.api.put("resourceclaims", node.api.objects["resourceclaims"]["a"], "DELETED")
    (node.kubelet.folder / "pods" / uids["b"]).rmdir()
    wait_for(lambda: sum(path.endswith("resourceclaims/b") for _, path in node.api.requests) > 2, "two passes")
    assert len(list(node.specs.glob("*.json"))) == 2  # one's containers linger, and the other is still reserved
    (node.kubelet.folder / "pods" / uids["a"]).rmdir()
    wait_for(lambda: len(list(node.specs.glob("*.json"))) == 1, "the record to be dropped")
