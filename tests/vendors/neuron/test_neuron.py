import random

import pytest

from hami_plugin.errors import Refusal
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.neuron import geometry
from hami_plugin.vendors.neuron.neuron_ls import Entry
from tests.support.pods import CORE, LOCK, NEURON, container, neuron_assignment, neuron_pod, pod
from tests.support.stage import UNHURRIED, patched

INF1, INF2 = "inf1.6xlarge", "inf2.24xlarge"


def host_cores(files, env, stride):
    """What a container can use, from its device files and its container-relative variable."""
    first = min(int(file.removeprefix("/dev/neuron")) for file in files) * stride
    bounds = env.get("NEURON_RT_VISIBLE_CORES", f"0-{len(files) * stride - 1}").split("-")
    return list(range(first + int(bounds[0]), first + int(bounds[-1]) + 1))


@pytest.mark.parametrize("mood", ["ok", "missing"], ids=["neuron-ls", "sysfs"])
@pytest.mark.parametrize(
    ("profile", "devices", "cores"),
    [(INF1, 4, 16), (INF2, 6, 12), ("trn1.32xlarge", 16, 32), ("trn2.48xlarge", 16, 64)],
)
def test_geometry_comes_from_this_node(bench, profile, devices, cores, mood):
    neuron = bench(profile)
    neuron.machine.set_mood("neuron-ls", mood)
    assert {resource.name: sum(resource.counts()) for resource in neuron.scan().resources} == {
        NEURON: devices,
        CORE: cores,
    }
    assert "node-1-AWSNeuron-1" in neuron.inventory.devices[0].links
    assert (
        f'"custominfo":{{"AWSCoresPerNeuronDevice":{cores // devices}}}'
        in neuron.desired_node()["hami.io/node-register-AWSNeuron"]
    )
    assert not neuron.problems


def test_the_flag_that_works_is_remembered(bench):
    neuron = bench("trn2.48xlarge")
    neuron.scan(3)
    assert neuron.host.calls == ["--json-output", *["--output-format json"] * 3]


def test_sysfs_follows_the_nodes_logical_core_config(bench):
    neuron = bench("trn2.48xlarge")
    neuron.machine.set_mood("neuron-ls", "missing")
    setting = neuron.machine.root / "opt/aws/neuron/logical_nc_config"
    setting.parent.mkdir(parents=True)
    setting.write_text("NEURON_LOGICAL_NC_CONFIG=1")
    assert neuron.grant(neuron_pod("p", CORE, 1, {1: 128})).env == {
        "NEURON_RT_VISIBLE_CORES": "7",
        "NEURON_LOGICAL_NC_CONFIG": "1",
    }
    setting.write_text("NEURON_LOGICAL_NC_CONFIG=3")
    neuron.scan()
    assert "do not divide by 3" in neuron.problems["DriverUnreachable"]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("cores", 4, "disagree on their core count"), ("cores", 0, "zero cores"), ("fault", "lost", r"gap: [2]")],
)
def test_a_wrong_geometry_is_never_advertised(bench, field, value, cause):
    neuron = bench(INF2)
    with neuron.machine.edit() as state:
        state["neuron"]["devices"][2][field] = value
    assert not neuron.scan().resources
    assert cause in neuron.problems["GeometryInvalid"]
    assert {device.shares for device in neuron.inventory.devices} == {0}


def test_core_ids_must_divide_among_the_devices():
    assert "do not divide" in geometry.flaw([Entry(0, 2, core_ids=[0, 1]), Entry(1, 2, core_ids=[2, 3, 4])])


@pytest.mark.parametrize(
    ("index", "field", "value"), [(2, "fault", "lost"), (5, "fault", "lost"), (0, "cores", 1), (1, "fault", "ecc")]
)
def test_a_faulty_device_keeps_its_place_across_a_restart(bench, index, field, value):
    neuron = bench(INF2)
    neuron.scan()
    with neuron.machine.edit() as state:
        state["neuron"]["devices"][index][field] = value
    found = neuron.restart().scan()
    assert [sum(resource.counts()) for resource in found.resources] == [6, 12]
    assert [device.index for device in found.devices if not device.healthy] == [index]


