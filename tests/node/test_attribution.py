"""Whose each listed process is, and what counts as use outside a share."""

from dataclasses import replace

import pytest

from hami_plugin.host.cgroups import Cgroup
from hami_plugin.model.allocation import Allocation, Share, Use
from hami_plugin.model.devices import MIB, Device
from hami_plugin.model.pods import Pod
from hami_plugin.model.processes import DeviceProcess
from hami_plugin.node.attribution import Measured, Placed, assess, can_be_judged, place
from hami_plugin.node.fractions import HeldShare
from hami_plugin.node.outside_use import message
from hami_plugin.node.usage import shows_activity, with_driver_figures
from tests.support.claims import claiming_pod
from tests.support.pods import GPU, pod

CARD = Device("nvidia", "card", 0, "", 10)


def parsed(raw, **changes):
    return replace(Pod.parse(raw), **{"uid": raw["metadata"]["name"], "phase": "Running", **changes})


A, B, STRAY = parsed(pod("a", {GPU: 1})), parsed(pod("b", {GPU: 1})), parsed(pod("stray", {GPU: 0}))


def share(owner, mib, container="main", device=CARD, folder="", **more):
    allocation = Allocation(
        vendor="nvidia",
        resource=GPU,
        pod_uid=owner.uid,
        container_name=container,
        shares=(Share(device.id, mib, **more),),
        pod=owner,
        folder=folder,
    )
    return HeldShare(allocation, 0, device)


def process(owner, mib, container="main", **more):
    return Placed(DeviceProcess(7, mib and mib * MIB, **more), owner, container if owner else "")


def verdicts(placed, held, card=CARD, by_core=None):
    return [(excess.kind, excess.pod and excess.pod.name) for excess in assess(card, placed, held, by_core).excesses]


def test_a_container_cannot_pass_its_process_off_as_another_pods():
    raw = pod("a", {}) | {"status": {"ephemeralContainerStatuses": [{"name": "debug", "containerID": "cri-o://1d"}]}}
    pods = {"a": parsed(raw), "b": replace(B, container_ids={"2d": "main"})}
    listed = DeviceProcess(7)
    assert place(listed, Cgroup(("outer-node", "a", "b"), ("1d", "2d")), pods) == Placed(listed, pods["a"], "debug")
    assert place(listed, Cgroup(("unknown",), ("1d",)), pods) is None
    assert place(listed, None, pods) is None
    assert place(listed, Cgroup(), pods) == Placed(listed, None)


def test_a_containers_processes_are_summed_and_one_with_none_uses_nothing():
    held = [share(A, 4000), share(B, 4000)]
    placed = [process(A, 1000, busy_percent=70), process(A, 500, busy_percent=60)]
    assert list(assess(CARD, placed, held).measured.values()) == [(2, 1500 * MIB, 100), (0, 0, 0)]


def test_a_figure_that_one_process_lacks_is_unknown():
    measured = assess(CARD, [process(A, 1000, busy_percent=5), process(A, None)], [share(A, 4000)]).measured
    assert list(measured.values()) == [(2, None, None)]


def test_a_process_with_no_certain_owner_leaves_no_container_at_zero():
    assert assess(CARD, [None], [share(A, 4000)]) == ({}, [])
    assert assess(CARD, [process(A, 9000, "")], [share(A, 10), share(A, 10, "other")]) == ({}, [])


def test_a_container_that_the_status_does_not_name_yet_is_the_pods_only_holder():
    assert list(assess(CARD, [process(A, 900, "")], [share(A, 4000)]).measured.values()) == [(1, 900 * MIB, None)]


@pytest.mark.parametrize(
    ("sizes", "exceeds"),
    [([4512], False), ([4513], True), ([2512, 2512], False), ([2512, 2513], True), ([None], False)],
)
def test_each_process_has_a_margin(sizes, exceeds):
    assert verdicts([process(A, mib) for mib in sizes], [share(A, 4000)]) == [("ShareExceeded", "a")] * exceeds


def test_a_time_slice_has_no_size_to_exceed():
    assert verdicts([process(A, 9000)], [share(A, 0)]) == []


def test_containers_of_one_claim_have_one_limit_and_two_claims_add_up():
    placed = [process(A, 3000), process(B, 3000)]
    assert verdicts(placed, [share(A, 4000, booking="x"), share(B, 4000, booking="y")]) == []
    both = [("ShareExceeded", "a"), ("ShareExceeded", "b")]
    assert verdicts(placed, [share(A, 4000, booking="x"), share(B, 4000, booking="x")]) == both
    use = assess(CARD, [process(A, 8000)], [share(A, 4000, booking=name, folder=name) for name in "xy"])
    assert (use.excesses, sum(figures.memory_bytes for figures in use.measured.values())) == ([], 8000 * MIB)


