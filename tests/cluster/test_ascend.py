import contextlib
import itertools
import threading
import time

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.cluster.node import PLUGINS, control, sh
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import B2, B3, LOCK, ascend_assignment, ascend_pod, chips, container, pod
from tests.support.vnpus import ATTACHED, DETACHED, add_vnpu, left, remove_vnpu

OLD_WORD_CONFIG = """
vnpus:
  - chipName: 910B3
    commonWord: Ascend910B
    resourceName: huawei.com/Ascend910B
    memoryAllocatable: 65536
    aiCore: 20
    templates:
      - {name: vir10_3c_32g, memory: 32768}
      - {name: vir05_1c_16g, memory: 16384}
"""


def share(seen):
    return seen.env["ASCEND_VISIBLE_DEVICES"], seen.env.get("ASCEND_VNPU_SPECS")


def test_four_containers_share_one_chip(node):
    node.start("910b3", f"--config-file={node.write('config.yaml', OLD_WORD_CONFIG)}")
    registered = node.registered("hami.io/node-register-Ascend910B")
    assert [(chip["count"], chip["devmem"], chip["devcore"]) for chip in registered] == [(4, 65536, 20)] * 8
    node.wait_allocatable("huawei.com/Ascend910B", 32)
    for name in "abcd":
        node.annotate({LOCK: f"2026-01-01T00:00:00Z,default,{name}"})
        assert share(node.run(ascend_pod(name, registered[5]["id"], word="Ascend910B"))) == ("5", "vir05_1c_16g")
        assert LOCK not in node.annotations()
        assert node.pod_annotations(name)["hami.io/bind-phase"] == "success"
    assert all(node.undisturbed(name) for name in "abcd")
    assert "would hold 81920 of 65536 MiB" in node.refusal(ascend_pod("e", registered[5]["id"], word="Ascend910B"))
    assert "default/e" in wait_for(lambda: node.events("AllocationRefused"))[0]


def test_each_chip_model_has_its_own_count(node):
    for profile, word, count in (("310p3", "Ascend310P", 7), ("910b2", "Ascend910B2", 8), ("910a", "Ascend910A", 15)):
        daemon = node.start(profile)
        registered = node.registered(f"hami.io/node-register-{word}")
        assert {chip["count"] for chip in registered} == {count}
        node.wait_allocatable(f"huawei.com/{word}", count * len(registered))
        daemon.stop()


@pytest.mark.every_kubelet
def test_forty_equal_pods_bound_at_once_each_get_their_own(node):
    node.start("910b-box16")
    node.wait_allocatable(B2, 128)
    ids = chips(node.machine)
    templates = (("vir03_1c_8g", 8192), ("vir06_1c_16g", 16384), ("vir12_3c_32g", 32768))
    wanted = {f"p{i}": each for i, each in enumerate(itertools.product(range(14), templates)) if i < 40}
    pods = [ascend_pod(name, ids[chip], *template, word="Ascend910B2") for name, (chip, template) in wanted.items()]
    for i in range(2):
        spare = ascend_assignment((ids[14 + i], *templates[0]), word="Ascend910B2")
        sysctl = {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}
        pods += [
            pod(f"too-big{i}", {B2: 1, "cpu": 1000}, annotations=spare),
            pod(f"forbidden{i}", {B2: 1}, annotations=spare, securityContext=sysctl),
            pod(f"unassigned{i}", {B2: 1}),
            pod(f"short{i}", container({B2: 1}, ends=True), annotations=spare),
            pod(f"init-only{i}", {}, init=[container({B2: 1}, "init", ends=True)], annotations=spare),
        ]
    node.bind_at_once(pods)
    assert {name: share(node.seen(name)) for name in wanted} == {n: (str(c), t[0]) for n, (c, t) in wanted.items()}
    for i in range(2):
        assert (
            share(node.seen(f"short{i}")) == share(node.seen(f"init-only{i}", "init")) == (str(14 + i), "vir03_1c_8g")
        )
        assert "OutOfcpu" in node.outcome(f"too-big{i}")
        assert "Sysctl" in node.outcome(f"forbidden{i}")
        assert f"default/unassigned{i}: its pod has no assignment" in node.outcome(f"unassigned{i}")


