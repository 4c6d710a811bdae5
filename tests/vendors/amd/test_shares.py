"""What containers get from a running daemon: whole GPUs, partitions, and shares under HAMi 2.10."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hami_plugin.kube.kubelet.stubs import deviceplugin_pb2
from hami_plugin.simulation.kubelet import Rejected, Served
from hami_plugin.simulation.stage import wait_for
from hami_plugin.vendors.amd import masks
from hami_plugin.vendors.nvidia import config as nvidia_config
from tests.support.amd import (
    AMD,
    DEVICES,
    HAMI_2_9,
    HAMI_2_10,
    LIMIT,
    LIMITER,
    MASK,
    REGISTER,
    amd_pod,
    assignment,
    rules,
)
from tests.support.other_plugin import OtherPlugin
from tests.support.pods import LOCK, container, pod, with_container
from tests.support.stage import UNHURRIED, patched


def shared(scene, profile, *arguments):
    """Returns a node under HAMi 2.10, and the ids in its register."""
    node = scene(profile)
    node.arguments += [f"--config-file={node.write('config.yaml', HAMI_2_10)}", node.limiters, UNHURRIED]
    node.start(*arguments)
    return node, [entry["id"] for entry in node.registered(REGISTER)]


def files(served):
    return [device.container_path for device in served.response.devices]


def restart(node, *arguments):
    node.daemons[-1].stop()
    node.start(*arguments)


def served_by_another_plugin(node, made, resource, ids, device_files, env=None):
    """Puts a running pod in the kubelet's checkpoint."""
    bound = node.bind(made)
    devices = [{"container_path": path, "host_path": path} for path in ("/dev/kfd", *device_files)]
    response = deviceplugin_pb2.ContainerAllocateResponse(envs=env or {}, devices=devices)
    node.kubelet.pods[bound.uid] = bound
    node.kubelet.served = [*node.kubelet.served, Served(bound, bound.containers[0], resource, ids, response)]
    node.kubelet.write_checkpoint()
    node.set_phase(bound, "Running")


def test_the_register_counts_compute_units_and_has_a_type_that_hami_accepts(bench):
    node = bench("rx6600", config=HAMI_2_10)
    with node.machine.edit() as state:
        state["amd"]["devices"][0]["name"] = "Navi 23: RX 6600, XT"
    card = node.scan().devices[0]
    entry = '"count":10,"devmem":8176,"devcore":28,"type":"AMD Navi 23  RX 6600  XT","health":true'
    custom = '"custominfo":{"pciBDF":"0000:c1:00.0","cuPerWGP":2}'
    assert node.desired_node()[REGISTER].startswith(f'[{{"id":"{card.id}",{entry},{custom}}},')


@pytest.mark.parametrize(
    ("settings", "units", "has_register", "warning"),
    [
        ({"config": HAMI_2_10}, 80, True, None),
        ({"config": HAMI_2_10, "node": {"nodeconfig": [{"name": "node-1", "devicesplitcount": 4}]}}, 32, True, None),
        ({"config": HAMI_2_10, "node": rules({"index": [0, 1], "mode": "whole"})}, 62, True, None),
        ({"config": HAMI_2_10, "node": rules({"index": [0], "devicesplitcount": 1000})}, 174, True, None),
        ({"config": HAMI_2_10, "amd_shares": False}, 8, False, None),
        ({"amd_shares": True}, 80, True, None),
        ({"config": HAMI_2_9, "node": {"nodeconfig": [{"name": "node-1", "devicesplitcount": 4}]}}, 8, False, None),
        ({"config": HAMI_2_9, "node": rules({"index": [0], "devicesplitcount": 4})}, 8, False, "HAMi before 2.10"),
        ({}, 8, False, "set --amd-shares"),
        ({"config": HAMI_2_10, "scheduler": "volcano"}, 8, False, None),
        ({"scheduler": "none", "node": rules({"model": ["MI210"], "devicesplitcount": 4})}, 32, False, None),
        ({"scheduler": "dra", "node": rules({"index": [0], "devicesplitcount": 4})}, 8, False, "takes a whole card"),
    ],
)
def test_shares_are_offered_only_where_something_counts_them(bench, settings, units, has_register, warning):
    node = bench("mi210", **settings)
    (resource,) = node.scan().resources
    assert (sum(resource.counts()), resource.scheduled) == (units, has_register)
    assert [warning in message for message in node.problems.values()] == ([True] if warning else [])


