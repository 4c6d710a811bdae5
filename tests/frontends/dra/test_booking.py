"""The containers of a claim get what it booked: no more, and no less."""

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NPUS, claiming_pod, user
from tests.support.dra_scene import booked
from tests.support.pods import cards

LIMIT = "CUDA_DEVICE_MEMORY_LIMIT_0"


def gpu(minor, request, **amounts):
    return booked(f"hami-gpu-{minor}", request, **amounts)


TWO_SHARES = gpu(0, "a", memory="1000Mi"), gpu(1, "b", memory="2000Mi")


@pytest.fixture
def node(dra):
    made = dra("dgx1", GPUS)
    made.daemon = made.serve()
    return made


def test_a_booking_cannot_be_used_once_through_its_request_and_again_through_the_whole_claim(node):
    mixed = user("p/a", name="one"), user("p", name="all")
    error = node.prepare("p", *TWO_SHARES, containers=mixed).error
    assert "all names the whole claim and one names its request a" in error

    whole = gpu(2, "a"), gpu(3, "b", memory="2000Mi")
    assert node.prepare("q", *whole, containers=(user("q/a", name="one"), user("q", name="all"))).error == ""
    in_turn = node.prepare("r", *TWO_SHARES, containers=[user("r/a")], init=[user("r", name="all", ends=True)])
    assert in_turn.error == ""
    beside = node.prepare("s", *TWO_SHARES, containers=[user("s/a")], init=[user("s", name="all", sidecar=True)])
    assert "names the whole claim" in beside.error


def test_each_card_has_its_own_core_limit(node):
    env = node.served("p", gpu(0, "a"), gpu(1, "b", memory="1000Mi", cores=10))
    assert (env["CUDA_DEVICE_SM_LIMIT_0"], env["CUDA_DEVICE_SM_LIMIT_1"]) == ("100", "10")


def test_a_claim_that_names_only_memory_books_no_cores_and_one_that_names_nothing_has_the_card_alone(node):
    capacity = node.published()["hami-gpu-0"]["capacity"]
    defaults = {name: capacity[name]["requestPolicy"]["default"] for name in ("memory", "cores")}
    assert defaults == {"memory": capacity["memory"]["value"], "cores": "0"}
    assert LIMIT not in node.served("whole", gpu(0, "it", **defaults))
    assert "MiB where it has" in node.prepare("small", gpu(0, "it", memory="1Mi", cores=0)).error


def test_a_claim_keeps_its_limits_when_the_split_count_becomes_one(node):
    before = node.served("p", gpu(0, "it", memory="1000Mi", cores=10))
    node.daemon.stop()
    node.serve("--device-split-count=1")
    assert node.served("p") == before


def test_a_container_that_names_several_requests_gets_one_set_of_limits_for_them(node):
    containers = user("p/a", "p/b"), user("p/c", name="other")
    answer = node.prepare("p", *TWO_SHARES, gpu(2, "c", memory="3000Mi"), containers=containers)
    for request in "ab":
        env = node.environment(answer, request)
        assert (env[LIMIT], env["CUDA_DEVICE_MEMORY_LIMIT_1"]) == ("1000m", "2000m")
    assert node.environment(answer, "c")[LIMIT] == "3000m"


def test_an_init_container_gets_the_whole_cards_that_later_containers_get_one_by_one(node):
    containers = user("p/a", name="first"), user("p/b", name="second")
    init = [user("p/a", "p/b", name="both", ends=True)]
    answer = node.prepare("p", gpu(0, "a"), gpu(1, "b"), containers=containers, init=init)
    both = node.environment(answer, "a") | node.environment(answer, "b")
    assert [both["HAMI_PLUGIN_DEVICES_0"], both["HAMI_PLUGIN_DEVICES_1"]] == cards(node.machine)[:2]
    assert "HAMI_PLUGIN_DEVICES" not in both


@pytest.mark.parametrize(
    ("mentions", "cause"),
    [
        (["p"], "names the whole claim"),
        (["p/a", "p/b"], "which others name apart"),
        (["p/a", "other"], "also gets nvidia devices from"),
    ],
)
def test_a_pod_that_joins_a_claim_with_colliding_settings_is_reported_until_it_leaves(node, mentions, cause):
    node.served("other", gpu(2, "it", memory="1000Mi"))
    assert not node.prepare("p", *TWO_SHARES, containers=[user("p/a", name="a"), user("p/b", name="b")]).error
    node.bind(claiming_pod("guest", user(*mentions)))
    assert cause in wait_for(lambda: node.events("ClaimMisused"), "the warning")[0]
    node.delete("guest")
    wait_for(lambda: "ClaimMisused" not in node.daemon.get("/metrics")[1], "the problem to end")


def test_a_pod_that_joins_a_claim_cannot_switch_its_core_limit_off(node):
    answer = node.prepare("p", gpu(0, "it", memory="1000Mi", cores=10))
    node.bind(claiming_pod("guest", user("p", env={"GPU_CORE_UTILIZATION_POLICY": "disable"})))
    assert wait_for(lambda: node.environment(answer).get("GPU_CORE_UTILIZATION_POLICY"), "the new spec") != "disable"


def test_an_init_container_and_the_main_container_can_name_one_slice_of_a_chip(dra):
    node = dra("910b3", NPUS)
    node.serve()
    piece = booked("npu-0-0", memory="16Gi")
    env = node.served("p", piece, init=[user("p", name="first", ends=True)])
    assert env["ASCEND_VNPU_SPECS"] == "vir05_1c_16g"
    assert "2 containers name one vNPU" in node.prepare("q", piece, init=[user("q", name="side", sidecar=True)]).error