@pytest.mark.every_kubelet
def test_a_pod_with_more_containers_than_the_rate_limit_allows_calls(node):
    node.start("910b3")
    node.wait_allocatable(B3, 32)
    slices = [(chips(node.machine)[i % 8], "vir05_1c_16g", 16384) for i in range(24)]
    node.bind(pod("many", *(container({B3: 1}, f"c{i}") for i in range(24)), annotations=ascend_assignment(*slices)))
    assert [share(node.seen("many", f"c{i}"))[0] for i in range(24)] == [str(i % 8) for i in range(24)]


def test_early_ids_stay_while_pods_hold_them(node):
    key = "hami.io/node-register-Ascend910B"
    with contextlib.closing(OtherPlugin(PLUGINS, "Ascend910B.sock", "huawei.com/Ascend910B", ["Ascend910B-0-0"])):
        node.wait_allocatable("huawei.com/Ascend910B", 1)
        assert node.run(ascend_pod("old", "Ascend910B-3", word="Ascend910B")).env["SERVED_BY"] == "other"
    node.start("910b3", f"--config-file={node.write('config.yaml', OLD_WORD_CONFIG)}")
    assert [(chip["id"], chip["count"]) for chip in node.registered(key)] == [(f"Ascend910B-{i}", 4) for i in range(8)]
    node.wait_allocatable("huawei.com/Ascend910B", 32)
    assert share(node.run(ascend_pod("new", "Ascend910B-3", word="Ascend910B"))) == ("3", "vir05_1c_16g")
    node.delete("old")
    node.delete("new")
    wait_for(lambda: [chip["id"] for chip in node.registered(key)] == chips(node.machine), "die ids")


@pytest.mark.every_kubelet
def test_kubelet_restarts_lose_nothing(node):
    daemon = node.start("910b3", ready=False)
    node.restart_kubelet()
    daemon.wait_until_ready()
    node.wait_allocatable(B3, 32)
    ids = chips(node.machine)
    slices = ascend_assignment(*[(ids[1], "vir05_1c_16g", 16384)] * 2)
    node.run(pod("before", {B3: 1}, init=[container({B3: 1}, "init", ends=True)], annotations=slices))
    for _ in range(3):
        node.restart_kubelet()
    daemon.wait_until_ready()
    assert share(node.run(ascend_pod("after", ids[2]))) == ("2", "vir05_1c_16g")
    assert node.undisturbed("before")
    node.wait_allocatable(B3, 32)


@pytest.mark.every_kubelet
def test_the_daemon_restarts_between_two_containers_of_a_pod(node):
    daemon, reached, go_on = node.start("910b3"), threading.Event(), threading.Event()
    gate = OtherPlugin(PLUGINS, "gate.sock", "example.com/gate", ["g"], lambda: (reached.set(), go_on.wait(60)))
    node.cleanups.callback(gate.close)
    node.wait_allocatable("example.com/gate", 1)
    ids = chips(node.machine)
    node.annotate({LOCK: "2026-01-01T00:00:00Z,default,two"})
    containers = container({B3: 1}, "first"), container({"example.com/gate": 1}, "gate"), container({B3: 1}, "second")
    slices = ascend_assignment((ids[1], "vir05_1c_16g", 16384), (ids[1], "vir10_3c_32g", 32768))
    node.bind(pod("two", *containers, annotations=slices))
    assert reached.wait(60)
    daemon.stop(kill=True)
    assert LOCK in node.annotations()
    node.start()
    go_on.set()
    assert share(node.seen("two", "first")) == ("1", "vir05_1c_16g")
    assert share(node.seen("two", "second")) == ("1", "vir10_3c_32g")
    assert node.pod_annotations("two")["hami.io/bind-phase"] == "success"
    assert LOCK not in node.annotations()