def test_a_rule_reserves_a_card_and_a_filter_hides_one_with_its_partitions(bench):
    config = rules({"index": [1], "resourceName": "example.com/mi300x"})
    config["nodeconfig"][0]["filterdevices"] = {"index": [2]}
    found = bench("mi300x-mixed", config=HAMI_2_10, node=config).scan()
    sizes = {resource.name: (sum(resource.counts()), resource.scheduled) for resource in found.resources}
    assert sizes == {AMD: (10, True), "example.com/mi300x": (1, False)}


def test_no_key_of_nvidias_entries_is_a_warning_for_amd(bench):
    keys = {*nvidia_config._ENTRY_KEYS, *nvidia_config._ENTRY_KEYS_NOT_HONOURED} - {"filterdevices", "devices"}
    node = bench("mi210", config=HAMI_2_10, node={"nodeconfig": [{"name": "node-1", **dict.fromkeys(keys, 2)}]})
    assert node.scan().problems == ()


def test_a_whole_card_and_a_partition_get_their_own_device_files_and_no_limits(scene):
    node = scene("mi300x-mixed")
    node.start("--scheduler=none", UNHURRIED)
    (whole,) = node.run(pod("whole", {AMD: 1}))
    assert files(whole) == ["/dev/kfd", "/dev/dri/card1", "/dev/dri/renderD128"]
    (parts,) = node.run(pod("parts", {"amd.com/cpx_nps4": 2}))
    assert files(parts) == [
        "/dev/kfd",
        "/dev/dri/card17",
        "/dev/dri/renderD144",
        "/dev/dri/card18",
        "/dev/dri/renderD145",
    ]
    assert [(list(served.response.envs), list(served.response.mounts)) for served in (whole, parts)] == [
        ([DEVICES], [])
    ] * 2


def test_shares_get_disjoint_masks_through_a_restart_and_reuse_what_is_freed(scene):
    node, ids = shared(scene, "mi300x")
    node.lock("a")
    (first,) = node.run(amd_pod("a", (ids[1], 16384, 76)))
    serial = node.machine.read()["amd"]["devices"][1]["serial"]
    assert dict(first.response.envs) == {
        MASK: "0:0-75",
        LIMIT: "16384m",
        f"{LIMIT}_0": "16384m",
        "ROCR_VISIBLE_DEVICES": f"GPU-{serial:016x}",
        "LD_AUDIT": LIMITER,
        DEVICES: ids[1],
    }
    assert [(mount.container_path, mount.read_only) for mount in first.response.mounts] == [(LIMITER, True)]
    wait_for(lambda: LOCK not in node.annotations, "the lock's release")
    assert node.pod_annotations("a")["hami.io/bind-phase"] == "success"
    assert node.env(amd_pod("b", (ids[1], 1000, 76)))[MASK] == "0:76-151"
    node.api.patch("pods", "b", {"metadata": {"annotations": assignment([(ids[5], 1, 1)])}})
    restart(node)
    node.delete("a")
    assert node.env(amd_pod("c", (ids[1], 1000, 100)))[MASK] == "0:0-75,152-175"
    assert "is held by default/" in node.refusal(amd_pod("d", (ids[1], 1000, 129)))
    both = node.env(amd_pod("e", (ids[2], 2000, 30), (ids[1], 1000, 128)))
    assert (both[MASK], both[f"{LIMIT}_0"], both[f"{LIMIT}_1"]) == ("0:176-303;1:0-29", "1000m", "2000m")
    assert node.env(amd_pod("whole", (ids[3], 196592, 304))) == {DEVICES: ids[3]}
    assert "305 compute units" in node.refusal(amd_pod("f", (ids[4], 1000, 305)))
    assert "0 compute units" in node.refusal(amd_pod("g", (ids[4], 1000, 0)))
    assert "0 MiB" in node.refusal(amd_pod("h", (ids[4], 0, 10)))


