"""Each vendor's own guards around a reset, on simulated hardware."""

import asyncio

import pytest

from hami_plugin.errors import CommandError, Refusal
from hami_plugin.host.processes import Answer
from tests.support.pods import cards, chips


def reset(bench, device_id):
    async def run():
        bench.host._slots.clear()
        try:
            await bench.vendor.reset(device_id)
        finally:
            assert await bench.vendor.finish_reset(device_id)

    asyncio.run(run())


def hardware(bench, key):
    return [device.get(key) for device in bench.machine.read()[bench.vendor.name]["devices"]]


def scanned(bench, index=0, setting=None, **fields):
    with bench.machine.edit() as state:
        state[bench.vendor.name]["setting"] = setting
        state[bench.vendor.name]["devices"][index] |= fields
    bench.scan()
    return bench


@pytest.mark.parametrize("persistence", ["Enabled", "Disabled"])
def test_an_ampere_card_is_reset_alone_and_keeps_its_persistence_mode(bench, persistence):
    node = scanned(bench("a100"), 2, persistence=persistence)
    reset(node, cards(node.machine)[2])
    assert hardware(node, "resets") == [None, None, 1, *[None] * 5]
    assert hardware(node, "persistence")[2] == persistence


def test_a_failed_reset_may_be_tried_again_and_an_unsupported_one_may_not(bench):
    node = scanned(bench("t4"), processes=[{"pid": 7, "mib": 1}])
    with pytest.raises(CommandError, match="In use by another client"):
        reset(node, cards(node.machine)[0])
    with pytest.raises(Refusal, match="exit status 3"):
        reset(scanned(node, setting="vm"), cards(node.machine)[0])
    assert hardware(node, "persistence") == ["Enabled"]


def test_persistence_mode_is_restored_once_the_cli_answers_again(bench):
    node = scanned(bench("t4"))
    (card,) = cards(node.machine)
    asyncio.run(node.vendor.reset(card))
    node.machine.set_mood("nvidia-smi", "fail")
    assert not asyncio.run(node.restart().vendor.finish_reset(card))
    node.machine.set_mood("nvidia-smi", "ok")
    assert asyncio.run(node.restart().vendor.finish_reset(card))
    assert hardware(node, "persistence") == ["Enabled"]


def test_a_card_in_mig_mode_is_not_reset(bench):
    node = scanned(bench("a100-single"), mig=True)
    with pytest.raises(Refusal, match="MIG instances"):
        node.vendor.reset_command(cards(node.machine)[0])


@pytest.mark.parametrize("profile", ["910b3", "910c", "310p3-duo"])
def test_joined_chips_are_refused_by_their_links_and_again_at_the_second_question(bench, profile):
    node = scanned(bench(profile))
    with pytest.raises(Refusal, match="too"):
        node.vendor.reset_command(chips(node.machine)[0])
    with pytest.raises(Refusal, match="npu-smi would reset other chips too"):
        reset(node, chips(node.machine)[0])
    assert not any(hardware(node, "resets"))


def test_a_chip_is_not_reset_if_its_address_now_leads_to_another(bench):
    node = scanned(bench("310p3"))
    (chip,) = chips(node.machine)
    with node.machine.edit() as state:
        state["ascend"]["devices"][0]["die"] = "11111111 22222222 33333333 44444444 55555555"
    with pytest.raises(Refusal, match="does not confirm the die id"):
        reset(node, chip)
    assert hardware(node, "resets") == [None]


def test_a_chip_with_a_vnpu_is_not_reset(bench):
    node = scanned(bench("310p3"), vnpus=[{"id": 100, "container": "0" * 12, "status": 0, "template": "vir01"}])
    with pytest.raises(CommandError, match="would destroy its vNPUs"):
        reset(node, chips(node.machine)[0])
    assert hardware(node, "resets") == [None]


def test_a_chip_that_the_container_may_not_reset_is_refused_for_good(bench):
    node = bench("910b3")
    with node.machine.edit() as state:
        state["ascend"]["links"] = [["X" if a == b else "PHB" for b in range(8)] for a in range(8)]
    reset(scanned(node), chips(node.machine)[3])
    with pytest.raises(Refusal, match="common container"):
        reset(scanned(node, setting="container"), chips(node.machine)[3])
    assert hardware(node, "resets") == [None, None, None, 1, *[None] * 4]


@pytest.mark.parametrize("answer", [Answer(0, "Failed to reset chip"), Answer(201, "Reset chip successfully.")])
def test_a_chips_reset_counts_only_if_status_and_message_agree(bench, monkeypatch, answer):
    node = scanned(bench("310p3"))
    monkeypatch.setattr("hami_plugin.vendors.ascend.simulator_reset.reset", lambda *arguments: answer)
    with pytest.raises(CommandError, match="failed: exit status"):
        reset(node, chips(node.machine)[0])


def test_a_chip_that_has_no_die_id_is_not_reset(bench):
    node = scanned(bench("310p3"), die="NA")
    with pytest.raises(Refusal, match="does not confirm the die id"):
        reset(node, node.vendor.devices()[0].id)
