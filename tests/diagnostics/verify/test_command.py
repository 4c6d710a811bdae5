"""The whole `verify` command against a cluster in memory."""

import json
import threading

import pytest

from hami_plugin import cli
from hami_plugin.cli import fleet
from hami_plugin.diagnostics.verify import node, pods
from hami_plugin.errors import ApiError
from tests.diagnostics.verify.cluster import MEMORY, Cluster, card, gpu_log

SOUND = {f"{check} ok" for check in ("device", "limit", "allocation", "enforcement")}


@pytest.fixture
def cluster(monkeypatch):
    made = Cluster()
    monkeypatch.setattr(fleet, "connect", lambda flags: made)
    monkeypatch.setattr(pods, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(pods, "_TURN_SECONDS", 0.05)
    yield made
    assert not made.canaries


@pytest.fixture
def verify(cluster, capsys):
    def run(*arguments):
        status = cli.main(["verify", *arguments])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "json" in arguments and printed.out else printed

    return run


def results(answer, index):
    own = (row for row in answer["checks"] if row["index"] == index and row["check"] != "sharing")
    return {f"{row['check']} {row['status']}" for row in own}


def unverified(answer):
    return {row["index"]: row["message"] for row in answer["checks"] if row["status"] == "skipped"}


def test_a_sound_node_has_every_card_checked_and_one_shared(cluster, verify):
    cluster.add_node("a", cards=40)
    status, answer = verify("a", "-o", "json")
    assert (status, answer["node"], answer["passed"], answer["complete"]) == (0, "a", True, True)
    assert [results(answer, index) for index in range(40)] == [SOUND] * 40
    assert [row["status"] for row in answer["checks"] if row["check"] == "sharing"] == ["ok"]
    assert (len(cluster.created), cluster.most_at_once) == (41, 32)


def test_one_card_that_answers_wrongly_fails_the_node(cluster, verify):
    cluster.add_node("a")
    cluster.log = lambda device, memory: gpu_log(device, memory, "unusable cuInit" if device[-1] == "3" else None)
    status, printed = verify("a")
    lines = [line.split() for line in printed.out.splitlines()]
    assert ["nvidia", "3", "allocation", "FAILED", "cuInit"] in lines
    assert ["nvidia", "0-2", "enforcement", "ok"] in [line[:4] for line in lines]
    assert (status, printed.out.splitlines()[-1], printed.err) == (1, "a did not pass.", "")


@pytest.mark.parametrize("count", [4, 0], ids=["offered", "never offered"])
def test_a_faulty_card_fails_the_node_and_gets_no_canary(cluster, verify, count):
    cluster.add_node("a", card1={"fault": "it is lost", "remedy": "reboot", "count": count})
    status, answer = verify("a", "-o", "json")
    assert (status, results(answer, 0), results(answer, 1)) == (1, SOUND, {"health failed"})


def test_a_fault_that_begins_during_the_run_counts(cluster, verify):
    cluster.add_node("a")
    cluster.admit = lambda pod: cluster.add_node("a", card0={"fault": "it is lost"})
    status, answer = verify("a", "-o", "json")
    assert (status, "health failed" in results(answer, 0)) == (1, True)


def test_a_lost_card_whose_index_another_has_taken_is_named_by_its_id(cluster, verify):
    cluster.add_node("a", cards=2, card0={"fault": "lost"}, card1={"index": 0})
    lines = [line.split()[:4] for line in verify("a")[1].out.splitlines()]
    assert ["nvidia", card("a", 0), "health", "FAILED"] in lines
    assert ["nvidia", card("a", 1), "device", "ok"] in lines


@pytest.mark.parametrize("cards", [4, 0])
def test_a_card_that_only_the_bus_shows_fails_the_node(cluster, verify, cards):
    condition = {"type": "AcceleratorsHealthy", "message": "0000:17:00.0 (remedy: reboot): the driver does not list it"}
    cluster.add_node("a", cards, conditions=[condition])
    status, answer = verify("a", "-o", "json")
    assert (status, [row["device"] for row in answer["checks"] if row["status"] == "failed"]) == (1, ["0000:17:00.0"])


def test_a_pod_on_a_card_that_is_no_longer_listed_fails_the_node(cluster, verify):
    cluster.add_node("a")
    cluster.add_tenant("a", 7, 100)
    status, answer = verify("a", "-o", "json")
    assert (status, results(answer, None)) == (1, {"health failed"})


@pytest.mark.parametrize(("ready", "cards", "status"), [(True, 4, 0), (False, 4, 1), (False, 0, 1), (True, 0, 2)])
def test_a_daemon_that_is_not_ready_fails_the_node(cluster, verify, ready, cards, status):
    cluster.add_node("a", cards)
    cluster.add_daemon("a", ready)
    cluster.add_daemon("a", False, "earlier", deletionTimestamp="2026-01-01T00:00:00Z")
    assert verify("a")[0] == status


@pytest.mark.parametrize(
    ("daemon", "flags", "image"),
    [
        (True, (), "example.com/daemon:1"),
        (False, (), "docker.io/library/python:3.13-slim"),
        (True, ("--image=mine", "--image=ascend=theirs"), "mine"),
        (True, ("--image=nvidia=cuda", "--image=mine"), "cuda"),
    ],
)
def test_the_image_is_the_users_or_else_the_daemons(cluster, verify, daemon, flags, image):
    cluster.add_node("a")
    if daemon:
        cluster.add_daemon("a", True)
    verify("a", *flags)
    assert {pod["spec"]["containers"][0]["image"] for pod in cluster.created} == {image}


def test_cards_that_get_no_canary_are_listed_as_not_verified(cluster, verify):
    changing = {"cordoned": True, "becomes": "whole"}
    cluster.add_node("a", 5, card1={"cordoned": True}, card2={"count": 0}, card4=changing)
    cluster.add_tenant("a", 3, MEMORY - 1000)
    status, answer = verify("a", "-o", "json")
    assert (status, answer["complete"], results(answer, 0)) == (0, False, SOUND)
    assert unverified(answer) == {
        1: "the device is cordoned",
        2: "the device is not offered to pods",
        3: "the device has no room for a canary",
        4: "the device waits for its pods to end before it becomes whole",
    }
    assert verify("a")[1].out.splitlines()[-1] == "a passed, but 4 of its 13 checks could not be made."


def test_a_card_whose_partitions_are_offered_is_not_listed_itself(cluster, verify):
    cluster.add_node("a", 2, card0={"count": 0, "bus": "0000:17:00.0"}, card1={"count": 1, "bus": "0000:17:00.0"})
    status, answer = verify("a", "-o", "json")
    assert (status, answer["complete"], len(cluster.created)) == (0, True, 1)


def test_a_full_node_does_not_pass(cluster, verify):
    cluster.add_node("a", 1)
    cluster.add_tenant("a", 0, MEMORY)
    assert (verify("a")[0], cluster.created) == (1, [])


def test_a_card_with_room_for_one_canary_proves_no_sharing(cluster, verify):
    cluster.add_node("a", 1)
    cluster.add_tenant("a", 0, MEMORY - 2048)
    status, answer = verify("a", "-o", "json")
    assert (status, results(answer, 0), unverified(answer)) == (0, SOUND, {None: "no device has two free shares"})


def test_a_scheduler_that_ignores_the_choice_of_card_leaves_the_others_not_verified(cluster, verify):
    cluster.add_node("a", 3)
    cluster.place = lambda pod, device: card("a", 0)
    answer = verify("a", "-o", "json")[1]
    assert unverified(answer) == dict.fromkeys((1, 2), "its canaries were placed on other devices")


@pytest.mark.parametrize(("taken", "status", "result"), [(True, 0, "start skipped"), (False, 1, "start failed")])
def test_a_canary_that_is_not_scheduled_fails_unless_a_tenant_took_its_room(cluster, verify, taken, status, result):
    def place(pod, device):
        if device != card("a", 1):
            return device
        return cluster.add_tenant("a", 1, MEMORY) if taken else None

    cluster.add_node("a", 3)
    cluster.place = place
    found, answer = verify("a", "-o", "json", "--timeout=1")
    assert (found, [results(answer, index) for index in range(3)]) == (status, [SOUND, {result}, SOUND])


def test_no_further_round_follows_one_in_which_no_canary_started(cluster, verify):
    cluster.add_node("a", 8)
    cluster.quota = 2
    cluster.place = lambda pod, device: None
    status, answer = verify("a", "-o", "json", "--timeout=1")
    assert (status, len(cluster.created), unverified(answer)[7]) == (
        1,
        2,
        "no canary of this resource could be started",
    )


def test_a_canary_is_created_only_when_the_last_one_has_been_admitted(cluster, verify, monkeypatch):
    monkeypatch.setattr(pods, "_TURN_SECONDS", 60)
    cluster.add_node("a")
    request = cluster.request
    unseen = []

    def late(method, path, body=None, timeout=0):
        answer = request(method, path, body)
        if method == "POST":
            assert not unseen
            unseen.extend([answer["metadata"]["name"]] * 2)
        elif unseen and path.endswith(unseen[-1]):
            unseen.pop()
        return answer | {"status": {}} if unseen else answer

    cluster.request = late
    assert verify("a")[0] == 0


def test_a_round_that_takes_long_is_judged_before_it_gets_more_canaries(cluster, verify, monkeypatch):
    monkeypatch.setattr(node, "_ROUND_SECONDS", 0)
    cluster.add_node("a")
    answer = verify("a", "-o", "json")[1]
    assert (cluster.most_at_once, results(answer, 3)) == (1, SOUND)


def test_root_is_given_up_where_the_namespace_refuses_it(cluster, verify):
    def admit(pod):
        if not pod["spec"]["containers"][0]["securityContext"].get("runAsNonRoot"):
            raise ApiError('violates PodSecurity "restricted:latest"', 403)

    cluster.add_node("a")
    assert verify("a")[0] == 0
    assert "runAsUser" not in json.dumps(cluster.created)
    cluster.admit = admit
    assert verify("a")[0] == 0


@pytest.mark.parametrize(("quota", "skipped"), [(3, {}), (1, {None: "two canaries never ran on one device at once"})])
def test_a_quota_only_slows_it_down(cluster, verify, quota, skipped):
    cluster.add_node("a", 8)
    cluster.quota = quota
    status, answer = verify("a", "-o", "json")
    assert (status, [results(answer, index) for index in range(8)], unverified(answer)) == (0, [SOUND] * 8, skipped)


@pytest.mark.parametrize("error", [ApiError("exceeded quota: cpu", 403), ApiError("forbidden", 403), ApiError("down")])
def test_it_cannot_start_where_no_pod_is_admitted_unless_a_fault_is_known(cluster, verify, error):
    def admit(pod):
        raise error

    cluster.admit = admit
    cluster.add_node("a")
    status, printed = verify("a")
    assert (status, str(error) in printed.err, "pass -n" in printed.err) == (2, True, True)
    cluster.add_node("a", card0={"fault": "it is lost"})
    status, answer = verify("a", "-o", "json")
    assert (status, results(answer, 0), answer["complete"]) == (1, {"health failed"}, False)


def test_a_pod_whose_creation_went_unanswered_is_removed(cluster, verify):
    def unanswered(method, path, body=None, timeout=0):
        answer = request(method, path, body)
        if method == "POST":
            raise ApiError("the API server did not answer")
        return answer

    request, cluster.request = cluster.request, unanswered
    cluster.add_node("a")
    assert (verify("a")[0], len(cluster.created), cluster.canaries) == (2, 1, [])


def test_selected_nodes_are_verified_at_once_with_progress_and_one_summary(cluster, verify):
    for name, changes in {"a": {}, "b": {"card1": {"fault": "lost"}}, "c": {"card2": {"cordoned": True}}}.items():
        cluster.add_node(name, labels={"pool": "x"}, **changes)
    cluster.add_node("bare", 0, labels={"pool": "x"})
    cluster.add_node("other", card0={"fault": "lost"})
    together = threading.Barrier(3, timeout=30)
    request = cluster.request

    def meeting(method, path, body=None, timeout=0):
        if method == "POST" and body["metadata"]["name"].endswith("-0"):
            together.wait()
        return request(method, path, body)

    cluster.request = meeting
    status, printed = verify("-l", "pool=x")
    assert [line[:5] for line in printed.err.splitlines()] == [f"[{done}/4]" for done in (1, 2, 3, 4)]
    assert [line.split()[0] for line in printed.out.partition("\n\n")[0].splitlines() if line[0] != " "] == [
        *("NODE", "b", "bare", "c")
    ]
    summary = "2 of 4 nodes passed, 1 of them with checks that were not verified. These did not pass: b, bare."
    assert (status, printed.out.splitlines()[-1]) == (1, summary)


def test_nodes_take_turns_in_one_quota(cluster, verify):
    names = [f"n{number}" for number in range(12)]
    for name in names:
        cluster.add_node(name)
    cluster.quota = 4
    status, answer = verify(*names, "-o", "json")
    assert (status, answer["passed"], [result["node"] for result in answer["nodes"]]) == (0, True, names)
    assert all(results(result, index) == SOUND for result in answer["nodes"] for index in range(4))


def test_each_selected_node_gets_its_own_record(cluster, verify, tmp_path):
    for name in "ab":
        cluster.add_node(name)
    verify("a", "b", f"--record={tmp_path}")
    assert [json.loads((tmp_path / name / "verify.json").read_text())["node"] for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [((), "name the nodes"), (("-l", "pool=none"), "no node matches"), (("a", "--image=tpu=x"), "names no vendor")],
)
def test_bad_arguments_are_refused(cluster, verify, arguments, phrase):
    cluster.add_node("a")
    status, printed = verify(*arguments)
    assert (status, phrase in printed.err, cluster.created) == (2, True, [])