@pytest.mark.parametrize(
    ("profile", "resource", "count", "masks", "devices", "relative", "host_wide"),
    [
        (INF2, NEURON, 2, {0: 3, 1: 3}, [0, 1], None, None),
        (INF2, CORE, 1, {5: 2}, [5], "1", "11"),
        (INF1, CORE, 2, {1: 3}, [1], "0-1", "4-5"),
        (INF1, NEURON, 1, {3: 3}, [3], None, None),
        (INF1, CORE, 4, {0: 3, 1: 3}, [0], None, None),
        (INF1, CORE, 4, {3: 15}, [3], None, None),
        (INF1, CORE, 4, {0: 15, 1: 15}, [0], None, None),
        (INF1, CORE, 1, {2: 8}, [2], "3", "11"),
        (INF1, CORE, 6, {1: 15, 2: 3}, [1, 2], "0-5", "4-9"),
        (INF1, CORE, 6, {1: 3, 2: 3, 3: 3}, [1, 2], "0-5", "4-9"),
        (INF2, CORE, 4, {3: 15, 2: 15}, [2, 3], None, None),
    ],
)
def test_the_worked_examples_of_all_three_schedulers(
    bench, profile, resource, count, masks, devices, relative, host_wide
):
    for setting, wanted in (("relative", relative), ("host", host_wide)):
        grant = bench(profile, neuron_visible_cores=setting).grant(neuron_pod("p", resource, count, masks))
        assert list(grant.device_files) == [f"/dev/neuron{index}" for index in devices]
        assert grant.env.get("NEURON_RT_VISIBLE_CORES") == wanted


@pytest.mark.parametrize(
    "annotations", [neuron_assignment({5: 1}, {5: 2}), {"AWS_NEURON_IDS": "10,11"}], ids=["hami", "aws"]
)
def test_two_containers_with_one_core_each(bench, annotations):
    neuron, both = bench(INF2), pod("p", container({CORE: 1}, "a"), container({CORE: 1}, "b"), annotations=annotations)
    grants = [neuron.grant(both, position) for position in (0, 1)]
    assert [host_cores(grant.device_files, grant.env, 2) for grant in grants] == [[10], [11]]


@pytest.mark.parametrize("listed", ["10", "9,10,11", "10,11,", "10,x", "10,-1"])
def test_a_list_of_ids_must_name_one_for_each_that_is_asked_for(bench, listed):
    with pytest.raises(Refusal, match=r"AWS_NEURON_IDS is .*, but the pod asks for 2"):
        bench(INF2).grant(pod("p", {CORE: 2}, annotations={"AWS_NEURON_IDS": listed}))


@pytest.mark.parametrize(
    ("profile", "limits", "masks", "reason"),
    [
        (INF2, {CORE: 1}, {0: 0}, "per-node Neuron geometry"),
        (INF2, {CORE: 1}, {0: 4}, "per-node Neuron geometry"),
        (INF1, {CORE: 2}, {0: 2}, "do not cover 2"),
        (INF1, {CORE: 2}, {0: 5}, "leave a gap"),
        (INF2, {CORE: 2}, {0: 1, 1: 1}, "leave a gap"),
        (INF2, {NEURON: 2}, {0: 3, 2: 3}, "not consecutive"),
        (INF2, {NEURON: 1}, {9: 3}, "does not offer"),
        (INF2, {NEURON: 1, CORE: 1}, {0: 3}, "asks for both"),
    ],
)
def test_what_the_runtime_could_not_start_is_refused(bench, profile, limits, masks, reason):
    with pytest.raises(Refusal, match=reason):
        bench(profile).grant(pod("p", limits, annotations=neuron_assignment(masks)))


