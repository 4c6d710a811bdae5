"""The commands, the metrics, repair and the canary on a node with AMD GPUs."""

import json

import pytest

from hami_plugin.cli.output import short_id
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.canary import AssignedDevice, CanaryOutput
from hami_plugin.vendors.registry import VENDORS
from tests.daemon.test_outside_use import by_pod
from tests.daemon.test_usage import series
from tests.diagnostics.test_why import waiting
from tests.support.amd import AMD, CORES, DRIVER, HAMI_2_10, LIMIT, LIMITER, MASK, MEMORY, amd_pod
from tests.support.dra_scene import booked
from tests.support.pods import pod
from tests.vendors.amd.test_shares import shared

GIB = 1 << 30


@pytest.fixture
def ask(cli, tmp_path):
    """Runs a command on what a stand-in node's API server holds, and on further objects."""

    def run(node, command, *arguments, more=()):
        wait_for(lambda: "hami-plugin.io/devices" in node.annotations)
        allocatable = {name: str(len(node.kubelet.healthy(name))) for name in node.kubelet.devices} | {"pods": "110"}
        status = {
            "allocatable": allocatable,
            "capacity": allocatable,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        items = [node.api.node | {"kind": "Node", "status": status}, *node.api.objects["pods"].values(), *more]
        (tmp_path / "cluster").write_text(json.dumps({"kind": "List", "items": items}))
        return cli(command, "-f", tmp_path / "cluster", "-o", "json", *arguments).json

    return run


def run_process(node, pid, pod_name, card, mib, partition=0):
    uid = node.api.objects["pods"][pod_name]["metadata"]["uid"]
    status = {"name": "main", "containerID": f"containerd://{pid:064x}", "state": {"running": {}}}
    node.api.patch("pods", pod_name, {"status": {"containerStatuses": [status]}})
    folder = node.host_root / f"proc/{pid}"
    folder.mkdir(parents=True)
    (folder / "cgroup").write_text(f"0::/kubepods/pod{uid}/{pid:064x}\n")
    (folder / "stat").write_text(f"{pid} (python) S" + " 0" * 40)
    with node.machine.edit() as state:
        state["amd"]["devices"][card].setdefault("processes", []).append(
            {"pid": pid, "mib": mib, "partition": partition}
        )


def test_use_per_container_and_the_fraction_that_the_bill_charges(scene):
    node, ids = shared(scene, "mi300x-mixed", "--poll-interval=0.2")
    node.run(amd_pod("quarter", (ids[0], 4096, 76)))
    node.run(amd_pod("half", (ids[5], 1024, 19)))  # of a partition, which has 38 units
    run_process(node, 11, "quarter", 0, 3072)
    run_process(node, 12, "half", 2, 2048, partition=3)
    wait_for(lambda: by_pod(series(node.daemons[0]), "memory_used_bytes") == {"quarter": 3 * GIB, "half": 2 * GIB})
    assert "1024 MiB" in wait_for(lambda: node.events("ShareExceeded"))[0]
    found = series(node.daemons[0])
    assert by_pod(found, "device_fraction") == by_pod(found, "cores_allocated_ratio") == {"quarter": 0.25, "half": 0.5}
    assert by_pod(found, "share_exceeded") == {"half": 1}
    labels = node.api.node["metadata"]["labels"]
    assert [labels[f"hami-plugin.io/amd.{name}"] for name in ("count", "driver")] == ["10", "6.14.14"]


def test_repair_evicts_a_faulty_cards_pods_and_resets_nothing(scene):
    node, ids = shared(scene, "mi300x-mixed", "--repair=reset", "--poll-interval=0.2")
    node.run(amd_pod("sound", (ids[0], 1000, 10)))
    node.run(amd_pod("hit", (ids[5], 1000, 10)))
    node.machine.log_fault("amd", 2, "reset_failed")
    wait_for(lambda: any("default/hit" in message for message in node.events("PodEvicted")), "the eviction")
    if "hit" in node.api.objects["pods"]:
        node.delete("hit")
    assert "reboot the node" in wait_for(lambda: node.events("RepairStopped"))[0]
    assert "deletionTimestamp" not in node.api.objects["pods"]["sound"]["metadata"]


def test_inspect_why_and_capacity_count_compute_units(scene, ask):
    node, ids = shared(scene, "rx6600")  # two cards of 28 units
    node.run(amd_pod("a", (ids[0], 1000, 21)))
    node.run(amd_pod("b", (ids[1], 1000, 14)))
    (shown,) = ask(node, "inspect")["nodes"]
    assert [(device["cores_used"], device["cores"]) for device in shown["devices"]] == [(21, 28), (14, 28)]
    assert shown["findings"] == []

    def cause(limits):
        return ask(node, "why", "p", more=[waiting(limits)])["pods"][0]["cause"]

    assert cause({AMD: 1, MEMORY: 1000, CORES: 53}) == "WouldFit"  # 14 units
    assert cause({AMD: 1, MEMORY: 1000, CORES: 54}) == "CoresFull"
    assert cause({AMD: 1, MEMORY: 1000}) == "CoresFull"
    assert cause({AMD: 1, MEMORY: 9000, CORES: 1}) == "LargerThanAnyDevice"
    answer = ask(node, "capacity", "--memory=1000", "--cores=30")
    assert ([fit["devices"] for fit in answer["fits"]], answer["namespaces"][0]["devices_held"]) == ([[1]], 1.25)


def test_inspect_and_why_know_whole_gpus_that_the_kubelet_picks(scene, ask):
    node = scene("rx6600")
    node.start("--scheduler=none")
    node.run(pod("a", {AMD: 2}))
    wait_for(lambda: "default/a" in node.annotations.get("hami-plugin.io/devices", ""))
    (shown,) = ask(node, "inspect")["nodes"]
    assert [[holder["pod"] for holder in device["pods"]] for device in shown["devices"]] == [["default/a"]] * 2
    more = [waiting({AMD: 1}, scheduler="default-scheduler")]
    assert ask(node, "why", "p", more=more)["pods"][0]["cause"] == "SharesFull"


def test_doctor_says_that_memory_is_not_enforced(cli, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(HAMI_2_10))
    out = cli("doctor", "--simulate=mi210", f"--config-file={tmp_path}/config.yaml", f"--host-root={tmp_path}").out
    assert "amd: 8 devices, 8 offered" in out and "booked but not enforced" in " ".join(out.split())


def test_the_short_id_that_discover_prints_tells_cards_apart_and_hides_one(bench):
    node = bench("mi210", scheduler="none")
    with node.machine.edit() as state:
        for i, card in enumerate(state["amd"]["devices"]):
            card["serial"] = 0x67E6B9A3DE1AF8C0 + i
    shown = [short_id(device.id) for device in node.scan().devices]
    hiding = {"nodeconfig": [{"name": "node-1", "filterdevices": {"uuid": [shown[3]]}}]}
    found = bench("mi210", scheduler="none", node=hiding).scan()
    assert [device.index for device in found.devices if device.hidden] == [3]


def test_dra_publishes_rocms_attributes_and_prepares_a_partition(dra):
    node = dra("mi300x-mixed", DRIVER)
    node.serve()
    published = wait_for(node.published)
    assert sorted(published) == ["gpu-0", "gpu-1", *(f"gpu-2-partition-{i}" for i in range(8))]
    partition = published["gpu-2-partition-3"]
    attributes = {name: next(iter(value.values())) for name, value in partition["attributes"].items()}
    assert (
        attributes.items()
        >= {
            "type": "amdgpu-partition",
            "productName": "AMD_Instinct_MI300X",
            "deviceID": "0x74a1",
            "partitionProfile": "cpx_nps4",
            "numaNode": 1,
            "driverVersion": "6.14.14",
            "driverVersionFull": "6.14.14",
            "resource.kubernetes.io/pciBusID": "0000:c9:00.0",
        }.items()
    )
    capacity = {name: amount["value"] for name, amount in partition["capacity"].items()}
    assert capacity == {"memory": "24574Mi", "computeUnits": "38", "simdUnits": "152"}
    assert node.served("p", booked("gpu-2-partition-3")) == {"HAMI_PLUGIN_DEVICES": attributes["uuid"]}
    assert "is held by" in node.prepare("q", booked("gpu-2-partition-3")).error
    assert not node.prepare("p").error


FILES = {"/dev/kfd", "/dev/dri/card2", "/dev/dri/renderD129"}
LIMITS = {MASK: "0:0-9", LIMIT: "3072m", "LD_AUDIT": LIMITER}


def listing(*buses):
    return json.dumps([{"gpu": i, "bdf": bus} for i, bus in enumerate(buses)])


@pytest.mark.parametrize(
    ("files", "env", "answer", "expected"),
    [
        (FILES, LIMITS, None, "ok skipped ok"),
        (FILES, LIMITS, listing("0000:C5:00.3"), "ok ok"),
        (FILES, LIMITS, listing("0000:c1:00.0"), "failed"),
        (FILES, LIMITS, listing("0000:c5:00.0", "0000:c1:00.0"), "failed"),
        (FILES | {"/dev/dri/renderD128"}, LIMITS, None, "failed"),
        (FILES - {"/dev/kfd"}, LIMITS, None, "failed"),
        (FILES, LIMITS | {MASK: "0:0-99"}, None, "ok skipped failed"),
        (FILES, LIMITS | {MASK: ""}, None, "ok skipped failed"),
        (FILES, LIMITS | {LIMIT: "9000m"}, None, "ok skipped failed"),
        (FILES, {MASK: "0:0-9", LIMIT: "3072m"}, None, "ok skipped skipped"),
    ],
)
def test_the_canary(files, env, answer, expected):
    assigned = AssignedDevice(id="card", number=1, bus_id="0000:c5:00.0", memory_mib=3072, cores=10)
    output = CanaryOutput(env=env, device_files=frozenset(files), libraries="", answer=answer, failure="")
    assert " ".join(result.status for result in VENDORS["amd"].canary.judge(assigned, output)) == expected
