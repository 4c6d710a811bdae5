import pytest

from hami_plugin.frontends.device_plugin import matching
from hami_plugin.frontends.device_plugin.matching import Candidate, Evidence
from tests.support.values import INIT, SIDECAR, R, box, made

TWO = made("a", box("x"), box("y"))
WITH_INIT = made("a", box("i", INIT), box("x"))


def evidence(listing, recorded=(), size=1, authoritative=True, admitted=()):
    """`listing` has the served containers by pod name, and `recorded` names them as `uid/container`."""
    shown = listing and {f"ns/{name}": set(served) for name, served in listing.items()}
    return Evidence(R, size, shown, lambda pod, each: f"{pod.uid}/{each.name}" in recorded, authoritative, admitted)


CANDIDATES = {
    "the listed pod, not a queued one": ([made("a"), made("b")], evidence({"b": ""}), ["b/main"]),
    "every waiting pod without a listing": ([made("a"), made("b")], evidence(None), ["a/main", "b/main"]),
    "not one that has started": ([made("a", started=True), made("b")], evidence({"a": "", "b": ""}), ["b/main"]),
    "not one that has failed": ([made("a", phase="Failed"), made("b")], evidence({"a": "", "b": ""}), ["b/main"]),
    "not one that has a folder": ([made("a"), made("b")], evidence({"a": "", "b": ""}, admitted=["a"]), ["b/main"]),
    "not one whose name still shows its predecessor's devices": (
        [made("a"), made("b")],
        evidence({"a": "", "b": ""})._replace(held={"ns/a": {("main", "example.com/other")}}),
        ["b/main"],
    ),
    "a terminating one is still admitted": ([made("a", terminating=True)], evidence({"a": ""}), ["a/main"]),
    "the size tells two apart": (
        [made("a"), made("b", box(count=2))],
        evidence({"a": "", "b": ""}, size=2),
        ["b/main"],
    ),
    "a lone one of another size is left to the checks": ([made("a")], evidence({"a": ""}, size=2), ["a/main"]),
    "containers go in order": ([TWO], evidence({"a": ""}), ["a/x"]),
    "a shown container is done": ([TWO], evidence({"a": "x"}), ["a/y"]),
    "so is one in the checkpoint": ([TWO], evidence({"a": ""}, ["a/x"]), ["a/y"]),
    "our memory does not outrank the listing": ([TWO], evidence({"a": ""}, ["a/x"], authoritative=False), ["a/x"]),
    "but stands in for it": ([TWO], evidence(None, ["a/x"], authoritative=False), ["a/y"]),
    "an init container comes first": ([WITH_INIT], evidence({"a": ""}), ["a/i"]),
    "and only a record shows it done": ([WITH_INIT], evidence({"a": ""}, ["a/i"], authoritative=False), ["a/x"]),
    "or a later container": ([made("a", box("i", INIT), box("x"), box("y"))], evidence({"a": "x"}), ["a/y"]),
    "an init container after a sidecar": (
        [made("a", box("s", SIDECAR), box("i", INIT))],
        evidence({"a": "s"}),
        ["a/i"],
    ),
    "a served pod is none": ([TWO], evidence({"a": "xy"}), []),
    "nor one that asks for nothing": ([made("a", box(count=0))], evidence({"a": ""}), []),
}


@pytest.mark.parametrize("case", CANDIDATES)
def test_candidates(case):
    pods, known, wanted = CANDIDATES[case]
    assert [f"{pod.name}/{container.name}" for pod, container in matching.candidates(pods, known)] == wanted


@pytest.mark.parametrize(("size", "wanted"), [(1, ["a"]), (2, [])])
def test_a_started_pod_comes_again_only_with_the_right_size(size, wanted):
    found = matching.candidates([made("a", started=True), made("b")], evidence({"a": "", "b": ""}, size=size), True)
    assert [each.pod.name for each in found] == wanted


PLAIN = made("a", box(count=0))
OPEN = {
    "unknown to the copy": (None, evidence({"a": ""}), True),
    "served under this uid": (TWO, evidence({"a": "xy"}, ["a/x", "a/y"]), False),
    "served in part": (TWO, evidence({"a": "x"}, ["a/x"]), True),
    "served under another uid": (TWO, evidence({"a": "xy"}, ["other/x"]), True),
    "recorded, but shown without devices": (TWO, evidence({"a": ""}, ["a/x", "a/y"], admitted=["a"]), True),
    "without devices and admitted": (PLAIN, evidence({"a": ""}, admitted=["a"]), False),
    "without devices and no folder": (PLAIN, evidence({"a": ""}), True),
    "finished, so maybe replaced": (made("a", box(count=0), phase="Failed"), evidence({"a": ""}, admitted=["a"]), True),
    "terminating": (made("a", box(count=0), terminating=True), evidence({"a": ""}, admitted=["a"]), True),
}


@pytest.mark.parametrize("case", OPEN)
def test_which_names_must_be_read_again(case):
    pod, known, is_open = OPEN[case]
    assert matching.open_names({"ns/a": pod} if pod else {}, known) == (["ns/a"] if is_open else [])


@pytest.mark.parametrize(
    ("known", "answered", "replaced"),
    [
        (evidence({"a": ""}), "", False),
        (evidence({"a": "x"}, ["a/x"]), "x", False),
        (evidence({"a": "x"}, ["a/x"]), "xy", True),
        (evidence({"a": ""}, ["a/x"]), "", True),
        (evidence({"a": ""}), "x", True),
        (evidence(None), "x", False),
        (evidence(None), "y", True),
    ],
)
def test_a_pod_that_was_dealt_with_and_shows_no_devices_has_been_replaced(known, answered, replaced):
    candidate = Candidate(TWO, TWO.containers[1])
    assert matching.looks_replaced(candidate, known, lambda pod, each: each.name in answered) == replaced