@pytest.mark.every_kubelet
def test_pods_get_their_own_share_again_after_a_reboot_that_lost_the_checkpoint(node):
    node.start("910b3")
    node.wait_allocatable(B3, 32)
    for i in range(3):
        node.run(ascend_pod(f"p{i}", chips(node.machine)[i], restartPolicy="Always"))
    node.restart_kubelet(lose_checkpoint=True, reboot=True)
    for i in range(3):
        wait_for(lambda i=i: node.pod(f"p{i}")["status"]["containerStatuses"][0]["restartCount"], "a restart", 90)
        assert share(node.seen(f"p{i}")) == (str(i), "vir05_1c_16g")


def test_the_kubelet_is_served_while_the_api_server_is_down(node):
    control("stop-apiserver")
    try:
        daemon = node.start("910b3", ready=False)
        wait_for(lambda: f'registered{{resource="{B3}"}} 1.0' in daemon.get("/metrics")[1], "the registration")
        assert "API server" in daemon.get("/readyz")[1]
        assert daemon.get("/healthz")[0] == 200
        node.machine.set_fault("ascend", 4, "Alarm")
    finally:
        control("start-apiserver")
        node.wait_for_api()
    daemon.wait_until_ready()
    node.wait_allocatable(B3, 28, 60)
    assert "health" not in node.registered("hami.io/node-register-Ascend910B3")[4]
    node.machine.set_fault("ascend", 4, None)
    node.wait_allocatable(B3, 32)
    assert node.registered("hami.io/node-register-Ascend910B3")[4]["health"]
    wait_for(lambda: node.events("DeviceRecovered"))
    assert "DeviceUnhealthy" in sh("kubectl", "describe", "node", node.name)


@pytest.mark.every_kubelet
def test_a_rival_that_comes_later_is_left_to_serve_until_it_goes(node):
    daemon = node.start("910b3")
    with contextlib.closing(OtherPlugin(PLUGINS, "vendor.sock", B3, ["card-0", "card-1"])) as rival:
        assert "vendor.sock" in wait_for(lambda: node.events("RivalPlugin"))[0]
        node.wait_allocatable(B3, 2)
        assert node.run(pod("theirs", {B3: 1})).env["SERVED_BY"] == "other"
        assert rival.streams == 1
    daemon.wait_until_ready()
    node.wait_allocatable(B3, 32)
    assert share(node.run(ascend_pod("ours", chips(node.machine)[0]))) == ("0", "vir05_1c_16g")


def test_the_lock_of_a_pod_that_the_kubelet_rejects_is_released(node):
    node.start("910b3")
    node.annotate({LOCK: "2026-01-01T00:00:00Z,default,p"})
    sysctl = {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}
    assert "Sysctl" in node.refusal(ascend_pod("p", chips(node.machine)[0], securityContext=sysctl))
    wait_for(lambda: LOCK not in node.annotations(), "the lock to go")


def test_a_leaked_vnpu_is_destroyed_and_hand_made_ones_are_reported(node):
    node.start("910b3", "--cleanup-grace=1")
    node.wait_allocatable(B3, 32)
    for name, number in (("leaks", 100), ("tidy", 101)):
        node.run(ascend_pod(name, chips(node.machine)[0]))
        add_vnpu(node.machine, number, ATTACHED)
        assert node.undisturbed(name)
    add_vnpu(node.machine, 102, DETACHED)
    time.sleep(3)  # several listings
    assert left(node.machine) == [100, 101, 102]
    remove_vnpu(node.machine, 101)
    add_vnpu(node.machine, 101, DETACHED)
    node.delete("tidy")
    node.delete("leaks")
    assert "vNPU 100" in wait_for(lambda: node.events("VnpuDestroyed"))[0]
    wait_for(lambda: any("may be hand-made" in message for message in node.events("PartitionLeft")), "the report")
    time.sleep(3)
    assert sorted(left(node.machine)) == [101, 102]
