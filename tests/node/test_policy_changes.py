"""A card's policy changes under running pods, and the card is never given out twice."""

import shutil
from dataclasses import replace

import pytest

from hami_plugin import clock
from hami_plugin.host.state import StateDirectory
from hami_plugin.model import description
from hami_plugin.model.allocation import IdsInUse
from hami_plugin.model.devices import Inventory
from hami_plugin.model.policy import Mode, Policy
from hami_plugin.node.policy_changes import Occupancy, PolicyChanges
from hami_plugin.node.renaming import with_resource_names
from hami_plugin.simulation.kubelet import Rejected
from hami_plugin.simulation.stage import wait_for
from tests.node.test_policy_rules import REGISTER, V100, ruled
from tests.support.pods import cards, gpu_pod, pod
from tests.support.values import allocation, device, made, resource

SHARED, WHOLE = Policy(), Policy(mode=Mode.WHOLE)
RENAMED = {"index": [0], "mode": "whole", "resourceName": V100}
BUSY = IdsInUse(frozenset(["a-kubelet-id"]), complete=True)


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(clock, "now", lambda: 0)


class Card:
    """The card d0, which has been shared so far, and its partition."""

    def __init__(self, folder, published=None, closing_seconds=0):
        self.held = []
        occupancy = Occupancy(
            allocations=lambda vendor: self.held, published=lambda: self.published, closing_seconds=closing_seconds
        )
        self.published = published
        self.changes = PolicyChanges(StateDirectory(folder).file("policies"), occupancy)

    def want(self, policy, in_use=BUSY, hidden=False):
        """Returns the policy in force, and what a change waits for."""
        card, part = self.changes.apply(
            [device(0, hidden=hidden), device(1, parent="d0")], {"d0": policy}, SHARED, in_use
        )
        assert (part.policy, part.pending) == (card.policy, card.pending)
        return card.policy, card.pending and card.pending.waits_for


HOLDERS = {
    "an assignment": allocation(made("p")),
    "a partition": allocation(made("p"), on="d1"),
    "an unreadable assignment": replace(allocation(made("p")), shares=()),
    "an edited assignment": replace(allocation(made("p"), on="d7"), response=b"VISIBLE=d0"),
}


@pytest.mark.parametrize("case", HOLDERS)
def test_a_new_mode_waits_for_whoever_may_hold_the_card(tmp_path, case):
    card = Card(tmp_path, published={})
    card.held = [HOLDERS[case], allocation(made("elsewhere"), on="d7")]
    assert card.want(WHOLE) == (SHARED, ("ns/p",))
    assert card.want(Policy(split_count=2)) == (Policy(split_count=2), None)
    del card.held[0]
    assert card.want(WHOLE) == (WHOLE, None)


def test_it_waits_for_the_pods_to_be_known_and_for_one_that_is_placed(tmp_path):
    card = Card(tmp_path, published={})
    card.want(SHARED)
    assert card.want(WHOLE, IdsInUse()) == (SHARED, ("the list of this node's pods",))
    assert card.want(WHOLE, IdsInUse(frozenset(["d0"]), complete=True)) == (SHARED, ("a pod that is about to start",))


def test_an_empty_card_is_closed_until_the_scheduler_has_seen_that(tmp_path, monkeypatch):
    card = Card(tmp_path, published={}, closing_seconds=20)
    waiting = ("pods that the scheduler may already have placed on it",)
    for now, wanted, expected in (
        (0, WHOLE, (SHARED, waiting)),
        (10, SHARED, (SHARED, None)),
        (15, WHOLE, (SHARED, waiting)),
        (34, WHOLE, (SHARED, waiting)),
        (35, WHOLE, (WHOLE, None)),
    ):
        monkeypatch.setattr(clock, "now", lambda now=now: now)
        assert card.want(wanted) == expected


def test_a_hidden_card_keeps_its_policy_until_its_pods_can_be_seen_again(tmp_path):
    card = Card(tmp_path, published={})
    assert card.want(WHOLE, hidden=True) == (SHARED, None)
    card.held = [allocation(made("p"))]
    assert card.want(WHOLE) == (SHARED, ("ns/p",))


def test_a_first_start_on_an_idle_node_waits_for_nothing(tmp_path):
    assert Card(tmp_path, closing_seconds=20).want(WHOLE, IdsInUse()) == (WHOLE, None)