def test_a_neuron_pod_leaves_the_lock_alone_and_holds_its_cores_whatever_its_annotation_says_later(scene):
    node = scene(INF1)
    node.start()
    node.lock("someone-else")
    node.run(neuron_pod("whole", NEURON, 1, {3: 3}))
    assert (
        node.pod_annotations("whole").items() >= {"NEURON_ALLOCATED": "true", "hami.io/bind-phase": "success"}.items()
    )
    assert LOCK in node.annotations
    node.api.patch("pods", "whole", {"metadata": {"annotations": neuron_assignment({0: 3})}})
    assert "core 3 of node-1-AWSNeuron-3 is held by default/whole" in node.refusal(neuron_pod("late", CORE, 1, {3: 8}))


@pytest.mark.parametrize(("profile", "count", "stride"), [(INF1, 4, 4), (INF2, 6, 2)])
def test_no_core_is_held_twice_and_no_free_core_is_refused(scene, profile, count, stride):
    node, chance = scene(profile), random.Random(stride)
    unpaced = patched("from hami_plugin.kube import informer", "informer._PAUSE_AFTER_LIST = 0")
    daemon, held, outcomes = node.start(UNHURRIED, launcher=unpaced), {}, set()

    def request():
        index = chance.randrange(count - 1)
        if chance.random() < 0.3:
            devices = range(index, index + chance.choice((1, 2)))
            return {NEURON: len(devices)}, dict.fromkeys(devices, 3), [*range(index * stride, devices.stop * stride)]
        first = chance.randrange(stride)
        bits = range(first, chance.randint(first + 1, stride))
        return {CORE: len(bits)}, {index: sum(1 << bit for bit in bits)}, [index * stride + bit for bit in bits]

    for step in range(300):
        if (old := f"p{step - 40}") in node.api.objects["pods"] and old not in held:
            node.delete(old)  # as the cluster's collector of ended pods does
        if step % 50 == 49:
            daemon.stop(kill=True)
            daemon = node.start(UNHURRIED, launcher=unpaced)
        if held and chance.random() < 0.4:
            name = chance.choice(sorted(held))
            ended = held.pop(name)[0]
            node.delete(name) if chance.random() < 0.5 else node.set_phase(
                ended, chance.choice(("Succeeded", "Failed"))
            )
            continue
        requests = [request() for _ in range(chance.choice((1, 1, 2)))]
        init = [container(limits, "init") for limits, _, _ in requests[:-1]]
        keys = neuron_assignment(*(masks for _, masks, _ in requests))
        bound = node.bind(pod(f"p{step}", requests[-1][0], init=init, annotations=keys))
        taken = {core for _, cores in held.values() for core in cores}
        free = all(taken.isdisjoint(cores) for _, _, cores in requests)
        try:
            response = node.admit(bound)[-1].response
        except Rejected as rejection:
            assert not free or "Requested" in str(rejection), rejection
            assert "is held by default/p" in str(rejection) or "Requested" in str(rejection)
        else:
            assert free
            cores = host_cores([device.container_path for device in response.devices], response.envs, stride)
            assert cores == requests[-1][2]
            held[bound.name] = bound, cores
        outcomes.add(free)
    assert outcomes == {True, False}


def test_without_a_scheduler_cores_are_packed_and_torus_sets_are_aligned(scene):
    node = scene("trn1.32xlarge")
    node.start("--scheduler=none")
    wait_for(lambda: any("watch" in path and "pods" in path for _, path in node.api.requests))

    def cores(name, limits):
        response = node.run(pod(name, limits))[0].response
        return host_cores([device.container_path for device in response.devices], response.envs, 2)

    assert [cores("a", {CORE: 1}), cores("b", {CORE: 1}), cores("c", {CORE: 1})] == [[0], [1], [2]]
    assert cores("quad", {NEURON: 4}) == [*range(8, 16)]
    assert "hami-plugin refuses" in node.refusal(pod("pair", {NEURON: 2}))