@pytest.mark.parametrize(
    ("placed", "expected"),
    [
        (process(STRAY, 300), [("UnallocatedUse", "stray")]),
        (process(STRAY, None), [("UnallocatedUse", "stray")]),
        (process(STRAY, 300, only_draws=True), [("UnallocatedUse", "stray")]),
        (process(A, 300, "sidecar"), [("UnallocatedUse", "a")]),
        (process(STRAY, 27), []),
        (process(None, 2000), [("HostProcess", None)]),
        (process(None, 300), []),
        (process(None, 2000, only_draws=True), []),
    ],
)
def test_use_without_a_share_is_reported_and_system_daemons_are_not(placed, expected):
    assert verdicts([placed], [share(A, 4000)]) == expected
    assert verdicts([placed], [], replace(CARD, hidden=True)) == []


def test_a_mig_instance_has_only_its_own_processes():
    held = [share(A, 4000, device=replace(CARD, id=name, parent="card"), folder=name) for name in ("MIG-1", "MIG-2")]
    measured = assess(CARD, [process(A, 900, partition="MIG-2")], held).measured
    assert [figures.memory_bytes for figures in measured.values()] == [0, 900 * MIB]
    assert verdicts([process(A, 900, partition="MIG-3")], held) == [("UnallocatedUse", "a")]


def test_memory_on_another_core_is_blamed_only_on_a_devices_sole_user():
    held = [share(A, 0, slots=frozenset({0})), share(B, 0, slots=frozenset({1}))]
    memory = {0: 4000 * MIB, 1: 4000 * MIB}
    assert verdicts([process(A, None)], held, by_core=memory) == [("ShareExceeded", "a")]
    assert verdicts([process(A, None)], held, by_core=memory | {1: 10 * MIB}) == []
    for other in (process(B, None), process(None, None), None):
        assert ("ShareExceeded", "a") not in verdicts([process(A, None), other], held, by_core=memory)


@pytest.mark.parametrize(
    ("owner", "allocations", "judged"),
    [
        (STRAY, [], True),
        (A, [share(A, 100).allocation], True),
        (replace(STRAY, terminating=True), [], False),
        (replace(STRAY, phase="Succeeded"), [], False),
        (A, [], False),
        (A, [replace(share(A, 100).allocation, shares=())], False),
        (parsed(claiming_pod("c"), phase="Pending"), [], False),
        (parsed(claiming_pod("c")), [], True),
    ],
)
def test_a_pod_is_not_blamed_while_it_starts_or_ends_or_its_share_is_unknown(owner, allocations, judged):
    (excess,) = assess(CARD, [process(owner, 900)], []).excesses
    assert can_be_judged(excess, allocations, ("nvidia.com/",)) == judged


LIMITED = Use(share(A, 4000).allocation, 0, 2300, 25, active_at=100, memory_parts={"buffer": 2300})


@pytest.mark.parametrize(
    ("use", "driver", "expected"),
    [
        (LIMITED, Measured(1, 1300, 60), (1300, 60, 900)),
        (LIMITED, Measured(1, 1300, 0), (1300, 0, 500)),
        (LIMITED, Measured(1, None, None), (2300, 25, 500)),
        (LIMITED, Measured(0, 0, 0), (0, 0, 500)),
        (Use(LIMITED.allocation, 0, active_at=100), Measured(1, 1300, None), (1300, None, 900)),
        (Use(LIMITED.allocation, 0), Measured(0, 0, 0), (0, None, None)),
    ],
)
def test_the_drivers_figure_wins_and_the_limiters_fills_in(use, driver, expected):
    merged = with_driver_figures(use, driver, 900 if shows_activity(use, driver) else 500)
    assert (merged.memory_bytes, merged.busy_percent, merged.active_at) == expected


def test_a_share_without_cores_of_its_own_is_not_blamed_for_any_core():
    assert verdicts([process(A, None)], [share(A, 0)], by_core={0: 4000 * MIB}) == []


@pytest.mark.parametrize(
    ("placed", "held", "by_core", "words"),
    [
        (process(A, 9000), share(A, 4000), None, "uses 9000 MiB of card (index 0), but its share is 4000 MiB"),
        (process(STRAY, 9000), share(A, 4000), None, "uses 9000 MiB of card (index 0), which it was not given"),
        (process(A, None), share(A, 0, slots=frozenset({0})), {1: 4000 * MIB}, "that it was not given (1)"),
        (process(None, 9000), share(A, 4000), None, "outside any pod (PID 7) use 9000 MiB"),
    ],
)
def test_each_kind_of_excess_has_its_own_message(placed, held, by_core, words):
    (excess,) = assess(CARD, [placed], [held], by_core).excesses
    assert words in message(excess)