def test_containers_of_one_pod_and_an_init_container(scene):
    node, ids = shared(scene, "rx6600")
    made = pod(
        "p",
        container({AMD: 1}, "one"),
        container({AMD: 1}, "two"),
        init=[container({AMD: 1}, "init", ends=True)],
        annotations=assignment([(ids[1], 4000, 20)], [(ids[1], 2000, 7)], [(ids[1], 2000, 21)]),
    )
    envs = [served.response.envs for served in node.run(made)]
    assert [env[MASK] for env in envs] == ["0:0-19", "0:0-5", "0:6-25"]  # a Radeon's units go in pairs
    assert {env["ROCR_VISIBLE_DEVICES"] for env in envs} == {"0"}  # the card has no unique id
    privileged = with_container(amd_pod("root", (ids[1], 1000, 2)), securityContext={"privileged": True})
    assert node.env(privileged)["ROCR_VISIBLE_DEVICES"] == "1"


def test_a_pods_own_variables_cannot_lift_its_limits(scene):
    node, ids = shared(scene, "mi210")
    lifting = {
        MASK: "0:0-103",
        "HSA_CU_MASK_SKIP_INIT": "1",
        f"{LIMIT}_0": "60000m",
        "LD_AUDIT": "",
        "HIP_DEVICE_MEMORY_SHARED_CACHE": "/proc/none",
        "ROCR_VISIBLE_DEVICES": "1,0",
    }
    refusal = node.refusal(amd_pod("p", (ids[0], 1000, 10), (ids[1], 1000, 10), env=lifting))
    assert [name for name in lifting if f"{name} to" not in refusal] == []
    assert node.env(amd_pod("harmless", (ids[0], 1000, 10), env={"ROCR_VISIBLE_DEVICES": "0"}))[MASK] == "0:0-9"
    assert node.env(amd_pod("whole", (ids[2], 65520, 104), env=lifting)) == {DEVICES: ids[2]}


def test_without_the_limiter_memory_is_only_booked_and_the_node_says_so(scene):
    node = scene("mi210")
    node.start("--amd-shares", UNHURRIED)
    (served,) = node.run(amd_pod("p", (node.registered(REGISTER)[0]["id"], 1000, 10)))
    assert (served.response.envs[MASK], "LD_AUDIT" in served.response.envs) == ("0:0-9", False)
    assert "booked but not enforced" in wait_for(lambda: node.events("LimiterMissing"))[0]


def test_a_rule_shares_a_card_without_a_scheduler(scene):
    node = scene("strix-halo")
    config = f"--node-config-file={node.write('node.yaml', rules({'index': [0], 'devicesplitcount': 3}))}"
    node.start("--scheduler=none", config, node.limiters, UNHURRIED)
    first = node.env(pod("a", {AMD: 1}))
    restart(node, "--scheduler=none", config, node.limiters, UNHURRIED)
    assert (first[MASK], first[LIMIT], node.env(pod("b", {AMD: 1}))[MASK]) == ("0:0-11", "10922m", "0:12-23")


def test_a_container_does_not_restart_on_another_cards_device_files(scene):
    node, ids = shared(scene, "mi210")
    kept, moved = (node.run(amd_pod(f"p{index}", (ids[index], 1000, 10)))[0] for index in (0, 3))
    node.machine.set_fault("amd", 1, "lost")
    node.kubelet.pre_start(kept)
    with pytest.raises(Rejected, match="renumbered"):
        node.kubelet.pre_start(moved)


def test_a_pod_of_a_partition_that_has_gone_keeps_the_whole_card_closed_and_does_not_restart(scene):
    node = scene("mi300x-cpx")
    node.start("--scheduler=none", UNHURRIED)
    (served,) = node.run(pod("p", {AMD: 1}))
    with node.machine.edit() as state:
        for card in state["amd"]["devices"]:
            card["mode"] = "SPX"
    with pytest.raises(Rejected, match="repartitioned"):
        node.kubelet.pre_start(served)
    node.wait_healthy(AMD, 2)  # the id that the pod holds, and the other card
    assert files(node.run(pod("next", {AMD: 1}))[0])[-1] == "/dev/dri/renderD136"
    assert "Available: 0" in node.refusal(pod("third", {AMD: 1}))


