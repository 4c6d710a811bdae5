"""`clear-fault NODE DEVICE`, from the operator's machine."""

import pytest

from hami_plugin.cli import clear_fault
from hami_plugin.model.description import CLEAR_FAULT
from tests.support.pods import GPU, cards


@pytest.fixture
def node(scene):
    node = scene("pcie")
    node.start(node.limiters, "--poll-interval=3600")
    for index in (1, 2):
        node.machine.log_fault("nvidia", index, "xid119")
    node.wait_healthy(GPU, 60)
    return node


@pytest.fixture
def clear(node, cli):
    return lambda name: cli("clear-fault", "node-1", name, f"--kubeconfig={node.folder}/kubeconfig")


def test_one_device_is_cleared_by_its_index_or_short_id_and_only_once(node, clear):
    result = clear("1")
    assert (result.status, "it is healthy" in " ".join(result.out.split())) == (0, True)
    node.wait_healthy(GPU, 70)
    node.machine.log_fault("nvidia", 1, "xid119")
    node.wait_healthy(GPU, 60)
    assert clear(cards(node.machine)[2][:12]).status == 0
    assert [bool(card.get("health")) for card in node.registered("hami.io/node-nvidia-register")[1:3]] == [False, True]
    assert (CLEAR_FAULT in node.annotations, len(node.events("FaultCleared"))) == (False, 2)


def test_a_fault_that_the_device_still_shows_stays(node, clear, monkeypatch):
    monkeypatch.setattr(clear_fault, "WAIT_SECONDS", 5)
    node.machine.set_fault("nvidia", 1, "ecc")
    result = clear("1")
    assert (result.status, "it is faulty" in " ".join(result.out.split())) == (1, True)


def test_a_request_that_no_daemon_takes_is_withdrawn_and_anothers_is_kept(node, clear, monkeypatch):
    monkeypatch.setattr(clear_fault, "WAIT_SECONDS", 0.1)
    node.daemons[0].stop(kill=True)
    result = clear("1")
    assert (result.status, "did not take" in result.err, CLEAR_FAULT in node.annotations) == (2, True, False)
    node.annotate({CLEAR_FAULT: "GPU-other"})
    assert ("an earlier request" in clear("1").err, node.annotations[CLEAR_FAULT]) == (True, "GPU-other")