def test_without_stored_policies_nothing_is_assumed_for_good_before_the_node_is_read(tmp_path):
    card = Card(tmp_path)
    card.held = [allocation(made("p"))]
    assert card.want(SHARED) == (SHARED, None)
    card.published = {"d0": WHOLE}
    assert card.want(SHARED) == (WHOLE, ("ns/p",))


def summary(node, index=0):
    return description.decode(node.annotations)[cards(node.machine)[index]]


def counts(node):
    return [entry.get("count", 0) for entry in node.registered(REGISTER)]


def test_a_shared_card_is_renamed_only_when_its_pods_have_gone(scene):
    node = scene("l4")
    first, second, *_ = cards(node.machine)
    node.start(node.limiters, f"--node-config-file={node.write('node.json', ruled())}")
    node.run(gpu_pod("old", (first, 1000, 0)))
    node.run(gpu_pod("beside", (second, 1000, 0)))
    node.write("node.json", ruled(RENAMED))
    wait_for(lambda: summary(node).waits_for == ("default/old",), "the card to wait")
    assert (counts(node), summary(node).becomes) == ([0, 10, 10, 10], f"whole as {V100}")
    assert V100 not in node.kubelet.devices
    node.delete("old")
    node.wait_healthy(V100, 1)
    wait_for(lambda: counts(node) == [10, 10, 10], "the card to leave the register")
    env = node.env(pod("new", {V100: 1}))
    assert env == {"NVIDIA_VISIBLE_DEVICES": first}
    assert node.pod_annotations("new") == {}
    assert first in node.events("PolicyChangePending")[0]


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_renamed_card_stays_out_of_the_register_while_it_is_held_even_across_a_restart(scene, keeps_state):
    node = scene("l4")
    flags = node.limiters, f"--node-config-file={node.write('node.json', ruled(RENAMED | {'mode': 'shared'}))}"
    daemon = node.start(*flags)
    assert node.env(pod("old", {V100: 1}))["CUDA_DEVICE_MEMORY_LIMIT_0"] == "2303m"
    daemon.stop()
    node.write("node.json", ruled())
    if not keeps_state:
        shutil.rmtree(node.folder / "state")
    node.start(*flags)
    wait_for(lambda: summary(node).waits_for == ("default/old",), "the card to wait")
    node.wait_healthy(V100, 1)  # the id that the pod holds
    with pytest.raises(Rejected):
        node.run(pod("second", {V100: 1}))
    assert "does not offer" in node.refusal(gpu_pod("forged", (cards(node.machine)[0], 1000, 0)))
    assert counts(node) == [10, 10, 10]
    node.delete("old")
    wait_for(lambda: counts(node) == [10, 10, 10, 10], "the card to return")
    node.wait_healthy(V100, 0)


def test_a_token_that_bears_a_renamed_cards_name_does_not_hold_it(scene):
    node = scene("l4")
    first, second, *_ = cards(node.machine)
    flags = node.limiters, f"--node-config-file={node.write('node.json', ruled())}"
    node.start(*flags)
    (served,) = node.run(gpu_pod("beside", (second, 1000, 0)))
    node.kubelet.served = [served._replace(ids=[f"{first}-0"])]
    node.kubelet.write_checkpoint()
    node.write("node.json", ruled(RENAMED))
    node.wait_healthy(V100, 1)
    assert node.env(pod("new", {V100: 1}))["NVIDIA_VISIBLE_DEVICES"] == first


def test_a_whole_card_refuses_a_second_pod(scene):
    node = scene("t4")
    (card,) = cards(node.machine)
    node.start(node.limiters, f"--node-config-file={node.write('node.json', ruled({'index': [0], 'mode': 'whole'}))}")
    node.run(gpu_pod("first", (card, 1000, 0)))
    node.kubelet.served = [served._replace(ids=["another-id"]) for served in node.kubelet.served]
    assert "takes one pod at a time, and default/first has it" in node.refusal(gpu_pod("second", (card, 1000, 0)))


def test_a_poll_that_finds_no_devices_forgets_no_policy_in_force(tmp_path):
    card = Card(tmp_path, published={})
    assert card.want(WHOLE, IdsInUse(frozenset(), complete=True)) == (WHOLE, None)
    assert card.changes.apply([], {}, SHARED, BUSY) == []
    card.held = [allocation(made("tenant"))]
    assert card.want(WHOLE) == (WHOLE, None)


def test_without_a_renamed_card_even_a_resource_with_no_devices_stays():
    found = Inventory("any", (device(),), (replace(resource(), devices=()),))
    assert with_resource_names(found) == found
