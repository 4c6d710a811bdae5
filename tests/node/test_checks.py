from dataclasses import replace

import pytest

from hami_plugin.errors import Conflict, Refusal, TemporaryConflict
from hami_plugin.model.devices import Shape
from hami_plugin.model.faults import Fault, Remedy
from hami_plugin.node import checks
from tests.support.values import INIT, SIDECAR, allocation, box, claim, device, made, resource

ME, OTHER = made("me"), made("other")
PAIR = made("other", box("x"), box("y"))
INITS = made("other", box("i", INIT), box("j", INIT), box("x"))
OWN = made("me", box("i", INIT), box("x"), box("y"))
RERUN = made("other", box("i", INIT, rerun=True), box("x"))

FREE = {
    "exactly full": (claim(ME, 40), [allocation(OTHER, 60)], None),
    "one MiB over": (claim(ME, 41), [allocation(OTHER, 60)], "would hold 101 of 100"),
    "another device": (claim(ME, 50), [allocation(OTHER, 60, on="d1")], None),
    "an alias": (
        claim(ME, 50, of=resource(device(aliases=("old",)))),
        [allocation(OTHER, 60, on="old")],
        "would hold 110",
    ),
    "regular containers add up": (claim(ME, 50), [allocation(PAIR, 30), allocation(PAIR, 30, 1)], "would hold 110"),
    "a terminating pod is not counted": (claim(ME, 50), [allocation(made("other", terminating=True), 60)], None),
    "unless it is the one that asks": (
        claim(made("me", terminating=True), 50),
        [allocation(OTHER, 60)],
        "would hold 110",
    ),
    "init containers do not add up": (
        claim(ME, 50),
        [allocation(INITS, 50), allocation(INITS, 40, 1), allocation(INITS, 30, 2)],
        None,
    ),
    "the largest of them counts": (claim(ME, 50), [allocation(INITS, 60), allocation(INITS, 10, 1)], "would hold 110"),
    "a finished one does not": (claim(ME, 50), [allocation(made("other", box("i", INIT, done=True)), 60)], None),
    "and hides no later hold": (
        claim(ME, 50),
        [allocation(made("done", box("i", INIT, done=True)), 10), allocation(ME, 10), allocation(OTHER, 60)],
        "would hold 110",
    ),
    "one that runs again is named": (
        claim(ME, 50),
        [allocation(RERUN, 60), allocation(RERUN, 10, 1)],
        "which runs again",
    ),
    "but not blamed in vain": (claim(ME, 50), [allocation(RERUN, 70), allocation(RERUN, 60, 1)], "would hold 120"),
    "the pod's own containers count": (claim(OWN, 50, 2), [allocation(OWN, 60, 1)], "would hold 110"),
    "a second call for one container does not": (claim(ME, 60), [allocation(ME, 60)], None),
    "nobody counts memory without a scheduler": (
        claim(ME, 60, of=resource(scheduled=False)),
        [allocation(OTHER, 60)],
        None,
    ),
    "another core": (claim(ME, slots=[0]), [allocation(OTHER, slots=[1])], None),
    "a taken core": (
        claim(ME, slots=[0, 1]),
        [allocation(OTHER, slots=[1])],
        "core 1 of d0 is held by ns/other: the sched",
    ),
    "taken by the other resource": (
        claim(ME, slots=[0], of=resource(scheduled=False)),
        [allocation(OTHER, slots=[0])],
        "both resources count",
    ),
    "taken by a rerun": (claim(ME, slots=[0]), [allocation(RERUN, slots=[0])], "which runs again"),
    "an init container's core passes on in its pod": (
        claim(OWN, position=1, slots=[0]),
        [allocation(OWN, slots=[0])],
        None,
    ),
    "also when it is served again": (claim(OWN, slots=[0]), [allocation(OWN, position=1, slots=[0])], None),
    "a sidecar's does not": (
        claim(mine := made("me", box("s", SIDECAR), box("i", INIT)), position=1, slots=[0]),
        [allocation(mine, slots=[0])],
        "is held by ns/me",
    ),
}


@pytest.mark.parametrize("case", FREE)
def test_what_is_free(case):
    wanted, allocations, reason = FREE[case]
    if reason is None:
        assert checks.check_capacity([wanted], allocations) is None
    else:
        with pytest.raises(Conflict, match=reason):
            checks.check_capacity([wanted], allocations)


@pytest.mark.parametrize(("holder", "passing"), [(OTHER, False), (made("o", terminating=True), True), (RERUN, True)])
def test_a_conflict_is_worth_waiting_out_when_its_holder_is_on_the_way_out(holder, passing):
    with pytest.raises(Conflict) as raised:
        checks.check_capacity([claim(ME, slots=[0])], [allocation(holder, slots=[0])])
    assert isinstance(raised.value, TemporaryConflict) == passing


GAPPED = resource(device(0), device(1), device(2), scheduled=False, shape=Shape.RUN)
ENDS = replace(claim(ME, of=GAPPED), shares=claim(ME).shares * 2, devices=GAPPED.devices[::2])
DEVICES = {
    "all of a sound device": (claim(ME, 100, cores=100), None),
    "an unhealthy one": (
        claim(ME, 1, of=resource(device(fault=Fault("it smokes", Remedy.RESET)))),
        r"unhealthy \(it smokes\)",
    ),
    "more than it holds": (claim(ME, 101), "which holds 100"),
    "more than all cores": (claim(ME, cores=101), "101% of the cores"),
    "unless they are scaled": (claim(ME, cores=150, of=resource(device(offered_cores=150))), None),
    "or a mask": (claim(ME, cores=128, slots=[7]), None),
    "a set that the hardware cannot run": (ENDS, "consecutive indexes"),
    "unless a scheduler chose it": (replace(ENDS, resource=replace(GAPPED, scheduled=True)), None),
}


@pytest.mark.parametrize("case", DEVICES)
def test_what_a_device_can_give(case):
    wanted, reason = DEVICES[case]
    if reason is None:
        assert checks.check_devices(wanted) is None
    else:
        with pytest.raises(Refusal, match=reason):
            checks.check_devices(wanted)