@pytest.mark.parametrize("resource", [AMD, "amd.com/cpx_nps4"])
def test_the_partitions_that_rocms_plugin_gave_out_are_not_given_out_again(scene, resource):
    node = scene("mi300x-cpx")
    held = ["/dev/dri/card1", "/dev/dri/renderD128", "/dev/dri/card2", "/dev/dri/renderD129"]
    served_by_another_plugin(node, pod("old", {resource: 2}), resource, ["0000:c1:00.0", "amdgpu_xcp_0"], held)
    node.start("--scheduler=none", UNHURRIED)
    assert set(files(node.run(pod("rest", {AMD: 14}))[0])).isdisjoint(held)
    assert "Available: 0" in node.refusal(pod("more", {AMD: 1}))


def test_the_masks_that_hamis_plugin_gave_out_are_not_given_out_again(scene, bench):
    card = bench("mi210").scan().devices[1].id
    node = scene("mi210")
    env = {MASK: "0:0-51", LIMIT: "1000m"}
    made = amd_pod("old", (card, 1000, 52))
    served_by_another_plugin(node, made, AMD, ["0000:c1:00.0#4"], ["/dev/dri/card2", "/dev/dri/renderD129"], env)
    node.start("--amd-shares", UNHURRIED)
    assert node.env(amd_pod("new", (card, 1000, 10)))[MASK] == "0:52-61"


def test_after_an_upgrade_of_hami_a_card_that_it_has_no_record_of_is_closed_until_its_pod_ends(scene):
    node = scene("mi210")
    served_by_another_plugin(node, pod("rocm", {AMD: 1}), AMD, ["0000:c1:00.0"], ["/dev/dri/renderD128"])
    node.start(f"--config-file={node.write('config.yaml', HAMI_2_9)}", node.limiters)
    node.run(pod("ours", {AMD: 1}))
    assert REGISTER not in node.annotations
    node.write("config.yaml", HAMI_2_10)

    def slots():
        return [entry.get("count", 0) for entry in node.registered(REGISTER)]

    wait_for(slots, "the register")
    assert slots() == [0, 0, *[10] * 6]
    node.delete("ours")
    wait_for(lambda: slots() == [0, *[10] * 7], "the card to be offered")


def test_the_daemon_yields_to_rocms_plugin_whatever_that_calls_the_devices(scene):
    node = scene("mi300x-cpx")
    rival = OtherPlugin(node.kubelet.plugins, "amd.com_cpx_nps4", "amd.com/cpx_nps4", ["amdgpu_xcp_0"])
    impatient = patched("import hami_plugin.kube.kubelet.rivals as rivals", "rivals.DORMANT_SECONDS = -1")
    node.wait_healthy("amd.com/cpx_nps4", 1)
    daemon = node.start("--scheduler=none", ready=False, launcher=impatient)
    wait_for(lambda: "amd.com_cpx_nps4" in daemon.get("/readyz")[1], "the daemon to name its rival")
    assert not node.kubelet.healthy(AMD)
    rival.close()
    node.wait_healthy(AMD, 16)


@given(st.lists(st.integers(2, 60), max_size=10), st.sampled_from([1, 2]), st.randoms(use_true_random=False))
def test_whatever_the_scheduler_books_fits_in_disjoint_masks(counts, group, random):
    given_out = []
    for count in counts:
        while sum(booked for booked, _ in given_out) + count > 60:
            given_out.pop(random.randrange(len(given_out)))
        held = {unit for _, units in given_out for unit in units}
        units = masks.choose(count, 60, group, held, ())
        assert units.isdisjoint(held) and count - group < len(units) <= count
        assert all(unit ^ 1 in units for unit in units) or group == 1
        assert masks.decode(masks.encode({1: units})) == {1: units}
        given_out.append((count, units))


def test_too_few_free_units_are_made_up_from_pods_that_are_ending():
    assert masks.choose(4, 8, 1, held={0, 1, 2}, ending={3, 4, 5}) == {6, 7, 3, 4}
