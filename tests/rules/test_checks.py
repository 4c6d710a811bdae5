from dataclasses import replace

import pytest

from hami_plugin.errors import Conflict, Refusal
from hami_plugin.model import Shape
from hami_plugin.node import checks
from tests.support.values import INIT, SIDECAR, box, claim, device, hold, made, offer

ME, OTHER = made("me"), made("other")
PAIR = made("other", box("x"), box("y"))
INITS = made("other", box("i", INIT), box("j", INIT), box("x"))
OWN = made("me", box("i", INIT), box("x"), box("y"))
RERUN = made("other", box("i", INIT, rerun=True), box("x"))

FREE = {
    "exactly full": (claim(ME, 40), [hold(OTHER, 60)], None),
    "one MiB over": (claim(ME, 41), [hold(OTHER, 60)], "would hold 101 of 100"),
    "another device": (claim(ME, 50), [hold(OTHER, 60, on="d1")], None),
    "an alias": (claim(ME, 50, of=offer(device(aliases=("old",)))), [hold(OTHER, 60, on="old")], "would hold 110"),
    "regular containers add up": (claim(ME, 50), [hold(PAIR, 30), hold(PAIR, 30, 1)], "would hold 110"),
    "a terminating pod is not counted": (claim(ME, 50), [hold(made("other", terminating=True), 60)], None),
    "unless it is the one that asks": (claim(made("me", terminating=True), 50), [hold(OTHER, 60)], "would hold 110"),
    "init containers do not add up": (claim(ME, 50), [hold(INITS, 50), hold(INITS, 40, 1), hold(INITS, 30, 2)], None),
    "the largest of them counts": (claim(ME, 50), [hold(INITS, 60), hold(INITS, 10, 1)], "would hold 110"),
    "a finished one does not": (claim(ME, 50), [hold(made("other", box("i", INIT, done=True)), 60)], None),
    "and hides no later hold": (
        claim(ME, 50),
        [hold(made("done", box("i", INIT, done=True)), 10), hold(ME, 10), hold(OTHER, 60)],
        "would hold 110",
    ),
    "one that runs again is named": (claim(ME, 50), [hold(RERUN, 60), hold(RERUN, 10, 1)], "which runs again"),
    "but not blamed in vain": (claim(ME, 50), [hold(RERUN, 70), hold(RERUN, 60, 1)], "would hold 120"),
    "the pod's own containers count": (claim(OWN, 50, 2), [hold(OWN, 60, 1)], "would hold 110"),
    "a second call for one container does not": (claim(ME, 60), [hold(ME, 60)], None),
    "nobody counts memory without a scheduler": (claim(ME, 60, of=offer(scheduled=False)), [hold(OTHER, 60)], None),
    "another core": (claim(ME, slots=[0]), [hold(OTHER, slots=[1])], None),
    "a taken core": (claim(ME, slots=[0, 1]), [hold(OTHER, slots=[1])], "core 1 of d0 is held by ns/other: the sched"),
    "taken by the other resource": (
        claim(ME, slots=[0], of=offer(scheduled=False)),
        [hold(OTHER, slots=[0])],
        "both resources count",
    ),
    "taken by a rerun": (claim(ME, slots=[0]), [hold(RERUN, slots=[0])], "which runs again"),
    "an init container's core passes on in its pod": (claim(OWN, position=1, slots=[0]), [hold(OWN, slots=[0])], None),
    "also when it is served again": (claim(OWN, slots=[0]), [hold(OWN, position=1, slots=[0])], None),
    "a sidecar's does not": (
        claim(mine := made("me", box("s", SIDECAR), box("i", INIT)), position=1, slots=[0]),
        [hold(mine, slots=[0])],
        "is held by ns/me",
    ),
}


@pytest.mark.parametrize("case", FREE)
def test_what_is_free(case):
    wanted, holds, reason = FREE[case]
    if reason is None:
        assert checks.check_free(wanted, holds) is None
    else:
        with pytest.raises(Conflict, match=reason):
            checks.check_free(wanted, holds)


@pytest.mark.parametrize(("holder", "passing"), [(OTHER, False), (made("o", terminating=True), True), (RERUN, True)])
def test_a_conflict_is_worth_waiting_out_when_its_holder_is_on_the_way_out(holder, passing):
    with pytest.raises(Conflict) as raised:
        checks.check_free(claim(ME, slots=[0]), [hold(holder, slots=[0])])
    assert raised.value.passing == passing


GAPPED = offer(device(0), device(1), device(2), scheduled=False, shape=Shape.RUN)
ENDS = replace(claim(ME, of=GAPPED), shares=claim(ME).shares * 2, devices=GAPPED.devices[::2])
DEVICES = {
    "all of a sound device": (claim(ME, 100, cores=100), None),
    "an unhealthy one": (claim(ME, 1, of=offer(device(fault="it smokes"))), r"unhealthy \(it smokes\)"),
    "more than it holds": (claim(ME, 101), "which holds 100"),
    "more than all cores": (claim(ME, cores=101), "101% of the cores"),
    "unless they are scaled": (claim(ME, cores=150, of=offer(device(offered_cores=150))), None),
    "or a mask": (claim(ME, cores=128, slots=[7]), None),
    "a set that the hardware cannot run": (ENDS, "consecutive indexes"),
    "unless a scheduler chose it": (replace(ENDS, offer=replace(GAPPED, scheduled=True)), None),
}


@pytest.mark.parametrize("case", DEVICES)
def test_what_a_device_can_give(case):
    wanted, reason = DEVICES[case]
    if reason is None:
        assert checks.check_devices(wanted) is None
    else:
        with pytest.raises(Refusal, match=reason):
            checks.check_devices(wanted)
